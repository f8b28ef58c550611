"""`Batch.missing` and `Batch.masks`: which rows lack a late field, and which offsets are real."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from ..protocol.data.tree import Path, dotted
from ..protocol.errors import show, suggest


class _Masks(Mapping[str, Any]):
    """By dotted name. As in a batch, a tuple of keys names a field too."""

    def __init__(self, masks: Mapping[Path, Any]) -> None:
        self._masks = masks

    def __getitem__(self, name: str | Path) -> Any:
        literal = name if isinstance(name, tuple) else (name,)
        return self._masks[literal] if literal in self._masks else self._find(dotted(literal))

    @abstractmethod
    def _find(self, wanted: str) -> Any: ...

    def __iter__(self) -> Iterator[str]:
        return map(dotted, self._masks)

    def __len__(self) -> int:
        return len(self._masks)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class MissingMasks(_Masks):
    def _find(self, wanted: str) -> Any:
        for path, mask in self._masks.items():
            if dotted(path) == wanted:
                return mask
        raise KeyError(f"there is no late field {show(wanted)}{suggest(wanted, self)}")


class OffsetMasks(_Masks):
    """A field in a group has its group's mask."""

    def __init__(self, masks: Mapping[Path, Any], fields: Collection[Path]) -> None:
        super().__init__(masks)
        self._fields = fields

    def _find(self, wanted: str) -> Any:
        for node, mask in self._masks.items():
            for path in self._fields:
                inner = (dotted(path[:end]) for end in range(len(node), len(path) + 1))
                if path[: len(node)] == node and wanted in inner:
                    return mask
        raise KeyError(f"{show(wanted)} was given no offsets{suggest(wanted, self)}")

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[tuple[Path, ...], ...]]:
        """With `tree_unflatten`, what JAX needs to pass the masks to a jitted function."""
        return tuple(self._masks.values()), (tuple(self._masks), tuple(self._fields))

    @classmethod
    def tree_unflatten(cls, paths: tuple[tuple[Path, ...], ...], masks: Iterable[Any]) -> Self:
        names, fields = paths
        return cls(dict(zip(names, masks, strict=True)), fields)

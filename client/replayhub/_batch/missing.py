"""`Batch.missing`: which rows lack each late field."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..protocol.data.tree import Path, dotted
from ..protocol.errors import show, suggest


class MissingMasks(Mapping[str, Any]):
    """By dotted name. As in a batch, a tuple of keys names a field too."""

    def __init__(self, masks: Mapping[Path, Any]) -> None:
        self._masks = masks

    def __getitem__(self, name: str | Path) -> Any:
        literal = name if isinstance(name, tuple) else (name,)
        if literal in self._masks:
            return self._masks[literal]
        wanted = dotted(literal)
        for path, mask in self._masks.items():
            if dotted(path) == wanted:
                return mask
        raise KeyError(f"there is no late field {show(wanted)}{suggest(wanted, self)}")

    def __iter__(self) -> Iterator[str]:
        return map(dotted, self._masks)

    def __len__(self) -> int:
        return len(self._masks)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

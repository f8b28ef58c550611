"""A batch of rows, as samples return it."""

from collections.abc import Callable, ItemsView, Iterable, KeysView, ValuesView
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ._tensors import import_torch, to_tensor
from .protocol import messages
from .protocol.arrays import unpack_owned
from .protocol.errors import InvalidRequestError, SchemaError, show
from .protocol.tree import Path, dotted, flatten, label, select, unflatten

_PER_ROW = ("weights", "probabilities", "priorities", "times_sampled")


class Batch:
    """Rows of items: `batch["obs"]`. Its arrays are writable and belong to the caller."""

    __slots__ = ("data", "ids", "stale", *_PER_ROW)

    data: dict[str, Any]
    ids: NDArray[np.int64]
    weights: Any
    probabilities: Any
    priorities: Any
    times_sampled: Any
    stale: int

    def __getitem__(self, name: str | Path) -> Any:
        """A field or a group of fields, by key, dotted name or tuple."""
        if isinstance(name, str) and name in self.data:
            return self.data[name]
        if not isinstance(name, str | tuple):
            raise TypeError(f"a Batch is indexed by field name, not by {show(name)}")
        try:
            path = select(_leaves(self), name)[0]
        except SchemaError as error:
            raise KeyError(str(error)) from None
        node: Any = self.data
        for depth, key in enumerate(path, start=1):
            node = node[key]
            if dotted(path[:depth]) == (name if isinstance(name, str) else dotted(name)):
                break
        return node

    def __contains__(self, name: object) -> bool:
        try:
            self[name]  # type: ignore[index]
        except (KeyError, TypeError):
            return False
        return True

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> NoReturn:
        raise TypeError("a Batch is not iterable: use keys() or items() for its fields")

    def __repr__(self) -> str:
        fields = (
            f"{dotted(path)}: {str(column.dtype).removeprefix('torch.')}{list(column.shape[1:])}"
            for path, column in _leaves(self).items()
        )
        return f"<Batch of {len(self)} rows; {', '.join(fields)}>"

    def keys(self) -> KeysView[str]:
        return self.data.keys()

    def values(self) -> ValuesView[Any]:
        return self.data.values()

    def items(self) -> ItemsView[str, Any]:
        return self.data.items()

    def torch(self, device: Any = "cpu") -> "Batch":
        """The same batch as tensors of the same dtypes. `ids` stay in NumPy."""
        torch = import_torch()
        target = torch.device(device)
        batch = _map(self, lambda column: to_tensor(column, torch))
        if target.type == "cpu" and batch.weights.is_cpu:
            return batch
        # Apple's GPUs have no float64.
        staying = ("probabilities", "priorities") if target.type == "mps" else ()
        return _map(batch, lambda column: column.to(target), staying)


def _leaves(batch: Batch) -> dict[Path, Any]:
    leaves = flatten(batch.data) if batch.data else {}
    return {path: column for path, column in leaves.items() if column is not None}


def _assemble(data: dict[str, Any], ids: Any, per_row: Iterable[Any], stale: int) -> Batch:
    batch = Batch()
    batch.data, batch.ids, batch.stale = data, ids, stale
    batch.weights, batch.probabilities, batch.priorities, batch.times_sampled = per_row
    return batch


def _map(batch: Batch, convert: Callable[[Any], Any], except_for: tuple[str, ...] = ()) -> Batch:
    def walk(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: walk(child) for key, child in node.items()}
        if isinstance(node, tuple):
            return tuple(map(walk, node))
        return None if node is None else convert(node)

    per_row = (
        getattr(batch, name) if name in except_for else convert(getattr(batch, name))
        for name in _PER_ROW
    )
    return _assemble(walk(batch.data), batch.ids, per_row, batch.stale)


def batch_of(rows: messages.Rows) -> Batch:
    data = unflatten({leaf.path: unpack_owned(leaf) for leaf in rows.items})
    per_row = (rows.weights, rows.probabilities, rows.priorities, rows.times_sampled)
    return _assemble(data, unpack_owned(rows.ids), map(unpack_owned, per_row), rows.stale)


def concat(batches: Iterable[Batch]) -> Batch:
    """Join batches row-wise. Each row keeps the weight that it had."""
    parts = list(batches)
    if not parts or not all(isinstance(part, Batch) for part in parts):
        raise InvalidRequestError(f"concat needs one or more batches, but got {show(parts)}")
    first, *_ = leaves = [_leaves(part) for part in parts]
    for number, other in enumerate(leaves):
        for path in first.keys() | other.keys():
            if _kind(first.get(path)) != _kind(other.get(path)):
                raise SchemaError(
                    f"{label(path)} is {_kind(first.get(path))} in batch 0, "
                    f"but {_kind(other.get(path))} in batch {number}"
                )
    join = np.concatenate if isinstance(parts[0].weights, np.ndarray) else import_torch().cat
    return _assemble(
        unflatten({path: join([part[path] for part in leaves]) for path in first}),
        np.concatenate([part.ids for part in parts]),
        (join([getattr(part, name) for part in parts]) for name in _PER_ROW),
        sum(part.stale for part in parts),
    )


def _kind(column: Any) -> str:
    return "missing" if column is None else f"{column.dtype} of shape {tuple(column.shape[1:])}"

"""A batch of rows, as samples return it."""

import itertools
import numbers
from collections.abc import Callable, ItemsView, Iterable, KeysView, ValuesView
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ._tensors import import_torch, to_tensor
from .protocol import messages
from .protocol.arrays import unpack_owned
from .protocol.dtypes import NDArrayAny
from .protocol.errors import InvalidRequestError, SchemaError, show
from .protocol.tree import Path, dotted, flatten, label, select, unflatten
from .protocol.values import to_value

# What a batch has per row, beside its fields. Shapes that were not asked for leave None.
_IDS = ("ids", "step_ids")
_FLOAT64 = ("probabilities", "priorities")
_PER_ROW = (*_IDS, *_FLOAT64, "weights", "times_sampled", "discounts", "mask", "is_first")


class Batch:
    """Rows of items: `batch["obs"]`. Its arrays are writable and belong to the caller."""

    __slots__ = ("data", "stale", "_episode", *_PER_ROW)

    data: dict[str, Any]
    ids: NDArray[np.int64]
    weights: Any
    probabilities: Any
    priorities: Any
    times_sampled: Any
    stale: int
    discounts: Any
    mask: Any
    step_ids: Any
    is_first: Any
    # For one whole episode: the path of its reward, which is empty if it has none.
    _episode: Path | None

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
        """The same batch as tensors of the same dtypes. `ids` and `step_ids` stay in NumPy."""
        torch = import_torch()
        target = torch.device(device)
        batch = _map(self, lambda column: to_tensor(column, torch), _IDS)
        if target.type == "cpu" and batch.weights.is_cpu:
            return batch
        # Apple's GPUs have no float64.
        staying = _IDS + _FLOAT64 if target.type == "mps" else _IDS
        return _map(batch, lambda column: column.to(target), staying)

    def returns(self, gamma: float) -> Any:
        """For a whole episode: each step's discounted sum of the rewards from it to the end."""
        if self._episode is None:
            raise InvalidRequestError(
                "returns() needs one whole episode, from sample_episodes() or episodes()"
            )
        if not self._episode or self._episode not in self:
            raise InvalidRequestError(
                "returns() needs a reward of shape () or (1,) among the episode's fields"
            )
        if not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
            raise InvalidRequestError(f"gamma is {show(gamma)}, but must be from 0 to 1")
        column, discount = self[self._episode], float(gamma)
        stored = to_value(column, self._episode).array
        backwards = stored.reshape(-1).astype(np.float64)[::-1].tolist()
        sums = list(
            itertools.accumulate(backwards, lambda later, reward: reward + discount * later)
        )
        result = np.array(sums[::-1], np.float64 if stored.dtype == np.float64 else np.float32)
        if isinstance(column, np.ndarray):
            return result
        return to_tensor(result, import_torch()).to(column.device)


def _leaves(batch: Batch) -> dict[Path, Any]:
    leaves = flatten(batch.data) if batch.data else {}
    return {path: column for path, column in leaves.items() if column is not None}


def _map(batch: Batch, convert: Callable[[Any], Any], except_for: tuple[str, ...] = ()) -> Batch:
    def walk(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: walk(child) for key, child in node.items()}
        if isinstance(node, tuple):
            return tuple(map(walk, node))
        return None if node is None else convert(node)

    result = Batch()
    result.data, result.stale, result._episode = walk(batch.data), batch.stale, batch._episode
    for name in _PER_ROW:
        column = getattr(batch, name)
        setattr(result, name, column if name in except_for else walk(column))
    return result


def batch_of(
    rows: messages.Rows,
    adjust: Callable[[dict[Path, NDArrayAny], NDArrayAny | None], None] | None = None,
) -> Batch:
    """`adjust` may change the fields and the discounts in place."""
    batch = Batch()
    for name in _PER_ROW:
        packed = getattr(rows, name)
        setattr(batch, name, None if packed is None else unpack_owned(packed))
    items = {leaf.path: unpack_owned(leaf) for leaf in rows.items}
    if adjust is not None:
        adjust(items, batch.discounts)
    batch.data, batch.stale, batch._episode = unflatten(items), rows.stale, None
    return batch


def split_episodes(batch: Batch, episodes: messages.EpisodeRows) -> list[Batch]:
    def episode(rows: slice) -> Batch:
        part = _map(batch, lambda column: column[rows].copy())
        part._episode = episodes.reward or ()
        return part

    edges = itertools.pairwise([0, *unpack_owned(episodes.lengths).cumsum().tolist()])
    return [episode(slice(start, stop)) for start, stop in edges if stop > start]


def concat(batches: Iterable[Batch]) -> Batch:
    """Join batches row-wise. Each row keeps the weight that it had."""
    parts = list(batches)
    if not parts or not all(isinstance(part, Batch) for part in parts):
        raise InvalidRequestError(f"concat needs one or more batches, but got {show(parts)}")
    leaves = [_leaves(part) for part in parts]
    paths = dict.fromkeys(path for part in leaves for path in part)
    joined = Batch()
    joined.data = unflatten({p: _join([part.get(p) for part in leaves], label(p)) for p in paths})
    for name in _PER_ROW:
        setattr(joined, name, _join([getattr(part, name) for part in parts], name))
    joined.stale, joined._episode = sum(part.stale for part in parts), None
    return joined


def _join(columns: list[Any], what: str) -> Any:
    kinds = [
        "missing" if column is None else f"{column.dtype} of shape {tuple(column.shape[1:])}"
        for column in columns
    ]
    for number, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise SchemaError(f"{what} is {kinds[0]} in batch 0, but {kind} in batch {number}")
    if columns[0] is None:
        return None
    return (np.concatenate if isinstance(columns[0], np.ndarray) else import_torch().cat)(columns)

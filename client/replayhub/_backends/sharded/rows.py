"""Picks and joins the rows of messages, without decoding frames or text."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...protocol import messages
from ...protocol.data.arrays import Array, Leaf, bytes_of, pack
from ...protocol.data.dtypes import NDArrayAny, dtype_named
from ...protocol.data.ragged import TEXT_NAMES
from ...protocol.data.tree import Path
from ...protocol.errors import ConflictError
from . import frame_tables

Ints = NDArray[np.int64]


def view(array: Array) -> NDArrayAny:
    """Of an array that this SDK or a server made. Text is seen as bytes."""
    dtype = np.dtype(np.uint8) if array.dtype in TEXT_NAMES else dtype_named(array.dtype)
    return np.frombuffer(array.data, dtype).reshape(array.shape)


def count_of(store: messages.Store) -> int:
    """The SDK has checked that the columns agree."""
    if store.single:
        return 1
    return (store.items[0].lengths or store.items[0]).shape[0]


def runs(starts: Ints, lengths: Ints) -> Ints:
    """The positions in each run, one run after another."""
    offsets: Ints = (starts - (lengths.cumsum() - lengths)).repeat(lengths)
    return offsets + np.arange(len(offsets))


def _flat(array: NDArrayAny, axes: int) -> NDArrayAny:
    return array.reshape(math.prod(array.shape[:axes]), *array.shape[axes:])


def _with(leaf: Leaf, values: NDArrayAny, **more: Any) -> Leaf:
    return replace(leaf, shape=values.shape, data=bytes_of(values), **more)


def _cells(leaf: Leaf, values: NDArrayAny, lengths: NDArrayAny, rows: Ints) -> Leaf:
    totals = lengths.sum(axis=tuple(range(1, lengths.ndim)))
    chosen = runs((totals.cumsum() - totals)[rows], totals[rows])
    return _with(leaf, values[chosen], lengths=pack(lengths[rows]))


def pick(leaves: Iterable[Leaf], rows: Ints, axes: int = 1) -> list[Leaf]:
    """Some rows of a request, counted along its first `axes` axes."""
    picked = []
    for leaf in leaves:
        if leaf.lengths is None:
            picked.append(_with(leaf, _flat(view(leaf), axes).take(rows, axis=0)))
        else:
            picked.append(_cells(leaf, view(leaf), _flat(view(leaf.lengths), axes), rows))
    frame_tables.trim(picked)
    return picked


def _fields(tree: list[Leaf]) -> dict[Path, object]:
    return {leaf.path: (leaf.dtype, leaf.shape[1:]) for leaf in tree}


def _join_trees(trees: Sequence[list[Leaf]], order: Ints) -> list[Leaf]:
    by_path = [{leaf.path: leaf for leaf in tree} for tree in trees]
    # While a field is being added, only some shards have it.
    fewest = min(trees, key=len)
    if any(not _fields(tree).items() >= _fields(fewest).items() for tree in trees):
        raise ConflictError(
            "the shards of this buffer have different schemas, so their items cannot form one "
            "batch: delete the buffer, and create it with schema="
        )
    joined, tables = [], frame_tables.Joiner()
    for leaf in fewest:
        parts = [leaves[leaf.path] for leaves in by_path]
        values = [view(part) for part in parts]
        if leaf.lengths is not None:
            lengths = np.concatenate([view(part.lengths) for part in parts if part.lengths])
            joined.append(_cells(leaf, np.concatenate(values), lengths, order))
            continue
        coding = None
        if leaf.frames is not None:
            coding, values = tables.join(parts)
        joined.append(_with(leaf, np.concatenate(values).take(order, axis=0), frames=coding))
    return joined


def join(parts: Sequence[messages.Rows], order: Ints) -> messages.Rows:
    """The rows of all parts, of which `order` has the positions. No part is empty."""
    first = parts[0]
    rows = replace(first, items=_join_trees([part.items for part in parts], order))
    arrays = [part.arrays() for part in parts]
    for name in arrays[0]:
        column = np.concatenate([view(own[name]) for own in arrays])
        rows.set_array(name, pack(column.take(order, axis=0)))
    if first.masks is not None:
        rows.masks = _join_trees([part.masks or [] for part in parts], order)
    if first.missing is not None:
        rows.missing = _join_trees([part.missing or [] for part in parts], order)
    if first.goals is not None:
        goals = [part.goals for part in parts if part.goals]
        starts = np.array([0, *(part.ids.shape[0] for part in parts[:-1])]).cumsum()
        before = np.concatenate([view(g.rows) + n for g, n in zip(goals, starts, strict=True)])
        values = np.concatenate([view(g.goals) for g in goals])
        rows.goals = replace(first.goals, rows=pack(order.argsort()[before]), goals=pack(values))
    # That one shard has seen no episode end says nothing of the buffer.
    rows.warnings = tuple(w for w in first.warnings if all(w in part.warnings for part in parts))
    return rows

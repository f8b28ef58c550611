"""From rows as the columns hold them to the leaves of a reply."""

import functools
from collections.abc import Mapping

import numpy as np

from replayhub.protocol.data import frames
from replayhub.protocol.data.arrays import Frames, FrameTable, Leaf, pack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.fields import ragged_of, unit_bytes
from replayhub.protocol.data.leaves import pack_leaf
from replayhub.protocol.data.tree import Path
from replayhub.protocol.limits import too_large

from ..storage.arena import Arena
from ..storage.columns import Columns
from ..storage.layout import FieldArrays
from ..storage.row_views import RowView


def export(
    columns: Columns, rows: Mapping[Path, NDArrayAny | RowView], limit: int, *, coded: bool
) -> list[Leaf]:
    leaves = {}
    if indirect := columns.layout.indirect:
        handles = {p: r for p, r in rows.items() if p in indirect and not isinstance(r, RowView)}
        leaves = _from_arena(columns, handles, limit, coded=coded)
    return [
        row.leaf(path) if isinstance(row, RowView) else leaves.get(path) or pack_leaf(path, row)
        for path, row in rows.items()
    ]


def _from_arena(
    columns: Columns, rows: FieldArrays, limit: int, *, coded: bool
) -> dict[Path, Leaf]:
    """A handle of 0 is padding: an empty cell, or a frame of zeros."""
    layout, arena = columns.layout, columns.arena
    assert layout.schema is not None
    variable = [path for path in layout.schema.variable if path in rows]
    if (size := sum(int(arena.sizes(rows[path]).sum()) for path in variable)) > limit:
        what = "the data of variable length in this reply"
        raise too_large(what, size, limit, "ask for fewer items or fields")
    leaves = _frames(columns, rows, coded=coded)
    for path in variable:
        field, (sizes, data) = layout.schema.fields[path], arena.read(rows[path].ravel())
        lengths = (sizes // unit_bytes(field)).reshape(rows[path].shape)
        leaves[path] = pack_leaf(path, ragged_of(field, data, lengths))
    return leaves


def decoded(columns: Columns, path: Path, column: NDArrayAny) -> NDArrayAny:
    """The values of a field of a fixed shape, whether it is in frames or not."""
    if (stacking := columns.layout.stackings.get(path)) is None:
        return column
    handles, index = np.unique(column, return_inverse=True)
    table = _table(columns.arena, handles, stacking.frame_bytes)
    raw = frames.expand(table.data, len(handles), stacking.frame_bytes)
    return stacking.restack(raw, index.reshape(column.shape))


def _frames(columns: Columns, rows: FieldArrays, *, coded: bool) -> dict[Path, Leaf]:
    stackings = {p: columns.layout.stackings[p] for p in rows if p in columns.layout.stackings}
    if not coded:
        return {path: pack_leaf(path, decoded(columns, path, rows[path])) for path in stackings}
    leaves = {}
    for size in {stacking.frame_bytes for stacking in stackings.values()}:
        paths = [path for path, stacking in stackings.items() if stacking.frame_bytes == size]
        handles = np.unique(np.concatenate([rows[path].ravel() for path in paths]))
        table: FrameTable | None = _table(columns.arena, handles, size)
        for path in paths:
            leaves[path] = pack_leaf(path, handles.searchsorted(rows[path]).astype(np.int32))
            leaves[path].frames, table = Frames(*stackings[path], table), None
    return leaves


def _table(arena: Arena, handles: NDArrayAny, frame_bytes: int) -> FrameTable:
    sizes, data = arena.read(handles)
    if len(handles) and not handles[0]:
        blank = _blank(frame_bytes)
        sizes[0], data = len(blank), np.concatenate([blank, data])
    return FrameTable(pack(sizes), data.data)


@functools.lru_cache(maxsize=16)
def _blank(frame_bytes: int) -> NDArrayAny:
    return np.frombuffer(frames.compress(memoryview(bytes(frame_bytes))), np.uint8)

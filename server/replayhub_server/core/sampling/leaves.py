"""From the handles that columns hold to the leaves of a reply."""

import numpy as np

from replayhub.protocol.data.arrays import Frames, FrameTable, Leaf
from replayhub.protocol.data.dtypes import NDArrayAny, dtype_named
from replayhub.protocol.data.fields import cell_shape, fixed_bytes, ragged_of, unit_bytes
from replayhub.protocol.data.leaves import pack_leaf
from replayhub.protocol.data.tree import Path
from replayhub.protocol.limits import too_large
from replayhub.protocol.messages import FrameCoding

from ..storage.columns import Columns
from ..storage.frame_reading import read_raw, read_table, without_patches
from ..storage.layout import FieldArrays


def export(
    columns: Columns, rows: FieldArrays, limit: int, *, coded: FrameCoding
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
        field, (sizes, data) = (
            layout.schema.fields[path],
            arena.read(rows[path].ravel(), later=True),
        )
        lengths = (sizes // unit_bytes(field)).reshape(rows[path].shape)
        leaves[path] = pack_leaf(path, ragged_of(field, data, lengths))
    for path in layout.wide:
        if path in rows:
            leaves[path] = pack_leaf(path, _wide(columns, path, rows[path], later=True))
    return leaves


def _wide(columns: Columns, path: Path, handles: NDArrayAny, *, later: bool) -> NDArrayAny:
    arena, field = columns.disk_arena, columns.layout.wide[path]
    data = arena.read_rows(handles.ravel(), fixed_bytes(field), later=later)
    return data.view(dtype_named(field.dtype)).reshape(handles.shape + cell_shape(field))


def decoded(columns: Columns, path: Path, column: NDArrayAny) -> NDArrayAny:
    """The values of a field of a fixed shape, whether it is in the arena or not."""
    if path in columns.layout.wide:
        return _wide(columns, path, column, later=False)
    if (stacking := columns.layout.stackings.get(path)) is None:
        return column
    raw, positions = read_raw(columns.arena, column.ravel(), stacking.frame_bytes)
    return stacking.restack(raw, positions.reshape(column.shape))


def _frames(columns: Columns, rows: FieldArrays, *, coded: FrameCoding) -> dict[Path, Leaf]:
    stackings = {p: columns.layout.stackings[p] for p in rows if p in columns.layout.stackings}
    if not coded:
        return {path: pack_leaf(path, decoded(columns, path, rows[path])) for path in stackings}
    leaves = {}
    table: FrameTable | None
    for size in {stacking.frame_bytes for stacking in stackings.values()}:
        paths = [path for path, stacking in stackings.items() if stacking.frame_bytes == size]
        handles = np.concatenate([rows[path].ravel() for path in paths])
        first = rows[paths[0]].size if coded == "patches" and not stackings[paths[0]].axis else 0
        table, positions = read_table(columns.arena, handles, size, first, later=coded == "patches")
        if coded != "patches":
            table = without_patches(table, size)
        for path in paths:
            own, positions = positions[: rows[path].size], positions[rows[path].size :]
            leaves[path] = pack_leaf(path, own.reshape(rows[path].shape))
            leaves[path].frames, table = Frames(*stackings[path], table), None
    return leaves

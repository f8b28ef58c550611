"""What it takes to check, store and remove items, told without changing anything."""

import math
from collections.abc import Sequence

from replayhub.protocol.data.arrays import Leaf
from replayhub.protocol.data.dtypes import DTYPE_NAMES, dtype_named, is_float
from replayhub.protocol.data.frames import Stacking
from replayhub.protocol.data.ragged import JSON, LISTED
from replayhub.protocol.limits import MAX_JSON_VALUE_BYTES

from .. import scratch
from ..contents import Contents
from ..storage.layout import WIDE_BYTES

# Its id, slot and priority, and what it takes to choose whom it evicts.
_PER_ITEM, _PER_LINKED_ITEM = 56, 100
# For a frame or a value of variable length: its hash, size and handle, and the arena's plan.
_PER_BLOB = 200
# Checking lists of text makes a Python object of each member.
_LIST_FACTOR = 16
# Each json value is parsed.
_JSON_BYTES_PER_ROW = 128
# A frame is checked, compared with bases and packed, one at a time.
_ROWS_PER_FRAME = 16
# Following this many links takes as long as a row.
_LINKS_PER_ROW = 16
# So does storing this many in neighbouring slots. A thread would slow a writer's stores by a third.
_ITEMS_IN_ORDER_PER_ROW = 4
# A tracker judges an item, and keeps trees of its own.
_ROWS_PER_TRACKED = 2
# To free a frame or a value of variable length.
_PER_HANDLE = 64


def need_to_store(count: int, request_bytes: int, contents: Contents, *, linked: bool) -> None:
    size = count * (_PER_LINKED_ITEM if linked else _PER_ITEM)
    # Items that others of the same store evict are left out of a copy.
    config = contents.config
    crowds = contents.slots.size + count > config.capacity and config.eviction != "oldest"
    if contents.eviction and (crowds or count > config.capacity):
        size += request_bytes * min(count, config.capacity) // count + 24 * count
    if contents.eviction and (crowds or config.max_bytes):
        size += scratch.of_one_pass(count, contents.slots.size)
    scratch.need(size, 0 if _stores_in_order(contents) else count)


def _stores_in_order(contents: Contents) -> bool:
    """Whether a store fills neighbouring slots, and nothing but their columns."""
    by_age = contents.eviction is None or contents.config.eviction == "oldest"
    simple = not (contents.columns.layout.indirect or contents.config.max_bytes or contents.tracker)
    return by_age and simple


def need_to_add(count: int, size: int, contents: Contents) -> None:
    """`need_to_write` for new items, which are cheaper where they are stored in order."""
    if _stores_in_order(contents) and not contents.episodes.window_steps:
        count //= _ITEMS_IN_ORDER_PER_ROW
    need_to_write(count, size, contents)


def need_to_write(count: int, size: int, contents: Contents) -> None:
    """The work of a store or an update with `size` bytes of values, as the buffer is now."""
    columns, config = contents.columns, contents.config
    layout, rows = columns.layout, size // scratch.BYTES_PER_ROW
    if layout.indirect:
        rows += columns.arena.rehashes(count * layout.references)
    if config.max_bytes and contents.eviction and contents.stored_bytes + size > config.max_bytes:
        # One large item can push out many small ones, which free at least their columns.
        count += min(size // max(layout.plain_bytes, 1), contents.slots.size)
        rows += contents.eviction.rows_before_ranking()
    scratch.need(0, rows + _rows_to_change(count, contents))


def need_to_update(count: int, leaves: Sequence[Leaf], contents: Contents) -> None:
    need_to_convert(leaves, contents)
    # The rows of live ids are copied out.
    scratch.need(size := sum(leaf.data.nbytes for leaf in leaves))
    need_to_write(count, size, contents)


def need_to_delete(count: int, contents: Contents) -> None:
    handles = contents.columns.layout.references * min(count, contents.slots.size)
    scratch.need(_PER_HANDLE * handles, _rows_to_change(count, contents))


def _rows_to_change(count: int, contents: Contents) -> int:
    """Each step that comes or goes changes the windows that reach it, or its group."""
    if contents.tracker:
        members = min(count * contents.tracker.groups.size, count + contents.slots.size)
        count = _ROWS_PER_TRACKED * members
    if not (steps := contents.episodes.window_steps):
        return count
    return count + min(count * steps, 4 * contents.slots.high_water) // _LINKS_PER_ROW


def need_to_convert(leaves: Sequence[Leaf], contents: Contents) -> None:
    """The leaves are not checked yet."""
    layout, size, rows = contents.columns.layout, 0, 0
    for leaf in leaves:
        given = leaf.data.nbytes
        field = layout.schema.fields.get(leaf.path) if layout.schema else None
        converted = _cast_bytes(leaf, field.dtype) if field else 0
        if leaf.frames is not None:
            more, frames = _coded_frames(leaf, contents)
            size, rows = size + more, rows + frames
        elif leaf.lengths is not None:
            factor = _LIST_FACTOR if leaf.dtype.endswith(LISTED) else 2
            size += factor * given + _PER_BLOB * leaf.lengths.data.nbytes // 8 + converted
            if leaf.dtype == JSON:
                rows += given // _JSON_BYTES_PER_ROW + leaf.lengths.data.nbytes // 8
                size += 4 * min(given, MAX_JSON_VALUE_BYTES)
        elif _in_frames(leaf, contents):
            stacking = layout.stackings.get(leaf.path)
            frames = (
                given // stacking.frame_bytes if stacking else min(given, math.prod(leaf.shape[:2]))
            )
            size += 4 * given + _PER_BLOB * frames + converted
        else:
            # The first store's floats become float32.
            size += converted if field else given * (leaf.origin != "array")
            rows += given // scratch.BYTES_PER_ROW
            if leaf.path in layout.wide if field else layout.on_disk:
                size += given + _PER_BLOB * min(math.prod(leaf.shape[:1]), given // WIDE_BYTES)
    scratch.need(size, rows)


def need_to_pack(size: int, blobs: int) -> None:
    """For values of variable length that need no conversion."""
    scratch.need(size + _PER_BLOB * blobs)


def _cast_bytes(leaf: Leaf, dtype: str) -> int:
    """Each number is converted, and then compared with what it was."""
    if leaf.dtype == dtype or not {leaf.dtype, dtype} <= set(DTYPE_NAMES):
        return 0
    source, target = dtype_named(leaf.dtype), dtype_named(dtype)
    checking = 3 if is_float(source) == is_float(target) else 16
    return leaf.data.nbytes // source.itemsize * (target.itemsize + checking)


def _in_frames(leaf: Leaf, contents: Contents) -> bool:
    if contents.schema is not None:
        return leaf.path in contents.columns.layout.stackings
    return any(name.split(".")[0] == leaf.path[0] for name in contents.config.frames or ())


def _coded_frames(leaf: Leaf, contents: Contents) -> tuple[int, int]:
    coding = leaf.frames
    assert coding is not None
    stacking = Stacking(coding.dtype, coding.shape, coding.axis)
    # Unpacking refuses these, and says why.
    if coding.dtype not in DTYPE_NAMES or (coding.axis or 0) >= len(coding.shape):
        return 0, 0
    positions, frames, size, frame_bytes = leaf.data.nbytes // 4, 0, 0, stacking.frame_bytes
    if coding.table is not None:
        frames = coding.table.sizes.data.nbytes // 8
        size = 5 * coding.table.data.nbytes + 2 * _PER_BLOB * frames + 2 * frame_bytes
    kept_as = contents.columns.layout.stackings.get(leaf.path)
    decoded = kept_as != stacking if contents.schema else not _in_frames(leaf, contents)
    if decoded or coding.dtype == "bool":
        size += 4 * positions * frame_bytes
    return size + 40 * positions, frames * (_ROWS_PER_FRAME + frame_bytes // scratch.BYTES_PER_ROW)

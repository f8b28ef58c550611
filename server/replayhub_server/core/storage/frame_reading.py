"""The arena's frames, as a reply's table or as their raw bytes."""

import functools

import numpy as np

from replayhub.protocol.data import frames
from replayhub.protocol.data.arrays import FrameTable, Patches, pack, unpack_owned
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.leaves import decode_table

from .arena import Arena
from .pool import Bytes

# Added to the handle of a patch, so that it sorts after those of whole frames.
_PATCHED = 1 << 32


def read_table(
    arena: Arena, handles: NDArrayAny, frame_bytes: int
) -> tuple[FrameTable, NDArrayAny]:
    """The frames as they are stored, and each handle's position. A handle of 0 gives zeros."""
    bases = arena.bases(handles)
    keys = handles + (patched := bases > 0) * np.int64(_PATCHED)
    distinct = np.unique(np.concatenate([keys, bases[patched]]))
    listed, wholes = distinct % _PATCHED, distinct.searchsorted(_PATCHED)
    sizes, data = arena.read(listed)
    sizes = sizes[:wholes]
    whole_data, patch_data = data[: (end := sizes.sum())], data[end:]
    if wholes and not listed[0]:
        blank = _blank(frame_bytes)
        sizes[0], whole_data = len(blank), np.concatenate([blank, whole_data])
    table = FrameTable(pack(sizes), whole_data.data)
    if wholes < len(listed):
        base_positions = distinct[:wholes].searchsorted(arena.bases(listed[wholes:]))
        table.patches = Patches(pack(base_positions.astype(np.int32)), patch_data.data)
    return table, distinct.searchsorted(keys).astype(np.int32)


def read_raw(arena: Arena, handles: NDArrayAny, frame_bytes: int) -> tuple[Bytes, NDArrayAny]:
    """Rows of bytes, and the row of each handle."""
    table, positions = read_table(arena, handles, frame_bytes)
    return decode_table(table, frame_bytes), positions


def without_patches(table: FrameTable, frame_bytes: int) -> FrameTable:
    """The same frames at the same positions, for clients that know only LZ4.

    Those that were patches go uncompressed: compressing a batch would take the server ten times
    as long as the rest of its request.
    """
    if table.patches is None:
        return table
    sizes = unpack_owned(table.sizes)
    blocks = frames.leave_uncompressed(decode_table(table, frame_bytes)[len(sizes) :])
    sizes = np.append(sizes, np.full(len(blocks), blocks.shape[1]))
    return FrameTable(pack(sizes), memoryview(b"".join([table.data, blocks.data])))


@functools.lru_cache(maxsize=16)
def _blank(frame_bytes: int) -> NDArrayAny:
    return np.frombuffer(frames.compress(memoryview(bytes(frame_bytes))), np.uint8)

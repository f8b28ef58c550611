"""The arena's frames, as a reply's table or as their raw bytes."""

import functools

import numpy as np
from numpy.typing import NDArray

from replayhub.protocol.data import frames
from replayhub.protocol.data.arrays import FrameTable, Patches, pack, unpack_owned
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.leaves import decode_table

from .. import scratch
from ..kernels import kernel
from .arena import Arena
from .pool import Bytes

_Int32s = NDArray[np.int32]
# Of a field's frames, for it to be listed in full. Windows repeat more than this.
_FEWEST_DISTINCT = 0.6


@kernel("UniTuple(i8, 2)(i4[::1], i4[::1], i8, i4[::1], i4[:, ::1])")
def _list_frames(
    handles: _Int32s, bases: _Int32s, in_full: int, cells: _Int32s, out: _Int32s
) -> tuple[int, int]:
    """Lists the distinct whole frames, bases included, and then the patches, as they first come.

    Returns how many are whole, and how many there are. The rows of `out` get the list, each
    handle's position in it, and the position of each listed patch's base. `cells` is an empty hash
    table, whose length is a power of two. The first `in_full` handles' patches are all listed.
    """
    count = wholes = 0
    for patches in range(2):
        wholes = count
        for i in range(len(handles)):
            if patches and not bases[i]:
                continue
            wanted = bases[i] if bases[i] and not patches else handles[i]
            cell = (wanted * 2654435769 >> 16) & (len(cells) - 1)
            while cells[cell] and out[0, cells[cell] - 1] != wanted:
                cell = (cell + 1) & (len(cells) - 1)
            if not cells[cell] or (patches and i < in_full):
                out[0, count], out[2, count] = wanted, out[1, i]
                cells[cell] = count = count + 1
            out[1, i] = cells[cell] - 1
    return wholes, count


def read_table(
    arena: Arena, handles: _Int32s, frame_bytes: int, first_field: int = 0, *, later: bool = False
) -> tuple[FrameTable, _Int32s]:
    """The frames as they are stored, and each handle's position. A handle of 0 gives zeros.

    Where it repeats few patches, the `first_field` leading handles get consecutive positions. The
    SDK then uses that part of the decoded table as the field, and saves a copy. `later` is as for
    `Arena.read`.
    """
    out, bases = np.empty((3, 2 * len(handles)), np.int32), arena.bases(handles)
    cells = np.zeros(4 << len(handles).bit_length(), np.int32)
    wholes, count = _list_frames(handles, bases, 0, cells, out)
    distinct = out[1, :first_field].max(initial=-1) + 1 - wholes
    if _FEWEST_DISTINCT * first_field <= distinct < first_field and bases[:first_field].all():
        wholes, count = _list_frames(handles, bases, first_field, np.zeros_like(cells), out)
    sizes, data = arena.read(out[0, :count], later=later and bool(handles.all()))
    sizes, end = sizes[:wholes], sizes[:wholes].sum()
    patches = Patches(pack(out[2, wholes:count]), data[end:].data) if count > wholes else None
    data = data[:end]
    if not sizes.all():
        scratch.need(len(data))
        blank, position = _blank(frame_bytes), sizes.argmin()
        start, sizes[position] = sizes[:position].sum(), len(blank)
        data = np.concatenate([data[:start], blank, data[start:]])
    return FrameTable(pack(sizes), data.data, patches), out[1, : len(handles)]


def read_raw(arena: Arena, handles: NDArrayAny, frame_bytes: int) -> tuple[Bytes, NDArrayAny]:
    """Rows of bytes, and the row of each handle."""
    table, positions = read_table(arena, handles, frame_bytes)
    # The caller makes a frame for each handle of these rows.
    scratch.need(_decoding_bytes(table, frame_bytes) + len(handles) * frame_bytes)
    return decode_table(table, frame_bytes), positions


def _decoding_bytes(table: FrameTable, frame_bytes: int) -> int:
    patched = table.patches.bases.shape[0] if table.patches else 0
    return table.data.nbytes + (2 * table.sizes.shape[0] + 2 * patched) * frame_bytes


def without_patches(table: FrameTable, frame_bytes: int) -> FrameTable:
    """The same frames at the same positions, for clients that know only LZ4.

    Those that were patches go uncompressed: compressing a batch would take the server ten times
    as long as the rest of its request.
    """
    if table.patches is None:
        return table
    scratch.need(3 * _decoding_bytes(table, frame_bytes) // 2)
    sizes = unpack_owned(table.sizes)
    blocks = frames.leave_uncompressed(decode_table(table, frame_bytes)[len(sizes) :])
    sizes = np.append(sizes, np.full(len(blocks), blocks.shape[1]))
    return FrameTable(pack(sizes), memoryview(b"".join([table.data, blocks.data])))


@functools.lru_cache(maxsize=16)
def _blank(frame_bytes: int) -> NDArrayAny:
    return np.frombuffer(frames.compress(memoryview(bytes(frame_bytes))), np.uint8)

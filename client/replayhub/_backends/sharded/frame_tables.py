"""The tables of frames in messages whose rows are picked or joined."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from ...protocol.data.arrays import Frames, FrameTable, Leaf, Patches, bytes_of, pack, unpack_owned
from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.frames import Stacking


def _frame_bytes(coding: Frames) -> int:
    return Stacking(coding.dtype, coding.shape, coding.axis).frame_bytes


def trim(leaves: Sequence[Leaf]) -> None:
    """Keep only the frames that these leaves of a request still use."""
    for first in leaves:
        if first.frames is None or first.frames.table is None:
            continue
        size, table = _frame_bytes(first.frames), first.frames.table
        sharers = [leaf for leaf in leaves if leaf.frames and _frame_bytes(leaf.frames) == size]
        used = np.unique(np.concatenate([unpack_owned(leaf).ravel() for leaf in sharers]))
        sizes = unpack_owned(table.sizes)
        stops = sizes.cumsum()[used]
        spans = zip((stops - sizes[used]).tolist(), stops.tolist(), strict=True)
        kept = memoryview(b"".join([table.data[start:stop] for start, stop in spans]))
        first.frames = replace(first.frames, table=FrameTable(pack(sizes[used]), kept))
        for leaf in sharers:
            leaf.data = bytes_of(used.searchsorted(unpack_owned(leaf)).astype(np.int32))


def _join_tables(tables: Sequence[FrameTable]) -> tuple[FrameTable, list[NDArrayAny]]:
    """One table, and for each of these, where its frames are in that one."""
    sizes = np.concatenate([unpack_owned(table.sizes) for table in tables])
    joined = FrameTable(pack(sizes), memoryview(b"".join([table.data for table in tables])))
    moves, bases, patches = [], [], []
    next_whole, next_patched = 0, len(sizes)
    for table in tables:
        wholes = table.sizes.shape[0]
        patched = table.patches.bases.shape[0] if table.patches else 0
        move = np.arange(next_whole, next_whole + wholes + patched, dtype=np.int32)
        if table.patches:
            move[wholes:] = np.arange(next_patched, next_patched + patched)
            bases.append(unpack_owned(table.patches.bases) + next_whole)
            patches.append(table.patches.data)
        moves.append(move)
        next_whole, next_patched = next_whole + wholes, next_patched + patched
    if patches:
        joined.patches = Patches(pack(np.concatenate(bases)), memoryview(b"".join(patches)))
    return joined, moves


class Joiner:
    """Joins the tables of several replies, one field after another."""

    def __init__(self) -> None:
        # By the size of a frame: where each reply's frames are in the joined table.
        self._moves: dict[int, list[NDArrayAny]] = {}

    def join(self, parts: Sequence[Leaf]) -> tuple[Frames, list[NDArrayAny]]:
        """Of one field's leaf in each reply: its coding, and each one's positions in the table."""
        coding = parts[0].frames
        assert coding is not None
        size = _frame_bytes(coding)
        if tables := [part.frames.table for part in parts if part.frames and part.frames.table]:
            table, self._moves[size] = _join_tables(tables)
            coding = replace(coding, table=table)
        moves = zip(parts, self._moves[size], strict=True)
        return coding, [move.take(unpack_owned(part)) for part, move in moves]

"""The tables of frames in messages whose rows are picked or joined."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from ...protocol.data.arrays import Frames, FrameTable, Leaf, bytes_of, pack, unpack_owned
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


class Joiner:
    """Joins the tables of several replies, one field after another."""

    def __init__(self) -> None:
        # By the size of a frame: where each reply's frames start in the joined table.
        self._starts: dict[int, list[int]] = {}

    def join(self, parts: Sequence[Leaf]) -> tuple[Frames, list[NDArrayAny]]:
        """Of one field's leaf in each reply: its coding, and each one's positions in the table."""
        coding = parts[0].frames
        assert coding is not None
        size = _frame_bytes(coding)
        if tables := [part.frames.table for part in parts if part.frames and part.frames.table]:
            sizes = [unpack_owned(table.sizes) for table in tables]
            self._starts[size] = np.cumsum([0, *map(len, sizes[:-1])]).tolist()
            data = memoryview(b"".join([table.data for table in tables]))
            coding = replace(coding, table=FrameTable(pack(np.concatenate(sizes)), data))
        starts = zip(parts, self._starts[size], strict=True)
        return coding, [unpack_owned(part) + start for part, start in starts]

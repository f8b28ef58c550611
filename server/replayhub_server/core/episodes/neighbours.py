"""The steps at given distances from others, in the same episode and on the same side of any cut."""

from collections.abc import Sequence

import numpy as np

from ..change import ENDED
from ..kernels import Ints, Mask, at, kernel, prefetch
from .links import Links
from .skips import BACK, FORWARD, Flags, Pointers, Skips, travel


@kernel(
    "void(i4[::1], u1[::1], i4[:, ::1], i8, i8[::1], i8[::1], i8[::1], b1, i8[:, ::1], b1[:, ::1])"
)
def _visit(
    pointers: Pointers,
    flags: Flags,
    skips: Skips,
    direction: int,
    columns: Ints,
    gaps: Ints,
    starts: Ints,
    repeats_edge: bool,
    steps: Ints,
    real: Mask,
) -> None:
    """Fills these columns, each of which is its gap further from the start than the one before."""
    here, inside = starts.copy(), np.ones(len(starts), np.bool_)
    for row in range(len(starts)):
        prefetch(pointers.ctypes.data + 4 * starts[row], 1)
        prefetch(flags.ctypes.data + starts[row], 1)
    # Across the rows first, so that their cache misses overlap.
    for i in range(len(columns)):
        column, gap = at(columns[i]), gaps[i]
        for row in range(len(starts)):
            slot = here[row]
            if gap == 1 and inside[row]:
                other = pointers[at(slot)] - 1
                if other < 0 or flags[at(other if direction == BACK else slot)] & ENDED:
                    inside[row] = False
                else:
                    here[row] = other
            elif gap and inside[row]:
                here[row], done = travel(pointers, flags, skips, direction, slot, gap)
                inside[row] = done == gap
            real[row, column] = inside[row]
            steps[row, column] = here[row] if inside[row] or repeats_edge else -1


class Neighbours:
    """One list of offsets, in any order and with any repeats, as one walk in each direction."""

    def __init__(self, offsets: Sequence[int], *, repeats_edge: bool) -> None:
        self.count, self._repeats_edge = len(offsets), repeats_edge
        distances = np.array(offsets, np.int64)
        order = distances.argsort()
        behind = int(np.count_nonzero(distances < 0))
        self._walks = [
            (direction, columns, np.diff(np.abs(distances[columns]), prepend=0))
            for direction, columns in (
                (BACK, order[:behind][::-1].copy()),
                (FORWARD, order[behind:]),
            )
            if len(columns)
        ]

    def work(self, most_for_one: int) -> int:
        """For each start, in steps. The skip list keeps a long way from costing its length."""
        return sum(int(gaps.clip(1, most_for_one).sum()) for _, _, gaps in self._walks)

    def find(self, links: Links, starts: Ints, steps: Ints, real: Mask) -> None:
        """Fills a row of `steps` and `real` for each start.

        Where the episode has no such step, `steps` gets the nearest that it has, or else -1.
        """
        # The kernel checks no bounds.
        assert steps.shape == real.shape == (len(starts), self.count)
        flags, skips, edge = links.flags, links.skips, self._repeats_edge
        for direction, columns, gaps in self._walks:
            pointers = links.after if direction == FORWARD else links.before
            _visit(pointers, flags, skips, direction, columns, gaps, starts, edge, steps, real)

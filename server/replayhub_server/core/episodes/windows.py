"""The slots at which a window of some shape can start, kept current as the buffer changes.

Drawing from all slots and rejecting bad starts would be slow when few are good, and could not
give true probabilities.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..change import ENDED
from ..index.population import Population, in_chunks
from ..index.slots import Slots
from ..kernels import PIECE, Ints, Mask, at, kernel, pieces
from .links import Links
from .skips import ALL_THE_WAY, BACK, FORWARD, Flags, Pointers, Skips, travel

# One column (1), a sum tree and an order tree (10). A window of a fixed length also has its runs.
WHOLE_BYTES_PER_SLOT = 11
BYTES_PER_SLOT = WHOLE_BYTES_PER_SLOT + 2


class Window(NamedTuple):
    """A length of 0 stands for a whole episode."""

    length: int
    stride: int = 1
    cross_episodes: bool = False


WHOLE_EPISODES = Window(0)


@kernel(
    "Tuple((i8[::1], i8, i8))(u2[::1], b1[::1], i8[::1], "
    "i4[::1], i4[::1], i4[::1], u1[::1], i4[:, ::1], i8, i8, b1, i8[::1])"
)
def _update(
    runs: NDArray[np.uint16],
    valid: Mask,
    ids: Ints,
    before: Pointers,
    after: Pointers,
    numbers: Pointers,
    flags: Flags,
    skips: Skips,
    length: int,
    stride: int,
    cross_episodes: bool,
    dirty: Ints,
) -> tuple[Ints, int, int]:
    """Returns the slots whose validity flipped, how many more are valid, and the longest window.

    A slot's run is how many steps follow on from it, up to `length`. It depends on the next slot's
    alone, so changes spread backwards. An episode's end goes straight to its first step instead.
    """
    flipped = [np.int64(0) for _ in range(0)]
    gained, longest = 0, length
    # Newest first, so that a batch of one stream's steps is walked once.
    for slot in dirty[::-1]:
        while slot >= 0:
            ended = flags[at(slot)] & ENDED
            number = numbers[at(slot)] if flags[at(slot)] else 0
            starts, earlier = False, -1
            if length:
                goes_on = after[at(slot)] and (cross_episodes or not ended)
                ahead = int(runs[at(after[at(slot)] - 1)]) if goes_on else 0
                run = min(ahead + 1, length) if ids[at(slot)] else 0
                starts = run == length and (stride == 1 or number % stride == 1)
                if run != runs[at(slot)]:
                    runs[at(slot)], earlier = run, before[at(slot)] - 1
            elif number == 1:
                last, steps = travel(after, flags, skips, FORWARD, slot, ALL_THE_WAY)
                if flags[last] & ENDED:
                    starts, longest = True, max(longest, steps + 1)
            elif ended:
                first, steps = travel(before, flags, skips, BACK, slot, ALL_THE_WAY)
                earlier = first if steps else -1
            if starts != valid[at(slot)]:
                valid[at(slot)] = starts
                gained += 1 if starts else -1
                flipped.append(slot)
            slot = earlier
    return np.array(flipped), gained, longest


class WindowStarts(Population):
    def __init__(self, window: Window, slots: Slots, links: Links) -> None:
        valid = np.zeros(slots.capacity, np.bool_)
        super().__init__(valid, slots.ids, slots.priorities, slots.rule)
        runs = np.zeros(slots.capacity if window.length else 0, np.uint16)
        self._arguments = (
            *(runs, valid, slots.ids),
            *(links.before, links.after, links.numbers, links.flags, links.skips),
            *(window.length, window.stride, window.cross_episodes),
        )
        # No window that it has or has had is longer.
        self.longest = window.length
        # Without streams there are no episodes, and the columns can stay untouched.
        if window.length or links.in_streams:
            for chunk in in_chunks(slots.high_water):
                self.update(chunk, slots.high_water)

    def update(self, dirty: Ints, high_water: int) -> None:
        """`dirty` has every slot whose item, end or next step has changed.

        It also has the earliest step of each episode that was cut or joined.
        """
        if len(dirty) > PIECE:
            for piece in reversed(list(pieces(len(dirty)))):
                self.update(dirty[piece], high_water)
            return
        flipped, gained, longest = _update(*self._arguments, dirty)
        self.high_water = high_water
        if len(flipped):
            self.size += gained
            self.longest = max(self.longest, longest)
            self.refresh(flipped)

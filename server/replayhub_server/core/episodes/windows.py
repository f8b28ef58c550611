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
from ..kernels import Ints, Mask, at, kernel
from .links import Flags, Links, Pointers

# Two columns (3), a sum tree and an order tree (10).
BYTES_PER_SLOT = 13


class Window(NamedTuple):
    """A length of 0 stands for a whole episode."""

    length: int
    stride: int = 1
    cross_episodes: bool = False


WHOLE_EPISODES = Window(0)


@kernel(
    "Tuple((i8[::1], i8))"
    "(u2[::1], b1[::1], i8[::1], i4[::1], i4[::1], i4[::1], u1[::1], i8, i8, b1, i8[::1])"
)
def _update(
    runs: NDArray[np.uint16],
    valid: Mask,
    ids: Ints,
    before: Pointers,
    after: Pointers,
    numbers: Pointers,
    flags: Flags,
    length: int,
    stride: int,
    cross_episodes: bool,
    dirty: Ints,
) -> tuple[Ints, int]:
    """Returns the slots whose validity flipped, and the change in the count of valid ones.

    A slot's run is how many steps follow on from it, up to `length`. For whole episodes it is 1
    if they reach an end. It depends on the next slot's alone, so changes spread backwards.
    """
    flipped = [np.int64(0) for _ in range(0)]
    gained = 0
    # Newest first, so that a batch of one stream's steps is walked once.
    for start in dirty[::-1]:
        slot = at(start)
        while True:
            ended = flags[slot] & ENDED
            goes_on = after[slot] and (cross_episodes or not ended)
            ahead = int(runs[at(after[slot] - 1)]) if goes_on else 0
            number = numbers[slot] if flags[slot] else 0
            if ids[slot] == 0:
                run, starts = 0, False
            elif length == 0:
                run = 1 if ended else ahead
                starts = run == 1 and number == 1
            else:
                run = min(ahead + 1, length)
                starts = run == length and (stride == 1 or number % stride == 1)
            if starts != valid[slot]:
                valid[slot] = starts
                gained += 1 if starts else -1
                flipped.append(np.int64(slot))
            same, runs[slot] = run == runs[slot], run
            if same or not before[slot]:
                break
            slot = at(before[slot] - 1)
    return np.array(flipped), gained


class WindowStarts(Population):
    def __init__(self, window: Window, slots: Slots, links: Links) -> None:
        valid = np.zeros(slots.capacity, np.bool_)
        super().__init__(valid, slots.ids, slots.priorities, slots.rule)
        runs = np.zeros(slots.capacity, np.uint16)
        self._arguments = (
            *(runs, valid, slots.ids),
            *(links.before, links.after, links.numbers, links.flags),
            *(window.length, window.stride, window.cross_episodes),
        )
        # Without streams there are no episodes, and the columns can stay untouched.
        if window.length or links.in_streams:
            for chunk in in_chunks(slots.high_water):
                self.update(chunk, slots.high_water)

    def update(self, dirty: Ints, high_water: int) -> None:
        """`dirty` has every slot whose item, end or next step has changed."""
        flipped, gained = _update(*self._arguments, dirty)
        self.size += gained
        self.high_water = high_water
        self.refresh(flipped)

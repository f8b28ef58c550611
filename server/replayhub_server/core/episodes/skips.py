"""A skip list over the steps of each episode, so that any distance takes about a hundred moves.

Of each 16 slots one has a node on level 1, of each 16 of those nodes one has a node on level 2,
and so on. A hash picks them, so the steps of an episode get their share wherever they lie. A node
points to the next and the last node of its level in the same episode.

The skips only save time: where one is missing, a walk takes the level below.
"""

import numpy as np
from numpy.typing import NDArray

from ..change import ENDED
from ..kernels import Ints, at, kernel

# These hold slot + 1, so that a new array is all zeros and costs no memory until it is used.
Pointers = NDArray[np.int32]
Flags = NDArray[np.uint8]
# A slot's number is `capacity + slot`. Its node on each level is that number without 4 more bits,
# and has a row here: a pointer in each direction, and then how many steps each of them skips.
Skips = NDArray[np.int32]
FORWARD, BACK = 0, 1
_STEPS, _BITS, _LEVELS = 2, 4, 8
ALL_THE_WAY = 2**62


def no_skips(capacity: int) -> Skips:
    """About half of the rows are in use, which is 16/15 bytes for each slot."""
    return np.zeros(((2 * capacity >> _BITS) + 1, 4), np.int32)


@kernel("i8(i8)", inner=True)
def height(number: int) -> int:
    """On how many levels the slot with this number has a node."""
    levels = 0
    while number >= 2 << _BITS:
        mixed = (number >> _BITS) * 0x2545F491 & 0xFFFFFFFF
        if (mixed ^ mixed >> 15) * 0x2C1B3C6D >> 28 & 15 != number & 15:
            break
        number, levels = number >> _BITS, levels + 1
    return levels


@kernel("UniTuple(i8, 2)(i4[::1], u1[::1], i4[:, ::1], i8, i8, i8)", inner=True)
def travel(
    pointers: Pointers, flags: Flags, skips: Skips, direction: int, slot: int, most: int
) -> tuple[int, int]:
    """The slot `most` steps away in its episode, or the last before a gap, and how far that is."""
    done = 0
    while done < most:
        other, steps = pointers[at(slot)] - 1, 1
        if other < 0 or flags[at(other if direction == BACK else slot)] & ENDED:
            break
        node = len(pointers) + slot
        for _ in range(height(node)):
            node >>= _BITS
            if skips[at(node), direction] and skips[at(node), _STEPS + direction] <= most - done:
                other, steps = skips[at(node), direction] - 1, skips[at(node), _STEPS + direction]
        slot, done = other, done + steps
    return slot, done


@kernel("void(i4[::1], u1[::1], i4[:, ::1], i8, b1)", inner=True)
def mend(before: Pointers, flags: Flags, skips: Skips, slot: int, stays: bool) -> None:
    """Add the skips that end at a step, or remove all that touch or pass one that leaves."""
    base = len(before)
    own, other, steps = height(base + slot), slot, 0
    for level in range(own if stays else _LEVELS):
        shift = _BITS * (level + 1)
        # Back along the level below, to a step that has a node on this one.
        while other == slot or (other >= 0 and height(base + other) <= level):
            if level:
                below = at((base + other) >> (shift - _BITS))
                other, steps = skips[below, BACK] - 1, steps + skips[below, _STEPS + BACK]
            else:
                other, steps = before[at(other)] - 1, steps + 1
                if other >= 0 and flags[at(other)] & ENDED:
                    other = -1
        if other < 0:
            break
        source, target = at((base + other) >> shift), at((base + slot) >> shift)
        if stays:
            skips[source, FORWARD], skips[target, BACK] = slot + 1, other + 1
            skips[source, _STEPS + FORWARD] = skips[target, _STEPS + BACK] = steps
        elif skips[source, FORWARD]:
            skips[(base + skips[source, FORWARD] - 1) >> shift, BACK] = skips[source, FORWARD] = 0
        else:
            # A skip is only ever made from those below it.
            break
    for level in range(0 if stays else own):
        shift = _BITS * (level + 1)
        source = at((base + slot) >> shift)
        if skips[source, FORWARD]:
            skips[(base + skips[source, FORWARD] - 1) >> shift, BACK] = skips[source, FORWARD] = 0


@kernel("void(i4[::1], u1[::1], i4[:, ::1], i8)")
def complete(before: Pointers, flags: Flags, skips: Skips, high_water: int) -> None:
    """Add the skips that are missing where steps were not linked in their order."""
    for level in range(_LEVELS):
        for slot in range(high_water):
            if height(len(before) + slot) > level:
                mend(before, flags, skips, slot, True)


@kernel("void(i4[::1], u1[::1], i4[:, ::1], i8, i8[::1], i8[::1])")
def travel_each(
    pointers: Pointers, flags: Flags, skips: Skips, direction: int, slots: Ints, steps: Ints
) -> None:
    """Like `travel`, whose results replace `slots` and `steps`."""
    for i in range(len(slots)):
        slots[i], steps[i] = travel(pointers, flags, skips, direction, slots[i], steps[i])

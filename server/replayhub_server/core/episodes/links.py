"""Which step follows which.

What is stored of a link is the id of the step before, which never changes: once that step is gone,
so is the link. The slots before and after each slot are worked out from that, like the trees.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..change import ENDED, IN_STREAM, StepPositions
from ..kernels import Floats, Ints, at, index_of, is_run, kernel, prefetch
from . import skips as skip_list
from .skips import ALL_THE_WAY, BACK, FORWARD, Skips, height, mend, travel
from .skips import Flags as Flags
from .skips import Pointers as Pointers

# Five columns (21), and the skip list.
BYTES_PER_SLOT = 23
_LINKS = "i4[::1], i4[::1], u1[::1], i4[:, ::1]"


@kernel(f"Tuple((i8[::1], i8))({_LINKS}, i8[::1])")
def _detach(
    before: Pointers, after: Pointers, flags: Flags, skips: Skips, slots: Ints
) -> tuple[Ints, int]:
    dirty = np.empty(2 * len(slots), np.int64)
    count, in_stream = 0, 0
    for i in range(len(slots)):
        slot = at(slots[i])
        if not flags[slot]:
            continue
        if before[slot] or height(len(before) + slots[i]):
            mend(before, flags, skips, slots[i], False)
        if before[slot]:
            dirty[count] = before[slot] - 1
            after[dirty[count]] = 0
            count += 1
        if after[slot]:
            before[at(after[slot] - 1)] = 0
        in_stream += 1
        before[slot] = after[slot] = flags[slot] = 0
    # Episodes that were cut are no longer whole, which their first steps must learn.
    for i in range(count):
        if flags[dirty[i]] == IN_STREAM:
            dirty[count] = travel(before, flags, skips, BACK, dirty[i], ALL_THE_WAY)[0]
            count += 1
    return dirty[:count], in_stream


@kernel(f"i8[::1]({_LINKS}, i8[::1], i8[::1])")
def _attach(
    before: Pointers, after: Pointers, flags: Flags, skips: Skips, slots: Ints, earlier: Ints
) -> Ints:
    continued, count = np.empty(len(slots), np.int64), 0
    for i in range(len(slots)):
        slot, previous = slots[i], earlier[i]
        if previous >= 0 and flags[at(slot)] and flags[at(previous)] and not after[at(previous)]:
            after[at(previous)] = slot + 1
            before[at(slot)] = previous + 1
            continued[at(count)] = previous
            count += 1
            if height(len(before) + slot):
                mend(before, flags, skips, slot, True)
    return continued[:count]


@kernel(
    f"Tuple((i8[::1], i8))({_LINKS}, i8[::1], i4[::1], i8[::1], i8[::1], i4[::1], u1[::1], i8[::1])"
)
def _replace(
    before: Pointers,
    after: Pointers,
    flags: Flags,
    skips: Skips,
    previous_ids: Ints,
    numbers: Pointers,
    slots: Ints,
    new_previous_ids: Ints,
    new_numbers: Pointers,
    new_flags: Flags,
    earlier: Ints,
) -> tuple[Ints, int]:
    """Returns the slots that `Links.replace` does, and how many more steps are in streams."""
    predecessors, lost = _detach(before, after, flags, skips, slots)
    gained = -lost
    for i in range(len(slots)):
        slot = at(slots[i])
        previous_ids[slot], numbers[slot] = new_previous_ids[i], new_numbers[i]
        flags[slot] = new_flags[i]
        gained += new_flags[i] != 0
    continued = _attach(before, after, flags, skips, slots, earlier)
    dirty, count = np.empty(len(predecessors) + len(continued) + len(slots), np.int64), 0
    # Where `slots` are a run, it is quickly told that they have a continued step already.
    low, high = (slots[0], slots[-1]) if is_run(slots) else (0, -1)
    for others in (predecessors, continued):
        for other in others:
            dirty[count] = other
            count += not low <= other <= high
    for i in range(len(slots)):
        dirty[count + i] = slots[i]
    return dirty[: count + len(slots)], gained


@kernel("void(i4[::1], u1[::1], i8[::1], i8, i8[:, ::1])")
def _walk(after: Pointers, flags: Flags, starts: Ints, stop_at: int, steps: Ints) -> None:
    for row in range(len(starts)):
        steps[row, 0] = starts[row]
        prefetch(after.ctypes.data + 4 * starts[row], 1)
        prefetch(flags.ctypes.data + starts[row], 1)
    # Across the rows first, so that their cache misses overlap.
    for column in range(1, steps.shape[1]):
        for row in range(len(starts)):
            slot = steps[row, column - 1]
            goes_on = slot >= 0 and not flags[slot] & stop_at
            steps[row, column] = after[slot] - 1 if goes_on else -1


@kernel("i8[::1](i4[::1], i8[::1], i8[::1])")
def _chains(after: Pointers, starts: Ints, lengths: Ints) -> Ints:
    slots = np.empty(lengths.sum(), np.int64)
    filled = 0
    for row in range(len(starts)):
        slot = starts[row]
        for _ in range(lengths[row]):
            slots[filled] = slot
            slot = after[slot] - 1
            filled += 1
    return slots


class Links:
    """Links run along a stream, across the ends of its episodes. Every walk stops at a gap."""

    def __init__(self, capacity: int) -> None:
        self._previous_ids = np.zeros(capacity, np.int64)
        self.numbers = np.zeros(capacity, np.int32)
        self.flags = np.zeros(capacity, np.uint8)
        self.before = np.zeros(capacity, np.int32)
        self.after = np.zeros(capacity, np.int32)
        self.skips = skip_list.no_skips(capacity)
        self._arrays = self.before, self.after, self.flags, self.skips
        self.in_streams = 0

    def positions(self, slots: Ints) -> StepPositions | None:
        flags = self.flags[slots]
        if not flags.any():
            return None
        linked = flags != 0
        return StepPositions(
            self._previous_ids[slots] * linked, self.numbers[slots] * linked, flags
        )

    def detach(self, slots: Ints) -> Ints:
        """Forget the items in these slots.

        Returns the slots that lost their next step, and the earliest steps of their episodes.
        """
        dirty, count = _detach(*self._arrays, slots)
        self.in_streams -= count
        return dirty

    def replace(self, slots: Ints, positions: StepPositions, find: Callable[[Ints], Ints]) -> Ints:
        """Put new steps into these slots.

        Returns them, the slots that gained a next step, and those that `detach` returns.
        """
        columns, (previous_ids, numbers, flags) = (self._previous_ids, self.numbers), positions
        earlier = find(previous_ids)
        dirty, gained = _replace(
            *self._arrays, *columns, slots, previous_ids, numbers, flags, earlier
        )
        self.in_streams += gained
        return dirty

    def attach(self, slots: Ints, find: Callable[[Ints], Ints]) -> Ints:
        """Link these slots to their previous steps, and return the slots of those."""
        earlier = find(self._previous_ids[index_of(slots)])
        return _attach(*self._arrays, slots, earlier)

    def complete_skips(self, high_water: int) -> None:
        """After `attach` has linked steps that had later ones already."""
        skip_list.complete(self.before, self.flags, self.skips, high_water)

    def end(self, slots: Ints) -> None:
        self.flags[slots] |= (self.flags[slots] & IN_STREAM) * np.uint8(ENDED)

    def is_first(self, slots: Ints) -> NDArray[np.bool_]:
        return np.asarray((self.numbers[slots] == 1) & (self.flags[slots] != 0))

    def walk(self, starts: Ints, length: int, *, cross_episodes: bool = False) -> Ints:
        """`length` consecutive steps from each start, padded with -1."""
        steps = np.empty((len(starts), length), np.int64)
        _walk(self.after, self.flags, starts, 0 if cross_episodes else ENDED, steps)
        return steps

    def remaining(self, starts: Ints) -> Ints:
        """How many steps of its episode follow on from each start, itself included."""
        return self._travel(FORWARD, starts)[1] + 1

    def chains(self, starts: Ints, lengths: Ints) -> Ints:
        return _chains(self.after, starts, lengths)

    def later(self, starts: Ints, fractions: Floats | None = None) -> Ints:
        """For each start, the step at a fraction of those that remain; by default the last."""
        if fractions is None:
            return self._travel(FORWARD, starts)[0]
        ahead = (fractions * self.remaining(starts)).astype(np.int64)
        return self._travel(FORWARD, starts, ahead)[0]

    def earliest(self, starts: Ints) -> Ints:
        """The first step of each episode that can be reached without a gap."""
        return self._travel(BACK, starts)[0]

    def _travel(self, direction: int, starts: Ints, most: Ints | None = None) -> tuple[Ints, Ints]:
        """The slots that are reached, and how far away they are. It uses up `most`."""
        slots, steps = starts.copy(), np.full(len(starts), ALL_THE_WAY) if most is None else most
        pointers = self.after if direction == FORWARD else self.before
        skip_list.travel_each(pointers, self.flags, self.skips, direction, slots, steps)
        return slots, steps

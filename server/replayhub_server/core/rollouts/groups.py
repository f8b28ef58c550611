"""Which items form a group. A group is known by the slot of its first member.

Groups leave whole, so each key's items, in the order of their ids, are runs of `group_size`.
That is why nothing here is saved.
"""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..kernels import Ints, Mask, at, kernel
from .keys import Key

# Three columns, and for each open group its Python objects and its entry among the timeouts.
BYTES_PER_SLOT, BYTES_PER_GROUP = 12, 400


@kernel("void(i4[::1], i8[::1], i8[::1])")
def _follow(following: NDArray[np.int32], firsts: Ints, members: Ints) -> None:
    count = 0
    for slot in firsts:
        while slot >= 0:
            members[count], slot = slot, following[at(slot)] - 1
            count += 1


@kernel("void(i4[:, ::1], i8[::1], i8[::1])")
def _link(columns: NDArray[np.int32], slots: Ints, previous: Ints) -> None:
    first, following, counts = columns[0], columns[1], columns[2]
    for i in range(len(slots)):
        first[slots[i]] = slots[i] + 1
        if previous[i] >= 0:
            first[slots[i]], following[previous[i]] = first[previous[i]], slots[i] + 1
        counts[first[slots[i]] - 1] += 1


@kernel("i8(i4[:, ::1], i8[::1], i8[::1])")
def _list_firsts(columns: NDArray[np.int32], slots: Ints, firsts: Ints) -> int:
    first, counts, listed = columns[0], columns[2], 0
    # Meanwhile, a negative count marks a group as listed.
    for slot in slots:
        if first[slot] and counts[first[slot] - 1] > 0:
            firsts[listed] = first[slot] - 1
            counts[firsts[listed]] *= -1
            listed += 1
    for i in range(listed):
        counts[firsts[i]] *= -1
    return listed


class Singles:
    """A buffer without `group_by`, where each item is a full group of its own."""

    size, reserved = 1, 0

    def first_of(self, slots: Ints) -> Ints:
        """The first member of each item's group. An empty slot stands for itself."""
        return slots

    def firsts(self, slots: Ints) -> Ints:
        """The first members of these items' groups. A group with several members comes once."""
        return slots

    def counts(self, firsts: Ints) -> Ints:
        return np.ones(len(firsts), np.int64)

    def members(self, firsts: Ints) -> Ints:
        """Group by group, each in the order of its ids."""
        return firsts

    def remove(self, slots: Ints) -> None:
        """Whole groups. Empty slots may be among them."""


class OpenGroup(Struct, gc=False):
    first: int
    last: int
    count: int


class Groups(Singles):
    def __init__(self, capacity: int, size: int) -> None:
        self.size = size
        # The first two hold slot + 1, so that they start as zeros.
        self._columns = np.zeros((3, capacity), np.int32)
        self._first, self._following, self._counts = self._columns
        self.open: dict[Key, OpenGroup] = {}
        self._open_keys: dict[int, Key] = {}
        # How many members the open groups lack.
        self.reserved = 0

    def first_of(self, slots: Ints) -> Ints:
        firsts = self._first[slots]
        return np.where(firsts, firsts - 1, slots)

    def firsts(self, slots: Ints) -> Ints:
        firsts = np.empty(len(slots), np.int64)
        return firsts[: _list_firsts(self._columns, slots, firsts)]

    def counts(self, firsts: Ints) -> Ints:
        return self._counts[firsts].astype(np.int64)

    def members(self, firsts: Ints) -> Ints:
        members = np.empty(self._counts[firsts].sum(), np.int64)
        _follow(self._following, firsts, members)
        return members

    def add(self, slots: Ints, keys: list[Key]) -> None:
        """New items, in the order of their ids."""
        previous = []
        for slot, key in zip(slots.tolist(), keys, strict=True):
            if (group := self.open.get(key)) is None:
                group = self.open[key] = OpenGroup(slot, -1, 0)
                self._open_keys[slot] = key
                self.reserved += self.size
            previous.append(group.last)
            group.last = slot
            group.count += 1
            if group.count == self.size:
                del self.open[key], self._open_keys[group.first]
        self.reserved -= len(slots)
        _link(self._columns, slots, np.array(previous, np.int64))

    def remove(self, slots: Ints) -> None:
        if self.open:
            counts = self._counts[slots]
            for first in slots[(counts > 0) & (counts < self.size)].tolist():
                self.reserved -= self.size - self.open.pop(self._open_keys.pop(first)).count
        self._first[slots] = self._following[slots] = self._counts[slots] = 0

    def admit(self, keys: list[Key], new_groups: int) -> tuple[Mask, int]:
        """Which of these items have a slot, if they may start so many groups. And how many do."""
        spare: dict[Key, int] = {}
        admitted, started = [], 0
        for key in keys:
            if (left := spare.get(key)) is None:
                left = self.size - group.count if (group := self.open.get(key)) else 0
            if not left and started < new_groups:
                left, started = self.size, started + 1
            admitted.append(left > 0)
            spare[key] = left and left - 1
        return np.array(admitted, np.bool_), started

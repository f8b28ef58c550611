"""Eviction rules. A new one is a class here and a line in EVICTIONS."""

import heapq
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ..index.slots import Slots
from ..kernels import Floats, Ints, kernel

Noise = Callable[[int], Floats]


class Ranking(NamedTuple):
    """Of the items that are there at any moment, the one with the least key goes next."""

    # The first few of the held items, in that order, and their keys.
    slots: Ints
    keys: Floats
    # The keys of the new items. If `relative`, each counts from the last victim's key.
    arriving: Floats
    relative: bool = False


class Eviction(Protocol):
    def victims(self, filled: Ints, priorities: Floats, noise: Noise) -> Ints:
        """Slots for the new items beyond the first `len(filled)`, which took the empty ones.

        The choice is that of adding the items one by one, so a slot comes up again where an
        item of this batch is itself evicted.
        """

    def rank(self, count: int, priorities: Floats, noise: Noise) -> Ranking:
        """For eviction by size: `count` of the held items, and new ones with these priorities."""


class Oldest:
    def __init__(self, slots: Slots) -> None:
        self._order = slots.oldest

    def victims(self, filled: Ints, priorities: Floats, noise: Noise) -> Ints:
        count = len(priorities) - len(filled)
        oldest = self._order.first(count)
        if len(oldest) == count:
            return oldest
        return np.resize(np.concatenate([oldest, filled]), count)

    def rank(self, count: int, priorities: Floats, noise: Noise) -> Ranking:
        # Among equal keys the older item goes first.
        return Ranking(self._order.first(count), np.zeros(count), np.zeros(len(priorities)))


class Random:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots

    def victims(self, filled: Ints, priorities: Floats, noise: Noise) -> Ints:
        # Only a full buffer evicts, so every slot holds an item.
        return (noise(len(priorities) - len(filled)) * self._slots.capacity).astype(np.int64)

    def rank(self, count: int, priorities: Floats, noise: Noise) -> Ranking:
        """Each item has an exponential clock, so the next to ring is any of them alike."""
        arriving, held = np.split(noise(len(priorities) + 2 * count), [len(priorities)])
        slots = self._slots.occupancy.locate_distinct(held[::2].copy())
        gaps = -np.log1p(-held[1::2]) / (self._slots.size - np.arange(count))
        return Ranking(slots, gaps.cumsum(), -np.log1p(-arriving), relative=True)


@kernel("i8[::1](i8[::1], f8[::1], f8[::1])")
def _displace(slots: Ints, held: Floats, arriving: Floats) -> Ints:
    # The middle number breaks ties: the older item goes first.
    heap = [(held[i], i, slots[i]) for i in range(len(slots))]
    heapq.heapify(heap)
    victims = np.empty(len(arriving), np.int64)
    for i in range(len(arriving)):
        victims[i] = heap[0][2]
        heapq.heapreplace(heap, (arriving[i], len(slots) + i, victims[i]))
    return victims


class LowestPriority:
    def __init__(self, slots: Slots) -> None:
        self._order = slots.lowest
        self._priorities = slots.priorities

    def victims(self, filled: Ints, priorities: Floats, noise: Noise) -> Ints:
        early, arriving = priorities[: len(filled)], priorities[len(filled) :]
        lowest = self._order.first(len(arriving))
        held = np.concatenate([self._priorities[lowest], early])
        return _displace(np.concatenate([lowest, filled]), held, arriving)

    def rank(self, count: int, priorities: Floats, noise: Noise) -> Ranking:
        lowest = self._order.first(count)
        return Ranking(lowest, self._priorities[lowest], priorities)


# "block" has no rule: stores wait for room instead.
EVICTIONS: dict[str, Callable[[Slots], Eviction] | None] = {
    "oldest": Oldest,
    "random": Random,
    "lowest_priority": LowestPriority,
    "block": None,
}

"""Eviction rules. A new one is a class here and a line in EVICTIONS."""

import heapq
from collections.abc import Callable
from typing import Protocol

import numpy as np

from .kernels import Floats, Ints, kernel
from .slots import Slots

Noise = Callable[[int], Floats]


class Eviction(Protocol):
    def victims(self, filled: Ints, priorities: Floats, noise: Noise) -> Ints:
        """Slots for the new items beyond the first `len(filled)`, which took the empty ones.

        The choice is that of adding the items one by one, so a slot comes up again where an
        item of this batch is itself evicted.
        """


class Oldest:
    def __init__(self, slots: Slots) -> None:
        self._order = slots.oldest

    def victims(self, filled: Ints, priorities: Floats, noise: Noise) -> Ints:
        count = len(priorities) - len(filled)
        oldest = self._order.first(count)
        if len(oldest) == count:
            return oldest
        return np.resize(np.concatenate([oldest, filled]), count)


class Random:
    def __init__(self, slots: Slots) -> None:
        self._capacity = slots.capacity

    def victims(self, filled: Ints, priorities: Floats, noise: Noise) -> Ints:
        # Only a full buffer evicts, so every slot holds an item.
        return (noise(len(priorities) - len(filled)) * self._capacity).astype(np.int64)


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


# "block" has no rule: stores wait for room instead.
EVICTIONS: dict[str, Callable[[Slots], Eviction] | None] = {
    "oldest": Oldest,
    "random": Random,
    "lowest_priority": LowestPriority,
    "block": None,
}

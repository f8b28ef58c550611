"""Eviction rules. A new one is a class here, and its name in `replayhub.protocol.options`."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec import Struct

from replayhub.protocol.messages import DrawOrder

from ..change import Counters
from ..index.slots import Items
from ..kernels import Floats, Ints, kernel
from .randomness import RandomSequence
from .rules import Feature, Rule, register

Noise = Callable[[int], Floats]
# In place of a slot: the new item itself is evicted.
DROP = -1


class Overflow(Struct):
    """A store with more items than there are empty slots."""

    # The empty slots, which the store's first items take.
    filled: Ints
    # How many items come after those.
    count: int
    # Of all the store's items.
    priorities: Floats
    # Before the store.
    counters: Counters
    _random: RandomSequence

    def noise(self) -> Floats:
        """A number in [0, 1) for each of the `count` items. No other item gets the same ones."""
        return self._random.read(self.counters.evicted, self.count)

    def seen(self) -> Ints:
        """For each of the `count` items, how many have come since the last `clear`, with it."""
        # Counters from a file may make no sense, and a rule may derive slots from these numbers.
        before = max(self.counters.inserted - self.counters.inserted_at_clear, 0) + len(self.filled)
        return np.arange(before + 1, before + 1 + self.count, dtype=np.int64)


class Ranking(NamedTuple):
    """Of the items that are there at any moment, the one with the least key goes next."""

    # The first few of the stored items, in that order, and their keys.
    slots: Ints
    keys: Floats
    # The keys of the new items. If `relative`, each counts from the last victim's key.
    arriving: Floats
    relative: bool = False


class Eviction(Rule, ABC):
    """Chooses what leaves a full buffer. It keeps no state that a snapshot would have to save."""

    # A rule that never calls `Overflow.seen` may turn this off. Its files then lack the counter.
    counts_seen: ClassVar[bool] = True

    def __init__(self, slots: Items) -> None:
        self.slots = slots

    @classmethod
    def why_unsupported(cls, feature: Feature) -> str | None:
        reason = super().why_unsupported(feature)
        if feature in ("max_bytes", "groups") and cls.rank is Eviction.rank:
            return reason or "it evicts exactly one item for each new one"
        return reason

    @abstractmethod
    def victims(self, overflow: Overflow) -> Ints:
        """A slot, or DROP, for each of the `overflow.count` items that found no empty one.

        The choice is that of adding the items one by one, so a slot comes up again where an
        item of this batch is itself evicted.
        """

    def rank(self, count: int, priorities: Floats, noise: Noise) -> Ranking:
        """For `max_bytes` and groups: `count` stored items, and new ones with these priorities.

        A rule that leaves this method out is refused together with those.
        """
        raise NotImplementedError

    def first_to_go(self, count: int, noise: Noise) -> Ints:
        """For a buffer that shrinks. Without `rank`, each item is as likely to go as any other."""
        if type(self).rank is Eviction.rank:
            return self.slots.occupancy.locate_distinct(noise(count).copy())
        return self.rank(count, np.empty(0), noise).slots

    def rows_before_ranking(self) -> int:
        """How many slots the next `rank` must look at, to build a tree that it lacks."""
        return 0


EVICTIONS: dict[str, type[Eviction] | None] = {}


@register(EVICTIONS, "oldest")
class EvictOldest(Eviction):
    counts_seen = False

    def __init__(self, slots: Items) -> None:
        super().__init__(slots)
        self._tree = slots.order_tree(DrawOrder())

    def victims(self, overflow: Overflow) -> Ints:
        oldest = self._tree.first(overflow.count)
        if len(oldest) == overflow.count:
            return oldest
        return np.resize(np.concatenate([oldest, overflow.filled]), overflow.count)

    def rank(self, count: int, priorities: Floats, noise: Noise) -> Ranking:
        # Among equal keys the older item goes first.
        return Ranking(self._tree.first(count), np.zeros(count), np.zeros(len(priorities)))


@register(EVICTIONS, "random")
class EvictRandom(Eviction):
    counts_seen = False

    def victims(self, overflow: Overflow) -> Ints:
        # Only a full buffer evicts, so every slot holds an item.
        return (overflow.noise() * self.slots.capacity).astype(np.int64)

    def rank(self, count: int, priorities: Floats, noise: Noise) -> Ranking:
        """Each item gets an exponential lifetime, so the next to go is any of them alike."""
        arriving, stored = np.split(noise(len(priorities) + 2 * count), [len(priorities)])
        slots = self.slots.occupancy.locate_distinct(stored[::2].copy())
        gaps = -np.log1p(-stored[1::2]) / (self.slots.size - np.arange(count))
        return Ranking(slots, gaps.cumsum(), -np.log1p(-arriving), relative=True)

    def rows_before_ranking(self) -> int:
        return 0 if self.slots.has_tree("occupancy") else self.slots.high_water


@kernel("i8[::1](i8[::1], f8[::1], f8[::1])")
def _displace(slots: Ints, stored: Floats, arriving: Floats) -> Ints:
    # The middle number breaks ties: the older item goes first.
    heap = [(stored[i], i, slots[i]) for i in range(len(slots))]
    heapq.heapify(heap)
    victims = np.empty(len(arriving), np.int64)
    for i in range(len(arriving)):
        victims[i] = heap[0][2]
        heapq.heapreplace(heap, (arriving[i], len(slots) + i, victims[i]))
    return victims


@register(EVICTIONS, "lowest_priority")
class EvictLowestPriority(Eviction):
    counts_seen = False

    def __init__(self, slots: Items) -> None:
        super().__init__(slots)
        self._tree = slots.order_tree(DrawOrder("priorities"))

    def victims(self, overflow: Overflow) -> Ints:
        filled, priorities = overflow.filled, overflow.priorities
        early, arriving = priorities[: len(filled)], priorities[len(filled) :]
        lowest = self._tree.first(overflow.count)
        stored = np.concatenate([self.slots.priorities[lowest], early])
        return _displace(np.concatenate([lowest, filled]), stored, arriving)

    def rank(self, count: int, priorities: Floats, noise: Noise) -> Ranking:
        lowest = self._tree.first(count)
        return Ranking(lowest, self.slots.priorities[lowest], priorities)


@register(EVICTIONS, "reservoir")
class Reservoir(Eviction):
    """Algorithm R: the nth item replaces a random one with a chance of capacity / n."""

    unsupported: ClassVar[Mapping[Feature, str]] = {
        "shards": "shards get unequal shares of the items, so the sample would not be uniform",
        "max_times_sampled": "new items would refill the buffer, so the sample would favour them",
        "multi_step": "it keeps steps one by one at random, so few consecutive ones are left",
    }

    def victims(self, overflow: Overflow) -> Ints:
        places = (overflow.noise() * overflow.seen()).astype(np.int64)
        return np.where(places < self.slots.capacity, places, DROP)


# "block" has no rule: stores wait for room instead.
EVICTIONS["block"] = None

"""A wide sum tree: draws slots in proportion to their masses."""

from collections.abc import Callable

import numpy as np

from ..kernels import (
    FAN_OUT,
    Floats,
    Ints,
    Mask,
    aligned,
    at,
    kernel,
    level_starts,
    pieces,
    prefetch,
)

_HALVES = tuple(FAN_OUT >> shift for shift in range(1, FAN_OUT.bit_length()))
# From this many distinct draws on, and from this share of the slots, it is quicker to give every
# item a key than to draw one after another. The tree's contents must not decide it: a buffer that
# was loaded from disk has to repeat the draws of one that never stopped.
_MANY_DRAWS, _LARGE_SHARE = 4096, 1 / 32


@kernel("i8(f8[::1], i8[::1], i8[::1], f8[::1])")
def _assign(nodes: Floats, starts: Ints, slots: Ints, masses: Floats) -> int:
    """Set leaves and update their ancestors. Returns how many more leaves are positive."""
    gained = 0
    # One slot for each run of them that has the same parent.
    dirty, count = np.empty(len(slots), np.int64), 0
    for slot in slots:
        parent = slot // FAN_OUT
        if not count or dirty[at(count - 1)] // FAN_OUT != parent:
            dirty[count] = slot
            count += 1
            prefetch(nodes.ctypes.data + 8 * (slot & -FAN_OUT), 8 * FAN_OUT)
            prefetch(nodes.ctypes.data + 8 * (starts[1] + (parent & -FAN_OUT)), 8 * FAN_OUT)
    for i in range(len(slots)):
        gained += int(masses[i] > 0) - int(nodes[at(slots[i])] > 0)
        nodes[at(slots[i])] = masses[i]
    dirty = dirty[:count]
    for level in range(len(starts) - 1):
        parents = (starts[level + 1] - starts[level]) // FAN_OUT
        if len(dirty) > parents:
            dirty = dirty[:parents]
            for parent in range(parents):
                dirty[parent] = parent * FAN_OUT
        count = 0
        for i in range(len(dirty)):
            parent = dirty[i] // FAN_OUT
            if count and dirty[count - 1] == parent:
                continue
            # Recompute from the children: adding deltas lets rounding error pile up until empty
            # slots have mass.
            first = starts[level] + parent * FAN_OUT
            total = 0.0
            for child in range(FAN_OUT):
                total += nodes[at(first + child)]
            nodes[starts[level + 1] + parent] = total
            dirty[count] = parent
            count += 1
        dirty = dirty[:count]
    return gained


@kernel("void(f8[::1], i8[::1], f8[::1], i8[::1])")
def _descend(nodes: Floats, starts: Ints, targets: Floats, found: Ints) -> None:
    """`found` starts as zeros, and `targets` are used up."""
    before = np.zeros(FAN_OUT)
    # Level by level and without branches, so that the draws' cache misses overlap.
    for level in range(len(starts) - 2, -1, -1):
        summed = -1
        for i in range(len(targets)):
            first, child, target = starts[level] + found[i] * FAN_OUT, 0, targets[i]
            # Near the root, one stratum after another passes through the same node.
            if first != summed:
                total, summed = 0.0, first
                for step in range(FAN_OUT - 1):
                    total += nodes[at(first + step)]
                    before[step + 1] = total
            for step in _HALVES:
                child += step * (before[at(child + step)] <= target)
            target -= before[at(child)]
            # Rounding, or a target equal to the total, can run past the last child with mass.
            while child and nodes[at(first + child)] == 0:
                child, target = child - 1, np.inf
            found[i], targets[i] = found[i] * FAN_OUT + child, target
            if level:
                below = starts[level - 1] + found[i] * FAN_OUT
                prefetch(nodes.ctypes.data + 8 * below, 8 * FAN_OUT)


@kernel("void(f8[::1], i8[::1], f8[::1], b1, i8[::1])")
def _draw(nodes: Floats, starts: Ints, fractions: Floats, stratified: bool, found: Ints) -> None:
    targets = np.empty(len(found))
    for i in range(len(found)):
        targets[i] = ((i + fractions[i]) / len(found) if stratified else fractions[i]) * nodes[-1]
    _descend(nodes, starts, targets, found)


@kernel("void(f8[::1], i8[::1], f8[::1], i8[::1], f8[::1])")
def _descend_distinct(
    nodes: Floats, starts: Ints, fractions: Floats, found: Ints, totals: Floats
) -> None:
    masses, target, zero = np.zeros(len(fractions)), np.zeros(1), np.zeros(1)
    for i in range(len(fractions)):
        target[0], totals[i] = fractions[i] * nodes[-1], nodes[-1]
        _descend(nodes, starts, target, found[i : i + 1])
        masses[i] = nodes[found[i]]
        _assign(nodes, starts, found[i : i + 1], zero)
    _assign(nodes, starts, found, masses)


def _least(keys: Floats, count: int) -> Mask:
    """Which are the `count` least keys, in linear time. Among equals, the first ones."""
    if count >= len(keys):
        return np.ones(len(keys), np.bool_)
    bound = np.partition(keys, count - 1)[count - 1]
    chosen: Mask = keys < bound
    chosen[np.flatnonzero(keys == bound)[: count - np.count_nonzero(chosen)]] = True
    return chosen


class SumTree:
    """Masses by slot. `mass_of` says what they are; `refresh` keeps them current."""

    def __init__(self, capacity: int, mass_of: Callable[[Ints], Floats]) -> None:
        self.mass_of = mass_of
        self._starts = level_starts(capacity)
        self._nodes = aligned(self._starts[-1] + 1, np.float64)
        self.masses = self._nodes[:capacity]
        self.positive = 0

    @property
    def total(self) -> float:
        return float(self._nodes[-1])

    def refresh(self, slots: Ints) -> None:
        self.positive += _assign(self._nodes, self._starts, slots, self.mass_of(slots))

    def locate(self, targets: Floats) -> Ints:
        """The slot at each point from 0 to `total`. It never has a mass of zero."""
        found = np.zeros(len(targets), np.int64)
        _descend(self._nodes, self._starts, targets.copy(), found)
        return found

    def draw(self, fractions: Floats, *, stratified: bool) -> Ints:
        """The slot at each fraction of the total, or of one of as many equal parts of it."""
        found = np.zeros(len(fractions), np.int64)
        _draw(self._nodes, self._starts, fractions, stratified, found)
        return found

    def locate_distinct(self, fractions: Floats) -> Ints:
        """Successive draws, each at a fraction of the mass that the earlier ones left."""
        return self._distinct(fractions)[0]

    def subset(self, fractions: Floats) -> Ints:
        """The slots of as many successive draws as there are numbers, in no particular order."""
        if not self._is_many(len(fractions)):
            return self.locate_distinct(fractions)
        rng = np.random.default_rng((fractions[:4] * 2.0**53).astype(np.uint64))
        return self._least_keys(len(fractions), rng)[0]

    def _is_many(self, count: int) -> bool:
        return count >= max(_MANY_DRAWS, _LARGE_SHARE * len(self.masses))

    def _least_keys(self, count: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Like `locate_with_keys`, in the order of the slots and from one pass over all of them."""
        slots = np.flatnonzero(self.masses > 0)
        keys = rng.standard_exponential(len(slots))
        for piece in pieces(len(slots)):
            part = keys[piece]
            # In logarithms: masses may be hundreds of orders of magnitude apart.
            np.log(np.maximum(part, 5e-324, out=part), out=part)
            part -= np.log(self.masses[slots[piece]])
        chosen = _least(keys, count)
        return slots[chosen], keys[chosen]

    def _distinct(self, fractions: Floats) -> tuple[Ints, Floats]:
        """With the total before each draw."""
        found, totals = np.zeros(len(fractions), np.int64), np.empty(len(fractions))
        _descend_distinct(self._nodes, self._starts, fractions, found, totals)
        return found, totals

    def locate_with_keys(self, count: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Successive draws, and the logarithm of each one's exponential key.

        An item's key is exponential with its mass as the rate. The least keys among several
        trees are therefore successive draws from all of those trees together.
        """
        if self._is_many(count):
            slots, keys = self._least_keys(count, rng)
            order = keys.argsort()
            return slots[order], keys[order]
        slots, totals = self._distinct(rng.random(count))
        return slots, np.logaddexp.accumulate(-rng.gumbel(size=count) - np.log(totals))

"""The largest priority, which most stores ask for, at next to no cost to updates."""

import numpy as np

from ..kernels import Floats, Ints, at, kernel

# Two levels of this many keep a million slots' bounds within the processor's nearest caches.
_WIDTH = 256


@kernel("void(f8[::1], f8[::1], f8[::1], i8[::1])")
def _raise(upper: Floats, lower: Floats, priorities: Floats, slots: Ints) -> None:
    for slot in slots:
        block, priority = at(slot // _WIDTH), priorities[at(slot)]
        if priority > lower[block]:
            lower[block] = priority
            upper[slot // _WIDTH**2] = max(upper[slot // _WIDTH**2], priority)


@kernel("f8(f8[::1], f8[::1], f8[::1], i8[::1])")
def _largest(upper: Floats, lower: Floats, priorities: Floats, ids: Ints) -> float:
    while True:
        group = int(upper.argmax())
        bound, blocks = upper[group], lower[group * _WIDTH : (group + 1) * _WIDTH]
        if bound < 0:
            return -1.0
        block = group * _WIDTH + int(blocks.argmax())
        largest = -1.0
        for slot in range(block * _WIDTH, min((block + 1) * _WIDTH, len(ids))):
            if ids[at(slot)]:
                largest = max(largest, priorities[at(slot)])
        if largest == bound:
            return largest
        lower[block] = largest
        upper[group] = blocks.max()


class MaxPriority:
    """Upper bounds for blocks of slots. A change only raises them; a question lowers those that
    stand above its answer. Those are few, unless most priorities fell since the last question.
    """

    def __init__(self, ids: Ints, priorities: Floats) -> None:
        self._ids = ids
        lower = np.full(-(-len(ids) // _WIDTH), -1.0)
        self._arrays = np.full(-(-len(lower) // _WIDTH), -1.0), lower, priorities

    def refresh(self, slots: Ints) -> None:
        _raise(*self._arrays, slots)

    def largest(self, default: float) -> float:
        """Of the live items' priorities."""
        largest = _largest(*self._arrays, self._ids)
        return default if largest < 0 else largest

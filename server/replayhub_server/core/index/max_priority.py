"""The largest priority, which most stores ask for, at next to no cost to updates."""

import numpy as np

from .. import scratch
from ..kernels import Floats, Ints, at, kernel

# Two levels of this many keep a million slots' bounds within the processor's nearest caches.
_WIDTH = 256
# Looking at this many blocks takes a few milliseconds.
_FEW_BLOCKS = 2048


@kernel("void(f8[::1], f8[::1], f8[::1], i8[::1], f8[::1])")
def _assign(upper: Floats, lower: Floats, priorities: Floats, slots: Ints, values: Floats) -> None:
    for i in range(len(slots)):
        slot, priority = slots[i], values[i]
        priorities[at(slot)], block = priority, at(slot // _WIDTH)
        if priority > lower[block]:
            lower[block] = priority
            upper[slot // _WIDTH**2] = max(upper[slot // _WIDTH**2], priority)


@kernel("i8(f8[::1], i8, i8)", inner=True)
def _argmax(values: Floats, start: int, most: int) -> int:
    """Among `most` or fewer from `start` on. NumPy's takes far longer to compile."""
    best, largest = start, values[start]
    for index in range(start + 1, min(start + most, len(values))):
        if values[at(index)] > largest:
            best, largest = index, values[at(index)]
    return best


@kernel("f8(f8[::1], f8[::1], f8[::1], i8[::1], i8)")
def _largest(upper: Floats, lower: Floats, priorities: Floats, ids: Ints, blocks: int) -> float:
    """-1 without items, and infinite if that many blocks do not tell."""
    for _ in range(blocks):
        group = _argmax(upper, 0, len(upper))
        if upper[group] < 0:
            return -1.0
        block = _argmax(lower, group * _WIDTH, _WIDTH)
        largest = -1.0
        for slot in range(block * _WIDTH, min((block + 1) * _WIDTH, len(ids))):
            if ids[at(slot)]:
                largest = max(largest, priorities[at(slot)])
        if largest == upper[group]:
            return largest
        lower[block] = largest
        upper[group] = lower[_argmax(lower, group * _WIDTH, _WIDTH)]
    return np.inf


class MaxPriority:
    """Upper bounds for blocks of slots. A change only raises them; a question lowers those that
    stand above its answer. Those are few, unless most priorities fell since the last question.
    """

    def __init__(self, ids: Ints, priorities: Floats) -> None:
        self._ids = ids
        lower = np.full(-(-len(ids) // _WIDTH), -1.0)
        self._arrays = np.full(-(-len(lower) // _WIDTH), -1.0), lower, priorities

    def assign(self, slots: Ints, priorities: Floats) -> None:
        """Writes the priorities into their column."""
        _assign(*self._arrays, slots, priorities)

    def largest(self, default: float) -> float:
        """Of the live items' priorities."""
        largest = _largest(*self._arrays, self._ids, _FEW_BLOCKS)
        if largest == np.inf:
            scratch.need(0, len(self._ids))
            largest = _largest(*self._arrays, self._ids, len(self._ids))
        return default if largest < 0 else largest

"""Chooses items to show. It builds no tree, which every later store would have to update."""

import numpy as np

from ..core import scratch
from ..core.index.population import in_chunks
from ..core.index.slots import Slots
from ..core.kernels import Floats, Ints, index_of

# Below this share of live slots, guessing costs more than listing them.
_DENSE = 1 / 64


def at_random(slots: Slots, count: int, rng: np.random.Generator) -> Ints:
    """About `count` distinct live slots, at most, in random order. All, if there are no more."""
    ids = slots.ids[: slots.high_water]
    if slots.size <= 4 * count or slots.size < _DENSE * slots.high_water:
        scratch.need(16 * slots.size, slots.high_water)
        return rng.permutation(np.flatnonzero(ids))[:count]
    guesses = np.unique(
        rng.integers(0, slots.high_water, (2 * count + 16) * slots.high_water // slots.size)
    )
    return rng.permutation(guesses[ids[guesses] != 0])[:count]


def newest(slots: Slots, count: int) -> Ints:
    return _largest(slots, slots.ids, count)


def highest(slots: Slots, count: int) -> Ints:
    return _largest(slots, slots.priorities, count)


def _largest(slots: Slots, keys: Ints | Floats, count: int) -> Ints:
    """Live slots by their keys, which are not negative. Among equals, any."""
    scratch.need(0, slots.high_water)
    best = np.empty(0, np.int64)
    for chunk in in_chunks(slots.high_water):
        floor, part = keys[best[-1]] if len(best) == count else -1, index_of(chunk)
        best = np.concatenate([best, chunk[(keys[part] > floor) & (slots.ids[part] != 0)]])
        if len(best) > count:
            best = best[np.argpartition(-keys[best], count)[:count]]
        best = best[np.argsort(-keys[best], kind="stable")]
    return best

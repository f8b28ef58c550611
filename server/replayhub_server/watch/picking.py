"""Chooses items to look at. It builds no tree, which every later store would have to mend."""

import numpy as np

from ..core.kernels import Ints, index_of
from ..core.population import in_pieces
from ..core.slots import Slots

# Below this share of live slots, guessing costs more than listing them.
_DENSE = 1 / 64


def at_random(slots: Slots, count: int, rng: np.random.Generator) -> Ints:
    """About `count` distinct live slots, at most, in random order. All, if there are no more."""
    ids = slots.ids[: slots.reach]
    if slots.size <= 4 * count or slots.size < _DENSE * slots.reach:
        return rng.permutation(np.flatnonzero(ids))[:count]
    guesses = np.unique(rng.integers(0, slots.reach, (2 * count + 16) * slots.reach // slots.size))
    return rng.permutation(guesses[ids[guesses] != 0])[:count]


def newest(slots: Slots, count: int) -> Ints:
    best = np.empty(0, np.int64)
    for piece in in_pieces(slots.reach):
        floor = slots.ids[best[-1]] if len(best) == count else 0
        best = np.concatenate([best, piece[slots.ids[piece[0] : piece[-1] + 1] > floor]])
        best = best[np.argsort(slots.ids[best], kind="stable")[::-1][:count]]
    return best


def highest(slots: Slots, count: int) -> Ints:
    """By priority. Among equals, any."""
    best, priorities = np.empty(0, np.int64), slots.priorities
    for piece in in_pieces(slots.reach):
        floor, part = priorities[best[-1]] if len(best) == count else -1, index_of(piece)
        best = np.concatenate([best, piece[(priorities[part] > floor) & (slots.ids[part] != 0)]])
        if len(best) > count:
            best = best[np.argpartition(-priorities[best], count)[:count]]
        best = best[np.argsort(-priorities[best], kind="stable")]
    return best

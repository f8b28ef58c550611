"""How priorities are spread, from a bounded number of items."""

import numpy as np

from ..core.contents import Contents
from ..core.kernels import Floats
from .reports import PriorityHistogram
from .selection import at_random

LOOKED_AT = 4096
_BINS = 24
# Lower priorities than this share of the highest fall into the first bin.
_RANGE = 1e-12


def report(contents: Contents) -> PriorityHistogram | None:
    slots, traits = contents.slots, contents.delivery.traits
    if not slots.size:
        return None
    # The same slots each time, so that the histogram moves only when priorities do.
    chosen = at_random(slots, LOOKED_AT, np.random.default_rng(0))
    priorities, highest = slots.priorities[chosen], slots.priority_max.largest(default=0.0)
    lowest = priorities[priorities > 0].min(initial=highest)
    edges = _edges(lowest, highest)
    if 0 < lowest < edges[0] * 0.999:
        edges[0] = 0

    def shares(values: Floats, weights: Floats) -> list[float]:
        bins = edges[1:-1].searchsorted(values, "right")
        return list(np.bincount(bins, weights * (values > 0), _BINS).round(6).tolist())

    draws, effective = None, float(slots.size) if traits.random else None
    if traits.by_mass:
        effective, tree = 0.0, slots.masses
        if tree.positive:
            if len(chosen) == slots.size:
                drawn, weights = chosen, tree.masses[chosen] / tree.total
            else:
                # Evenly through the mass: a uniform sample would miss the few that take it all.
                drawn = tree.locate((np.arange(LOOKED_AT) + 0.5) / LOOKED_AT * tree.total)
                weights = np.full(LOOKED_AT, 1 / LOOKED_AT)
            draws = shares(slots.priorities[drawn], weights)
            repeat = float(weights @ (tree.masses[drawn] / tree.total))
            effective = min(max(round(1 / repeat, 6), 1), tree.positive)
    items = shares(priorities, np.full(len(chosen), 1 / len(chosen)))
    zero = float(np.mean(priorities == 0))
    return PriorityHistogram(len(chosen), edges.tolist(), items, draws, zero, highest, effective)


def _edges(lowest: float, highest: float) -> Floats:
    """Between powers of 10, so that the bins seldom move."""
    least, most = np.log10(np.clip([max(lowest, highest * _RANGE), highest], 1e-300, 1e307))
    least, most = (np.floor(least), np.floor(most) + 1) if highest else (0, 1)
    return np.asarray(np.logspace(least, most, _BINS + 1))

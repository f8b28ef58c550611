"""How priorities are spread, from a bounded number of items."""

from typing import NamedTuple

import numpy as np

from ..core.contents import Contents
from ..core.index.population import Population
from ..core.kernels import Floats, Ints
from .reports import PriorityHistogram
from .selection import at_random

LOOKED_AT = 4096
_BINS = 24
# Lower priorities than this share of the highest fall into the first bin.
_RANGE = 1e-12
# Draws have collapsed if the effective size is under this share of the items.
_COLLAPSED = 0.05
# That cannot happen to under 20 items, so they also have if one item gets this share of them.
_NEARLY_ALL = 0.9


class DrawSpread(NamedTuple):
    """Where the draws of a prioritized sampler go."""

    # Slots that stand for all of them, and the share of the draws that each stands for.
    slots: Ints
    weights: Floats
    effective_size: float
    collapsed: bool
    # The likeliest of those slots, and its probability.
    likeliest: int
    probability: float


def draw_spread(population: Population) -> DrawSpread | None:
    """None if nothing can be drawn. It reads only the sampler's own tree."""
    tree = population.masses
    if not (total := tree.total):
        return None
    if population.high_water <= LOOKED_AT:
        slots = np.arange(population.high_water)
        weights = probabilities = tree.masses[slots] / total
    else:
        # Evenly through the mass: a uniform sample would miss the few that take it all.
        slots = tree.locate((np.arange(LOOKED_AT) + 0.5) / LOOKED_AT * total)
        weights, probabilities = np.full(LOOKED_AT, 1 / LOOKED_AT), tree.masses[slots] / total
    # A large call in a thread may have removed them meanwhile.
    if not (repeat := float(weights @ probabilities)):
        return None
    effective, top = min(max(round(1 / repeat, 6), 1), tree.positive), probabilities.argmax()
    most, size = float(probabilities[top]), population.size
    collapsed = effective < _COLLAPSED * size or (most >= _NEARLY_ALL and size > 1)
    return DrawSpread(slots, weights, effective, collapsed, int(slots[top]), most)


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

    population = contents.sampler.population
    draws, effective, collapsed = None, float(population.size) if traits.random else None, False
    if traits.by_mass:
        effective = 0.0
        if spread := draw_spread(population):
            draws = shares(slots.priorities[spread.slots], spread.weights)
            effective, collapsed = spread.effective_size, spread.collapsed
    return PriorityHistogram(
        looked_at=len(chosen),
        edges=edges.tolist(),
        items=shares(priorities, np.full(len(chosen), 1 / len(chosen))),
        draws=draws,
        zero=float(np.mean(priorities == 0)),
        highest=highest,
        effective_size=effective,
        drawable=population.size,
        collapsed=collapsed,
    )


def _edges(lowest: float, highest: float) -> Floats:
    """Between powers of 10, so that the bins seldom move."""
    least, most = np.log10(np.clip([max(lowest, highest * _RANGE), highest], 1e-300, 1e307))
    least, most = (np.floor(least), np.floor(most) + 1) if highest else (0, 1)
    return np.asarray(np.logspace(least, most, _BINS + 1))

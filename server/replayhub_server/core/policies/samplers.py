"""Samplers. A new one is a class here, and its name in `replayhub.protocol.options`."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from replayhub.protocol.mass import LOG_MAX_WEIGHT
from replayhub.protocol.messages import DrawOrder, Normalize

from ..index.population import Population
from ..index.slots import Items
from ..index.sum_tree import SumTree
from ..kernels import Floats, Ints, at, kernel
from ..system_columns import SYSTEM_COLUMNS, TIMES_SAMPLED
from .randomness import shuffle
from .rules import Feature, Rule, register


class DrawOptions(Struct):
    """How to draw: a request's options, with the buffer's defaults filled in."""

    n: int
    beta: float
    replace: bool
    normalize: Normalize
    stratified: bool
    # For a shard: the slots that the client picked across all shards.
    chosen: Ints | None = None


class Draw(Struct):
    slots: Ints
    probabilities: Floats
    weights: NDArray[np.float32]


def unweighted(slots: Ints) -> Draw:
    return Draw(slots, np.ones(len(slots), np.float64), np.ones(len(slots), np.float32))


class Sampler(Rule, ABC):
    """Draws from `population`. It keeps no state that a snapshot would have to save."""

    # Whether its chances follow the items' masses, so that its draws have importance weights.
    by_mass: ClassVar[bool] = False
    # None if it draws at random. For an order, subclass `Ordered`.
    order: ClassVar[DrawOrder | None] = None

    def __init__(self, population: Population) -> None:
        self.population = population

    @abstractmethod
    def drawable(self) -> int:
        """How many items have a chance of being drawn."""

    @abstractmethod
    def draw(self, options: DrawOptions, noise: Floats) -> Draw:
        """Pick `options.n` slots, using twice as many numbers in [0, 1)."""


SAMPLERS: dict[str, type[Sampler]] = {}


def _pick(tree: SumTree, options: DrawOptions, noise: Floats, *, stratified: bool) -> Ints:
    fractions = noise[: options.n]
    if options.chosen is not None:
        slots = options.chosen.copy()
    elif not options.replace:
        slots = tree.subset(fractions)
    else:
        slots = tree.draw(fractions, stratified=stratified)
    # They come in slot order or heaviest first, and any slice of a batch must be fair.
    shuffle(slots, noise[options.n :])
    return slots


@kernel("void(f8[::1], i8[::1], f8, f8, f8, f8[::1], f4[::1])")
def _weigh(
    masses: Floats,
    slots: Ints,
    total: float,
    unit_mass: float,
    beta: float,
    probabilities: Floats,
    weights: NDArray[np.float32],
) -> None:
    """Probabilities, and weights by which an item of `unit_mass`, or if NaN the lightest, has 1."""
    lightest = np.inf
    for i in range(len(slots)):
        probabilities[i] = masses[at(slots[i])]
        lightest = min(lightest, probabilities[i])
    unit = np.log(lightest if np.isnan(unit_mass) else max(unit_mass, 5e-324))
    for i in range(len(slots)):
        mass = probabilities[i]
        probabilities[i] = mass / total
        # In logarithms: masses may be hundreds of orders of magnitude apart.
        weights[i] = np.exp(min(beta * (unit - np.log(mass)), LOG_MAX_WEIGHT))


@register(SAMPLERS, "uniform")
class Uniform(Sampler):
    def __init__(self, population: Population) -> None:
        super().__init__(population)
        self._tree = population.occupancy

    def drawable(self) -> int:
        return self._tree.positive

    def draw(self, options: DrawOptions, noise: Floats) -> Draw:
        slots = _pick(self._tree, options, noise, stratified=False)
        return Draw(slots, np.full(options.n, 1 / self._tree.total), np.ones(options.n, np.float32))


@register(SAMPLERS, "prioritized")
class Prioritized(Sampler):
    by_mass = True

    def __init__(self, population: Population) -> None:
        super().__init__(population)
        self._tree = population.masses

    def drawable(self) -> int:
        return self._tree.positive

    def draw(self, options: DrawOptions, noise: Floats) -> Draw:
        slots = _pick(self._tree, options, noise, stratified=options.stratified)
        total = self._tree.total
        if options.normalize == "batch":
            unit_mass = np.nan
        elif options.normalize == "buffer":
            unit_mass = self.population.lightest.first_key(default=1.0)
        else:
            unit_mass = total / self.population.size
        probabilities, weights = np.empty(options.n), np.empty(options.n, np.float32)
        _weigh(self._tree.masses, slots, total, unit_mass, options.beta, probabilities, weights)
        return Draw(slots, probabilities, weights)


class Ordered(Sampler):
    """Gives the first items in `order`, which is all that a subclass needs to state."""

    order: ClassVar[DrawOrder]

    def __init__(self, population: Population) -> None:
        super().__init__(population)
        assert isinstance(population, Items), "windows were refused"
        self._tree = population.order_tree(self.order)

    @classmethod
    def why_unsupported(cls, feature: Feature) -> str | None:
        if feature == "windows":
            return "it gives single items in a fixed order"
        column = SYSTEM_COLUMNS.get(cls.order.column or "")
        if feature == "shards" and column and not column.in_replies:
            return f"replies lack {cls.order.column}, by which a client would merge them"
        return super().why_unsupported(feature)

    def drawable(self) -> int:
        return self.population.size

    def draw(self, options: DrawOptions, noise: Floats) -> Draw:
        return unweighted(self._tree.first(options.n))


@register(SAMPLERS, "oldest")
class OldestFirst(Ordered):
    order = DrawOrder()


@register(SAMPLERS, "newest")
class NewestFirst(Ordered):
    order = DrawOrder(newest_first=True)


@register(SAMPLERS, "highest_priority")
class HighestPriorityFirst(Ordered):
    order = DrawOrder("priorities", descending=True)


@register(SAMPLERS, "least_sampled")
class LeastSampledFirst(Ordered):
    order = DrawOrder(TIMES_SAMPLED)

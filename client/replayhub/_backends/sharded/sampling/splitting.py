"""The arithmetic of one sample from several shards."""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ....protocol.data.dtypes import NDArrayAny
from ....protocol.limits import SERIAL_MASK
from ....protocol.mass import LOG_MAX_WEIGHT
from ....protocol.messages import DrawOrder, Normalize, ShardStats
from ..rows import Ints, view

Floats = NDArray[np.float64]


def in_order(order: DrawOrder, ids: Ints, keys: NDArrayAny) -> Ints:
    """Positions, in the order in which an ordered sampler gives these items.

    `keys` are the values of the order's column, and are ignored if it has none.
    """
    serials = ids & SERIAL_MASK
    ages = -serials if order.newest_first else serials
    if order.column is None:
        return ages.argsort(kind="stable")
    if order.descending:
        # The least integer has no negative, but its complement is the greatest.
        keys = -keys if keys.dtype.kind == "f" else ~keys
    return np.lexsort((ages, keys))


def shares(all_stats: Sequence[ShardStats]) -> list[float]:
    masses = [stats.mass for stats in all_stats]
    total = sum(masses) or 1
    return [mass / total for mass in masses]


def first_ids(all_stats: Sequence[ShardStats], n: int, order: DrawOrder | None) -> list[Ints]:
    """Of the items that each shard would give next: its ids among the first `n` of all.

    Without an `order` the keys are exponential, and the least go first.
    """
    upcoming = [stats.upcoming for stats in all_stats if stats.upcoming]
    ids, keys = (np.concatenate([view(own[part]) for own in upcoming]) for part in (0, 1))
    owner = np.arange(len(upcoming)).repeat([own[0].shape[0] for own in upcoming])
    first = (keys.argsort() if order is None else in_order(order, ids, keys))[:n]
    return [ids[first][owner[first] == number] for number in range(len(upcoming))]


def counts(all_stats: Sequence[ShardStats], n: int, rng: np.random.Generator) -> list[int]:
    """How many of `n` random draws each shard makes."""
    if not all_stats[0].replace:
        return _distinct_counts(np.array([stats.drawable for stats in all_stats]), n, rng).tolist()  # type: ignore[no-any-return]
    edges = list(itertools.accumulate([stats.mass for stats in all_stats]))
    total = edges[-1]
    if all_stats[0].stratified:
        # Draw k is at the fraction (k + offset) / n of the mass.
        offset = rng.random()
        below = [math.ceil(edge / total * n - offset) for edge in edges if edge < total]
    else:
        fractions = np.sort(rng.random(n))
        below = fractions.searchsorted([edge / total for edge in edges if edge < total]).tolist()
    # Rounding must not move a draw past the last shard that has mass.
    below += [n] * (len(edges) - len(below))
    return list(map(operator.sub, below, [0, *below]))


def _distinct_counts(drawable: Ints, n: int, rng: np.random.Generator) -> Ints:
    if drawable.sum() < 10**9:  # NumPy's limit.
        return rng.multivariate_hypergeometric(drawable, n)
    places = rng.choice(drawable.sum(), n, replace=False)
    return np.bincount(drawable.cumsum().searchsorted(places, "right"), minlength=len(drawable))


def weights(
    probabilities: Floats, all_stats: Sequence[ShardStats], beta: float, normalize: Normalize
) -> NDArray[np.float32]:
    """In logarithms, as on one server: masses may be hundreds of orders of magnitude apart."""
    logs = np.log(np.maximum(probabilities, 5e-324))
    unit = logs.item(logs.argmin())
    if normalize == "buffer":
        lightest = min((own.lightest for own in all_stats if own.drawable), default=np.inf)
        # Masses may have moved since these were heard, and no weight may pass 1.
        unit = min(np.log(lightest) - np.log(sum(s.mass for s in all_stats) or 1), unit)
    elif normalize == "none":
        unit = -np.log(sum(stats.population for stats in all_stats) or 1)
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(np.minimum(beta * (unit - logs), LOG_MAX_WEIGHT)), np.float32)

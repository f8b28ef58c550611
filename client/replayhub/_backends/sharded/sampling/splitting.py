"""The arithmetic of one sample from several shards."""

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
        return np.argsort(ages, kind="stable")
    if order.descending:
        # The least integer has no negative, but its complement is the greatest.
        keys = -keys if keys.dtype.kind == "f" else ~keys
    return np.lexsort((ages, keys))


def shares(all_stats: Sequence[ShardStats]) -> Floats:
    masses = np.array([stats.mass for stats in all_stats])
    return np.asarray(masses / masses.sum())


def first_ids(all_stats: Sequence[ShardStats], n: int, order: DrawOrder | None) -> list[Ints]:
    """Of the items that each shard would give next: its ids among the first `n` of all.

    Without an `order` the keys are exponential, and the least go first.
    """
    upcoming = [stats.upcoming for stats in all_stats if stats.upcoming]
    ids, keys = (np.concatenate([view(own[part]) for own in upcoming]) for part in (0, 1))
    owner = np.repeat(np.arange(len(upcoming)), [own[0].shape[0] for own in upcoming])
    first = (keys.argsort() if order is None else in_order(order, ids, keys))[:n]
    return [ids[first][owner[first] == number] for number in range(len(upcoming))]


def counts(all_stats: Sequence[ShardStats], n: int, rng: np.random.Generator) -> Ints:
    """How many of `n` random draws each shard makes."""
    if not all_stats[0].replace:
        drawable = np.array([stats.drawable for stats in all_stats])
        if drawable.sum() < 10**9:  # NumPy's limit.
            return rng.multivariate_hypergeometric(drawable, n)
        places = rng.choice(drawable.sum(), n, replace=False)
        return np.bincount(drawable.cumsum().searchsorted(places, "right"), minlength=len(drawable))
    fractions = (np.arange(n) + rng.random()) / n if all_stats[0].stratified else rng.random(n)
    edges = np.cumsum([stats.mass for stats in all_stats])
    # Rounding must not queue_update a draw past the last shard that has mass.
    chosen = edges.searchsorted(
        np.minimum(fractions * edges[-1], np.nextafter(edges[-1], 0)), "right"
    )
    return np.bincount(chosen, minlength=len(edges))


def weights(
    probabilities: Floats, all_stats: Sequence[ShardStats], beta: float, normalize: Normalize
) -> NDArray[np.float32]:
    """In logarithms, as on one server: masses may be hundreds of orders of magnitude apart."""
    logs = np.log(np.maximum(probabilities, 5e-324))
    if normalize == "batch":
        unit = logs.min()
    elif normalize == "buffer":
        lightest = min((own.lightest for own in all_stats if own.drawable), default=np.inf)
        # Masses may have moved since these were heard, and no weight may pass 1.
        unit = min(np.log(lightest) - np.log(sum(s.mass for s in all_stats) or 1), logs.min())
    else:
        unit = -np.log(sum(stats.population for stats in all_stats) or 1)
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(np.minimum(beta * (unit - logs), LOG_MAX_WEIGHT)), np.float32)

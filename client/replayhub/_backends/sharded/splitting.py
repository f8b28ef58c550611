"""The arithmetic of one sample from several shards."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...protocol.limits import SERIAL_MASK
from ...protocol.mass import LOG_MAX_WEIGHT
from ...protocol.messages import Normalize, ShardStats
from .rows import Ints, view

Floats = NDArray[np.float64]


def in_order(sampler: str, ids: Ints, priorities: Floats) -> Ints:
    """Positions, in the order in which an ordered sampler gives these items."""
    serials = ids & SERIAL_MASK
    if sampler == "highest_priority":
        return np.lexsort((serials, -priorities))
    return np.argsort(-serials if sampler == "newest" else serials, kind="stable")


def shares(standings: Sequence[ShardStats]) -> Floats:
    masses = np.array([standing.mass for standing in standings])
    return np.asarray(masses / masses.sum())


def winners(standings: Sequence[ShardStats], n: int, sampler: str) -> list[Ints]:
    """Of the items that each shard would give next: its ids among the first `n` of all."""
    upcoming = [standing.upcoming for standing in standings if standing.upcoming]
    ids, keys = (np.concatenate([view(own[part]) for own in upcoming]) for part in (0, 1))
    owner = np.repeat(np.arange(len(upcoming)), [own[0].shape[0] for own in upcoming])
    first = (keys.argsort() if sampler == "prioritized" else in_order(sampler, ids, keys))[:n]
    return [ids[first][owner[first] == number] for number in range(len(upcoming))]


def counts(standings: Sequence[ShardStats], n: int, rng: np.random.Generator) -> Ints:
    """How many of `n` random draws each shard makes."""
    if not standings[0].replace:
        drawable = np.array([standing.drawable for standing in standings])
        if drawable.sum() < 10**9:  # NumPy's limit.
            return rng.multivariate_hypergeometric(drawable, n)
        places = rng.choice(drawable.sum(), n, replace=False)
        return np.bincount(drawable.cumsum().searchsorted(places, "right"), minlength=len(drawable))
    fractions = (np.arange(n) + rng.random()) / n if standings[0].stratified else rng.random(n)
    edges = np.cumsum([standing.mass for standing in standings])
    # Rounding must not carry a draw past the last shard that has mass.
    chosen = edges.searchsorted(
        np.minimum(fractions * edges[-1], np.nextafter(edges[-1], 0)), "right"
    )
    return np.bincount(chosen, minlength=len(edges))


def weights(
    probabilities: Floats, standings: Sequence[ShardStats], beta: float, normalize: Normalize
) -> NDArray[np.float32]:
    """In logarithms, as on one server: masses may be hundreds of orders of magnitude apart."""
    logs = np.log(np.maximum(probabilities, 5e-324))
    if normalize == "batch":
        unit = logs.min()
    elif normalize == "buffer":
        lightest = min((own.lightest for own in standings if own.drawable), default=np.inf)
        # Masses may have moved since these were heard, and no weight may pass 1.
        unit = min(np.log(lightest) - np.log(sum(s.mass for s in standings) or 1), logs.min())
    else:
        unit = -np.log(sum(standing.population for standing in standings) or 1)
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(np.minimum(beta * (unit - logs), LOG_MAX_WEIGHT)), np.float32)

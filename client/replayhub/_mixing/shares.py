"""From shares to each source's count of rows, and to the order of those rows."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..protocol.errors import InvalidRequestError, counted, show

Shares = Sequence[float | Callable[[int], float]] | Callable[[int], Sequence[float]]


class Schedule:
    """The checked shares of each step."""

    def __init__(self, shares: Shares, sources: int) -> None:
        self._sources = sources
        self.shares = shares if callable(shares) else self._listed(shares, "shares")
        self._fixed: list[float] | None = None
        if not callable(self.shares) and not any(map(callable, self.shares)):
            self._fixed = self._checked(self.shares, "shares")

    def at(self, step: int) -> list[float]:
        if self._fixed is not None:
            return self._fixed
        if callable(self.shares):
            shares = self.shares(step)
        else:
            shares = [share(step) if callable(share) else share for share in self.shares]
        return self._checked(shares, f"the shares of step {step}")

    def _listed(self, shares: Any, what: str) -> list[Any]:
        listed = shares.tolist() if hasattr(shares, "tolist") else shares
        if not isinstance(listed, Sequence) or len(listed) != self._sources:
            raise InvalidRequestError(
                f"{what} are {show(shares)}, but must be a list of "
                f"{counted(self._sources, 'number')}, one for each buffer"
            )
        return list(listed)

    def _checked(self, shares: Any, what: str) -> list[float]:
        values = list(map(_number, self._listed(shares, what)))
        if not (all(value >= 0 for value in values) and 0 < sum(values) < math.inf):
            raise InvalidRequestError(
                f"{what} are {show(shares)}, but must be finite numbers, none negative "
                "and not all 0"
            )
        return values


def _number(share: Any) -> float:
    """NaN for anything else. A schedule from another library may give an array without axes."""
    if getattr(share, "shape", None) == ():
        share = share.item()
    return float(share) if isinstance(share, numbers.Real) else math.nan


def split(
    n: int, shares: Sequence[float], owed: Sequence[float]
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Each source's count, and the fraction of a row that it is owed afterwards.

    A count is its share of `n`, rounded down or up. The sources that are owed most round up.
    """
    total = sum(shares)
    # Rounded, so that 0.1 of 30 is a whole number.
    quotas = [round(n * (share / total), 9) for share in shares]
    counts = [int(quota) for quota in quotas]
    after = [debt + quota % 1 for debt, quota in zip(owed, quotas, strict=True)]
    uneven = [place for place, quota in enumerate(quotas) if quota % 1]
    for place in sorted(uneven, key=lambda place: -after[place])[: n - sum(counts)]:
        counts[place] += 1
        after[place] -= 1
    return tuple(counts), tuple(after)


@functools.lru_cache(maxsize=16)
def interleaving(counts: tuple[int, ...], group_size: int) -> NDArray[np.int64]:
    """Each row's source, with every source spread evenly and groups whole. Do not change it."""
    middles = np.concatenate([(np.arange(count) + 0.5) / count for count in counts if count])
    sources = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
    return sources[np.argsort(middles, kind="stable")].repeat(group_size)

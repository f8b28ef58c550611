"""Which later items a writer offers for reserved slots, and how often."""

import math

import numpy as np

from ...protocol.data.dtypes import NDArrayAny

# Another writer may open the group of an item that was refused, so all are offered again: less
# and less often, and at no more than this rate.
_SOONEST_SECONDS, _LATEST_SECONDS = 0.1, 1.0
_BYTES_PER_SECOND = 1 << 20


class Offers:
    """Every `rows` is `HeldItems.rows`, or a part of it."""

    def __init__(self) -> None:
        # The keys that the last offer found open.
        self._open_keys: NDArrayAny = np.empty(0, np.int64)
        self._pause, self._refused_bytes, self._refused_at = _SOONEST_SECONDS, 0, math.inf

    @property
    def again_at(self) -> float:
        return self._refused_at + max(self._pause, self._refused_bytes / _BYTES_PER_SECOND)

    def choose(self, rows: NDArrayAny, sent_keys: NDArrayAny, now: float) -> NDArrayAny:
        """The oldest item of each key stands for the others, which follow if it is accepted.

        The items of one key must keep their order, so none passes one that is on its way.
        """
        chosen = self._untried(rows, sent_keys)
        if not len(chosen) and now >= self.again_at:
            rows["refused"] = False
            self._pause = min(2 * self._pause, _LATEST_SECONDS)
            self._refused_bytes, self._refused_at = 0, math.inf
            chosen = self._untried(rows, sent_keys)
        return chosen

    def _untried(self, rows: NDArrayAny, sent_keys: NDArrayAny) -> NDArrayAny:
        rows = rows[~np.isin(rows["key"], sent_keys)]
        chosen = np.isin(rows["key"], self._open_keys)
        oldest = np.unique(rows["key"], return_index=True)[1]
        chosen[oldest] |= ~rows["refused"][oldest]
        return np.asarray(rows[chosen])

    def note(self, accepted: NDArrayAny, refused: NDArrayAny, now: float) -> None:
        self._open_keys = np.setdiff1d(accepted["key"], refused["key"])
        if len(accepted):
            self._pause = _SOONEST_SECONDS
        if len(refused):
            self._refused_bytes += int(refused["bytes"].sum())
            self._refused_at = min(self._refused_at, now)

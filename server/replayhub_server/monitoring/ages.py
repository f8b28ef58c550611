"""How old items are. An id says when its item came, so no item needs a timestamp."""

from array import array
from collections import deque

import numpy as np

from ..core.kernels import Floats, Ints
from .reports import Ages

_GRAIN_SECONDS = 0.01
_MAX_POINTS = 2048
# Thinning keeps a point for each 3% of age, so under 800 for a year.
_THINNING = 1.03
_BATCHES, _IDS_OF_A_BATCH = 64, 256
_BINS = 24


class AgeTracker:
    """Keeps points (id, time): the items from that id on were stored no earlier than that."""

    def __init__(self) -> None:
        self._ids, self._times = array("q"), array("d")
        self._draws: deque[tuple[float, bytes]] = deque(maxlen=_BATCHES)

    def stored(self, first_id: int, now: float) -> None:
        if self._times and now - self._times[-1] < _GRAIN_SECONDS:
            return
        self._ids.append(first_id)
        self._times.append(now)
        if len(self._times) > _MAX_POINTS:
            ids, times = np.array(self._ids), np.array(self._times)
            rank = np.log1p((now - times) / _GRAIN_SECONDS) // np.log(_THINNING)
            kept = np.diff(rank, prepend=np.inf) != 0
            self._ids, self._times = array("q", ids[kept]), array("d", times[kept])

    def sampled(self, ids: memoryview, now: float) -> None:
        """`ids` are the bytes of int64."""
        if (step := len(ids) // (8 * _IDS_OF_A_BATCH)) > 1:
            ids = ids.cast("q")[::step]
        self._draws.append((now, ids.tobytes()))

    def stored_at(self, ids: Ints) -> Floats:
        """NaN for items from before the first point."""
        times = np.concatenate([[np.nan], self._times])
        return np.asarray(times[np.array(self._ids).searchsorted(ids, "right")])

    def report(self) -> Ages | None:
        if not self._draws:
            return None
        times, batches = zip(*self._draws, strict=True)
        drawn_at = np.repeat(times, [len(batch) // 8 for batch in batches])
        ages = drawn_at - self.stored_at(np.frombuffer(b"".join(batches), np.int64))
        known = ages[~np.isnan(ages)]
        if not len(known):
            return Ages([], [], len(ages), None)
        # Powers of 2, so that the bins stand still from one second to the next.
        top = 2.0 ** np.ceil(np.log2(max(known.max(), 1.0)))
        edges = np.concatenate([[0], top * 2.0 ** (np.arange(1 - _BINS, 1) / 2)])
        # The unknown are the oldest, so they count toward the median.
        median = float(np.sort(ages)[len(ages) // 2])
        counts = np.histogram(known, edges)[0].tolist()
        return Ages(
            edges.tolist(), counts, len(ages) - len(known), None if np.isnan(median) else median
        )

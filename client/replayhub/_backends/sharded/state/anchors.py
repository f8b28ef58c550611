"""Gives each shard an equal share of one writer's streams.

An episode stays where it began. So if many streams began their episodes on one shard, it would go
on getting all of their steps, while the items of the other shards grew old.
"""

import numpy as np
from numpy.typing import NDArray

# So that streams which skip a step now and then still count as equal.
_TOLERANCE = 0.25


class Anchors:
    def __init__(self) -> None:
        # How many rows each stream has had of late.
        self._rates = np.zeros(0)
        # The most steps that an episode has been seen with, and among how many rows in all.
        self._longest = self._rows = 0

    def note(self, rows: NDArray[np.int64], steps: NDArray[np.int64], memory: int) -> None:
        """A store with so many `rows` for each stream. The last `memory` rows count the most."""
        if len(self._rates) != len(rows):
            self._rates = np.zeros(len(rows))
        # Long enough for each stream to have had many steps.
        kept = np.exp(-rows.sum() / max(memory, 100 * len(rows)))
        self._rates = self._rates * kept + rows
        self._longest = max(self._longest, int(steps.max()))
        self._rows += int(rows.sum())

    def episodes_fit(self, streams: int, rows: float) -> bool:
        """Whether an episode of each stream is known to fit into so many rows together.

        Until that many were stored, an episode that does not fit has had no time to show it.
        """
        return self._longest * streams < rows <= self._rows / 2

    def assign(self, shard_numbers: list[int]) -> NDArray[np.int64]:
        """For each stream, the shard for its new episodes. Those that are left over get -1."""
        rates, anchors = self._rates, np.full(len(self._rates), -1)
        if np.ptp(rates) <= 1:
            # They step together, and a batch may end in the middle of a step, even of the first.
            rates = np.ones(len(rates))
        share = rates.sum() / len(shard_numbers)
        streams = np.flatnonzero((rates > 0) & (rates * (1 - _TOLERANCE) <= share))
        sums = np.concatenate([[0], rates[streams].cumsum()])
        needs, start = sums[1:] - _TOLERANCE * rates[streams], 0
        for number in shard_numbers:
            stop = max(int(needs.searchsorted(sums[start] + share, side="right")), start)
            anchors[streams[start:stop]], start = number, stop
        return anchors

"""Holds the ratio of samples to inserts."""

from msgspec.structs import replace

from replayhub.protocol.limiter import explain

from ..change import Counters


class Limiter:
    """Batches pass whole while the balance is within the tolerance; their excess is carried.

    The balances of a buffer's `shards` add up to the one that it would have on one server.
    """

    def __init__(
        self, samples_per_insert: float | None, tolerance: float | None, min_size: int, shards: int
    ) -> None:
        self._settings = (samples_per_insert, tolerance)
        self._min_size, self._own_min_size = min_size, min_size / shards
        self.ratio = ratio = samples_per_insert or 0.0
        self.tolerance = max(0.1 * ratio * min_size, ratio) if tolerance is None else tolerance

    def start(self) -> Counters:
        return Counters(limiter=self._settings)

    def adopt(self, counters: Counters) -> Counters:
        """Restart the balance at 0 if it was kept under other settings."""
        if counters.limiter == self._settings:
            return counters
        origin = self.balance(counters) + counters.limiter_origin
        return replace(counters, limiter=self._settings, limiter_origin=origin)

    def why_samples_wait(self, counters: Counters) -> str | None:
        if self.ratio and (balance := self.balance(counters)) < -self.tolerance:
            return self._explain(balance, counters)
        return None

    def why_stores_wait(self, counters: Counters) -> str | None:
        if self.ratio and (balance := self.balance(counters)) > self.tolerance:
            return self._explain(balance, counters)
        return None

    def _explain(self, balance: float, counters: Counters) -> str:
        counts = self._min_size, counters.inserted, counters.sampled
        return explain(balance, self.ratio, self.tolerance, *counts)

    def balance(self, counters: Counters) -> float:
        earned = self.ratio * (counters.inserted - self._own_min_size)
        return earned - counters.sampled - counters.limiter_origin

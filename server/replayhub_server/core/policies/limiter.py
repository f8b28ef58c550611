"""Holds the ratio of samples to inserts."""

from msgspec.structs import replace

from ..change import Counters


class Limiter:
    """Batches pass whole while the balance is within the tolerance; their excess is carried."""

    def __init__(
        self, samples_per_insert: float | None, tolerance: float | None, min_size: int
    ) -> None:
        self._settings = (samples_per_insert, tolerance)
        self._min_size = min_size
        self._ratio = ratio = samples_per_insert or 0.0
        self._tolerance = max(0.1 * ratio * min_size, ratio) if tolerance is None else tolerance

    def start(self) -> Counters:
        return Counters(limiter=self._settings)

    def adopt(self, counters: Counters) -> Counters:
        """Restart the balance at 0 if it was kept under other settings."""
        if counters.limiter == self._settings:
            return counters
        origin = self._balance(counters) + counters.limiter_origin
        return replace(counters, limiter=self._settings, limiter_origin=origin)

    def why_samples_wait(self, counters: Counters) -> str | None:
        if self._ratio and (balance := self._balance(counters)) < -self._tolerance:
            return self._explain(
                f"sampling is {-balance:,.10g} items ahead of", "inserts", counters
            )
        return None

    def why_stores_wait(self, counters: Counters) -> str | None:
        if self._ratio and (balance := self._balance(counters)) > self._tolerance:
            return self._explain(f"sampling is {balance:,.10g} items behind", "samples", counters)
        return None

    def _balance(self, counters: Counters) -> float:
        earned = self._ratio * (counters.inserted - self._min_size)
        return earned - counters.sampled - counters.limiter_origin

    def _explain(self, state: str, wanted: str, counters: Counters) -> str:
        return (
            f"the limiter waits for {wanted}: {state} samples_per_insert={self._ratio:g}, "
            f"past the tolerance of {self._tolerance:g} "
            f"({counters.inserted} inserted, {counters.sampled} sampled)"
        )

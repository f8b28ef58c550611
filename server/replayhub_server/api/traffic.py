"""Counts requests, by route. A route is a fixed word, so no client can add a series."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 10, 60)


@dataclass(slots=True)
class Latency:
    """prometheus-client's own histogram takes locks, which one event loop has no need of."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0


class Traffic:
    def __init__(self) -> None:
        self.latency: defaultdict[str, Latency] = defaultdict(Latency)
        # By route and error code.
        self.errors: Counter[tuple[str, str]] = Counter()

    def note(self, route: str, seconds: float, error_code: str | None) -> None:
        latency = self.latency[route]
        latency.counts[bisect_left(BOUNDS, seconds)] += 1
        latency.seconds += seconds
        if error_code is not None:
            self.errors[route, error_code] += 1

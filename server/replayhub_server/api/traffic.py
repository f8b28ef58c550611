"""Counts requests, by route. A route is a fixed word, so no client can add a series."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from replayhub.protocol.commands import COMMANDS
from replayhub.protocol.errors import CannotListenError, FolderInUseError, ReplayHubError

BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 10, 60)


@dataclass(slots=True)
class Latency:
    """prometheus-client's own histogram takes locks, which one event loop has no need of."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0


def _codes(error: type[ReplayHubError]) -> set[str]:
    return {error.code}.union(*map(_codes, error.__subclasses__()))


class Traffic:
    """Every count exists from the start, since Prometheus sees no increase in a first value."""

    def __init__(self) -> None:
        routes = sorted({"manage", "other", *(command.verb for command in COMMANDS.values())})
        # Only a server that is starting has these two.
        codes = sorted(_codes(ReplayHubError) - {CannotListenError.code, FolderInUseError.code})
        self.latency = defaultdict(Latency, {route: Latency() for route in routes})
        # By route and error code.
        self.errors = Counter({(route, code): 0 for route in routes for code in codes})

    def note(self, route: str, seconds: float, error_code: str | None) -> None:
        latency = self.latency[route]
        latency.counts[bisect_left(BOUNDS, seconds)] += 1
        latency.seconds += seconds
        if error_code is not None:
            self.errors[route, error_code] += 1

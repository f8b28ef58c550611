"""Who stores into a buffer."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass
from typing import Self

from . import reports

MAX_WRITERS = 2048
FORGET_SECONDS = 3600
RATE_SECONDS = 5


@dataclass(slots=True)
class WriterStats:
    name: str
    streams: int
    heard_at: float
    # Two earlier (time, items). The rate is taken since the older one.
    older: tuple[float, int]
    newer: tuple[float, int]
    items: int = 0
    in_flight: int = 0

    def __enter__(self) -> Self:
        """For as long as one of its stores is unanswered."""
        self.in_flight += 1
        return self

    def __exit__(self, *error: object) -> None:
        self.in_flight -= 1

    def stored(self, count: int, now: float) -> None:
        if now - self.newer[0] > RATE_SECONDS:
            self.older, self.newer = self.newer, (now, self.items)
        self.items += count
        self.heard_at = now

    def is_active(self, now: float) -> bool:
        return self.in_flight > 0 or now - self.heard_at < 2 * RATE_SECONDS

    def rate(self, now: float) -> float:
        since, before = self.older
        return (self.items - before) / max(now - since, 1) if self.is_active(now) else 0.0


class Writers:
    """The one heard longest ago comes first, and is the first to be forgotten."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[str, str], WriterStats] = OrderedDict()
        self._numbers = itertools.count(1)

    def __len__(self) -> int:
        return len(self._known)

    def note_request(self, sender: str, channel: str, streams: int, now: float) -> WriterStats:
        """A writer keeps its channel. A process's plain stores count as one writer."""
        key = (sender, channel if streams else "")
        if (writer := self._known.get(key)) is None:
            name = f"{sender} #{next(self._numbers)}" if streams else sender
            writer = self._known[key] = WriterStats(name, streams, now, (now, 0), (now, 0))
            if len(self._known) > MAX_WRITERS:
                self._known.popitem(last=False)
        self._known.move_to_end(key)
        writer.heard_at, writer.streams = now, streams
        return writer

    def forget_silent(self, now: float) -> None:
        while self._known:
            first = next(iter(self._known.values()))
            if first.in_flight or now - first.heard_at < FORGET_SECONDS:
                return
            self._known.popitem(last=False)

    def active(self, now: float) -> int:
        return sum(writer.is_active(now) for writer in self._known.values())

    def report(self, now: float, most: int) -> list[reports.WriterReport]:
        return [
            reports.WriterReport(
                w.name, w.streams, w.items, w.rate(now), w.heard_at, w.in_flight > 0
            )
            for w in itertools.islice(reversed(self._known.values()), most)
        ]

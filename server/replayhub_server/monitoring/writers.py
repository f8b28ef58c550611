"""Who stores into a buffer."""

import itertools
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Protocol, Self

from .rate import WINDOW_SECONDS, Rate
from .reports import WriterReport, WriterState

MAX_WRITERS = 2048
FORGET_SECONDS = 3600
# Any store is unanswered for a moment.
_MOMENT_SECONDS = 1


class StoreRequest(Protocol):
    # The seconds that its earlier tries have waited, which may be known only once it waits itself.
    waited: float


@dataclass(slots=True)
class WriterStats:
    name: str
    sender: str
    streams: int
    first_heard_at: float
    heard_at: float
    rate: Rate = field(default_factory=Rate)
    in_flight: int = 0
    # Its newest, until a store is answered. Each of a process's threads may have one.
    request: StoreRequest | None = None
    # When it first asked to store what is not stored yet.
    asked_at: float = 0
    # The last wait that tells of its pace, and when that ended.
    usual_wait: float = 0
    usual_wait_at: float = 0

    def __enter__(self) -> Self:
        """For as long as one of its stores is unanswered."""
        self.in_flight += 1
        return self

    def __exit__(self, *error: object) -> None:
        self.in_flight -= 1
        if not self.in_flight:
            self.request = None

    def stored(self, count: int, now: float) -> None:
        if count:
            self.rate.add(count, now)
        # A learner that takes many items at once lets many stores pass without a wait.
        wait = self._since_asking(now)
        if wait >= self.usual_wait / 2 or now - self.usual_wait_at > WINDOW_SECONDS:
            self.usual_wait, self.usual_wait_at = wait, now
        self.heard_at = self.asked_at = now
        self.request = None

    def waited(self, now: float) -> float:
        return self._since_asking(now) if self.in_flight else 0

    def _since_asking(self, now: float) -> float:
        earlier_tries = self.request.waited if self.request else 0
        return now - min(self.asked_at, self.heard_at - earlier_tries)

    def is_held_up(self, now: float) -> bool:
        """Where stores wait regularly, as for a slow learner, that is part of its pace."""
        return self.waited(now) >= _MOMENT_SECONDS + 2 * self.usual_wait

    def is_active(self, now: float) -> bool:
        return self.in_flight > 0 or now - self.heard_at < WINDOW_SECONDS or self.rate.is_going(now)

    def per_second(self, now: float) -> float:
        return 0.0 if self.is_held_up(now) else self.rate.per_second(now)

    def report(self, state: WriterState, now: float) -> WriterReport:
        figures = self.streams, self.rate.total, self.per_second(now)
        return WriterReport(self.name, *figures, self.heard_at, state, self.waited(now))


class Writers:
    """The one heard longest ago comes first, and is the first to be forgotten."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[str, str], WriterStats] = OrderedDict()
        self._numbers = itertools.count(1)

    def __len__(self) -> int:
        return len(self._known)

    def note_request(self, sender: str, channel: str, streams: int, now: float) -> WriterStats:
        """A process's plain stores count as one writer, and so do those without a `channel`."""
        key = (sender, channel if streams else "")
        if (writer := self._known.get(key)) is None:
            name = f"{sender} #{next(self._numbers)}" if key[1] else sender
            writer = self._known[key] = WriterStats(name, sender, streams, now, now)
            if len(self._known) > MAX_WRITERS:
                self._known.popitem(last=False)
        self._known.move_to_end(key)
        if not writer.in_flight:
            writer.asked_at = now
        writer.heard_at, writer.streams = now, streams
        return writer

    def forget_silent(self, now: float) -> None:
        while self._known:
            first = next(iter(self._known.values()))
            if first.in_flight or now - first.heard_at < FORGET_SECONDS:
                return
            self._known.popitem(last=False)

    def _active(self, now: float) -> list[WriterStats]:
        return [writer for writer in self._known.values() if writer.is_active(now)]

    def active(self, now: float) -> int:
        return len(self._active(now))

    def uneven_rate(self, now: float) -> float | None:
        """The sum of their rates, if that is better than the rate of all their stores together.

        It is where one writer is held up, or sends bursts that the others would hide.
        """
        active = self._active(now)
        uneven = any(one.rate.in_bursts or one.is_held_up(now) for one in active)
        # Otherwise some that are active may have been forgotten.
        if uneven and len(active) < MAX_WRITERS:
            return sum(one.per_second(now) for one in active)
        return None

    def by_state(self, now: float) -> dict[WriterState, list[WriterStats]]:
        """In each state, the one heard last comes first."""
        newest: dict[str, float] = defaultdict(float)
        for one in self._known.values():
            newest[one.sender] = max(newest[one.sender], one.first_heard_at)
        found: dict[WriterState, list[WriterStats]] = defaultdict(list)
        for one in reversed(self._known.values()):
            if one.is_active(now):
                found["waiting" if one.waited(now) >= _MOMENT_SECONDS else "active"].append(one)
            else:
                # Writers that begin together work side by side.
                replaced = newest[one.sender] > max(
                    one.heard_at, one.first_heard_at + WINDOW_SECONDS
                )
                found["replaced" if replaced else "quiet"].append(one)
        return found

    def report(self, now: float, most: int) -> list[WriterReport]:
        """Those who need attention first. Each state leaves room for the next."""
        found, listed = self.by_state(now), list[WriterReport]()
        order: tuple[WriterState, ...] = ("quiet", "waiting", "active", "replaced")
        for position, state in enumerate(order):
            later = sum(len(found[other]) for other in order[position + 1 : -1])
            room = most - len(listed)
            listed += [
                one.report(state, now) for one in found[state][: max(room // 2, room - later)]
            ]
        return listed

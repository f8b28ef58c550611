"""Items a second, whether they come steadily or in bursts."""

import itertools
import math

# A steady rate is the mean over this time. A burst is shorter, and follows a pause.
WINDOW_SECONDS = 5
_PAUSE_SECONDS = 2
# After a longer pause, the next items are a new start rather than the next burst.
_LONGEST_PERIOD_SECONDS = 120
_MARKS = 5


class Rate:
    """Measures from the end of one burst to the end of another, so that it does not swing.

    A mark is the time of a count and the total then. Bursts leave one each, and steady counts one
    a second.
    """

    __slots__ = ("_before", "_burst", "_marks", "_next_mark", "_period", "at", "total")

    def __init__(self) -> None:
        self.total, self.at = 0, -math.inf
        self._marks: list[tuple[float, int]] = []
        # The longest time between two marks.
        self._period = 0.0
        # The first count of the burst that is under way or was the last. None while it is steady.
        self._burst: tuple[float, int] | None = None
        # The total before the first burst.
        self._before = 0
        self._next_mark = -math.inf

    def add(self, count: int, now: float) -> None:
        if now >= self._next_mark:
            self._mark(count, now)
        self.total += count
        self.at = now

    def _mark(self, count: int, now: float) -> None:
        pause, marks = now - self.at, [*self._marks, (self.at, self.total)][-_MARKS:]
        # What came steadily before a pause says nothing about what follows it.
        if pause > (_LONGEST_PERIOD_SECONDS if self._burst else WINDOW_SECONDS):
            self._burst, self._before, marks = (now, self.total + count), self.total, []
        elif pause >= _PAUSE_SECONDS:
            self._burst, marks = (now, self.total + count), marks if self._burst else marks[-1:]
        elif self._burst:
            if now - self._burst[0] < WINDOW_SECONDS:
                return
            marks, self._burst = [self._burst], None
        self._marks, self._next_mark = marks, now + 1
        times = [*(time for time, _ in marks), now]
        gaps = (later - earlier for earlier, later in itertools.pairwise(times))
        self._period = max(gaps, default=0) if self._burst else pause

    @property
    def in_bursts(self) -> bool:
        return self._period >= _PAUSE_SECONDS

    def is_going(self, now: float) -> bool:
        """False once the next items are long overdue."""
        return now - self.at < max(WINDOW_SECONDS, 2 * self._period)

    def per_second(self, now: float) -> float:
        if not self.is_going(now):
            return 0.0
        if self._burst and not self._marks:
            # A first burst leaves the window as gradually as it came.
            began, start = self._burst[0], now - WINDOW_SECONDS
            share = (self.at - start) / (self.at - began) if start > began else 1
            return share * (self.total - self._before) / WINDOW_SECONDS
        # The time since the last count only counts once the next one is late.
        end = max(self.at, now - self._period)
        start = end - max(WINDOW_SECONDS, _MARKS * self._period)
        since, before = max(
            (mark for mark in self._marks if mark[0] <= start), default=self._marks[0]
        )
        return (self.total - before) / (end - since)

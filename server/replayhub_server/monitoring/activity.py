"""What has happened to one buffer since this server started."""

import math
import time
from typing import NamedTuple

import numpy as np

from ..core.change import Change, Counters
from .ages import AgeTracker
from .reports import BufferHistory, Returns, Span
from .time_series import TimeSeries
from .writers import RATE_SECONDS, Writers

# About how many episodes the smoothed return looks back.
SMOOTHING = 50
_RATIO_POINTS = 10
_CLOCK_OFFSET = time.time() - time.monotonic()


def clock() -> float:
    """Seconds since 1970, which never jump."""
    return time.monotonic() + _CLOCK_OFFSET


class Rates(NamedTuple):
    stores: float
    samples: float
    replay_ratio: float | None


class Activity:
    """Its totals never fall, while a restore or a crash turns a buffer's own counters back."""

    def __init__(self) -> None:
        self.stored = self.sampled = self.evicted = self.episodes = 0
        self.priority_updates = self.stale_updates = 0
        # The drops by reason, and the items that they removed.
        self.drops, self.dropped_items = Counters().drops(), 0
        self.contents_since = clock()
        self.stored_at: float | None = None
        self.sampled_at: float | None = None
        self.smoothed_return: float | None = None
        # It may be NaN or infinite, which the smoothed return leaves out.
        self.last_return: float | None = None
        self._returns_seen = 0
        self.writers, self.age_tracker = Writers(), AgeTracker()
        self._points, self._returns = TimeSeries(5), TimeSeries(3)
        self._points.append(clock(), 0, 0, 0, 0)

    def note_new_contents(self) -> None:
        """The buffer was created, loaded, cleared or restored."""
        self.contents_since = clock()

    def note(self, before: Counters, change: Change) -> None:
        after = change.counters
        if after.dropped_items != before.dropped_items:
            self._note_drops(before, after)
        if drawn := after.sampled - before.sampled:
            self.sampled += drawn
            self.sampled_at = clock()
            return
        if new := after.inserted - before.inserted:
            self.stored += new
            self.stored_at = clock()
            if change.ids is not None and len(change.ids):
                self.age_tracker.stored(int(change.ids[0]), self.stored_at)
        self.evicted += after.evicted - before.evicted
        self.episodes += after.episodes_ended - before.episodes_ended
        self.priority_updates += after.priority_updates - before.priority_updates
        self.stale_updates += after.stale_updates - before.stale_updates
        if change.finished:
            self._note_returns([total for total, _ in change.finished if total is not None])

    def _note_drops(self, before: Counters, after: Counters) -> None:
        self.dropped_items += after.dropped_items - before.dropped_items
        earlier = before.drops()
        for reason, count in after.drops().items():
            self.drops[reason] += count - earlier[reason]

    def _note_returns(self, totals: list[float]) -> None:
        now, seen, smoothed = clock(), self._returns_seen, self.smoothed_return
        for total in totals:
            self.last_return = total
            if not math.isfinite(total):
                self._returns.append(now, math.nan, math.nan)
                continue
            seen += 1
            share = 1 / (seen if seen < SMOOTHING else SMOOTHING)
            smoothed = (smoothed or 0) * (1 - share) + total * share
            self._returns.append(now, total, smoothed)
        self._returns_seen, self.smoothed_return = seen, smoothed

    def tick(self, size: int, memory_bytes: int) -> None:
        """Once a second."""
        now = clock()
        self._points.append(now, size, memory_bytes, self.stored, self.sampled)
        self.writers.forget_silent(now)

    def rates(self) -> Rates:
        since, _, _, stored, sampled = self._points.back(RATE_SECONDS)
        seconds = max(clock() - since, 1)
        stores, samples = (self.stored - stored) / seconds, (self.sampled - sampled) / seconds
        _, _, _, stored, sampled = self._points.back(_RATIO_POINTS)
        ratio = (self.sampled - sampled) / (self.stored - stored) if self.stored > stored else None
        return Rates(stores, samples, ratio)

    def history(self, span: Span) -> BufferHistory:
        times, size, memory, stored, sampled = self._points.columns(span)
        rates = np.diff([stored, sampled]) / np.diff(times)
        # Writers send in bursts, so a ratio over one second would be noise.
        back = np.maximum(np.arange(1, len(times)) - (_RATIO_POINTS if span == "recent" else 1), 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = (sampled[1:] - sampled[back]) / (stored[1:] - stored[back])
        columns = (times[1:], size[1:], memory[1:], *rates, ratio)
        return BufferHistory(*(column.round(3).tolist() for column in columns))

    def returns(self, span: Span) -> Returns:
        times, raw, smoothed = self._returns.columns(span)
        return Returns(times.round(3).tolist(), raw.tolist(), smoothed.tolist())

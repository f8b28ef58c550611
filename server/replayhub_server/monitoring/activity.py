"""What has happened to one buffer since this server started."""

import math
import time
from typing import NamedTuple

import numpy as np

from ..core.change import Change, Counters
from .ages import AgeTracker
from .rate import WINDOW_SECONDS, Rate
from .reports import BufferHistory, Origin, Returns, Span
from .time_series import TimeSeries
from .writers import Writers

# About how many episodes the smoothed return looks back.
SMOOTHING = 50
_clock_offset = time.time() - time.monotonic()


def clock() -> float:
    """Seconds since 1970, which never go back."""
    return time.monotonic() + _clock_offset


def catch_up_clock() -> None:
    """The monotonic clock stands still while the machine sleeps."""
    global _clock_offset
    _clock_offset = max(_clock_offset, time.time() - time.monotonic())


class Rates(NamedTuple):
    stores: float
    samples: float
    replay_ratio: float | None


class Activity:
    """Its totals never fall, while a restore or a crash turns a buffer's own counters back."""

    def __init__(self) -> None:
        self.began_at = self.contents_since = clock()
        self.origin: Origin = "creation"
        self.stores, self.samples = Rate(), Rate()
        # When items were last read by id, as `epoch` does.
        self.read_at = -math.inf
        self.evicted = self.episodes = 0
        self.priority_updates = self.stale_updates = 0
        # The drops by reason, and the items that they removed.
        self.drops, self.dropped_items = Counters().drops(), 0
        self.smoothed_return: float | None = None
        # Those since `contents_since` that are NaN or infinite, and the time of the last.
        self.faulty_returns, self.faulty_return_at = 0, 0.0
        self._returns_seen = 0
        self.writers, self.age_tracker = Writers(), AgeTracker()
        self._points, self._returns = TimeSeries(5), TimeSeries(3)
        self._points.append(clock(), 0, 0, 0, 0)
        self._totals_at_tick = (0, 0)

    def note_new_contents(self) -> None:
        """The buffer was created, loaded, cleared or restored."""
        self.contents_since, self.faulty_returns = clock(), 0

    def restart_smoothing(self) -> None:
        """After a restore, the latest episodes may no longer be part of the run."""
        self.smoothed_return, self._returns_seen = None, 0

    def note(self, before: Counters, change: Change) -> None:
        after = change.counters
        if after.dropped_items != before.dropped_items:
            self._note_drops(before, after)
        if drawn := after.sampled - before.sampled:
            self.samples.add(drawn, clock())
            return
        if new := after.inserted - before.inserted:
            self.stores.add(new, clock())
            if change.ids is not None and len(change.ids):
                self.age_tracker.stored(int(change.ids[0]), self.stores.at)
        self.evicted += after.evicted - before.evicted
        self.episodes += after.episodes_ended - before.episodes_ended
        self.priority_updates += after.priority_updates - before.priority_updates
        self.stale_updates += after.stale_updates - before.stale_updates
        if change.unlisted_faulty:
            self.faulty_returns += change.unlisted_faulty
            self.faulty_return_at = clock()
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
            if not math.isfinite(total):
                self.faulty_returns, self.faulty_return_at = self.faulty_returns + 1, now
                self._returns.append(now, math.nan, math.nan)
                continue
            seen += 1
            share = 1 / (seen if seen < SMOOTHING else SMOOTHING)
            smoothed = (smoothed or 0) * (1 - share) + total * share
            self._returns.append(now, total, smoothed)
        self._returns_seen, self.smoothed_return = seen, smoothed

    def tick(self, size: int, memory_bytes: int) -> None:
        """Once a second."""
        now, rates = clock(), self.rates()
        before, _, _, stored, sampled = self._points.last()
        # A point has the areas under the rates, which stay right when points are left out.
        if (seconds := now - before) <= WINDOW_SECONDS:
            stored, sampled = stored + rates.stores * seconds, sampled + rates.samples * seconds
        else:
            # The server stood still, and the rates cover only the end of that time.
            stored += self.stores.total - self._totals_at_tick[0]
            sampled += self.samples.total - self._totals_at_tick[1]
        self._totals_at_tick = self.stores.total, self.samples.total
        self._points.append(now, size, memory_bytes, stored, sampled)
        self.writers.forget_silent(now)

    def rates(self) -> Rates:
        now = clock()
        stores, samples = self.writers.uneven_rate(now), self.samples.per_second(now)
        if stores is None:
            stores = self.stores.per_second(now)
        return Rates(stores, samples, samples / stores if stores else None)

    def history(self, span: Span) -> BufferHistory:
        times, size, memory, *areas = self._points.columns(span)
        stores, samples = np.diff(areas) / np.diff(times)
        with np.errstate(divide="ignore", invalid="ignore"):
            columns = (times[1:], size[1:], memory[1:], stores, samples, samples / stores)
        return BufferHistory(*(column.round(6).tolist() for column in columns))

    def returns(self, span: Span) -> Returns:
        times, raw, smoothed = self._returns.columns(span)
        columns = times.round(3).tolist(), raw.tolist(), smoothed.tolist()
        return Returns(*columns, self.faulty_returns, self.faulty_return_at)

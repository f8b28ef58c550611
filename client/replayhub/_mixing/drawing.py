"""One mixed batch after another: planning each step's counts, and getting each source's part."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from .._backends.prefetcher import Prefetcher
from .._batch.batch import Batch, interleave, keep_shared
from .._lifecycle import on_fork
from .._sampling.options import Sampling
from .._transport.retry import WaitNotices
from ..protocol import messages
from ..protocol.errors import SchemaError, WaitTimeoutError, reason_of, timed_out
from ..protocol.interrupts import unless_interrupt
from .shares import Schedule, interleaving, split
from .sources import Sources

log = logging.getLogger("replayhub")

_PAUSE_SECONDS = 0.02
# How long even a call that is not to wait gives another thread to finish its draw.
_TURN_SECONDS = 1.0
# A call that has taken less has waited for nothing. Its requests then keep the same timeout, and
# so the same head, which servers parse only once.
_PROMPT_SECONDS = 0.05


class Position(NamedTuple):
    """How far a run of batches has got."""

    step: int
    # For each source, the fraction of a row by which it is behind its share.
    owed: tuple[float, ...]


class _Plan(NamedTuple):
    """Of one batch. A source without rows in it has no request."""

    counts: tuple[int, ...]
    requests: dict[int, messages.Sample]
    after: Position


class Progress:
    """What one draw leaves for the next."""

    def __init__(self, sources: int) -> None:
        self.position = Position(0, (0.0,) * sources)
        # The sources that could not give their rows when they were last asked, and why.
        self.lacking: dict[int, str] = {}
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        # Threads take turns, since each step's counts depend on those before it.
        # Reentrant, so that an interrupt just after it is taken cannot block that thread.
        self.lock = threading.RLock()


@dataclass(slots=True)
class Drawer:
    """Without `prefetchers`, it asks for each part as it needs it."""

    sources: Sources
    schedule: Schedule
    skips_empty: bool
    samplings: Sequence[Sampling]
    progress: Progress
    prefetchers: Sequence[Prefetcher] = ()
    ahead: int = 0
    beta: Callable[[int], float | None] | None = None
    closed: bool = False
    # From the next batch on. The prefetchers' requests follow these, unless a draw was cut short.
    _plans: list[_Plan] = field(default_factory=list)
    _cut_short: bool = False

    def draw(self, timeout: float) -> Batch:
        """If it raises, the position stays, so that no error or interrupt skews the counts."""
        started, lock = time.monotonic(), self.progress.lock
        if not lock.acquire(timeout=min(max(timeout, _TURN_SECONDS), threading.TIMEOUT_MAX)):
            reasons = self._reasons() or "another thread's sample is still waiting"
            raise timed_out("no sample from the mixture", timeout, reasons)
        try:
            return self._draw(started, timeout)
        finally:
            lock.release()

    def _draw(self, started: float, timeout: float) -> Batch:
        notices = WaitNotices(started)
        if self._cut_short:
            self._drop_plans()
        self._cut_short = True
        while not self.closed:
            if self.skips_empty and self.progress.lacking:
                self._readmit()
            while self._plan():
                if (parts := self._parts(started, timeout)) is not None:
                    batch = self._join(parts)
                    self.progress.position = self._plans.pop(0).after
                    self._cut_short = False
                    return batch
            self._pause(started, timeout, notices)
        raise StopIteration

    def _drop_plans(self) -> None:
        for prefetcher in self.prefetchers:
            prefetcher.drop_ahead()
        self._plans = []

    def _plan(self) -> bool:
        """Plan as far ahead as batches are fetched. Returns whether there can be a next batch."""
        plans, skipped = self._plans, self.progress.lacking if self.skips_empty else ()
        while len(plans) <= self.ahead:
            plan = self._plan_of(plans[-1].after if plans else self.progress.position, skipped)
            if plan is None:
                break
            plans.append(plan)
        return bool(plans)

    def _plan_of(self, position: Position, skipped: Collection[int]) -> _Plan | None:
        shares = self.schedule.at(position.step)
        if skipped:
            shares = [0 if place in skipped else share for place, share in enumerate(shares)]
            if not any(shares):
                return None
        first = self.samplings[0].request
        counts, owed = split(first.n, shares, position.owed)
        beta = first.beta if self.beta is None else self.beta(position.step)
        requests = {
            place: replace(self.samplings[place].request, n=count, beta=beta)
            for place, count in enumerate(counts)
            if count
        }
        return _Plan(counts, requests, Position(position.step + 1, owed))

    def _parts(self, started: float, timeout: float) -> dict[int, Batch] | None:
        """Of the next batch. None if a source turns out to be empty, and is skipped from now on."""
        parts, requests, lacking = {}, self._plans[0].requests, self.progress.lacking
        for place, prefetcher in enumerate(self.prefetchers):
            if place not in requests:
                prefetcher.flush()  # No request may follow that could carry its updates.
        # Those that may fail go first, so that the others' rows are not drawn for nothing.
        for place in sorted(requests, key=lambda place: place not in lacking):
            waited = time.monotonic() - started
            wait = timeout if waited < _PROMPT_SECONDS else max(timeout - waited, 0)
            try:
                part = self._part(place, wait)
            except unless_interrupt(WaitTimeoutError) as error:
                lacking[place] = reason = reason_of(error)
                raise timed_out(
                    f"no sample from {self.sources.name(place)}", timeout, reason
                ) from None
            if part is None:
                self._drop_plans()
                return None
            lacking.pop(place, None)
            parts[place] = part
        return parts

    def _part(self, place: int, wait: float) -> Batch | None:
        if not self.skips_empty:
            return self._fetch(place, wait)
        try:
            return self._fetch(place, 0)
        except unless_interrupt(WaitTimeoutError) as error:
            if not self.sources.is_limited(place):
                self.progress.lacking[place] = reason_of(error)
                return None
        # A limiter is there to make the learner wait.
        if self.prefetchers:
            self.prefetchers[place].drop_ahead()
        return self._fetch(place, wait, later=False)

    def _fetch(self, place: int, wait: float, later: bool = True) -> Batch:
        """With `later`, it also asks for the source's parts of the later batches."""
        sampling, plans = self.samplings[place], self._plans if later else self._plans[:1]
        requests = [plan.requests[place] for plan in plans if place in plan.requests]
        if self.prefetchers:
            return sampling.batch(self.prefetchers[place].next_of(requests, wait))
        return Sampling(sampling.backend, requests[0], sampling.hindsight).draw(wait)

    def _readmit(self) -> None:
        """Try the skipped sources. Only a draw tells, since items need not make a window."""
        lacking, shares = self.progress.lacking, self.schedule.at(self.progress.position.step)
        for place in [place for place in lacking if shares[place]]:
            sampling = self.samplings[place]
            count = math.ceil(round(sampling.request.n * (shares[place] / sum(shares)), 9))
            try:
                sampling.backend.sample(replace(sampling.request, n=max(count, 1)), 0)
            except unless_interrupt(WaitTimeoutError) as error:
                if not self.sources.is_limited(place):
                    lacking[place] = reason_of(error)
                    continue
            self._drop_plans()
            del lacking[place]

    def _reasons(self) -> str:
        lacking = sorted(self.progress.lacking.items())
        return "; ".join(f"{self.sources.name(place)}: {reason}" for place, reason in lacking)

    def _pause(self, started: float, timeout: float, notices: WaitNotices) -> None:
        now, reasons = time.monotonic(), self._reasons()
        if now - started >= timeout:
            raise timed_out("no sample from any source with a share", timeout, reasons)
        if notices.is_due(now):
            log.warning("waiting: no sample from any source with a share yet: %s", reasons)
        time.sleep(min(_PAUSE_SECONDS, started + timeout - now))

    def _join(self, parts: dict[int, Batch]) -> Batch:
        sources, names = self.sources, self.samplings[0].request.fields
        for place in parts:
            sources.learn_fields(place)
        sources.check_fields(names)
        source = interleaving(self._plans[0].counts, sources.group_size)

        def join() -> Batch:
            if sources.added:
                keep_shared(parts.values(), sources.added)
            return interleave(parts, source.copy())

        try:
            return join()
        except unless_interrupt(SchemaError):
            # A buffer has gained a field, or was made anew with others, which this names.
            for place in parts:
                sources.refresh(place)
            sources.check_fields(names)
        return join()

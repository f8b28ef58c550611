"""One sample: split by the shards' masses, fetched in parallel, and shuffled together."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, MutableSequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ..._transport.channel import FIRST_NOTICE_SECONDS, NOTICE_SECONDS
from ...protocol import messages
from ...protocol.data.arrays import pack
from ...protocol.errors import ReplayHubError, ServerUnavailableError, WaitTimeoutError, timed_out
from ..pending_updates import Riders
from . import splitting
from .layout import Layout, Shard
from .members import ask
from .rows import join, runs, view
from .standings import Leftovers, Part, Standings

log = logging.getLogger("replayhub")

_LONGEST_PAUSE = 0.1
_RANDOM_SAMPLERS = ("uniform", "prioritized")


class Flight(NamedTuple):
    request: messages.Sample
    standings: dict[Shard, messages.ShardStats]
    parts: deque[Part]
    sent_at: float


def _count(parts: list[messages.Rows]) -> int:
    return sum(rows.ids.shape[0] for rows in parts)


class Drawer:
    """No shard knows whether the whole buffer can serve, so the waiting is done here."""

    def __init__(
        self, layout: Layout, standings: Standings, riders: Mapping[Shard, Riders] | None = None
    ) -> None:
        self._layout, self._standings, self._riders = layout, standings, riders or {}
        self._sampler = layout.config["sampler"]
        self._consuming = bool(layout.config["max_times_sampled"])

    def _races(self, request: messages.Sample) -> bool:
        repeats = self._layout.config["replace"] if request.replace is None else request.replace
        return self._sampler == "prioritized" and not repeats

    def can_prefetch(self, request: messages.Sample) -> bool:
        """Otherwise a draw needs to know what each shard would give next."""
        return self._sampler in _RANDOM_SAMPLERS and not (self._consuming or self._races(request))

    def draw(
        self, request: messages.Sample, timeout: float, check: Callable[[], None] = lambda: None
    ) -> messages.Rows:
        """`check` may raise, to end the wait."""
        started = time.monotonic()
        notice_at, pause, afresh = started + FIRST_NOTICE_SECONDS, 0.002, False
        attempt = self._consume if self._consuming else self._attempt
        while not isinstance(outcome := attempt(request, afresh), messages.Rows):
            check()
            now = time.monotonic()
            # Without a reason, a shard was not as it had said. That is no cause to wait.
            if outcome and (afresh or not self.can_prefetch(request)):
                if now - started >= timeout:
                    raise timed_out(f"no sample from {self._layout.name!r}", timeout, outcome)
                if now >= notice_at:
                    notice_at = now + NOTICE_SECONDS
                    log.warning("waiting: no sample from %r yet: %s", self._layout.name, outcome)
                self._pause(min(pause, started + timeout - now), outcome, now - started)
                pause = min(2 * pause, _LONGEST_PAUSE)
            afresh = True
        return outcome

    def _pause(self, seconds: float, reason: str, waited: float) -> None:
        """On a shard, so that its dashboard and `info()` tell of the wait."""
        shard = self._layout.live()[0]
        request = shard.remote.request("await", messages.Await(reason[:2000], waited), seconds)
        ask([(shard.member, request)], messages.Empty)

    def _attempt(self, request: messages.Sample, afresh: bool) -> messages.Rows | str | None:
        flight = self.launch(request, afresh=afresh or not self.can_prefetch(request))
        return flight if isinstance(flight, str) else self.land(flight)

    def launch(self, request: messages.Sample, *, afresh: bool = False) -> Flight | str:
        """The flight, or why there can be none yet."""
        if races := self._races(request):
            request = replace(request, race=int(self._standings.rng().integers(2**63)))
        standings = self._standings.current(request, afresh=afresh)
        if reason := self._standings.lack(standings, request.n):
            return reason
        each = list(standings.values())
        if races or self._sampler not in _RANDOM_SAMPLERS:
            won = splitting.winners(each, request.n, self._sampler)
            asks = [{"n": len(ids), "chosen": pack(ids) if races else None} for ids in won]
        else:
            counts = splitting.counts(each, request.n, self._standings.rng())
            asks = [{"n": count} for count in counts.tolist()]
        flight = Flight(request, standings, deque(), time.monotonic())
        for shard, own, share in zip(standings, asks, splitting.shares(each), strict=True):
            if own["n"]:
                riders, last = self._riders[shard].boarding() if self._riders else ((), 0)
                message = shard.remote.request("sample", replace(request, **own, riders=riders), 0)
                channel = shard.member.start(message, once=self._consuming)
                flight.parts.append(Part(shard, channel, share, last))
        return flight

    def land(self, flight: Flight) -> messages.Rows | None:
        """None if a shard could not give its part. What the others gave would be a biased batch."""
        try:
            parts = [self._receive(flight, part) for part in flight.parts]
        finally:
            self.drop(flight)
        whole = [rows for rows in parts if rows is not None]
        return self._merge(flight, whole) if len(whole) == len(parts) else None

    def drop(self, flight: Flight) -> None:
        while flight.parts:
            part = flight.parts.pop()
            part.shard.member.transport.release(part.channel)

    def _receive(self, flight: Flight, part: Part) -> messages.Rows | None:
        shard, riders = part.shard, self._riders.get(part.shard)
        try:
            rows = shard.member.finish(part.channel, messages.Rows)
        except ServerUnavailableError:
            return None
        except WaitTimeoutError:
            rows = None
            self._standings.changed(shard)
        except ReplayHubError as error:
            if riders is None or riders.is_news(error):
                raise self._layout.blame(shard, error) from None
            return None
        if riders is not None:
            riders.acknowledge(part.carries)
        if rows is None:
            return None
        if riders is not None:
            riders.note(rows)
        if rows.standing is not None:
            self._standings.note(flight.request, shard, rows.standing, flight.sent_at)
        if self._sampler in _RANDOM_SAMPLERS:
            rows.probabilities = pack(view(rows.probabilities) * part.share)
        return rows

    def _consume(self, request: messages.Sample, afresh: bool) -> messages.Rows | str | None:
        """A shard cannot take rows back, so they are kept until they fill a batch."""
        left, parts = self._standings.leftovers(request), []
        flight = Flight(request, {}, left.take_pinned(), 0)
        try:
            self._collect(flight, left, left.rows)
            parts = left.take_rows(request.n)
            if missing := request.n - _count(parts):
                launched = self.launch(replace(request, n=missing), afresh=True)
                if isinstance(launched, str):
                    return launched
                self._collect(flight := launched, left, parts)
            if _count(parts) < request.n:
                return None
            batch, parts = self._merge(flight, parts), []
            return batch
        finally:
            left.rows.extendleft(parts[::-1])
            left.pin(flight.parts)

    def _collect(
        self, flight: Flight, left: Leftovers, into: MutableSequence[messages.Rows]
    ) -> None:
        """A request whose fate is unknown is pinned, to be sent again as it was."""
        while flight.parts:
            part = flight.parts[0]
            member, waiting = part.shard.member, not flight.standings and part.shard.member.lost
            try:
                rows = None if waiting else self._receive(flight, part)
            except ReplayHubError:
                member.transport.release(flight.parts.popleft().channel)
                raise
            flight.parts.popleft()
            if rows is None and part.channel.unanswered and part.channel.may_have_arrived:
                left.pin([part])
            else:
                member.transport.release(part.channel)
                into.extend([rows] if rows else [])

    def _merge(self, flight: Flight, parts: list[messages.Rows]) -> messages.Rows:
        rows = parts[0] if len(parts) == 1 else self._join(parts)
        if self._sampler == "prioritized":
            request = flight.request
            each = list(
                (flight.standings or self._standings.current(request, afresh=False)).values()
            )
            beta = each[0].beta if request.beta is None else request.beta
            rows.weights = pack(
                splitting.weights(view(rows.probabilities), each, beta, request.normalize)
            )
        return rows

    def _join(self, parts: list[messages.Rows]) -> messages.Rows:
        if self._sampler not in _RANDOM_SAMPLERS:
            ids = np.concatenate([view(rows.ids) for rows in parts])
            priorities = np.concatenate([view(rows.priorities) for rows in parts])
            return join(parts, splitting.in_order(self._sampler, ids, priorities))
        rng = self._standings.rng()
        if parts[0].episodes is None:
            return join(parts, rng.permutation(_count(parts)))
        lengths = np.concatenate([view(rows.episodes.lengths) for rows in parts if rows.episodes])
        order = rng.permutation(len(lengths))
        rows = join(parts, runs((lengths.cumsum() - lengths)[order], lengths[order]))
        rows.episodes = replace(parts[0].episodes, lengths=pack(lengths[order]))
        return rows

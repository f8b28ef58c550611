"""One sample: split by the shards' masses, fetched in parallel, and shuffled together."""

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...._batch.batch import Batch
from ...._transport.requests import decode
from ...._transport.retry import WaitNotices
from ....protocol import commands, messages
from ....protocol.data.arrays import pack
from ....protocol.errors import (
    LimitedShardError,
    ReplayHubError,
    ServerUnavailableError,
    WaitTimeoutError,
    timed_out,
)
from ....protocol.interrupts import unless_interrupt
from ....protocol.problems import merge
from ...pending_updates import PendingUpdates
from ...prefetcher import Drawn
from ...skeletons import KnownSkeletons, ShardReply, join_replies
from ...unfinished import CallState
from ..rows import join, runs, view
from ..servers import call_each
from ..state.limiter import Ticket
from ..state.remote_shard import RemoteShard
from ..state.shard_map import ShardMap
from ..state.stats import Leftovers, SamplePart, StatsCache
from . import splitting

log = logging.getLogger("replayhub")

_LONGEST_PAUSE = 0.1
# Whole episodes may have any number of steps, so later samples wait to see how many they had.
_ANY_NUMBER = 1 << 40
_PROBLEMS = attrgetter("problems")
_Reply = messages.Rows | ShardReply
_Request = TypeVar("_Request", bound=messages.Sample)
_Attempt = Callable[[messages.Sample, bool], Drawn | str | None]


class PendingSample(NamedTuple):
    """The requests of one sample, and the statistics by which it was split."""

    request: messages.Sample
    all_stats: dict[RemoteShard, messages.ShardStats]
    parts: list[SamplePart]
    sent_at: float


def _count(parts: Sequence[messages.Rows]) -> int:
    return sum(rows.ids.shape[0] for rows in parts)


class ShardedSampler:
    """No shard knows whether the whole buffer can serve, so the waiting is done here."""

    # Whether the limiter counts it.
    _is_draw = True

    def __init__(
        self,
        shard_map: ShardMap,
        stats: StatsCache,
        skeletons: KnownSkeletons | None,
        updates: Mapping[RemoteShard, PendingUpdates] | None = None,
    ) -> None:
        self._shard_map, self._stats, self._updates = shard_map, stats, updates or {}
        self._traits = traits = shard_map.traits
        # Other draws keep rows for later or sort them, and so need them as messages.
        self._skeletons = skeletons if traits.random and not traits.consumes else None
        # That of the draw under way. Requests that are sent ahead have none.
        self._ticket: Ticket | None = None

    def _uses_exponential_keys(self, request: messages.Sample) -> bool:
        """Distinct draws by mass: each item gets the key Exp(1) / mass, and the n least are drawn.

        Each shard reports its least keys under the seed `race`, and is then told its `chosen` ids.
        """
        repeats = self._shard_map.config["replace"] if request.replace is None else request.replace
        return self._traits.by_mass and not repeats

    def can_prefetch(self, request: messages.Sample) -> bool:
        """Otherwise a draw needs to know what each shard would give next."""
        return self._traits.random and not (
            self._traits.consumes or self._uses_exponential_keys(request)
        )

    def draw(
        self,
        request: messages.Sample,
        timeout: float,
        check: Callable[[], None] = lambda: None,
        call: CallState | None = None,
    ) -> Drawn:
        """`check` may raise, to end the wait. `call` holds what an interrupt must not lose."""
        attempt: _Attempt = self._attempt
        if self._traits.consumes:
            attempt = functools.partial(self._consume, call or CallState())
        return self._repeat(attempt, request, timeout, check)

    def _repeat(
        self,
        attempt: _Attempt,
        request: messages.Sample,
        timeout: float,
        check: Callable[[], None] = lambda: None,
    ) -> Drawn:
        steps = request.n * (request.sequence_length or 1)
        steps = _ANY_NUMBER if request.whole_episodes else steps
        ticket = self._ticket = Ticket(self._stats.limiter, "sample", steps)
        try:
            return self._repeat_with(ticket, attempt, request, timeout, check)
        finally:
            self._ticket = None
            ticket.leave()

    def _repeat_with(
        self,
        ticket: Ticket,
        attempt: _Attempt,
        request: messages.Sample,
        timeout: float,
        check: Callable[[], None],
    ) -> Drawn:
        """An attempt gives the rows, the reason to wait, or None to be made again at once."""
        started = time.monotonic()
        notices, pause, afresh = WaitNotices(started), 0.002, False
        while not isinstance(outcome := attempt(request, afresh), Drawn):
            check()
            now = time.monotonic()
            # Without a reason, a shard was not as it had said. That is no cause to wait.
            if outcome and (afresh or ticket.is_waiting or not self.can_prefetch(request)):
                if (left := started + timeout + ticket.grace - now) <= 0:
                    if not (timeout or ticket.is_waiting) and self._stats.limiter.active:
                        # Or a learner that never waits could lack the same items for ever.
                        self._pause(0, outcome, 0)
                    raise timed_out(f"no sample from {self._shard_map.name!r}", timeout, outcome)
                if notices.is_due(now):
                    log.warning("waiting: no sample from %r yet: %s", self._shard_map.name, outcome)
                if ticket.is_waiting:
                    ticket.pause(left, outcome, now - started)
                else:
                    self._pause(min(pause, left), outcome, now - started)
                    pause = min(2 * pause, _LONGEST_PAUSE)
            afresh = True
        return outcome

    def _pause(self, seconds: float, reason: str, waited: float) -> None:
        """On a shard, so that its dashboard and `info()` tell of the wait."""
        shard, limiter = self._shard_map.live()[0], self._stats.limiter
        wants_items = self._is_draw if limiter.active else None
        message = messages.Await(reason[:2000], waited, wants_items, fills_in=not self._is_draw)
        request = shard.endpoint.request(commands.SHOW_WAIT, message, seconds)
        if isinstance(call_each([(shard.server, request)])[0], LimitedShardError):
            limiter.active = True

    def _why_wait(self, lack: str | None) -> str | None:
        """The lack of items, or else the limiter's reason. Who lacks items leaves its line."""
        if (ticket := self._ticket) is None or not self._is_draw:
            return lack
        if lack:
            ticket.leave()
        return lack or ticket.why_wait()

    def _attempt(self, request: messages.Sample, afresh: bool) -> Drawn | str | None:
        pending = self.send(request, afresh=afresh or not self.can_prefetch(request))
        return pending if isinstance(pending, str) else self.receive(pending)

    def send(
        self, request: messages.Sample, *, afresh: bool = False, call: CallState | None = None
    ) -> PendingSample | str:
        """Send each shard its part of the sample, or return why there can be none yet.

        Each part is added to `call` before it leaves.
        """
        request = self._with_race(request)
        all_stats = self._stats.current(request, afresh=afresh)
        if reason := self._why_wait(self._stats.lack(all_stats, request.n)):
            return reason
        pending = PendingSample(request, all_stats, [], time.monotonic())
        asked, once = self._split(request, all_stats), self._traits.consumes
        for shard, share in zip(all_stats, splitting.shares(list(all_stats.values())), strict=True):
            if (own := asked.get(shard)) is not None:
                carried, last = self._updates[shard].unacknowledged() if self._updates else ((), 0)
                own.riders = carried
                message = shard.endpoint.request(commands.SAMPLE, own, 0)
                channel = shard.server.prepare(message, once=once)
                pending.parts.append(part := SamplePart(shard, channel, share, last))
                if call is not None:
                    call.parts += (part,)
                channel.send()
        return pending

    def _with_race(self, request: _Request) -> _Request:
        if not self._uses_exponential_keys(request):
            return request
        return replace(request, race=int(self._stats.rng().integers(2**63)))

    def _split(
        self, request: _Request, all_stats: dict[RemoteShard, messages.ShardStats]
    ) -> dict[RemoteShard, _Request]:
        """A request for each shard that is to give rows."""
        each, by_keys = list(all_stats.values()), self._uses_exponential_keys(request)
        if by_keys or not self._traits.random:
            chosen = splitting.first_ids(each, request.n, self._traits.order)
            counts = [len(ids) for ids in chosen]
        else:
            counts = splitting.counts(each, request.n, self._stats.rng())
        asked, admitted = {}, self._ticket is not None and self._ticket.admitted
        for place, shard in enumerate(all_stats):
            if counts[place]:
                asked[shard] = own = replace(request, n=counts[place], admitted=admitted)
                if by_keys:
                    own.chosen = pack(chosen[place])
        return asked

    def receive(self, pending: PendingSample) -> Drawn | None:
        """None if a shard could not give its part. What the others gave would be a biased batch."""
        shares = [part.share for part in pending.parts]
        try:
            outcomes = [self._receive_part(pending, part) for part in pending.parts]
        finally:
            self.drop(pending)
        replies = [reply for reply in outcomes if reply is not None]
        if len(replies) < len(outcomes):
            return None
        cut = [reply for reply in replies if isinstance(reply, ShardReply)]
        if (
            len(cut) == len(replies)
            and len({own.skeleton.columns.signature for own in cut}) == 1
            and not any(map(_PROBLEMS, pending.all_stats.values()))
        ):
            return self._merge_cut(pending, cut, shares)
        return self._merge(pending, list(map(self._rows, replies, shares)))

    def drop(self, pending: PendingSample) -> None:
        while pending.parts:
            part = pending.parts.pop()
            part.shard.server.transport.release(part.channel)

    def _receive_part(self, pending: PendingSample, part: SamplePart) -> _Reply | None:
        shard, updates = part.shard, self._updates.get(part.shard)
        try:
            reply = self._read(shard.server.finish(part.channel))
        except unless_interrupt(ServerUnavailableError):
            return None
        except unless_interrupt(WaitTimeoutError):
            reply = None
            self._stats.changed(shard)
        except unless_interrupt(LimitedShardError):
            reply, self._stats.limiter.active = None, True
        except unless_interrupt(ReplayHubError) as error:
            if updates is None or updates.note_error(error, part.last_update):
                raise self._shard_map.error_from(shard, error) from None
            return None
        if updates is not None:
            updates.acknowledge(part.last_update)
            if isinstance(reply, messages.Rows):
                updates.note_reply(reply)
        if reply is not None and reply.standing is not None:
            self._stats.note(pending.request, shard, reply.standing, pending.sent_at)
            if self._traits.consumes and isinstance(reply, messages.Rows):
                shard.note_change(reply.fill)
        return reply

    def _read(self, body: memoryview) -> _Reply:
        if self._skeletons is None:
            return decode(body, messages.Rows)
        return self._skeletons.cut(body) or self._skeletons.decode(body)

    def _rows(self, reply: _Reply, share: float) -> messages.Rows:
        """With the probabilities of the whole buffer."""
        rows = decode(reply.body, messages.Rows) if isinstance(reply, ShardReply) else reply
        if self._traits.random:
            rows.probabilities = pack(view(rows.probabilities) * share)
        return rows

    def _consume(
        self, call: CallState, request: messages.Sample, afresh: bool
    ) -> Drawn | str | None:
        """A shard cannot take rows back, so they are kept until they fill a batch."""
        left, pending = self._stats.leftovers(request), PendingSample(request, {}, [], 0)
        try:
            left.lend(call)
            self._collect(pending, left, call)
            left.take_back(call, but=request.n)
            if missing := request.n - _count(call.rows):
                sent = self.send(replace(request, n=missing), afresh=True, call=call)
                if isinstance(sent, str):
                    return sent
                self._collect(pending := sent, left, call)
            if _count(call.rows) < request.n:
                return None
            call.result, call.rows = (rows := self._merge(pending, list(call.rows))), ()
            return rows
        finally:
            left.take_back(call)

    def _collect(self, pending: PendingSample, left: Leftovers, call: CallState) -> None:
        """A request whose outcome is unknown is kept, to be sent again as it was."""
        while call.parts:
            part: SamplePart = call.parts[0]
            server, channel = part.shard.server, part.channel
            waiting = not pending.all_stats and server.lost and channel.reply is None
            try:
                reply = None if waiting else self._receive_part(pending, part)
            except unless_interrupt(ReplayHubError):
                call.parts = call.parts[1:]
                server.transport.release(channel)
                raise
            if reply is None and channel.outcome_unknown and not server.replaced:
                left.keep_unanswered(call)
            else:
                rows = (self._rows(reply, part.share),) if reply else ()
                call.parts, call.rows = call.parts[1:], call.rows + rows
                server.transport.release(channel)

    def _merge(self, pending: PendingSample, parts: list[messages.Rows]) -> messages.Rows:
        rows = parts[0] if len(parts) == 1 else self._join(parts)
        # The statistics go first, since they also count the shards that gave no rows.
        name, known = self._shard_map.name, pending.all_stats.values()
        rows.problems = merge(name, map(_PROBLEMS, known)) + merge(name, map(_PROBLEMS, parts))
        if self._traits.by_mass:
            rows.weights = pack(self._weights(pending, view(rows.probabilities)))
        return rows

    def _merge_cut(
        self, pending: PendingSample, replies: list[ShardReply], shares: list[float]
    ) -> Batch:
        """What `_rows` and `_merge` do, without making messages of the arrays."""
        counts = [reply.skeleton.count for reply in replies]
        total = sum(counts)
        order = np.arange(total) if len(replies) == 1 else self._stats.rng().permutation(total)
        batch = join_replies(replies, order)
        batch.probabilities *= np.array(shares).repeat(counts).take(order)
        if self._traits.by_mass:
            batch.weights = self._weights(pending, batch.probabilities)
        return batch

    def _weights(
        self, pending: PendingSample, probabilities: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        request = pending.request
        each = list((pending.all_stats or self._stats.current(request, afresh=False)).values())
        beta = each[0].beta if request.beta is None else request.beta
        return splitting.weights(probabilities, each, beta, request.normalize)

    def _join(self, parts: list[messages.Rows]) -> messages.Rows:
        if (draw_order := self._traits.order) is not None:
            ids = np.concatenate([view(rows.ids) for rows in parts])
            column = draw_order.column or "ids"
            keys = np.concatenate([view(rows.arrays()[column]) for rows in parts])
            return join(parts, splitting.in_order(draw_order, ids, keys))
        rng = self._stats.rng()
        if parts[0].episodes is None:
            return join(parts, rng.permutation(_count(parts)))
        lengths = np.concatenate([view(rows.episodes.lengths) for rows in parts if rows.episodes])
        order = rng.permutation(len(lengths))
        rows = join(parts, runs((lengths.cumsum() - lengths)[order], lengths[order]))
        rows.episodes = replace(parts[0].episodes, lengths=pack(lengths[order]))
        return rows

"""One store, sent to the shards in parts, one after another.

A stream's cursor names its newest step, and so its shard: nothing else is kept per stream.
"""

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...._cursors import StreamCursors
from ...._transport.channel import Channel
from ...._transport.requests import decode
from ...._transport.retry import WaitNotices
from ....protocol import commands, messages
from ....protocol.data.arrays import Array, pack
from ....protocol.data.values import NO_ID
from ....protocol.errors import (
    LimitedShardError,
    ReplayHubError,
    ServerUnavailableError,
    UntypedShardError,
    WaitTimeoutError,
    reason_of,
    restate_timeout,
    timed_out,
)
from ....protocol.interrupts import unless_interrupt
from ....protocol.limits import SERIAL_MASK
from ...acknowledged import AcknowledgedStores
from ...size_limit import SizeLimit, is_too_large
from ..rows import Ints, pick, view
from ..state.limiter import Ticket
from ..state.placement import Placement
from ..state.remote_shard import RemoteShard, ShardReplacedError
from ..state.sharded_state import ShardedState

log = logging.getLogger("replayhub")
Mask = NDArray[np.bool_]

# How long a part waits for room on one shard before the others are looked at again.
_WAIT_SECONDS = 0.1


@dataclass(slots=True)
class StorePart:
    """The request that takes some of the rows to one shard."""

    shard: RemoteShard
    rows: Ints
    # The streams whose cursors it moves.
    streams: Mask
    message: messages.Store
    channel: Channel
    # Whether some attempt may have stored the rows without an answer.
    in_doubt: bool = False


class _StoreStreams:
    """A store's streams, as its parts move them on."""

    def __init__(self, given: messages.Streams, flagged: Mask) -> None:
        self.given, self.cursors = given, StreamCursors(given.cursors)
        self.of = view(given.stream_of) if given.stream_of else np.zeros(len(flagged), np.int64)
        self.ends = flagged | view(given.last) if given.last else flagged
        self.closing = np.zeros(len(self.cursors), np.bool_)
        if given.end_previous:
            self.closing |= view(given.end_previous) & self.cursors.in_episode

    def having(self, rows: Ints) -> Mask:
        return np.bincount(self.of[rows], minlength=len(self.cursors)) > 0

    def until_end(self, rows: Ints, streams: Mask) -> Ints:
        """Those of `rows` that go on with the current episodes of `streams`."""
        first_end = np.full(len(streams), len(self.of))
        ends = rows[self.ends[rows]]
        np.minimum.at(first_end, self.of[ends], ends)
        return rows[streams[self.of[rows]] & (rows <= first_end[self.of[rows]])]

    def message(self, shard: RemoteShard, rows: Ints, streams: Mask) -> messages.Streams:
        """A stream that comes from another shard starts afresh, or is cut."""
        homes = self.cursors.id_prefixes
        here = streams & ((homes == shard.id_prefix) | (homes < 0))
        cursors = self.cursors
        if not here.all():
            cursors = cursors.restart(~here).cut(~here & cursors.in_episode & ~self.closing)
        return replace(
            self.given,
            cursors=cursors.message,
            stream_of=self.given.stream_of and pack(self.of[rows]),
            last=self.given.last and pack(view(self.given.last)[rows]),
            end_previous=pack(self.closing & here),
        )

    def advance(self, streams: Mask, moved: StreamCursors) -> None:
        self.cursors = moved if streams.all() else self.cursors.put(streams, moved.take(streams))
        self.closing[streams] = False

    def lose(self, streams: Mask, rows: Ints) -> None:
        """These rows' ids are not known, so nothing can follow on from them."""
        last = np.full(len(streams), -1)
        np.maximum.at(last, self.of[rows], rows)
        ended = np.append(self.ends, True)[last]
        self.cursors = self.cursors.restart(streams).cut(streams & ~ended)
        self.closing[streams] = False


class ShardedStore:
    """After an error `run` may be called again, and goes on where it was."""

    def __init__(
        self,
        state: ShardedState,
        placement: Placement,
        message: messages.Store,
        count: int,
        size_limit: SizeLimit | None = None,
        acknowledged: AcknowledgedStores | None = None,
    ) -> None:
        """A writer gives the last two. A part that is refused for its size is then split."""
        self._size_limit, self._acknowledged = size_limit, acknowledged
        # The next part only ends episodes.
        self._ends_first = False
        self._state, self._placement, self._message = state, placement, message
        self._shard_map = state.shard_map
        self._blocking = self._shard_map.traits.blocks
        self.ids = np.full(count, NO_ID)
        self._todo = np.ones(count, np.bool_)
        self.pending: StorePart | None = None
        self.reason = "the server has not answered yet"
        # Since when no shard has taken any of the rows, once a part has timed out.
        self._refused_since: float | None = None
        # The limiter lets a store pass whole, in however many parts.
        self._admitted = message.admitted
        self._streams = None
        if message.streams is not None:
            self._streams = _StoreStreams(message.streams, state.flagged(message.items, count))
            placement.has_seen_an_end |= bool(
                self._streams.ends.any() or self._streams.closing.any()
            )
            placement.note_streams(self._streams.of, self._streams.cursors.steps)

    @property
    def held(self) -> int:
        return int(np.count_nonzero(self._todo))

    def waits_for_lost_shard(self) -> bool:
        """Whether its pending request can be neither finished nor given up yet."""
        self._shard_map.check_if_due()
        server = self.pending.shard.server if self.pending else None
        return server is not None and bool(server.lost) and not server.replaced

    def run(
        self, timeout: float, *, wait_for_lost: bool, check: Callable[[], None] = lambda: None
    ) -> messages.Stored | None:
        """None if a shard was lost before it answered, unless `wait_for_lost` is set."""
        ticket = Ticket(self._state.stats.limiter, "store", len(self._todo))
        try:
            return self._run(ticket, timeout, wait_for_lost, check)
        finally:
            ticket.leave()

    def _await_limiter(
        self, ticket: Ticket, started: float, timeout: float, check: Callable[[], None]
    ) -> None:
        notices, lacking = WaitNotices(started), f"no room in {self._shard_map.name!r}"
        if (reason := ticket.why_wait()) and not self._message.partial:
            # A faulty call fails now.
            self._check_all()
        while reason:
            self.reason, now = reason, time.monotonic()
            check()
            if (left := started + timeout + ticket.grace - now) <= 0:
                raise timed_out(lacking, timeout, reason)
            if notices.is_due(now):
                log.warning("waiting: %s yet: %s", lacking, reason)
            pause = functools.partial(ticket.pause, left, reason, now - started)
            self._shard_map.servers[0].context.waiting.cancellably(pause)
            reason = ticket.why_wait()
        self._admitted = ticket.admitted

    def _run(
        self, ticket: Ticket, timeout: float, wait_for_lost: bool, check: Callable[[], None]
    ) -> messages.Stored | None:
        started, streams = time.monotonic(), self._streams
        notices, asked_afresh = WaitNotices(started), False
        while self.pending or self._todo.any() or (streams is not None and streams.closing.any()):
            check()
            if (
                self._state.stats.limiter.active
                and self.held
                and not (self._admitted or self.pending)
            ):
                self._await_limiter(ticket, started, timeout, check)
            try:
                left = max(started + timeout - (asked_at := time.monotonic()), 0)
                pending = self.pending = self.pending or self._send(min(left, _WAIT_SECONDS))
                if not self._receive(pending, wait_for_lost):
                    return None
            except unless_interrupt(WaitTimeoutError) as error:
                self._placement.forget()
                self._refused_since = self._refused_since or asked_at
                self.reason = reason_of(error)
                # The first choice may have gone by old news, while another shard has room.
                if (now := time.monotonic()) - started >= timeout and asked_afresh:
                    raise restate_timeout(error, timeout) from None
                asked_afresh = True
                if notices.is_due(now):
                    log.warning("waiting: no room in %r yet: %s", self._shard_map.name, self.reason)
        return messages.Stored(pack(self.ids), streams.cursors.message if streams else None)

    def _send(self, wait: float) -> StorePart:
        shard, planned, moved = self._plan()
        count, self._ends_first = 0 if self._ends_first else len(planned), False

        def moved_by(rows: Ints) -> Mask:
            if self._streams is None or len(rows) == len(planned):
                return moved
            return moved & (self._streams.having(rows) | self._streams.closing)

        count, message = (self._size_limit or SizeLimit()).fit(
            count, lambda count: self._part(shard, planned[:count], moved_by(planned[:count]))
        )
        rows = planned[:count]
        request = shard.endpoint.request(commands.STORE, message, wait)
        if self._refused_since is not None:
            request.waited = time.monotonic() - self._refused_since
        channel = shard.server.prepare(request, once=True)
        return StorePart(shard, rows, moved_by(rows), message, channel)

    def _part(self, shard: RemoteShard, rows: Ints, moved: Mask) -> messages.Store:
        message = replace(self._message, after=self._state.serial, admitted=self._admitted)
        if len(rows) < len(self._todo):
            if not message.partial:
                self._check_all()
            message.items = pick(message.items, rows)
            message.missing = message.missing and pick(message.missing, rows)
            for name in ("priorities", "has_priority"):
                if isinstance(column := getattr(message, name), Array):
                    setattr(message, name, pack(view(column)[rows]))
        if self._streams is not None:
            message.streams = self._streams.message(shard, rows, moved)
        return message

    def _check_all(self) -> None:
        """A value that a later part's shard would refuse must stop the first part too."""
        if self._todo.all():
            self._state.check(self._message, len(self._todo))

    def _plan(self) -> tuple[RemoteShard, Ints, Mask]:
        rows, streams, message = self._todo.nonzero()[0], self._streams, self._message
        # A queue's rows could be consumed before a later part is refused.
        undivided = message.episode or (self._blocking and not message.partial)
        if streams is None:
            target, count = self._placement.choose(len(rows), whole=True, endless=False)
            return target, rows if undivided else self._first(rows, count), np.empty(0, np.bool_)
        return self._plan_streams(streams, rows, undivided=undivided)

    def _plan_streams(
        self, streams: _StoreStreams, rows: Ints, *, undivided: bool
    ) -> tuple[RemoteShard, Ints, Mask]:
        live = {shard.id_prefix: shard for shard in self._shard_map.live()}
        homes, active = streams.cursors.id_prefixes, streams.having(rows)
        under_way = streams.cursors.in_episode & ~streams.closing & active
        loose = self._loose(streams)
        # An episode ends where it began, unless that shard is lost.
        bound = (under_way & ~loose) | streams.closing
        if not live.keys() >= set(homes[bound].tolist()):
            bound &= np.isin(homes, list(live))
        # Where each stream's later rows go: to its anchor, or else to the placement's target.
        goals = np.full(len(homes), -1)
        if not (undivided or self._blocking) and self._has_ends():
            goals = self._placement.anchors(len(homes), list(live))
        free = goals < 0
        free_rows, most = rows[free[streams.of[rows]]], 0
        if not bound[free & active].all() or self._starts_episode(streams, free_rows):
            endless = bool((loose & free & active & (under_way | ~self._has_ends())).any())
            target, most = self._placement.choose(len(free_rows), whole=undivided, endless=endless)
            live[target.id_prefix], goals[free] = target, target.id_prefix
        # The streams that must leave a shard go first.
        leaving = bound & (homes != goals)
        places = np.concatenate([homes[leaving], goals[active | bound]])
        shard = live[int(places[0])] if len(places) else next(iter(live.values()))
        staying = (goals == shard.id_prefix) & ~leaving
        leaving &= homes == shard.id_prefix
        own = rows[staying[streams.of[rows]]]
        if not undivided:
            limited = free[streams.of[own]]
            own = self._first(own[~limited | (limited.cumsum() <= most)], len(own))
        if leaving.any():
            last = streams.until_end(rows, leaving & under_way)
            own = last if undivided else np.sort(np.concatenate([last, own]))
        # An end whose step is on no live shard is only noted in the cursor, by any shard.
        return shard, own, streams.having(own) | leaving | (streams.closing & (staying | ~bound))

    @staticmethod
    def _starts_episode(streams: _StoreStreams, rows: Ints) -> bool:
        """Whether any of these rows follows an end of its stream's."""
        if streams.closing[streams.of[rows]].any():
            return True
        everyone = np.ones(len(streams.closing), np.bool_)
        return bool(streams.ends[rows].any()) and len(streams.until_end(rows, everyone)) < len(rows)

    def _first(self, rows: Ints, count: int) -> Ints:
        """A shard reckons its room by the items that it has. These may be far longer."""
        rows, most = rows[:count], self._shard_map.config["max_bytes"]
        if not most or not (ragged := [leaf for leaf in self._message.items if leaf.lengths]):
            return rows
        total = sum(leaf.data.nbytes for leaf in self._message.items)
        total += sum(leaf.lengths.data.nbytes for leaf in ragged if leaf.lengths)
        return rows[
            : max(most // len(self._shard_map.shards) * len(self._todo) // max(total, 1), 1)
        ]

    def _has_ends(self) -> np.bool_:
        return np.bool_(bool(self._state.end_flags) or self._placement.has_seen_an_end)

    def _loose(self, streams: _StoreStreams) -> Mask:
        """Those that may be cut: their episodes cannot be whole, or must not hold a queue up."""
        cursors = streams.cursors
        never_whole = cursors.is_cut | (cursors.steps >= self._placement.longest_episode())
        return np.asarray(never_whole | self._blocking | ~self._has_ends())

    def _receive(self, pending: StorePart, wait_for_lost: bool) -> bool:
        shard, channel = pending.shard, pending.channel
        try:
            try:
                body = shard.server.finish(channel)
            except unless_interrupt(ServerUnavailableError):
                pending.in_doubt |= channel.outcome_unknown
                if not (wait_for_lost and pending.in_doubt):
                    raise
                body = shard.server.finish(channel, retry_timeout=None)
            reply = decode(body, commands.STORE.reply)
        except unless_interrupt(ServerUnavailableError, ShardReplacedError) as error:
            self.reason = str(error)
            # Whatever a replaced shard has stored is gone, so storing it again doubles nothing.
            if shard.server.replaced or not pending.in_doubt:
                self.release()
            elif wait_for_lost:
                raise
            return self.pending is None
        except unless_interrupt(LimitedShardError):
            self.release()
            self._state.stats.limiter.active = True
            return True
        except unless_interrupt(UntypedShardError):
            self.release()
            self._state.give_schema(shard, self._message, len(self._todo))
            return True
        except unless_interrupt(ReplayHubError) as error:
            self.release()
            if self._size_limit and is_too_large(error) and len(pending.rows):
                self._send_less(self._size_limit, pending, self._shard_map.error_from(shard, error))
                return True
            raise self._shard_map.error_from(shard, error) from None
        if self._acknowledged is not None:
            self._acknowledged.note(shard.id_prefix, reply)
        ids, streams = view(reply.ids), self._streams
        stored = pending.rows[: len(ids)]
        self.ids[stored], self._todo[stored] = ids, False
        if streams is not None and reply.cursors is not None:
            # A full queue takes only the first few, and has not moved the others' streams.
            left_out = streams.having(pending.rows) & ~streams.having(stored) & ~streams.closing
            streams.advance(pending.streams & ~left_out, StreamCursors(reply.cursors))
        if len(ids):
            self._refused_since = None
            self._state.serial = max(self._state.serial, int(ids[-1]) & SERIAL_MASK)
        shard.acknowledged += len(ids)
        shard.note_change(reply.fill)
        self._placement.note(shard, reply.fill, len(ids))
        self._state.stats.changed(shard)
        self.release()
        return True

    def _send_less(self, size_limit: SizeLimit, refused: StorePart, error: ReplayHubError) -> None:
        """Other parts may be stored already, so the whole cannot be refused."""
        rows, streams = refused.rows, self._streams
        if len(rows) > 1:
            size_limit.lower(refused.message)
        elif streams is not None and (streams.closing & refused.streams).any():
            self._ends_first = True
        else:
            size_limit.drop(refused.message, error)
            self._todo[rows] = False
            if streams is not None:
                streams.lose(streams.having(rows), rows)

    def pause(self) -> bool:
        """After an interrupt. Returns whether the rows are stored all or none, whatever follows.

        If not, `ids` has those that are stored.
        """
        if (pending := self.pending) is not None:
            if len(pending.rows) == len(self._todo):
                pending.channel.close()
                return True
            if pending.channel.may_have_arrived:
                try:
                    self._receive(pending, wait_for_lost=False)
                except unless_interrupt(ReplayHubError):
                    return False
        return not self.held

    def resume(self, message: messages.Store) -> None:
        """The same values, since the arrays of an interrupted call may have changed."""
        self._message = message

    def release(self) -> None:
        if (pending := self.pending) is not None:
            self.pending = None
            pending.shard.server.transport.release(pending.channel)

    def defer_pending(self) -> "ShardedStore":
        """Go on without the pending request. The result finishes it, once its shard is back."""
        pending, self.pending = self.pending, None
        assert pending is not None
        self._todo[pending.rows] = False
        if self._streams is not None:
            self._streams.lose(pending.streams, pending.rows)
        count = len(pending.rows)
        rest = ShardedStore(
            self._state,
            self._placement,
            pending.message,
            count,
            self._size_limit,
            self._acknowledged,
        )
        rest.pending, rest.reason = pending, self.reason
        pending.rows = np.arange(count)
        return rest

"""Batches fetched ahead from several shards, whose requests carry each shard's updates."""

import functools
import time
from collections import deque

from msgspec.structs import replace

from ...._lifecycle import run_each
from ...._transport.requests import encode
from ....protocol import messages
from ....protocol.errors import BufferNotFoundError, ReplayHubError, ServerUnavailableError
from ....protocol.interrupts import unless_interrupt
from ...context import ClientContext
from ...pending_updates import AnyUpdate, PendingUpdates
from ...prefetcher import Drawn, Prefetcher, PrefetchOptions
from ...unfinished import CallState
from .. import by_id
from ..state.remote_shard import RemoteShard
from ..state.sharded_state import ShardedState, StateCache
from ..state.stats import FRESH_SECONDS
from .sampler import PendingSample, ShardedSampler


class _UpdatesByShard(dict[RemoteShard, PendingUpdates]):
    """It gains an entry for a shard that has replaced another."""

    def __init__(self, context: ClientContext, shards: list[RemoteShard]) -> None:
        super().__init__({shard: PendingUpdates(context, shard.endpoint) for shard in shards})
        self._context = context

    def __missing__(self, shard: RemoteShard) -> PendingUpdates:
        return self.setdefault(shard, PendingUpdates(self._context, shard.endpoint))


class ShardedPrefetcher(Prefetcher):
    def __init__(
        self,
        context: ClientContext,
        cache: StateCache,
        request: messages.Sample,
        options: PrefetchOptions,
    ) -> None:
        self._cache = cache
        super().__init__(context, request, options)

    def after_fork(self) -> None:
        super().after_fork()
        self._pending: deque[PendingSample] = deque()
        self._current: tuple[ShardedState, ShardedSampler] | None = None
        self._updates: dict[RemoteShard, PendingUpdates] = {}
        # When each shard was last sent a request that could carry updates.
        self._asked_at: dict[RemoteShard, float] = {}
        self._betas: dict[int, float | None] = {}

    def _open(self) -> tuple[ShardedState, ShardedSampler]:
        state = self._cache.current()
        with self._closing_lock:
            if self._current is None or self._current[0] is not state:
                self._drop_pending()
                updates = _UpdatesByShard(self._context, state.shard_map.shards)
                sampler = ShardedSampler(state.shard_map, state.stats, state.skeletons, updates)
                self._current, self._updates = (state, sampler), updates
            return self._current

    def _message(self, step: int) -> messages.Sample:
        """A schedule is asked once for each step, however often that is drawn."""
        if self._upcoming:
            return self._upcoming[step - self._step]
        if (schedule := self._options.schedule) is None:
            return self._request
        if step not in self._betas:
            self._betas[step] = schedule(step)
        return replace(self._request, beta=self._betas[step])

    def _find_consumes(self) -> bool:
        return self._cache.current().shard_map.traits.consumes

    def _consume(self, call: CallState) -> Drawn:
        if call.result is None:
            call.result = self._next(call)
        drawn: Drawn = call.result
        return drawn

    def _free_replies(self) -> None:
        for server in self._cache.servers:
            if not server.lost:
                server.transport.free_replies()

    def _next(self, call: CallState | None = None) -> Drawn:
        state, sampler = self._open()
        now, ahead = time.monotonic(), sampler.can_prefetch(self._request)
        for shard, updates in self._updates.copy().items():
            # An ordered sampler's next items depend on the updates so far.
            idle = now - self._asked_at.setdefault(shard, now) > FRESH_SECONDS
            if (idle or not ahead) and updates:
                self._flush(shard)
        # A batch that waited here would keep its place in the limiter's line from other learners.
        limited = state.stats.limiter.active
        while ahead and not limited and len(self._pending) <= self._ahead:
            pending = sampler.send(self._message(self._step + len(self._pending)))
            if isinstance(pending, str):
                break
            self._pending.append(pending)
            for part in pending.parts:
                self._asked_at[part.shard] = now
        rows = sampler.receive(self._pending.popleft()) if self._pending else None
        if rows is None:
            message, timeout = self._message(self._step), self._options.timeout
            rows = sampler.draw(message, timeout, self._before_retry, call)
        self._betas.pop(self._step, None)
        self._step += 1
        return rows

    def _before_retry(self) -> None:
        if self._closed:
            raise StopIteration
        # The updates may be what gives the items a mass again.
        self.flush()

    def _add_update(self, update: AnyUpdate) -> bool:
        state, _ = self._open()
        if isinstance(update, messages.UpdatePriorities):
            state.check_priorities(update.priorities)
        else:
            # One that is too large to send must reach no shard.
            encode(update)
        parts = by_id.split(state.shard_map, update)
        full = False
        for shard, part in parts.items():
            if not shard.server.lost:
                full |= self._updates[shard].add(part)
        return full

    def flush(self, retry_timeout: float | None = None) -> None:
        """Meets any `retry_timeout`: a learner goes on without a lost shard, and never waits."""
        run_each([functools.partial(self._flush, shard) for shard in list(self._updates)])

    def _flush(self, shard: RemoteShard) -> None:
        assert self._current is not None
        state, updates = self._current[0], self._updates[shard]
        changes = bool(updates)
        try:
            if not shard.server.lost:
                updates.flush(retry_timeout=0)
        except unless_interrupt(ServerUnavailableError) as error:
            shard.server.lose(error)
        except unless_interrupt(ReplayHubError) as error:
            if not (isinstance(error, BufferNotFoundError) and shard.server.lacks_shard()):
                raise state.shard_map.error_from(shard, error) from None
        if shard.server.lost:
            updates.drop_all()
        if changes:
            state.stats.changed(shard)
            self._asked_at[shard] = time.monotonic()

    def _drop_pending(self) -> None:
        while self._pending and self._current:
            self._current[1].drop(self._pending.popleft())

    def _interrupt(self) -> None:
        """No request waits long at a server, and `_before_retry` ends the waiting here."""

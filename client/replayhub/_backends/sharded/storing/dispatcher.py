"""Sends one writer's stores to the shards."""

import contextlib
import math

import numpy as np

from ...._cursors import StreamCursors
from ....protocol import commands, messages
from ....protocol.errors import (
    BufferNotFoundError,
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    counted,
)
from ...acknowledged import REPLACED, AcknowledgedStores
from ...size_limit import SizeLimit
from ..rows import count_of, pick
from ..state.placement import Placement
from ..state.sharded_state import ShardedState, StateCache
from .store import ShardedStore


class ShardedDispatcher:
    """A request whose outcome is unknown waits for its shard, while later rows go to the others."""

    def __init__(self, cache: StateCache) -> None:
        self._cache = cache
        self._state: tuple[ShardedState, Placement] | None = None
        self._message: messages.Store | None = None
        self._current: ShardedStore | None = None
        self._deferred: list[ShardedStore] = []
        self._aborted = False
        self.size_limit, self.acknowledged = SizeLimit(), AcknowledgedStores(cache.name)

    def start(self, message: messages.Store) -> None:
        self._message, self._current = message, None

    def finish(self) -> messages.Stored:
        try:
            return self._finish()
        except BufferNotFoundError:  # The name may belong to a new buffer by now.
            return self._finish()

    def _finish(self) -> messages.Stored:
        assert self._message is not None
        self.retry_deferred()
        state = self._cache.current()
        if self._state is None or self._state[0] is not state:
            if self._state is not None and _group_of(self._state[0]) != _group_of(state):
                self.acknowledged.lose(REPLACED)
            self._state, self._current = (state, Placement(state.shard_map)), None
        if self._current is None:
            count = count_of(self._message)
            state.adopt_schema(self._message, count)
            self._current = ShardedStore(
                *self._state, self._message, count, self.size_limit, self.acknowledged
            )
        while (stored := self._run(self._current)) is None:
            self._deferred = [*self._deferred, self._current.defer_pending()]
        if self.acknowledged.unchecked:
            self._ask_after_restore(state, self._message)
        return stored

    def _ask_after_restore(self, state: ShardedState, like: messages.Store) -> None:
        """The lost items may be on shards that get no more. A store without rows asks those."""
        streams = messages.Streams(StreamCursors.new(1).message)
        empty = messages.Store(pick(like.items, np.empty(0, np.int64)), streams=streams)
        parts = {
            s: empty for s in state.shard_map.shards if s.id_prefix in self.acknowledged.unchecked
        }
        with contextlib.suppress(ReplayHubError):
            for shard, reply in state.shard_map.ask(commands.STORE, parts, every=False).items():
                self.acknowledged.note(shard.id_prefix, reply)
        self.acknowledged.unchecked.clear()

    def _run(self, store: ShardedStore) -> messages.Stored | None:
        return store.run(math.inf, wait_for_lost=False, check=self._check_wanted)

    def _check_wanted(self) -> None:
        if self._aborted:
            raise ServerUnavailableError("the request was given up")

    def retry_deferred(self) -> None:
        for store in self._deferred:
            if store.waits_for_lost_shard():
                continue
            others = [other for other in self._deferred if other is not store]
            try:
                if self._run(store) is not None:
                    self._deferred = others
            except (InvalidRequestError, BufferNotFoundError) as error:
                self._deferred = others
                # Not its own class, or the writer would drop the batch that it is sending now.
                raise ServerUnavailableError(
                    f"{error}; the writer dropped {counted(store.held, 'item')} "
                    "that had waited for it"
                ) from None

    def deferred(self) -> tuple[int, str]:
        if not (stores := self._deferred):
            return 0, ""
        # One that only ends an episode has no rows, and is waited for all the same.
        count = sum(max(store.held, 1) for store in stores)
        which = "it was on its way" if count == 1 else "they were on their way"
        return count, f"{which} to a shard when that was lost: {stores[0].reason}"

    def explain(self) -> str:
        return self._current.reason if self._current else "no shard has answered yet"

    def abort(self) -> None:
        self._aborted = True

    def release(self) -> None:
        for store in (*self._deferred, self._current):
            if store is not None:
                store.release()
        if self._state is not None:
            self._state[0].shard_map.close()


def _group_of(state: ShardedState) -> str:
    """It tells a buffer from any other of its name."""
    return state.shard_map.plan.group

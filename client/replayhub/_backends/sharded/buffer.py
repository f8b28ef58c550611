"""A buffer on several servers, where each call becomes calls to its shards."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

from ..._transport.requests import ReplyT, RequestT, configure_request
from ...protocol import messages, rollouts
from ...protocol.commands import Command
from ...protocol.errors import BufferNotFoundError, ReplayHubError
from ...protocol.interrupts import unless_interrupt
from ...protocol.members import Replacement
from ..base import BufferBackend, StoreDispatcher
from ..claims import Claim
from ..context import ClientContext
from ..endpoint import BufferEndpoint
from ..prefetcher import Drawn, Prefetcher, PrefetchOptions
from ..unfinished import CallState, UnfinishedCalls
from . import leases, snapshot_sets
from .routing import ROUTES, store_rows
from .sampling.prefetcher import ShardedPrefetcher
from .sampling.sampler import ShardedSampler
from .sampling.taker import ShardedTaker
from .servers import call_each
from .state.remote_shard import ShardReplacedError
from .state.replacing import replace_shard
from .state.sharded_state import ShardedState, StateCache
from .storing.dispatcher import ShardedDispatcher

_Result = TypeVar("_Result")

_PRIORITY_OPTIONS = ("alpha", "epsilon", "max_priority", "initial_priority")


class ShardedBufferBackend(BufferBackend):
    def __init__(
        self, context: ClientContext, cache: StateCache, unfinished: UnfinishedCalls
    ) -> None:
        super().__init__(context, cache.name, unfinished)
        self._cache = cache

    def _with_state(self, act: Callable[[ShardedState], _Result]) -> _Result:
        """The name may belong to a new buffer by now, with its shards in another order."""
        looked_again = False
        while True:
            try:
                return act(self._cache.current())
            except unless_interrupt(ShardReplacedError):
                continue
            except unless_interrupt(BufferNotFoundError):
                if looked_again:
                    raise
                looked_again = True

    def _call(
        self, command: Command[RequestT, ReplyT], request: RequestT, wait: float | None
    ) -> ReplyT:
        route = ROUTES[command.routing]
        reply = self._with_state(lambda state: route(state, command, request, wait or 0))
        return cast(ReplyT, reply)

    def _store(self, request: messages.Store, wait: float, call: CallState) -> None:
        self._with_state(lambda state: store_rows(state, request, wait, call))

    def consume(self, request: messages.Sample, wait: float, call: CallState) -> None:
        def draw(state: ShardedState) -> None:
            sampler = ShardedSampler(state.shard_map, state.stats, state.skeletons)
            call.result = sampler.draw(request, wait, call=call)

        if call.result is None:
            self._with_state(draw)

    def sample(self, request: messages.Sample, wait: float) -> Drawn:
        def draw(state: ShardedState) -> Drawn:
            return ShardedSampler(state.shard_map, state.stats, state.skeletons).draw(request, wait)

        return self._with_state(draw)

    def call_once(self, command: Command[RequestT, ReplyT], request: RequestT) -> ReplyT:
        return self._call(command, request, None)

    def lease_parts(self, lease: str) -> dict[Hashable, str]:
        # A handle that was unpickled has yet to learn where its shards are.
        known = self._cache.known
        urls = {s.id_prefix: s.server.url for s in known.shard_map.shards} if known else {}
        return {urls.get(n, n): name for n, name in leases.part_names(lease).items()}

    def take(self, request: rollouts.Take, wait: float, claims: list[Claim]) -> messages.Rows:
        def take(state: ShardedState) -> messages.Rows:
            return ShardedTaker(state.shard_map, state.stats, request, claims).take(wait)

        return self._with_state(take)

    def ack(self, request: rollouts.Ack, call: CallState) -> None:
        leases.ack(self._cache.current().shard_map, request, call)

    def _fetch_info(self) -> messages.Info:
        return self._with_state(ShardedState.info)

    def configure(self, options: Mapping[str, Any]) -> None:
        request = configure_request(self.name, options)
        self._with_state(lambda state: state.shard_map.require_all())
        state = self._cache.current()
        shard_map, before = state.shard_map, state.info().config
        # One shard alone may hold a priority that these make too large, and it must say so before
        # the others evict or drop items.
        first = {name: options[name] for name in _PRIORITY_OPTIONS if name in options}
        requests = [request]
        if first and options.keys() & {"capacity", "min_version"}:
            requests.insert(0, configure_request(self.name, first))
        for request in requests:
            outcomes = call_each(((server, request) for server in shard_map.servers), None)
            state.stats.all_changed()
            if "capacity" in options:
                state.placement.forget()
            for shard, outcome in zip(shard_map.shards, outcomes, strict=True):
                if isinstance(outcome, ReplayHubError):
                    names = [name for name in options if name in before]
                    undo = configure_request(self.name, {name: before[name] for name in names})
                    call_each((server, undo) for server in shard_map.servers)
                    raise shard_map.error_from(shard, outcome)
        state.info()

    def endpoints(self) -> list[BufferEndpoint]:
        self._with_state(lambda state: state.shard_map.require_all())
        return [shard.endpoint for shard in self._cache.current().shard_map.shards]

    def snapshot_names(self) -> list[str]:
        return self._with_state(lambda state: snapshot_sets.names(state.shard_map))

    def replace_shard(self, old_url: object, new_url: object) -> Replacement:
        return self._with_state(lambda state: replace_shard(state.shard_map, old_url, new_url))

    def dispatcher(self) -> StoreDispatcher:
        return ShardedDispatcher(self._cache)

    def prefetcher(self, request: messages.Sample, options: PrefetchOptions) -> Prefetcher:
        return ShardedPrefetcher(self.context, self._cache, request, options)

    def expect_episodes(self, longest: int) -> None:
        placement = self._cache.current().placement
        placement.margin = longest - 1
        placement.forget()

    def largest_item(self, max_bytes: int | None) -> int | None:
        return max_bytes and max_bytes // len(self.context.urls)

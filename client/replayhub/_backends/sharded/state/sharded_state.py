"""A sharded buffer's map, statistics and schema, and the checks that need them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ...._lifecycle import on_fork
from ...._transport.requests import info_request
from ....protocol import commands, messages
from ....protocol.data.agents import agents_ended
from ....protocol.data.arrays import Array, Leaf
from ....protocol.data.leaves import unpack_values
from ....protocol.data.schema import Schema
from ....protocol.data.tree import Path
from ....protocol.errors import (
    BufferNotFoundError,
    ReplayHubError,
    SchemaError,
    ServerUnavailableError,
)
from ....protocol.interrupts import unless_interrupt
from ...skeletons import KnownSkeletons
from ...write_steps import NO_SAFE_PRIORITY, adopt_schema, check_masses, safe_priority
from ..infos import whole_info
from ..rows import view
from ..servers import Server, ServerList, call_each
from .lookup import find
from .placement import Placement
from .remote_shard import RemoteShard
from .shard_map import ShardMap
from .stats import StatsCache


class ShardedState:
    def __init__(self, shard_map: ShardMap) -> None:
        self.shard_map, self.stats = shard_map, StatsCache(shard_map)
        self.skeletons = KnownSkeletons()
        self.schema: Schema | None = None
        self.end_flags: list[Path] = []
        self.added_fields: tuple[Path, ...] = ()
        # The newest that any shard gave this client. Its next items get later ones.
        self.serial = 0
        # A config, and the priority up to which it needs no check.
        self._safe_priority: tuple[object, float] = None, NO_SAFE_PRIORITY
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self.placement = Placement(self.shard_map)

    def infos(self) -> dict[Server, messages.Info]:
        shard_map = self.shard_map
        infos: dict[Server, messages.Info] = {}
        while not infos:
            live = shard_map.live()
            calls = ((shard.server, info_request(shard_map.name)) for shard in live)
            for shard, outcome in zip(live, call_each(calls), strict=True):
                if isinstance(outcome, ServerUnavailableError):
                    continue
                if not isinstance(outcome, ReplayHubError) and not shard.is_described_by(outcome):
                    if shard.server.lacks_shard():
                        continue
                    outcome = BufferNotFoundError(f"buffer {shard_map.name!r} was deleted")
                if isinstance(outcome, ReplayHubError):
                    raise shard_map.error_from(shard, outcome)
                shard_map.note_info(shard, outcome)
                infos[shard.server] = outcome
        return infos

    def info(self) -> messages.Info:
        infos = self.infos()
        info = whole_info(infos, [s for s in self.shard_map.servers if s not in infos])
        self.shard_map.config = info.config or self.shard_map.config
        if info.schema is not None:
            self.added_fields = info.added_fields
            self.end_flags, self.schema = info.end_flags, Schema.from_specs(info.schema)
        return info

    def propose_schema(self, schema: Schema) -> Schema:
        """Shard 0 decides between writers who come at once, and the others follow it."""
        if self.schema is None:
            self.info()
        if self.schema is None:
            first = {self.shard_map.shards[0]: messages.ProposeSchema(schema.specs())}
            (reply,) = self.shard_map.ask(commands.PROPOSE_SCHEMA, first, every=True).values()
            self.shard_map.ask_live(commands.PROPOSE_SCHEMA, messages.ProposeSchema(reply.schema))
            self.info()
        if self.schema is None:
            raise ServerUnavailableError(f"buffer {self.shard_map.name!r} lost its shard 0 at once")
        return self.schema

    def adopt_schema(self, store: messages.Store, count: int, *, afresh: bool = False) -> None:
        """Before the first store. One that would be refused must not set the schema."""

        def propose(schema: Schema) -> Schema:
            self.check_priorities(store.priorities)
            return self.propose_schema(schema)

        if self.schema is None or afresh:
            info = self.info()
            if self.schema is None and count:
                lead = () if store.single else (count,)
                adopt_schema(info, unpack_values(store.items), lead, propose)

    def give_schema(self, shard: RemoteShard, store: messages.Store, count: int) -> None:
        """To a shard that was lost when it was set, or has lost it in a crash."""
        # Afresh: all shards may have lost it, and another client may have set a new one.
        self.adopt_schema(store, count, afresh=True)
        if self.schema is not None:
            self.shard_map.ask(commands.PROPOSE_SCHEMA, {shard: self.first_schema()}, every=False)
            for added in self.list_added().fields if self.added_fields else ():
                self.shard_map.ask(commands.ADD_FIELD, {shard: added}, every=False)

    def first_schema(self) -> messages.ProposeSchema:
        """Without the fields that were added, which a shard needs with their defaults."""
        specs = self.schema.specs() if self.schema else []
        return messages.ProposeSchema([s for s in specs if s.path not in self.added_fields])

    def list_added(self) -> messages.AddedFields:
        replies = self.shard_map.ask_live(commands.ADDED_FIELDS, messages.Request()).values()
        return max(replies, key=lambda reply: len(reply.fields))

    def check_values(self, conform: Callable[[Schema], object]) -> None:
        """By the schema as last heard, and before they are refused, by the current one."""
        try:
            if self.schema is not None:
                conform(self.schema)
        except unless_interrupt(SchemaError):
            self.info()
            if self.schema is not None:
                conform(self.schema)

    def flagged(self, leaves: list[Leaf], count: int) -> NDArray[np.bool_]:
        """Which rows end an episode. A flag of another shape is the server's to refuse."""
        flags = [view(leaf) for leaf in leaves if leaf.path in self.end_flags and not leaf.lengths]
        if not flags or not count:
            return np.zeros(count, np.bool_)
        try:
            ended = agents_ended(flag.reshape(count, -1) for flag in flags)
        except unless_interrupt(ValueError):
            return np.zeros(count, np.bool_)
        return np.asarray(ended.all(axis=1))

    def check(self, store: messages.Store, count: int) -> None:
        lead = () if store.single else (count,)
        values, name = unpack_values(store.items), self.shard_map.name
        self.check_values(lambda schema: schema.conform(values, lead, name, self.added_fields))
        self.check_priorities(store.priorities)

    def check_priorities(self, priorities: messages.Priorities | None) -> None:
        if isinstance(priorities, Array):
            config, safe = self._safe_priority
            if config is not self.shard_map.config:
                config = self.shard_map.config
                self._safe_priority = config, (safe := safe_priority(config))
            check_masses(view(priorities).reshape(-1), safe, self.info)


class StateCache:
    """A name, and the buffer that has it now. A client's handles of one name share it."""

    def __init__(self, servers: ServerList, name: str) -> None:
        self._server_list, self.servers, self.name = servers, servers.current, name
        self._state: ShardedState | None = None

    @property
    def known(self) -> ShardedState | None:
        """As last heard."""
        return self._state

    def current(self) -> ShardedState:
        if (state := self._state) is None or state.shard_map.outdated:
            found = find(self._server_list, self.name, 0)
            # If it is the same buffer, stores that are under way must go on, not start again.
            if (state := self._state) is None or not state.shard_map.is_like(found):
                self._state = state = ShardedState(ShardMap(self._server_list, found))
            state.shard_map.outdated = False
        return state

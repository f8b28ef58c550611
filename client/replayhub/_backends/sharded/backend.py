"""The calls to several servers that concern no open buffer."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from ..._transport.address import Address
from ..._transport.requests import ReplyT, RequestT, create_request, list_request
from ..._transport.transport import Transport
from ...protocol import messages
from ...protocol.commands import Command
from ...protocol.errors import (
    BufferNotFoundError,
    ConflictError,
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    gave_up,
    on_shard,
)
from ...protocol.interrupts import unless_interrupt
from ...protocol.limits import MAX_SHARDS, check_count
from ..base import Backend, BufferBackend
from ..context import ClientContext
from ..endpoint import BufferEndpoint
from .buffer import ShardedBufferBackend
from .infos import whole_info
from .published import PUBLISHED_ROUTES, PublishedCopies
from .servers import ServerList, ShardServer, call_each, wait_for_any
from .state import lookup
from .state.shard_map import ShardMap
from .state.sharded_state import StateCache


class ShardedBackend(Backend):
    def __init__(self, context: ClientContext, addresses: list[Address]) -> None:
        check_count(len(addresses), "the number of urls", 2, MAX_SHARDS)
        for url, count in Counter(address.url for address in addresses).items():
            if count > 1:
                raise InvalidRequestError(f"the url {url} is given {count} times")
        super().__init__(context)
        self.server_list = ServerList(context, addresses)
        self._servers = self.server_list.current
        self._published = PublishedCopies(self._servers)
        self._buffers: dict[str, StateCache] = {}

    def _transports(self) -> list[Transport]:
        return [server.transport for server in self._servers]

    def _cache(self, name: str) -> StateCache:
        return self._buffers.setdefault(name, StateCache(self.server_list, name))

    def buffer(self, name: str) -> BufferBackend:
        return ShardedBufferBackend(self.context, self._cache(name), self.unfinished(name))

    def shard_map(self, name: str) -> ShardMap:
        return self._cache(name).current().shard_map

    def sharded_names(self) -> list[str]:
        """Of the buffers of which a server that answers has a shard."""
        listings = self._listings().values()
        return sorted({info.name for listing in listings for info in listing.buffers if info.shard})

    def close(self) -> None:
        for cache in list(self._buffers.values()):
            if (state := cache.known) is not None:
                state.shard_map.close()
        super().close()
        for server in self.server_list.all():
            if server not in self._servers and not server.lost:
                server.transport.close()

    def call(
        self,
        command: Command[RequestT, ReplyT],
        name: str,
        request: RequestT,
        wait: float | None = None,
    ) -> ReplyT:
        route = PUBLISHED_ROUTES[command.routing]
        return cast(ReplyT, route(self._published, command, name, request, wait or 0))

    def _listings(self) -> dict[ShardServer, messages.InfoList]:
        listings: dict[ShardServer, messages.InfoList] = {}
        while not listings:
            wait_for_any(self._servers)
            live = [server for server in self._servers if not server.lost]
            outcomes = call_each((server, list_request()) for server in live)
            for server, outcome in zip(live, outcomes, strict=True):
                if isinstance(outcome, messages.InfoList):
                    listings[server] = outcome
                elif not isinstance(outcome, ServerUnavailableError):
                    raise on_shard(server.url, outcome)
        return listings

    def _describe(self, listings: Mapping[ShardServer, messages.InfoList]) -> list[messages.Info]:
        """On the way, the client's list follows the shards that were replaced or have moved."""
        lost = [server for server in self._servers if server not in listings]
        infos = []
        for name in sorted(
            {info.name for listing in listings.values() for info in listing.buffers}
        ):
            parts = _parts(listings, name)
            absent = {s: BufferNotFoundError() for s in listings if s not in parts}
            silent = {server: ServerUnavailableError(server.lost) for server in lost}
            try:
                found = lookup.arrange(self.server_list, name, {**parts, **absent, **silent})
            except unless_interrupt(ReplayHubError) as error:
                infos.append(whole_info(parts, lost))
                infos[-1].problems.append(str(error))
            else:
                infos.append(whole_info(found.infos, [s for s in found.servers if s.lost]))
                infos[-1].problems += [lookup.why_lacking(s.url, name) for s in found.lacking]
        return infos

    @staticmethod
    def _finish_copies(listings: Mapping[ShardServer, messages.InfoList]) -> bool:
        absent = dict.fromkeys(listings, BufferNotFoundError())
        names = {info.name for listing in listings.values() for info in listing.buffers}
        finished = [lookup.finish_copy(n, {**absent, **_parts(listings, n)}) for n in names]
        return any(finished)

    def infos(self) -> list[messages.Info]:
        listings = self._listings()
        return self._describe(self._listings() if self._finish_copies(listings) else listings)

    def find(self, name: str, wait: float) -> messages.Info:
        # Losing a server has its own warning.
        return whole_info(lookup.find(self.server_list, name, wait).infos, ())

    def _listings_for_creation(self, name: str) -> dict[ShardServer, messages.InfoList]:
        """Of every server, unless the buffer exists."""
        started = time.monotonic()
        while True:
            asked, listings = list(self._servers), self._listings()
            infos = (info for listing in listings.values() for info in listing.buffers)
            if any(info.members and info.members.changes for info in infos):
                self._describe(listings)
            if asked != self._servers:
                continue
            if _parts(listings, name) or len(listings) == len(asked):
                return listings
            # Not for long at a time, since the lost server may be replaced meanwhile.
            lost = [server for server in asked if server not in listings]
            waited = time.monotonic() - started
            if waited >= self.context.timeout and not all(server.answers() for server in lost):
                raise gave_up("; ".join(str(server.lost) for server in lost), waited)
            self.context.waiting.sleep(2 * lookup.POLL_SECONDS)

    def create(self, name: str, options: Mapping[str, Any], *, exist_ok: bool) -> messages.Info:
        """Clients that create at once agree on the numbers, and shard 0 decides between them."""
        parts = _parts(listings := self._listings_for_creation(name), name)
        servers, plan = _plan(listings)
        unfinished = all(
            info.shard and info.shard.boots == plan.boots and not info.inserted
            for info in parts.values()
        )
        if parts and not (unfinished and exist_ok):
            found = lookup.find(self.server_list, name, 0)
            # It exists, so this only compares the options.
            self._put(next(iter(found.infos)), name, options, found.shard, exist_ok)
        else:
            self._create_each(servers, parts, name, options, plan, exist_ok)
        return self.find(name, 0)

    def places_for(self, name: str) -> list[tuple[BufferEndpoint, messages.Shard | None]]:
        if _parts(listings := self._listings_for_creation(name), name):
            raise ConflictError(f"buffer {name!r} exists already: use another name")
        servers, plan = _plan(listings)
        return [
            (BufferEndpoint(server.transport, name), replace(plan, number=number))
            for number, server in enumerate(servers)
        ]

    def _create_each(
        self,
        servers: list[ShardServer],
        before: Mapping[ShardServer, object],
        name: str,
        options: Mapping[str, Any],
        plan: messages.Shard,
        exist_ok: bool,
    ) -> None:
        proposed = plan.group
        with contextlib.ExitStack() as undo:
            for number, server in enumerate(servers):
                info = self._put(server, name, options, replace(plan, number=number), exist_ok)
                if info.shard is None or (number and info.shard.group != plan.group):
                    raise ConflictError(f"{server.url} has another buffer named {name!r}")
                plan = info.shard
                if plan.group == proposed and server not in before:
                    undo.callback(_delete_quietly, server, name)
            undo.pop_all()

    @staticmethod
    def _put(
        server: ShardServer,
        name: str,
        options: Mapping[str, Any],
        plan: messages.Shard,
        exist_ok: bool,
    ) -> messages.Info:
        request = create_request(
            name, {**options, "shard": msgspec.to_builtins(plan)}, exist_ok=exist_ok
        )
        try:
            return server.transport.call(request)
        except unless_interrupt(InvalidRequestError, ConflictError):
            raise
        except unless_interrupt(ReplayHubError) as error:
            raise on_shard(server.url, error) from None

    def delete(self, name: str) -> None:
        """It may have lost shards for good, or never have got them all."""
        found = lookup.look_up(self._servers, name)
        holders = [server for server, info in found.items() if isinstance(info, messages.Info)]
        needed = list(found)
        # Another buffer of this name, on a server that was listed by mistake, must not go.
        try:
            arranged = lookup.arrange(self.server_list, name, found)
            holders, needed = [*arranged.unused, *arranged.infos], arranged.servers
        except unless_interrupt(BufferNotFoundError):
            if not (holders or any(server.lost for server in needed)):
                raise
        if lost := [server for server in needed if server.lost]:
            wait_for_any(lost[:1])
            return self.delete(name)
        for server in holders:
            server.transport.delete_buffer(name)
        self._buffers.pop(name, None)
        return None


def _plan(
    listings: Mapping[ShardServer, messages.InfoList],
) -> tuple[list[ShardServer], messages.Shard]:
    """For a new buffer: the servers by shard number, and its shard 0."""
    servers = {listing.boot: server for server, listing in listings.items()}
    for server, listing in listings.items():
        if (twin := servers[listing.boot]) is not server:
            raise InvalidRequestError(f"{server.url} and {twin.url} are the same server")
    boots = sorted(servers)
    numbered = [servers[boot] for boot in boots]
    return numbered, messages.Shard(os.urandom(8).hex(), 0, [s.url for s in numbered], boots)


def _parts(
    listings: Mapping[ShardServer, messages.InfoList], name: str
) -> dict[ShardServer, messages.Info]:
    return {s: i for s, listing in listings.items() for i in listing.buffers if i.name == name}


def _delete_quietly(server: ShardServer, name: str) -> None:
    try:
        server.transport.delete_buffer(name)
    except unless_interrupt(ReplayHubError):
        return

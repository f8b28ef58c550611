"""Published values, of which every server holds a copy."""

import random
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..._transport.requests import published_request
from ...protocol import messages
from ...protocol.commands import Command, Routing
from ...protocol.errors import (
    ReplayHubError,
    ServerUnavailableError,
    WaitTimeoutError,
    on_shard,
    restate_timeout,
)
from .servers import ShardServer, call_each, wait_for_any

# How long a fetch waits at one server before it looks at the others again.
_FETCH_SECONDS = 1.0


class PublishedCopies:
    def __init__(self, servers: list[ShardServer]) -> None:
        self._servers = servers
        # Each client fetches in an order of its own, which spreads the actors over the servers.
        self._fetch_order = random.SystemRandom().sample(range(len(servers)), len(servers))
        self._version = 0

    def write(
        self,
        command: Command[messages.Publish, messages.Version],
        name: str,
        message: messages.Publish,
        wait: float,
    ) -> messages.Version:
        """The first server that answers gives the version, and the others get a copy."""
        while True:
            wait_for_any(self._servers)
            first, *others = [s for s in self._servers if not s.lost] or self._servers
            request = published_request(command, name, replace(message, after=self._version))
            (outcome,) = call_each([(first, request)])
            if isinstance(outcome, messages.Version):
                break
            if not isinstance(outcome, ServerUnavailableError):
                raise on_shard(first.url, outcome)
        self._version = max(self._version, outcome.version)
        request = published_request(command, name, replace(message, version=outcome.version))
        copies = call_each((server, request) for server in others)
        for server, copy in zip(others, copies, strict=True):
            if isinstance(copy, ReplayHubError) and not isinstance(copy, ServerUnavailableError):
                raise on_shard(server.url, copy)
        return outcome

    def read_newest(
        self,
        command: Command[messages.Fetch, messages.Fetched],
        name: str,
        message: messages.Fetch,
        wait: float,
    ) -> messages.Fetched:
        """A server that was lost may lack the value or have an old one, so each is asked."""
        deadline, pause = time.monotonic() + wait, 0.0
        while True:
            wait_for_any(self._servers)
            lack = newest = None
            in_order = [self._servers[place] for place in self._fetch_order]
            for server in [server for server in in_order if not server.lost]:
                request = published_request(command, name, message, 0 if lack or newest else pause)
                (outcome,) = call_each([(server, request)])
                if isinstance(outcome, messages.Fetched):
                    newest, message = outcome, replace(message, newer_than=outcome.version)
                elif isinstance(outcome, WaitTimeoutError):
                    lack = outcome
                elif not isinstance(outcome, ServerUnavailableError):
                    raise on_shard(server.url, outcome)
            if newest is not None:
                return newest
            pause = min(deadline - time.monotonic(), _FETCH_SECONDS)
            if lack and pause <= 0:
                raise restate_timeout(lack, wait)
            pause = max(pause, 0)


PUBLISHED_ROUTES: dict[
    Routing, Callable[[PublishedCopies, Command[Any, Any], str, Any, float], Struct]
] = {
    Routing.WRITE_COPIES: PublishedCopies.write,
    Routing.READ_NEWEST_COPY: PublishedCopies.read_newest,
}

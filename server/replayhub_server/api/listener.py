"""Accepts connections, and drops those that are idle or stalled.

An event loop's own server would accept until no file can be opened, and gives no hold on a
connection whose TLS handshake has not ended.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import sys
from collections.abc import Coroutine
from time import monotonic
from typing import Any

from replayhub.protocol.errors import ServerUnavailableError

from ..service.hub import Hub
from .connection import Connection
from .gateway import Gateway

log = logging.getLogger("replayhub")

# Longer than the minute for which proxies reuse a connection, so that they close it first.
IDLE_SECONDS = 65.0
STALLED_SECONDS = 60.0
# While others wait for the memory or the descriptor that a stalled client holds.
STALLED_WHEN_CROWDED_SECONDS = 2.0
SWEEP_SECONDS = 0.5
# What a new connection gets for its first request before another may take its place.
_GRACE_SECONDS = 0.25
# A prefetched reply that nobody reads would hold a shutdown for ever.
_CLOSING_SECONDS = 2
MAX_OPEN_FILES = 1 << 16
# For the process, for snapshots, and for the spare connections on which clients are turned away.
_RESERVED_FILES, _SPARE_CONNECTIONS = 64, 8
# A journal's last segment stays open for a moment after the next has begun.
_FILES_PER_JOURNAL = 2
_LEAST_CONNECTIONS = 16
_BACKLOG = 2048


def _allow_many_files() -> int:
    """Raise the limit on open files as far as is useful and allowed. Returns it."""
    if sys.platform == "win32":
        return MAX_OPEN_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], MAX_OPEN_FILES)


class Listener:
    def __init__(self, hub: Hub, gateway: Gateway, tls: ssl.SSLContext | None) -> None:
        self._hub, self._gateway, self._tls = hub, gateway, tls
        self._max_files = _allow_many_files()
        self._connections: dict[Connection, socket.socket] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._said: set[str] = set()

    def start(self, bound: socket.socket) -> None:
        bound.listen(_BACKLOG)
        bound.setblocking(False)
        self._listening = bound
        self._loops = [asyncio.create_task(one) for one in (self._accept(bound), self._sweep())]

    async def close(self) -> None:
        """Requests that have begun get a moment to be answered."""
        for task in self._loops:
            task.cancel()
        await asyncio.wait(self._loops)
        self._listening.close()
        for connection in list(self._connections):
            connection.make_last()
            if connection.idle_since is not None:
                self._drop(connection)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSING_SECONDS)
        for connection in list(self._connections):
            self._drop(connection)
        for task in self._tasks:
            task.cancel()

    async def _accept(self, listening: socket.socket) -> None:
        while True:
            try:
                try:
                    accepted, _ = listening.accept()
                except BlockingIOError:
                    accepted, _ = await asyncio.get_running_loop().sock_accept(listening)
            except ConnectionError:
                continue
            except OSError as error:
                self._say_once(f"cannot accept a connection: {error}")
                await asyncio.sleep(_GRACE_SECONDS)
                continue
            has_room = await self._make_room()
            connection = Connection(self._gateway, self._spawn, self._forget, self._keep_files)
            connection.turned_away = None if has_room else self._turn_away
            self._connections[connection] = accepted
            self._spawn(self._open(connection, accepted))
            # A burst of new clients must not hold up the others.
            if len(self._connections) % _SPARE_CONNECTIONS == 0:
                await asyncio.sleep(0)

    async def _open(self, connection: Connection, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)
        except OSError:
            self._forget(connection)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _forget(self, connection: Connection) -> None:
        self._connections.pop(connection, None)

    def _drop(self, connection: Connection) -> None:
        accepted = self._connections.pop(connection)
        if connection.made:
            connection.drop()
        else:
            with contextlib.suppress(OSError):
                accepted.shutdown(socket.SHUT_RDWR)

    def _max_connections(self) -> int:
        journals = sum(one.service.journal.active for one in self._hub.lifecycles.values())
        left = self._max_files - _RESERVED_FILES - _FILES_PER_JOURNAL * journals
        return max(left, _LEAST_CONNECTIONS)

    async def _make_room(self) -> bool:
        """For one more connection. False if it can only be a spare one."""
        while (excess := len(self._connections) - self._max_connections()) >= 0:
            if self._drop_least_needed():
                await asyncio.sleep(0)
                continue
            newcomers = (one.idle_since and not one.turned_away for one in self._connections)
            if excess < _SPARE_CONNECTIONS and not any(newcomers):
                return False
            await asyncio.sleep(0.01)
        return True

    def _keep_files(self) -> None:
        """A new journal takes the descriptors of idle connections."""
        while len(self._connections) > self._max_connections() and self._drop_least_needed():
            pass

    def _drop_least_needed(self) -> bool:
        """The connection that has been idle, or stalled, for longest."""
        now, longest, chosen = monotonic(), 0.0, None
        for one in self._connections:
            if one.idle_since is None:
                seconds, least = one.stalled_for, STALLED_WHEN_CROWDED_SECONDS
            else:
                seconds, least = now - one.idle_since, 0 if one.used else _GRACE_SECONDS
            if seconds >= max(least, longest):
                longest, chosen = seconds, one
        if chosen is not None:
            self._say_once(f"closing idle connections early, because of {self._limit()}")
            self._drop(chosen)
        return chosen is not None

    def _limit(self) -> str:
        advice = ": raise it (ulimit -Hn)" if self._max_files < MAX_OPEN_FILES else ""
        return f"the server's limit of {self._max_files:,} open files{advice}"

    def _turn_away(self) -> Exception:
        self._say_once(f"turning clients away, because busy connections reach {self._limit()}")
        return ServerUnavailableError(
            f"{self._max_connections():,} connections are busy, and there is no room for more "
            f"under {self._limit()}"
        )

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    async def _sweep(self) -> None:
        """A stall is counted in sweeps, so the time in which the server was busy is no client's."""
        allowance = self._hub.allowance
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            crowded = allowance.crowded or allowance.used > allowance.limit
            oldest = monotonic() - IDLE_SECONDS
            for connection in list(self._connections):
                if connection.made:
                    connection.note_time(SWEEP_SECONDS)
                in_the_way = crowded and connection.holds_memory
                patience = STALLED_WHEN_CROWDED_SECONDS if in_the_way else STALLED_SECONDS
                since = connection.idle_since
                if connection.stalled_for >= patience or (since is not None and since < oldest):
                    self._drop(connection)

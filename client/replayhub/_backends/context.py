"""What a client's buffers, writers and iterators share, however many servers it has."""

import logging
from typing import Protocol

from .._collection import WeakMembers
from .._lifecycle import Flushable, flush_at_exit
from .._transport.waiting import Waiting
from ..protocol.limits import check_seconds
from ..protocol.problems import Problem

log = logging.getLogger("replayhub")


class OwnedServers(Protocol):
    """Servers that were started for a client, and that stop when it closes."""

    def why_gone(self) -> str | None:
        """Why they will never answer again, if that is so."""

    def dependents(self) -> list[Flushable]:
        """The writers and iterators, of any client, that must finish before they stop."""

    def stop(self) -> None: ...


class ClientContext:
    def __init__(self, urls: list[str], timeout: float, waiting: Waiting) -> None:
        self.urls, self.timeout, self.waiting = urls, timeout, waiting
        # The open writers and iterators, which the client finishes when it closes.
        self.flushables: WeakMembers[Flushable] = WeakMembers()
        self.owned_servers: OwnedServers | None = None
        # Whether those servers' files are removed when they stop.
        self.temporary_files = False
        self._warned: dict[object, object] = {}

    def resolve_timeout(self, timeout: float | None) -> float:
        """A call's timeout in seconds. None is the client's."""
        return self.timeout if timeout is None else check_seconds(timeout)

    def why_gone(self) -> str | None:
        return None if self.owned_servers is None else self.owned_servers.why_gone()

    def warn_once(self, message: str) -> None:
        self._warn(message, message)

    def warn_of(self, buffer: str, problem: Problem) -> bool:
        """Returns whether this is the first warning for that buffer and cause."""
        return self._warn((buffer, problem.cause), problem.sentence)

    def _warn(self, key: object, message: str) -> bool:
        token = object()
        # setdefault is atomic, so that of several threads only one warns.
        if first := self._warned.setdefault(key, token) is token:
            log.warning("%s", message)
        return first

    def flush_at_exit(self, flushable: Flushable) -> None:
        """Also when the client closes, and before this process stops the first url's server."""
        self.flushables.add(flushable)
        flush_at_exit(flushable, self.urls[0])

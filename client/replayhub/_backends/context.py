"""What a client's buffers, writers and iterators share, however many servers it has."""

import logging
import weakref
from typing import Protocol

from .._lifecycle import Flushable, flush_at_exit
from ..protocol.limits import check_seconds

log = logging.getLogger("replayhub")


class OwnedServers(Protocol):
    """Servers that were started for a client, and that stop when it closes."""

    def why_gone(self) -> str | None:
        """Why they will never answer again, if that is so."""

    def dependents(self) -> list[Flushable]:
        """The writers and iterators, of any client, that must finish before they stop."""

    def stop(self) -> None: ...


class ClientContext:
    def __init__(self, urls: list[str], timeout: float) -> None:
        self.urls, self.timeout = urls, timeout
        # The open writers and iterators, which the client finishes when it closes.
        self.flushables: weakref.WeakSet[Flushable] = weakref.WeakSet()
        self.owned_servers: OwnedServers | None = None
        self._warned: set[str] = set()

    def resolve_timeout(self, timeout: float | None) -> float:
        """A call's timeout in seconds. None is the client's."""
        return self.timeout if timeout is None else check_seconds(timeout)

    def why_gone(self) -> str | None:
        return None if self.owned_servers is None else self.owned_servers.why_gone()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def flush_at_exit(self, flushable: Flushable) -> None:
        """Also when the client closes, and before this process stops the first url's server."""
        self.flushables.add(flushable)
        flush_at_exit(flushable, self.urls[0])

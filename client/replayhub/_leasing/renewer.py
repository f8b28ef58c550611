"""A client's leases. Each server has its own thread, so a silent one holds up no other's."""

import functools
import time
from collections.abc import Callable, Hashable

from .._backends.context import ClientContext
from .._lifecycle import QUICK_CLOSE_SECONDS, on_fork
from ..protocol import commands, rollouts
from .thread import LeaseThread, Part, Renewal

# The leases run out in any case, so a silent server must not hold up an exit for long.
_LONGEST_CLOSE_SECONDS = 10.0


class Renewer:
    def __init__(self, context: ClientContext) -> None:
        self._context = context
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        """The leases stay the parent's: a child must not keep them alive after the parent's end."""
        self._threads: dict[Hashable, LeaseThread] = {}

    def _thread_of(self, server: Hashable) -> LeaseThread:
        if (thread := self._threads.get(server)) is None:
            self._context.flush_at_exit(self)
            thread = self._threads.setdefault(server, LeaseThread(self._context, self))
        return thread

    def start(self, renewal: Renewal, *, at_once: bool = False) -> None:
        due = time.monotonic() + (0 if at_once else renewal.interval)
        for server, name in renewal.backend.lease_parts(renewal.name).items():
            self._thread_of(server).start(renewal, Part(name, due))

    def stop(self, renewal: Renewal) -> None:
        for thread in self._threads.copy().values():
            thread.stop(renewal)

    def release(self, renewal: Renewal, *, unseen: bool = False) -> None:
        """In the background."""
        backend = renewal.backend
        self.stop(renewal)
        for server, name in backend.lease_parts(renewal.name).items():
            request = rollouts.Release(name, unseen)
            attempt = functools.partial(backend.call_once, commands.RELEASE, request)
            self.release_by(attempt, renewal.seconds, server)

    def release_by(
        self, attempt: Callable[[], object], seconds: float, server: Hashable = None
    ) -> None:
        self._thread_of(server).release_by(attempt, seconds)

    def await_releases(self, seconds: float = QUICK_CLOSE_SECONDS) -> None:
        """Wait until each release has been attempted once."""
        deadline = time.monotonic() + seconds
        for thread in self._threads.copy().values():
            thread.await_releases(deadline)

    def finish(self, timeout: float | None = None) -> None:
        """The client closes, or the process exits, so nobody here will ack."""
        threads = self._threads.copy().values()
        for renewal in {renewal for thread in threads for renewal in thread.renewals.copy()}:
            if renewal.shared:
                self.stop(renewal)
            else:
                self.release(renewal)
        seconds = min(self._context.resolve_timeout(timeout), _LONGEST_CLOSE_SECONDS)
        self.await_releases(max(seconds, QUICK_CLOSE_SECONDS))
        for thread in self._threads.copy().values():
            thread.close()

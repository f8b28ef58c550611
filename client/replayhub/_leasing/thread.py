"""The thread that renews a client's leases on one server, and returns those that it gives up.

There is no lock, which an interrupt could leave held: each change is one assignment.
"""

import _thread
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue

import msgspec

from .._backends.base import BufferBackend
from .._backends.context import ClientContext
from ..protocol import commands, rollouts
from ..protocol.errors import ReplayHubError, ServerUnavailableError
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_LEASES

log = logging.getLogger("replayhub")

# So that a lease outlasts two renewals that fail or come late.
_RENEWALS_PER_LEASE = 4
_SHORTEST_INTERVAL = 0.002
_RETRY_SECONDS = 0.5
# A loop that acks each batch before it takes the next must not start a thread each time.
_IDLE_SECONDS = 5.0


class Renewal(msgspec.Struct, eq=False):
    """A lease that is renewed for as long as its `holder` lives."""

    backend: BufferBackend
    name: str
    seconds: float
    holder: "weakref.ref[object]"
    # Whether it was pickled, so that another process may hold it too.
    shared: bool = False
    # Whether some server has said that its part has ended.
    ended: bool = False

    @property
    def interval(self) -> float:
        return max(self.seconds / _RENEWALS_PER_LEASE, _SHORTEST_INTERVAL)


class Part(msgspec.Struct, eq=False):
    """What one server has of a lease."""

    name: str
    due: float


class _Release(msgspec.Struct, eq=False):
    """A release that is attempted until it is answered, or the lease has run out anyway."""

    attempt: Callable[[], object]
    deadline: float
    # 0 until the first attempt has ended.
    due: float = 0
    # Each gets an entry when an attempt ends.
    waiters: set[SimpleQueue[None]] = set()


class LeaseThread:
    """It runs only while there is work, and never keeps the process alive."""

    def __init__(self, context: ClientContext, owner: object) -> None:
        self._context, self._owner = context, weakref.ref(owner)
        self.renewals: dict[Renewal, Part] = {}
        self._releases: set[_Release] = set()
        self._thread: threading.Thread | None = None
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._wakes_at = math.inf
        # If so, the thread ends as soon as it has no work.
        self._closed = False

    def start(self, renewal: Renewal, part: Part) -> None:
        self._closed = False
        self.renewals[renewal] = part
        self._run_by(part.due)

    def stop(self, renewal: Renewal) -> None:
        self.renewals.pop(renewal, None)

    def release_by(self, attempt: Callable[[], object], seconds: float) -> None:
        self._releases.add(_Release(attempt, time.monotonic() + seconds))
        self._run_by(0)

    def await_releases(self, deadline: float) -> None:
        """Wait until each release has been attempted once."""
        if not self._releases:
            return
        self._run_by(0)
        waiter = self._context.waiting.queue()
        for release in self._releases.copy():
            if not release.due:
                release.waiters.add(waiter)
            while not release.due and (left := deadline - time.monotonic()) > 0:
                try:
                    waiter.get(timeout=None if left == math.inf else left)
                except unless_interrupt(Empty):
                    return

    def close(self) -> None:
        self._closed = True
        self._wake.put(None)

    def _run_by(self, due: float) -> None:
        if self._thread is None:
            thread = threading.Thread(
                target=self._run, args=[self._owner()], name="replayhub leases", daemon=True
            )
            start = thread.start
            # No other thread, and no signal handler, can run from here until the call has begun.
            if self._thread is None:
                self._thread = thread
                # `start` itself waits on a condition, whose lock an interrupt can leave held.
                _thread.start_new_thread(start, ())
        elif due < self._wakes_at:
            self._wake.put(None)

    def _run(self, owner: object) -> None:
        """It keeps `owner` alive, for the exit to finish even if the client has been dropped."""
        thread, busy_at = self._thread, time.monotonic()
        while True:
            # Whoever adds work from now on wakes the thread again.
            self._wakes_at = math.inf
            self._send_releases()
            self._send_renewals()
            dues = [part.due for part in self.renewals.copy().values()]
            dues += [release.due for release in self._releases.copy()]
            now = time.monotonic()
            if dues:
                busy_at = now
            elif self._closed or now - busy_at >= _IDLE_SECONDS:
                self._thread = None
                # Work that came just now has found this thread still in place.
                if not (self.renewals or self._releases) or self._thread is not None:
                    return
                self._thread = thread
                continue
            self._wakes_at = min([*dues, now + _IDLE_SECONDS])
            try:
                self._wake.get(timeout=max(self._wakes_at - now, 0))
            except Empty:
                continue

    def _send_releases(self) -> None:
        for release in self._releases.copy():
            if release.due > time.monotonic():
                continue
            try:
                release.attempt()
                again = False
            except Exception as error:
                log.debug("a lease could not be released: %s", error)
                again = isinstance(error, ServerUnavailableError) and not self._context.why_gone()
            now = time.monotonic()
            if not again or now > release.deadline:
                self._releases.discard(release)
            release.due = now + _RETRY_SECONDS
            for waiter in release.waiters.copy():
                waiter.put(None)

    def _send_renewals(self) -> None:
        now = time.monotonic()
        by_buffer: dict[str, list[tuple[Renewal, Part]]] = {}
        for renewal, part in self.renewals.copy().items():
            if renewal.ended:
                self.stop(renewal)
            elif renewal.holder() is None:
                self._forget(renewal)
            # Those that are nearly due go along, so that many leases need few requests.
            elif part.due - renewal.interval / 2 <= now:
                by_buffer.setdefault(renewal.backend.name, []).append((renewal, part))
        for leases in by_buffer.values():
            if any(part.due <= now for _, part in leases):
                self._renew(leases[:MAX_LEASES])

    def _forget(self, renewal: Renewal) -> None:
        # Its holder may have acked just before it was collected.
        if renewal in self.renewals and not renewal.shared:
            self._context.warn_once(
                f"a batch that take() gave from {renewal.backend.name!r} was dropped without ack() "
                "or release(), so its items come back when its lease runs out; use it in a `with`"
            )
        self.stop(renewal)

    def _renew(self, leases: list[tuple[Renewal, Part]]) -> None:
        backend, sent_at = leases[0][0].backend, time.monotonic()
        request = rollouts.Renew([part.name for _, part in leases])
        try:
            ended = set(backend.call_once(commands.RENEW, request).ended)
        except Exception as error:
            # The lease may outlive the trouble: a restart starts its clock again.
            expected = isinstance(error, ReplayHubError)
            log.debug("leases could not be renewed: %s", error, exc_info=not expected)
            for renewal, part in leases:
                part.due = time.monotonic() + min(renewal.interval, _RETRY_SECONDS)
            return
        for renewal, part in leases:
            part.due = sent_at + renewal.interval
            if part.name in ended:
                renewal.ended = True
                self.stop(renewal)

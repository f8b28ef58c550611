"""Keeps sample requests in flight, without threads, and lets updates ride on them."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ._lifecycle import on_fork
from ._net.channel import Channel
from ._net.transport import decode
from ._remote import Remote
from ._sampling import check_beta
from .protocol import messages
from .protocol.errors import (
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    StorageError,
    WaitTimeoutError,
)
from .protocol.limits import MAX_RIDERS

DEFAULT_PREFETCH = 2
MAX_PREFETCH = 32
# Past either, updates are sent on their own instead of waiting for a ride.
_MAX_WAITING = 64
_MAX_WAITING_BYTES = 32 << 20


class _Flight(NamedTuple):
    channel: Channel
    # The number of the last update that it carries.
    carries: int
    sent_at: float


class Feed:
    """Requests on different connections may overtake each other. So each carries every update
    that is not yet acknowledged, and the server skips those that it has seen: once, in order.
    """

    def __init__(
        self,
        remote: Remote,
        request: messages.Sample,
        schedule: Callable[[int], float] | None,
        prefetch: int | None,
        timeout: float,
    ) -> None:
        self._remote, self._request, self._schedule = remote, request, schedule
        self._prefetch, self._timeout = prefetch, timeout
        self._step = 0
        self._consuming: bool | None = None
        self._closed = False
        remote.open_streams.add(self)
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        # What was in flight or waiting belongs to the parent.
        self._flights: deque[_Flight] = deque()
        self._riders: deque[tuple[messages.Rider, int]] = deque()
        self._riders_lock = threading.RLock()
        self._next_lock = threading.Lock()
        self._rider_channel = os.urandom(12).hex()
        self._numbered = 0
        self._acknowledged = 0
        self._unsaved: str | None = None
        self._tracked = False

    def next(self) -> messages.Rows:
        with self._next_lock:
            try:
                if not self._closed:
                    return self._next()
            except ServerUnavailableError:
                if not self._closed:
                    raise
            finally:
                if self._closed:
                    self._drop_flights()
        raise StopIteration

    def _next(self) -> messages.Rows:
        if self._consuming is None:
            self._consuming = bool(self._remote.usable_info().config["max_times_sampled"])
        # Consuming requests go one at a time, or a later one could take an earlier one's items.
        prefetch = DEFAULT_PREFETCH if self._prefetch is None else self._prefetch
        asked_at = time.monotonic()
        while len(self._flights) <= (0 if self._consuming else prefetch):
            self._flights.append(self._launch(self._step + len(self._flights)))
        while (rows := self._land(asked_at)) is None:
            self._flights.appendleft(self._launch(self._step, time.monotonic() - asked_at))
        self._step += 1
        # Only when asked for: a consumed batch that is never used is lost for good.
        if self._consuming and self._prefetch:
            self._flights.append(self._launch(self._step))
        if rows.unsaved is not None:
            self._unsaved = f"updates were dropped: {rows.unsaved}"
            self._remote.transport.warn_once(self._unsaved)
        return rows

    def _launch(self, step: int, waited: float = 0) -> _Flight:
        beta = self._request.beta if self._schedule is None else check_beta(self._schedule(step))
        riders, last = self._waiting_riders()
        message = replace(self._request, beta=beta, riders=riders)
        channel = self._remote.transport.acquire()
        channel.start(self._remote.request("sample", message, self._timeout), waited)
        return _Flight(channel, last, time.monotonic())

    def _land(self, asked_at: float) -> messages.Rows | None:
        """The oldest request's batch, or None if it failed for a reason that no longer holds."""
        flight = self._flights[0]
        if self._closed:
            raise StopIteration
        try:
            body = flight.channel.finish()
        except ServerUnavailableError:
            # It may have consumed items. It stays first, to be retried under the same number.
            raise
        except WaitTimeoutError:
            self._retire(flight)
            if flight.sent_at < asked_at:
                return None
            raise
        except ReplayHubError as error:
            heard_before = error._rider is not None and error._rider <= self._acknowledged
            self._forget_refused(error)
            self._drop_flights()
            if heard_before:
                return None
            raise
        self._retire(flight)
        return decode(body, messages.Rows)

    def _retire(self, flight: _Flight) -> None:
        self._flights.popleft()
        self._remote.transport.release(flight.channel)
        self._acknowledge(flight.carries)

    def _drop_flights(self) -> None:
        while self._flights:
            self._remote.transport.release(self._flights.popleft().channel)

    def carry(self, update: messages.UpdatePriorities | messages.Update, size: int) -> None:
        with self._riders_lock:
            if self._closed:
                raise InvalidRequestError("these batches are closed: update the buffer itself")
            if not self._tracked:
                self._tracked = True
                self._remote.track(self)
            self._numbered += 1
            rider = messages.Rider(self._rider_channel, self._numbered)
            if isinstance(update, messages.Update):
                rider.update = update
            else:
                rider.update_priorities = update
            self._riders.append((rider, size))
            waiting_bytes = sum(size for _, size in self._riders)
        if len(self._riders) >= _MAX_WAITING or waiting_bytes > _MAX_WAITING_BYTES:
            self.flush()

    def _waiting_riders(self) -> tuple[tuple[messages.Rider, ...], int]:
        with self._riders_lock:
            riders = tuple([rider for rider, _ in self._riders][:MAX_RIDERS])
        return riders, riders[-1].sequence if riders else 0

    def _acknowledge(self, through: int) -> None:
        with self._riders_lock:
            self._acknowledged = max(self._acknowledged, through)
            while self._riders and self._riders[0][0].sequence <= through:
                self._riders.popleft()

    def _forget_refused(self, error: ReplayHubError) -> None:
        """The updates before a refused one were applied. Those after it are sent again."""
        if error._rider is not None:
            self._acknowledge(error._rider)

    def flush(self, patience: float | None = None) -> None:
        refusal = None
        while (waiting := self._waiting_riders())[0]:
            request = self._remote.request("ride", messages.Ride(waiting[0]))
            try:
                self._remote.transport.call(request, messages.Empty, patience)
            except ReplayHubError as error:
                if error._rider is None:
                    raise
                self._forget_refused(error)
                refusal = refusal or error
            else:
                self._acknowledge(waiting[1])
        unsaved, self._unsaved = self._unsaved, None
        if refusal is not None or unsaved is not None:
            raise refusal or StorageError(unsaved)

    def finish(self, patience: float | None = None) -> None:
        with self._riders_lock:
            if self._closed:
                return
            self._closed = True
        if self._next_lock.acquire(blocking=False):
            self._drop_flights()
            self._next_lock.release()
        else:  # Another thread is waiting for a batch.
            for flight in list(self._flights):
                flight.channel.abort()
        self.flush(patience)

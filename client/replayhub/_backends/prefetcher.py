"""Keeps sample requests in flight, without threads, and lets updates ride on them."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from .._lifecycle import on_fork
from .._transport.channel import Channel
from .._transport.transport import decode
from ..protocol import messages
from ..protocol.errors import (
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    WaitTimeoutError,
)
from .pending_updates import Riders, Update

if TYPE_CHECKING:
    from .single.remote import Remote

DEFAULT_PREFETCH = 2
MAX_PREFETCH = 32


class Pacing(NamedTuple):
    # For each step.
    beta: Callable[[int], float | None]
    prefetch: int | None
    timeout: float

    @property
    def ahead(self) -> int:
        return DEFAULT_PREFETCH if self.prefetch is None else self.prefetch


class Feed(ABC):
    """One thread at a time takes a batch. Any may give updates, or close it."""

    def __init__(self, remote: "Remote", request: messages.Sample, pacing: Pacing) -> None:
        self._remote, self._request, self._pacing = remote, request, pacing
        self._step = 0
        self._closed = False
        remote.open_streams.add(self)
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        """What was in flight or waiting belongs to the parent."""
        self._closing_lock = threading.RLock()
        self._next_lock = threading.Lock()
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

    def carry(self, update: Update, size: int) -> None:
        with self._closing_lock:
            if self._closed:
                raise InvalidRequestError("these batches are closed: update the buffer itself")
            if not self._tracked:
                self._tracked = True
                self._remote.track(self)
            crowded = self._board(update, size)
        if crowded:
            self.flush()

    def finish(self, patience: float | None = None) -> None:
        with self._closing_lock:
            if self._closed:
                return
            self._closed = True
        if self._next_lock.acquire(blocking=False):
            self._drop_flights()
            self._next_lock.release()
        else:  # Another thread is waiting for a batch.
            self._interrupt()
        self.flush(patience)

    @abstractmethod
    def flush(self, patience: float | None = None) -> None: ...

    @abstractmethod
    def _next(self) -> messages.Rows: ...

    @abstractmethod
    def _board(self, update: Update, size: int) -> bool:
        """Returns whether so many wait that they should be sent on their own."""

    @abstractmethod
    def _drop_flights(self) -> None: ...

    @abstractmethod
    def _interrupt(self) -> None: ...


class _Flight(NamedTuple):
    channel: Channel
    # The number of the last update that it carries.
    carries: int
    sent_at: float


class DirectFeed(Feed):
    """From one server."""

    _consuming: bool | None = None

    def after_fork(self) -> None:
        super().after_fork()
        self._flights: deque[_Flight] = deque()
        self._riders = Riders(self._remote)

    def _next(self) -> messages.Rows:
        if self._consuming is None:
            self._consuming = bool(self._remote.usable_info().config["max_times_sampled"])
        # Consuming requests go one at a time, or a later one could take an earlier one's items.
        asked_at = time.monotonic()
        while len(self._flights) <= (0 if self._consuming else self._pacing.ahead):
            self._flights.append(self._launch(self._step + len(self._flights)))
        while (rows := self._land(asked_at)) is None:
            self._flights.appendleft(self._launch(self._step, time.monotonic() - asked_at))
        self._step += 1
        # Only when asked for: a consumed batch that is never used is lost for good.
        if self._consuming and self._pacing.prefetch:
            self._flights.append(self._launch(self._step))
        self._riders.note(rows)
        return rows

    def _launch(self, step: int, waited: float = 0) -> _Flight:
        riders, last = self._riders.boarding()
        message = replace(self._request, beta=self._pacing.beta(step), riders=riders)
        channel = self._remote.transport.acquire()
        channel.start(self._remote.request("sample", message, self._pacing.timeout), waited)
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
            self._drop_flights()
            if self._riders.is_news(error):
                raise
            return None
        self._retire(flight)
        return decode(body, messages.Rows)

    def _retire(self, flight: _Flight) -> None:
        self._flights.popleft()
        self._remote.transport.release(flight.channel)
        self._riders.acknowledge(flight.carries)

    def _drop_flights(self) -> None:
        while self._flights:
            self._remote.transport.release(self._flights.popleft().channel)

    def _interrupt(self) -> None:
        for flight in list(self._flights):
            flight.channel.abort()

    def _board(self, update: Update, size: int) -> bool:
        self._riders.add(update, size)
        return self._riders.crowded

    def flush(self, patience: float | None = None) -> None:
        self._riders.flush(patience)

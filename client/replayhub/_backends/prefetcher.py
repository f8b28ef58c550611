"""Keeps sample requests ahead of a learner, without threads, and sends its updates with them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._batch.batch import Batch
from .._lifecycle import QUICK_CLOSE_SECONDS, on_fork
from ..protocol import messages
from ..protocol.errors import InvalidRequestError, ReplayHubError, ServerUnavailableError
from ..protocol.interrupts import unless_interrupt
from .context import ClientContext
from .pending_updates import AnyUpdate
from .unfinished import CallState

# A sample's outcome. Rows that need no decoding, relabelling or warning come as a finished batch.
Drawn = Batch | messages.Rows

DEFAULT_PREFETCH = 2
MAX_PREFETCH = 32
# Kept until finished, for the client to finish one whose collection was interrupted.
_with_updates: set["Prefetcher"] = set()


class PrefetchOptions(NamedTuple):
    # The beta for each step, unless the request's holds for all.
    schedule: Callable[[int], float | None] | None
    prefetch: int | None
    timeout: float

    @property
    def ahead(self) -> int:
        return DEFAULT_PREFETCH if self.prefetch is None else self.prefetch


class Prefetcher(ABC):
    """One thread at a time takes a batch. Any may give updates, or close it."""

    def __init__(
        self, context: ClientContext, request: messages.Sample, options: PrefetchOptions
    ) -> None:
        self._context, self._request, self._options = context, request, options
        self._step, self._ahead = 0, options.ahead
        # From `next_of`: the requests from this step on, which take the place of `_request`.
        self._upcoming: Sequence[messages.Sample] = ()
        # Whether its samples remove items. None until `open`.
        self.consumes: bool | None = None
        # Whether an interrupt may be what closes it, so that the program may want to go on.
        self.interrupted = False
        # It is finished once closing has run to its end, which an interrupt may prevent.
        self._closed = self._finished = False
        self.after_fork()
        on_fork(self)
        context.flushables.add(self)

    def after_fork(self) -> None:
        """The pending requests and updates belong to the parent."""
        self._closing_lock = threading.RLock()
        self._next_lock = threading.Lock()
        self._flushes_at_exit = False

    def open(self) -> None:
        if self._closed:
            raise StopIteration
        self.consumes = self._find_consumes()

    def next(self, call: CallState | None = None) -> Drawn:
        """If it consumes, it needs a `call`, whose result it also sets."""
        with self._next_lock:
            try:
                if not self._closed:
                    return self._next() if call is None else self._consume(call)
            except unless_interrupt(ServerUnavailableError):
                if not self._closed:
                    raise
            finally:
                if self._closed:
                    self._drop_pending()
        raise StopIteration

    def next_of(self, requests: Sequence[messages.Sample], timeout: float) -> Drawn:
        """Like `next`, for requests that differ and do not consume. The later ones are sent ahead.

        The next call must begin with those, unless `drop_ahead` comes first, as it must after an
        error.
        """
        self._upcoming, self._ahead = requests, len(requests) - 1
        if timeout != self._options.timeout:
            self._options = self._options._replace(timeout=timeout)
        return self.next()

    def drop_ahead(self) -> None:
        with self._next_lock:
            self._drop_pending()

    def queue_update(self, update: AnyUpdate) -> None:
        """The update is copied, so its arrays may be the caller's own."""
        with self._closing_lock:
            if self._closed:
                raise InvalidRequestError("these batches are closed: update the buffer itself")
            if not self._flushes_at_exit:
                self._context.flush_at_exit(self)
                _with_updates.add(self)
                self._flushes_at_exit = True
            full = self._add_update(update)
        if full:
            self.flush()

    def finish(self, timeout: float | None = None) -> None:
        with self._closing_lock:
            if self._finished:
                return
            if self._closed and timeout is None:
                # Whoever interrupted the first try must not have to wait again.
                timeout = QUICK_CLOSE_SECONDS
            self._closed = True
        if self._next_lock.locked():  # Another thread is waiting for a batch.
            self._interrupt()
        else:
            with self._next_lock:
                self._drop_pending()
        try:
            self.flush(timeout)
        except unless_interrupt(ReplayHubError):
            self._end()
            raise
        if self.consumes:
            self._free_replies()
        self._end()

    def _end(self) -> None:
        self._finished = True
        _with_updates.discard(self)

    @abstractmethod
    def flush(self, retry_timeout: float | None = None) -> None:
        """Send the updates now, retrying a lost connection for at most `retry_timeout`."""

    @abstractmethod
    def _next(self) -> Drawn: ...

    @abstractmethod
    def _consume(self, call: CallState) -> Drawn: ...

    @abstractmethod
    def _find_consumes(self) -> bool: ...

    @abstractmethod
    def _free_replies(self) -> None:
        """Let the servers drop the batches that they keep for retries."""

    @abstractmethod
    def _add_update(self, update: AnyUpdate) -> bool:
        """Returns whether so many updates wait that they should be sent on their own."""

    @abstractmethod
    def _drop_pending(self) -> None:
        """Give up the requests that were sent ahead."""

    @abstractmethod
    def _interrupt(self) -> None:
        """End the wait of the thread that is in `next`."""

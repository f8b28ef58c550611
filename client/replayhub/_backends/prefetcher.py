"""Keeps sample requests ahead of a learner, without threads, and sends its updates with them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from .._batch.batch import Batch
from .._lifecycle import on_fork
from ..protocol import messages
from ..protocol.errors import InvalidRequestError, ServerUnavailableError
from .context import ClientContext
from .pending_updates import AnyUpdate

# A sample's outcome. Rows that need no decoding, relabelling or warning come as a finished batch.
Drawn = Batch | messages.Rows

DEFAULT_PREFETCH = 2
MAX_PREFETCH = 32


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
        self._closed = False
        context.flushables.add(self)
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        """The pending requests and updates belong to the parent."""
        self._closing_lock = threading.RLock()
        self._next_lock = threading.Lock()
        self._flushes_at_exit = False

    def next(self) -> Drawn:
        with self._next_lock:
            try:
                if not self._closed:
                    return self._next()
            except ServerUnavailableError:
                if not self._closed:
                    raise
            finally:
                if self._closed:
                    self._drop_pending()
        raise StopIteration

    def queue_update(self, update: AnyUpdate) -> None:
        """The update is copied, so its arrays may be the caller's own."""
        with self._closing_lock:
            if self._closed:
                raise InvalidRequestError("these batches are closed: update the buffer itself")
            if not self._flushes_at_exit:
                self._flushes_at_exit = True
                self._context.flush_at_exit(self)
            full = self._add_update(update)
        if full:
            self.flush()

    def finish(self, timeout: float | None = None) -> None:
        with self._closing_lock:
            if self._closed:
                return
            self._closed = True
        if self._next_lock.acquire(blocking=False):
            self._drop_pending()
            self._next_lock.release()
        else:  # Another thread is waiting for a batch.
            self._interrupt()
        self.flush(timeout)

    @abstractmethod
    def flush(self, retry_timeout: float | None = None) -> None:
        """Send the updates now, retrying a lost connection for at most `retry_timeout`."""

    @abstractmethod
    def _next(self) -> Drawn: ...

    @abstractmethod
    def _add_update(self, update: AnyUpdate) -> bool:
        """Returns whether so many updates wait that they should be sent on their own."""

    @abstractmethod
    def _drop_pending(self) -> None:
        """Give up the requests that were sent ahead."""

    @abstractmethod
    def _interrupt(self) -> None:
        """End the wait of the thread that is in `next`."""

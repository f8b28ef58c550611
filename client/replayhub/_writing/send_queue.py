"""A writer's backlog, and the thread that sends it."""

import logging
import math
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable

from .._backends.base import BufferBackend
from .._lifecycle import QUICK_CLOSE_SECONDS, on_fork
from ..protocol.errors import (
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    WaitTimeoutError,
)
from ..protocol.heap import expect_churn
from .codec import Cells, RowCodec, Run
from .sender import Sender
from .write_batch import BATCH_BYTES, BatchLimits, WriteBatch

log = logging.getLogger("replayhub")

# An idle writer tries this often for rows that wait for a lost shard.
_RETRY_SECONDS = 0.1


class SendQueue:
    """Batches leave in order. After a failure nothing is sent until a caller has heard of it."""

    def __init__(
        self, backend: BufferBackend, codec: RowCodec, streams: int, limits: BatchLimits
    ) -> None:
        self._backend, self._codec, self._limits = backend, codec, limits
        self._batch_items, self._backlog = limits.batch_items, limits.backlog
        self._sender = Sender(backend, codec, streams)
        self._dispatcher = self._sender.dispatcher
        # Reentrant, because a collected writer's finalizer may run in a thread that holds it.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._open = WriteBatch()
        self._due = math.inf
        self._sealed: deque[WriteBatch] = deque()
        # How many batches were sealed, and how many of them are sent or dropped.
        self._sealed_count = self._done_count = 0
        self._interrupted_at: int | None = None
        self._failure: ReplayHubError | None = None
        # Closing takes no more items. Stopped sends no more.
        self._closing = self._stopped = self._writer_dropped = False
        backend.context.flush_at_exit(self)
        on_fork(self)
        name = f"replayhub writer of {backend.name}"
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def after_fork(self) -> None:
        self._backend.context.flushables.discard(self)

    def put(self, cells: Cells, size: int) -> None:
        with self._lock:
            if (
                self._failure
                or self._closing
                or self._sealed_count - self._done_count >= self._backlog
            ):
                self._wait_for_space()
            self._append(cells, 1, size)

    def put_many(self, run: Run) -> None:
        """Take all of the items or none."""
        totals, pieces, start = run.totals, [], 0
        with self._lock:
            self._wait_for_space()
            room, space = self._batch_items - self._open.count, BATCH_BYTES - self._open.size
            while start < len(totals) - 1:
                full = bisect_left(totals, totals[start] + space)
                stop = min(start + room, full, len(totals) - 1)
                pieces.append(
                    (run.copy(start, stop), stop - start, int(totals[stop] - totals[start]))
                )
                start, room, space = stop, self._batch_items, BATCH_BYTES
            for piece in pieces:
                self._append(*piece)

    def end(self, streams: Iterable[int]) -> None:
        """Neither waits nor raises a failed send: a lost end would join two episodes."""
        with self._lock:
            self._refuse_if_closing()
            self._append([], 0, 0)
            position = self._open.count
            self._open.ends.update((position, stream) for stream in streams)

    def cut(self, streams: Iterable[int]) -> None:
        with self._lock:
            self._seal()
            self._open.cuts.update(streams)

    def _append(self, cells: Cells, count: int, size: int) -> None:
        batch = self._open
        if self._due == math.inf and self._limits.interval < math.inf:
            self._due = time.monotonic() + self._limits.interval
            self._changed.notify_all()
        batch.cells += cells
        batch.count += count
        batch.size += size
        if batch.count >= self._batch_items or batch.size >= BATCH_BYTES:
            self._seal()

    def _seal(self) -> None:
        self._due = math.inf
        if self._open.cells or self._open.ends:
            batch, self._open = self._open, WriteBatch()
            self._sealed.append(batch)
            self._sealed_count += 1
            self._changed.notify_all()

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise InvalidRequestError(f"the writer of buffer {self._backend.name!r} is closed")

    def _wait_for_space(self) -> None:
        self._refuse_if_closing()
        self._wait(
            lambda: self._closing or self._sealed_count - self._done_count < self._backlog,
            self._limits.timeout,
        )
        self._refuse_if_closing()

    def flush(self, timeout: float) -> None:
        with self._lock:
            self._seal()
            goal = self._sealed_count
            started = time.monotonic()
            self._wait(lambda: self._done_count >= goal, timeout)
            if self._deferred():
                self._wait_for_lost_shard(max(timeout - (time.monotonic() - started), 0))

    def _deferred(self) -> int:
        return self._dispatcher.deferred()[0]

    def _wait_for_lost_shard(self, timeout: float) -> None:
        retry_timeout = self._backend.context.timeout
        try:
            self._wait(lambda: not self._deferred(), min(timeout, retry_timeout))
        except WaitTimeoutError as error:
            if timeout < retry_timeout:
                raise
            raise ServerUnavailableError(str(error)) from None

    def _wait(self, satisfied: Callable[[], bool], timeout: float) -> None:
        try:
            self._changed.wait_for(
                lambda: self._failure or self._stopped or satisfied(),
                None if timeout == math.inf else timeout,
            )
        except KeyboardInterrupt:
            self._interrupted_at = self._done_count
            raise
        if (failure := self._failure) is not None:
            self._failure = None
            self._changed.notify_all()
            kept = "" if _is_final(failure) else f"; the writer holds {self._held()} items"
            raise type(failure)(f"{failure}{kept}")
        if satisfied():
            return
        name, held = self._backend.name, self._held()
        if self._stopped:
            raise InvalidRequestError(f"the writer of buffer {name!r} gave up {held} items")
        reason = self._dispatcher.explain() if self._sealed else self._dispatcher.deferred()[1]
        raise WaitTimeoutError(
            f"after {timeout:g} s the writer of buffer {name!r} holds {held} items: {reason}"
        )

    def _held(self) -> int:
        sealed = sum(batch.count - batch.stored for batch in self._sealed)
        return self._open.count + sealed + self._deferred()

    def close(self, timeout: float, *, while_moving: bool = False) -> None:
        """Send everything, or say how many items were given up.

        With `while_moving`, the timeout starts again for as long as items keep leaving.
        """
        with self._lock:
            if self._stopped:
                return
            self._closing = True
            # There is no later call to retry a failed send, so this one does.
            if not _is_final(self._failure):
                self._failure = None
            self._changed.notify_all()
            try:
                refusal = self._drain(timeout, while_moving)
            except ReplayHubError as error:
                raise type(error)(f"{error}; it closed, and gave those {self._held()} up") from None
            except BaseException:
                log.warning("a writer of %r gave up %d items", self._backend.name, self._held())
                raise
            finally:
                self._stop()
            if refusal is not None:
                raise refusal

    def _drain(self, timeout: float, while_moving: bool) -> InvalidRequestError | None:
        """A refused batch does not stop those behind it. Returns the first refusal."""
        refusal = None
        while not self._stopped:
            held = self._held()
            try:
                self.flush(timeout)
                break
            except InvalidRequestError as error:
                refusal = refusal or error
            except WaitTimeoutError:
                if not while_moving or self._held() == held:
                    raise
        return refusal

    def finish(self, timeout: float | None = None) -> None:
        """Close on someone else's behalf, so without waiting for ever on a stalled buffer."""
        # A child process leaves no other trace of the Ctrl-C that ends it.
        stuck_since_ctrl_c = timeout is None and self._interrupted_at == self._done_count
        limit = (
            QUICK_CLOSE_SECONDS
            if stuck_since_ctrl_c
            else self._backend.context.resolve_timeout(timeout)
        )
        self.close(limit, while_moving=timeout is None)

    def close_when_sent(self) -> None:
        """The writer was dropped: send what is left, then stop."""
        with self._lock:
            self._writer_dropped = True
            self._seal()
            self._changed.notify_all()

    def _stop(self) -> None:
        self._closing = self._stopped = True
        if self._sealed or self._deferred():
            self._dispatcher.abort()
        self._changed.notify_all()

    def _run(self) -> None:
        while (send := self._next()) is not None:
            send()
        self._dispatcher.release()

    def _send(self) -> None:
        batch = self._sealed[0]
        expect_churn(batch.size)
        failure = _attempt(lambda: self._sender.send(batch, self._prepare_next))
        with self._lock:
            if self._stopped:
                return
            if failure is not None and _is_final(failure):
                self._sender.drop()
                lost = batch.count - batch.stored
                failure = type(failure)(f"{failure}; the writer dropped those {lost} items")
            if failure is None or _is_final(failure):
                self._sealed.popleft()
                self._done_count += batch.batches
            # An actor that waits for space would take the GIL while the next request is made.
            # Woken once that has left, it works while the server does.
            if failure is not None or not self._sealed:
                self._report(failure)

    def _prepare_next(self) -> None:
        """The dispatcher has a request. Do the copying for the next."""
        with self._lock:
            upcoming = self._join_backlog(1) if len(self._sealed) > 1 else None
        if upcoming is not None:
            upcoming.cells = self._codec.columns(upcoming.cells)
        with self._lock:
            self._changed.notify_all()

    def _retry_deferred(self) -> None:
        self._report(_attempt(self._dispatcher.retry_deferred))

    def _report(self, failure: ReplayHubError | None) -> None:
        with self._lock:
            if not self._stopped:
                self._failure = failure
                self._changed.notify_all()

    def _next(self) -> Callable[[], None] | None:
        retry_at = time.monotonic() + _RETRY_SECONDS
        with self._lock:
            while not self._stopped:
                idle = not self._sealed and not self._deferred()
                if self._writer_dropped and not self._closing and (self._failure or idle):
                    if self._failure:
                        log.error(
                            "%s; a dropped writer gave up %d items", self._failure, self._held()
                        )
                    self._stop()
                    break
                now = time.monotonic()
                if now >= self._due and not self._sealed:
                    self._seal()
                if self._sealed and not self._failure:
                    self._join_backlog(0)
                    return self._send
                left = self._due - now
                if self._deferred() and not self._failure:
                    if now >= retry_at:
                        return self._retry_deferred
                    left = min(left, retry_at - now)
                self._changed.wait(left if 0 < left < math.inf else None)
        return None

    def _join_backlog(self, position: int) -> WriteBatch:
        sealed, batch = self._sealed, self._sealed[position]
        while len(sealed) > position + 1 and self._limits.may_join(batch, sealed[position + 1]):
            batch.absorb(sealed[position + 1])
            del sealed[position + 1]
        return batch


def _attempt(send: Callable[[], None]) -> ReplayHubError | None:
    try:
        send()
    except ReplayHubError as error:
        return error
    except Exception as error:  # Otherwise the thread would die, and callers wait for ever.
        return ReplayHubError(f"the writer failed: {error!r}")
    return None


def _is_final(failure: ReplayHubError | None) -> bool:
    """Whether no retry could succeed."""
    return isinstance(failure, InvalidRequestError)

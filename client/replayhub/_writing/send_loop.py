"""The thread that sends a writer's backlog."""

import _thread
import contextlib
import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Protocol

from .._backends.base import BufferBackend
from .._cursors import StreamCursors
from ..protocol.errors import InvalidRequestError, ReplayHubError, counted
from ..protocol.heap import expect_churn
from .backlog import Backlog
from .codec import RowCodec
from .sender import Sender
from .write_batch import BatchLimits, WriteBatch

log = logging.getLogger("replayhub")

# An idle writer tries this often for rows that wait for a lost shard.
_RETRY_SECONDS = 0.1


class HasCursors(Protocol):
    cursors: StreamCursors


class SendLoop(ABC):
    """After a failure nothing is sent until a caller has heard of it."""

    # What a caller who waits for room in the backlog should know.
    when_full = ""

    def __init__(
        self, backlog: Backlog, backend: BufferBackend, codec: RowCodec, limits: BatchLimits
    ) -> None:
        self._backlog, self._codec, self._limits = backlog, codec, limits
        self.dispatcher = backend.dispatcher()
        # The first batch that is not in `_sealed` yet.
        self._uncollected = backlog.open
        self._sealed: deque[WriteBatch] = deque()
        # Each gets an entry when something has changed.
        self.waiters: set[SimpleQueue[None]] = set()
        self.stopped = self.writer_dropped = False
        # Set before `stopped`. A send that fails from then on says nothing about the server.
        self.giving_up = False

    def start(self, name: str) -> None:
        thread = threading.Thread(target=self._run, name=name, daemon=True)
        # Not in this thread: `start` waits on a condition, whose lock an interrupt can leave held.
        _thread.start_new_thread(thread.start, ())

    @property
    def is_sending(self) -> bool:
        return self._backlog.done_batches < self._backlog.sealed_batches

    @abstractmethod
    def streams(self) -> HasCursors:
        """Where the streams stand. Another thread may use it only while nothing is unsent."""

    def deferred(self) -> int:
        return self.dispatcher.deferred()[0]

    def stop(self) -> None:
        """Give up what is unsent."""
        self.giving_up = True
        # First, since a thread that has stopped lends its channel to other calls.
        if not self.stopped and (self.is_sending or self.deferred()):
            self._abort()
        self._backlog.closed = self.stopped = True
        self._backlog.wake_sender()
        self._notify()

    def _notify(self) -> None:
        for waiter in self.waiters.copy():
            waiter.put(None)

    def _abort(self) -> None:
        self.dispatcher.abort()

    @abstractmethod
    def _run(self) -> None: ...

    def _collect(self) -> None:
        while (following := (batch := self._uncollected).next) is not None:
            following.number = batch.number + batch.batches
            self._uncollected, batch.next = following, None
            if batch.batches:
                self._sealed.append(batch)
            else:
                self._sealed[-1].absorb(batch)

    def _stop_for_dropped_writer(self) -> None:
        if failure := self._backlog.failure:
            held = counted(self._backlog.held, "item")
            log.error("%s; a dropped writer gave up %s", failure, held)
        self.stop()

    def _sleep(self, seconds: float) -> None:
        """Until something changes, or for `seconds` if that is a time to come."""
        with contextlib.suppress(Empty):
            self._backlog.wakeups.get(timeout=seconds if 0 < seconds < math.inf else None)


class OrderedLoop(SendLoop):
    """Batches leave in order."""

    def __init__(
        self,
        backlog: Backlog,
        backend: BufferBackend,
        codec: RowCodec,
        limits: BatchLimits,
        streams: int,
    ) -> None:
        super().__init__(backlog, backend, codec, limits)
        self._sender = Sender(backend, self.dispatcher, codec, streams)
        # The items of the batches that are sent or dropped.
        self._finished_items = 0

    def streams(self) -> HasCursors:
        return self._sender

    def _run(self) -> None:
        while (send := self._next()) is not None:
            send()
        self.dispatcher.release()

    def _next(self) -> Callable[[], None] | None:
        backlog, retry_at = self._backlog, time.monotonic() + _RETRY_SECONDS
        while not self.stopped:
            failure, now, dropped = backlog.failure, time.monotonic(), self.writer_dropped
            self._collect()
            if not self._sealed and (dropped or now >= backlog.open.due):
                backlog.seal()
                self._collect()
            idle = not self._sealed and not self.deferred()
            if dropped and not backlog.closed and (failure or idle):
                self._stop_for_dropped_writer()
                break
            if self._sealed and not failure:
                self._join_backlog(0)
                return self._send
            left = backlog.open.due - now
            if self.deferred() and not failure:
                if now >= retry_at:
                    return self._retry_deferred
                left = min(left, retry_at - now)
            self._sleep(left)
        return None

    def _join_backlog(self, position: int) -> WriteBatch:
        sealed, batch = self._sealed, self._sealed[position]
        while len(sealed) > position + 1 and self._limits.may_join(batch, sealed[position + 1]):
            batch.absorb(sealed[position + 1])
            del sealed[position + 1]
        return batch

    def _send(self) -> None:
        batch = self._sealed[0]
        expect_churn(batch.size)
        failure = attempt(lambda: self._sender.send(batch, self._prepare_next))
        if self.stopped:
            return
        finished = failure is None or is_final(failure)
        if failure is not None and finished:
            self._sender.drop()
            failure = with_dropped(failure, batch.count - batch.stored)
        if finished:
            self._finished_items += self._sealed.popleft().count
        failure = self._record(failure)
        # After the failure, so that no flush succeeds without hearing of it.
        self._backlog.done_batches += batch.batches if finished else 0
        self._collect()
        # An actor that waits for space would take the GIL while the next request is made.
        # Woken once that has left, it works while the server does.
        if failure is not None or not self._sealed:
            self._notify()

    def _prepare_next(self) -> None:
        """The dispatcher has a request. Do the copying for the next."""
        self._collect()
        if len(self._sealed) > 1:
            upcoming = self._join_backlog(1)
            upcoming.cells = self._codec.columns(upcoming.cells)
        self._count_done()
        self._notify()

    def _retry_deferred(self) -> None:
        self._record(attempt(self.dispatcher.retry_deferred))
        self._notify()

    def _record(self, failure: ReplayHubError | None) -> ReplayHubError | None:
        failure = failure or self.dispatcher.size_limit.take_refusal()
        self._count_done()
        self._backlog.failure = failure
        return failure

    def _count_done(self) -> None:
        stored = self._sealed[0].stored if self._sealed else 0
        self._backlog.done = self._finished_items + stored - self.deferred()


def attempt(send: Callable[[], None]) -> ReplayHubError | None:
    try:
        send()
    except ReplayHubError as error:
        return error
    except Exception as error:  # Otherwise the thread would die, and callers wait for ever.
        return ReplayHubError(f"the writer failed: {error!r}")
    return None


def with_dropped(failure: ReplayHubError, count: int) -> ReplayHubError:
    which = "that item" if count == 1 else f"those {count:,} items"
    return type(failure)(f"{failure}; the writer dropped {which}")


def is_final(failure: ReplayHubError | None) -> bool:
    """Whether no retry could succeed."""
    return isinstance(failure, InvalidRequestError)

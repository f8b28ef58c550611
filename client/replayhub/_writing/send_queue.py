"""How a writer's callers wait for its backlog: for room, in a flush, and when it closes.

Errors are returned rather than caught, since a signal handler may raise one of the same class.
"""

import logging
import math
import time
from collections.abc import Callable
from queue import Empty

from .._backends.base import BufferBackend
from .._lifecycle import QUICK_CLOSE_SECONDS, on_fork
from .._transport.retry import WaitNotices
from ..protocol.errors import (
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    WaitTimeoutError,
    counted,
)
from ..protocol.interrupts import unless_interrupt
from .backlog import Backlog, closed_error
from .codec import RowCodec
from .grouped.loop import GroupedLoop
from .send_loop import OrderedLoop, is_final
from .write_batch import BatchLimits

log = logging.getLogger("replayhub")


class SendQueue:
    def __init__(
        self, backend: BufferBackend, codec: RowCodec, streams: int, limits: BatchLimits
    ) -> None:
        self._backend, self._limits = backend, limits
        self.backlog = Backlog(backend.name, limits, self._wait_for_room)
        loop = OrderedLoop if limits.group_by is None else GroupedLoop
        self._loop = loop(self.backlog, backend, codec, limits, streams)
        # How many batches were done when a caller last ran out of patience.
        self._interrupted_at: int | None = None
        # What `close` has yet to raise.
        self._refusal: ReplayHubError | None = None
        self._loop.start(f"replayhub writer of {backend.name}")
        on_fork(self)
        backend.context.flush_at_exit(self)

    def after_fork(self) -> None:
        self._backend.context.flushables.discard(self)

    def _wait_for_room(self, count: int) -> None:
        backlog = self.backlog

        def ready() -> bool:
            if backlog.closed or backlog.accepts(count):
                return True
            if self._limits.max_backlog is not None:
                backlog.seal()
            return False

        if not backlog.closed:
            error = self._wait(ready, self._limits.timeout, self._loop.when_full)
            try:
                # Once it is closed, a failure is for `close` to raise.
                self._raise(None if backlog.closed else error)
            finally:
                del error  # As in `_raise`.
        if backlog.closed:
            raise closed_error(self._backend.name)

    def flush(self, timeout: float) -> None:
        self._raise(self._flush(timeout))

    def continue_streams(self, earlier: "SendQueue") -> None:
        """Before it takes any item, and once the earlier queue is flushed."""
        self._loop.streams().cursors = earlier._loop.streams().cursors
        self.backlog.cut(earlier.backlog.open.cuts)

    def _raise(self, error: ReplayHubError | None) -> None:
        """A failure counts as heard only once nothing can come between that and raising it."""
        backlog = self.backlog
        if error is None:
            return
        if error is backlog.failure:
            error = self._with_held(error)
            backlog.failure = backlog.wakeups[None] = None
        try:
            raise error
        finally:
            # It would make a cycle with this frame, and keep the caller's item alive.
            del error

    def _with_held(self, failure: ReplayHubError) -> ReplayHubError:
        held = counted(self.backlog.held, "item")
        kept = "" if is_final(failure) else f"; the writer holds {held}"
        return type(failure)(f"{failure}{kept}")

    def _flush(self, timeout: float) -> ReplayHubError | None:
        backlog, started = self.backlog, time.monotonic()
        backlog.seal()
        after = backlog.open
        error = self._wait(lambda: backlog.done_batches >= after.number, timeout)
        if error is not None or not self._loop.deferred():
            return error
        left, patience = max(started + timeout - time.monotonic(), 0), self._backend.context.timeout
        error = self._wait(lambda: not self._loop.deferred(), min(left, patience))
        if isinstance(error, WaitTimeoutError) and left >= patience:
            return ServerUnavailableError(str(error))
        return error

    def _wait(
        self, satisfied: Callable[[], bool], timeout: float, advice: str = ""
    ) -> ReplayHubError | None:
        """Gives the backlog's failure if there is one, or else why the wait was in vain.

        A long wait logs the `advice`, since by default no timeout would ever show it.
        """
        backlog, loop, started = self.backlog, self._loop, time.monotonic()
        deadline, notices = started + timeout, WaitNotices(started)
        waiter = self._backend.context.waiting.queue()
        try:
            loop.waiters.add(waiter)
            backlog.wake_sender()
            while True:
                # In this order, since a failure is set before its batch counts as done.
                stopped, done, failure = loop.stopped, satisfied(), backlog.failure
                if loop.giving_up and failure and not is_final(failure):
                    stopped, failure = True, None
                if stopped and not done:
                    message = f"the writer of buffer {self._backend.name!r} gave up"
                    return InvalidRequestError(f"{message} {counted(backlog.held, 'item')}")
                if done or failure:
                    return failure
                if (left := deadline - (now := time.monotonic())) <= 0:
                    return WaitTimeoutError(self._explain(timeout, advice))
                if advice:
                    left = min(left, 1.0)
                    if notices.is_due(now):
                        log.warning("waiting: %s", self._explain(round(now - started), advice))
                try:
                    waiter.get(timeout=None if left == math.inf else left)
                except unless_interrupt(Empty):
                    continue
        except KeyboardInterrupt:
            self._interrupted_at = backlog.done_batches
            raise
        finally:
            loop.waiters.discard(waiter)

    def _explain(self, seconds: float, advice: str) -> str:
        loop, name, held = self._loop, self._backend.name, counted(self.backlog.held, "item")
        reason = loop.dispatcher.explain() if loop.is_sending else loop.dispatcher.deferred()[1]
        said = f"after {seconds:g} s the writer of buffer {name!r} holds {held}: {reason}"
        return f"{said}; {advice}" if advice else said

    def close(self, timeout: float, *, while_moving: bool = False) -> None:
        """Send everything, or say how many items were given up.

        With `while_moving`, the timeout starts again for as long as items keep leaving. After an
        interrupt the sending goes on, and this may be called again.
        """
        backlog, error = self.backlog, None
        if not self._loop.stopped:
            backlog.close()
            # There is no later call to retry a failed send, so this one does.
            if backlog.failure and not is_final(backlog.failure):
                backlog.failure = None
            try:
                error = self._drain(timeout, while_moving)
            except BaseException:
                self._interrupted_at = backlog.done_batches
                raise
            if error is not None:
                error = self._with_held(error) if error is backlog.failure else error
                which = "that one" if backlog.held == 1 else f"those {backlog.held:,}"
                error = type(error)(f"{error}; it closed, and gave {which} up")
            self._refusal = error or self._refusal
            self._loop.stop()
        error, self._refusal = self._refusal, None
        if error is not None:
            raise error

    def _drain(self, timeout: float, while_moving: bool) -> ReplayHubError | None:
        """A refused batch does not stop those behind it."""
        backlog = self.backlog
        while not self._loop.giving_up:
            held = backlog.held
            error = self._flush(timeout)
            if is_final(error):
                self._refusal, backlog.failure = self._refusal or error, None
            elif not (while_moving and isinstance(error, WaitTimeoutError) and backlog.held < held):
                return error
        return None

    def finish(self, timeout: float | None = None) -> None:
        """Close on someone else's behalf, so without waiting for ever on a stalled buffer."""
        # A child process leaves no other trace of the Ctrl-C that ends it.
        stuck_since_ctrl_c = timeout is None and self._interrupted_at == self.backlog.done_batches
        limit = (
            QUICK_CLOSE_SECONDS
            if stuck_since_ctrl_c
            else self._backend.context.resolve_timeout(timeout)
        )
        self.close(limit, while_moving=timeout is None)

    def close_when_sent(self) -> None:
        """The writer was dropped: send what is left, then stop."""
        self._loop.writer_dropped = True
        self.backlog.wake_sender()

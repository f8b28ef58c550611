"""A writer's backlog, and the thread that sends it."""

import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ._lifecycle import FLUSH, at_exit, on_fork
from ._net.transport import decode
from ._remote import Remote
from ._rows import Cells, RowCodec
from .protocol import messages
from .protocol.errors import InvalidRequestError, ReplayHubError, WaitTimeoutError

log = logging.getLogger("replayhub")

BATCH_BYTES = 8 << 20
BACKLOG_BATCHES = 8


@dataclass(slots=True)
class _Parcel:
    cells: Cells = field(default_factory=list)
    count: int = 0
    # Filled in by the sender.
    columns: list[bytes] | None = None
    stored: int = 0


class Outbox:
    """Parcels leave in order. After a failure nothing is sent until a caller has heard of it."""

    def __init__(self, remote: Remote, codec: RowCodec, batch_size: int, interval: float) -> None:
        self.parcel_size = max(min(batch_size, BATCH_BYTES // (codec.schema.item_bytes + 8)), 1)
        self._remote, self._codec, self._interval = remote, codec, interval
        # Reentrant, because a collected writer's finalizer may run in a thread that holds it.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._open = _Parcel()
        self._due = math.inf
        self._sealed: deque[_Parcel] = deque()
        self._done = 0
        self._failure: ReplayHubError | None = None
        self._failure_dropped = False
        self._stopped = False
        self._retiring = False
        self._channel = remote.transport.acquire()
        self._unanswered = False
        self._piece = self.parcel_size
        self._exit_hook = at_exit(self.finish_quietly, FLUSH)
        remote.open_streams.add(self)
        on_fork(self)
        name = f"replayhub writer of {remote.name}"
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def after_fork(self) -> None:
        self._remote.open_streams.discard(self)

    def put(self, cells: Cells, timeout: float) -> None:
        with self._lock:
            if self._failure or self._stopped or len(self._sealed) >= BACKLOG_BATCHES:
                self._wait_for_space(timeout)
            self._append(cells, 1)

    def put_many(self, count: int, cut: Callable[[int, int], Cells], timeout: float) -> None:
        """Take all `count` items or none. `cut(start, stop)` copies some of them."""
        with self._lock:
            self._wait_for_space(timeout)
            first = min(self.parcel_size - self._open.count, count)
            edges = [0, *range(first, count, self.parcel_size), count]
            runs = [(cut(start, stop), stop - start) for start, stop in itertools.pairwise(edges)]
            for cells, length in runs:
                self._append(cells, length)

    def _append(self, cells: Cells, count: int) -> None:
        parcel = self._open
        if not parcel.count:
            self._due = time.monotonic() + self._interval
            self._changed.notify_all()
        parcel.cells += cells
        parcel.count += count
        if parcel.count >= self.parcel_size:
            self._seal()

    def _seal(self) -> None:
        if self._open.cells:
            parcel, self._open, self._due = self._open, _Parcel(), math.inf
            self._sealed.append(parcel)
            self._changed.notify_all()

    def _wait_for_space(self, timeout: float) -> None:
        if self._stopped:
            raise InvalidRequestError(f"the writer of buffer {self._remote.name!r} is closed")
        self._wait(lambda: len(self._sealed) < BACKLOG_BATCHES, timeout)

    def flush(self, timeout: float) -> None:
        with self._lock:
            self._seal()
            goal = self._done + len(self._sealed)
            self._wait(lambda: self._done >= goal, timeout)

    def _wait(self, satisfied: Callable[[], bool], timeout: float) -> None:
        self._changed.wait_for(
            lambda: self._failure or self._stopped or satisfied(),
            None if timeout == math.inf else timeout,
        )
        if (failure := self._failure) is not None:
            self._failure = None
            self._changed.notify_all()
            kept = "" if self._failure_dropped else f"; the writer holds {self._held()} items"
            raise type(failure)(f"{failure}{kept}")
        if self._stopped and self._held():
            raise InvalidRequestError(f"the writer of buffer {self._remote.name!r} was closed")
        if not satisfied():
            raise WaitTimeoutError(
                f"after {timeout:g} s the writer of buffer {self._remote.name!r} "
                f"holds {self._held()} items: {self._channel.explain()}"
            )

    def _held(self) -> int:
        return self._open.count + sum(parcel.count - parcel.stored for parcel in self._sealed)

    def close(self, timeout: float) -> None:
        """Send everything, or say how many items were given up."""
        with self._lock:
            if self._stopped:
                return
            # There is no later call to retry a failed send, so this one does.
            refusal = self._failure if self._failure_dropped else None
            self._failure = None
            self._changed.notify_all()
            try:
                self.flush(timeout)
            except ReplayHubError as error:
                if not self._held():
                    raise
                raise type(error)(f"{error}; it closed, and gave those {self._held()} up") from None
            except BaseException:
                log.warning("a writer of %r gave up %d items", self._remote.name, self._held())
                raise
            finally:
                self._stop()
            if refusal is not None:
                raise refusal

    def finish_quietly(self, patience: float | None = None) -> None:
        """Close where nobody could catch an error."""
        try:
            self.close(self._remote.transport.wait(patience))
        except ReplayHubError as error:
            log.error("%s", error)

    def retire(self) -> None:
        """The writer was dropped: send what is left, then stop."""
        with self._lock:
            self._retiring = True
            self._changed.notify_all()

    def _stop(self) -> None:
        self._stopped = True
        self._exit_hook.cancel()
        if self._sealed:
            self._channel.abort()
        self._changed.notify_all()

    def _run(self) -> None:
        while (parcel := self._next()) is not None:
            failure = None
            try:
                self._send(parcel)
            except ReplayHubError as error:
                failure = error
            except Exception as error:  # Otherwise the thread would die, and callers wait for ever.
                failure = ReplayHubError(f"the writer failed: {error!r}")
            with self._lock:
                self._settle(parcel, failure)
        self._remote.transport.release(self._channel)

    def _next(self) -> _Parcel | None:
        with self._lock:
            while not self._stopped:
                if self._retiring:
                    self._seal()
                    if self._failure:
                        log.error(
                            "%s; a dropped writer gave up %d items", self._failure, self._held()
                        )
                    if self._failure or not self._sealed:
                        self._stop()
                        break
                left = self._due - time.monotonic()
                if left <= 0 and not self._sealed:
                    self._seal()
                if self._sealed and not self._failure:
                    return self._sealed[0]
                self._changed.wait(left if 0 < left < math.inf else None)
        return None

    def _send(self, parcel: _Parcel) -> None:
        if parcel.columns is None:
            parcel.columns, parcel.cells = self._codec.columns(parcel.cells), []
            parcel.count = len(parcel.columns[-1]) // 8
        while parcel.stored < parcel.count:
            # A request whose fate is unknown is sent again as it was, under the same number.
            if not self._unanswered:
                stop = min(parcel.stored + self._piece, parcel.count)
                message = self._codec.store_request(parcel.columns, parcel.stored, stop)
                self._channel.start(self._remote.request("store", message, math.inf))
                self._unanswered = True
            taken = decode(self._channel.finish(), messages.IdsReply).ids.shape[0]
            self._unanswered = False
            parcel.stored += taken
            # A full queue takes a few at a time; offering all each time would cost their square.
            self._piece = max(2 * taken, 64) if parcel.stored < parcel.count else self.parcel_size

    def _settle(self, parcel: _Parcel, failure: ReplayHubError | None) -> None:
        if self._stopped:
            return
        self._failure_dropped = isinstance(failure, InvalidRequestError)
        if failure is not None and self._failure_dropped:
            lost = parcel.count - parcel.stored
            failure = type(failure)(f"{failure}; the writer dropped those {lost} items")
            self._unanswered = False
        if failure is None or self._failure_dropped:
            self._sealed.popleft()
            self._done += 1
        self._failure = failure
        self._changed.notify_all()

"""The items that a writer has taken, and that the server has not acknowledged yet.

A signal handler may raise anywhere in here, or flush the writer from anywhere, so there is no lock
that could be left held. Each change is instead one assignment. CPython runs a handler or another
thread only at a call or a loop, and nothing is called after the assignment that takes an item. So
an `add` that raises has not taken its item.
"""

import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import ClassVar

from ..protocol.errors import InvalidRequestError, ReplayHubError
from .codec import Cells, Run
from .write_batch import BATCH_BYTES, BatchLimits, EpisodeEnd, WriteBatch

# Assigning to this slice extends a list.
_END = slice(sys.maxsize, None)


class _Wakeups(SimpleQueue[None]):
    """`wakeups[None] = None` puts an entry, without the call at which a handler could run."""

    __setitem__: ClassVar[Callable[..., None]] = SimpleQueue.put


class Backlog:
    """A linked list of batches. Callers fill the last, and the sending thread takes the others."""

    def __init__(self, name: str, limits: BatchLimits, wait: Callable[[int], None]) -> None:
        """`wait(count)` returns when there may be room for `count` items, or raises."""
        self._name, self._limits, self._wait = name, limits, wait
        self._most_items = limits.max_backlog or sys.maxsize
        self.open = WriteBatch(number=0)
        # How many items and batches were ever sealed, and how many of them are stored or dropped.
        self.sealed = self.sealed_batches = self.done = self.done_batches = 0
        # How many sealed batches may wait. Where items leave out of order, the sender moves it.
        self.most_batches = limits.backlog
        # A failed send that no caller has heard of yet.
        self.failure: ReplayHubError | None = None
        self.closed = False
        self._items_at_close = sys.maxsize
        # For the sending thread.
        self.wakeups = _Wakeups()

    @property
    def held(self) -> int:
        return self.sealed + self.open.count - self.done

    def accepts(self, count: int) -> bool:
        """It calls nothing, so its answer still holds in the caller's next statement."""
        if self.failure or self.closed:
            return False
        if self._limits.max_backlog is None:
            return self.sealed_batches - self.done_batches < self.most_batches
        held = self.sealed + self.open.count - self.done
        return held + count <= self._most_items or held <= 0

    def put(self, cells: Cells, size: int) -> None:
        batch = self.open
        if batch.count < batch.unchecked and batch.size + size < BATCH_BYTES and not self.failure:
            batch.size += size
            self.open.cells[_END], self.open.count = cells, self.open.count + 1
            if self.closed:
                self._refuse_if_late()
        else:
            self.put_many(Run.of_one(cells, size))

    def put_many(self, run: Run) -> None:
        """Take all of the items or none."""
        count, size = len(run.totals) - 1, int(run.totals[-1])
        if not self.accepts(count):
            self._wait(count)
        batch, due = self.open, time.monotonic() + self._limits.interval
        if batch.count + count < self._limits.batch_items and batch.size + size < BATCH_BYTES:
            self._append(run.copy(0, count), count, size, due)
        else:
            self._append_batches(self._split(run), count, due)

    def _append(self, cells: Cells, count: int, size: int, due: float) -> None:
        while not self.accepts(count):
            self._wait(count)
        batch = self.open
        batch.size += size
        self.open.cells[_END], self.open.count = cells, self.open.count + count
        # Not `min`, which is a call.
        room, most = self._most_items + self.done - self.sealed, self._limits.batch_items - 1
        batch.unchecked = room if room < most else most
        if due < batch.due:
            batch.due, self.wakeups[None] = due, None
        if self.closed:
            self._refuse_if_late()

    def _split(self, run: Run) -> list[WriteBatch]:
        """The rest of the open batch, then any full ones, and then a new open one."""
        totals, count, start = run.totals, len(run.totals) - 1, 0
        room, space = self._limits.batch_items - self.open.count, BATCH_BYTES - self.open.size
        batches = [WriteBatch(batches=0)]
        while True:
            full = max(min(start + room, bisect_left(totals, totals[start] + space)), start)
            batch, stop = batches[-1], min(full, count)
            if stop > start:
                batch.cells, batch.count = run.copy(start, stop), stop - start
                batch.size = int(totals[stop] - totals[start])
            if full > count:
                return batches
            batch.next = WriteBatch()
            batches.append(batch.next)
            start, room, space = stop, self._limits.batch_items, BATCH_BYTES

    def _append_batches(self, batches: list[WriteBatch], count: int, due: float) -> None:
        if len(batches) == 1:  # The open batch was sealed meanwhile, and all of them fit the next.
            self._append(batches[0].cells, count, batches[0].size, due)
            return
        first, last, sealing = batches[0], batches[-1], len(batches) - 1
        full = count - last.count
        if last.count:
            last.due = due
        while not self.accepts(count):
            self._wait(count)
        self.open.next, self.open, self.sealed = first, last, self.sealed + self.open.count + full
        self.sealed_batches, self.wakeups[None] = self.sealed_batches + sealing, None
        if self.closed:
            self._refuse_if_late()

    def _refuse_if_late(self) -> None:
        """Under a debugger, `close` can come between any two lines."""
        if self.sealed + self.open.count > self._items_at_close:
            raise closed_error(self._name)

    def end(self, streams: list[int]) -> None:
        """Neither waits nor raises a failed send: a lost end would join two episodes."""
        end, due = EpisodeEnd(streams), time.monotonic() + self._limits.interval
        if self.closed:
            raise closed_error(self._name)
        self.open.ends[end] = self.open.count
        if due < self.open.due:
            self.open.due, self.wakeups[None] = due, None

    def cut(self, streams: Iterable[int]) -> None:
        self.seal()
        self.open.cuts.update(streams)

    def seal(self) -> None:
        """Hand the open batch to the sending thread, unless it is empty."""
        new = WriteBatch()
        if self.open.count or self.open.ends:
            self.open.next, self.open, self.sealed = new, new, self.sealed + self.open.count
            self.sealed_batches, self.wakeups[None] = self.sealed_batches + 1, None

    def close(self) -> None:
        self.closed = True
        self.seal()
        self._items_at_close = min(self._items_at_close, self.sealed)

    def wake_sender(self) -> None:
        if self.wakeups.empty():
            self.wakeups.put(None)


def closed_error(name: str) -> InvalidRequestError:
    return InvalidRequestError(f"the writer of buffer {name!r} is closed")

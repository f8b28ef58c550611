"""Stores chunks with their episode links, and takes them back if the import fails.

A writer would not do: it tells no ids, and after Ctrl-C nobody knows what it had sent.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from .._buffer import Buffer
from .._cursors import StreamCursors
from .._results import BufferInfo
from ..protocol import commands, messages
from ..protocol.data.arrays import Leaf, pack, unpack_owned
from ..protocol.data.leaves import pack_tree
from ..protocol.data.tree import Path
from ..protocol.data.values import Value
from ..protocol.errors import (
    ConflictError,
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    WaitTimeoutError,
    counted,
    restate_timeout,
)
from ..protocol.interrupts import is_interrupt, unless_interrupt
from ..protocol.limits import MAX_ITEMS
from ..protocol.marks import ALONE, END, OPENS, RESUME, START, Marks
from ._rollouts import missing_rows
from ._steps import Chunk

# How long a store waits before it looks whether the import was given up.
_WAIT_SECONDS = 0.5


class ChunkStorer:
    """Stores run in a thread, where Ctrl-C cannot come between a store and its record."""

    def __init__(
        self,
        buffer: Buffer,
        before: BufferInfo,
        values_of: Callable[[Chunk], dict[Path, Value]],
        *,
        evict: bool,
    ) -> None:
        self._buffer, self._before, self._values_of = buffer, before, values_of
        self._max_bytes = None if evict else before.config["max_bytes"]
        # That of the newest row. A file need not begin with the start of an episode.
        self._cursor = StreamCursors.new(1).cut(0)
        self._stored: list[range] = []
        self._storing = threading.Lock()
        self._given_up = False
        # Lowered when a request is refused as too large, as by a proxy.
        self._most_rows = MAX_ITEMS

    def run(self, chunks: Iterable[Chunk]) -> None:
        pool = ThreadPoolExecutor(1, "replayhub import")
        pending: Future[None] = Future()
        pending.set_result(None)
        try:
            for chunk in chunks:
                pending.result()
                pending = pool.submit(self._store, chunk)
            pending.result()
            self._check_all_arrived()
        except BaseException as error:
            self._given_up = True
            with self._storing:
                failure = pending.exception() if pending.done() else None
                lost = any(isinstance(e, ServerUnavailableError) for e in (error, failure))
                outcome = self._remains() if lost else self._take_back()
            if isinstance(error, ReplayHubError) and not is_interrupt(error):
                error.args = (f"{error}; {outcome}",)
            else:
                error.add_note(outcome)
            raise
        finally:
            pool.shutdown(wait=False)

    def _store(self, chunk: Chunk) -> None:
        alone = chunk.marks & ALONE
        with self._storing:
            for rest in chunk.split(alone != np.roll(alone, 1)):
                while (count := min(len(rest.marks), self._most_rows)) and not self._given_up:
                    try:
                        self._store_rows(rest.rows(slice(count)))
                    except InvalidRequestError as error:
                        if error._status != 413 or count == 1:
                            raise
                        self._most_rows = count // 2
                    else:
                        rest = rest.rows(slice(count, None))

    def _store_rows(self, rows: Chunk) -> None:
        request = messages.Store(self._buffer._backend.pack(self._values_of(rows), 1))
        request.missing = pack_tree(missing_rows(rows)) or None
        self._check_bytes(request.items)
        if not rows.marks[0] & ALONE:
            request.streams = _streams(rows.marks, self._cursor)
        if (reply := self._send(request)) is not None:
            self._stored += _runs(unpack_owned(reply.ids))
            if reply.cursors is not None:
                self._cursor = StreamCursors(reply.cursors).take([-1])

    def _send(self, request: messages.Store) -> messages.Stored | None:
        backend = self._buffer._backend
        timeout = backend.context.timeout
        deadline = time.monotonic() + timeout
        while not self._given_up:
            try:
                return backend.call(commands.STORE, request, min(_WAIT_SECONDS, timeout))
            except WaitTimeoutError as error:
                if time.monotonic() >= deadline:
                    raise restate_timeout(error, timeout) from None
        return None

    def _check_bytes(self, leaves: list[Leaf]) -> None:
        """What frames take is known only once they are compressed."""
        if self._max_bytes is None:
            return
        tables = [leaf.frames.table for leaf in leaves if leaf.frames and leaf.frames.table]
        size = sum(table.data.nbytes for table in tables)
        size += sum(leaf.data.nbytes for leaf in leaves if not leaf.frames)
        if self._buffer.info().stored_bytes + size > self._max_bytes:
            raise ConflictError(
                f"its steps take more than the max_bytes of buffer {self._buffer.name!r}, which is "
                f"{self._max_bytes:,}: use a larger buffer, or evict=True (--evict)"
            )

    def _check_all_arrived(self) -> None:
        if self._buffer.info().inserted < self._before.inserted + sum(map(len, self._stored)):
            raise ConflictError(
                f"buffer {self._buffer.name!r} lost steps meanwhile, to a restore or a restart"
            )

    def _take_back(self) -> str:
        try:
            while self._stored:
                self._buffer.delete(np.arange(self._stored[-1].start, self._stored[-1].stop))
                self._stored.pop()
            evicted = self._buffer.info().evicted - self._before.evicted
        except unless_interrupt(ReplayHubError):
            return self._remains()
        outcome = "no step of the file is in the buffer"
        gone = counted(evicted, "item was", "items were")
        return outcome + (f", but {gone} evicted meanwhile" if evicted > 0 else "")

    def _remains(self) -> str:
        return (
            f"{sum(map(len, self._stored)):,} or more steps of the file may remain in buffer "
            f"{self._buffer.name!r}: clear or restore it before you import again"
        )


def _runs(ids: np.ndarray) -> Iterator[range]:
    """Ids in a form that takes no memory for each."""
    for run in np.split(ids, np.flatnonzero(np.diff(ids) != 1) + 1):
        yield range(run[0], run[-1] + 1)


def _streams(marks: Marks, cursor: StreamCursors) -> messages.Streams:
    """Whole episodes share a stream. A cut needs a new one, so that nothing is linked across it."""
    after_end = np.append(~cursor.in_episode, marks[:-1] & END != 0)
    cuts = (marks & OPENS != 0) & ~(after_end & (marks & START != 0))
    new = StreamCursors.new(int(cuts.sum())).cut(marks[cuts] & RESUME != 0)
    return messages.Streams(
        cursor.followed_by(new).message,
        stream_of=pack(cuts.cumsum(dtype=np.int64)),
        last=pack(marks & END != 0),
        keep_flags=True,
    )

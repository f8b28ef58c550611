"""The threads that send a writer's backlog to a blocking buffer with groups.

The oldest items go in one request, which waits on the server for as long as it takes. They may be
waiting for a group that only later items can complete. So meanwhile those are offered on a second
channel, for reserved slots alone, and groups still start in the order of their first items.
"""

import threading
import time
from collections import deque
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from ..._backends.acknowledged import AcknowledgedStores
from ..._backends.base import BufferBackend, StoreDispatcher
from ..._backends.size_limit import is_too_large
from ...protocol import messages
from ...protocol.data.arrays import unpack_owned
from ...protocol.data.dtypes import NDArrayAny
from ...protocol.errors import ReplayHubError
from ...protocol.heap import expect_churn
from ..backlog import Backlog
from ..codec import RowCodec
from ..send_loop import HasCursors, SendLoop, attempt, is_final, with_dropped
from ..sender import BatchColumns, warn_of_loss
from ..write_batch import BATCH_BYTES, BatchLimits
from .held import HeldItems
from .offers import Offers
from .streams import UnorderedStreams

# A request that is unanswered for this long is taken to be waiting for room.
_PATIENCE_SECONDS = 0.05
# A small batch_size must not shorten the distance over which items can pass.
_LEAST_BATCH_ITEMS = 1024
_LEAST_REQUEST_ITEMS = 64


@dataclass(slots=True, eq=False)
class _Request:
    """After a failure that leaves its outcome unknown, it is sent again as it was."""

    dispatcher: StoreDispatcher
    # A copy of its part of `HeldItems.rows`.
    rows: NDArrayAny
    message: messages.Store
    made_at: float
    started: bool = False
    reply: messages.Stored | None = None

    def run(self) -> None:
        if not self.started:
            self.dispatcher.start(self.message)
            self.started = True
        self.reply = self.dispatcher.finish()


class GroupedLoop(SendLoop):
    """One thread decides everything. The other only waits for the oldest items' request."""

    def __init__(
        self,
        backlog: Backlog,
        backend: BufferBackend,
        codec: RowCodec,
        limits: BatchLimits,
        streams: int,
    ) -> None:
        super().__init__(backlog, backend, codec, limits)
        assert limits.group_by is not None
        self._backend, self._stream_count = backend, streams
        self._held = HeldItems(codec, limits.group_by)
        self._streams, self._offers = UnorderedStreams(streams), Offers()
        self._offer_dispatcher = backend.dispatcher()
        # Not the dispatchers' own, which would each warn of one restore.
        self._acknowledged = AcknowledgedStores(backend.name)
        self._oldest: _Request | None = None
        self._offer: _Request | None = None
        self._request_items = limits.batch_items
        # To the second thread, and from it. It has `_oldest` for as long as `_running` is set.
        self._jobs: SimpleQueue[_Request | None] = SimpleQueue()
        self._outcomes: deque[ReplayHubError | None] = deque()
        self._running = False
        # An offer has failed since then, so a failure of that request would be no news.
        self._failed_meanwhile = False
        # The last such request was accepted only in part, so the next will probably wait.
        self._was_full = False
        # For each batch that is not done: the number after its last item, and its `batches`.
        self._unfinished: deque[tuple[int, int]] = deque()
        self._collected_batches = 0
        larger = "max_backlog" if limits.max_backlog else "batch_size"
        self.when_full = (
            "its backlog is full, so it cannot take the items that would complete open groups: "
            f"add each group's items closer together, or use a larger capacity or {larger}"
        )

    def streams(self) -> HasCursors:
        return self._streams

    def _abort(self) -> None:
        self.dispatcher.abort()
        self._offer_dispatcher.abort()

    def _run(self) -> None:
        name = f"{threading.current_thread().name}, waiting"
        threading.Thread(target=self._run_jobs, name=name, daemon=True).start()
        while not self.stopped:
            if failure := attempt(self._step):
                self._publish(failure)
                self._sleep(0)
        self._jobs.put(None)
        self._offer_dispatcher.release()

    def _run_jobs(self) -> None:
        while (request := self._jobs.get()) is not None:
            self._outcomes.append(attempt(request.run))
            del request
            self._backlog.wakeups.put(None)
        self.dispatcher.release()

    def _step(self) -> None:
        backlog, now = self._backlog, time.monotonic()
        failure, dropped = backlog.failure, self.writer_dropped
        # What a waiting caller has left in the open batch may be what frees the room.
        if dropped or self.waiters or now >= backlog.open.due:
            backlog.seal()
        self._take_in()
        if dropped and not backlog.closed and (failure or not self.is_sending):
            self._stop_for_dropped_writer()
        elif failure:
            self._sleep(0)
        elif self._offer is not None:
            self._offer = self._settle(self._offer, attempt(self._offer.run))
            self._failed_meanwhile |= self._offer is not None
        elif self._streams.ends:
            self._offer = self._ending(now)
        elif self._oldest is not None and self._outcomes:
            self._running, outcome = False, self._outcomes.popleft()
            if outcome is None or is_final(outcome) or not self._failed_meanwhile:
                self._oldest = self._settle(self._oldest, outcome)
        elif self._oldest is not None and self._running:
            self._offer_or_sleep(self._oldest, now)
        elif len(rows := self._held.rows):
            self._oldest = self._oldest or self._request(rows[: self._request_items], now)
            self._running, self._failed_meanwhile = True, False
            self._jobs.put(self._oldest)
        else:
            self._sleep(backlog.open.due - now)

    def _take_in(self) -> None:
        self._collect()
        if not self._sealed:
            return
        while self._sealed:
            batch = self._sealed.popleft()
            columns = BatchColumns(batch, self._codec, self._stream_count)
            if columns.end_previous.any():
                self._streams.end(columns.end_previous, self._held.rows)
            self._held.append(columns)
            self._unfinished.append((self._held.added, batch.batches))
            self._collected_batches += batch.batches
        self._publish(None)

    def _offer_or_sleep(self, oldest: _Request, now: float) -> None:
        wake_at = oldest.made_at + (0 if self._was_full else _PATIENCE_SECONDS)
        if now >= wake_at:
            if len(rows := self._offers.choose(self._held.rows, oldest.rows["key"], now)):
                self._offer = self._request(rows[: self._batch_items], now, passing=True)
                return
            wake_at = self._offers.again_at
        self._sleep(min(wake_at, self._backlog.open.due) - now)

    @property
    def _batch_items(self) -> int:
        return max(self._limits.batch_items, _LEAST_BATCH_ITEMS)

    def _request(self, rows: NDArrayAny, now: float, *, passing: bool = False) -> _Request:
        """For as many of the first of these rows as one request takes."""
        totals = rows["bytes"].cumsum()
        count = min(int(totals.searchsorted(BATCH_BYTES)) + 1, self._limits.request_items)
        rows = rows[:count].copy()
        expect_churn(int(totals[len(rows) - 1]))
        columns = self._held.columns(rows["number"])

        def build(count: int) -> messages.Store:
            message = self._codec.store_request(columns, 0, count)
            message.streams = self._streams.message(rows[:count], passing=passing)
            message.any_order, message.reserved_only = True, passing
            return message

        count, message = self.dispatcher.size_limit.fit(len(rows), build)
        dispatcher = self._offer_dispatcher if passing else self.dispatcher
        return _Request(dispatcher, rows[:count], message, now)

    def _ending(self, now: float) -> _Request:
        message = self._codec.store_request(self._codec.columns([]), 0, 0)
        message.streams = self._streams.ends.popleft()
        message.any_order = message.reserved_only = True
        return _Request(self._offer_dispatcher, self._held.rows[:0], message, now)

    def _settle(self, request: _Request, failure: ReplayHubError | None) -> _Request | None:
        """Returns the request if it must be sent again."""
        size_limit, rows = self.dispatcher.size_limit, request.rows
        if self.stopped:
            return None
        if failure is None:
            self._note_reply(request)
        elif not is_final(failure):
            self._publish(failure)
            return request
        elif not (is_too_large(failure) and len(rows)):
            self._held.remove(rows["number"])
            failure = with_dropped(failure, len(rows))
        elif len(rows) > 1:
            size_limit.lower(request.message)
            failure = None
        else:
            size_limit.drop(request.message, failure)
            self._held.remove(rows["number"])
            failure = size_limit.take_refusal()
        self._publish(failure, settled=request)
        return None

    def _note_reply(self, request: _Request) -> None:
        reply, rows, held = request.reply, request.rows, self._held
        assert reply is not None
        count = reply.ids.shape[0]
        accepted = unpack_owned(reply.accepted) if reply.accepted else np.arange(len(rows)) < count
        stored, refused = rows[accepted], rows[~accepted]
        if request is self._oldest:
            # A full queue takes a few at a time; offering all each time would cost their square.
            self._was_full = len(refused) > 0
            at_least = _LEAST_REQUEST_ITEMS if self._was_full else self._request_items
            self._request_items = min(max(2 * count, at_least), self._limits.batch_items)
        elif len(rows):
            held.rows["refused"][held.positions(refused["number"])] = True
            self._offers.note(stored, refused, time.monotonic())
        if count and reply.cursors is not None:
            ended = held.rows["last"][held.positions(stored["number"])]
            self._streams.advance(stored, ended, reply.cursors)
        held.remove(stored["number"])
        self._acknowledged.note(0, reply)
        if loss := self._acknowledged.take_loss():
            warn_of_loss(self._backend, loss)

    def _publish(self, failure: ReplayHubError | None, settled: _Request | None = None) -> None:
        """Tell the callers. A failure comes first, so that no flush succeeds without hearing it."""
        backlog, held = self._backlog, self._held
        if failure is not None:
            backlog.failure = failure
        rows, done = held.rows, backlog.done_batches
        first = int(rows["number"][0]) if len(rows) else held.added
        ending = self._streams.ends or (self._offer not in (None, settled))
        while self._unfinished and self._unfinished[0][0] <= first and not ending:
            done += self._unfinished.popleft()[1]
        # The batches that are left may have few items each, so only those items count.
        full = max(len(rows) // self._batch_items, int(rows["bytes"].sum()) // BATCH_BYTES)
        most = self._limits.backlog + self._collected_batches - done - full
        backlog.done = held.added - len(rows)
        backlog.done_batches, backlog.most_batches = done, most
        self._notify()

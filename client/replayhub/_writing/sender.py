"""Sends a writer's batches, and keeps each of its streams linked from one to the next."""

import contextlib
import logging
from collections.abc import Callable

import numpy as np

from .._backends.base import BufferBackend, StoreDispatcher
from .._backends.size_limit import is_too_large
from .._cursors import StreamCursors
from ..protocol import commands, messages
from ..protocol.data.arrays import pack
from ..protocol.errors import InvalidRequestError, ReplayHubError
from ..protocol.problems import Problem
from .codec import RowCodec
from .write_batch import WriteBatch

log = logging.getLogger("replayhub")


class BatchColumns:
    """A batch as columns."""

    def __init__(self, batch: WriteBatch, codec: RowCodec, streams: int) -> None:
        self.columns, batch.cells = codec.columns(batch.cells), []
        batch.sending = True
        self.stream_of = codec.streams(self.columns)
        batch.count = len(self.stream_of)
        self.last = np.zeros(batch.count, np.bool_)
        self.end_previous = np.zeros(streams, np.bool_)
        ends = {(position, s) for end, position in batch.ends.items() for s in end.streams}
        for position, stream in ends:
            if len(earlier := np.flatnonzero(self.stream_of[:position] == stream)):
                self.last[earlier[-1]] = True
            else:
                self.end_previous[stream] = True


def warn_of_loss(backend: BufferBackend, loss: Problem) -> None:
    """Not `backend.report`, which would keep quiet about the next restore."""
    log.warning("%s", loss.sentence)
    with contextlib.suppress(ReplayHubError):
        backend.call(commands.REPORT, messages.Report(loss.cause, loss.sentence))


class Sender:
    """Used by one thread. A request whose outcome is unknown is sent again as it was."""

    def __init__(
        self, backend: BufferBackend, dispatcher: StoreDispatcher, codec: RowCodec, streams: int
    ) -> None:
        self._backend, self._codec, self._streams = backend, codec, streams
        self.dispatcher = dispatcher
        self.cursors = StreamCursors.new(streams)
        self._prepared: BatchColumns | None = None
        # The request whose outcome is unknown, and how many rows it has.
        self._unanswered: tuple[int, messages.Store] | None = None
        self._request_rows = 0

    def send(self, batch: WriteBatch, on_sent: Callable[[], None]) -> None:
        """Send the batch, or the rest of it if the last call failed."""
        if self._prepared is None:
            self._prepared = BatchColumns(batch, self._codec, self._streams)
            self._request_rows = batch.count
            if batch.cuts:
                self.cursors = self.cursors.cut(list(batch.cuts))
        prepared = self._prepared
        while True:
            if self._unanswered is None:
                self._start(prepared, batch)
                on_sent()
            self._finish(prepared, batch)
            if batch.stored == batch.count:
                self._prepared = None
                return

    def _start(self, prepared: BatchColumns, batch: WriteBatch) -> None:
        start, size_limit = batch.stored, self.dispatcher.size_limit
        rows, message = size_limit.fit(
            min(self._request_rows, batch.count - start),
            lambda rows: self._message(prepared, start, start + rows),
        )
        self.dispatcher.start(message)
        self._unanswered = rows, message

    def _finish(self, prepared: BatchColumns, batch: WriteBatch) -> None:
        assert self._unanswered is not None
        rows, message = self._unanswered
        try:
            reply = self.dispatcher.finish()
        except InvalidRequestError as error:
            if not (rows and is_too_large(error)):
                raise
            self._unanswered = None
            if rows > 1:
                self.dispatcher.size_limit.lower(message)
            elif prepared.end_previous.any():
                # These ends must not be dropped with the item, so they go first.
                self._request_rows = 0
            else:
                self.dispatcher.size_limit.drop(message, error)
                self._skip_row(prepared, batch)
            return
        self._unanswered = None
        if loss := self.dispatcher.acknowledged.take_loss():
            warn_of_loss(self._backend, loss)
        if reply.cursors is not None:
            self.cursors = StreamCursors(reply.cursors)
        prepared.end_previous[:] = False
        batch.stored += reply.ids.shape[0]
        # A full queue takes a few at a time; offering all each time would cost their square.
        self._request_rows = max(2 * reply.ids.shape[0], 64)

    def _skip_row(self, prepared: BatchColumns, batch: WriteBatch) -> None:
        row, cursors = batch.stored, self.cursors
        unlink = cursors.restart if prepared.last[row] else cursors.cut
        self.cursors = unlink(prepared.stream_of[row])
        batch.stored += 1

    def _message(self, prepared: BatchColumns, start: int, stop: int) -> messages.Store:
        message = self._codec.store_request(prepared.columns, start, stop)
        message.streams = messages.Streams(
            self.cursors.message,
            pack(prepared.stream_of[start:stop]) if self._streams > 1 else None,
            pack(prepared.last[start:stop]) if prepared.last.any() else None,
            pack(prepared.end_previous) if prepared.end_previous.any() else None,
        )
        return message

    def drop(self) -> None:
        """Give up the batch."""
        self.cursors = self.cursors.cut(slice(None))
        self._prepared, self._unanswered = None, None

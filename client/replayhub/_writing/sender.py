"""Delivers a writer's parcels, and keeps each of its streams linked from one to the next."""

from collections.abc import Callable

import numpy as np

from .._backends.base import BufferBackend
from .._cursors import StreamCursors
from ..protocol import messages
from ..protocol.data.arrays import pack
from .codec import RowCodec
from .write_batch import WriteBatch


class _Load:
    """A parcel as columns."""

    def __init__(self, parcel: WriteBatch, codec: RowCodec, streams: int) -> None:
        self.columns, parcel.cells = codec.columns(parcel.cells), []
        parcel.under_way = True
        self.stream_of = codec.streams(self.columns)
        parcel.count = len(self.stream_of)
        self.last = np.zeros(parcel.count, np.bool_)
        self.end_previous = np.zeros(streams, np.bool_)
        for position, stream in parcel.ends:
            if len(earlier := np.flatnonzero(self.stream_of[:position] == stream)):
                self.last[earlier[-1]] = True
            else:
                self.end_previous[stream] = True


class Sender:
    """Used by one thread. A request whose fate is unknown is sent again as it was."""

    def __init__(self, backend: BufferBackend, codec: RowCodec, streams: int) -> None:
        self._codec, self._streams = codec, streams
        self.dispatcher = backend.dispatcher()
        self._cursors = StreamCursors.new(streams)
        self._load: _Load | None = None
        self._unanswered = False
        self._piece = 0

    def deliver(self, parcel: WriteBatch, on_sent: Callable[[], None]) -> None:
        """Send the parcel, or the rest of it if the last call failed."""
        if self._load is None:
            self._load = _Load(parcel, self._codec, self._streams)
            self._piece = parcel.count
            if parcel.cuts:
                self._cursors = self._cursors.cut(list(parcel.cuts))
        while self._load is not None:
            if not self._unanswered:
                stop = min(parcel.stored + self._piece, parcel.count)
                message = self._message(self._load, parcel.stored, stop)
                self.dispatcher.start(message)
                self._unanswered = True
                on_sent()
            reply = self.dispatcher.finish()
            self._unanswered = False
            if reply.cursors is not None:
                self._cursors = StreamCursors(reply.cursors)
            self._load.end_previous[:] = False
            parcel.stored += reply.ids.shape[0]
            # A full queue takes a few at a time; offering all each time would cost their square.
            self._piece = max(2 * reply.ids.shape[0], 64)
            if parcel.stored == parcel.count:
                self._load = None

    def _message(self, load: _Load, start: int, stop: int) -> messages.Store:
        message = self._codec.store_request(load.columns, start, stop)
        message.streams = messages.Streams(
            self._cursors.message,
            pack(load.stream_of[start:stop]) if self._streams > 1 else None,
            pack(load.last[start:stop]) if load.last.any() else None,
            pack(load.end_previous) if load.end_previous.any() else None,
        )
        return message

    def drop(self) -> None:
        """Give up the parcel."""
        self._cursors = self._cursors.cut(slice(None))
        self._load, self._unanswered = None, False

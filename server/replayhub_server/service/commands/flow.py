"""Stores and samples: the requests that wait for room, for items or for the limiter."""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Array, pack, unpack
from replayhub.protocol.data.leaves import unpack_values
from replayhub.protocol.data.schema import count_items
from replayhub.protocol.data.values import to_priorities
from replayhub.protocol.errors import ConflictError, InvalidRequestError, UntypedShardError
from replayhub.protocol.limits import SERIAL_BITS, too_large

from ...core.episodes.streams import Streams
from ...core.sampling.queries import Query
from ...core.storing.storer import Arrival
from ...monitoring.activity import clock
from ..buffers.buffer_service import BufferService
from ..context import Call
from ..waiting import Blocked


class _Stored(Struct):
    first_id: int
    count: int
    cursors: messages.Cursors | None = None


def plain(value: Array | list[int] | list[float], what: str) -> object:
    return unpack(value, what) if isinstance(value, Array) else value


def _streams(request: messages.Store, count: int) -> Streams | None:
    if not request.episode:
        return Streams.read(request.streams, count) if request.streams else None
    if request.streams or request.partial:
        raise InvalidRequestError("episode cannot work with streams or partial")
    return Streams.one_episode(count) if count else None


class _Store:
    def __init__(self, hosted: BufferService, request: messages.Store, call: Call) -> None:
        self._hosted, self._call, self._partial = hosted, call, request.partial
        self._after = request.after
        self._values = unpack_values(request.items)
        self._lead = shape = () if request.single else (count_items(self._values),)
        self._priorities = self._has_priority = None
        if request.priorities is not None:
            self._priorities = to_priorities(plain(request.priorities, "priorities"), shape)
        if request.has_priority is not None:
            self._has_priority = mask = unpack(request.has_priority, "has_priority")
            if (mask.dtype, mask.shape) != (np.dtype(bool), shape) or request.priorities is None:
                raise InvalidRequestError(
                    f"has_priority needs priorities, and bools of shape {shape}"
                )
        if (ids_bytes := 8 * math.prod(shape)) > call.reply_limit:
            raise too_large(
                "the reply with these items' ids", ids_bytes, call.reply_limit, "send msgpack"
            )
        self._streams = _streams(request, math.prod(shape))
        self.stream_count = len(self._streams.steps) if self._streams and request.streams else 0
        self._checked_under: object = None
        self._arrival: Arrival

    def check(self) -> Blocked | None:
        hosted = self._hosted
        if hosted.pause:
            return hosted.pause
        buffer = hosted.buffer
        # It may have lost the one that the other shards have, and these rows could imply another.
        if buffer.schema is None and self._call.shard is not None and self._lead != (0,):
            raise UntypedShardError(f"this shard of buffer {buffer.name!r} has no schema")
        # While it waited, a restore or configure may have changed the rules.
        if self._checked_under != (buffer.schema, buffer.config):
            self._arrival = buffer.storer.receive(
                self._values, self._lead, self._priorities, self._has_priority, self._streams
            )
            self._checked_under = (buffer.schema, buffer.config)
        if not self._arrival.count:
            return None
        if hold := hosted.holds_writes():
            return hold
        needed = 1 if self._partial else self._arrival.count
        if needed > buffer.storer.room(self._arrival):
            return self._lack_of_room(needed)
        if (reason := buffer.holds_stores()) and not self._starving_sample():
            return Blocked(reason)
        return None

    def _lack_of_room(self, needed: int) -> Blocked:
        buffer = self._hosted.buffer
        name, size, capacity = buffer.name, buffer.size, buffer.config.capacity
        if needed > capacity:
            raise InvalidRequestError(
                f"a store of {needed} items can never fit buffer {name!r}, which has a capacity "
                f"of {capacity} and evicts nothing; store fewer at a time, or use writer()"
            )
        wanted = self._starving_sample(patient=True)
        if size + needed <= capacity:
            return self._lack_of_bytes(wanted)
        if wanted and not self._partial and self._call.timeout():
            raise ConflictError(
                f"buffer {name!r} is jammed: with {size} items and a capacity of {capacity}, a "
                f"store of {needed} waits for room while a sample of {wanted} waits for items; "
                "raise the capacity, or use writer(), which splits its batches to fit"
            )
        return Blocked(f"it holds {size} of {capacity} items and the store needs room for {needed}")

    def _lack_of_bytes(self, wanted: int) -> Blocked:
        buffer = self._hosted.buffer
        most, size = buffer.config.max_bytes or 0, self._arrival.bytes_alone()
        if size > most and not self._partial:
            raise InvalidRequestError(
                f"a store of {size:,} bytes can never fit buffer {buffer.name!r}, which has "
                f"max_bytes={most:,} and evicts nothing; store fewer at a time, or use writer()"
            )
        state = f"its {buffer.size} items take {buffer.contents.stored_bytes:,} bytes of {most:,}"
        if wanted and self._call.timeout():
            raise ConflictError(
                f"buffer {buffer.name!r} is jammed: {state}, and a store waits for room while a "
                f"sample of {wanted} waits for items; raise max_bytes, or sample fewer at a time"
            )
        return Blocked(f"{state} (max_bytes), which leaves too little for the store")

    def _starving_sample(self, *, patient: bool = False) -> int:
        """The size of a waiting sample that lacks items, or else 0."""
        for waiter in self._hosted.samples.in_turn():
            if waiter.hold and waiter.hold.wanted and (waiter.timeout or not patient):
                return waiter.hold.wanted
        return 0

    def act(self) -> _Stored:
        hosted, buffer = self._hosted, self._hosted.buffer
        count = buffer.storer.room(self._arrival)
        if not count and self._streams is None:
            return _Stored(0, 0)
        if (shard := buffer.config.shard) is not None:
            hosted.shared.serials.follow(self._after)
        first_id = hosted.shared.serials.take(count) | (shard.number << SERIAL_BITS if shard else 0)
        change, cursors = buffer.storer.plan(self._arrival, first_id, count)
        return hosted.commit_for(self._call, "store", change, _Stored(first_id, count, cursors))


async def store(hosted: BufferService, request: messages.Store, call: Call) -> messages.Stored:
    stored = hosted.recall(call, "store", _Stored)
    if stored is None:
        pending = _Store(hosted, request, call)
        channel, streams = call.key.channel if call.key else "", pending.stream_count
        with hosted.activity.writers.hear(call.sender, channel, streams, clock()) as writer:
            stored = await hosted.room.serve(hosted.stores, call, pending.check, pending.act)
        writer.stored(stored.count, clock())
    ids = pack(np.arange(stored.count, dtype=np.int64) + stored.first_id)
    buffer = hosted.loaded
    fill = buffer.storer.fill() if buffer and buffer.config.shard else None
    return messages.Stored(ids, stored.cursors if request.streams else None, fill)


async def sample(hosted: BufferService, request: messages.Sample, call: Call) -> messages.Rows:
    query: Query

    def check() -> Blocked | None:
        nonlocal query
        if hosted.pause:
            return hosted.pause
        buffer = hosted.buffer
        query = buffer.reader.query(request, call.reply_limit)
        if reason := buffer.reader.lacks_items(query):
            return Blocked(reason, wanted=request.n)
        return Blocked(reason) if (reason := buffer.holds_samples()) else None

    def act() -> messages.Rows:
        planned = hosted.buffer.reader.plan_sample(query, lend=call.binary)
        rows = hosted.commit_for(call, "sample", *planned)
        hosted.activity.timeline.sampled(np.frombuffer(rows.ids.data, np.int64), clock())
        if hosted.buffer.config.shard:
            rows.standing = hosted.buffer.reader.standing(query)
        return rows

    def likeness() -> str:
        return repr(replace(request, beta=None, riders=()))

    recalled = hosted.recall(call, "sample", messages.Rows)
    return recalled or await hosted.room.serve(hosted.samples, call, check, act, likeness=likeness)

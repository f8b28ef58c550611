"""The commands that add items, and the schema that they must fit."""

import asyncio

import numpy as np
from msgspec import Struct

from replayhub.protocol import commands, messages
from replayhub.protocol.data.arrays import pack, unpack
from replayhub.protocol.data.fields import Shape
from replayhub.protocol.data.leaves import unpack_values
from replayhub.protocol.data.schema import Schema, count_items
from replayhub.protocol.data.tree import Path
from replayhub.protocol.data.values import Value
from replayhub.protocol.errors import ConflictError, InvalidRequestError, UntypedShardError
from replayhub.protocol.limits import SERIAL_BITS, too_large

from ...core import scratch
from ...core.buffer import Buffer
from ...core.change import Change
from ...core.episodes.streams import CheckedStreams
from ...core.kernels import Ints
from ...core.storing.costs import need_to_add, need_to_convert, need_to_store
from ...core.storing.form import FittingRows
from ...core.storing.storer import NewItems
from ...monitoring.activity import clock
from ..buffers.buffer_service import BufferService
from ..context import Context
from ..waiting import Blocked
from .arguments import read_priorities
from .handlers import on_buffer

# The loop would take over 10 ms to write them.
_MANY_IDS = 1 << 20


@on_buffer(commands.PROPOSE_SCHEMA)
async def propose_schema(
    service: BufferService, request: messages.ProposeSchema, context: Context
) -> messages.SchemaReply:
    """Give the buffer this schema if it has none, and return the one that it has."""
    proposed = Schema.from_specs(request.schema)

    def adopt() -> Schema:
        if service.buffer.schema is None:
            service.commit(Change(service.buffer.counters, schema=proposed))
        return service.buffer.schema or proposed

    return messages.SchemaReply((await service.when_ready(context, adopt)).specs())


@on_buffer(commands.STORE)
async def store(
    service: BufferService, request: messages.Store, context: Context
) -> messages.Stored:
    """Store a batch of items, all or none. Waits while the buffer has no room."""
    stored = service.recall(context, "store", _StoreOutcome)
    if stored is None:
        pending = _PendingStore(service, request, context)
        channel = context.key.channel if context.key else ""
        streams = request.streams.cursors.previous.data.nbytes // 8 if request.streams else 0
        writer = service.activity.writers.note_request(context.sender, channel, streams, clock())
        with writer:
            stored = await service.queues.serve(service.stores, context, pending.check, pending.act)
        writer.stored(stored.count, clock())
    ids = pack(await asyncio.to_thread(stored.ids) if stored.count > _MANY_IDS else stored.ids())
    buffer = service.loaded
    fill = buffer.storer.fill() if buffer and buffer.config.shard else None
    if request.streams is None:
        return messages.Stored(ids, None, fill)
    history = messages.History(service.created_at, stored.revision, service.undone)
    return messages.Stored(ids, stored.cursors, fill, history)


class _StoreOutcome(Struct):
    """What is kept for a retry, which is smaller than the reply."""

    first_id: int
    count: int
    cursors: messages.Cursors | None = None
    revision: int = 0

    def ids(self) -> Ints:
        return np.arange(self.first_id, self.first_id + self.count, dtype=np.int64)


def _is_linked(request: messages.Store) -> bool:
    return request.episode or request.streams is not None


def _streams(request: messages.Store, count: int) -> CheckedStreams | None:
    if not request.episode:
        return CheckedStreams.read(request.streams, count) if request.streams else None
    if request.streams or request.partial:
        raise InvalidRequestError("episode cannot work with streams or partial")
    return CheckedStreams.one_episode(count) if count else None


def _new_items(buffer: Buffer, request: messages.Store, context: Context) -> NewItems:
    values: dict[Path, Value] | FittingRows | None
    lead: Shape
    if not request.single and (values := buffer.storer.fitting_rows(request.items)):
        lead = request.items[0].shape[:1]
    else:
        need_to_convert(request.items, buffer.contents)
        values = unpack_values(request.items)
        lead = () if request.single else (count_items(values),)
    count = lead[0] if lead else 1
    need_to_store(count, context.request_bytes, buffer.contents, linked=_is_linked(request))
    priorities = has_priority = None
    if request.priorities is not None:
        priorities = read_priorities(request.priorities, lead)
    if request.has_priority is not None:
        has_priority = unpack(request.has_priority, "has_priority")
        if (has_priority.dtype, has_priority.shape) != (np.dtype(bool), lead) or priorities is None:
            raise InvalidRequestError(f"has_priority needs priorities, and bools of shape {lead}")
    if 8 * count > context.reply_limit:
        what = "the reply with these items' ids"
        raise too_large(what, 8 * count, context.reply_limit, "send msgpack")
    streams = _streams(request, count)
    # It may have lost the one that the other shards have, and these rows could imply another.
    if context.shard is not None and buffer.schema is None and count:
        raise UntypedShardError(f"this shard of buffer {buffer.name!r} has no schema")
    return buffer.storer.prepare(values, lead, priorities, has_priority, streams)


class _PendingStore:
    """A store request, which may have to wait for room."""

    def __init__(self, service: BufferService, request: messages.Store, context: Context) -> None:
        self._service, self._request, self._context = service, request, context
        self._partial = request.partial
        self._checked_under: object = None
        self._new_items: NewItems

    def check(self) -> Blocked | None:
        service = self._service
        if service.pause:
            return service.pause
        buffer = service.buffer
        # While it waited, a restore or configure may have changed the rules.
        rules = buffer.contents.schema, buffer.contents.config
        if self._checked_under != rules:
            self._new_items = _new_items(buffer, self._request, self._context)
            self._checked_under = rules
        if not self._new_items.count:
            return None
        if blocked := service.blocks_writes():
            return blocked
        needed = 1 if self._partial else self._new_items.count
        if needed > buffer.storer.room(self._new_items):
            return self._lack_of_room(needed)
        if (reason := buffer.why_stores_wait()) and not self._sample_lacking_items():
            return Blocked(reason)
        return None

    def _lack_of_room(self, needed: int) -> Blocked:
        buffer = self._service.buffer
        name, size, capacity = buffer.name, buffer.size, buffer.config.capacity
        if needed > capacity:
            raise InvalidRequestError(
                f"a store of {needed} items can never fit buffer {name!r}, which has a capacity "
                f"of {capacity} and evicts nothing; store fewer at a time, or use writer()"
            )
        wanted = self._sample_lacking_items(willing_to_wait=True)
        if size + needed <= capacity:
            return self._lack_of_bytes(wanted)
        if wanted and not self._partial and self._context.timeout:
            raise ConflictError(
                f"buffer {name!r} is jammed: with {size} items and a capacity of {capacity}, a "
                f"store of {needed} waits for room while a sample of {wanted} waits for items; "
                "raise the capacity, or use writer(), which splits its batches to fit"
            )
        return Blocked(f"it holds {size} of {capacity} items and the store needs room for {needed}")

    def _lack_of_bytes(self, wanted: int) -> Blocked:
        buffer = self._service.buffer
        most, size = buffer.config.max_bytes or 0, self._new_items.bytes_alone()
        if size > most and not self._partial:
            raise InvalidRequestError(
                f"a store of {size:,} bytes can never fit buffer {buffer.name!r}, which has "
                f"max_bytes={most:,} and evicts nothing; store fewer at a time, or use writer()"
            )
        state = f"its {buffer.size} items take {buffer.contents.stored_bytes:,} bytes of {most:,}"
        if wanted and self._context.timeout:
            raise ConflictError(
                f"buffer {buffer.name!r} is jammed: {state}, and a store waits for room while a "
                f"sample of {wanted} waits for items; raise max_bytes, or sample fewer at a time"
            )
        return Blocked(f"{state} (max_bytes), which leaves too little for the store")

    def _sample_lacking_items(self, *, willing_to_wait: bool = False) -> int:
        """The size of a waiting sample that lacks items, or else 0."""
        for waiter in self._service.samples.eligible():
            if waiter.blocked and waiter.blocked.wanted and (waiter.timeout or not willing_to_wait):
                return waiter.blocked.wanted
        return 0

    def act(self) -> _StoreOutcome:
        service, buffer = self._service, self._service.buffer
        # Its scratch space came with the check. The work depends on what the buffer holds now.
        need_to_add(self._new_items.count, self._context.request_bytes, buffer.contents)
        count = buffer.storer.room(self._new_items)
        if not count and self._new_items.streams is None:
            return _StoreOutcome(0, 0)
        if (serials := service.resources.serials).lacks(count):
            scratch.need_thread()
            serials.renew(count)
        first_id = service.on_loop(self._take_ids, count)
        change, cursors = buffer.storer.plan(self._new_items, first_id, count)
        outcome = _StoreOutcome(first_id, count, cursors, service.idempotency_log.latest.number + 1)
        return service.commit_for(self._context, "store", change, outcome)

    def _take_ids(self, count: int) -> int:
        serials, shard = self._service.resources.serials, self._service.buffer.config.shard
        if shard is None:
            return serials.take(count)
        serials.follow(self._request.after)
        return serials.take(count) | shard.number << SERIAL_BITS

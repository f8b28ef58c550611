"""The commands that add items, and the schema that they must fit."""

import asyncio

import numpy as np
from msgspec import Struct

from replayhub.protocol import commands, messages
from replayhub.protocol.data.arrays import Array, Tree, pack, unpack
from replayhub.protocol.data.fields import Shape
from replayhub.protocol.data.leaves import unpack_values
from replayhub.protocol.data.schema import Schema, count_items
from replayhub.protocol.data.tree import Path
from replayhub.protocol.data.values import Value
from replayhub.protocol.errors import InvalidRequestError, StorageError, UntypedShardError
from replayhub.protocol.limits import SERIAL_BITS, too_large

from ...core import scratch
from ...core.buffer import Buffer
from ...core.change import Change
from ...core.episodes.streams import CheckedStreams
from ...core.kernels import Ints, Mask
from ...core.storing.costs import need_to_add, need_to_convert, need_to_store
from ...core.storing.form import FittingRows
from ...core.storing.new_items import NewItems
from ...monitoring.activity import clock
from ..buffers.buffer_service import BufferService
from ..buffers.values.disk_values import DiskValues
from ..context import Context
from ..waiting import Blocked
from .arguments import read_priorities
from .handlers import on_buffer
from .room import Room, wanted_by_draws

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
        # A writer keeps its channel to one server, but takes any that is free to a shard.
        channel = context.key.channel if context.key and not context.shard else ""
        streams = request.streams.cursors.previous.data.nbytes // 8 if request.streams else 0
        writer = service.activity.writers.note_request(context.sender, channel, streams, clock())
        writer.request = context
        with writer:
            if service.values is not None:
                await pending.write_ahead(service.values)
            stored = await service.queues.serve(service.stores, context, pending.check, pending.act)
            writer.stored(stored.count, clock())
    ids = pack(await asyncio.to_thread(stored.ids) if stored.count > _MANY_IDS else stored.ids())
    fill = service.shard_fill()
    if request.streams is None:
        return messages.Stored(ids, None, fill, None, stored.accepted)
    history = messages.History(service.created_at, stored.revision, service.undone)
    return messages.Stored(ids, stored.cursors, fill, history, stored.accepted)


class _StoreOutcome(Struct, omit_defaults=True):
    """What is kept for a retry, which is smaller than the reply."""

    first_id: int
    count: int
    cursors: messages.Cursors | None = None
    revision: int = 0
    accepted: Array | None = None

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
        lead = values[request.items[0].path].shape[:1]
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
    masks = None if request.missing is None else _masks(request.missing, lead)
    return buffer.storer.prepare(values, lead, priorities, has_priority, streams, masks)


def _masks(leaves: Tree, lead: Shape) -> dict[Path, Mask]:
    if any((leaf.dtype, leaf.shape) != ("bool", lead) for leaf in leaves):
        raise InvalidRequestError(f"missing must have bools of shape {lead} for each late field")
    return {leaf.path: unpack(leaf, leaf.path).reshape(-1) for leaf in leaves}


class _PendingStore:
    """A store request, which may have to wait for room."""

    def __init__(self, service: BufferService, request: messages.Store, context: Context) -> None:
        self._service, self._request, self._context = service, request, context
        context.stored_after = request.after
        self._checked_under: object = None
        self._new_items: NewItems
        # Which of them have a slot, in a buffer with groups where some have none.
        self._admitted: Mask | None = None

    def _checked(self) -> NewItems:
        buffer = self._service.buffer
        # While it waited, a restore or configure may have changed the rules.
        rules = buffer.contents.schema, buffer.contents.config
        if self._checked_under != rules:
            self._new_items = _new_items(buffer, self._request, self._context)
            self._checked_under = rules
        return self._new_items

    async def write_ahead(self, values: DiskValues) -> None:
        """Write the values while the buffer serves others, unless the store may have to wait."""
        service = self._service

        def due() -> Mask | None:
            buffer, new = service.buffer, self._checked()
            admitted = self._request.admitted
            if buffer.storer.room(new) < new.count or buffer.why_stores_wait(admitted):
                return None
            return new.layout.due_on_disk(new.rows, new.blobs, buffer.contents.columns.arena)

        chosen = await service.when_ready(self._context, due, writes_rows=True)
        # A restore may have begun since.
        if chosen is not None and chosen.any() and service.loaded:
            try:
                self._new_items.blobs = await values.write(
                    self._context, service.buffer.contents, self._new_items.blobs, chosen
                )
            except StorageError:
                # The buffer may have been deleted meanwhile.
                await service.when_ready(self._context, lambda: service.buffer)
                raise

    def check(self) -> Blocked | None:
        service = self._service
        if service.pause:
            return service.pause
        buffer = service.buffer
        if not self._checked().count:
            return None
        if blocked := service.blocks_writes():
            return blocked
        if buffer.contents.eviction is None:
            room = Room(service, self._request, self._context, self._new_items)
            self._admitted = room.admitted
            return room.lack()
        reason = buffer.why_stores_wait(self._request.admitted)
        return Blocked(reason) if reason and not wanted_by_draws(service) else None

    def act(self) -> _StoreOutcome:
        service, buffer = self._service, self._service.buffer
        # Its scratch space came with the check. The work depends on what the buffer holds now.
        need_to_add(self._new_items.count, self._context.request_bytes, buffer.contents)
        new_items, admitted = self._new_items, self._admitted
        if admitted is not None:
            new_items = new_items.select(admitted)
        count = buffer.storer.room(new_items)
        if not count and new_items.streams is None:
            return _StoreOutcome(0, 0)
        if (serials := service.resources.serials).lacks(count):
            scratch.need_thread()
            serials.renew(count)
        first_id = service.on_loop(self._take_ids, count)
        change, cursors = buffer.storer.plan(new_items, first_id, count)
        outcome = _StoreOutcome(first_id, count, cursors, service.idempotency_log.latest.number + 1)
        if admitted is not None and not admitted[:count].all():
            outcome.accepted = pack(admitted & (admitted.cumsum() <= count))
        return service.commit_for(self._context, "store", change, outcome)

    def _take_ids(self, count: int) -> int:
        serials, buffer = self._service.resources.serials, self._service.buffer
        if (shard := buffer.config.shard) is None:
            return serials.take(count)
        serials.follow(self._request.after)
        first = serials.take(count)
        self._service.arrivals.note(buffer.counters.inserted, first, buffer.config.capacity)
        return first | shard.id_prefix << SERIAL_BITS

"""The data routes. Each is one function here; the gateway and the OpenAPI page read this table."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, get_type_hints

import msgspec
from msgspec import Struct

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack
from replayhub.protocol.data.leaves import unpack_values
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.values import to_ids, to_priorities
from replayhub.protocol.errors import InvalidRequestError, ReplayHubError, StorageError

from ...core.buffer import Buffer
from ...core.change import Change
from ...core.idempotency import CachedReply, Key
from ...core.walk import walk_page
from ...persistence.folder import MANUAL
from ..buffers.buffer_service import BufferService
from ..buffers.lifecycle import BufferLifecycle
from ..context import Call, printable
from ..hub import Hub
from ..waiting import Blocked
from . import flow
from .flow import plain

_Handler = Callable[..., Awaitable[Struct]]


@dataclass(frozen=True)
class Operation:
    """`POST /v1/<collection>/{name}/<verb>`."""

    collection: str
    verb: str
    run: Callable[[Hub, str, Any, Call], Awaitable[Struct]]
    description: str
    request: type[messages.Request]
    reply: type[Struct]
    decoder: msgspec.msgpack.Decoder[Any]
    read_only: bool
    waits: bool


OPERATIONS: dict[tuple[str, str], Operation] = {}


def _route(
    collection: str, verb: str, *, read_only: bool = False, waits: bool = False
) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        async def on_buffer(hub: Hub, name: str, request: Any, call: Call) -> Struct:
            keeper = hub.find(name)
            if call.shard is not None:
                keeper.check_is_shard(call.shard)
            keeper.hosted.greet(call)
            reply = await handler(keeper, request, call)
            await keeper.hosted.acknowledge(call)
            return reply

        types = get_type_hints(handler)
        OPERATIONS[collection, verb] = Operation(
            collection,
            verb,
            on_buffer if collection == "buffers" else handler,
            handler.__doc__ or "",
            types["request"],
            types["return"],
            msgspec.msgpack.Decoder(types["request"]),
            read_only,
            waits,
        )
        return handler

    return register


@_route("buffers", "store", waits=True)
async def store(keeper: BufferLifecycle, request: messages.Store, call: Call) -> messages.Stored:
    """Store a batch of items, all or none. Waits while the buffer has no room."""
    return await flow.store(keeper.hosted, request, call)


@_route("buffers", "sample", waits=True)
async def sample(keeper: BufferLifecycle, request: messages.Sample, call: Call) -> messages.Rows:
    """Draw a batch of n items. Waits until it can be served."""
    unsaved = None
    try:
        await _carry(keeper.hosted, request.riders, call)
    except StorageError as error:  # A full disk does not stop sampling.
        unsaved = str(error)
    rows = await flow.sample(keeper.hosted, request, call)
    rows.unsaved = unsaved
    return rows


@_route("buffers", "standing")
async def standing(
    keeper: BufferLifecycle, request: messages.Sample, call: Call
) -> messages.ShardStats:
    """Tell what a shard could give to this sample, without drawing it."""
    hosted = keeper.hosted

    def tell() -> messages.ShardStats:
        return hosted.buffer.reader.standing(hosted.buffer.reader.query(request), upcoming=True)

    return await hosted.when_ready(call, tell)


@_route("buffers", "await", waits=True)
async def show_wait(keeper: BufferLifecycle, request: messages.Await, call: Call) -> messages.Empty:
    """Show on a shard that a learner waits for the whole buffer. Ends in a timeout."""
    hosted = keeper.hosted
    hold = Blocked(printable(request.reason), earlier=request.seconds)
    return await hosted.room.serve(hosted.awaiting, call, lambda: hold, messages.Empty)


@_route("buffers", "fill", read_only=True)
async def fill(keeper: BufferLifecycle, request: messages.Request, call: Call) -> messages.Fill:
    """Tell how much room a shard has."""
    hosted = keeper.hosted
    return await hosted.when_ready(call, lambda: hosted.buffer.storer.fill())


@_route("buffers", "ticket")
async def ticket(
    keeper: BufferLifecycle, request: messages.Request, call: Call
) -> messages.SeedOffset:
    """Give a client of a seeded shard the start of a random stream of its own."""
    hosted = keeper.hosted

    def take() -> messages.SeedOffset:
        hosted.tickets += 1
        # The count starts again with the server. The buffer's counters do not.
        counters = hosted.buffer.counters
        return messages.SeedOffset([hosted.tickets, counters.inserted, counters.draws])

    return await hosted.when_ready(call, take)


def _plan_priorities(
    buffer: Buffer, request: messages.UpdatePriorities
) -> tuple[Change, messages.Applied]:
    ids = to_ids(plain(request.ids, "ids"))
    priorities = to_priorities(plain(request.priorities, "priorities"), ids.shape)
    return buffer.plan_priorities(ids.reshape(-1), priorities)


def _plan_update(buffer: Buffer, request: messages.Update) -> tuple[Change, messages.Applied]:
    return buffer.plan_update(to_ids(plain(request.ids, "ids")), unpack_values(request.fields))


@_route("buffers", "update-priorities")
async def update_priorities(
    keeper: BufferLifecycle, request: messages.UpdatePriorities, call: Call
) -> messages.Applied:
    """Set priorities. Ids that are gone count as stale."""
    return await keeper.hosted.change_once(
        call,
        "update-priorities",
        messages.Applied,
        lambda buffer: _plan_priorities(buffer, request),
    )


@_route("buffers", "update")
async def update(keeper: BufferLifecycle, request: messages.Update, call: Call) -> messages.Applied:
    """Rewrite some fields of some items."""
    return await keeper.hosted.change_once(
        call,
        "update",
        messages.Applied,
        lambda buffer: _plan_update(buffer, request),
        writes_rows=True,
    )


@_route("buffers", "ride")
async def ride(keeper: BufferLifecycle, request: messages.Ride, call: Call) -> messages.Empty:
    """Apply the numbered updates that would have ridden on a sample."""
    await _carry(keeper.hosted, request.riders, call)
    return messages.Empty()


async def _carry(hosted: BufferService, riders: messages.Riders, call: Call) -> None:
    """A learner repeats each update until it is acknowledged, which keeps them in order."""

    def apply() -> None:
        for rider in riders:
            key = Key(rider.channel, rider.sequence)
            if hosted.ledger.has_seen(key):
                continue
            try:
                hosted.commit(_plan_rider(hosted.buffer, rider), CachedReply(*key, "ride", b""))
            except ReplayHubError as error:
                error._rider = rider.sequence
                raise
        call.changed = True

    if riders:
        await hosted.when_ready(call, apply, writes_rows=any(rider.update for rider in riders))


def _plan_rider(buffer: Buffer, rider: messages.Rider) -> Change:
    if rider.update_priorities is not None and rider.update is None:
        return _plan_priorities(buffer, rider.update_priorities)[0]
    if rider.update is not None and rider.update_priorities is None:
        return _plan_update(buffer, rider.update)[0]
    raise InvalidRequestError("a rider needs exactly one of update_priorities and update")


@_route("buffers", "delete")
async def delete(keeper: BufferLifecycle, request: messages.Delete, call: Call) -> messages.Applied:
    """Remove items."""
    ids = to_ids(plain(request.ids, "ids")).reshape(-1)
    return await keeper.hosted.change_once(
        call, "delete", messages.Applied, lambda buffer: buffer.plan_delete(ids)
    )


@_route("buffers", "get", read_only=True)
async def get(keeper: BufferLifecycle, request: messages.Get, call: Call) -> messages.Rows:
    """Read items by id, without counting them as sampled."""
    hosted, ids = keeper.hosted, to_ids(plain(request.ids, "ids")).reshape(-1)
    return await hosted.when_ready(
        call,
        lambda: hosted.buffer.reader.get(ids, request.fields, coded_frames=request.coded_frames),
    )


@_route("buffers", "ids", read_only=True)
async def ids(keeper: BufferLifecycle, request: messages.Request, call: Call) -> messages.IdsReply:
    """List the live ids, oldest first."""
    hosted = keeper.hosted
    return messages.IdsReply(pack(await hosted.when_ready(call, lambda: hosted.buffer.ids())))


@_route("buffers", "episode-starts", read_only=True)
async def episode_starts(
    keeper: BufferLifecycle, request: messages.Request, call: Call
) -> messages.IdsReply:
    """List the id of the first step of each whole episode, oldest first."""
    hosted = keeper.hosted
    starts = await hosted.when_ready(call, lambda: hosted.buffer.reader.episode_starts())
    return messages.IdsReply(pack(starts))


@_route("buffers", "get-episodes", read_only=True)
async def get_episodes(keeper: BufferLifecycle, request: messages.Get, call: Call) -> messages.Rows:
    """Read the episodes that start at the first few of these ids, without sampling them."""
    hosted, ids = keeper.hosted, to_ids(plain(request.ids, "ids")).reshape(-1)
    return await hosted.when_ready(
        call,
        lambda: hosted.buffer.reader.get_episodes(
            ids, request.fields, coded_frames=request.coded_frames
        ),
    )


@_route("buffers", "walk", read_only=True)
async def walk(keeper: BufferLifecycle, request: messages.Walk, call: Call) -> messages.Walked:
    """List a page of the live ids, with each episode's steps together and its ends marked."""
    hosted = keeper.hosted
    return await hosted.when_ready(call, lambda: walk_page(hosted.buffer, request))


@_route("buffers", "size", read_only=True)
async def size(keeper: BufferLifecycle, request: messages.Request, call: Call) -> messages.Size:
    """Count the live items."""
    hosted = keeper.hosted
    return messages.Size(await hosted.when_ready(call, lambda: hosted.buffer.size))


@_route("buffers", "epoch")
async def epoch(
    keeper: BufferLifecycle, request: messages.Request, call: Call
) -> messages.IdsReply:
    """List the live ids in a new random order, to be read with get."""

    def plan(buffer: Buffer) -> tuple[Change, messages.IdsReply]:
        change, order = buffer.reader.plan_epoch()
        return change, messages.IdsReply(pack(order))

    return await keeper.hosted.change_once(call, "epoch", messages.IdsReply, plan)


@_route("buffers", "schema")
async def schema(
    keeper: BufferLifecycle, request: messages.ProposeSchema, call: Call
) -> messages.SchemaReply:
    """Give the buffer this schema if it has none, and return the one that it has."""
    hosted, proposed = keeper.hosted, Schema.from_specs(request.schema)

    def settle() -> Schema:
        if hosted.buffer.schema is None:
            hosted.commit(Change(hosted.buffer.counters, schema=proposed))
        return hosted.buffer.schema or proposed

    return messages.SchemaReply((await hosted.when_ready(call, settle)).specs())


@_route("buffers", "clear")
async def clear(keeper: BufferLifecycle, request: messages.Request, call: Call) -> messages.Empty:
    """Remove every item, keeping the schema."""
    return await keeper.once(call, "clear", messages.Empty, lambda: keeper.clear(call))


@_route("buffers", "snapshot")
async def snapshot(
    keeper: BufferLifecycle, request: messages.TakeSnapshot, call: Call
) -> messages.SnapshotEntry:
    """Save the buffer. Answers once the snapshot is safely on disk."""
    reason = f"{MANUAL}-{request.tag}" if request.tag else MANUAL
    return await keeper.once(
        call, "snapshot", messages.SnapshotEntry, lambda: keeper.snapshotter.snapshot(reason)
    )


@_route("buffers", "snapshots", read_only=True)
async def snapshots(
    keeper: BufferLifecycle, request: messages.Request, call: Call
) -> messages.SnapshotList:
    """List the saved snapshots, oldest first."""
    return messages.SnapshotList([saved.entry for saved in await keeper.list_snapshots()])


@_route("buffers", "restore")
async def restore(
    keeper: BufferLifecycle, request: messages.Restore, call: Call
) -> messages.SnapshotEntry:
    """Replace the contents with a snapshot, by default the newest."""
    return await keeper.once(
        call, "restore", messages.SnapshotEntry, lambda: keeper.restore(request.name, call.key)
    )


@_route("published", "publish")
async def publish(hub: Hub, name: str, request: messages.Publish, call: Call) -> messages.Version:
    """Replace a named tree of arrays."""
    return hub.board.publish(name, request, call)


@_route("published", "fetch", read_only=True, waits=True)
async def fetch(hub: Hub, name: str, request: messages.Fetch, call: Call) -> messages.Fetched:
    """Get a named tree of arrays. Waits for a version past `newer_than`."""
    return await hub.board.fetch(name, request, call)

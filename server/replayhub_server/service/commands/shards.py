"""What the SDK asks one shard in order to use several as one buffer."""

from replayhub.protocol import commands, messages, rollouts
from replayhub.protocol.errors import WaitTimeoutError
from replayhub.protocol.members import Members

from ...monitoring.words import printable
from ..buffers.buffer_service import BufferService
from ..buffers.lifecycle import BufferLifecycle
from ..buffers.shard.membership import template
from ..context import Context
from ..waiting import Blocked
from .handlers import on_buffer, on_lifecycle


@on_buffer(commands.SHARD_STATS)
async def shard_stats(
    service: BufferService, request: messages.Sample, context: Context
) -> messages.ShardStats:
    """Tell what a shard could give to this sample, without drawing it."""

    def tell() -> messages.ShardStats:
        reader = service.buffer.reader
        stats = reader.shard_stats(query := reader.query(request), upcoming=True)
        stats.problems = service.problem_log.check_query(service.buffer.contents, query)
        return stats

    return await service.when_ready(context, tell)


@on_buffer(commands.TAKE_STATS)
async def take_stats(
    service: BufferService, request: rollouts.Take, context: Context
) -> messages.ShardStats:
    """Tell what a shard could give to this take, without leasing it."""

    def tell() -> messages.ShardStats:
        leases = service.buffer.leases
        return leases.shard_stats(leases.query(request, context.reply_limit))

    return await service.when_ready(context, tell)


@on_buffer(commands.SHOW_WAIT)
async def show_wait(
    service: BufferService, request: messages.Await, context: Context
) -> messages.Empty:
    """Show on a shard that a learner waits for the whole buffer. May end in a timeout."""
    blocked = Blocked(printable(request.reason), bool(request.wants_items))
    queue = service.late if request.fills_in else service.shard_waits
    context.waited = request.seconds
    stores = service.limiter_lines.stores
    done = stores.done

    def check() -> Blocked | None:
        return None if request.wants_items and stores.done != done else blocked

    try:
        return await service.queues.serve(queue, context, check, messages.Empty)
    except WaitTimeoutError:
        # The learner must hear of a new limiter, which may hold back the items that it waits for.
        if service.loaded and service.loaded.config.shard:
            service.loaded.check_admitted(request.wants_items is not None)
        raise


@on_buffer(commands.FILL)
async def fill(
    service: BufferService, request: messages.Request, context: Context
) -> messages.Fill:
    """Tell how much room a shard has."""

    def tell() -> messages.Fill:
        buffer = service.buffer
        fill = service.shard_fill() or buffer.storer.fill()
        fill.serials = service.arrivals.serials(buffer.counters.inserted, fill.size + fill.room)
        return fill

    return await service.when_ready(context, tell)


@on_lifecycle(commands.MEMBERS)
async def members(
    lifecycle: BufferLifecycle, request: messages.Request, context: Context
) -> Members:
    """Tell which of a buffer's shards have been replaced or have moved."""
    return lifecycle.as_shard()[1].report(lifecycle.service.loaded)


@on_lifecycle(commands.TELL_MEMBERS)
async def tell_members(
    lifecycle: BufferLifecycle, request: messages.TellMembers, context: Context
) -> Members:
    """Add to what a shard knows of the others, and tell what it knows then."""
    await lifecycle.tell_members(context, request)
    return lifecycle.as_shard()[1].report(lifecycle.service.loaded)


@on_lifecycle(commands.SHARD_TEMPLATE)
async def shard_template(
    lifecycle: BufferLifecycle, request: messages.Request, context: Context
) -> messages.ShardTemplate:
    """Tell the options and the schema for a shard that is to replace another."""
    service = lifecycle.service
    return await service.when_ready(
        context, lambda: template(lifecycle.as_shard()[0], service.buffer)
    )


@on_buffer(commands.SEED_OFFSET)
async def seed_offset(
    service: BufferService, request: messages.Request, context: Context
) -> messages.SeedOffset:
    """Give a client of a seeded shard the start of a random stream of its own."""

    def take() -> messages.SeedOffset:
        service.seed_offsets += 1
        # The count starts again with the server. The buffer's counters do not.
        counters = service.buffer.counters
        return messages.SeedOffset([service.seed_offsets, counters.inserted, counters.draws])

    return await service.when_ready(context, take)

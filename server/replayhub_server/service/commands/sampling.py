"""The commands that draw items."""

from msgspec.structs import replace

from replayhub.protocol import commands, messages
from replayhub.protocol.data.arrays import pack
from replayhub.protocol.errors import StorageError

from ...core.buffer import Buffer
from ...core.change import Change
from ...core.sampling.queries import Query
from ...monitoring.activity import clock
from ..buffers.buffer_service import BufferService
from ..context import Context
from ..waiting import Blocked
from .handlers import on_buffer
from .updating import apply_numbered


@on_buffer(commands.SAMPLE)
async def sample(
    service: BufferService, request: messages.Sample, context: Context
) -> messages.Rows:
    """Draw a batch of n items. Waits until it can be served."""
    query: Query

    def check() -> Blocked | None:
        nonlocal query
        if service.pause:
            return service.pause
        buffer = service.buffer
        query = buffer.reader.query(request, context.reply_limit)
        if reason := buffer.reader.lacks_items(query):
            return Blocked(reason, wanted=request.n)
        return Blocked(reason) if (reason := buffer.why_samples_wait(request.admitted)) else None

    def draw() -> messages.Rows:
        buffer = service.buffer
        planned = buffer.reader.plan_sample(query, row_views=context.takes_row_views)
        service.problem_log.check_sample(buffer.contents, query, planned.rows)
        rows = service.commit_for(context, "sample", planned.change, planned.rows)
        context.after_encoding = planned.release
        service.on_loop(service.activity.age_tracker.sampled, rows.ids.data, clock())
        if buffer.contents.config.shard:
            rows.standing = buffer.reader.shard_stats(query)
            if buffer.contents.delivery.traits.consumes:
                rows.fill = service.shard_fill()
        return rows

    def check_key() -> str:
        return repr(replace(request, beta=None, riders=()))

    # A sample that consumes must have its values first: a failed read then loses nothing.
    act, loaded = draw, service.values and service.loaded
    if loaded and not loaded.contents.delivery.traits.consumes:
        act = service.deferring(context, draw)
    unsaved = None
    try:
        await apply_numbered(service, request.riders, context)
    except StorageError as error:  # A full disk does not stop sampling.
        unsaved = str(error)
    rows = service.recall(context, "sample", messages.Rows) or await service.queues.serve(
        service.samples, context, check, act, check_key=check_key
    )
    rows.unsaved = unsaved
    return rows


@on_buffer(commands.EPOCH)
async def epoch(
    service: BufferService, request: messages.RowShape, context: Context
) -> messages.IdsReply:
    """List the live ids, or the starts of windows, in a new random order, to be read with get."""

    def plan(buffer: Buffer) -> tuple[Change, messages.IdsReply]:
        query = buffer.reader.shaped_query(request, context.reply_limit)
        change, order = buffer.reader.plan_epoch(query.window if query else None)
        problems = service.problem_log.check_query(buffer.contents, query) if query else ()
        return change, messages.IdsReply(pack(order), problems, buffer.config.group_size or 1)

    return await service.change_once(context, commands.EPOCH, plan)

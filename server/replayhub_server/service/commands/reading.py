"""The commands that read or list items without counting them as sampled."""

from replayhub.protocol import commands, messages
from replayhub.protocol.data.arrays import pack

from ...monitoring.activity import clock
from ..buffers.buffer_service import BufferService
from ..context import Context
from .arguments import read_ids
from .handlers import on_buffer


@on_buffer(commands.GET)
async def get(service: BufferService, request: messages.Get, context: Context) -> messages.Rows:
    """Read items by id, without counting them as sampled."""

    def read() -> messages.Rows:
        ids, coded = read_ids(request.ids).reshape(-1), request.coded_frames
        buffer, log = service.buffer, service.problem_log
        if query := buffer.reader.shaped_query(request, context.reply_limit):
            rows = buffer.reader.get_shaped(ids, query, skip_invalid=request.skip_invalid)
            log.check_sample(buffer.contents, query, rows)
        else:
            rows = buffer.reader.get(
                ids, request.fields, coded_frames=coded, reply_limit=context.reply_limit
            )
        rows.problems += log.check_ids(buffer.contents, ids, rows.ids.shape[0], rows.stale)
        service.activity.read_at = clock()
        return rows

    return await service.when_ready(context, service.deferring(context, read))


@on_buffer(commands.GET_EPISODES)
async def get_episodes(
    service: BufferService, request: messages.GetEpisodes, context: Context
) -> messages.Rows:
    """Read the episodes that start at the first few of these ids, without sampling them."""

    def read() -> messages.Rows:
        ids, coded = read_ids(request.ids).reshape(-1), request.coded_frames
        service.activity.read_at = clock()
        return service.buffer.reader.get_episodes(
            ids, request.fields, coded_frames=coded, reply_limit=context.reply_limit
        )

    return await service.when_ready(context, service.deferring(context, read))


@on_buffer(commands.SIZE)
async def size(
    service: BufferService, request: messages.Request, context: Context
) -> messages.Size:
    """Count the live items."""
    return messages.Size(await service.when_ready(context, lambda: service.buffer.size))


@on_buffer(commands.IDS)
async def live_ids(
    service: BufferService, request: messages.Request, context: Context
) -> messages.IdsReply:
    """List the live ids, oldest first."""
    return messages.IdsReply(pack(await service.when_ready(context, lambda: service.buffer.ids())))


@on_buffer(commands.EPISODE_STARTS)
async def episode_starts(
    service: BufferService, request: messages.Request, context: Context
) -> messages.IdsReply:
    """List the id of the first step of each whole episode, oldest first."""

    def read() -> messages.IdsReply:
        starts = pack(service.buffer.reader.episode_starts())
        return messages.IdsReply(
            starts, service.problem_log.check_episodes(service.buffer.contents)
        )

    return await service.when_ready(context, read)


@on_buffer(commands.WALK)
async def walk(service: BufferService, request: messages.Walk, context: Context) -> messages.Walked:
    """List a page of the live ids, with each episode's steps together and its ends marked."""
    return await service.when_ready(context, lambda: service.buffer.walk_page(request))

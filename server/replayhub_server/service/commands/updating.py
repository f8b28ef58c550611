"""The commands that change or remove items by id."""

import asyncio
import functools

from replayhub.protocol import commands, messages
from replayhub.protocol.data.leaves import unpack_values
from replayhub.protocol.errors import InvalidRequestError, ReplayHubError

from ...core.buffer import Buffer
from ...core.change import Change
from ...core.idempotency import CachedReply
from ...core.storing.costs import need_to_update
from ..buffers.buffer_service import BufferService
from ..context import Context
from .arguments import read_ids, read_priorities
from .handlers import on_buffer

# Each update of a larger request may be small, but together they would hold up other calls.
_LONG_RIDE_BYTES = 1 << 20
# The priorities in a request of this size take neither a thread nor memory worth charging.
_LIGHT_BYTES = 32 << 10


@on_buffer(commands.UPDATE_PRIORITIES)
async def update_priorities(
    service: BufferService, request: messages.UpdatePriorities, context: Context
) -> messages.Applied:
    """Set priorities. Ids that are gone count as stale."""
    command = commands.UPDATE_PRIORITIES
    if not _may_skip_queue(service, context):
        return await service.change_once(
            context, command, lambda _: _plan_priorities(service, request)
        )
    applied = service.recall(context, command.verb, messages.Applied)
    if applied is None:
        applied = service.commit_for(context, command.verb, *_plan_priorities(service, request))
        service.queues.wake()
    return applied


@on_buffer(commands.UPDATE)
async def update(
    service: BufferService, request: messages.Update, context: Context
) -> messages.Applied:
    """Rewrite some fields of some items."""
    return await service.change_once(
        context, commands.UPDATE, lambda _: _plan_update(service, request), writes_rows=True
    )


@on_buffer(commands.DELETE)
async def delete(
    service: BufferService, request: messages.Delete, context: Context
) -> messages.Applied:
    """Remove items."""

    def plan(buffer: Buffer) -> tuple[Change, messages.Applied]:
        ids = read_ids(request.ids).reshape(-1)
        change, result = buffer.plan_delete(ids)
        log = service.problem_log
        result.problems = log.check_ids(buffer.contents, ids, result.applied, result.stale)
        return change, result

    applied = await service.change_once(context, commands.DELETE, plan)
    applied.fill = service.shard_fill()
    return applied


@on_buffer(commands.REPORT)
async def report(
    service: BufferService, request: messages.Report, context: Context
) -> messages.Empty:
    """List a problem that the client has found among the buffer's problems."""
    service.problem_log.report(request)
    return messages.Empty()


@on_buffer(commands.APPLY_UPDATES)
async def apply_updates(
    service: BufferService, request: messages.Ride, context: Context
) -> messages.Ridden:
    """Apply numbered updates, as a sample request does before it draws."""
    await apply_numbered(service, request.riders, context)
    return messages.Ridden(service.problem_log.of_updates(request.riders))


async def apply_numbered(
    service: BufferService, updates: messages.Riders, context: Context
) -> None:
    """A learner repeats each update until it is acknowledged, which keeps them in order."""
    for update in updates:
        if service.idempotency_log.has_seen(update):
            pass
        elif update.update is None and _may_skip_queue(service, context):
            _apply_numbered(service, update)
            service.queues.wake()
        else:
            apply = functools.partial(_apply_unless_seen, service, update)
            await service.when_ready(context, apply, writes_rows=update.update is not None)
            if context.request_bytes > _LONG_RIDE_BYTES:
                await asyncio.sleep(0)
        context.changed = True


def _may_skip_queue(service: BufferService, context: Context) -> bool:
    """For a request's priorities. The queue would slow each step of a learner."""
    return context.request_bytes < _LIGHT_BYTES and not (
        service.pause or service.queues.worker.busy or context.superseded
    )


def _apply_unless_seen(service: BufferService, update: messages.Rider) -> None:
    """Another request may have brought it while this one waited."""
    if not service.idempotency_log.has_seen(update):
        _apply_numbered(service, update)


def _apply_numbered(service: BufferService, update: messages.Rider) -> None:
    reply = CachedReply(update.channel, update.sequence, "ride", b"")
    try:
        service.commit(_plan_numbered(service, update), reply)
    except ReplayHubError as error:
        error._rider = update.sequence
        raise


def _plan_numbered(service: BufferService, update: messages.Rider) -> Change:
    if update.update_priorities is not None and update.update is None:
        return _plan_priorities(service, update.update_priorities, update.channel)[0]
    if update.update is not None and update.update_priorities is None:
        return _plan_update(service, update.update, update.channel)[0]
    raise InvalidRequestError("a rider needs exactly one of update_priorities and update")


def _plan_priorities(
    service: BufferService, request: messages.UpdatePriorities, channel: str | None = None
) -> tuple[Change, messages.Applied]:
    buffer, ids = service.buffer, read_ids(request.ids)
    plan = buffer.plan_priorities(ids.reshape(-1), read_priorities(request.priorities, ids.shape))
    service.problem_log.check_update(buffer.contents, ids, plan[1], channel)
    return plan


def _plan_update(
    service: BufferService, request: messages.Update, channel: str | None = None
) -> tuple[Change, messages.Applied]:
    buffer, ids = service.buffer, read_ids(request.ids)
    need_to_update(ids.size, request.fields, buffer.contents)
    plan = buffer.plan_update(ids, unpack_values(request.fields))
    service.problem_log.check_update(buffer.contents, ids, plan[1], channel)
    return plan

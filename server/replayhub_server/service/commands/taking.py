"""The commands that hold items until the caller is done with them: leases and steps."""

import contextlib

from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol import commands, messages, rollouts
from replayhub.protocol.errors import ReplayHubError, StorageError

from ...core import scratch
from ...core.rollouts.drop_log import key_bytes
from ...core.taking.leases import TakeQuery
from ...monitoring.activity import clock
from ..buffers.buffer_service import BufferService
from ..context import Context
from ..waiting import Blocked
from .handlers import on_buffer
from .room import refuse_step_without_bytes
from .updating import apply_numbered

_BYTES_PER_DROP = 128


class _TakeOutcome(Struct):
    """What is kept for a retry. The lease itself has the rows."""

    lease: str


@on_buffer(commands.TAKE)
async def take(service: BufferService, request: rollouts.Take, context: Context) -> messages.Rows:
    """Lease n groups or items, or items that lack a late field. Waits until it can be served."""
    checked: TakeQuery
    name = request.name

    def check() -> Blocked | None:
        nonlocal checked
        if service.pause:
            return service.pause
        buffer = service.buffer
        checked = buffer.leases.query(request, context.reply_limit)
        if name in buffer.contents.holds.leases:
            return None
        reason = buffer.leases.lacks_items(checked)
        if request.missing is not None:
            return Blocked(reason) if reason else None
        if reason:
            return Blocked(reason, wanted=checked.query.options.n)
        return Blocked(reason) if (reason := buffer.why_samples_wait(request.admitted)) else None

    def act() -> messages.Rows:
        buffer = service.buffer
        if name and buffer.contents.holds.renew(name):
            context.changed = True
            return buffer.leases.read(checked, buffer.contents.holds.leases[name])
        outcome = _TakeOutcome(name or "{:x}-{}".format(*service.next_revision()))
        change, rows = buffer.leases.plan_take(checked, outcome.lease)
        service.commit_for(context, "take", change, outcome)
        if request.missing is None:
            service.on_loop(service.activity.age_tracker.sampled, rows.ids.data, clock())
        return rows

    def check_key() -> str:
        return repr(replace(request, beta=None, riders=(), name=None))

    unsaved, give = None, service.deferring(context, act)
    try:
        await apply_numbered(service, request.riders, context)
    except StorageError as error:
        unsaved = str(error)
    if earlier := service.recall(context, "take", _TakeOutcome):
        name = earlier.lease
    if service.loaded and name in service.loaded.contents.holds.leases:
        # It needs no items, so it does not wait behind those who do.
        rows = await service.queues.serve(service.late, context, check, give)
    else:
        queue = service.samples if request.missing is None else service.late
        rows = await service.queues.serve(queue, context, check, give, check_key=check_key)
    if context.reads and service.values:
        try:
            await service.values.read(context)
        except StorageError:
            # An error tells the caller that it holds nothing. A retry has the lease to itself.
            with contextlib.suppress(ReplayHubError):
                await _give_back(service, rows, context)
            raise
    rows.unsaved = unsaved
    return rows


async def _give_back(service: BufferService, rows: messages.Rows, context: Context) -> None:
    def release() -> None:
        assert rows.lease is not None
        service.commit(service.buffer.leases.plan_release(rows.lease, unseen=True))

    await service.when_ready(context, release)


@on_buffer(commands.ACK)
async def ack(service: BufferService, request: rollouts.Ack, context: Context) -> rollouts.Acked:
    """End a lease, and consume the items that it drew."""
    await service.change_once(
        context, commands.ACK, lambda b: (b.leases.plan_ack(request.lease), rollouts.Acked())
    )
    return rollouts.Acked(service.shard_fill())


@on_buffer(commands.RELEASE)
async def release(
    service: BufferService, request: rollouts.Release, context: Context
) -> messages.Empty:
    """End a lease, and put its items back."""
    name, unseen = request.lease, request.unseen
    return await service.change_once(
        context,
        commands.RELEASE,
        lambda buffer: (buffer.leases.plan_release(name, unseen=unseen), messages.Empty()),
    )


@on_buffer(commands.RENEW)
async def renew(
    service: BufferService, request: rollouts.Renew, context: Context
) -> rollouts.Renewed:
    """Start the time of these leases again."""
    # It never waits: a lease could run out meanwhile, or the client's leases of other buffers.
    if service.pause and service.loaded is None:
        return rollouts.Renewed([])  # Their time starts again once the buffer is loaded.
    holds = service.buffer.contents.holds
    ended = [name for name in request.leases if not holds.renew(name)]
    return rollouts.Renewed([] if service.pause else ended)


@on_buffer(commands.TAKE_STEP)
async def take_step(
    service: BufferService, request: rollouts.TakeStep, context: Context
) -> messages.Rows:
    """Give a rank its share of a training step. Waits until the step can be fixed."""

    def check() -> Blocked | None:
        if service.pause:
            return service.pause
        if (reason := service.buffer.steps.lacks_items(request)) is None:
            return None
        refuse_step_without_bytes(service, request.step, request.n)
        return Blocked(reason, wanted=request.n)

    def act() -> messages.Rows:
        change, rows = service.buffer.steps.plan_take(request, context.reply_limit)
        if change is not None:
            service.commit(change)
            service.on_loop(service.activity.age_tracker.sampled, rows.ids.data, clock())
        # Also where another rank fixed it: no share may leave before the step is durable.
        context.changed = True
        return rows

    return await service.queues.serve(
        service.steps, context, check, service.deferring(context, act)
    )


@on_buffer(commands.COMMIT_STEP)
async def commit_step(
    service: BufferService, request: rollouts.CommitStep, context: Context
) -> messages.Empty:
    """Consume the items of the steps up to this one."""
    return await service.change_once(
        context,
        commands.COMMIT_STEP,
        lambda buffer: (buffer.steps.plan_commit(request.step), messages.Empty()),
    )


@on_buffer(commands.DROPPED)
async def dropped(
    service: BufferService, request: rollouts.ListDrops, context: Context
) -> rollouts.Drops:
    """List the latest drops, oldest first."""

    def read() -> rollouts.Drops:
        log = service.buffer.contents.drop_log
        drops = log.after(request.after)
        scratch.need(_BYTES_PER_DROP * len(drops) + sum(map(key_bytes, drops)))
        return rollouts.Drops(drops, log.now() if log.by_clock else 0)

    return await service.when_ready(context, read)

"""What the SDK asks shards in order to hold the whole buffer to its limiter."""

from msgspec.structs import replace

from replayhub.protocol import commands, limiter, messages
from replayhub.protocol.errors import InvalidRequestError, WaitTimeoutError

from ...core.change import Change
from ...monitoring.words import printable
from ..buffers.buffer_service import BufferService
from ..context import Context
from ..errors import ClientLeftError
from ..waiting import Blocked
from .handlers import on_buffer


def _number(service: BufferService) -> int:
    if (shard := service.buffer.config.shard) is None:
        raise InvalidRequestError(f"buffer {service.name!r} is no shard, and applies its limiter")
    return shard.number


def _balance(service: BufferService, last: limiter.ShardBalance | None) -> limiter.ShardBalance:
    own = service.own_balance.read(service.buffer, _number(service))
    # A restore takes all shards back, and is meant to.
    if not service.undone and (correction := service.own_balance.correction(own, last)):
        counters = service.buffer.counters
        origin = counters.limiter_origin - correction
        service.commit(Change(replace(counters, limiter_origin=origin), persistent=False))
        return replace(own, balance=own.balance + correction)
    return own


@on_buffer(commands.READ_BALANCE)
async def read_balance(
    service: BufferService, request: limiter.ReadBalance, context: Context
) -> limiter.ShardBalance:
    """Tell a shard's part of the limiter's balance."""
    return await service.when_ready(context, lambda: _balance(service, request.last))


@on_buffer(commands.JOIN_LINE)
async def join_line(
    service: BufferService, request: limiter.JoinLine, context: Context
) -> limiter.Place:
    """Take a place among the calls that the limiter lets pass. A wait ends without an error."""
    lines, stores = service.limiter_lines, request.side == "store"
    blocked, context.waited = Blocked(printable(request.reason)), request.seconds

    def is_wanted() -> bool:
        if not (stores and lines.is_first(request)):
            return False
        return any(w.blocked and w.blocked.wanted for w in service.shard_waits.waiters)

    def check() -> Blocked | None:
        if service.pause or request.excess <= 0:
            return service.pause
        return None if lines.may_have_changed(request, service.buffer) or is_wanted() else blocked

    def join() -> limiter.Place:
        number = _number(service)
        own = _balance(service, next((one for one in request.known if one.number == number), None))
        place = lines.join(request, service.buffer, own)
        place.wanted = is_wanted()
        return place

    queue = service.shard_stores if stores else service.shard_waits
    timeout = min(context.timeout, limiter.TICKET_SECONDS / 2)
    try:
        return await service.queues.serve(queue, context, check, join, timeout)
    except WaitTimeoutError:
        return await service.when_ready(context, join)
    except ClientLeftError:
        lines.leave(request, used=False)
        service.queues.wake()
        raise


@on_buffer(commands.LEAVE_LINE)
async def leave_line(
    service: BufferService, request: limiter.LeaveLine, context: Context
) -> messages.Empty:
    """Give up a place among the calls that the limiter lets pass."""
    await service.when_ready(
        context, lambda: service.limiter_lines.leave(request, used=request.used)
    )
    return messages.Empty()

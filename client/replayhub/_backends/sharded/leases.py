"""Ends and renews a lease on the shards that gave its rows.

Each of them has a lease of the same name. The whole lease's name adds their id prefixes to it, so a
process that got the batch by pickle knows where to send its ack. The part of a shard that has been
replaced is left out: its items are gone, and can reach nobody else.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from ..._transport.requests import decode
from ...protocol import commands, messages, rollouts
from ...protocol.commands import Command
from ...protocol.errors import ConflictError, ReplayHubError, ServerUnavailableError
from ...protocol.interrupts import unless_interrupt
from ..unfinished import CallState
from .servers import wait_for_any
from .state.remote_shard import RemoteShard, ShardReplacedError
from .state.shard_map import ShardMap


def whole_name(name: str, shards: Iterable[RemoteShard]) -> str:
    return ".".join([name, *(str(shard.id_prefix) for shard in shards)])


def part_names(lease: str) -> dict[int, str]:
    """By id prefix, the whole name of a lease that has only that shard's part."""
    name, *numbers = lease.split(".")
    return {int(number): f"{name}.{number}" for number in numbers}


def _holders(shard_map: ShardMap, lease: str) -> tuple[str, list[RemoteShard]]:
    holders = [shard_map.holder(prefix) for prefix in part_names(lease)]
    # Only then, so that a silent shard holds up no other's leases.
    if any(shard.server.lost for shard in holders if shard is not None):
        shard_map.check_if_due()
    return lease.partition(".")[0], [s for s in holders if s is not None and not s.server.replaced]


def renew(
    shard_map: ShardMap,
    command: Command[rollouts.Renew, rollouts.Renewed],
    request: rollouts.Renew,
) -> rollouts.Renewed:
    """A lease has ended once any part has. Lost shards are left out."""
    whole: dict[str, str] = {}
    parts: dict[RemoteShard, rollouts.Renew] = {}
    for lease in request.leases:
        name, shards = _holders(shard_map, lease)
        whole[name] = lease
        for shard in shards:
            parts.setdefault(shard, rollouts.Renew([])).leases.append(name)
    replies = shard_map.ask(command, parts, every=False).values()
    return rollouts.Renewed(list({whole[name] for reply in replies for name in reply.ended}))


def release(
    shard_map: ShardMap,
    command: Command[rollouts.Release, messages.Empty],
    request: rollouts.Release,
) -> messages.Empty:
    """A lost shard does not hold up the others' items. The caller tries again later."""
    name, shards = _holders(shard_map, request.lease)
    answered = shard_map.ask(
        command, dict.fromkeys(shards, replace(request, lease=name)), every=False
    )
    if lost := [s.server.url for s in shards if s not in answered and not s.server.replaced]:
        raise ServerUnavailableError(
            f"a part of the batch from {shard_map.name!r} is not released yet, because the shard "
            f"at {' and '.join(lost)} does not answer"
        )
    return messages.Empty()


def ack(shard_map: ShardMap, request: rollouts.Ack, call: CallState) -> None:
    """It goes on with `call`, whose parts are the acks to the shards."""
    while True:
        try:
            return _ack(shard_map, request, call)
        except unless_interrupt(ShardReplacedError):
            continue


def _ack(shard_map: ShardMap, request: rollouts.Ack, call: CallState) -> None:
    name, shards = _holders(shard_map, request.lease)
    if not call.parts:
        if len(shards) > 1:
            _require_every_part(shard_map, request.lease)
        call.parts = tuple((s, CallState(transport=s.server.transport)) for s in shards)
    parts: list[tuple[RemoteShard, CallState]] = [p for p in call.parts if not p[0].server.replaced]
    for shard, part in parts:
        if part.result is None and part.channel is None:
            wait_for_any([shard.server])
            message = shard.endpoint.request(commands.ACK, rollouts.Ack(name))
            part.channel = channel = shard.server.prepare(message)
            channel.send()
    for shard, part in parts:
        _finish_ack(shard_map, shard, part)
    if ended := [shard.server.url for shard, part in parts if part.result == "ended"]:
        acked = "; the other shards' items were acked" if len(ended) < len(parts) else ""
        raise _has_ended(shard_map, ended, acked)


def _finish_ack(shard_map: ShardMap, shard: RemoteShard, part: CallState) -> None:
    try:
        if part.result is None and part.channel is not None:
            shard.note_change(decode(shard.server.finish(part.channel, None), rollouts.Acked).fill)
            part.result = "acked"
    except unless_interrupt(ConflictError):
        part.result = "ended"
    except unless_interrupt(ReplayHubError) as error:
        part.pause()
        raise shard_map.error_from(shard, error) from None
    part.release()


def _require_every_part(shard_map: ShardMap, lease: str) -> None:
    """So that a batch is acked whole or not at all. Renewing also gives the acks time to arrive."""
    name, shards = _holders(shard_map, lease)
    replies = shard_map.ask(
        commands.RENEW, dict.fromkeys(shards, rollouts.Renew([name])), every=True
    )
    if ended := [shard.server.url for shard, reply in replies.items() if reply.ended]:
        shard_map.ask(commands.RELEASE, dict.fromkeys(shards, rollouts.Release(name)), every=False)
        raise _has_ended(shard_map, ended, "; none of its items was acked")


def _has_ended(shard_map: ShardMap, urls: list[str], outcome: str) -> ConflictError:
    return ConflictError(
        f"the lease of this batch from {shard_map.name!r} has ended on the shard at "
        f"{' and '.join(urls)}, so its items may have gone to someone else: it ran out without a "
        "renewal, was acked or released before, or was lost in a clear, a restore or a "
        f"crash{outcome}"
    )

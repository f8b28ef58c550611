"""Puts an empty shard in the place of one that is gone, and tells of shards that have moved.

A replacement has three steps. The new server gets an empty shard, which nobody uses yet. One of the
other shards saves the change, and so decides it. Clients then carry it to the rest.
"""

import os

import msgspec
from msgspec.structs import replace

from ...._transport.requests import create_request, info_request
from ....protocol import commands, messages
from ....protocol.errors import (
    BufferNotFoundError,
    ConflictError,
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    StorageError,
    on_shard,
    show,
)
from ....protocol.interrupts import unless_interrupt
from ....protocol.members import Member, Members, Replacement
from ..servers import ShardServer, call_each, wait_for_any
from .remote_shard import RemoteShard
from .shard_map import TRUST_SECONDS, ShardMap


def replace_shard(shard_map: ShardMap, old_url: object, new_url: object) -> Replacement:
    servers = shard_map.server_list
    old_at, new_at = servers.normalize(old_url), servers.normalize(new_url)
    if not shard_map.can_change:
        raise InvalidRequestError(
            f"a server of buffer {shard_map.name!r} is older than this SDK, and cannot take part "
            "in replacing a shard: upgrade the servers"
        )
    for shard in shard_map.shards:
        if shard.server.shared.lost:
            shard.server.shared.answers()
    shard_map.check_members()
    old = next((s for s in shard_map.shards if old_at in (s.server.url, s.member.url)), None)
    if old is None or (old_at == new_at and old.member.generation and _where_alive(shard_map, old)):
        key = _earlier_replacement(shard_map, old_at, new_at)
    else:
        key = old.number, old.member.generation
        _replace(shard_map, old, servers.at(new_at, probe=True))
    # By now each busy client has followed, and has said what it last saw of the old shard. Any
    # other will ask before its next call.
    servers.context.waiting.sleep(TRUST_SECONDS)
    shard_map.check_members()
    return shard_map.known().replacements(shard_map.plan.urls)[key]


def _earlier_replacement(shard_map: ShardMap, old_url: str, new_url: str) -> tuple[int, int]:
    """For a call that is repeated."""
    done = shard_map.members.replacements(shard_map.plan.urls)
    former = {(*shard.member.identity[:2], shard.server.url) for shard in shard_map.instances()}
    for key, replacement in sorted(done.items(), reverse=True):
        if old_url == replacement.old_url or (*key, old_url) in former:
            if new_url == replacement.new_url:
                return key
            raise ConflictError(
                f"the shard of buffer {shard_map.name!r} at {old_url} has already been replaced, "
                f"by the one at {show(replacement.new_url)}"
            )
    urls = ", ".join(show(shard.server.url) for shard in shard_map.shards)
    raise InvalidRequestError(
        f"{old_url} is not a shard of buffer {shard_map.name!r}, whose shards are at {urls}"
    )


def _where_alive(shard_map: ShardMap, shard: RemoteShard) -> str | None:
    """The url at which it has its data. This client's own way to it may be all that is broken."""
    if _holds_its_data(shard, shard.server.shared):
        return shard.server.url
    servers, url = shard_map.server_list, shard.member.url
    if url != shard.server.url and servers.may_follow(url):
        return url if _holds_its_data(shard, servers.at(url, probe=True)) else None
    return None


def _holds_its_data(shard: RemoteShard, server: ShardServer) -> bool:
    request = shard.endpoint.request(commands.SIZE, messages.Request())
    if server.lost:
        return False
    (outcome,) = call_each([(server, request)])
    # With a StorageError, none of its files can be read.
    return not isinstance(outcome, ServerUnavailableError | BufferNotFoundError | StorageError)


def _replace(shard_map: ShardMap, old: RemoteShard, new: ShardServer) -> None:
    _refuse_if_alive(shard_map, old)
    others = [shard for shard in shard_map.shards if shard is not old]
    made = _make_shard(shard_map, old, new, _template(shard_map, others))
    proposal = Member(old.number, made.generation, made.instance, 0, new.url)
    # Making the shard may have taken long.
    _refuse_if_alive(shard_map, old)
    # The first that answers, so that it decides between callers who come at once.
    decider = _live(others)[0]
    request = {decider: messages.TellMembers(shard_map.known(), proposal)}
    shard_map.learn(shard_map.ask(commands.TELL_MEMBERS, request, every=True)[decider])
    shard_map.check_members()
    if (winner := shard_map.shards[old.number].member).identity != proposal.identity:
        _delete_unused(shard_map.name, new, proposal, winner)
        raise ConflictError(
            f"the shard of buffer {shard_map.name!r} at {old.server.url} has already been "
            f"replaced, by the one at {show(winner.url)}"
        )


def _delete_unused(name: str, server: ShardServer, proposal: Member, winner: Member) -> None:
    if proposal.url != winner.url:
        try:
            server.transport.delete_buffer(name)
        except unless_interrupt(BufferNotFoundError):
            return


def _refuse_if_alive(shard_map: ShardMap, old: RemoteShard) -> None:
    if url := _where_alive(shard_map, old):
        raise ConflictError(
            f"the shard of buffer {shard_map.name!r} at {url} is alive and has its "
            "data, which replacing it would lose: stop its server first if you mean that"
        )


def _live(shards: list[RemoteShard]) -> list[RemoteShard]:
    while not (live := [shard for shard in shards if not shard.server.lost]):
        wait_for_any([shard.server for shard in shards])
    return live


def _template(shard_map: ShardMap, others: list[RemoteShard]) -> messages.ShardTemplate:
    """A shard may lack the schema, after a crash or if it was lost when that was set."""
    while True:
        asked = dict.fromkeys(_live(others), messages.Request())
        if templates := shard_map.ask(commands.SHARD_TEMPLATE, asked, every=False).values():
            return max(templates, key=lambda own: len(own.schema or ()))


def _make_shard(
    shard_map: ShardMap, old: RemoteShard, new: ShardServer, template: messages.ShardTemplate
) -> messages.Shard:
    """Or find the one that an earlier or a simultaneous call has made."""
    name = shard_map.name
    plan = replace(
        shard_map.plan,
        number=old.number,
        generation=old.member.generation + 1,
        instance=os.urandom(8).hex(),
    )
    options = template.options | {
        "shard": msgspec.to_builtins(plan),
        "schema": msgspec.to_builtins(template.schema),
        "inheritance": template.inheritance,
    }
    try:
        try:
            info = new.transport.call(create_request(name, options, exist_ok=False))
        except unless_interrupt(ConflictError):
            info = new.transport.call(info_request(name))
    except unless_interrupt(ReplayHubError) as error:
        raise on_shard(new.url, error) from None
    made = info.shard
    if made is not None and old.is_described_by(info) and _holds_its_data(old, new):
        raise ConflictError(
            f"the server at {new.url} has that very shard of buffer {name!r}, with its data, so "
            f"nothing needs replacing: give clients that url in place of {old.server.url}"
        )
    if made is None or replace(made, instance=plan.instance) != plan:
        is_own = made is not None and made.group == plan.group
        what = f"shard {made.number} of this buffer" if made and is_own else "another of that name"
        raise ConflictError(
            f"the server at {new.url} already holds buffer {name!r}, as {what}: a replacement "
            "needs a server without it"
        )
    if info.config != template.options or (info.schema and info.schema != template.schema):
        raise ConflictError(
            f"the server at {new.url} already holds buffer {name!r}, from a replacement that was "
            "never finished and has other options or fields: delete the buffer on that server alone"
        )
    return made


def announce_moves(shard_map: ShardMap) -> None:
    """Tell the shards of each that this client has found, with its data, at another url."""
    moves = tuple(
        replace(shard.member, moves=shard.member.moves + 1, url=shard.server.url)
        for shard in shard_map.shards
        if shard.server.url != shard.member.url and not shard.server.lost
    )
    if moves:
        shard_map.learn(Members(moves))
        shard_map.ask_live(commands.TELL_MEMBERS, messages.TellMembers(shard_map.known()))

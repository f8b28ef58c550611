"""A set is one snapshot of each shard, matched by a shared tag."""

import os

from msgspec.structs import replace

from ...protocol import commands, messages
from ...protocol.errors import InvalidRequestError, show, suggest
from ...protocol.messages import SnapshotEntry
from ...protocol.snapshot_names import NEWEST
from .infos import tag_of, whole_snapshot
from .state.remote_shard import RemoteShard
from .state.shard_map import ShardMap

_Set = dict[RemoteShard, SnapshotEntry]


def _listed(shard_map: ShardMap) -> dict[RemoteShard, list[SnapshotEntry]]:
    replies = shard_map.ask_all(commands.SNAPSHOTS, messages.Request())
    return {shard: reply.snapshots for shard, reply in replies.items()}


def _sets(shard_map: ShardMap) -> dict[str, _Set]:
    """What can be restored, by name, oldest first. Of whole sets with one name, the newest."""
    lists = _listed(shard_map)
    by_tag = {shard: {tag_of(entry): entry for entry in saved} for shard, saved in lists.items()}
    tags = [tag for tag in by_tag[shard_map.shards[0]] if tag]
    whole = [
        {shard: own[tag] for shard, own in by_tag.items()}
        for tag in tags
        if all(tag in own for own in by_tag.values())
    ]
    if all(lists.values()):
        whole.append({shard: saved[-1] for shard, saved in lists.items()})
    found: dict[str, _Set] = {}
    for parts in whole:
        found.pop(name := whole_snapshot(list(parts.values())).name, None)
        found[name] = parts
    return found


def save(shard_map: ShardMap, request: messages.TakeSnapshot) -> SnapshotEntry:
    """An earlier set of the same name stays until every shard has its part of this one."""
    before = _listed(shard_map)
    entries = shard_map.ask_all(commands.SNAPSHOT, replace(request, tag=os.urandom(4).hex()))
    for shard, saved in before.items():
        for entry in saved:
            if entry.file and entry.name == request.name:
                part = {shard: messages.DeleteSnapshot(entry.file, missing_ok=True)}
                shard_map.ask(commands.DELETE_SNAPSHOT, part, every=True)
    return whole_snapshot(list(entries.values()))


def listing(shard_map: ShardMap) -> messages.SnapshotList:
    sets = _sets(shard_map).values()
    return messages.SnapshotList([whole_snapshot(list(parts.values())) for parts in sets])


def names(shard_map: ShardMap) -> list[str]:
    """Also of the sets that are not whole, such as those from before a replacement."""
    entries = [entry for saved in _listed(shard_map).values() for entry in saved]
    return sorted({whole_snapshot([entry]).name for entry in entries})


def choose(shard_map: ShardMap, wanted: str | None) -> _Set:
    """By default the newest."""
    saved = _sets(shard_map)
    name = next(reversed(saved), "") if wanted is None else wanted
    if name not in saved:
        which = f"named {show(name)}{suggest(str(name), saved)}" if name else "to restore"
        message = f"buffer {shard_map.name!r} has no snapshot {which} on every shard"
        if any(shard.member.generation for shard in shard_map.shards):
            message += "; those from before a shard was replaced cannot be restored"
        raise InvalidRequestError(message)
    return saved[name]


def delete(shard_map: ShardMap, request: messages.DeleteSnapshot) -> None:
    """Also the parts of sets that are not whole."""
    if request.name == NEWEST:
        raise InvalidRequestError(
            f"{NEWEST!r} cannot be deleted: it stands for the snapshot that each shard of buffer "
            f"{shard_map.name!r} would load at its next start"
        )
    shard_map.require_all()
    shard_map.ask_all(commands.DELETE_SNAPSHOT, request)

"""Several shards' infos and snapshots, as one buffer's."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from ..._results import plain_rollouts
from ...protocol import members
from ...protocol.limits import RECENT_EPISODES
from ...protocol.messages import Info, RolloutInfo, SnapshotEntry, Versions
from ...protocol.problems import ENDLESS, merge
from ...protocol.snapshot_names import NEWEST, set_name
from .servers import Server

_Key = TypeVar("_Key")
_Server = TypeVar("_Server", bound=Server)

_SUMMED = (
    *("size", "memory_bytes", "raw_bytes", "stored_bytes", "inserted", "sampled", "evicted"),
    *("deleted", "consumed", "priority_updates", "stale_updates", "episodes", "episodes_ended"),
    *("dropped_items", "disk_bytes"),
)
_SUMMED_ROLLOUTS = ("open_groups", "unscored_groups", "ready_groups", "leases", "leased_items")


def whole_info(infos: Mapping[_Server, Info], lost: Iterable[Server]) -> Info:
    parts = list(infos.values())
    # A field counts once every shard has added it.
    first = max(parts, key=lambda i: (i.schema is not None, bool(i.config), -len(i.added_fields)))
    sums = {name: sum(getattr(info, name) for info in parts) for name in _SUMMED}
    # No shard knows when the others' episodes ended, so take them in turn from the end.
    tails = [zip(i.recent_returns[::-1], i.recent_lengths[::-1], strict=True) for i in parts]
    recent = [pair for turn in itertools.zip_longest(*tails) for pair in turn if pair][
        :RECENT_EPISODES
    ]
    saved = [info.last_snapshot for info in parts if info.last_snapshot]
    problems = [f"a shard is lost, and left out: {server.lost}" for server in lost]
    faults = [f"{server.url}: {text}" for server, info in infos.items() for text in info.faults()]
    faults += _unfinished(parts)
    suspect = tuple(
        problem
        for problem in merge(first.name, (info.suspect_calls for info in parts))
        if not (problem.cause == ENDLESS and sums["episodes_ended"])
    )
    return replace(
        first,
        **sums,
        capacity=first.config.get("capacity", 0),
        compression_ratio=sums["raw_bytes"] / sums["stored_bytes"] if sums["stored_bytes"] else 1.0,
        recent_returns=[total for total, _ in reversed(recent)],
        recent_lengths=[length for _, length in reversed(recent)],
        created_at=min(info.created_at for info in parts),
        loaded_saved_at=min((i.loaded_saved_at for i in parts if i.loaded_saved_at), default=None),
        last_snapshot=whole_snapshot(saved) if len(saved) == len(parts) else None,
        waiting=[f"{s.url}: {reason}" for s, info in infos.items() for reason in info.waiting],
        problems=problems + faults + [problem.sentence for problem in suspect],
        suspect_calls=suspect,
        stand_alone=sum(info.stand_alone or 0 for info in parts),
        # That of the shard whose snapshot gives the whole its age.
        now=min(parts, key=lambda i: i.last_snapshot.created_at if i.last_snapshot else 0).now,
        shard=None,
        members=None,
        replacements=_replacements(parts),
        dropped=_add_up(info.dropped for info in parts),
        rollouts=_whole_rollouts(parts),
        # A shard that is lost may come back as an older server.
        sends_patches=all(info.sends_patches for info in parts) and not problems,
    )


def _unfinished(parts: list[Info]) -> list[str]:
    """A client that dies while it changes the shards leaves some as they were."""
    differ = {
        "configure(capacity=)": {info.config["capacity"] for info in parts if info.config},
        "add_field()": {frozenset(info.added_fields) for info in parts if info.schema},
    }
    return [
        f"a call of {call} has reached only some shards: repeat it, unless it is still running"
        for call, values in differ.items()
        if len(values) > 1
    ]


def _replacements(parts: list[Info]) -> list[members.Replacement]:
    if (shard := next((info.shard for info in parts if info.shard), None)) is None:
        return []
    own = [info for info in parts if info.shard and info.shard.group == shard.group]
    known = members.merge(info.members for info in own if info.members)
    return list(known.replacements(shard.urls).values())


def _add_up(tallies: Iterable[Mapping[_Key, int]]) -> dict[_Key, int]:
    total: Counter[_Key] = Counter()
    for tally in tallies:
        total.update(tally)
    return dict(total)


def _whole_rollouts(parts: list[Info]) -> RolloutInfo | None:
    """A lease counts once for each shard that gave it rows."""
    if not any(info.rollouts for info in parts):
        return None
    each = [info.rollouts or plain_rollouts(info.size) for info in parts]
    return replace(
        each[0],
        **{name: sum(getattr(own, name) for own in each) for name in _SUMMED_ROLLOUTS},
        missing=_add_up(own.missing for own in each),
        versions=_whole_versions(
            [own.versions for own, info in zip(each, parts, strict=True) if info.size]
        ),
    )


def _whole_versions(spreads: list[Versions | None]) -> Versions | None:
    """What one shard with items cannot tell is unknown for the whole buffer."""
    known = [spread for spread in spreads if spread is not None]
    if not known or len(known) < len(spreads):
        return None
    counted = all(spread.counts for spread in known)
    return Versions(
        min(spread.lowest for spread in known),
        max(spread.highest for spread in known),
        sorted(_add_up(dict(spread.counts) for spread in known).items()) if counted else [],
    )


def whole_snapshot(entries: list[SnapshotEntry]) -> SnapshotEntry:
    """It is as old as its oldest part."""
    tags, oldest = set(map(tag_of, entries)), min(entries, key=lambda entry: entry.created_at)
    tag = tags.pop() if len(tags) == 1 else None
    name = NEWEST if tag is None else oldest.name if oldest.file else tag
    size = sum(entry.file_bytes for entry in entries)
    return replace(oldest, name=name, file_bytes=size, file=None)


def tag_of(entry: SnapshotEntry) -> str | None:
    return set_name(entry.file or entry.name)

"""`replayhub ls` and `replayhub info`."""

import time
from collections.abc import Iterator

import msgspec

from replayhub import ServerUnavailableError
from replayhub.protocol import commands
from replayhub.protocol.data.tree import dotted
from replayhub.protocol.errors import counted, show_bytes
from replayhub.protocol.members import Members
from replayhub.protocol.messages import Info, Request, RolloutInfo, SnapshotEntry

from ..monitoring.words import duration, span
from .options import Json, Name, Token, Url, connect, existing, is_counted
from .terminal import fill, number, plain, show, show_json, table

NO_BUFFERS = "There are no buffers yet. Make one with: replayhub create NAME --capacity 100000"
_LISTED_VERSIONS = 8
_SAMPLER_OPTIONS = ("alpha", "beta", "epsilon", "stratified")


def _age(snapshot: SnapshotEntry | None, i: Info) -> str:
    """By the server's clock, which this machine's need not agree with."""
    if snapshot is None:
        return "none"
    return f"{duration((i.now or time.time()) - snapshot.created_at)} ago"


def _kind(i: Info) -> str:
    shard = f", shard {i.shard.number} of {len(i.shard.urls)}" if i.shard else ""
    return f"{i.config.get('kind', '-')}{shard}"


def _max_bytes(i: Info) -> int:
    """A shard's part of it, or 0 if there is no limit."""
    return int(i.config.get("max_bytes") or 0) // (len(i.shard.urls) if i.shard else 1)


def _full(i: Info) -> str:
    """By the limit that is nearer."""
    if (most := _max_bytes(i)) and i.stored_bytes * i.capacity > i.size * most:
        return f"{fill(i.stored_bytes, most)} of max_bytes"
    return fill(i.size, i.capacity)


def ls(url: Url = None, token: Token = None, as_json: Json = False) -> None:
    """List the buffers."""
    with connect(url, token) as client:
        infos = client._backend.infos()
    if as_json:
        return show_json(infos)
    if not infos:
        return print(NO_BUFFERS)
    headers = ("BUFFER", "KIND", ">ITEMS", ">CAPACITY", ">FULL", ">MEMORY", ">SAMPLED", "SNAPSHOT")
    rows = [
        (
            *(i.name, _kind(i), f"{i.size:,}", f"{i.capacity:,}"),
            *(_full(i), show_bytes(i.memory_bytes), f"{i.sampled:,}"),
            _age(i.last_snapshot, i),
        )
        if is_counted(i)
        else (i.name, _kind(i), *"?" * (len(headers) - 2))
        for i in infos
    ]
    problems = [plain(f"{i.name}: {problem}") for i in infos for problem in i.problems]
    return show(table(headers, rows), *problems)


def info(name: Name, url: Url = None, token: Token = None, as_json: Json = False) -> None:
    """Show a buffer's state, options, fields and snapshots."""
    # Listing the snapshots would otherwise wait a minute for a shard that is lost.
    with connect(url, token, fail_fast=True) as client:
        buffer, state = existing(client, name, or_shard=True)
        sharded = len(buffer._backend.context.urls) > 1
        snapshots, no_snapshot = None, "There is no snapshot."
        try:
            snapshots = buffer._backend.call(commands.SNAPSHOTS, Request()).snapshots
        except ServerUnavailableError as error:
            no_snapshot = plain(f"The snapshots cannot be listed: {error}")
    if as_json:
        return show_json({**msgspec.structs.asdict(state), "snapshots": snapshots})
    fields = [
        (dotted(field.path), field.dtype + ", late" * field.late, field.shape)
        for field in state.schema or ()
    ]
    saved = [(s.name, show_bytes(s.file_bytes), _age(s, state)) for s in snapshots or ()]
    no_fields = "The first write sets the fields." if is_counted(state) else "No fields are known."
    if snapshots is not None and state.config.get("durability") == "none":
        no_snapshot += " With durability=none, a restart loses the items unless you take one."
    return show(
        table(("", ""), _facts(state, sharded)),
        "",
        table(("FIELD", "DTYPE", "SHAPE"), fields) if fields else no_fields,
        "",
        table(("SNAPSHOT", ">SIZE", "SAVED"), saved) if saved else no_snapshot,
    )


def _facts(i: Info, sharded: bool) -> Iterator[tuple[str, str]]:
    yield "buffer", i.name
    if i.shard is not None:
        urls = [own.url for own in (i.members or Members()).current(i.shard.urls)]
        yield "shard", f"number {i.shard.number} of {', '.join(urls)}"
        yield "", "the counts are this shard's alone, and the options are the whole buffer's"
    for own in i.replacements:
        count = own.lost_items
        lost = "an unknown number of items" if count is None else counted(count, "item")
        yield "replaced", f"{own.old_url} by {own.new_url}, which lost {lost}"
    yield from (("problem", problem) for problem in i.problems)
    yield from (("waiting", reason) for reason in i.waiting)
    if is_counted(i):
        yield from _counts(i)
    if i.rollouts:
        yield from _rollouts(i, i.rollouts, sharded)
    unused = ["capacity", *(() if i.config and i.traits().by_mass else _SAMPLER_OPTIONS)]
    unused += [] if i.config.get("group_by") else ["group_timeout"]
    options = {key: v for key, v in i.config.items() if v is not None and key not in unused}
    yield "options", " ".join(f"{key}={value}" for key, value in options.items())


def _counts(i: Info) -> Iterator[tuple[str, str]]:
    yield "items", f"{i.size:,} of {i.capacity:,} ({fill(i.size, i.capacity)})"
    yield "values", _values(i)
    yield "memory", show_bytes(i.memory_bytes)
    yield "disk", show_bytes(i.disk_bytes)
    yield "inserted", f"{i.inserted:,}"
    yield "sampled", f"{i.sampled:,}"
    removed = f"{i.evicted:,} evicted, {i.consumed:,} consumed, {i.deleted:,} deleted"
    yield "removed", removed + (f", {i.dropped_items:,} dropped" if i.rollouts else "")
    priorities = counted(i.priority_updates, "priority", "priorities")
    yield "updates", f"{priorities} set, {counted(i.stale_updates, 'stale id')} skipped"
    yield "episodes", _episodes(i)


def _values(i: Info) -> str:
    """Their size, which is part of the memory or, for a buffer on disk, mostly of the files."""
    size = show_bytes(i.stored_bytes)
    if most := _max_bytes(i):
        size += f" of {show_bytes(most)} ({fill(i.stored_bytes, most)})"
    if (ratio := number(i.compression_ratio)) == "1":
        return size
    if i.compression_ratio < 1:
        return f"{size}, though only {show_bytes(i.raw_bytes)} as plain arrays"
    return f"{size}, compressed {ratio} to 1 from {show_bytes(i.raw_bytes)}"


def _episodes(i: Info) -> str:
    clauses = [f"{i.episodes:,} whole now, {i.episodes_ended:,} ended in all"]
    if i.recent_returns and i.has_returns is False:
        clauses.append("no returns, which need a reward field that is not late")
    elif i.recent_returns:
        clauses.append(_returns(i.recent_returns))
    if i.stand_alone:
        clauses.append(
            f"{counted(i.stand_alone, 'item stands', 'items stand')} alone, as only writer() and "
            "add_episode() store steps of episodes"
        )
    return "; ".join(clauses)


def _rollouts(i: Info, r: RolloutInfo, sharded: bool) -> Iterator[tuple[str, str]]:
    full = f"{r.unscored_groups:,} unscored, {r.ready_groups:,} ready"
    if i.config.get("group_by"):
        yield "groups", f"{r.open_groups:,} open, {full}"
    else:
        yield "progress", full
    if r.missing:
        yield (
            "missing",
            ", ".join(f"{name} in {counted(n, 'item')}" for name, n in r.missing.items()),
        )
    each = " (a lease counts once on each of its shards)" if sharded and r.leases > 1 else ""
    yield "leases", f"{r.leases:,}{each}, with {counted(r.leased_items, 'item')}"
    last = "none" if r.committed_step is None else r.committed_step
    items = counted(r.step_items, "item")
    yield "steps", f"{r.steps:,} uncommitted, with {items}; last committed: {last}"
    yield "drops", ", ".join(f"{count:,} {reason}" for reason, count in i.dropped.items())
    if r.versions:
        counts = r.versions.counts
        listed = ", ".join(f"{n:,} of {version}" for version, n in counts[-_LISTED_VERSIONS:])
        which = "items of the newest" if len(counts) > _LISTED_VERSIONS else "items"
        spread = span(r.versions.lowest, r.versions.highest)
        yield "versions", spread + (f"; {which}: {listed}" if listed else "")


def _returns(recent: list[float | None]) -> str:
    finite = [total for total in recent if total is not None]
    last = f"the last {len(recent)}" if len(recent) > 1 else "the last one"
    if not finite:
        return f"NaN or infinite return in {last}"
    mean = f"mean return {number(sum(total / len(finite) for total in finite))} in {last}"
    left_out = len(recent) - len(finite)
    return f"{mean}, apart from {left_out} NaN or infinite" if left_out else mean

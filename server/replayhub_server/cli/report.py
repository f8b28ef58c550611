"""`replayhub ls` and `replayhub info`."""

import time
from collections.abc import Iterator

import msgspec

from replayhub.protocol import commands
from replayhub.protocol.data.tree import dotted
from replayhub.protocol.errors import show_bytes
from replayhub.protocol.members import Members
from replayhub.protocol.messages import Info, Request, RolloutInfo, SnapshotEntry

from ..monitoring.words import duration, span
from .options import Json, Name, Token, Url, connect, existing, is_counted
from .terminal import fill, number, plain, show, show_json, table

NO_BUFFERS = "There are no buffers yet. Make one with: replayhub create NAME --capacity 100000"
_LISTED_VERSIONS = 8
_SAMPLER_OPTIONS = ("alpha", "beta", "epsilon", "stratified")


def _age(snapshot: SnapshotEntry | None) -> str:
    return "never" if snapshot is None else f"{duration(time.time() - snapshot.created_at)} ago"


def ls(url: Url = None, token: Token = None, as_json: Json = False) -> None:
    """List the buffers."""
    with connect(url, token) as client:
        infos = client._backend.infos()
    if as_json:
        return show_json(infos)
    if not infos:
        return print(NO_BUFFERS)
    headers = ("BUFFER", "KIND", ">ITEMS", ">CAPACITY", ">FULL", ">MEMORY", ">SAMPLED", "SAVED")
    rows = [
        (
            *(i.name, i.config.get("kind", "-"), f"{i.size:,}", f"{i.capacity:,}"),
            *(fill(i.size, i.capacity), show_bytes(i.memory_bytes), f"{i.sampled:,}"),
            _age(i.last_snapshot),
        )
        if is_counted(i)
        else (i.name, i.config.get("kind", "-"), *"?" * (len(headers) - 2))
        for i in infos
    ]
    problems = [plain(f"{i.name}: {problem}") for i in infos for problem in i.problems]
    return show(table(headers, rows), *problems)


def info(name: Name, url: Url = None, token: Token = None, as_json: Json = False) -> None:
    """Show a buffer's state, options, fields and snapshots."""
    with connect(url, token) as client:
        buffer, state = existing(client, name, or_shard=True)
        snapshots = buffer._backend.call(commands.SNAPSHOTS, Request()).snapshots
    if as_json:
        return show_json({**msgspec.structs.asdict(state), "snapshots": snapshots})
    fields = [
        (dotted(field.path), field.dtype + ", late" * field.late, field.shape)
        for field in state.schema or ()
    ]
    saved = [(s.name, show_bytes(s.file_bytes), _age(s)) for s in snapshots]
    no_fields = "The first write sets the fields." if is_counted(state) else "No fields are known."
    return show(
        table(("", ""), _facts(state)),
        "",
        table(("FIELD", "DTYPE", "SHAPE"), fields) if fields else no_fields,
        "",
        table(("SNAPSHOT", ">SIZE", "SAVED"), saved) if saved else "There is no snapshot yet.",
    )


def _facts(i: Info) -> Iterator[tuple[str, str]]:
    yield "buffer", i.name
    if i.shard is not None:
        urls = [own.url for own in (i.members or Members()).current(i.shard.urls)]
        yield "shard", f"number {i.shard.number} of {', '.join(urls)}"
    for own in i.replacements:
        lost = "an unknown number of" if own.lost_items is None else f"{own.lost_items:,}"
        yield "replaced", f"{own.old_url} by {own.new_url}, which lost {lost} items"
    yield from (("problem", problem) for problem in i.problems)
    yield from (("waiting", reason) for reason in i.waiting)
    if is_counted(i):
        yield from _counts(i)
    unused = ("capacity", *(() if i.config and i.traits().by_mass else _SAMPLER_OPTIONS))
    options = {key: v for key, v in i.config.items() if v is not None and key not in unused}
    yield "options", " ".join(f"{key}={value}" for key, value in options.items())


def _counts(i: Info) -> Iterator[tuple[str, str]]:
    yield "items", f"{i.size:,} of {i.capacity:,} ({fill(i.size, i.capacity)})"
    ratio = f", compressed {i.compression_ratio:.3g} to 1" if i.raw_bytes != i.stored_bytes else ""
    yield "memory", show_bytes(i.memory_bytes) + ratio
    yield "disk", show_bytes(i.disk_bytes)
    yield "inserted", f"{i.inserted:,}"
    yield "sampled", f"{i.sampled:,}"
    removed = f"{i.evicted:,} evicted, {i.consumed:,} consumed, {i.deleted:,} deleted"
    yield "removed", removed + (f", {i.dropped_items:,} dropped" if i.rollouts else "")
    yield "updates", f"{i.priority_updates:,} priorities set, {i.stale_updates:,} stale"
    episodes = f"{i.episodes:,} whole, {i.episodes_ended:,} ended"
    yield "episodes", episodes + _returns(i.recent_returns)
    if i.rollouts:
        yield from _rollouts(i, i.rollouts)


def _rollouts(i: Info, r: RolloutInfo) -> Iterator[tuple[str, str]]:
    full = f"{r.unscored_groups:,} unscored, {r.ready_groups:,} ready"
    if i.config.get("group_by"):
        yield "groups", f"{r.open_groups:,} open, {full}"
    else:
        yield "progress", full
    if r.missing:
        yield "missing", ", ".join(f"{name} in {n:,} items" for name, n in r.missing.items())
    yield "leases", f"{r.leases:,}, with {r.leased_items:,} items"
    last = "none" if r.committed_step is None else r.committed_step
    yield "steps", f"{r.steps:,} uncommitted, with {r.step_items:,} items; last committed: {last}"
    yield "drops", ", ".join(f"{count:,} {reason}" for reason, count in i.dropped.items())
    if r.versions:
        counts = r.versions.counts
        listed = ", ".join(f"{n:,} of {version}" for version, n in counts[-_LISTED_VERSIONS:])
        which = "the newest items" if len(counts) > _LISTED_VERSIONS else "items"
        spread = span(r.versions.lowest, r.versions.highest)
        yield "versions", spread + (f"; {which}: {listed}" if listed else "")


def _returns(recent: list[float | None]) -> str:
    finite = [total for total in recent if total is not None]
    if not finite:
        return f"; no finite return in the last {len(recent)}" if recent else ""
    mean = f"; mean return {number(sum(total / len(finite) for total in finite))}"
    if left_out := len(recent) - len(finite):
        return f"{mean} in the last {len(recent)}, apart from {left_out} NaN or infinite"
    return f"{mean} in the last {len(recent)}"

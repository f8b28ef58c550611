"""`replayhub top`."""

import contextlib
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from replayhub import Client, ServerUnavailableError
from replayhub.protocol.errors import show_bytes

from ..monitoring.reports import BufferSummary, Overview, RolloutSummary, State
from ..monitoring.words import duration, span
from .options import Json, Token, Url, connect
from .report import NO_BUFFERS
from .terminal import console, fill, number, plain, show, show_json, table

if TYPE_CHECKING:
    from rich.console import Group

_HEADERS = (
    *("BUFFER", ">ITEMS", ">FULL", ">MEMORY", ">DISK", ">STORED/S", ">SAMPLED/S"),
    *(">RATIO", ">RETURN", ">WRITERS"),
)
_ROLLOUT_HEADERS = (
    *("BUFFER", ">OPEN", ">UNSCORED", ">READY", ">LEASES", ">STEPS"),
    *("VERSIONS", "DROPS"),
)
_PERIOD_SECONDS = 1
_SUMMED = (
    *("size", "capacity", "memory_bytes", "disk_bytes", "store_rate", "sample_rate"),
    *("writers", "quiet_writers"),
)
_STYLES = {"idle": "dim", "active": "", "waiting": "yellow", "problem": "red"}


def top(
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
    once: Annotated[bool, typer.Option("--once", help="Print once, as into a pipe.")] = False,
) -> None:
    """Watch rates, and who waits for what, until Ctrl-C."""
    # Numbers that stand still while a server hangs would pass for current ones.
    with connect(url, token, fail_fast=True) as client:
        if as_json:
            show_json([_whole(parts) for parts in _by_buffer(_overviews(client))])
        elif once or not sys.stdout.isatty():
            show(_screen(client))
        else:
            with contextlib.suppress(KeyboardInterrupt):
                _watch(client)


def _watch(client: Client) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(_screen(client), console=console(), auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(_PERIOD_SECONDS)
            try:
                live.update(_screen(client))
            except ServerUnavailableError as error:
                live.update(Text(plain(f"The server is gone or busy; retrying: {error}"), "red"))


def _overviews(client: Client) -> dict[str, Overview | ServerUnavailableError]:
    """By url. One or more are overviews."""
    seen = client._backend.get_from_each("/watch/overview", Overview)
    errors = [error for error in seen.values() if isinstance(error, ServerUnavailableError)]
    if len(errors) == len(seen):
        raise errors[0]
    return seen


def _by_buffer(seen: dict[str, Overview | ServerUnavailableError]) -> list[list[BufferSummary]]:
    """Each buffer's shards. Buffers that only have the same name stay apart."""
    found = defaultdict(list)
    for url, overview in seen.items():
        for summary in overview.buffers if isinstance(overview, Overview) else ():
            found[summary.name, "" if summary.shards else url].append(summary)
    return [parts for _, parts in sorted(found.items())]


def _whole(shards: list[BufferSummary]) -> BufferSummary:
    """The sentence is that of the shard with the most to tell."""
    if len(shards) == 1:
        return shards[0]
    sums = {name: sum(getattr(shard, name) for shard in shards) for name in _SUMMED}
    first = max(shards, key=lambda shard: ([*_STYLES].index(shard.state), shard.store_rate))
    warnings = (warning for shard in (first, *shards) for warning in shard.warnings)
    return replace(
        first,
        **sums,
        sentence=f"On{first.kind.partition(',')[2]}: {first.sentence}",
        warnings=list(dict.fromkeys(warnings)),
        loaded=all(shard.loaded for shard in shards),
        kind=shards[0].kind.partition(",")[0],
        replay_ratio=sums["sample_rate"] / sums["store_rate"] if sums["store_rate"] else None,
        smoothed_return=_mean(shard.smoothed_return for shard in shards),
        max_bytes_share=_mean(shard.max_bytes_share for shard in shards),
        rollouts=_whole_rollouts([shard.rollouts for shard in shards if shard.rollouts]),
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _whole_rollouts(shards: list[RolloutSummary]) -> RolloutSummary | None:
    if not shards:
        return None
    dropped: Counter[str] = Counter()
    for shard in shards:
        dropped.update(shard.dropped)
    ends = [end for shard in shards for end in (shard.lowest_version, shard.highest_version)]
    versions = [end for end in ends if end is not None]
    counts = ("open", "unscored", "ready", "leases", "steps")
    return replace(
        shards[0],
        **{name: sum(getattr(shard, name) for shard in shards) for name in counts},
        dropped=dict(dropped),
        lowest_version=min(versions, default=None),
        highest_version=max(versions, default=None),
    )


def _rollout_row(name: str, r: RolloutSummary) -> tuple[str, ...]:
    lowest, highest = r.lowest_version, r.highest_version
    return (
        name,
        f"{r.open:,}" if r.grouped else "-",
        *(f"{count:,}" for count in (r.unscored, r.ready, r.leases, r.steps)),
        "-" if lowest is None or highest is None else span(lowest, highest),
        ", ".join(f"{count:,} {reason}" for reason, count in r.dropped.items() if count) or "none",
    )


def _row(b: BufferSummary, parts: list[BufferSummary]) -> tuple[str, ...]:
    if not b.loaded:
        return (b.name, *"?" * (len(_HEADERS) - 1))
    # Shards cannot tell whether they hear the same writers, or whether one has gone to another.
    writers = span(max(part.writers for part in parts), b.writers)
    if b.quiet_writers:
        fewest = max(part.quiet_writers - (b.writers - part.writers) for part in parts)
        writers += f", {span(max(fewest, 0), b.quiet_writers)} quiet"
    by_bytes = f" ({b.max_bytes_share:.0%} of max_bytes)" if b.max_bytes_share else ""
    return (
        *(b.name, f"{b.size:,}", fill(b.size, b.capacity) + by_bytes),
        *map(show_bytes, (b.memory_bytes, b.disk_bytes)),
        *map(number, (b.store_rate, b.sample_rate, b.replay_ratio, b.smoothed_return)),
        writers,
    )


def _lines(b: BufferSummary, parts: int) -> Iterator[tuple[State, str]]:
    if parts < b.shards:
        yield "problem", f"The figures are of only {parts} of its {b.shards} shards."
    yield b.state, b.sentence
    for warning in b.warnings:
        # The sentence has the first warning of its own shard.
        if warning[1:] not in b.sentence:
            yield "problem", warning


def _screen(client: Client) -> "Group":
    from rich.console import Group
    from rich.text import Text

    seen = _overviews(client)
    titles = [Text(plain(_title(url, own))) for url, own in seen.items()]
    buffers = [(_whole(parts), parts) for parts in _by_buffer(seen)]
    rows = [_row(b, parts) for b, parts in buffers]
    states = [
        Text(plain(f"{b.name}: {line}"), _STYLES[state])
        for b, parts in buffers
        for state, line in _lines(b, len(parts))
    ]
    rollouts = [_rollout_row(b.name, b.rollouts) for b, _ in buffers if b.rollouts]
    more = [table(_ROLLOUT_HEADERS, rollouts), Text()] if rollouts else []
    body = [table(_HEADERS, rows), Text(), *more, *states] if rows else [Text(NO_BUFFERS)]
    return Group(*titles, Text(), *body)


def _title(url: str, seen: Overview | ServerUnavailableError) -> str:
    if not isinstance(seen, Overview):
        return str(seen)
    return (
        f"{url}, up {duration(seen.now - seen.started_at)}, "
        f"{show_bytes(seen.memory_reserved)} of {show_bytes(seen.memory_limit)} reserved"
    )

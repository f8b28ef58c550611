"""`copy_to`: reads an instant, fills a draft with it, and publishes that."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from .._backends.base import Backend, BufferBackend
from .._backends.write_steps import code_frames
from .._transport.requests import plain_value
from ..protocol import commands, copying, messages
from ..protocol.data.arrays import pack
from ..protocol.data.leaves import pack_tree, pack_values
from ..protocol.data.values import Value
from ..protocol.errors import InvalidRequestError, ReplayHubError, ServerUnavailableError, counted
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_ITEMS, check_name
from .calls import Servers
from .instant import Instant, open_instant
from .placing import Placer
from .rows import Rows

log = logging.getLogger("replayhub")

# For a number of rows, it gives the function that counts them as done.
Progress = Callable[[int], contextlib.AbstractContextManager[Callable[[int], None]]]

_PRESET_BY_KIND = ("sampler", "eviction", "replace", "max_times_sampled")
# What makes no sense once its option is None.
_NEEDED_BY = {
    "samples_per_insert": ("tolerance",),
    "group_by": ("group_size", "group_timeout", "drop_if_equal"),
}


def _no_progress(size: int) -> contextlib.AbstractContextManager[Callable[[int], None]]:
    return contextlib.nullcontext(lambda count: None)


def copy_buffer(
    source: BufferBackend,
    target: Backend,
    name: str,
    given: Mapping[str, Any],
    progress: Progress = _no_progress,
) -> messages.Info:
    """`given` has options as the server reads them."""
    check_name(name)
    if "shard" in given:
        raise InvalidRequestError("there is no option 'shard': give Client a list of urls")
    given = {option: plain_value(option, value) for option, value in given.items()}
    outcome = ""
    try:
        places = target.places_for(name)
        plan = places[0][1]
        draft = _Draft(
            Servers([end for end, _ in places], plan.group if plan else os.urandom(8).hex())
        )
        try:
            with open_instant(source, by_episode=False) as instant:
                draft.open(instant, _options(instant.config, given), [plan for _, plan in places])
                with progress(instant.size) as advance:
                    for rows in instant.rows():
                        draft.fill(rows)
                        advance(rows.size)
            draft.seal(instant.seen)
        except BaseException:
            draft.discard()
            raise
        try:
            draft.servers.tell(commands.PUBLISH_DRAFT, [0])
        except unless_interrupt(ReplayHubError) as error:
            if isinstance(error, ServerUnavailableError):
                outcome = "; once that server is back, the copy is either whole or absent"
            else:
                draft.discard()
            raise
        outcome = "; the copy is whole and saved, and can be opened once all of its servers answer"
        draft.servers.tell(commands.PUBLISH_DRAFT, range(1, len(places)))
        info = target.find(name, target.context.timeout)
    except unless_interrupt(ReplayHubError) as error:
        doing = f"{'could not finish copying' if outcome else 'cannot copy'} {source.name!r}"
        error.args = (f"{doing} to {name!r}: {error}{outcome}",)
        raise
    if cuts := draft.placer.cuts:
        log.warning(
            "the copy %r has %s in its episodes than its source, since no shard had "
            "room for the rest of one; to avoid that, give it room for one more episode on each",
            *(name, counted(cuts, "more cut")),
        )
    return info


def _options(inherited: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The source's options, without those that would only contradict the given ones."""
    dropped = {*_PRESET_BY_KIND} if "kind" in given else set()
    if inherited["replace"] and given.keys() & {"sampler", "max_times_sampled"}:
        dropped.add("replace")
    for option, dependents in _NEEDED_BY.items():
        if given.get(option, ...) is None:
            dropped.update(dependents)
    return {key: value for key, value in inherited.items() if key not in dropped} | dict(given)


class _Draft:
    def __init__(self, servers: Servers) -> None:
        self.servers, self._numbers = servers, range(len(servers))
        self._rows = [0] * len(servers)
        self._opened = False
        # Lowered when a request is refused as too large, as by a proxy.
        self._most_rows = MAX_ITEMS

    def open(
        self, instant: Instant, options: dict[str, Any], plans: list[messages.Shard | None]
    ) -> None:
        specs, requests = instant.schema.specs() if instant.schema else None, {}
        for number, plan in enumerate(plans):
            text = json.dumps(options | ({"shard": msgspec.to_builtins(plan)} if plan else {}))
            requests[number] = copying.OpenDraft(
                self.servers.key, text, instant.size, specs, instant.added
            )
        self._opened = True
        drafts = self.servers.call(commands.OPEN_DRAFT, requests).values()
        self._frames = options["frames"] or {}
        self._next_serial = max(draft.first_serial for draft in drafts)
        self.placer = Placer(instant.sizes, [draft.capacity for draft in drafts])

    def fill(self, rows: Rows) -> None:
        self.servers.renew(commands.RENEW_DRAFT, self._numbers)
        serials = np.arange(self._next_serial, self._next_serial + rows.size, dtype=np.int64)
        self._next_serial += rows.size
        shards, previous = self.placer.place(rows, serials)
        rows.entries.update(ids=serials, previous=previous)
        numbers = np.unique(shards).tolist()
        for number in numbers:
            self._send(number, rows.take(np.flatnonzero(shards == number)) if numbers[1:] else rows)

    def _send(self, number: int, rows: Rows) -> None:
        while count := min(rows.size, self._most_rows):
            request = self._request(self._rows[number], rows.take(slice(count)))
            try:
                self.servers.call(commands.FILL_DRAFT, {number: request})
            except unless_interrupt(InvalidRequestError) as error:
                if error._status != 413 or count == 1:
                    raise
                self._most_rows = count // 2
            else:
                self._rows[number] += count
                rows = rows.take(slice(count, None))

    def _request(self, offset: int, rows: Rows) -> copying.FillDraft:
        values = {path: Value(column, "array") for path, column in rows.items.items()}
        entries = copying.Entries(
            ids=pack(rows.entries["ids"]),
            priorities=pack(rows.entries["priorities"]),
            previous=pack(rows.entries["previous"]),
            numbers=pack(rows.entries["numbers"]),
            flags=pack(rows.entries["flags"]),
            system={name: pack(column) for name, column in rows.system.items()},
            missing=pack_tree(rows.missing),
        )
        items = pack_values(values | code_frames(values, 1, self._frames))
        return copying.FillDraft(self.servers.key, offset, items, entries)

    def seal(self, seen: int) -> None:
        key = self.servers.key
        requests = {n: copying.SealDraft(key, rows, seen) for n, rows in enumerate(self._rows)}
        self.servers.call(commands.SEAL_DRAFT, requests)

    def discard(self) -> None:
        self.servers.give_up(commands.DISCARD_DRAFT, self._numbers if self._opened else ())

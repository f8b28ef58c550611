"""The calls that name items, or list them."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from ...protocol import messages
from ...protocol.commands import Command
from ...protocol.data.arrays import Array, pack
from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.values import NO_ID
from ...protocol.limits import MAX_ITEMS, SERIAL_BITS, SERIAL_MASK
from ...protocol.marks import OPENS
from ...protocol.problems import merge
from ..pending_updates import AnyUpdate
from .rows import Ints, join, pick, runs, view
from .state.remote_shard import RemoteShard
from .state.shard_map import ShardMap

_Change = TypeVar("_Change", bound=AnyUpdate | messages.Delete)
_Read = Command[messages.Get, messages.Rows]
_Listing = Command[messages.Request, messages.IdsReply]


def ids_of(ids: messages.Ids) -> Ints:
    assert isinstance(ids, Array), "the SDK packs them"
    return view(ids).reshape(-1)


def _group(shard_map: ShardMap, ids: Ints) -> tuple[Ints, dict[RemoteShard, slice]]:
    """The ids' positions, sorted by shard, and the part of them that each shard has.

    One shard is to count the ids that were never given.
    """
    shard_map.check_if_due()
    numbers, shards = ids >> SERIAL_BITS, shard_map.shards
    if not len(ids):
        return numbers, {shard_map.live()[0]: slice(0, 0)}
    if numbers.item(numbers.argmin()) < 0 or numbers.item(numbers.argmax()) >= len(shards):
        given = (numbers >= 0) & (numbers < shard_map.prefix_limit())
        numbers = np.where(given, numbers % len(shards), shard_map.live()[0].number)
    parts, start = {}, 0
    for shard, count in zip(shards, np.bincount(numbers).tolist(), strict=False):
        if count:
            parts[shard] = slice(start, start := start + count)
    # NumPy sorts narrow integers by counting them.
    return numbers.astype(np.int16).argsort(kind="stable"), parts


def owners(shard_map: ShardMap, ids: Ints) -> dict[RemoteShard, Ints]:
    """Each shard with its ids' positions."""
    order, parts = _group(shard_map, ids)
    return {shard: order[part] for shard, part in parts.items()}


def split(shard_map: ShardMap, update: _Change) -> dict[RemoteShard, _Change]:
    ids = ids_of(update.ids)
    order, parts = _group(shard_map, ids)
    if len(parts) == 1:
        return dict.fromkeys(parts, update)
    own_ids = _cut("int64", ids.take(order), parts.values())
    if isinstance(update, messages.UpdatePriorities):
        priorities = view(update.priorities).take(order)  # type: ignore[arg-type]
        updates = map(type(update), own_ids, _cut("float64", priorities, parts.values()))
        return dict(zip(parts, updates, strict=True))
    own: dict[RemoteShard, _Change] = {}
    for (shard, rows), some in zip(parts.items(), own_ids, strict=True):
        own[shard] = part = replace(update, ids=some)
        if isinstance(part, messages.Update):
            part.fields = pick(part.fields, order[rows], len(update.ids.shape))  # type: ignore[union-attr]
    return own


def _cut(dtype: str, values: NDArrayAny, parts: Iterable[slice]) -> list[Array]:
    """`pack(values[part])` for each part, which would take four times as long."""
    data, size = memoryview(values.tobytes()), values.itemsize
    return [
        Array(dtype, (part.stop - part.start,), data[size * part.start : size * part.stop])
        for part in parts
    ]


def change(
    shard_map: ShardMap,
    command: Command[_Change, messages.Applied],
    update: _Change,
    *,
    every: bool,
) -> messages.Applied:
    """With `every`, wait for lost shards. Otherwise their ids count as stale."""
    parts = split(shard_map, update)
    replies = shard_map.ask(command, parts, every=every)
    for shard, reply in replies.items():
        shard.note_change(reply.fill)
    dropped = [ids_of(part.ids) for shard, part in parts.items() if shard not in replies]
    return messages.Applied(
        sum(reply.applied for reply in replies.values()),
        sum(reply.stale for reply in replies.values())
        + sum(int(np.count_nonzero(ids != NO_ID)) for ids in dropped),
        merge(shard_map.name, (reply.problems for reply in replies.values())),
    )


def read(shard_map: ShardMap, command: _Read, request: messages.Get) -> messages.Rows:
    ids = ids_of(request.ids)
    positions = owners(shard_map, ids)
    asked = {shard: replace(request, ids=pack(ids[rows])) for shard, rows in positions.items()}
    replies = shard_map.ask(command, asked, every=True)
    parts = {shard: reply for shard, reply in replies.items() if reply.ids.shape[0]}
    if len(parts) > 1:
        found = [positions[s][np.isin(ids[positions[s]], view(r.ids))] for s, r in parts.items()]
        rows = join(list(parts.values()), np.concatenate(found).argsort())
    else:
        rows = max(replies.values(), key=lambda reply: (reply.ids.shape[0], len(reply.items)))
    return replace(
        rows,
        stale=sum(reply.stale for reply in replies.values()),
        problems=merge(shard_map.name, (reply.problems for reply in replies.values())),
    )


def read_episodes(
    shard_map: ShardMap,
    command: Command[messages.GetEpisodes, messages.Rows],
    request: messages.GetEpisodes,
) -> messages.Rows:
    """The first few are those on the first one's shard."""
    starts = ids_of(request.ids)
    numbers = (starts >> SERIAL_BITS) % len(shard_map.shards)
    count = np.append(numbers != numbers[0], True).argmax()
    asked = {shard_map.shards[numbers[0]]: replace(request, ids=pack(starts[:count]))}
    (rows,) = shard_map.ask(command, asked, every=True).values()
    return rows


def merge_by_age(
    shard_map: ShardMap, command: _Listing, request: messages.Request
) -> messages.IdsReply:
    replies = shard_map.ask_all(command, request).values()
    ids = np.concatenate([view(reply.ids) for reply in replies])
    return messages.IdsReply(
        pack(ids[(ids & SERIAL_MASK).argsort(kind="stable")]),
        merge(shard_map.name, (reply.problems for reply in replies)),
    )


def merge_shuffled(
    shard_map: ShardMap, command: _Listing, request: messages.Request
) -> messages.IdsReply:
    replies = shard_map.ask_all(command, request).values()
    lists = [view(reply.ids) for reply in replies]
    # Seeded by the shards' own shuffles, so that the buffer's seed decides this one too.
    seed = [int(n) for own in lists for n in own[:64].argsort()]
    return messages.IdsReply(
        pack(np.random.default_rng(seed).permutation(np.concatenate(lists))),
        merge(shard_map.name, (reply.problems for reply in replies)),
    )


def merge_pages(
    shard_map: ShardMap, command: Command[messages.Walk, messages.Walked], request: messages.Walk
) -> messages.Walked:
    """In one page, since no single id could say where each shard's next page starts."""
    ids, marks, size = [], [], 0
    firsts = shard_map.ask_all(command, messages.Walk(MAX_ITEMS))
    for shard, page in firsts.items():
        size, left = size + page.size, page.size
        while page.ids.shape[0]:
            ids.append(view(page.ids))
            marks.append(view(page.marks))
            if (left := left - len(ids[-1])) <= 0:
                break
            request = messages.Walk(MAX_ITEMS, int(ids[-1][-1]), page.newest)
            page = shard_map.ask(command, {shard: request}, every=True)[shard]
    if not ids:
        return page
    every_id, every_mark = np.concatenate(ids), np.concatenate(marks)
    heads = np.flatnonzero(every_mark & OPENS)
    by_age = np.argsort(every_id[heads] & SERIAL_MASK, kind="stable")
    order = runs(heads[by_age], np.diff(heads, append=len(every_id))[by_age])
    return messages.Walked(pack(every_id[order]), pack(every_mark[order]), 0, size)

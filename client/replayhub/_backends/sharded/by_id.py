"""The calls that name items, or list them."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from ...protocol import messages
from ...protocol.data.arrays import Array, pack
from ...protocol.data.values import NO_ID
from ...protocol.limits import MAX_ITEMS, SERIAL_BITS, SERIAL_MASK
from ...protocol.marks import OPENS
from ..pending_updates import Update
from .layout import Layout, Shard
from .rows import Ints, join, pick, runs, view


def ids_of(ids: messages.Ids) -> Ints:
    assert isinstance(ids, Array), "the SDK packs them"
    return view(ids).reshape(-1)


def owners(layout: Layout, ids: Ints) -> Iterator[tuple[Shard, Ints]]:
    """Each shard with its ids' positions. One of them is to count those that were never given."""
    numbers = ids >> SERIAL_BITS
    foreign = (numbers < 0) | (numbers >= len(layout.shards))
    if foreign.any() or not len(ids):
        anyone = layout.live()[0]
        numbers[foreign] = anyone.number
        if not len(ids):
            yield anyone, numbers
    for number in np.flatnonzero(np.bincount(numbers)):
        yield layout.shards[number], np.flatnonzero(numbers == number)


def split(
    layout: Layout, update: Update | messages.Delete
) -> dict[Shard, Update | messages.Delete]:
    ids, parts = ids_of(update.ids), {}
    owned = list(owners(layout, ids))
    for shard, rows in owned:
        parts[shard] = part = update if len(owned) == 1 else replace(update, ids=pack(ids[rows]))
        if isinstance(part, messages.Update) and part is not update:
            part.fields = pick(part.fields, rows, len(update.ids.shape))  # type: ignore[union-attr]
        elif isinstance(part, messages.UpdatePriorities) and part is not update:
            part.priorities = pack(view(part.priorities)[rows])  # type: ignore[arg-type]
    return parts


def change(layout: Layout, verb: str, update: Update | messages.Delete) -> messages.Applied:
    """A learner goes on without a lost shard, whose priorities count as stale."""
    parts, every = split(layout, update), not isinstance(update, messages.UpdatePriorities)
    replies = layout.ask(verb, parts, messages.Applied, every=every)
    dropped = [ids_of(part.ids) for shard, part in parts.items() if shard not in replies]
    return messages.Applied(
        sum(reply.applied for reply in replies.values()),
        sum(reply.stale for reply in replies.values())
        + sum(int(np.count_nonzero(ids != NO_ID)) for ids in dropped),
    )


def get(layout: Layout, request: messages.Get) -> messages.Rows:
    ids = ids_of(request.ids)
    positions = dict(owners(layout, ids))
    asked = {shard: replace(request, ids=pack(ids[rows])) for shard, rows in positions.items()}
    replies = layout.ask("get", asked, messages.Rows, every=True)
    parts = {shard: reply for shard, reply in replies.items() if reply.ids.shape[0]}
    if len(parts) > 1:
        found = [positions[s][np.isin(ids[positions[s]], view(r.ids))] for s, r in parts.items()]
        rows = join(list(parts.values()), np.concatenate(found).argsort())
    else:
        rows = max(replies.values(), key=lambda reply: (reply.ids.shape[0], len(reply.items)))
    return replace(rows, stale=sum(reply.stale for reply in replies.values()))


def get_episodes(layout: Layout, request: messages.Get) -> messages.Rows:
    """The first few are those on the first one's shard."""
    starts = ids_of(request.ids)
    numbers = starts >> SERIAL_BITS
    count = np.append(numbers != numbers[0], True).argmax()
    asked = {layout.shards[numbers[0]]: replace(request, ids=pack(starts[:count]))}
    (rows,) = layout.ask("get-episodes", asked, messages.Rows, every=True).values()
    return rows


def listed(layout: Layout, verb: str) -> messages.IdsReply:
    """Oldest first, or for an epoch shuffled."""
    replies = layout.ask_all(verb, messages.Request(), messages.IdsReply)
    lists = [view(reply.ids) for reply in replies.values()]
    ids = np.concatenate(lists)
    if verb != "epoch":
        return messages.IdsReply(pack(ids[np.argsort(ids & SERIAL_MASK, kind="stable")]))
    # Seeded by the shards' own shuffles, so that the buffer's seed decides this one too.
    seed = [int(n) for own in lists for n in own[:64].argsort()]
    return messages.IdsReply(pack(np.random.default_rng(seed).permutation(ids)))


def walk(layout: Layout) -> messages.Walked:
    """In one page, since no single id could say where each shard's next page starts."""
    ids, marks, size = [], [], 0
    firsts = layout.ask_all("walk", messages.Walk(MAX_ITEMS), messages.Walked)
    for shard, page in firsts.items():
        size, left = size + page.size, page.size
        while page.ids.shape[0]:
            ids.append(view(page.ids))
            marks.append(view(page.marks))
            if (left := left - len(ids[-1])) <= 0:
                break
            request = messages.Walk(MAX_ITEMS, int(ids[-1][-1]), page.newest)
            page = layout.ask("walk", {shard: request}, messages.Walked, every=True)[shard]
    if not ids:
        return page
    every_id, every_mark = np.concatenate(ids), np.concatenate(marks)
    heads = np.flatnonzero(every_mark & OPENS)
    by_age = np.argsort(every_id[heads] & SERIAL_MASK, kind="stable")
    order = runs(heads[by_age], np.diff(heads, append=len(every_id))[by_age])
    return messages.Walked(pack(every_id[order]), pack(every_mark[order]), 0, size)

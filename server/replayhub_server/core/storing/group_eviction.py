"""Makes room in a buffer with groups, which are evicted whole."""

import heapq

import numpy as np
from msgspec import Struct, field

from ..contents import Contents
from ..kernels import Floats, Ints, Mask
from ..policies.eviction import Noise
from ..rollouts.groups import Groups
from ..rollouts.keys import Key

# How many groups are ranked at a time, to get under `max_bytes`.
_RANKED = 1024


class _Group(Struct, eq=False):
    count: int
    # The slot of its first member, if that is stored already.
    first: int | None = None
    # Its members among the new items.
    rows: list[int] = field(default_factory=list)
    evicted: bool = False


def displace_groups(
    contents: Contents, keys: list[Key], priorities: Floats, noise: Noise
) -> tuple[Ints, Mask]:
    """The slots of the stored items that go, and which new ones stay, as if added one by one."""
    tracker, kept = contents.tracker, np.ones(len(keys), np.bool_)
    assert tracker is not None
    groups = tracker.groups
    assert isinstance(groups, Groups)
    assert contents.eviction is not None
    spare = contents.config.capacity - contents.slots.size
    if len(keys) <= spare:
        return np.empty(0, np.int64), kept
    # Each new item evicts one group at most, and passes over its own.
    ranked = min(len(keys) - spare + 1, contents.eviction.slots.size)
    ranking = contents.eviction.rank(ranked, priorities, noise)
    firsts, counts = ranking.slots.tolist(), groups.counts(ranking.slots).tolist()
    stored = {first: _Group(count, first) for first, count in zip(firsts, counts, strict=True)}
    # The middle number breaks ties: the older group goes first.
    heap = list(zip(ranking.keys.tolist(), range(ranked), stored.values(), strict=True))
    latest = {
        key: stored.get(group.first) or _Group(group.count, group.first)
        for key in set(keys)
        if (group := groups.open.get(key))
    }
    victims, now = [], 0.0
    for row, key in enumerate(keys):
        own = latest.get(key)
        if own is not None and (own.evicted or own.count == groups.size):
            own = None
        if not spare:
            first_in_line = heapq.heappop(heap)
            if first_in_line[2] is own:
                first_in_line = heapq.heapreplace(heap, first_in_line)
            now, _, victim = first_in_line
            victim.evicted, kept[victim.rows], spare = True, False, victim.count
            if victim.first is not None:
                victims.append(victim.first)
        if own is None:
            own = latest[key] = _Group(0)
            rank = ranking.arriving[row] + (now if ranking.relative else 0.0)
            heapq.heappush(heap, (rank, ranked + row, own))
        own.rows.append(row)
        own.count, spare = own.count + 1, spare - 1
    return groups.members(np.array(victims, np.int64)), kept


def groups_over_limit(contents: Contents, excess_bytes: int, noise: Noise) -> Ints:
    """The members of the next groups to go. If they share frames, they free less than asked."""
    tracker, columns = contents.tracker, contents.columns
    assert tracker is not None
    assert contents.eviction is not None
    count = min(max(_RANKED, contents.eviction.slots.size // 16), contents.eviction.slots.size)
    firsts = contents.eviction.rank(count, np.empty(0), noise).slots
    members, stops = tracker.groups.members(firsts), tracker.groups.counts(firsts).cumsum()
    sizes = columns.arena.sizes(columns.handles(members)).sum(axis=1) + columns.layout.plain_bytes
    enough = min(int(sizes.cumsum()[stops - 1].searchsorted(excess_bytes)), count - 1)
    return members[: stops[enough]]

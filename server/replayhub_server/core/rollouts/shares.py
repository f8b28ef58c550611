"""Shares a step's groups out among the ranks, and cuts a rank's rows into parts.

Each rank asks by itself, maybe after a restart, and the answers must fit together. So everything
here is integer arithmetic and stable sorts, and searches are bounded by steps rather than by time.

Both jobs put lengths into bins. They go through the lengths from the longest to the shortest, and
`owners` has the bin of each in that order.
"""

import functools
import itertools
import math

import numpy as np

from .. import scratch
from ..kernels import Ints, kernel

# With at most this many ways to share out, all are tried. That covers any 12 groups.
_FEW_WAYS = 16_000
_MOST_GROUPS_WITH_FEW_WAYS = 16
# The search for swaps takes this many steps, and some more for each length.
_SEARCH_STEPS = 200_000
_SEARCH_STEPS_EACH = 32
_BYTES_EACH = 96
_FULL = 2**63 - 1
_NO_LIMIT = -1


def share_out(lengths: Ints, world_size: int) -> Ints:
    """A row of ascending indexes for each rank, with little between the largest and smallest sum.

    `world_size` divides the number of lengths, and none is negative.
    """
    count, each = len(lengths), len(lengths) // world_size
    scratch.need(_BYTES_EACH * count, 2 * count)
    if world_size == 1 or each <= 1:
        return np.arange(count, dtype=np.int64).reshape(world_size, each)
    if count <= _MOST_GROUPS_WITH_FEW_WAYS and _count_ways(count, each) <= _FEW_WAYS:
        ways = _all_ways(count, each)
        sums = lengths[ways].sum(axis=0)
        largest = sums.max(axis=0)
        best = np.lexsort((largest, largest - sums.min(axis=0)))[0]
        return np.ascontiguousarray(ways[:, :, best].T, np.int64)
    order = np.argsort(-lengths, kind="stable")
    ordered = lengths[order]
    owners = _place(ordered[None], world_size, most_rows=each)[0]
    _even_out(ordered, owners, world_size, may_move=False)
    return _by_owner(order, owners).reshape(world_size, each)


def cut_into_parts(lengths: Ints, max_tokens: int, rank: int) -> tuple[Ints, Ints]:
    """That rank's row numbers part by part, and each part's size. `lengths` has a row per rank.

    A part is a single row, or sums to at most `max_tokens`. Every rank gets as many parts as the
    one that needs the most, and none is empty.
    """
    rows = lengths.shape[1]
    scratch.need(_BYTES_EACH * lengths.size, lengths.size + rows)
    # With this bound, any limit fits into 64 bits.
    max_tokens = min(max_tokens, int(lengths.sum()))
    orders = np.argsort(-lengths, axis=1, kind="stable")
    ordered = np.take_along_axis(lengths, orders, axis=1)
    packed = _place(ordered, rows, most_rows=rows, limit=max_tokens)
    parts = int(packed.max(initial=-1)) + 1

    # Rows past the limit come first, and stay alone.
    owners, alone = packed[rank], int(np.count_nonzero(ordered[rank] > max_tokens))
    if alone < rows:
        owners[alone:] = alone + _fill_evenly(
            ordered[rank, alone:], owners[alone:] - alone, parts - alone, max_tokens
        )
    return _by_owner(orders[rank], owners), np.bincount(owners).astype(np.int64)


def _fill_evenly(ordered: Ints, packed: Ints, parts: int, max_tokens: int) -> Ints:
    """The owners for exactly that many parts. `packed` keeps the limit with as many or fewer."""
    owners: Ints = _place(ordered[None], parts, most_rows=len(ordered))[0]
    if _even_out(ordered, owners, parts, may_move=True).max() <= max_tokens:
        return owners
    # The limit is tight. Evening out never raises the largest sum, so start from what keeps it.
    opened = np.maximum.accumulate(packed)
    used = int(opened[-1]) + 1
    not_first = 1 + np.flatnonzero(opened[1:] == opened[:-1])
    packed[not_first[: parts - used]] = np.arange(used, parts)
    _even_out(ordered, packed, parts, may_move=True)
    return packed


def _by_owner(order: Ints, owners: Ints) -> Ints:
    unsorted = np.empty_like(owners)
    unsorted[order] = owners
    return np.argsort(unsorted, kind="stable")


def _count_ways(count: int, each: int) -> int:
    return math.prod(math.comb(left - 1, each - 1) for left in range(count, 0, -each))


@functools.cache
def _all_ways(count: int, each: int) -> Ints:
    """Indexes by place in the share, rank and way. Ways that only reorder the ranks count once."""
    if count == each:
        return np.arange(count).reshape(each, 1, 1)
    firsts = [(0, *others) for others in itertools.combinations(range(1, count), each - 1)]
    rests = np.array([[i for i in range(count) if i not in first] for first in firsts])
    others = np.moveaxis(rests[:, _all_ways(count - each, each)], 0, -1)
    first = np.broadcast_to(np.array(firsts).T[:, None, None], (each, 1, *others.shape[2:]))
    return np.concatenate([first, others], axis=1).reshape(each, count // each, -1)


def _place(ordered: Ints, bins: int, *, most_rows: int, limit: int = _NO_LIMIT) -> Ints:
    """For each row of `ordered`, puts one length after the other into the lightest bin.

    With a limit it takes the first bin with room instead, which needs at most 11/9 of the fewest
    bins, and one more.
    """
    owners = np.empty(ordered.shape, np.int64)
    tree = np.empty(2 << max(bins - 1, 0).bit_length(), np.int64)
    sizes = np.empty(bins, np.int64)
    _place_all(np.ascontiguousarray(ordered), most_rows, limit, tree, sizes, owners)
    return owners


@kernel("void(i8[:, ::1], i8, i8, i8[::1], i8[::1], i8[:, ::1])")
def _place_all(
    ordered: Ints, most_rows: int, limit: int, tree: Ints, sizes: Ints, owners: Ints
) -> None:
    """The leaves of the binary `tree` are the bins' sums, and each node has the least below it."""
    leaves, bins = len(tree) // 2, len(sizes)
    for rank in range(ordered.shape[0]):
        for leaf in range(leaves):
            tree[leaves + leaf] = 0 if leaf < bins else _FULL
        for node in range(leaves - 1, 0, -1):
            tree[node] = tree[2 * node]
        for owner in range(bins):
            sizes[owner] = 0
        for i in range(ordered.shape[1]):
            length = ordered[rank, i]
            allowed = tree[1] if limit == _NO_LIMIT else max(limit - length, 0)
            # Every bin gets one first, or lengths of zero would leave some empty.
            node = leaves + i if limit == _NO_LIMIT and i < bins else 1
            while node < leaves:
                node = 2 * node + (tree[2 * node] > allowed)
            owners[rank, i] = node - leaves
            sizes[node - leaves] += 1
            tree[node] = _FULL if sizes[node - leaves] == most_rows else tree[node] + length
            while node > 1:
                node //= 2
                tree[node] = min(tree[2 * node], tree[2 * node + 1])


def _even_out(ordered: Ints, owners: Ints, bins: int, *, may_move: bool) -> Ints:
    """Changes `owners` by swaps that bring two bins closer together, and returns the bins' sums.

    With `may_move`, a length may also change bins for nothing in return. That empties no bin.
    """
    count = len(ordered)
    sums, settled = np.zeros(bins, np.int64), np.zeros(bins, np.int64)
    links = np.full(count + bins, count, np.int64)
    steps = _SEARCH_STEPS + _SEARCH_STEPS_EACH * count
    _search(np.append(ordered, 0), owners, links, sums, settled, may_move, steps)
    return sums


@kernel("i8(i8[::1], i8[::1], i8[::1], i8[::1], i8, i8, b1)", inner=True)
def _swap(
    lengths: Ints, owners: Ints, links: Ints, sums: Ints, heavy: int, light: int, may_move: bool
) -> int:
    """Makes the best swap between two bins, if any helps. Returns the steps that it took."""
    end, gap = len(owners), sums[heavy] - sums[light]
    i, j, steps = links[end + heavy], links[end + light], 0
    given, taken, least = end, end, gap
    while i < end and (j < end or may_move) and least > 1:
        steps += 1
        left = gap - 2 * (lengths[i] - lengths[j])
        if abs(left) < least:
            given, taken, least = i, j, abs(left)
        if left < 0:
            i = links[i]
        elif j < end:
            j = links[j]
        else:
            break
    if given == end:
        return steps
    sums[heavy] -= lengths[given] - lengths[taken]
    sums[light] += lengths[given] - lengths[taken]
    owners[given] = light
    if taken < end:
        owners[taken] = heavy
    # Going through both lists at once links them again in order.
    last_heavy, last_light = end + heavy, end + light
    i, j = links[last_heavy], links[last_light]
    while i < end or j < end:
        steps += 1
        member = min(i, j)
        i, j = links[member], max(i, j)
        if owners[member] == heavy:
            links[last_heavy], last_heavy = member, member
        else:
            links[last_light], last_light = member, member
    links[last_heavy] = links[last_light] = end
    return steps


@kernel("void(i8[::1], i8[::1], i8[::1], i8[::1], i8[::1], b1, i8)")
def _search(
    lengths: Ints, owners: Ints, links: Ints, sums: Ints, settled: Ints, may_move: bool, steps: int
) -> None:
    """Finds a swap for the bin that is furthest from the mean, again and again.

    Each bin is a linked list from its longest member to its shortest. It starts at
    `links[end + bin]` and stops at `end`, whose length is zero.
    """
    end, bins, total = len(owners), len(sums), 0
    for i in range(end - 1, -1, -1):
        links[i], links[end + owners[i]] = links[end + owners[i]], i
        sums[owners[i]] += lengths[i]
        total += lengths[i]
    while steps > 0:
        worst, furthest, heaviest, lightest = 0, -1, 0, 0
        for one in range(bins):
            heaviest = one if sums[one] > sums[heaviest] else heaviest
            lightest = one if sums[one] < sums[lightest] else lightest
            if not settled[one] and abs(sums[one] - total // bins) > furthest:
                worst, furthest = one, abs(sums[one] - total // bins)
        if furthest < 0 or sums[heaviest] - sums[lightest] <= 1:
            return
        before, settled[worst] = sums[worst], 1
        other = lightest if before > total // bins else heaviest
        for _ in range(bins):
            heavy, light = (worst, other) if before > sums[other] else (other, worst)
            steps -= 1 + _swap(lengths, owners, links, sums, heavy, light, may_move)
            if sums[worst] != before:
                settled[worst] = settled[other] = 0
                break
            other = other + 1 if other + 1 < bins else 0
        steps -= bins // 4

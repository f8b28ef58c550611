"""What it takes to draw and read rows, told in constant time. The arena asks for its own part.

A request for few rows can cause the work of many, since an index may have to be built first.
"""

import math

from replayhub.protocol import messages

from .. import scratch
from ..contents import Contents
from .queries import Query

# A step's slot, id, weight and the like; what it takes to draw a row; a step that a return sums.
_PER_STEP, _PER_DRAW, _PER_REWARD = 64, 64, 28
# The slot at an offset, and whether it is real.
_PER_OFFSET = 9
# To list a frame or a value of variable length.
_PER_HANDLE = 64
# Draws without replacement cannot overlap their cache misses, and each changes the tree twice.
_ROWS_PER_DISTINCT_DRAW = 3
# To find a goal, or the end of an episode, in the skip list.
_ROWS_PER_SEARCH = 16
# `get_episodes` stops at 16 MiB, and a step takes over 40 bytes.
_STEPS_IN_A_REPLY = 400_000


def need_to_sample(contents: Contents, query: Query) -> None:
    """The steps of whole episodes are asked for later, once they are counted."""
    request = query.request
    count = request.n * query.group_size
    row_bytes, row_work = _row_cost(contents, query)
    size, rows = _PER_DRAW * count, row_work * count
    if request.hindsight is not None or request.whole_episodes:
        rows *= _ROWS_PER_SEARCH
    order = contents.delivery.traits.order
    if not query.options.replace and (order is None or order.column):
        rows += request.n * _ROWS_PER_DISTINCT_DRAW
        size += scratch.of_one_pass(request.n, contents.slots.size)
    if not request.whole_episodes:
        size += row_bytes * count * (2 if request.hindsight else 1)
    scratch.need(size, rows)
    need_to_index(contents, query, weighs=request.normalize == "buffer")


def need_to_list(contents: Contents, query: Query) -> None:
    """For a shard's next items."""
    count = min(query.request.n, contents.slots.size)
    scratch.need(_PER_DRAW * count + scratch.of_one_pass(count, contents.slots.size), 4 * count)
    need_to_index(contents, query, weighs=query.request.normalize == "buffer")


def need_to_index(contents: Contents, query: Query, *, weighs: bool = False) -> None:
    slots, window = contents.slots, query.window
    population = contents.episodes.kept_starts(window) if window else contents.sampler.population
    if population is None:
        built = False
    elif contents.delivery.traits.by_mass:
        built = population.has_tree("lightest" if weighs else "masses")
    else:
        built = window is None or population.has_tree("occupancy")
    if not built:
        scratch.need(0, slots.high_water)


def need_to_read(contents: Contents, query: Query, count: int) -> None:
    row_bytes, row_work = _row_cost(contents, query)
    scratch.need((row_bytes + 36) * count, row_work * count)


def need_to_find_episodes(contents: Contents, count: int) -> None:
    """For `get_episodes`, whose reply ends with a whole episode."""
    longest = contents.episodes.whole.longest
    scratch.need(0, count * _ROWS_PER_SEARCH + min(count * longest, _STEPS_IN_A_REPLY + longest))


def need_to_keep(rows: messages.Rows) -> None:
    """For the copy of a reply that a retry would get."""
    size = _PER_STEP * rows.ids.shape[0]
    for leaf in rows.items:
        size += leaf.data.nbytes + (leaf.lengths.data.nbytes if leaf.lengths else 0)
        if table := leaf.frames and leaf.frames.table:
            size += table.data.nbytes + (table.patches.data.nbytes if table.patches else 0)
    scratch.need(size)


def _row_cost(contents: Contents, query: Query) -> list[int]:
    """The bytes and the work for one row of a reply. A query's copies share the result."""
    if query.row_cost:
        return query.row_cost
    request, gather = query.request, contents.columns.gather
    size, work = _PER_STEP * query.span, query.span * (request.n_step or 1)
    if request.gamma is not None:
        size += _PER_REWARD * work + 40 * query.span
    for group in query.groups:
        handles = gather(group.indirect).row_bytes // 4 if group.indirect else 0
        size += (gather(group.plain).row_bytes + _PER_HANDLE * handles) * math.prod(group.axes)
    for each in query.offsets:
        size += (_PER_OFFSET + len(each.names)) * each.neighbours.count
        work += each.neighbours.work(_ROWS_PER_SEARCH)
    query.row_cost[:] = size, work
    return query.row_cost

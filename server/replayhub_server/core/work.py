"""How much work a call can cause, told in constant time and without changing anything.

Each answer is an upper estimate in rows. A row is about what it takes to draw or store one small
item. A request for few rows can cause many: an index may have to be built first, for instance.
"""

from .contents import Contents
from .sampling.queries import Query

# Following this many links takes as long as a row.
_LINKS_PER_ROW = 16
# To find a goal, or the end of an episode, in the skip list.
_ROWS_PER_SEARCH = 16
# Draws without replacement cannot overlap their cache misses, and each changes the tree twice.
_ROWS_PER_DISTINCT_DRAW = 4
_BYTES_PER_ROW = 256
# `get_episodes` stops at 16 MiB, and a step takes over 40 bytes.
_STEPS_IN_A_REPLY = 400_000


def of_sample(contents: Contents, query: Query) -> int:
    """Also for `Reader.lacks_items` and `Reader.shard_stats`, which build what a draw needs."""
    request, slots, episodes = query.request, contents.slots, contents.episodes
    rows = request.n * (request.n_step or 1) * (request.sequence_length or 1)
    if request.hindsight is not None:
        rows *= _ROWS_PER_SEARCH
    if request.whole_episodes:
        rows *= episodes.whole.longest + _ROWS_PER_SEARCH
    order = contents.delivery.traits.order
    if not query.options.replace and (order is None or order.column):
        rows += request.n * (_ROWS_PER_DISTINCT_DRAW - 1)
    population = slots if query.window is None else episodes.kept_starts(query.window)
    if population is None:
        built = False
    elif contents.delivery.traits.by_mass:
        built = population.has_tree("lightest" if request.normalize == "buffer" else "masses")
    else:
        built = population is slots or population.has_tree("occupancy")
    return rows if built else rows + slots.high_water


def of_store(contents: Contents, count: int, nbytes: int) -> int:
    """Also for an update of fields. `nbytes` is the size of all the values."""
    slots, columns, config = contents.slots, contents.columns, contents.config
    layout, rows = columns.layout, nbytes // _BYTES_PER_ROW
    if layout.indirect:
        rows += columns.arena.rehashes(count * layout.references)
    if config.max_bytes and contents.eviction and contents.stored_bytes + nbytes > config.max_bytes:
        # One large item can push out many small ones, which free at least their columns.
        count += min(nbytes // max(layout.plain_bytes, 1), slots.size)
        rows += contents.eviction.rows_before_ranking()
    return rows + of_delete(contents, count)


def of_delete(contents: Contents, count: int) -> int:
    """Each step that comes or goes changes the windows that reach it."""
    links = min(count * contents.episodes.window_steps, 4 * contents.slots.high_water)
    return count + links // _LINKS_PER_ROW


def of_episodes(contents: Contents, count: int) -> int:
    """For `Reader.get_episodes`, whose reply ends with a whole episode."""
    longest = contents.episodes.whole.longest
    return count * _ROWS_PER_SEARCH + min(count * longest, _STEPS_IN_A_REPLY + longest)

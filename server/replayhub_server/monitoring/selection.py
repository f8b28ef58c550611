"""Chooses items to show. It builds no tree, which every later store would have to update."""

from typing import NamedTuple

import numpy as np

from ..core import scratch
from ..core.index.slots import Slots
from ..core.kernels import Ints, kernel

# Below this share of live slots, guessing costs more than listing them.
_DENSE = 1 / 64
# So many slots' keys and ids stay in the nearest cache between two loops over them.
_BLOCK = 2048
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
# The pass takes about as long for this many slots as a draw does for one row.
_SLOTS_PER_ROW = 64


class Cursor(NamedTuple):
    """A place in an order. It keeps its meaning when the item that marked it is gone."""

    key: int
    id: int


def at_random(slots: Slots, count: int, rng: np.random.Generator) -> Ints:
    """About `count` distinct live slots, at most, in random order. All, if there are no more."""
    ids = slots.ids[: slots.high_water]
    if slots.size <= 4 * count or slots.size < _DENSE * slots.high_water:
        scratch.need(16 * slots.size, slots.high_water)
        return rng.permutation(np.flatnonzero(ids))[:count]
    guesses = np.unique(
        rng.integers(0, slots.high_water, (2 * count + 16) * slots.high_water // slots.size)
    )
    return rng.permutation(guesses[ids[guesses] != 0])[:count]


def in_order(
    slots: Slots, keys: Ints, count: int, *, descending: bool, after: Cursor | None
) -> tuple[Ints, int]:
    """The first `count` live slots after the cursor, by key and then id, and how many follow it.

    It is one pass over the keys and ids, whose cost depends neither on them nor on the cursor.
    """
    if not slots.size:
        return np.empty(0, np.int64), 0
    scratch.need(0, slots.high_water // _SLOTS_PER_ROW)
    # Inverting every bit reverses the order.
    flip = 0 if descending else -1
    key, item_id = (after.key ^ flip, after.id ^ flip) if after else (_HIGHEST, _HIGHEST)
    ids, keys = slots.ids[: slots.high_water], keys[: slots.high_water]
    chosen = np.empty(count, np.int64)
    following = _largest_below(keys, ids, flip, key, item_id, chosen)
    return slots.find(chosen[:following]), following


@kernel("UniTuple(i8, 3)(i8[::1], i8[::1], i8, i8, i8, i8)", inner=True)
def _largest_of_block(
    keys: Ints, ids: Ints, block: int, flip: int, bound_key: int, bound_id: int
) -> tuple[int, int, int]:
    """The largest key and id below the bound, and how many are below it.

    The loops have no branches, so that the compiler turns them into vector instructions.
    """
    keys, ids = keys[block * _BLOCK :][:_BLOCK], ids[block * _BLOCK :][:_BLOCK]
    best_key, best_id, count = _LOWEST, _LOWEST, 0
    for i in range(len(ids)):
        # Without its sign, a priority of -0.0 is 0.
        key, item_id = keys[i] & _HIGHEST ^ flip, ids[i] ^ flip
        below = (ids[i] != 0) & ((key < bound_key) | (key == bound_key) & (item_id < bound_id))
        best_key = max(best_key, key if below else _LOWEST)
        count += below
    limit = bound_id if best_key == bound_key else _HIGHEST
    for i in range(len(ids) if count else 0):
        key, item_id = keys[i] & _HIGHEST ^ flip, ids[i] ^ flip
        tied = (ids[i] != 0) & (key == best_key) & (item_id < limit)
        best_id = max(best_id, item_id if tied else _LOWEST)
    return best_key, best_id, count


@kernel("i8(i8[::1], i8[::1], i8, i8, i8, i8[::1])")
def _largest_below(
    keys: Ints, ids: Ints, flip: int, bound_key: int, bound_id: int, chosen: Ints
) -> int:
    """Fills `chosen` with ids, as far as there are any. Returns how many are below the bound."""
    blocks = -(-len(ids) // _BLOCK)
    best_keys, best_ids, total = np.empty(blocks, np.int64), np.empty(blocks, np.int64), 0
    for block in range(blocks):
        key, item_id, count = _largest_of_block(keys, ids, block, flip, bound_key, bound_id)
        best_keys[block], best_ids[block] = key, item_id
        total += count
    for n in range(min(len(chosen), total)):
        top, key, item_id = 0, _LOWEST, _LOWEST
        for block in range(blocks):
            if best_keys[block] > key or (best_keys[block] == key and best_ids[block] > item_id):
                top, key, item_id = block, best_keys[block], best_ids[block]
        chosen[n] = item_id ^ flip
        best_keys[top], best_ids[top], _ = _largest_of_block(keys, ids, top, flip, key, item_id)
    return total

"""A wide min tree: finds the first few items in some order, without changing anything."""

import heapq

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny

from .. import scratch
from ..kernels import FAN_OUT, Floats, Ints, kernel, level_starts

# Items are ordered by (sign * key, id_sign * id). The leaves are the columns themselves; each
# node above them holds the least such pair below it.
_TREE = "f8[::1], i8[::1], i8[::1], f8[::1], i8[::1], f8, i8, f8, b1"
# Searching one node takes as long as sorting this many slots, so a long search gives way to a sort.
_SLOTS_PER_NODE, _FEW_NODES = 32, 4096


@kernel("Tuple((f8, i8))(f8[::1], i8[::1], f8, i8, f8, b1, i8)", inner=True)
def _rank(
    keys: Floats, ids: Ints, sign: float, id_sign: int, floor: float, integers: bool, slot: int
) -> tuple[float, int]:
    if slot >= len(ids) or ids[slot] == 0:
        return np.inf, 0
    if sign == 0:
        return 0.0, id_sign * ids[slot]
    # A column of int64 comes as a float64 view. A second signature would double the compiling.
    key = float(np.float64(keys[slot]).view(np.int64)) if integers else keys[slot]
    if key <= floor:
        return np.inf, 0
    return sign * key, id_sign * ids[slot]


@kernel(f"void({_TREE}, i8[::1], b1)")
def _update(
    node_keys: Floats,
    node_ties: Ints,
    starts: Ints,
    keys: Floats,
    ids: Ints,
    sign: float,
    id_sign: int,
    floor: float,
    integers: bool,
    slots: Ints,
    same_items: bool,
) -> None:
    dirty = slots.copy()
    if same_items:
        # A new key matters only to an item that was the first of its node, or is now.
        count = 0
        for slot in slots:
            node = slot // FAN_OUT
            key, _ = _rank(keys, ids, sign, id_sign, floor, integers, slot)
            dirty[count] = slot
            count += key <= node_keys[node] or node_ties[node] == id_sign * ids[slot]
        dirty = dirty[:count]
    for level in range(len(starts) - 1):
        count, previous = 0, -1
        for i in range(len(dirty)):
            parent = dirty[i] // FAN_OUT
            if parent == previous:
                continue
            previous = parent
            best_key, best_tie = np.inf, 0
            for child in range(parent * FAN_OUT, (parent + 1) * FAN_OUT):
                if level:
                    key, tie = node_keys[starts[level] + child], node_ties[starts[level] + child]
                else:
                    key, tie = _rank(keys, ids, sign, id_sign, floor, integers, child)
                if key < best_key or (key == best_key and tie < best_tie):
                    best_key, best_tie = key, tie
            node = starts[level + 1] + parent
            if node_keys[node] != best_key or node_ties[node] != best_tie:
                node_keys[node], node_ties[node] = best_key, best_tie
                dirty[count] = parent
                count += 1
        dirty = dirty[:count]


@kernel(f"i8({_TREE}, i8[::1], i8)")
def _first(
    node_keys: Floats,
    node_ties: Ints,
    starts: Ints,
    keys: Floats,
    ids: Ints,
    sign: float,
    id_sign: int,
    floor: float,
    integers: bool,
    found: Ints,
    most_nodes: int,
) -> int:
    """Fills `found` as far as there are items, and returns how far. -1 if it runs out of nodes."""
    count, taken, passed = len(found), 0, np.iinfo(np.int64).min
    frontier = [(0.0, 0, len(starts) - 1, 0)]
    while taken < count and frontier:
        if (most_nodes := most_nodes - 1) < 0:
            return -1
        _, tie, level, index = heapq.heappop(frontier)
        if level == 0:
            # Nothing is between consecutive ids, so by age a ring's runs need no search.
            while taken < count and (sign or tie > passed):
                found[taken], passed = index, tie
                taken += 1
                index, tie = index + id_sign, tie + 1
                if sign or not (tie and 0 <= index < len(ids) and id_sign * ids[index] == tie):
                    break
            continue
        for child in range(index * FAN_OUT, (index + 1) * FAN_OUT):
            if level > 1:
                node = starts[level - 1] + child
                key, tie = node_keys[node], node_ties[node]
            else:
                key, tie = _rank(keys, ids, sign, id_sign, floor, integers, child)
            if key < np.inf and (level > 1 or sign or tie > passed):
                heapq.heappush(frontier, (key, tie, level - 1, child))
    return taken


class OrderTree:
    """Live items by `sign * keys`, then by age. Keys at or under `floor` are left out.

    `keys` are float64 or int64. Integers are compared as float64, so exactly up to 2**53.
    """

    def __init__(
        self,
        ids: Ints,
        keys: NDArrayAny,
        sign: int,
        *,
        newest_first: bool = False,
        floor: float = -np.inf,
    ) -> None:
        starts = level_starts(len(ids))
        starts -= starts[1]
        self._keys = np.full(starts[-1] + 1, np.inf)
        ties = np.zeros(starts[-1] + 1, np.int64)
        id_sign = -1 if newest_first else 1
        self._tree = (
            *(self._keys, ties, starts, keys.view(np.float64), ids),
            *(float(sign), id_sign, float(floor), keys.dtype == np.int64),
        )
        self._sign, self._id_sign, self._floor = sign, id_sign, floor
        self._ids, self._column = ids, keys
        self._most_nodes = max(_FEW_NODES, len(ids) // _SLOTS_PER_NODE)

    def refresh(self, slots: Ints, *, same_items: bool = False) -> None:
        _update(*self._tree, slots, same_items)

    def first(self, count: int) -> Ints:
        found = np.empty(count, np.int64)
        # By age, one node may give a whole run of items. By key, each item takes a node.
        hopeless = count > self._most_nodes and self._sign
        taken = -1 if hopeless else _first(*self._tree, found, self._most_nodes)
        if taken >= 0:
            return found[:taken]
        scratch.need(0, len(self._ids))
        return self._first_by_sorting(count)

    def _first_by_sorting(self, count: int) -> Ints:
        slots = np.flatnonzero(self._ids)
        if self._sign:
            slots = slots[self._column[slots] > self._floor]
        if count < len(slots):
            keys = self._keys_of(slots)
            slots = slots[keys <= np.partition(keys, count - 1)[count - 1]]
        # A ring is two sorted runs, which the stable sort merges in one pass.
        slots = slots[self._ids[slots].argsort(kind="stable")[:: self._id_sign]]
        if self._sign:
            slots = slots[self._keys_of(slots).argsort(kind="stable")]
        return slots[:count]

    def _keys_of(self, slots: Ints) -> NDArrayAny:
        if self._sign:
            return self._column[slots] * float(self._sign)
        return self._ids[slots] * self._id_sign

    def first_key(self, default: float) -> float:
        key = float(self._keys[-1])
        return default if key == np.inf else self._sign * key

"""Which item is in which slot, and the trees that answer questions about them."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import numpy as np

from .change import Change
from .id_table import IdTable
from .kernels import Floats, Ints
from .order_tree import OrderTree
from .sum_tree import SumTree

_Tree = TypeVar("_Tree", SumTree, OrderTree)

# An upper bound: three columns (24), the id table (16), three sum trees (26) and five order
# trees (6).
BYTES_PER_SLOT = 72


class Slots:
    """Items never move, and any slot may be empty.

    Each tree is built when it is first asked for and kept current from then on. It depends only
    on the columns, so a buffer loaded from disk behaves exactly like one that never stopped.
    """

    def __init__(self, capacity: int, mass_of: Callable[[Floats], Floats]) -> None:
        self._table = IdTable(capacity)
        self._mass_of = mass_of
        self.capacity = capacity
        self.ids = self._table.ids
        self.priorities = np.zeros(capacity, np.float64)
        self.times_sampled = np.zeros(capacity, np.int64)
        self.size = 0
        # No slot from here on has been used.
        self.reach = 0
        self._trees: list[SumTree | OrderTree] = []
        self._priority_trees: list[SumTree | OrderTree] = []

    def find(self, ids: Ints) -> Ints:
        return self._table.find(ids)

    def live_ids(self) -> Ints:
        ids = self.ids[: self.reach]
        # A ring is two sorted runs, which the stable sort merges in one pass.
        return np.sort(ids[ids != 0], kind="stable")

    def vacant(self, count: int) -> Ints:
        """The lowest `count` empty slots."""
        holes = min(count, self.reach - self.size)
        unused = np.arange(self.reach, self.reach + count - holes, dtype=np.int64)
        if not holes:
            return unused
        return np.concatenate([self._holes.locate(np.arange(holes, dtype=np.float64)), unused])

    def apply(self, change: Change) -> None:
        slots = change.slots
        if change.ids is not None and len(slots):
            self.size += len(slots) - self._table.vacate(slots)
            self._table.occupy(slots, change.ids)
            self.reach = max(self.reach, int(slots.max()) + 1)
            self.times_sampled[slots] = 0
        if change.times_sampled is not None:
            self.times_sampled[slots] = change.times_sampled
        if change.priorities is not None:
            self.priorities[slots] = change.priorities
            for tree in self._priority_trees if change.ids is None else self._trees:
                tree.refresh(slots)
        if change.removed is not None:
            self.size -= self._table.vacate(change.removed)
            for tree in self._trees:
                tree.refresh(change.removed)

    def remeasure(self, mass_of: Callable[[Floats], Floats]) -> None:
        """Give every item the mass that a new rule assigns to its priority."""
        self._mass_of = mass_of
        if "masses" in vars(self):
            self.masses.mass_of = self._mass_by_slot()
        for tree in self._priority_trees:
            self._fill(tree)

    @cached_property
    def occupancy(self) -> SumTree:
        ids = self.ids
        return self._adopt(SumTree(self.capacity, lambda slots: (ids[slots] != 0) * 1.0))

    @cached_property
    def _holes(self) -> SumTree:
        ids = self.ids
        return self._adopt(SumTree(self.capacity, lambda slots: (ids[slots] == 0) * 1.0))

    @cached_property
    def masses(self) -> SumTree:
        return self._adopt(SumTree(self.capacity, self._mass_by_slot()), by_priority=True)

    def _mass_by_slot(self) -> Callable[[Ints], Floats]:
        # No tree refers to self: a cycle would keep a dropped buffer's memory until the next GC.
        mass_of, priorities, ids = self._mass_of, self.priorities, self.ids
        return lambda slots: mass_of(priorities[slots]) * (ids[slots] != 0)

    @cached_property
    def lightest(self) -> OrderTree:
        return self._adopt(OrderTree(self.ids, self.masses.masses, 1, floor=0), by_priority=True)

    @cached_property
    def lowest(self) -> OrderTree:
        return self._adopt(OrderTree(self.ids, self.priorities, 1), by_priority=True)

    @cached_property
    def highest(self) -> OrderTree:
        return self._adopt(OrderTree(self.ids, self.priorities, -1), by_priority=True)

    @cached_property
    def oldest(self) -> OrderTree:
        # Ids only increase, so they are the items' ages.
        return self._adopt(OrderTree(self.ids, self.priorities, 0))

    @cached_property
    def newest(self) -> OrderTree:
        return self._adopt(OrderTree(self.ids, self.priorities, 0, newest_first=True))

    def _adopt(self, tree: _Tree, *, by_priority: bool = False) -> _Tree:
        self._fill(tree)
        self._trees.append(tree)
        if by_priority:
            self._priority_trees.append(tree)
        return tree

    def _fill(self, tree: SumTree | OrderTree) -> None:
        # In pieces, so that a rebuild needs no second copy of a column.
        for start in range(0, self.reach, 1 << 16):
            tree.refresh(np.arange(start, min(start + (1 << 16), self.reach), dtype=np.int64))

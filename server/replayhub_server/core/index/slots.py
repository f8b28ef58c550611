"""Which item is in which slot, and the trees that answer questions about them."""

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.mass import MassRule
from replayhub.protocol.messages import DrawOrder

from ..change import Change
from ..gather import Gather
from ..kernels import Floats, Ints, by_address
from ..system_columns import SYSTEM_COLUMNS, system_bytes
from .id_table import IdTable
from .max_priority import MaxPriority
from .order_tree import OrderTree
from .population import Population
from .sum_tree import SumTree

# For the sampler and the eviction rule together.
MAX_ORDER_TREES = 4


def bytes_per_slot() -> int:
    """An upper bound."""
    ids_and_priorities, id_table, three_sum_trees = 16, 16, 26
    # Each takes 16/15 bytes, and `lightest` is one more.
    order_trees = MAX_ORDER_TREES + 2
    return ids_and_priorities + id_table + three_sum_trees + order_trees + system_bytes()


class Items(Population):
    """The slots where `ids` is not zero, which can also be put in order."""

    def __init__(
        self, ids: Ints, priorities: Floats, system: dict[str, NDArrayAny], rule: MassRule
    ) -> None:
        super().__init__(ids, ids, priorities, rule)
        self.system = system
        self._order_trees: dict[DrawOrder, OrderTree] = {}
        self._system_trees: list[tuple[str, OrderTree]] = []

    def column(self, name: str) -> NDArrayAny:
        """The priorities or a system column, by the name that it has in a reply."""
        return self.priorities if name == "priorities" else self.system[name]

    def live_ids(self) -> Ints:
        ids = self.ids[: self.high_water]
        # A ring is two sorted runs, which the stable sort merges in one pass.
        return np.sort(ids[ids != 0], kind="stable")

    def order_tree(self, order: DrawOrder) -> OrderTree:
        """The live items in this order. The tree is built once, and kept current from then on."""
        if (tree := self._order_trees.get(order)) is not None:
            return tree
        assert len(self._order_trees) < MAX_ORDER_TREES, "the memory bound allows no more"
        name = order.column
        # Without a column, only ids count. They only increase, so they are the items' ages.
        sign = 0 if name is None else -1 if order.descending else 1
        keys = self.column(name or "priorities")
        tree = OrderTree(self.ids, keys, sign, newest_first=order.newest_first)
        self._order_trees[order] = self._keep_current(tree, by_priority=name == "priorities")
        if name in self.system:
            self._system_trees.append((name, tree))
        return tree

    def refresh_system(self, change: Change) -> None:
        """For its system columns, where the same items are there as before."""
        for name, tree in self._system_trees:
            if change.system and name in change.system:
                tree.refresh(by_address(change.slots), same_items=True)


class Slots(Items):
    """All live items. They never move, and any slot may be empty."""

    def __init__(self, capacity: int, rule: MassRule) -> None:
        self.table = IdTable(capacity)
        self.find, ids = self.table.find, self.table.ids
        declared = SYSTEM_COLUMNS.items()
        system = {name: np.zeros(capacity, column.dtype) for name, column in declared}
        super().__init__(ids, np.zeros(capacity, np.float64), system, rule)
        # What each request needs of the declarations, looked up once.
        self.in_replies = [name for name, column in declared if column.in_replies]
        self._defaults = [(self.system[name], column.default) for name, column in declared]
        self.numbers = Gather([ids, self.priorities, *self.system.values()])
        self.priority_max = MaxPriority(ids, self.priorities)
        # The empty slots below `high_water`, from the first removal on.
        self._holes: SumTree | None = None

    def newest_id(self) -> int:
        return int(self.ids[: self.high_water].max(initial=0))

    def vacant(self, count: int) -> Ints:
        """The lowest `count` empty slots."""
        holes = min(count, self.high_water - self.size)
        unused = np.arange(self.high_water, self.high_water + count - holes, dtype=np.int64)
        if not holes:
            return unused
        lowest = self._hole_tree().locate(np.arange(holes, dtype=np.float64))
        return np.concatenate([lowest, unused])

    def find_holes(self) -> None:
        """After a load, so that the first store need not look at every slot."""
        if self.size < self.high_water:
            self._hole_tree()

    def apply(self, change: Change) -> None:
        slots = change.slots
        if change.ids is not None and len(slots):
            where = change.where
            self.size += len(slots) - self.table.vacate(slots)
            self.table.occupy(slots, change.ids)
            if self.high_water < self.capacity:
                highest = where.stop - 1 if isinstance(where, slice) else slots.max()
                self.high_water = max(self.high_water, int(highest) + 1)
            for column, default in self._defaults:
                column[where] = default
        if change.system is not None:
            for name, values in change.system.items():
                self.system[name][slots] = values
            # New items refresh every tree below.
            if self._system_trees and change.ids is None:
                self.refresh_system(change)
        if change.priorities is not None:
            self.priority_max.assign(slots, change.priorities)
            if change.ids is None:
                self.refresh_priorities(slots, same_items=True)
            else:
                self.refresh(slots)
        if change.removed is not None:
            if self._holes is None:
                self._hole_tree()
            removed = by_address(change.removed)
            self.size -= self.table.vacate(removed)
            self.refresh(removed)

    def _hole_tree(self) -> SumTree:
        if self._holes is None:
            ids = self.ids
            self._holes = SumTree(self.capacity, lambda slots: (ids[slots] == 0) * 1.0)
            self._trees.append(self._holes)
        # It starts empty, which is right unless a snapshot has left slots out.
        if self._holes.positive != self.high_water - self.size:
            self._fill(self._holes)
        return self._holes

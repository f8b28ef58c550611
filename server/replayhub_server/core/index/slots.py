"""Which item is in which slot, and the trees that answer questions about them."""

from functools import cached_property

import numpy as np

from replayhub.protocol.mass import MassRule

from ..change import Change
from ..kernels import Ints
from .fetching import Fetcher
from .id_table import IdTable
from .max_priority import MaxPriority
from .order_tree import OrderTree
from .population import Population
from .sum_tree import SumTree

# An upper bound: three columns (24), the id table (16), three sum trees (26) and five order
# trees (6).
BYTES_PER_SLOT = 72


class Slots(Population):
    """All live items. They never move, and any slot may be empty."""

    def __init__(self, capacity: int, rule: MassRule) -> None:
        self._table = IdTable(capacity)
        ids = self._table.ids
        super().__init__(ids, ids, np.zeros(capacity, np.float64), rule)
        self.times_sampled = np.zeros(capacity, np.int64)
        self.ceiling = MaxPriority(ids, self.priorities)
        self.fetcher = Fetcher((ids, self.priorities, self.times_sampled))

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
        slots, where = change.slots, change.where
        if change.ids is not None and len(slots):
            self.size += len(slots) - self._table.vacate(slots)
            self._table.occupy(slots, change.ids)
            self.reach = max(self.reach, int(slots.max()) + 1)
            self.times_sampled[where] = 0
        if change.times_sampled is not None:
            self.times_sampled[where] = change.times_sampled
        if change.priorities is not None:
            self.priorities[where] = change.priorities
            self.ceiling.refresh(slots)
            if change.ids is None:
                self.reweigh(slots, same_items=True)
            else:
                self.refresh(slots)
        if change.removed is not None:
            self.size -= self._table.vacate(change.removed)
            self.refresh(change.removed)

    @cached_property
    def _holes(self) -> SumTree:
        ids = self.ids
        return self._adopt(SumTree(self.capacity, lambda slots: (ids[slots] == 0) * 1.0))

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

"""Some of a buffer's items, which a sampler or an eviction rule can treat as if they were all."""

import numpy as np

from ..change import Change
from ..kernels import Ints, Mask
from .slots import MAX_ORDER_TREES, Items, Slots

# An upper bound: the ids, a sum tree, and the order trees.
BYTES_PER_SLOT = 8 + 9 + MAX_ORDER_TREES


class Subset(Items):
    """Its `ids` are 0 for the other items."""

    def __init__(self, slots: Slots) -> None:
        ids = np.zeros(slots.capacity, np.int64)
        super().__init__(ids, slots.priorities, slots.system, slots.rule)
        self._all = slots

    def assign(self, slots: Ints, members: Mask) -> None:
        """`slots` are distinct."""
        ids, before = self._all.ids[slots] * members, self.ids[slots]
        if (differs := ids != before).any():
            self.size += int(np.count_nonzero(ids) - np.count_nonzero(before))
            self.ids[slots], self.high_water = ids, self._all.high_water
            self.refresh(slots[differs])

    def follow(self, change: Change) -> None:
        """Its new priorities and system columns, for items that were there already."""
        if change.priorities is not None:
            self.refresh_priorities(change.slots, same_items=True)
        if change.system is not None:
            self.refresh_system(change)

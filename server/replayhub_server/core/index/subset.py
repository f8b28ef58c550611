"""Some of a buffer's items, which a sampler or an eviction rule can treat as if they were all."""

import numpy as np

from ..change import Change
from ..kernels import Ints, Mask, kernel
from .slots import MAX_ORDER_TREES, Items, Slots

# An upper bound: the ids, a sum tree, and the order trees.
BYTES_PER_SLOT = 8 + 9 + MAX_ORDER_TREES


@kernel("UniTuple(i8, 2)(i8[::1], i8[::1], i8[::1], b1[::1], i8[::1])")
def _assign(ids: Ints, all_ids: Ints, slots: Ints, members: Mask, changed: Ints) -> tuple[int, int]:
    """Returns how many slots it has listed in `changed`, and how many more members there are."""
    count = more = 0
    for i in range(len(slots)):
        slot = slots[i]
        new = all_ids[slot] if members[i] else 0
        if new != ids[slot]:
            more += int(new != 0) - int(ids[slot] != 0)
            ids[slot], changed[count] = new, slot
            count += 1
    return count, more


class Subset(Items):
    """Its `ids` are 0 for the other items."""

    def __init__(self, slots: Slots) -> None:
        ids = np.zeros(slots.capacity, np.int64)
        super().__init__(ids, slots.priorities, slots.system, slots.rule)
        self._all = slots

    def assign(self, slots: Ints, members: Mask) -> None:
        """A slot may repeat, with the same value."""
        changed = np.empty(len(slots), np.int64)
        count, more = _assign(self.ids, self._all.ids, slots, members, changed)
        if count:
            self.size, self.high_water = self.size + more, self._all.high_water
            self.refresh(changed[:count])

    def follow(self, change: Change) -> None:
        """Its new priorities and system columns, for items that were there already."""
        if change.priorities is not None:
            self.refresh_priorities(change.slots, same_items=True)
        if change.system is not None:
            self.refresh_system(change)

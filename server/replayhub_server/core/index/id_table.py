"""Finds the slot of an id: open addressing over the column of ids, with no object per item."""

import numpy as np
from numpy.typing import NDArray

from ..kernels import Ints, at, is_run, kernel, prefetch

# A cell holds slot + 1, so that a new table is all zeros and costs no memory until it is used.
Cells = NDArray[np.int32]
# A store's ids are consecutive, and so are a ring's slots. This many such items, from an id that
# is a multiple of it, share the cell of the first, negated, until one of them leaves.
_GROUP = 16
_AHEAD = 8


@kernel("i8(i8, i8)", inner=True)
def _home(item_id: int, cells: int) -> int:
    mixed = np.uint64(item_id) * np.uint64(0x9E3779B97F4A7C15)
    return int(np.int64(((mixed >> np.uint64(32)) * np.uint64(cells)) >> np.uint64(32)))


@kernel("i8(i4[::1], i8[::1], i8)", inner=True)
def _cell(cells: Cells, ids: Ints, item_id: int) -> int:
    """The cell that holds `item_id`, or the empty one where it would go."""
    cell = _home(item_id, len(cells))
    while cells[at(cell)] and ids[at(abs(cells[at(cell)]) - 1)] != item_id:
        cell = (cell + 1) & (len(cells) - 1)
    return cell


@kernel("void(i4[::1], i8[::1], i8)", inner=True)
def _erase(cells: Cells, ids: Ints, hole: int) -> None:
    """Shift later entries back instead of leaving a tombstone, which would pile up."""
    wrap = len(cells) - 1
    cell = (hole + 1) & wrap
    while cells[at(cell)]:
        home = _home(ids[at(abs(cells[at(cell)]) - 1)], len(cells))
        if (cell - home) & wrap >= (cell - hole) & wrap:
            cells[hole] = cells[cell]
            hole = cell
        cell = (cell + 1) & wrap
    cells[hole] = 0


@kernel("b1(i8[::1], i8)", inner=True)
def _counts_up(values: Ints, start: int) -> bool:
    """For the length of a group."""
    return start + _GROUP <= len(values) and is_run(values[start : start + _GROUP])


@kernel("i8(i4[::1], i8[::1], i8)", inner=True)
def slot_of(cells: Cells, ids: Ints, item_id: int) -> int:
    """-1 if no slot holds it. The first two arguments are `IdTable.arrays`."""
    entry = cells[at(_cell(cells, ids, item_id & -_GROUP))]
    if entry < 0:
        return int(-entry - 1 + item_id % _GROUP)
    return int(cells[at(_cell(cells, ids, item_id))] - 1)


@kernel("void(i4[::1], i8[::1], i8[::1], i8[::1])")
def _find(cells: Cells, ids: Ints, wanted: Ints, slots: Ints) -> None:
    table, column = cells.ctypes.data, ids.ctypes.data
    for i in range(len(wanted)):
        # Ids that were stored together are mostly asked for together, and are neighbours.
        guess = slots[i - 1] + 1 if i and wanted[i] == wanted[i - 1] + 1 else len(ids)
        if guess < len(ids) and ids[guess] == wanted[i] != 0:
            slots[i] = guess
            continue
        if i + 2 * _AHEAD < len(wanted):
            sooner, later = wanted[i + _AHEAD], wanted[i + 2 * _AHEAD]
            prefetch(table + 4 * _home(later & -_GROUP, len(cells)), 4)
            entry = cells[_home(sooner & -_GROUP, len(cells))]
            prefetch(column + 8 * (abs(entry) - 1), 8)
            if entry >= 0:
                prefetch(table + 4 * _home(sooner, len(cells)), 4)
        slots[i] = slot_of(cells, ids, wanted[i])


@kernel("i8(i4[::1], i8[::1], i8[::1])")
def _vacate(cells: Cells, ids: Ints, slots: Ints) -> int:
    vacated = 0
    for i in range(len(slots)):
        item_id = ids[slots[i]]
        if item_id == 0:
            continue
        if i + _AHEAD * _GROUP < len(slots):
            later = ids[slots[i + _AHEAD * _GROUP]]
            prefetch(cells.ctypes.data + 4 * _home(later & -_GROUP, len(cells)), 4)
        shared = _cell(cells, ids, item_id & -_GROUP)
        if cells[shared] < 0:
            first = -cells[shared] - 1
            _erase(cells, ids, shared)
            if slots[i] == first and _counts_up(slots, i):
                for slot in range(first, first + _GROUP):
                    ids[at(slot)] = 0
                vacated += _GROUP
                continue
            for slot in range(first, first + _GROUP):
                cells[_cell(cells, ids, ids[slot])] = slot + 1
        _erase(cells, ids, _cell(cells, ids, item_id))
        ids[slots[i]] = 0
        vacated += 1
    return vacated


@kernel("void(i4[::1], i8[::1], i8[::1], i8[::1])")
def _occupy(cells: Cells, ids: Ints, slots: Ints, new_ids: Ints) -> None:
    group_end = 0
    for i in range(len(slots)):
        if i >= group_end:
            entry = slots[i] + 1
            later = i + _AHEAD
            if new_ids[i] % _GROUP == 0 and _counts_up(new_ids, i) and _counts_up(slots, i):
                entry, group_end, later = -entry, i + _GROUP, i + _AHEAD * _GROUP
            if later < len(slots):
                prefetch(cells.ctypes.data + 4 * _home(new_ids[later], len(cells)), 4)
            cells[_cell(cells, ids, new_ids[i])] = entry
        ids[at(slots[i])] = new_ids[i]


class IdTable:
    """The id in each slot, 0 where it is empty, and the way back."""

    def __init__(self, capacity: int) -> None:
        self.ids = np.zeros(capacity, np.int64)
        self._cells = np.zeros(1 << (2 * capacity - 1).bit_length(), np.int32)
        self.arrays = self._cells, self.ids

    def find(self, wanted: Ints) -> Ints:
        """The slot of each id, or -1."""
        slots = np.empty(len(wanted), np.int64)
        _find(self._cells, self.ids, wanted, slots)
        return slots

    def vacate(self, slots: Ints) -> int:
        """Empty the slots, and return how many held an item."""
        return _vacate(self._cells, self.ids, slots)

    def occupy(self, slots: Ints, ids: Ints) -> None:
        """Put new ids into distinct, empty slots."""
        _occupy(self._cells, self.ids, slots, ids)

"""Finds the slot of an id: open addressing over the column of ids, with no object per item."""

import numpy as np
from numpy.typing import NDArray

from .kernels import Ints, kernel, prefetch

# A cell holds slot + 1, so that a new table is all zeros and costs no memory until it is used.
_Cells = NDArray[np.int32]
_AHEAD = 8


@kernel("i8(i8, i8)")
def _home(item_id: int, cells: int) -> int:
    mixed = np.uint64(item_id) * np.uint64(0x9E3779B97F4A7C15)
    return int(np.int64(((mixed >> np.uint64(32)) * np.uint64(cells)) >> np.uint64(32)))


@kernel("i8(i4[::1], i8[::1], i8)")
def _cell(cells: _Cells, ids: Ints, item_id: int) -> int:
    """The cell that holds `item_id`, or the empty one where it would go."""
    cell = _home(item_id, len(cells))
    while cells[cell] and ids[cells[cell] - 1] != item_id:
        cell = (cell + 1) & (len(cells) - 1)
    return cell


@kernel("void(i4[::1], i8[::1], i8[::1], i8)")
def _look_ahead(cells: _Cells, ids: Ints, wanted: Ints, i: int) -> None:
    """Fetch the cell of an id that comes later, and the id in that of one that comes sooner."""
    if i + 2 * _AHEAD < len(wanted):
        prefetch(cells.ctypes.data + 4 * _home(wanted[i + 2 * _AHEAD], len(cells)), 4)
    if i + _AHEAD < len(wanted):
        home = _home(wanted[i + _AHEAD], len(cells))
        for cell in range(home, min(home + 2, len(cells))):
            prefetch(ids.ctypes.data + 8 * (cells[cell] - 1), 8)


@kernel("i8[::1](i4[::1], i8[::1], i8[::1])")
def _find(cells: _Cells, ids: Ints, wanted: Ints) -> Ints:
    slots = np.empty(len(wanted), np.int64)
    for i in range(len(wanted)):
        # Ids that were stored together are mostly asked for together, and are neighbours.
        guess = slots[i - 1] + 1 if i and wanted[i] == wanted[i - 1] + 1 else len(ids)
        if guess < len(ids) and ids[guess] == wanted[i] != 0:
            slots[i] = guess
        else:
            _look_ahead(cells, ids, wanted, i)
            slots[i] = cells[_cell(cells, ids, wanted[i])] - 1
    return slots


@kernel("i8(i4[::1], i8[::1], i8[::1])")
def _vacate(cells: _Cells, ids: Ints, slots: Ints) -> int:
    wrap = len(cells) - 1
    vacated = 0
    leaving = ids[slots]
    for i, slot in enumerate(slots):
        _look_ahead(cells, ids, leaving, i)
        if ids[slot] == 0:
            continue
        hole = _cell(cells, ids, ids[slot])
        # Shift later entries back instead of leaving a tombstone, which would pile up.
        cell = (hole + 1) & wrap
        while cells[cell]:
            home = _home(ids[cells[cell] - 1], len(cells))
            if (cell - home) & wrap >= (cell - hole) & wrap:
                cells[hole] = cells[cell]
                hole = cell
            cell = (cell + 1) & wrap
        cells[hole] = 0
        ids[slot] = 0
        vacated += 1
    return vacated


@kernel("void(i4[::1], i8[::1], i8[::1], i8[::1])")
def _occupy(cells: _Cells, ids: Ints, slots: Ints, new_ids: Ints) -> None:
    for i in range(len(slots)):
        _look_ahead(cells, ids, new_ids, i)
        cells[_cell(cells, ids, new_ids[i])] = slots[i] + 1
        ids[slots[i]] = new_ids[i]


class IdTable:
    """The id in each slot, 0 where it is empty, and the way back."""

    def __init__(self, capacity: int) -> None:
        self.ids = np.zeros(capacity, np.int64)
        self._cells = np.zeros(1 << (2 * capacity - 1).bit_length(), np.int32)

    def find(self, wanted: Ints) -> Ints:
        """The slot of each id, or -1."""
        return _find(self._cells, self.ids, wanted)

    def vacate(self, slots: Ints) -> int:
        """Empty the slots, and return how many held an item."""
        return _vacate(self._cells, self.ids, slots)

    def occupy(self, slots: Ints, ids: Ints) -> None:
        """Put new ids into distinct, empty slots."""
        _occupy(self._cells, self.ids, slots, ids)

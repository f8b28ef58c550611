"""Asks memory for a batch's scattered rows all at once, before NumPy reads them one by one."""

from collections.abc import Iterable

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny

from ..kernels import Ints, kernel, prefetch

# The processor fetches ahead by itself within a wider row, and more would not stay in its cache.
_NARROW_BYTES, _MOST_COLUMNS, _MOST_ROWS = 256, 16, 1024


@kernel("void(i8[:, ::1], i8[:])")
def _fetch(columns: Ints, slots: Ints) -> None:
    """Each column is its address and the bytes of a row."""
    for address, width in columns:
        for slot in slots:
            prefetch(address + slot * width, width)


class Fetcher:
    def __init__(self, columns: Iterable[NDArrayAny]) -> None:
        narrow = [(c.ctypes.data, c.strides[0]) for c in columns if c.strides[0] <= _NARROW_BYTES]
        self._columns = np.array(narrow[:_MOST_COLUMNS], np.int64).reshape(-1, 2)

    def ahead(self, slots: Ints) -> None:
        if len(slots) <= _MOST_ROWS and slots.ndim == 1:
            _fetch(self._columns, slots)

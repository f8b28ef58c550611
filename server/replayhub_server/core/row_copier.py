"""Copies the same rows out of several columns, or into them, in one compiled call."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from replayhub.protocol.data.dtypes import NDArrayAny

from .kernels import Ints, copy_bytes, kernel, prefetch

# How many rows are on their way from memory while one is copied, and how much of each. The
# processor fetches the rest of a wide row by itself.
_AHEAD, _PREFETCHED_BYTES = 8, 256


def row_bytes(column: NDArrayAny) -> int:
    return column.itemsize * math.prod(column.shape[1:])


@kernel("void(i8[:, ::1], i8[::1], u1[::1])")
def _gather(table: Ints, slots: Ints, out: NDArray[np.uint8]) -> None:
    """`table` has each column's address, stride and width, and how many bytes to prefetch there."""
    count = len(slots)
    for row in range(count):
        start = np.int64(out.ctypes.data)
        for column in range(len(table)):
            address, stride, width = table[column, 0], table[column, 1], table[column, 2]
            if table[column, 3] and row + _AHEAD < count:
                prefetch(address + slots[row + _AHEAD] * stride, table[column, 3])
            source = address + slots[row] * stride if slots[row] >= 0 else 0
            copy_bytes(start + row * width, source, width)
            start += count * width


@kernel("void(i8[:, ::1], i8[::1], i8[::1])")
def _scatter(table: Ints, slots: Ints, sources: Ints) -> None:
    for row in range(len(slots)):
        for column in range(len(table)):
            address, stride, width = table[column, 0], table[column, 1], table[column, 2]
            copy_bytes(address + slots[row] * stride, sources[column] + row * width, width)


class RowCopier:
    """Reads or writes the same rows of these columns."""

    def __init__(self, columns: Sequence[NDArrayAny]) -> None:
        # The table holds their addresses.
        self.columns = columns
        table = [
            [column.ctypes.data, column.strides[0], row_bytes(column), 0] for column in columns
        ]
        first = table[0] if table else []
        for entry in table:
            address, stride, width, _ = entry
            # Fields that follow each other in a record are prefetched as one.
            if address != first[0] + first[3] or stride != first[1]:
                first = entry
            first[3] = min(first[3] + width, _PREFETCHED_BYTES)
        self._table = np.array(table, np.int64).reshape(-1, 4)
        self.width = sum(map(row_bytes, columns))

    def read(self, slots: Ints, out: NDArray[np.uint8]) -> None:
        """Into `out`: all rows of the first column, then those of the second, and so on.

        A slot of -1 is padding, and gives zeros.
        """
        # The kernels check no bounds.
        assert len(out) == slots.size * self.width
        _gather(self._table, slots.ravel(), out)

    def write(self, slots: Ints, values: Iterable[NDArrayAny]) -> None:
        """`values` has the rows for each column."""
        sources = []
        for column, rows in zip(self.columns, values, strict=True):
            assert rows.shape == (len(slots), *column.shape[1:])
            sources.append(np.ascontiguousarray(rows, column.dtype))
        _scatter(self._table, slots, np.array([rows.ctypes.data for rows in sources], np.int64))

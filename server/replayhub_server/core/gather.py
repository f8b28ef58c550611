"""Copies the same rows out of several columns, in one compiled call."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from replayhub.protocol.data.dtypes import NDArrayAny

from .kernels import Ints, at, copy_bytes, kernel, prefetch

# How many rows are on their way from memory while one is copied, and how much of each. The
# processor fetches the rest of a wide row by itself.
_AHEAD, _PREFETCHED_BYTES = 24, 256


@kernel("void(i8[::1], i8[::1], i8[::1], u1[::1])")
def _gather(addresses: Ints, widths: Ints, slots: Ints, out: NDArray[np.uint8]) -> None:
    target = int(np.int64(out.ctypes.data))
    for column in range(len(widths)):
        address, width = addresses[column], widths[column]
        for row in range(-_AHEAD, len(slots)):
            if row + _AHEAD < len(slots):
                prefetch(address + slots[at(row + _AHEAD)] * width, min(width, _PREFETCHED_BYTES))
            if row >= 0:
                slot = slots[at(row)]
                copy_bytes(target, address + slot * width if slot >= 0 else 0, width)
                target += width


class Gather:
    """For columns in C order."""

    def __init__(self, columns: Sequence[NDArrayAny]) -> None:
        # They must live as long as their addresses are used.
        self._columns = columns
        self.widths = [column[:1].nbytes for column in columns]
        self.row_bytes = sum(self.widths)
        addresses = [column.ctypes.data for column in columns]
        self._arguments = np.array(addresses, np.int64), np.array(self.widths, np.int64)

    def read(self, slots: Ints, out: NDArray[np.uint8]) -> None:
        """Into `out`: all rows of the first column, then those of the second, and so on.

        A slot of -1 is padding, and gives zeros.
        """
        # The kernel checks no bounds.
        assert len(out) == slots.size * self.row_bytes
        _gather(*self._arguments, slots.ravel(), out)

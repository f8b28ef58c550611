"""An array that grows without being copied, and takes memory only where it is written."""

import math
import mmap
import sys
from typing import Any

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny


def _zeros(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


class GrowableArray:
    """Rows that start as zeros. Keep no reference to `array`: growing may move it."""

    def __init__(self, dtype: Any, *row_shape: int) -> None:
        self._dtype, self._row_shape = np.dtype(dtype), row_shape
        self._row_bytes = self._dtype.itemsize * math.prod(row_shape)
        self._map = _zeros(64 * self._row_bytes)
        self.array = self._view()

    def _view(self) -> NDArrayAny:
        return np.frombuffer(self._map, self._dtype).reshape(-1, *self._row_shape)

    def reserve(self, rows: int) -> None:
        if rows <= len(self.array):
            return
        size = max(rows, len(self.array) * 5 // 4) * self._row_bytes
        del self.array
        try:
            self._grow(size)
        except OSError as error:
            raise MemoryError(f"{size:,} bytes: {error}") from None
        finally:
            self.array = self._view()

    def _grow(self, size: int) -> None:
        try:
            # Linux moves the pages. A copy would stall every request, and need them twice.
            self._map.resize(size)
        except (SystemError, AttributeError, BufferError):
            larger = _zeros(size)
            larger.write(self._map)
            self._map = larger

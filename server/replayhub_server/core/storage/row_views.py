"""Wide rows that go from their column to the socket, without being gathered first."""

import math
from typing import cast

import numpy as np

from replayhub.protocol.bodies import LARGE_BYTES
from replayhub.protocol.data.arrays import Leaf, bytes_of
from replayhub.protocol.data.dtypes import NDArrayAny, name_of
from replayhub.protocol.data.tree import Path

from ..kernels import Ints

# A narrower row is copied sooner than a view of it is made.
_WIDE_BYTES = 4096
# A socket takes a few MiB. Copying more than this is quicker, and fails cleanly, before the reply.
MAX_VIEWED_BYTES = 16 << 20


def min_viewed_rows(column: NDArrayAny) -> float:
    """The number of its rows from which a view costs less than a copy."""
    width = column.strides[0]
    return LARGE_BYTES / width if column.size and width >= _WIDE_BYTES else math.inf


class RowView:
    """The rows in these slots, as they were when it was made."""

    def __init__(self, column: NDArrayAny, slots: Ints) -> None:
        self._column, self._slots = column, slots.flatten()
        self._shape = slots.shape + column.shape[1:]
        self._width = column.strides[0]
        self.nbytes = self._width * slots.size

    def __len__(self) -> int:
        return self.nbytes

    def leaf(self, path: Path) -> Leaf:
        """Only `encode_body` can encode it. That leaves large data as a part of its own."""
        return Leaf(name_of(self._column.dtype), self._shape, cast(memoryview, self), path)

    def detach(self) -> None:
        """Copy the rows, because the column is about to change."""
        self._column = self._column.take(self._slots, axis=0)
        self._slots = np.arange(len(self._slots))

    def views(self) -> list[memoryview]:
        """They hold until the buffer next changes, so write or copy them without yielding."""
        data, width = bytes_of(self._column), self._width
        return [data[start : start + width] for start in (self._slots * width).tolist()]

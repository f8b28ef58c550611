"""How a writer holds one field's values until they are sent: one class for each kind of field."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..protocol.data.dtypes import NDArrayAny, dtype_named
from ..protocol.data.fields import Field, cell_shape, fixed_bytes, ragged_of
from ..protocol.data.frames import Coder, Stacking, Stacks
from ..protocol.data.ragged import Ragged
from ..protocol.data.values import Column

# One field's values for one item or a run of items.
Cell = Any
# Gives the cell of the items from `start` to `stop`.
Slicer = Callable[[int, int], Cell]
Tables = dict[int, dict[bytes, int]]
Mask = NDArray[np.bool_]


class ColumnBuilder(Protocol):
    def cell(self, column: Any) -> Cell:
        """A copy of the values, which fit the field."""

    def size_of(self, cell: Cell) -> int:
        """The bytes of its values, at most."""

    def split(self, column: Any, count: int) -> tuple[Slicer, NDArrayAny | int]:
        """For `count` items: how to copy a run of them, and the bytes of each."""

    def join(self, cells: list[Cell]) -> Cell: ...

    def column(self, cell: Cell, start: int, stop: int, tables: Tables) -> Column:
        """Some of a cell's items, to be sent."""

    def blank(self) -> Cell:
        """What stands in for the value of one item that lacks the field."""

    def sizes(self, cell: Cell, count: int) -> NDArrayAny | int:
        """The bytes of each of a cell's `count` items."""

    def select(self, cell: Cell, chosen: Mask) -> Cell: ...


def select_bytes(cell: bytes, chosen: Mask) -> bytes:
    """Some items of a cell in which all have the same size."""
    return np.frombuffer(cell, np.uint8).reshape(len(chosen), -1)[chosen].tobytes()


class PlainBuilder:
    """A cell is bytes."""

    def __init__(self, field: Field) -> None:
        self._dtype, self._shape = dtype_named(field.dtype), field.shape
        self._values = math.prod(field.shape)

    def cell(self, column: NDArrayAny) -> bytes:
        return column.tobytes()

    def size_of(self, cell: bytes) -> int:
        return len(cell)

    def split(self, column: NDArrayAny, count: int) -> tuple[Slicer, int]:
        return lambda start, stop: column[start:stop].tobytes(), column.nbytes // count

    def join(self, cells: list[bytes]) -> bytes:
        return b"".join(cells)

    def column(self, cell: bytes, start: int, stop: int, tables: Tables) -> Column:
        values = np.frombuffer(cell, self._dtype)[start * self._values : stop * self._values]
        if self._dtype.kind == "b":
            # A view of other bytes can hold a true that is not 1, which the server refuses.
            values = values.view(np.uint8) != 0
        return values.reshape(stop - start, *self._shape)

    def blank(self) -> bytes:
        return bytes(self._values * self._dtype.itemsize)

    def sizes(self, cell: bytes, count: int) -> int:
        return len(cell) // count

    def select(self, cell: bytes, chosen: Mask) -> bytes:
        return select_bytes(cell, chosen)


class VariableBuilder:
    """A cell is the bytes of the values, and those of their lengths."""

    def __init__(self, field: Field) -> None:
        self._field = field

    def cell(self, column: Ragged) -> tuple[bytes, bytes]:
        values = column.values
        if values.dtype.kind == "b":
            values = values.view(np.uint8) != 0
        return values.tobytes(), column.lengths.tobytes()

    def size_of(self, cell: tuple[bytes, bytes]) -> int:
        return len(cell[0])

    def split(self, column: Ragged, count: int) -> tuple[Slicer, NDArrayAny]:
        sizes = _item_bytes(column, count)
        return lambda start, stop: self.cell(column.rows(1, slice(start, stop))), sizes

    def join(self, cells: list[tuple[bytes, bytes]]) -> tuple[bytes, bytes]:
        return b"".join(cell[0] for cell in cells), b"".join(cell[1] for cell in cells)

    def column(self, cell: tuple[bytes, bytes], start: int, stop: int, tables: Tables) -> Column:
        return self._ragged(cell).rows(1, slice(start, stop))

    def blank(self) -> tuple[bytes, bytes]:
        return b"", bytes(fixed_bytes(self._field))

    def sizes(self, cell: tuple[bytes, bytes], count: int) -> NDArrayAny:
        return _item_bytes(self._ragged(cell), count)

    def select(self, cell: tuple[bytes, bytes], chosen: Mask) -> tuple[bytes, bytes]:
        return self.cell(self._ragged(cell).rows(1, chosen))

    def _ragged(self, cell: tuple[bytes, bytes]) -> Ragged:
        lengths = np.frombuffer(cell[1], np.int64).reshape(-1, *cell_shape(self._field))
        return ragged_of(self._field, cell[0], lengths)


def _item_bytes(column: Ragged, count: int) -> NDArrayAny:
    return np.asarray(column.cell_bytes().reshape(count, -1).sum(axis=1))


class FramesBuilder:
    """A cell is a list of coded frames, of which equal ones are the same object.

    They are coded in the caller's thread. In the sending thread, each compression would give up
    the GIL and then wait milliseconds for a busy actor to give it back.
    """

    def __init__(self, stacking: Stacking, coder: Coder) -> None:
        self._stacking, self._coder, self._depth = stacking, coder, stacking.depth

    def cell(self, column: NDArrayAny) -> list[bytes]:
        return self._coder.code(column, self._stacking)

    def size_of(self, cell: list[bytes]) -> int:
        return sum(map(len, cell))

    def split(self, column: NDArrayAny, count: int) -> tuple[Slicer, NDArrayAny]:
        coded, depth = self.cell(column), self._depth
        return lambda start, stop: coded[start * depth : stop * depth], self.sizes(coded, count)

    def join(self, cells: list[list[bytes]]) -> list[bytes]:
        return list(itertools.chain.from_iterable(cells))

    def column(self, cell: list[bytes], start: int, stop: int, tables: Tables) -> Column:
        coded = cell[start * self._depth : stop * self._depth]
        return Stacks.of(self._stacking, (stop - start,), coded, tables)

    def blank(self) -> list[bytes]:
        return self.cell(np.zeros(self._stacking.shape, dtype_named(self._stacking.dtype)))

    def sizes(self, cell: list[bytes], count: int) -> NDArrayAny:
        each = np.fromiter(map(len, cell), np.int64, len(cell))
        return np.asarray(each.reshape(count, self._depth).sum(axis=1))

    def select(self, cell: list[bytes], chosen: Mask) -> list[bytes]:
        return list(itertools.compress(cell, chosen.repeat(self._depth).tolist()))

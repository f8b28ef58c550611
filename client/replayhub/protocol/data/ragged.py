"""Columns whose cells each have a length of their own: rows of numbers, strings and blobs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from . import json_cells
from .dtypes import NDArrayAny, name_of
from .tree import Path

JSON = "json"
TEXT_TYPES: dict[str, type] = {"str": str, "bytes": bytes, JSON: object}
# Marks a text dtype whose cells are lists. Each such cell is one msgpack array.
LISTED = "[]"
TEXT_NAMES = (*TEXT_TYPES, "str" + LISTED, "bytes" + LISTED)


@dataclass(frozen=True, slots=True)
class Ragged:
    """The cells' values joined along the first axis, and each cell's length along it."""

    values: NDArrayAny
    lengths: NDArray[np.int64]
    # One of TEXT_NAMES if the values are the bytes of text.
    text: str = ""

    @classmethod
    def of_text(
        cls, cells: Sequence[Any], shape: tuple[int, ...], text: str, what: Path | str = ()
    ) -> "Ragged":
        if text.endswith(LISTED):
            cells = list(map(msgspec.msgpack.encode, cells))
        elif text == JSON:
            cells = [json_cells.encode(cell, what) for cell in cells]
        elif text == "str":
            cells = list(map(str.encode, cells))
        lengths = np.fromiter(map(len, cells), np.int64, len(cells)).reshape(shape)
        return cls(np.frombuffer(b"".join(cells), np.uint8), lengths, text)

    @classmethod
    def of_array(cls, array: NDArrayAny, axis: int) -> "Ragged":
        """Cells that happen to have the same length along `axis`."""
        values = array.reshape(math.prod(array.shape[: axis + 1]), *array.shape[axis + 1 :])
        return cls(values, np.full(array.shape[:axis], array.shape[axis], np.int64))

    @property
    def dtype_name(self) -> str:
        return self.text.removesuffix(LISTED) or name_of(self.values.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """As a Field gives it: with None for the axis that varies."""
        if self.text in TEXT_TYPES:
            return self.lengths.shape
        return (*self.lengths.shape, None, *self.values.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.lengths.nbytes

    def cell_bytes(self) -> NDArray[np.int64]:
        return self.lengths * (self.values.itemsize * math.prod(self.values.shape[1:]))

    def copy(self) -> "Ragged":
        return Ragged(self.values.copy(), self.lengths.copy(), self.text)

    def without_rows(self) -> "Ragged":
        """The same form, with no rows and none of this one's memory."""
        return Ragged(self.values[:0].copy(), self.lengths[:0].copy(), self.text)

    def rows(self, axes: int, chosen: slice | NDArray[np.bool_]) -> "Ragged":
        """Merge the first `axes` axes into one, and pick a run or a mask along it."""
        shape = self.lengths.shape
        lengths = self.lengths.reshape(math.prod(shape[:axes]), *shape[axes:])
        totals = lengths.sum(axis=tuple(range(1, lengths.ndim)))
        if isinstance(chosen, slice):
            start = totals[: chosen.start or 0].sum()
            values = self.values[start : start + totals[chosen].sum()]
        else:
            values = self.values[chosen.repeat(totals)]
        return Ragged(values, lengths[chosen], self.text)

    def cells(self) -> list[Any]:
        """Every cell, in a flat list. Rows of numbers are views of `values`."""
        edges = itertools.pairwise([0, *self.lengths.cumsum().tolist()])
        if not self.text:
            return [self.values[start:stop] for start, stop in edges]
        data, kind = self.values.data, TEXT_TYPES[self.dtype_name]
        if self.text.endswith(LISTED):
            decode = msgspec.msgpack.Decoder(list[kind]).decode  # type: ignore[valid-type]
            return [decode(data[start:stop]) if stop > start else [] for start, stop in edges]
        if self.text == JSON:
            return [json_cells.decode(data[start:stop]) for start, stop in edges]
        if kind is str:
            return [str(data[start:stop], "utf-8") for start, stop in edges]
        return [bytes(data[start:stop]) for start, stop in edges]

    def tolist(self) -> Any:
        return nest(self.cells(), self.lengths.shape)


def nest(cells: list[Any], shape: tuple[int, ...]) -> Any:
    """A flat list as nested lists of this shape."""
    for axis in range(len(shape) - 1, 0, -1):
        step = shape[axis]
        cells = [cells[n * step : (n + 1) * step] for n in range(math.prod(shape[:axis]))]
    return cells if shape else cells[0]

"""The arrays of a reply, laid out once for a number of rows and then filled for each batch."""

import math
from collections.abc import Mapping

import numpy as np

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Leaf, pack
from replayhub.protocol.data.fields import Shape, cell_shape
from replayhub.protocol.data.tree import Path

from ..index.slots import Slots
from ..kernels import Ints
from ..policies.samplers import Draw
from ..storage.columns import Columns
from ..system_columns import TIMES_SAMPLED


class RowArrays:
    """What a reply has for each row, apart from its fields. `rows` points to these arrays."""

    def __init__(self, slots: Slots, count: int) -> None:
        self._gather = slots.numbers
        numbers = np.empty((2 + len(slots.system), count), np.int64)
        self._bytes = numbers.reshape(-1).view(np.uint8)
        self._weights, self._probabilities = np.empty(count, np.float32), np.empty(count)
        self.system = {
            name: row.view(column.dtype)
            for row, (name, column) in zip(numbers[2:], slots.system.items(), strict=True)
        }
        self.rows = messages.Rows(
            items=[],
            ids=pack(numbers[0]),
            weights=pack(self._weights),
            probabilities=pack(self._probabilities),
            priorities=pack(numbers[1].view(np.float64)),
            times_sampled=pack(self.system[TIMES_SAMPLED]),
            stale=0,
        )
        for name in slots.in_replies:
            if name != TIMES_SAMPLED:
                self.rows.set_array(name, pack(self.system[name]))
        self.nbytes = numbers.nbytes + 12 * count

    def fill(self, draw: Draw) -> None:
        self._gather.read(draw.slots, self._bytes)
        self._weights[:], self._probabilities[:] = draw.weights, draw.probabilities


class FieldBlock:
    """Some fields of the slots in an array of the shape `lead`, one field after another."""

    def __init__(self, columns: Columns, paths: tuple[Path, ...], lead: Shape) -> None:
        self._gather, count = columns.gather(paths), math.prod(lead)
        self._bytes = np.empty(count * self._gather.row_bytes, np.uint8)
        self.nbytes = len(self._bytes)
        fields, data, start = columns.layout.columns, self._bytes.data, 0
        leaves = {}
        for path, width in zip(paths, self._gather.widths, strict=True):
            field, stop = fields[path], start + count * width
            leaves[path] = Leaf(field.dtype, lead + cell_shape(field), data[start:stop], path)
            start = stop
        self.leaves: Mapping[Path, Leaf] = leaves

    def fill(self, slots: Ints) -> None:
        self._gather.read(slots, self._bytes)

"""How a writer notes which late or added fields each of its items lacks."""

import struct
from collections.abc import Container, Mapping, Sequence

import numpy as np

from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.schema import Schema
from ..protocol.data.tree import Path
from .column_builders import Cell, ColumnBuilder

pack_bits = struct.Struct("<I").pack


class LateFields:
    """An item has a blank cell for each field that it lacks, and a cell with a bit set for each."""

    def __init__(
        self, schema: Schema, builders: Mapping[Path, ColumnBuilder], added: Sequence[Path]
    ) -> None:
        """Items lack `added` fields in the same way, and the server fills in their defaults."""
        self.bits = {path: 1 << number for number, path in enumerate([*schema.late, *added])}
        self.blanks = {path: builders[path].blank() for path in self.bits}

    def cells(self, given: Container[Path], count: int) -> list[Cell]:
        """The bits of `count` items with these fields. Without late fields there is no cell."""
        if not self.bits:
            return []
        return [pack_bits(sum(bit for path, bit in self.bits.items() if path not in given)) * count]

    def missing(self, cell: Cell, start: int, stop: int) -> dict[Path, NDArrayAny]:
        """For each field that some of these items lack, which of them do."""
        bits = np.frombuffer(cell, "<u4")[start:stop]
        lacked = int(np.bitwise_or.reduce(bits))
        return {path: bits & bit != 0 for path, bit in self.bits.items() if lacked & bit}

"""Turns a writer's items into cells, and those cells into a store request."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..protocol import messages
from ..protocol.data.arrays import pack
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.fields import is_variable
from ..protocol.data.frames import Coder
from ..protocol.data.leaves import pack_tree
from ..protocol.data.schema import Schema
from ..protocol.data.tree import Path, flatten
from ..protocol.data.values import Value
from ..protocol.limits import MAX_BODY_BYTES, check_item_size, too_large
from .column_builders import (
    Cell,
    ColumnBuilder,
    FramesBuilder,
    PlainBuilder,
    Tables,
    VariableBuilder,
)
from .encoder import Matcher, encoder_of, matcher_of

# Per item or run of items: a cell for each field, then the bytes of the priorities, and for a
# vector writer those of the stream numbers.
Cells = list[Cell]
# An item of variable length must leave room for those that share its request.
_MAX_ITEM_BYTES = MAX_BODY_BYTES // 2

pack_priority = struct.Struct("<d").pack
NO_PRIORITY = pack_priority(math.nan)


class Run(NamedTuple):
    """Consecutive items. `copy(start, stop)` copies some; `totals` has the bytes before each."""

    copy: Callable[[int, int], Cells]
    totals: Sequence[int] | NDArrayAny

    @classmethod
    def of_one(cls, cells: Cells, size: int) -> "Run":
        return cls(lambda start, stop: cells, (0, size))


class RowCodec:
    def __init__(
        self, schema: Schema, config: Mapping[str, Any], buffer: str, *, vector: bool
    ) -> None:
        self._vector, self._buffer, self._max_bytes = vector, buffer, config["max_bytes"]
        self.schema = schema = Schema(flatten(schema.tree()))
        stackings, coder = schema.stackings(config["frames"]), Coder()
        self._builders: dict[Path, ColumnBuilder] = {}
        for path, field in schema.fields.items():
            if path in stackings:
                self._builders[path] = FramesBuilder(stackings[path], coder)
            else:
                self._builders[path] = (
                    VariableBuilder(field) if is_variable(field) else PlainBuilder(field)
                )
        self.encode = encoder_of(schema, self._builders, buffer)
        self._fixed_bytes = schema.fixed_bytes
        # What every item takes in a request. Otherwise items must be measured one by one.
        self.item_bytes = None if stackings or schema.variable else schema.item_bytes
        self.match: Matcher = matcher_of(schema) if self.item_bytes else lambda items: None

    def size_of(self, cells: Cells) -> int:
        """The bytes of one item. One that the server would refuse must not cost the others."""
        builders = self._builders.items()
        sizes = {path: b.size_of(cell) for (path, b), cell in zip(builders, cells, strict=False)}
        if self.schema.variable:
            self._check_size(sum(sizes[path] for path in self.schema.variable))
        return sum(sizes.values())

    def _check_size(self, variable_bytes: int) -> None:
        size = self._fixed_bytes + variable_bytes
        check_item_size(size, self._max_bytes, self._buffer)
        if size > _MAX_ITEM_BYTES:
            raise too_large("an item", size, _MAX_ITEM_BYTES, "store it with add()")

    def encode_matched(self, columns: list[NDArrayAny], priorities: bytes) -> Run:
        """Like `encode_many`, for what `match` gave, which needs no check and no measuring."""
        size = self.schema.item_bytes

        def copy(start: int, stop: int) -> Cells:
            cells = [column[start:stop].tobytes() for column in columns]
            return [*cells, priorities[8 * start : 8 * stop]]

        return Run(copy, range(0, (len(columns[0]) + 1) * size, size))

    def encode_many(self, values: Mapping[Path, Value], count: int, *more: bytes) -> Run:
        """`more` are the priorities and stream numbers of the `count` items, 8 bytes each."""
        columns = self.schema.conform(values, (count,), self._buffer)
        slicers, sizes = [], {}
        for path, column in columns.items() if count else ():
            slicer, sizes[path] = self._builders[path].split(column, count)
            slicers.append(slicer)

        def copy(start: int, stop: int) -> Cells:
            return [slicer(start, stop) for slicer in slicers] + [
                m[8 * start : 8 * stop] for m in more
            ]

        if self.item_bytes:
            return Run(copy, range(0, (count + 1) * self.item_bytes, self.item_bytes))
        if count and self.schema.variable:
            self._check_size(int(np.max(sum(sizes[path] for path in self.schema.variable))))
        totals = np.zeros(count + 1, np.int64)
        totals[1:] = sum(sizes.values())
        return Run(copy, totals.cumsum())

    def columns(self, cells: Cells) -> Cells:
        joins = [builder.join for builder in self._builders.values()] + [b"".join] * (
            1 + self._vector
        )
        return [join(cells[index :: len(joins)]) for index, join in enumerate(joins)]

    def streams(self, columns: Cells) -> NDArrayAny:
        if self._vector:
            return np.frombuffer(columns[-1], np.int64)
        return np.zeros(len(columns[-1]) // 8, np.int64)

    def store_request(self, columns: Cells, start: int, stop: int) -> messages.Store:
        tables: Tables = {}
        items = {
            path: builder.column(cell, start, stop, tables)
            for (path, builder), cell in zip(self._builders.items(), columns, strict=False)
        }
        request, cell = messages.Store(pack_tree(items), partial=True), columns[len(items)]
        if cell != NO_PRIORITY * (len(cell) // 8):
            priorities = np.frombuffer(cell, np.float64)[start:stop]
            given = ~np.isnan(priorities)
            request.priorities = pack(np.where(given, priorities, 0.0))
            request.has_priority = None if given.all() else pack(given)
        return request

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
from ..protocol.data.ragged import Ragged
from ..protocol.data.schema import Schema
from ..protocol.data.tree import Path, flatten, flatten_item, label
from ..protocol.data.values import Value
from ..protocol.errors import SchemaError
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_BODY_BYTES, MAX_GROUP_KEY_BYTES, check_item_size, too_large
from .column_builders import (
    Cell,
    ColumnBuilder,
    FramesBuilder,
    Mask,
    PlainBuilder,
    Slicer,
    Tables,
    VariableBuilder,
    select_bytes,
)
from .encoder import Matcher, encoder_of, matcher_of
from .late_fields import LateFields

# Per item or run of items: a cell for each field, one for the bits of any late fields, then the
# bytes of the priorities, and for a vector writer those of the stream numbers.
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
        self,
        schema: Schema,
        config: Mapping[str, Any],
        buffer: str,
        *,
        vector: bool,
        added: Sequence[Path] = (),
    ) -> None:
        self._vector, self._buffer, self._max_bytes = vector, buffer, config["max_bytes"]
        self.schema = schema = Schema(flatten(schema.tree()))
        self._key = schema.leaf(config["group_by"]) if config.get("group_by") else None
        stackings, coder = schema.stackings(config["frames"]), Coder()
        self._builders: dict[Path, ColumnBuilder] = {}
        for path, field in schema.fields.items():
            if path in stackings:
                self._builders[path] = FramesBuilder(stackings[path], coder)
            else:
                self._builders[path] = (
                    VariableBuilder(field) if is_variable(field) else PlainBuilder(field)
                )
        self._late = LateFields(schema, self._builders, added)
        # How many cells follow those of the fields.
        self._extra_cells = bool(self._late.bits) + 1 + vector
        self.encode = encoder_of(schema, self._builders, self._late, buffer)
        self._fixed_bytes = schema.fixed_bytes
        # What every item takes in a request. Otherwise items must be measured one by one.
        self.item_bytes = None if stackings or schema.variable else schema.item_bytes
        self.match: Matcher = matcher_of(schema) if self.item_bytes else lambda items: None

    def knows_fields(self, items: object) -> bool:
        try:
            return flatten_item(items, self.schema.json).keys() <= self.schema.fields.keys()
        except unless_interrupt(SchemaError):
            # An empty dict, for one, can be the value of a json field.
            return False

    def size_of(self, cells: Cells) -> int:
        """The bytes of one item. One that the server would refuse must not cost the others."""
        builders = self._builders.items()
        sizes = {path: b.size_of(cell) for (path, b), cell in zip(builders, cells, strict=False)}
        if self.schema.variable:
            self._check_size(sum(sizes[path] for path in self.schema.variable))
            if self._key is not None:
                self._check_key(self._key, sizes[self._key])
        return sum(sizes.values())

    def _check_size(self, variable_bytes: int) -> None:
        size = self._fixed_bytes + variable_bytes
        check_item_size(size, self._max_bytes, self._buffer)
        if size > _MAX_ITEM_BYTES:
            raise too_large("an item", size, _MAX_ITEM_BYTES, "store it with add()")

    def _check_key(self, path: Path, size: int) -> None:
        if size > MAX_GROUP_KEY_BYTES:
            what, advice = f"the group key in {label(path)}", "group by a number or a hash"
            raise too_large(what, size, MAX_GROUP_KEY_BYTES, advice)

    def encode_matched(self, columns: list[NDArrayAny], priorities: bytes) -> Run:
        """Like `encode_many`, for what `match` gave, which needs no check and no measuring."""
        size = self.schema.item_bytes

        def copy(start: int, stop: int) -> Cells:
            cells = [column[start:stop].tobytes() for column in columns]
            if self._late.bits:
                cells += self._late.cells(self._builders, stop - start)
            return [*cells, priorities[8 * start : 8 * stop]]

        return Run(copy, range(0, (len(columns[0]) + 1) * size, size))

    def encode_many(self, values: Mapping[Path, Value], count: int, *more: bytes) -> Run:
        """`more` are the priorities and stream numbers of the `count` items, 8 bytes each."""
        columns = self.schema.conform(values, (count,), self._buffer, self._late.bits)
        slicers, sizes = [], {}
        for path, builder in self._builders.items() if count else ():
            slicer, sizes[path] = (
                builder.split(columns[path], count) if path in columns else self._blanks(path)
            )
            slicers.append(slicer)

        def copy(start: int, stop: int) -> Cells:
            cells = [slicer(start, stop) for slicer in slicers]
            cells += self._late.cells(columns, stop - start)
            return cells + [m[8 * start : 8 * stop] for m in more]

        if self.item_bytes:
            return Run(copy, range(0, (count + 1) * self.item_bytes, self.item_bytes))
        if count and self.schema.variable:
            self._check_size(int(np.max(sum(sizes[path] for path in self.schema.variable))))
            if self._key is not None:
                self._check_key(self._key, int(np.max(sizes[self._key])))
        totals = np.zeros(count + 1, np.int64)
        totals[1:] = sum(sizes.values())
        return Run(copy, totals.cumsum())

    def _blanks(self, path: Path) -> tuple[Slicer, int]:
        """Like a builder's `split`, for items that lack this field."""
        builder, blank = self._builders[path], self._late.blanks[path]
        return lambda start, stop: builder.join([blank] * (stop - start)), builder.size_of(blank)

    def columns(self, cells: Cells) -> Cells:
        joins = [b.join for b in self._builders.values()] + [b"".join] * self._extra_cells
        return [join(cells[index :: len(joins)]) for index, join in enumerate(joins)]

    def select(self, columns: Cells, chosen: Mask) -> Cells:
        selects = [b.select for b in self._builders.values()] + [select_bytes] * self._extra_cells
        return [select(cell, chosen) for select, cell in zip(selects, columns, strict=True)]

    def sizes(self, columns: Cells, count: int) -> NDArrayAny | int:
        """The bytes of each item."""
        pairs = zip(self._builders.values(), columns, strict=False)
        return sum(builder.sizes(cell, count) for builder, cell in pairs)

    def keys(self, columns: Cells, path: Path, count: int) -> NDArrayAny:
        """A number for each item, which is the same for equal integers or text in this field."""
        cell = columns[list(self._builders).index(path)]
        column = self._builders[path].column(cell, 0, count, {})
        if isinstance(column, Ragged):
            return np.fromiter(map(hash, column.cells()), np.int64, count)
        return np.asarray(column).reshape(count).astype(np.int64)

    def streams(self, columns: Cells) -> NDArrayAny:
        if self._vector:
            return np.frombuffer(columns[-1], np.int64)
        return np.zeros(len(columns[-1]) // 8, np.int64)

    def store_request(self, columns: Cells, start: int, stop: int) -> messages.Store:
        tables: Tables = {}
        fields, late = len(self._builders), bool(self._late.bits)
        missing = self._late.missing(columns[fields], start, stop) if late else {}
        mixed = {path: rows for path, rows in missing.items() if not rows.all()}
        items = {
            path: builder.column(cell, start, stop, tables)
            for (path, builder), cell in zip(self._builders.items(), columns, strict=False)
            if path in mixed or path not in missing
        }
        request, cell = messages.Store(pack_tree(items), partial=True), columns[fields + late]
        if mixed:
            request.missing = pack_tree(mixed)
        if cell != NO_PRIORITY * (len(cell) // 8):
            priorities = np.frombuffer(cell, np.float64)[start:stop]
            given = ~np.isnan(priorities)
            request.priorities = pack(np.where(given, priorities, 0.0))
            request.has_priority = None if given.all() else pack(given)
        return request

"""Turns a writer's items into cells, and those cells into a store request."""

import math
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._cells import Cell, Framed, Holder, Plain, Tables, Variable
from .protocol import messages
from .protocol.arrays import pack
from .protocol.dtypes import NDArrayAny, dtype_named
from .protocol.fields import Field, Shape, is_variable
from .protocol.frames import Coder
from .protocol.leaves import pack_tree
from .protocol.limits import MAX_BODY_BYTES, check_item_size, too_large
from .protocol.schema import Schema
from .protocol.tree import Path, flatten, flatten_item
from .protocol.values import Value, to_value, to_values

# Per item or run of items: a cell for each field, then the bytes of the priorities, and for a
# vector writer those of the stream numbers.
Cells = list[Cell]
# An item of variable length must leave room for those that share its request.
_MAX_ITEM_BYTES = MAX_BODY_BYTES // 2

pack_priority = struct.Struct("<d").pack
NO_PRIORITY = pack_priority(math.nan)

_STRUCT_CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}


class Run(NamedTuple):
    """Consecutive items. `cut(start, stop)` copies some; `totals` has the bytes before each."""

    cut: Callable[[int, int], Cells]
    totals: NDArrayAny


class _Step(NamedTuple):
    key: str | int
    path: Path
    # None unless an array of this dtype and shape can be taken as it is.
    dtype: np.dtype[Any] | None
    shape: Shape
    # By the exact type of a scalar: how to get its bytes without making an array.
    packers: dict[type, Callable[[Any], bytes]]
    copy: Callable[[Any], Cell]
    below: "_Plan | None"


class _Plan(NamedTuple):
    container: type[Any]
    steps: list[_Step]


def _packers(field: Field) -> dict[type, Callable[[Any], bytes]]:
    if field.shape or field.dtype not in _STRUCT_CODES:
        return {}
    # struct refuses what does not fit, and the general path then words the error.
    dtype = dtype_named(field.dtype)
    kinds: dict[str, tuple[type, ...]] = {"b": (bool,), "f": (float, np.float64)}
    types = (*kinds.get(dtype.kind, (int, bool, np.int64)), dtype.type)
    return dict.fromkeys(types, struct.Struct("<" + _STRUCT_CODES[field.dtype]).pack)


def _plan(node: Any, path: Path, holders: Mapping[Path, Holder]) -> _Plan:
    steps = []
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        here = (*path, key)
        if isinstance(child, Field):
            holder = holders[here]
            dtype = None if is_variable(child) else dtype_named(child.dtype)
            copy = np.ndarray.tobytes if isinstance(holder, Plain) else holder.cell
            steps.append(_Step(key, here, dtype, child.shape, _packers(child), copy, None))
        else:
            steps.append(_Step(key, here, None, (), {}, bytes, _plan(child, here, holders)))
    return _Plan(type(node), steps)


class RowCodec:
    def __init__(
        self, schema: Schema, config: Mapping[str, Any], buffer: str, *, vector: bool
    ) -> None:
        self._vector, self._buffer, self._max_bytes = vector, buffer, config["max_bytes"]
        self.schema = schema = Schema(flatten(schema.tree()))
        stackings, coder = schema.stackings(config["frames"]), Coder()
        self._holders: dict[Path, Holder] = {}
        for path, field in schema.fields.items():
            if path in stackings:
                self._holders[path] = Framed(stackings[path], coder)
            else:
                self._holders[path] = Variable(field) if is_variable(field) else Plain(field)
        self._plan = _plan(schema.tree(), (), self._holders)
        self._fixed_bytes = schema.fixed_bytes
        # What every item takes in a request. Otherwise items must be weighed one by one.
        self.item_bytes = None if stackings or schema.variable else schema.item_bytes

    def encode(self, item: Any) -> Cells:
        """Copy one item. Where type, dtype and shape match, that is all the checking there is."""
        cells: Cells = []
        try:
            self._follow(self._plan, item, cells)
        except (LookupError, OverflowError, struct.error):
            rows = self.schema.conform(to_values(flatten_item(item)), (), self._buffer)
            return [self._holders[path].cell(column) for path, column in rows.items()]
        return cells

    def _follow(self, plan: _Plan, node: Any, cells: Cells) -> None:
        container, steps = plan
        if type(node) is not container or len(node) != len(steps):
            raise LookupError
        for key, path, dtype, shape, packers, copy, below in steps:
            value = node[key]
            kind = type(value)
            if kind is np.ndarray and value.dtype is dtype and value.shape == shape:
                cells.append(copy(value))
            elif kind in packers:
                cells.append(packers[kind](value))
            elif below is not None:
                self._follow(below, value, cells)
            elif isinstance(value, dict | tuple):
                raise LookupError
            else:
                column = to_value(value, path).column
                cells.append(copy(self.schema.fit(path, column, (), self._buffer)))

    def weigh(self, cells: Cells) -> int:
        """The bytes of one item. One that the server would refuse must not cost the others."""
        holders = self._holders.items()
        sizes = {path: h.weigh(cell) for (path, h), cell in zip(holders, cells, strict=False)}
        if self.schema.variable:
            self._check_size(sum(sizes[path] for path in self.schema.variable))
        return sum(sizes.values())

    def _check_size(self, variable_bytes: int) -> None:
        size = self._fixed_bytes + variable_bytes
        check_item_size(size, self._max_bytes, self._buffer)
        if size > _MAX_ITEM_BYTES:
            raise too_large("an item", size, _MAX_ITEM_BYTES, "store it with add()")

    def encode_many(self, values: Mapping[Path, Value], count: int, *more: NDArrayAny) -> Run:
        """`more` are the priorities and stream numbers of the `count` items."""
        columns = self.schema.conform(values, (count,), self._buffer)
        totals, cuts, sizes = np.zeros(count + 1, np.int64), [], {}
        for path, column in columns.items() if count else ():
            cut, sizes[path] = self._holders[path].spread(column, count)
            cuts.append(cut)
        if count and self.schema.variable:
            self._check_size(int(np.max(sum(sizes[path] for path in self.schema.variable))))
        totals[1:] = sum(sizes.values())

        def copy(start: int, stop: int) -> Cells:
            return [cut(start, stop) for cut in cuts] + [a[start:stop].tobytes() for a in more]

        return Run(copy, totals.cumsum())

    def columns(self, cells: Cells) -> Cells:
        joins = [holder.join for holder in self._holders.values()] + [b"".join] * (1 + self._vector)
        return [join(cells[index :: len(joins)]) for index, join in enumerate(joins)]

    def streams(self, columns: Cells) -> NDArrayAny:
        if self._vector:
            return np.frombuffer(columns[-1], np.int64)
        return np.zeros(len(columns[-1]) // 8, np.int64)

    def store_request(self, columns: Cells, start: int, stop: int) -> messages.Store:
        tables: Tables = {}
        items = {
            path: holder.column(cell, start, stop, tables)
            for (path, holder), cell in zip(self._holders.items(), columns, strict=False)
        }
        priorities: NDArrayAny = np.frombuffer(columns[len(items)], np.float64)[start:stop]
        given = ~np.isnan(priorities)
        request = messages.Store(pack_tree(items), partial=True)
        if given.any():
            request.priorities = pack(np.where(given, priorities, 0.0))
            request.has_priority = None if given.all() else pack(given)
        return request

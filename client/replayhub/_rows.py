"""Turns a writer's items into bytes, and those bytes into a store request."""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .protocol import messages
from .protocol.arrays import Leaf, pack
from .protocol.dtypes import NDArrayAny, dtype_named
from .protocol.schema import Field, Schema, Shape
from .protocol.tree import Path, flatten, flatten_item
from .protocol.values import to_value, to_values

# Per item or run of items: the bytes of each field, then those of the priorities, and for a
# vector writer those of the stream numbers.
Cells = list[bytes]

pack_priority = struct.Struct("<d").pack
NO_PRIORITY = pack_priority(math.nan)

_STRUCT_CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}


class _Step(NamedTuple):
    key: str | int
    path: Path
    dtype: np.dtype[Any] | None
    shape: Shape
    # By the exact type of a scalar: how to get its bytes without making an array.
    packers: dict[type, Callable[[Any], bytes]]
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


def _plan(node: Any, path: Path) -> _Plan:
    steps = []
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        here = (*path, key)
        if isinstance(child, Field):
            steps.append(
                _Step(key, here, dtype_named(child.dtype), child.shape, _packers(child), None)
            )
        else:
            steps.append(_Step(key, here, None, (), {}, _plan(child, here)))
    return _Plan(type(node), steps)


class RowCodec:
    def __init__(self, schema: Schema, buffer: str, *, vector: bool) -> None:
        self._vector = vector
        self.schema = Schema(flatten(schema.tree()))
        self._buffer = buffer
        self._plan = _plan(self.schema.tree(), ())

    def encode(self, item: Any) -> Cells:
        """Copy one item. Where type, dtype and shape match, that is all the checking there is."""
        cells: Cells = []
        try:
            self._follow(self._plan, item, cells)
        except (LookupError, OverflowError, struct.error):
            rows = self.schema.conform(to_values(flatten_item(item)), (), self._buffer)
            return [array.tobytes() for array in rows.values()]
        return cells

    def _follow(self, plan: _Plan, node: Any, cells: Cells) -> None:
        container, steps = plan
        if type(node) is not container or len(node) != len(steps):
            raise LookupError
        for key, path, dtype, shape, packers, below in steps:
            value = node[key]
            kind = type(value)
            if kind is np.ndarray and value.dtype is dtype and value.shape == shape:
                cells.append(value.tobytes())
            elif kind in packers:
                cells.append(packers[kind](value))
            elif below is not None:
                self._follow(below, value, cells)
            elif isinstance(value, dict | tuple):
                raise LookupError
            else:
                array = to_value(value, path).array
                cells.append(self.schema.fit(path, array, (), self._buffer).tobytes())

    def columns(self, cells: Cells) -> list[bytes]:
        width = len(self.schema.fields) + 1 + self._vector
        return [b"".join(cells[index::width]) for index in range(width)]

    def streams(self, columns: list[bytes]) -> NDArrayAny:
        if self._vector:
            return np.frombuffer(columns[-1], np.int64)
        return np.zeros(len(columns[-1]) // 8, np.int64)

    def store_request(self, columns: list[bytes], start: int, stop: int) -> messages.Store:
        leaves = []
        for (path, field), column in zip(self.schema.fields.items(), columns, strict=False):
            size = self.schema.field_bytes[path]
            data = memoryview(column)[start * size : stop * size]
            if field.dtype == "bool":
                # A view of other bytes can hold a true that is not 1, which the server refuses.
                data = (np.frombuffer(data, np.uint8) != 0).data
            leaves.append(Leaf(field.dtype, (stop - start, *field.shape), data, path))
        priorities: NDArrayAny = np.frombuffer(columns[len(leaves)], np.float64)[start:stop]
        given = ~np.isnan(priorities)
        request = messages.Store(leaves, partial=True)
        if given.any():
            request.priorities = pack(np.where(given, priorities, 0.0))
            request.has_priority = None if given.all() else pack(given)
        return request

"""Writes the function that checks and copies one item of a schema.

An actor calls it on every step, and a loop over the fields would take twice as long. Keys reach
the code as variables, never as text. For one field of `Field("float32", (3,))`, the steps are:

    if type(item) is not dict or len(item) != 1: raise LookupError
    v = item[key]
    return [v.tobytes() if type(v) is ndarray and v.dtype is dtype and v.shape == shape
            else convert(v, path)]
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..protocol.data.dtypes import dtype_named
from ..protocol.data.fields import Field, is_variable
from ..protocol.data.schema import Schema
from ..protocol.data.tree import Path, flatten_item
from ..protocol.data.values import to_value, to_values
from .column_builders import Cell, ColumnBuilder, PlainBuilder

Encoder = Callable[[Any], list[Cell]]

_STRUCT_CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}
# struct refuses what does not fit, and the general path then words the error.
_FRAME = """
def encode(item):
    try:
        {steps}
        return [{cells}]
    except (LookupError, OverflowError, struct.error):
        pass
    return general(item)
"""


def encoder_of(schema: Schema, builders: Mapping[Path, ColumnBuilder], buffer: str) -> Encoder:
    """Where type, dtype and shape match, that is all the checking there is."""

    def general(item: Any) -> list[Cell]:
        rows = schema.conform(to_values(flatten_item(item)), (), buffer)
        return [builders[path].cell(column) for path, column in rows.items()]

    def convert(value: Any, path: Path) -> Cell:
        if isinstance(value, Mapping | tuple):
            raise LookupError
        return builders[path].cell(schema.fit(path, to_value(value, path).column, (), buffer))

    names: dict[str, Any] = {"general": general, "convert": convert, "struct": struct}
    steps: list[str] = []
    cells: list[str] = []

    def name(value: object) -> str:
        names[variable := f"c{len(names)}"] = value
        return variable

    def follow(node: Any, given: str, path: Path) -> None:
        if isinstance(node, Field):
            quick = _quick_copies(node, builders[path], given, name)
            cells.append(" ".join([*quick, f"convert({given}, {name(path)})"]))
            return
        other_kind = f"type({given}) is not {name(type(node))}"
        steps.append(f"if {other_kind} or len({given}) != {len(node)}: raise LookupError")
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            value = f"v{len(steps)}"
            steps.append(f"{value} = {given}[{name(key)}]")
            follow(child, value, (*path, key))

    follow(schema.tree(), "item", ())
    source = _FRAME.format(steps="\n        ".join(steps), cells=", ".join(cells))
    exec(compile(source, "<replayhub encoder>", "exec"), names)
    encode: Encoder = names.pop("encode")
    return encode


def _quick_copies(
    field: Field, builder: ColumnBuilder, value: str, name: Callable[[object], str]
) -> list[str]:
    """Each is `<cell> if <condition> else`."""
    if is_variable(field):
        return []
    dtype, copies = dtype_named(field.dtype), []
    if not field.shape and field.dtype in _STRUCT_CODES:
        kinds: dict[str, tuple[type, ...]] = {"b": (bool,), "f": (float, np.float64)}
        types = {*kinds.get(dtype.kind, (int, bool, np.int64)), dtype.type}
        pack = struct.Struct("<" + _STRUCT_CODES[field.dtype]).pack
        copies.append(f"{name(pack)}({value}) if type({value}) in {name(types)} else")
    copy = (
        f"{value}.tobytes()"
        if isinstance(builder, PlainBuilder)
        else f"{name(builder.cell)}({value})"
    )
    copies.append(
        f"{copy} if type({value}) is {name(np.ndarray)} and {value}.dtype is {name(dtype)} "
        f"and {value}.shape == {name(field.shape)} else"
    )
    return copies

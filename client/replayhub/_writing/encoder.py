"""Writes the functions that check a writer's items against a schema.

An actor calls one on every step, and a loop over the fields would take twice as long. Keys reach
the code as variables, never as text. For one item with one field of `Field("float32", (3,))`, the
steps are:

    if type(item) is not dict or len(item) != 1: raise LookupError
    v = item[key]
    return [v.tobytes() if type(v) is ndarray and v.dtype is dtype and v.shape == shape
            else convert(v, path)]

If the schema has late fields, one more cell follows, which says which of them the item lacks.
"""

import struct
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from ..protocol.data.dtypes import NDArrayAny, dtype_named
from ..protocol.data.fields import Field, is_variable
from ..protocol.data.ragged import TEXT_TYPES
from ..protocol.data.schema import Schema, item_values
from ..protocol.data.tree import Path
from ..protocol.data.values import to_json, to_value
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_ITEMS
from .column_builders import Cell, ColumnBuilder, PlainBuilder
from .late_fields import LateFields, pack_bits

Encoder = Callable[[Any], list[Cell]]
Matcher = Callable[[Any], list[NDArrayAny] | None]

_STRUCT_CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}
# struct refuses what does not fit, and the general path then words the error.
_ENCODE = """
def function(item):
    try:
        {steps}
        return [{cells}]
    except unless_interrupt(LookupError, OverflowError, struct.error):
        pass
    return general(item)
"""
_MATCH = """
def function(item):
    try:
        {steps}
    except unless_interrupt(LookupError):
        return None
    if not ({exact}):
        return None
    lead = {first}.shape[:1]
    return [{columns}] if lead and 0 < lead[0] <= MAX_ITEMS and {shaped} else None
"""


class _Source:
    """The start of a function: steps that put each field of an item into a variable.

    That of a late field which its dict lacks is `absent`.
    """

    def __init__(self, schema: Schema, late: Container[Path], **names: object) -> None:
        self._late = late
        self._names: dict[str, Any] = {"unless_interrupt": unless_interrupt, **names}
        self._names["absent"] = object()
        self._steps: list[str] = []
        self.fields: list[tuple[str, Path, Field]] = []
        self._follow(schema.tree(), "item", ())

    def name(self, value: object) -> str:
        self._names[variable := f"c{len(self._names)}"] = value
        return variable

    def _follow(self, node: Any, given: str, path: Path) -> None:
        if isinstance(node, Field):
            self.fields.append((given, path, node))
            return
        children = node if isinstance(node, dict) else dict(enumerate(node))
        late = [key for key in children if (*path, key) in self._late]
        late = late if isinstance(node, dict) else []
        length = str(len(node)) + "".join(f" - ({self.name(k)} not in {given})" for k in late)
        other_kind = f"type({given}) is not {self.name(type(node))}"
        self._steps.append(f"if {other_kind} or len({given}) != {length}: raise LookupError")
        if len(late) == len(node):
            self._steps.append(f"if not {given}: raise LookupError")
        for key, child in children.items():
            value, index = f"v{len(self._steps)}", self.name(key)
            lookup = f".get({index}, absent)" if key in late else f"[{index}]"
            self._steps.append(f"{value} = {given}{lookup}")
            self._follow(child, value, (*path, key))

    def compile(self, template: str, **parts: str) -> Callable[[Any], Any]:
        source = template.format(steps="\n        ".join(self._steps), **parts)
        exec(compile(source, "<replayhub encoder>", "exec"), self._names)
        function: Callable[[Any], Any] = self._names.pop("function")
        return function


def matcher_of(schema: Schema) -> Matcher:
    """Gives the columns of several items if they need no conversion, and otherwise None.

    No field may be of variable length.
    """
    source = _Source(schema, (), MAX_ITEMS=MAX_ITEMS)
    name, fields = source.name, source.fields
    return source.compile(
        _MATCH,
        exact=" and ".join(_is_array(value, field, name) for value, _, field in fields),
        first=fields[0][0],
        columns=", ".join(value for value, _, _ in fields),
        shaped=" and ".join(
            f"{value}.shape == lead + {name(field.shape)}" for value, _, field in fields
        ),
    )


def encoder_of(
    schema: Schema, builders: Mapping[Path, ColumnBuilder], late: LateFields, buffer: str
) -> Encoder:
    """Where type, dtype and shape match, that is all the checking there is."""

    def general(item: Any) -> list[Cell]:
        rows = schema.conform(item_values(item, schema, 0), (), buffer, late.bits)
        cells = [b.cell(rows[p]) if p in rows else late.blanks[p] for p, b in builders.items()]
        return cells + late.cells(rows, 1)

    def convert(value: Any, path: Path) -> Cell:
        if isinstance(value, Mapping | tuple):
            raise LookupError
        return builders[path].cell(schema.fit(path, to_value(value, path).column, (), buffer))

    def convert_json(value: Any, path: Path) -> Cell:
        return builders[path].cell(to_json(value, path, 0).column)

    source, cells = _Source(schema, late.bits, general=general, struct=struct), []
    for value, path, field in source.fields:
        quick = _quick_copies(field, builders[path], value, source.name)
        if path in late.bits:
            quick.insert(0, f"{source.name(late.blanks[path])} if {value} is absent else")
        slow = source.name(convert_json if path in schema.json else convert)
        cells.append(" ".join([*quick, f"{slow}({value}, {source.name(path)})"]))
    if bits := [f"({v} is absent) * {late.bits[p]}" for v, p, _ in source.fields if p in late.bits]:
        cells.append(f"{source.name(pack_bits)}({' + '.join(bits)})")
    return source.compile(_ENCODE, cells=", ".join(cells))


def _is_array(value: str, field: Field, name: Callable[[object], str]) -> str:
    dtype = dtype_named(field.dtype)
    return f"type({value}) is {name(np.ndarray)} and {value}.dtype is {name(dtype)}"


def _quick_copies(
    field: Field, builder: ColumnBuilder, value: str, name: Callable[[object], str]
) -> list[str]:
    """Each is `<cell> if <condition> else`."""
    if is_variable(field):
        if field.shape != (None,) or field.dtype in (*TEXT_TYPES, "bool"):
            return []
        cell = f"({value}.tobytes(), {name(struct.Struct('<q').pack)}(len({value})))"
        return [f"{cell} if {_is_array(value, field, name)} and {value}.ndim == 1 else"]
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
        f"{copy} if {_is_array(value, field, name)} and {value}.shape == {name(field.shape)} else"
    )
    return copies

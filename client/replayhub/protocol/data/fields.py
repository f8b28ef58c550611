"""One field of a schema, and the rules by which a column fits it."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import SchemaError, show
from ..interrupts import unless_interrupt
from ..limits import MAX_AXES, MAX_BODY_BYTES
from .dtypes import DTYPE_NAMES, NDArrayAny, cast, dtype_named, is_float, name_of, unsupported
from .frames import Stacks
from .ragged import JSON, LISTED, TEXT_TYPES, Ragged, nest
from .tree import Path, label
from .values import Column, Value

Shape = tuple[int, ...]
FIELD_DTYPES = (*DTYPE_NAMES, *TEXT_TYPES)


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """The dtype and shape of one field of one item, for the `schema` of a buffer.

    `Field("float32", (17,))` is a vector, `Field("int32", (None,))` is a row of tokens of any
    length, `Field("str")` is a string, and `Field("json")` is any JSON value.

    Args:
        dtype: A NumPy or PyTorch dtype, or its name: `"bool"`, `"int8"` to `"int64"`, `"uint8"` to
            `"uint64"`, `"float16"` to `"float64"`, or `"bfloat16"`. For text and blobs, `"str"` or
            `"bytes"`. For dicts and lists such as chat messages, `"json"`, which takes no shape.
            The attribute holds the name.
        shape: The shape in one item, without a batch axis. One axis may be `None`, for any length;
            in text, only the last. A single number is the length of a vector. The attribute holds a
            tuple. Defaults to `()`, a scalar.
        late: Whether a store may leave the field out, for `update` to fill it. An item is not drawn
            until all of its late fields are filled. Defaults to `False`.

    Raises:
        SchemaError: The dtype is not supported, or the shape is not allowed.
    """

    dtype: str
    shape: tuple[Any, ...]
    # The default also serves pickles that were made before this attribute existed.
    late: bool = False

    def __init__(
        self, dtype: Any, shape: Iterable[int | None] | int = (), *, late: bool = False
    ) -> None:
        if not isinstance(late, bool | np.bool_):
            raise SchemaError(f"a Field has late={show(late)}, but it must be True or False")
        object.__setattr__(self, "late", bool(late))
        object.__setattr__(self, "dtype", _dtype_name(dtype))
        object.__setattr__(self, "shape", _shape(shape))
        if self.dtype == JSON and self.shape:
            raise SchemaError(f"{self} is not allowed: json has no shape, since a list is JSON too")
        if self.dtype in TEXT_TYPES and None in self.shape[:-1]:
            raise SchemaError(f"{self} is not allowed: of text, only the last axis may be None")
        if is_variable(self) and 0 in self.shape:
            raise SchemaError(f"{self} is not allowed: it has an axis of length 0")

    def __repr__(self) -> str:
        return f"Field({self.dtype!r}, {self.shape}{', late=True' if self.late else ''})"


def _dtype_name(dtype: Any) -> str:
    if dtype is str or dtype is bytes:
        return str(dtype.__name__)
    if isinstance(dtype, np.dtype | type) and name_of(np.dtype(dtype)):
        return name_of(np.dtype(dtype))
    name = str(dtype).removeprefix("torch.")
    if name not in FIELD_DTYPES:
        raise unsupported("a Field", dtype, FIELD_DTYPES)
    return name


def _shape(shape: Any) -> tuple[int | None, ...]:
    axes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    fixed = [n for n in axes if n is not None or shape is None]
    whole = all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in fixed)
    # Empty axes count as 1: NumPy refuses a huge shape even where it holds nothing.
    if not whole or len(axes) >= MAX_AXES or math.prod(int(n) or 1 for n in fixed) > MAX_BODY_BYTES:
        raise SchemaError(
            f"a Field has shape {show(shape)}, but must have under {MAX_AXES} axes, each of "
            f"length 0 or more, or None for any, and at most {MAX_BODY_BYTES:,} values"
        )
    if len(axes) > len(fixed) + 1:
        raise SchemaError(f"a Field has shape {show(shape)}, but only one axis may be None")
    return tuple(None if n is None else int(n) for n in axes)


def is_variable(field: Field) -> bool:
    return field.dtype in TEXT_TYPES or None in field.shape


def cell_shape(field: Field) -> Shape:
    """How one item of a variable field arranges its cells: the axes before the None."""
    return field.shape[: field.shape.index(None)] if None in field.shape else field.shape


def fixed_bytes(field: Field) -> int:
    """What one item takes in a message, without the values of variable length."""
    each = 8 if is_variable(field) else dtype_named(field.dtype).itemsize
    return each * math.prod(cell_shape(field))


def unit_bytes(field: Field) -> int:
    """The bytes by which a cell of a variable field grows with its length."""
    if field.dtype in TEXT_TYPES:
        return 1
    inner = field.shape[len(cell_shape(field)) + 1 :]
    return dtype_named(field.dtype).itemsize * math.prod(inner)


def ragged_of(field: Field, data: Any, lengths: NDArrayAny) -> Ragged:
    """A column of a variable field, over the bytes of its cells."""
    if field.dtype in TEXT_TYPES:
        listed = LISTED if None in field.shape else ""
        return Ragged(np.frombuffer(data, np.uint8), lengths, field.dtype + listed)
    inner = field.shape[len(cell_shape(field)) + 1 :]
    return Ragged(np.frombuffer(data, dtype_named(field.dtype)).reshape(-1, *inner), lengths)


def _dtype_of(column: Column) -> str:
    if isinstance(column, np.ndarray):
        return name_of(column.dtype)
    return column.dtype_name if isinstance(column, Ragged) else column.stacking.dtype


def first_field(value: Value, batch_axes: int, *, is_reward: bool) -> Field:
    """The field that a first value asks for."""
    dtype = _dtype_of(value.column)
    # A first reward of 0 must not make every later one an integer.
    loose = value.origin == "python" and dtype not in TEXT_TYPES
    if loose and (is_reward or is_float(dtype_named(dtype))):
        dtype = "float32"
    return Field(dtype, value.column.shape[batch_axes:])


@dataclass(slots=True)
class Fitting:
    """Fits columns with the leading axes `lead` to one field of one buffer."""

    path: Path
    field: Field
    lead: Shape
    buffer: str

    def fit(self, column: Column) -> Column:
        """A Ragged for a variable field. Otherwise an array, or the Stacks that it was given."""
        field = self.field
        if isinstance(column, Stacks):
            if column.stacking[:2] == (field.dtype, field.shape) and self._has_shape(column):
                return column
            column = column.decode()
        if is_variable(field):
            return self._variable(column)
        if isinstance(column, Ragged):
            raise self._other_dtype(column) if column.text else self._other_shape(column)
        if column.shape == self.lead + field.shape:
            return self._cast(column)
        # An empty list cannot say what shape its rows would have had.
        if column.shape == self.lead and not column.size:
            return np.empty(self.lead + field.shape, dtype_named(field.dtype))
        raise self._other_shape(column)

    def _has_shape(self, column: Column) -> bool:
        return column.shape == self.lead + self.field.shape

    def _variable(self, given: NDArrayAny | Ragged) -> Ragged:
        field, cells = self.field, self.lead + cell_shape(self.field)
        column = given
        if isinstance(column, np.ndarray):
            # Empty lists can say neither their dtype nor their inner shape.
            no_items = 0 in self.lead and column.shape == self.lead
            if no_items or (None in field.shape and column.shape == (*cells, 0)):
                return ragged_of(field, b"", np.zeros(cells, np.int64))
            if column.ndim > len(cells):
                # Bytearrays of one length arrive as an array, whose last axis is their bytes.
                axis = column.ndim - 1 if field.dtype == "bytes" else len(cells)
                column = Ragged.of_array(column, axis)
        if isinstance(column, Ragged) and field.dtype in TEXT_TYPES:
            column = self._as_text(column)
        if _dtype_of(column) != field.dtype and {_dtype_of(column), field.dtype} & {*TEXT_TYPES}:
            # The float64 of an empty list is NumPy's choice, not the caller's.
            empty = isinstance(given, np.ndarray) and not given.size
            raise self._other_shape(given) if empty else self._other_dtype(given)
        if not (isinstance(column, Ragged) and self._has_shape(column)):
            raise self._other_shape(given)
        return column if column.text else Ragged(self._cast(column.values), column.lengths)

    def _as_text(self, column: Ragged) -> Ragged:
        """What only the field can tell: that uint8 is a bytearray, or that an axis is a list."""
        field, cells = self.field, self.lead + cell_shape(self.field)
        if field.dtype == "bytes" and column.dtype_name == "uint8" and column.values.ndim == 1:
            column = Ragged(column.values, column.lengths, "bytes")
        one_more_axis = column.lengths.shape[:-1] == cells != column.lengths.shape
        if None in field.shape and column.text == field.dtype and one_more_axis:
            lists = nest(column.cells(), (math.prod(cells), column.shape[-1]))
            return Ragged.of_text(lists, cells, field.dtype + LISTED)
        return column

    def _cast(self, array: NDArrayAny) -> NDArrayAny:
        field, dtype = self.field, dtype_named(self.field.dtype)
        result, lost = cast(array, dtype)
        if lost is not None:
            wider = "float32" if is_float(array.dtype) and not is_float(dtype) else array.dtype
            raise SchemaError(
                f"{label(self.path)} has the value {lost}, but buffer {self.buffer!r} stores "
                f"{field.dtype}, which cannot hold it; create the buffer with "
                f"{Field(wider, field.shape, late=field.late)} for this field in its schema, "
                f"or store a NumPy {wider} first"
            )
        return result

    def _other_dtype(self, column: Column) -> SchemaError:
        return SchemaError(
            f"{label(self.path)} holds {_dtype_of(column)}, "
            f"but buffer {self.buffer!r} stores it as {self.field}"
        )

    def _other_shape(self, column: Column) -> SchemaError:
        field, lead = self.field, self.lead
        batch = f", so this batch needs {lead + field.shape}" if lead else ""
        message = (
            f"{label(self.path)} has shape {column.shape}, "
            f"but buffer {self.buffer!r} stores {field.shape}{batch}"
        )
        item = column.shape[len(lead) :]
        if column.shape[: len(lead)] == lead and len(item) == len(field.shape):
            wider = [n if n == m else None for n, m in zip(field.shape, item, strict=True)]
            try:
                advised = Field(field.dtype, wider, late=field.late)
                message += (
                    f"; for rows of any length, create the buffer with {advised} "
                    "for this field in its schema"
                )
            except unless_interrupt(SchemaError):
                pass
        return SchemaError(message)

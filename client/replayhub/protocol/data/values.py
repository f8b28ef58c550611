"""Users' values (arrays, tensors, lists, scalars, text) as columns."""

import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidRequestError, SchemaError, show
from ..interrupts import unless_interrupt
from ..limits import MAX_AXES, check_count
from .arrays import Origin
from .dtypes import NDArrayAny, cast, dtype_named, name_of, unsupported
from .frames import Stacks
from .ragged import JSON, LISTED, Ragged
from .tree import Path, describe

Column = NDArrayAny | Ragged | Stacks
_Numbers = tuple[NDArrayAny, Origin]
_Result = TypeVar("_Result")

# Pads arrays of ids. Every call ignores it.
NO_ID = -1
_USUAL_DTYPES = frozenset(map(np.dtype, ("int64", "float64", "float32")))
_NOT_CONVERTED = (ValueError, TypeError, RuntimeError, OverflowError)
# From this length on, `struct` reads a list of numbers sooner than NumPy does.
_LONG_LIST = 64


class Value(NamedTuple):
    column: Column
    # Python numbers have no dtype of their own, which matters when a schema is inferred.
    origin: Origin


def to_values(leaves: dict[Path, Any]) -> dict[Path, Value]:
    return {path: to_value(leaf, path) for path, leaf in leaves.items()}


def to_value(value: Any, what: Path | str) -> Value:
    """A field's value: an array, text, or lists of either whose lengths differ along one axis."""
    if type(value) is np.ndarray and name_of(value.dtype) and value.ndim <= MAX_AXES:
        return Value(value, "array")
    if type(value) is list and (usual := _usual_rows(value)) is not None:
        return usual
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUST":
        value = value.tolist()
    if isinstance(first := _first(value), str | bytes):
        kind = "str" if isinstance(first, str) else "bytes"
        return Value(_explained(lambda: _text(value, kind), value, what, kind), "python")
    if not _is_uneven(value) and (numbers := _regular(value)) is not None:
        return Value(*numbers)
    shape, cells = _cells(value)
    if isinstance(value, list | tuple) and not cells:
        # Only empty rows, which NumPy cannot join if they differ in kind or are on a GPU.
        return Value(np.empty(shape), "python")
    if not cells or not all(map(_is_sequence, cells)):
        return Value(*_numbers(value, what, "text, bytes, a number"))
    if any(map(_is_uneven, cells)):
        raise SchemaError(
            f"{describe(what)} is {show(value)}, but only one axis may vary in length"
        )
    rows = [_numbers(cell, what) for cell in cells if len(cell)]
    joined = _explained(lambda: _join([row for row, _ in rows]), value, what, "rows of numbers")
    lengths = np.fromiter(map(len, cells), np.int64, len(cells)).reshape(shape)
    return Value(Ragged(joined, lengths), rows[0][1])


def _usual_rows(rows: list[Any]) -> Value | None:
    """A shortcut for a list of vectors of one type and dtype, whose lengths differ."""
    origin: Origin = "array"
    if not rows or getattr(rows[0], "ndim", 0) != 1 or len(set(map(type, rows))) > 1:
        return None
    try:
        if _is_tensor(rows[0]):
            rows, origin = list(map(_from_tensor, rows)), "tensor"
        if type(rows[0]) is not np.ndarray or len(set(lengths := list(map(len, rows)))) == 1:
            return None
        values = np.concatenate(rows, casting="no")
    except unless_interrupt(*_NOT_CONVERTED):
        return None
    return (
        Value(Ragged(values, np.array(lengths, np.int64)), origin)
        if name_of(values.dtype)
        else None
    )


def to_json(value: Any, what: Path | str, batch_axes: int) -> Value:
    """The value of a json field, or with `batch_axes` that many levels of lists of them."""
    shape: tuple[int, ...] = ()
    cells = [value]
    for _ in range(batch_axes):
        if not all(map(_is_sequence, cells)) or len(set(map(len, cells))) > 1:
            raise SchemaError(
                f"{describe(what)} is {show(value)}, but must be "
                f"{'a list' if batch_axes == 1 else 'lists'} with one JSON value for each item"
            )
        shape += (len(cells[0]) if cells else 0,)
        cells = [member for cell in cells for member in cell]
    return Value(Ragged.of_text(cells, shape, JSON, what), "python")


def _regular(value: object) -> _Numbers | None:
    """None unless it is an array that can be stored. Saying why costs more than a whole store."""
    try:
        array, origin = _convert(value)
    except unless_interrupt(*_NOT_CONVERTED):
        return None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return (array, origin) if name_of(array.dtype) and array.ndim <= MAX_AXES else None


def to_array(value: object, what: Path | str) -> NDArrayAny:
    return _numbers(value, what)[0]


def _explained(
    convert: Callable[[], _Result], value: object, what: Path | str, wanted: str
) -> _Result:
    try:
        return convert()
    except unless_interrupt(*_NOT_CONVERTED) as error:
        raise SchemaError(f"{describe(what)} is not {wanted}: {show(value)} ({error})") from None


def _numbers(value: object, what: Path | str, allowed: str = "a number") -> _Numbers:
    if type(value) is np.ndarray and name_of(value.dtype) and value.ndim <= MAX_AXES:
        return value, "array"
    array, origin = _explained(lambda: _convert(value), value, what, "an array of numbers")
    if array.dtype.kind in "OUST":
        raise SchemaError(
            f"{describe(what)} is {show(value)}, but must be {allowed} that fits 64 bits, "
            "or an array, tensor or list of such numbers"
        )
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if not name_of(array.dtype):
        raise unsupported(describe(what), str(array.dtype))
    if array.ndim > MAX_AXES:
        raise SchemaError(f"{describe(what)} has {array.ndim} axes, but the limit is {MAX_AXES}")
    return array, origin


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | bytearray) or getattr(value, "ndim", 0) > 0


def _first(value: Any, depth: int = 0) -> Any:
    """The first thing in nested lists that is not a list, or None."""
    is_text_array = isinstance(value, np.ndarray) and value.dtype.kind in "OUST" and value.ndim
    if not (isinstance(value, list | tuple) or is_text_array) or depth == MAX_AXES:
        return value
    for member in value:
        empty = _is_sequence(member) and len(member) == 0
        if not empty and (first := _first(member, depth + 1)) is not None:
            return first
    return None


def _cells(value: Any) -> tuple[tuple[int, ...], list[Any]]:
    """Open up nested lists for as long as their lengths agree."""
    shape: tuple[int, ...] = ()
    cells = [value]
    while len(shape) < MAX_AXES - 1 and cells and all(map(_is_sequence, cells)):
        if len(set(map(len, cells))) > 1:
            break
        shape += (len(cells[0]),)
        cells = [member for cell in cells for member in cell]
    return shape, cells


def _is_uneven(row: Any) -> bool:
    if not (isinstance(row, list | tuple) and all(map(_is_sequence, row))):
        return False
    return len(set(map(len, row))) > 1


def _text(value: Any, kind: str) -> Ragged:
    def plain(cell: Any) -> Any:
        if not isinstance(cell, str if kind == "str" else bytes | bytearray):
            raise TypeError(f"it holds {show(cell)} too")
        return str.__str__(cell) if isinstance(cell, str) else bytes(cell)

    shape, cells = _cells(value)
    if not all(map(_is_sequence, cells)):
        return Ragged.of_text(list(map(plain, cells)), shape, kind)
    return Ragged.of_text([list(map(plain, cell)) for cell in cells], shape, kind + LISTED)


def _join(rows: list[NDArrayAny]) -> NDArrayAny:
    if len({row.shape[1:] for row in rows}) != 1:
        raise ValueError("only one axis may vary in length")
    if len(dtypes := {row.dtype for row in rows}) == 1:
        return np.concatenate(rows)
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(row.dtype.kind in "biu" for row in rows):
        # NumPy's answer to int64 beside uint64.
        dtype = np.dtype(np.uint64 if min(row.min(initial=0) for row in rows) >= 0 else np.int64)
    converted = [cast(row, dtype) for row in rows]
    if any(lost is not None for _, lost in converted):
        raise ValueError("no dtype holds all of its numbers exactly")
    return np.concatenate([row for row, _ in converted])


def _convert(value: Any) -> _Numbers:
    if _is_tensor(value):
        return _from_tensor(value), "tensor"
    if _is_masked(value):
        raise TypeError("its mask would be lost; store filled() and the mask as two fields")
    if isinstance(value, list | tuple):
        return _from_list(value)
    return np.asarray(value), "python" if _is_python_number(value) else "array"


def _from_list(values: Any) -> _Numbers:
    first = _first(values)
    if _is_tensor(first) or _is_masked(first):
        return _join([_convert(value)[0][None] for value in values]), "tensor"
    array = _from_numbers(values)
    if array.dtype == np.float64 and (large := np.abs(array) >= 2.0**53).any():
        # NumPy makes floats of a list that mixes int64 with uint64 or with floats.
        exact = np.asarray(values, dtype=object)
        whole = all(isinstance(number, int | np.integer) for number in exact.flat)
        if whole and array.min() >= 0:
            array = exact.astype(np.uint64)
        elif whole or any(
            int(n) != float(n) for n in exact[large] if isinstance(n, int | np.integer)
        ):
            raise ValueError("no dtype holds all of its numbers exactly")
    return array, "python" if _is_python_number(first) else "array"


def _from_numbers(values: Any) -> NDArrayAny:
    """Like `np.asarray`, in a third of the time for a row of tokens or log probabilities."""
    if len(values) >= _LONG_LIST and (kind := type(values[0])) in (int, float):
        code = "q" if kind is int else "d"
        try:
            # The sum shows what `struct` would turn into a float unasked, such as a complex number.
            if kind is int or type(sum(values)) is float:
                data = struct.Struct(f"{len(values)}{code}").pack(*values)
                return np.frombuffer(data, np.int64 if kind is int else np.float64).copy()
        except unless_interrupt(struct.error, *_NOT_CONVERTED):
            pass
    return np.asarray(values)


def _is_python_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def _is_masked(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def _is_tensor(value: object) -> bool:
    # Whoever holds a tensor has imported torch already.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_tensor(tensor: Any) -> NDArrayAny:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.detach().view(torch.int16).numpy(force=True)).view(
            dtype_named("bfloat16")
        )
    return np.asarray(tensor.numpy(force=True))


def to_ids(ids: object) -> NDArray[np.int64]:
    """A fresh int64 copy of `ids`, in their own shape."""
    array = _argument(ids, "ids")
    check_count(array.size, "the number of ids", least=0)
    if array.size and (array.dtype.kind not in "iu" or array.dtype.itemsize < 8):
        raise InvalidRequestError(
            f"ids have dtype {array.dtype}, but must be int64: any other type has lost bits, which "
            "casting back does not restore; keep batch.ids as it comes, out of JAX and other casts"
        )
    if array.dtype.kind == "u":
        array = np.minimum(array, np.uint64(2**63 - 1))
    return np.array(array, dtype=np.int64, order="C")


def to_priorities(priorities: object, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """A fresh, flat float64 copy of one priority for each of `shape` items."""
    array = _argument(priorities, "priorities")
    if array.shape != shape and array.shape != (*shape, 1):
        raise InvalidRequestError(
            f"priorities have shape {array.shape}, but must have one value per item: {shape}"
        )
    return array.astype(np.float64).reshape(-1)


def check_priorities(priorities: NDArray[np.float64]) -> float:
    """Return the largest priority, having refused NaN, infinity and negative values."""
    if not priorities.size:
        return 0.0
    # A quarter of the time of max() and min() for a batch, and they find a NaN too.
    largest: float = priorities.item(priorities.argmax())
    if not (priorities.item(priorities.argmin()) >= 0 and largest < np.inf):
        index = int(np.flatnonzero(~((priorities >= 0) & (priorities < np.inf)))[0])
        raise InvalidRequestError(
            f"priority {index} is {priorities[index]}, but must be finite and not negative"
        )
    return largest


def _argument(value: object, what: str) -> NDArrayAny:
    if type(value) is np.ndarray and value.dtype in _USUAL_DTYPES and value.ndim <= MAX_AXES:
        return value
    try:
        return to_array(value, what)
    except unless_interrupt(SchemaError) as error:
        raise InvalidRequestError(str(error)) from None

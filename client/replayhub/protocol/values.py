"""Users' values (arrays, tensors, lists, scalars) as NumPy arrays."""

import sys
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dtypes import NDArrayAny, dtype_named, is_float, name_of, unsupported
from .errors import InvalidRequestError, SchemaError, show
from .limits import MAX_AXES, check_count
from .tree import Path, label

Origin = Literal["array", "python", "tensor"]

# Pads arrays of ids. Every call ignores it.
NO_ID = -1


class Value(NamedTuple):
    array: NDArrayAny
    # Python numbers have no dtype of their own, which matters when a schema is inferred.
    origin: Origin


def to_values(leaves: dict[Path, Any]) -> dict[Path, Value]:
    return {path: to_value(leaf, path) for path, leaf in leaves.items()}


def to_value(value: object, what: Path | str) -> Value:
    if type(value) is np.ndarray and name_of(value.dtype) and value.ndim <= MAX_AXES:
        return Value(value, "array")
    name = what if isinstance(what, str) else label(what)
    try:
        array, origin = _convert(value)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise SchemaError(f"{name} is not an array of numbers: {show(value)} ({error})") from None
    if array.dtype.kind in "OUST":
        raise SchemaError(
            f"{name} is {show(value)}, but must be a number that fits 64 bits, "
            "or an array, tensor or list of such numbers"
        )
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if not name_of(array.dtype):
        raise unsupported(name, str(array.dtype))
    if array.ndim > MAX_AXES:
        raise SchemaError(f"{name} has {array.ndim} axes, but the limit is {MAX_AXES}")
    return Value(array, origin)


def _convert(value: Any) -> Value:
    if _is_tensor(value):
        return Value(_from_tensor(value), "tensor")
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("its mask would be lost; store filled() and the mask as two fields")
    if isinstance(value, list | tuple):
        return _from_list(value)
    return Value(np.asarray(value), "python" if _is_python_number(value) else "array")


def _from_list(values: Any) -> Value:
    first = values
    for _ in range(MAX_AXES + 1):
        if isinstance(first, list | tuple) and first:
            first = first[0]
    if _is_tensor(first):
        return Value(np.stack([_convert(value).array for value in values]), "tensor")
    array = np.asarray(values)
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
    return Value(array, "python" if _is_python_number(first) else "array")


def _is_python_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, np.generic)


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
            f"ids have dtype {array.dtype}, but must be int64: any other type has lost bits"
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
    largest = float(priorities.max())
    if not (priorities.min() >= 0 and largest < np.inf):
        index = int(np.flatnonzero(~((priorities >= 0) & (priorities < np.inf)))[0])
        raise InvalidRequestError(
            f"priority {index} is {priorities[index]}, but must be finite and not negative"
        )
    return largest


def _argument(value: object, what: str) -> NDArrayAny:
    try:
        return to_value(value, what).array
    except SchemaError as error:
        raise InvalidRequestError(str(error)) from None


def first_dtype(value: Value, *, is_reward: bool) -> np.dtype[Any]:
    """The dtype that a field takes from its first value."""
    # A first reward of 0 must not make every later one an integer.
    if value.origin == "python" and (is_reward or is_float(value.array.dtype)):
        return np.dtype(np.float32)
    return value.array.dtype

"""The dtypes that can be stored, and the casts between them that lose nothing."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import SchemaError, show

NDArrayAny = NDArray[Any]

DTYPE_NAMES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
    "bfloat16",
)


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    # Only when it is needed: ml_dtypes 0.7 takes over a second to import.
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@functools.lru_cache(maxsize=256)
def name_of(dtype: np.dtype[Any]) -> str:
    """The name of a dtype that can be stored as it is, or else an empty string."""
    return dtype.name if dtype.name in DTYPE_NAMES and dtype.isnative else ""


def unsupported(what: str, dtype: object, names: tuple[str, ...] = DTYPE_NAMES) -> SchemaError:
    return SchemaError(f"{what} has dtype {show(dtype)}, but must be one of {', '.join(names)}")


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or name_of(dtype) == "bfloat16"


def cast(array: NDArrayAny, dtype: np.dtype[Any]) -> tuple[NDArrayAny, Any]:
    """Return `array` as `dtype`, and the first value that did not survive, or None.

    A float may be rounded to another float type, but not to infinity. Other casts must be exact.
    """
    if array.dtype == dtype:
        return array, None
    source = array.astype(np.float32) if name_of(array.dtype) == "bfloat16" else array
    with np.errstate(all="ignore"):
        result = source.astype(dtype)
        kept = _survivors(source, result)
    return result, None if np.all(kept) else source[~kept].flat[0].item()


def _survivors(source: NDArrayAny, result: NDArrayAny) -> Any:
    if source.dtype.kind == "b":
        return np.True_
    if is_float(source.dtype) and is_float(result.dtype):
        return np.isfinite(result) | ~np.isfinite(source)
    if is_float(source.dtype):
        return _same_number(source, result)
    if is_float(result.dtype):
        return _same_number(result, source)
    # A round trip would not do: -1 comes back unchanged from uint64.
    (low, high), (own_low, own_high) = _range(result.dtype), _range(source.dtype)
    scalar = source.dtype.type
    return (source >= scalar(max(low, own_low))) & (source <= scalar(min(high, own_high)))


def _same_number(floats: NDArrayAny, integers: NDArrayAny) -> Any:
    low, high = _range(integers.dtype)
    wide = floats.astype(np.float64)
    # high + 1 is a power of two, so it is exact as a float where high is not.
    whole = (wide >= float(low)) & (wide < float(high + 1)) & (wide == np.trunc(wide))
    return whole & (wide.astype(integers.dtype) == integers)


def _range(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)

"""Arrays, and trees of arrays, as they travel and as they are stored."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from .dtypes import DTYPE_NAMES, NDArrayAny, dtype_named, name_of, unsupported
from .errors import InvalidRequestError, SchemaError, show
from .limits import MAX_AXES, MAX_DEPTH, MAX_FIELDS
from .tree import Path, label
from .values import Origin, Value

# Every container has a bound, which the decoder checks before it allocates.
WirePath = Annotated[tuple[str | int, ...], Meta(max_length=MAX_DEPTH)]
WireShape = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=MAX_AXES)]


class Array(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An array. Its data is little-endian, in C order."""

    dtype: str
    shape: WireShape
    data: memoryview


class Leaf(Array):
    """One array of a tree. Its path holds dict keys (strings) and tuple positions (integers)."""

    path: WirePath
    origin: Origin = "array"


class FieldSpec(Struct, forbid_unknown_fields=True):
    """One field of a schema."""

    path: WirePath
    dtype: str
    shape: WireShape = ()


Tree = Annotated[list[Leaf], Meta(max_length=MAX_FIELDS)]
FieldSpecs = Annotated[list[FieldSpec], Meta(max_length=MAX_FIELDS)]


def _data(array: NDArrayAny) -> memoryview:
    # Through uint8, because bfloat16 has no buffer format.
    return array.ravel().view(np.uint8).data


def pack(array: NDArrayAny) -> Array:
    return Array(name_of(array.dtype), array.shape, _data(array))


def pack_tree(arrays: Mapping[Path, NDArrayAny]) -> list[Leaf]:
    return [Leaf(name_of(a.dtype), a.shape, _data(a), path) for path, a in arrays.items()]


def pack_values(values: Mapping[Path, Value]) -> list[Leaf]:
    return [
        Leaf(name_of(array.dtype), array.shape, _data(array), path, origin)
        for path, (array, origin) in values.items()
    ]


def unpack(packed: Array, what: Path | str) -> NDArrayAny:
    """A view of the packed bytes, which may be unaligned or read-only."""
    if packed.dtype not in DTYPE_NAMES:
        raise unsupported(_name(what), packed.dtype)
    dtype = dtype_named(packed.dtype)
    needed = math.prod(packed.shape) * dtype.itemsize
    if packed.data.nbytes != needed:
        raise InvalidRequestError(
            f"{_name(what)} has {packed.data.nbytes} bytes of data, "
            f"but {packed.dtype} in the shape {show(packed.shape)} takes {needed}"
        )
    try:
        array = np.frombuffer(packed.data, dtype).reshape(packed.shape)
    except ValueError:
        raise InvalidRequestError(
            f"{_name(what)} has the shape {show(packed.shape)}, which is too large for an array"
        ) from None
    if dtype.kind == "b" and needed and array.view(np.uint8).max() > 1:
        raise InvalidRequestError(f"{_name(what)} is bool, so each of its bytes must be 0 or 1")
    return array


def unpack_values(leaves: Iterable[Leaf]) -> dict[Path, Value]:
    values = {}
    for leaf in leaves:
        if leaf.path in values:
            raise SchemaError(f"{label(leaf.path)} is given twice")
        values[leaf.path] = Value(unpack(leaf, leaf.path), leaf.origin)
    return values


def unpack_owned(packed: Array) -> NDArrayAny:
    """An aligned, writable array from a reply that the caller owns."""
    array: NDArrayAny = np.ndarray(packed.shape, dtype_named(packed.dtype), packed.data)
    # Small arrays are copied so that keeping one does not keep a large reply alive.
    if array.nbytes < 1 << 16 or not (array.flags.aligned and array.flags.writeable):
        return array.copy()
    return array


def _name(what: Path | str) -> str:
    return what if isinstance(what, str) else label(what)

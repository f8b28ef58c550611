"""Arrays as they travel and as they are stored, and the shapes of the leaves of a tree."""

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct, field

from ..errors import InvalidRequestError, show
from ..interrupts import unless_interrupt
from ..limits import MAX_AXES, MAX_DEPTH, MAX_FIELDS
from .dtypes import DTYPE_NAMES, NDArrayAny, dtype_named, name_of, unsupported
from .tree import Path, describe

Origin = Literal["array", "python", "tensor", "structure"]

# Every container has a bound, which the decoder checks before it allocates.
WirePath = Annotated[tuple[str | int, ...], Meta(max_length=MAX_DEPTH)]
_Length = Annotated[int, Meta(ge=0)]
WireShape = Annotated[tuple[_Length, ...], Meta(max_length=MAX_AXES)]


class Array(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An array. Its data is little-endian, in C order."""

    dtype: str
    shape: WireShape
    data: memoryview


class Patches(Struct, forbid_unknown_fields=True):
    """Frames as patches, one after another, and the position of each one's base (int32)."""

    bases: Array
    data: memoryview


class FrameTable(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Distinct frames, one after another, and the bytes that each takes (int64).

    Only a reply can have `patches`, whose frames have the positions after these.
    """

    sizes: Array
    data: memoryview
    patches: Patches | None = None


class Frames(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One item's dtype and shape, and the axis along which it stacks frames.

    Of a tree's leaves whose frames have the same size, the first has the table for all.
    """

    dtype: str
    shape: WireShape
    axis: _Length | None
    table: FrameTable | None = None


class Leaf(Array):
    """One array of a tree. Its path holds dict keys (strings) and tuple positions (integers).

    With `lengths` (int64), it is cells of those lengths, joined along its first axis. With
    `frames`, it is positions (int32) in a table of frames. The origin "structure" marks the text
    that describes a published tree which paths alone cannot.
    """

    path: WirePath
    origin: Origin = "array"
    lengths: Array | None = None
    frames: Frames | None = None


class FieldSpec(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One field of a schema. An axis of null may have any length.

    A store may leave out a field that is `late`.
    """

    path: WirePath
    dtype: str
    # A default that comes from a function is not omitted, so the shape is always sent.
    shape: Annotated[tuple[_Length | None, ...], Meta(max_length=MAX_AXES)] = field(
        default_factory=lambda: ()
    )
    late: bool = False


Tree = Annotated[list[Leaf], Meta(max_length=MAX_FIELDS)]
FieldSpecs = Annotated[list[FieldSpec], Meta(max_length=MAX_FIELDS)]
_BYTE = np.dtype(np.uint8)


def bytes_of(array: NDArrayAny) -> memoryview:
    # Through uint8, because bfloat16 has no buffer format.
    return array.ravel().view(_BYTE).data


def pack(array: NDArrayAny) -> Array:
    return Array(name_of(array.dtype), array.shape, bytes_of(array))


def unpack(packed: Array, what: Path | str) -> NDArrayAny:
    """A view of the packed bytes, which may be unaligned or read-only."""
    if packed.dtype not in DTYPE_NAMES:
        raise unsupported(describe(what), packed.dtype)
    dtype = dtype_named(packed.dtype)
    needed = math.prod(packed.shape) * dtype.itemsize
    if packed.data.nbytes != needed:
        raise InvalidRequestError(
            f"{describe(what)} has {packed.data.nbytes} bytes of data, "
            f"but {packed.dtype} in the shape {show(packed.shape)} takes {needed}"
        )
    try:
        array: NDArrayAny = np.ndarray(packed.shape, dtype, packed.data)
    except unless_interrupt(ValueError):
        raise InvalidRequestError(
            f"{describe(what)} has the shape {show(packed.shape)}, which is too large for an array"
        ) from None
    # On a few bytes, `max` takes several times as long as `argmax`.
    if packed.dtype == "bool" and needed and packed.data[array.view(_BYTE).argmax()] > 1:
        raise InvalidRequestError(f"{describe(what)} is bool, so each of its bytes must be 0 or 1")
    return array


def unpack_as(packed: Array, dtype: str, what: str) -> NDArrayAny:
    """A fresh copy of an array that must have this dtype."""
    if packed.dtype != dtype:
        raise InvalidRequestError(f"{what} must be {dtype}, not {show(packed.dtype)}")
    return np.array(unpack(packed, what))


def unpack_owned(packed: Array) -> NDArrayAny:
    """An aligned, writable array from a reply that the caller owns."""
    array: NDArrayAny = np.ndarray(packed.shape, dtype_named(packed.dtype), packed.data)
    # Small arrays are copied so that keeping one does not keep a large reply alive.
    if array.nbytes < 1 << 16 or not (array.flags.aligned and array.flags.writeable):
        return array.copy()
    return array

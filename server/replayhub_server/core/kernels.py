"""What the Numba kernels share.

Kernels on the path of every request fill arrays that they are given, because to return an array
takes Numba several times as long as NumPy takes to make one.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numba
import numba.extending
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

from .kernel_cache import compile_cached

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# Sixteen children are two cache lines, and make a million slots five levels deep.
FAN_OUT = 16
_LINE_BYTES = 64
# Longer arrays are worked in pieces of this many, which stay in the cache and need little memory.
PIECE = 1 << 16

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(*signatures: str, inner: bool = False) -> Callable[[_Function], _Function]:
    """Compile at import, so that no request waits for the compiler.

    An `inner` kernel compiles sooner, but only other kernels can call it.
    """
    # No kernel is passed around as a function pointer, so none needs that wrapper compiled.
    options = {"cache": True, "nogil": True, "no_cfunc_wrapper": True, "no_cpython_wrapper": inner}

    def compile_now(function: _Function) -> _Function:
        return cast(_Function, compile_cached(function, signatures, options))

    return compile_now


# Makes an index in an inner loop. For a signed one, each access checks for a negative value.
at = np.uint64


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, i32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, i32, i32, i32])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        # For reading, into every level of the data cache.
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), i32(0), i32(3), i32(1)])
        return context.get_dummy_value()

    return numba.void(numba.int64), emit


@kernel("void(i8, i8)", inner=True)
def prefetch(address: int, size: int) -> None:
    """Start loading these bytes, and go on. Any address is safe.

    A batch touches hundreds of scattered places, and memory serves many at once if it is asked.
    """
    for line in range(address & -_LINE_BYTES, address + size, _LINE_BYTES):
        _prefetch(line)


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _copy(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(one, ir.IntType(8).as_pointer()) for one in arguments[:2])
        with builder.if_else(cgutils.is_null(builder, start)) as (zeros, copy):
            with zeros:
                cgutils.memset(builder, to, arguments[2], 0)
            with copy:
                cgutils.raw_memcpy(builder, to, start, arguments[2], 1)
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64, numba.int64), emit


@kernel("void(i8, i8, i8)", inner=True)
def copy_bytes(target: int, source: int, size: int) -> None:
    """From one address to another. A source of 0 gives zeros."""
    # With a constant size, a copy is one instruction instead of a call.
    if size == 8:
        _copy(target, source, 8)
    elif size == 4:
        _copy(target, source, 4)
    elif size == 1:
        _copy(target, source, 1)
    else:
        _copy(target, source, size)


def aligned(count: int, dtype: type[Any]) -> NDArray[Any]:
    """Zeros that start at a cache line, so that a node's children take no third one."""
    size = np.dtype(dtype).itemsize
    padded = np.zeros(count + _LINE_BYTES // size, dtype)
    return padded[-padded.ctypes.data % _LINE_BYTES // size :][:count]


@kernel("b1(i8[::1])")
def is_run(slots: Ints) -> bool:
    strays = 0
    for i in range(len(slots)):
        strays |= slots[i] - i - slots[0]
    return len(slots) > 0 and strays == 0


@kernel("i8(i8[::1])")
def wraps_at(slots: Ints) -> int:
    """Where the second run starts, if they are two, as at the end of a ring. Otherwise 0."""
    cut = len(slots) - 1 - slots[-1] if len(slots) else 0
    return cut if 0 < cut < len(slots) and is_run(slots[:cut]) and is_run(slots[cut:]) else 0


def index_of(slots: Ints) -> Ints | slice:
    """A slice where they are consecutive, as in a ring: NumPy then copies instead of scattering."""
    return slice(start := slots.item(0), start + len(slots)) if is_run(slots) else slots


def level_starts(leaves: int) -> Ints:
    """Where each level of a wide tree starts in one array: leaves first, the root last."""
    starts = [0]
    while True:
        leaves = -(-leaves // FAN_OUT)
        starts.append(starts[-1] + leaves * FAN_OUT)
        if leaves == 1:
            return np.array(starts, np.int64)


@kernel("void(i8[::1], i8[::1])")
def find_last(values: Ints, last: Ints) -> None:
    """Fills `last` with the index at which each entry's value stands for the last time."""
    bits, factor, cells_needed = 2, 2654435769, 4 * len(values)
    if len(values) > PIECE:
        # Millions of slots are their own hash, in a table of a fraction of the size.
        spread = 0
        for value in values:
            spread |= value + 1
        if 0 <= spread < cells_needed:
            factor, cells_needed = 1, spread + 1
    while 1 << bits < cells_needed:
        bits += 1
    # Each holds an index + 1.
    cells, shift = np.zeros(1 << bits, np.int32), 0 if factor == 1 else max(32 - bits, 0)
    for i in range(len(values) - 1, -1, -1):
        cell = at(((values[i] + 1) * factor & 0xFFFFFFFF) >> shift)
        while cells[cell] and values[at(cells[cell] - 1)] != values[i]:
            cell = (cell + at(1)) & at(len(cells) - 1)
        if not cells[cell]:
            cells[cell] = i + 1
        last[i] = cells[cell] - 1


@kernel("void(i8[::1], i8[::1])")
def _tally(values: Ints, counts: Ints) -> None:
    last = np.empty(len(values), np.int64)
    find_last(values, last)
    for i in range(len(values)):
        counts[at(last[i])] += 1
    for i in range(len(values)):
        counts[i] = counts[at(last[i])]


def tally(values: Ints) -> Ints:
    """For each entry, how many have its value."""
    counts = np.zeros(len(values), np.int64)
    _tally(values, counts)
    return counts


def is_last(values: Ints) -> Mask:
    """For each entry, whether it is the last with its value."""
    last = np.empty(len(values), np.int64)
    find_last(values, last)
    return np.asarray(last == np.arange(len(values)))


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Like `np.unique`, whose hash table is many times slower and holds the interpreter's lock."""
    ordered = np.sort(values, axis=None)
    differs = np.ones(len(ordered), np.bool_)
    np.not_equal(ordered[1:], ordered[:-1], out=differs[1:])
    return ordered[differs]


def pieces(count: int) -> Iterator[slice]:
    """Other threads get their turn between two pieces, even of work that holds the lock."""
    return (slice(start, start + PIECE) for start in range(0, count, PIECE))


def by_address(slots: Ints) -> Ints:
    """For work whose order is free. Many slots are sorted, which costs less than it saves."""
    return slots if len(slots) <= PIECE or is_run(slots) else np.sort(slots)

"""What the Numba kernels share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numba.extending
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from .kernel_cache import name_by_dependencies

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# Sixteen children are two cache lines, and make a million slots five levels deep.
FAN_OUT = 16
_LINE_BYTES = 64

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(*signatures: str) -> Callable[[_Function], _Function]:
    """Compile at import, so that no request waits for the compiler."""
    # No kernel is passed around as a function pointer, so none needs that wrapper compiled.
    options = {"cache": True, "nogil": True, "no_cfunc_wrapper": True}

    def compile_now(function: _Function) -> _Function:
        name_by_dependencies(function, options)
        return cast(_Function, numba.njit(list(signatures), **options)(function))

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


@kernel("void(i8, i8)")
def prefetch(address: int, size: int) -> None:
    """Start loading these bytes, and go on. Any address is safe.

    A batch touches hundreds of scattered places, and memory serves many at once if it is asked.
    """
    for line in range(address & -_LINE_BYTES, address + size, _LINE_BYTES):
        _prefetch(line)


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
    return slice(slots[0], slots[-1] + 1) if is_run(slots) else slots


def level_starts(leaves: int) -> Ints:
    """Where each level of a wide tree starts in one array: leaves first, the root last."""
    starts = [0]
    while True:
        leaves = -(-leaves // FAN_OUT)
        starts.append(starts[-1] + leaves * FAN_OUT)
        if leaves == 1:
            return np.array(starts, np.int64)


@kernel("Tuple((b1[::1], i8[::1]))(i8[::1])")
def repeats(slots: Ints) -> tuple[Mask, Ints]:
    """For each entry: whether it is the last with its value, and how many have that value."""
    bits = 2
    while 1 << bits < 2 * len(slots):
        bits += 1
    latest = np.full(1 << bits, -1, np.int64)
    counts = np.zeros(1 << bits, np.int64)
    cells = np.empty(len(slots), np.int64)
    for i in range(len(slots)):
        cell = ((slots[i] * 2654435769) & 0xFFFFFFFF) >> max(32 - bits, 0)
        while latest[cell] >= 0 and slots[latest[cell]] != slots[i]:
            cell = (cell + 1) & ((1 << bits) - 1)
        latest[cell] = i
        counts[cell] += 1
        cells[i] = cell
    last = np.empty(len(slots), np.bool_)
    tally = np.empty(len(slots), np.int64)
    for i in range(len(slots)):
        last[i] = latest[cells[i]] == i
        tally[i] = counts[cells[i]]
    return last, tally

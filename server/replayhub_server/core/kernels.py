"""What the Numba kernels share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# Sixteen children are two cache lines, and make a million slots five levels deep.
FAN_OUT = 16

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(signature: str) -> Callable[[_Function], _Function]:
    """Compile at import, so that no request waits for the compiler."""
    return cast(Callable[[_Function], _Function], numba.njit(signature, cache=True, nogil=True))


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

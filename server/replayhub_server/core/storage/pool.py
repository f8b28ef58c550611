"""Runs of bytes in chains of equal blocks. Any block fits anywhere, so nothing is compacted."""

import numpy as np
from numpy.typing import NDArray

from ..kernels import Ints, copy_bytes, kernel, prefetch
from .growable import GrowableArray

Bytes = NDArray[np.uint8]
Int32s = NDArray[np.int32]
# The blocks, the block after each one, and two numbers: the first free block, and the high water.
PoolArrays = tuple[Bytes, Int32s, Ints]
POOL = "Tuple((u1[:, ::1], i4[::1], i8[::1]))"
_FREE, _HIGH_WATER = 0, 1
_MAX_BLOCKS = 2**31 - 1
_AHEAD = 4


@kernel(f"i8({POOL}, i8, i8)", inner=True)
def put_chain(pool: PoolArrays, address: int, size: int) -> int:
    """Copy the bytes at this address into a new chain, and return its first block."""
    blocks, after, state = pool
    head, last, width = 0, -1, blocks.shape[1]
    for done in range(0, size, width):
        block = state[_FREE]
        if block >= 0:
            state[_FREE] = after[block]
        else:
            block = state[_HIGH_WATER]
            state[_HIGH_WATER] += 1
        copy_bytes(blocks.ctypes.data + block * width, address + done, min(width, size - done))
        if last < 0:
            head = block
        else:
            after[last] = block
        last = block
    return head


@kernel(f"void({POOL}, i8, i8)", inner=True)
def release_chain(pool: PoolArrays, head: int, size: int) -> None:
    blocks, after, state = pool
    if size:
        last = head
        for _ in range((size - 1) // blocks.shape[1]):
            last = after[last]
        after[last], state[_FREE] = state[_FREE], head


@kernel("void(UniTuple(u1[:, ::1], 2), UniTuple(i4[::1], 2), i4[:, ::1], i4[::1], u1[::1])")
def _get(
    pools: tuple[Bytes, ...], links: tuple[Int32s, ...], heads: Int32s, sizes: Int32s, data: Bytes
) -> None:
    done, large = 0, pools[0].shape[1]
    for i in range(len(sizes)):
        end = done + sizes[i]
        for pool in range(2):
            blocks, after, block = pools[pool], links[pool], heads[i, pool]
            width, stop = blocks.shape[1], end if pool else end - sizes[i] % large
            if i + _AHEAD < len(sizes):
                prefetch(blocks.ctypes.data + width * heads[i + _AHEAD, pool], large)
                prefetch(after.ctypes.data + 4 * heads[i + _AHEAD, pool], 4)
            while done < stop:
                count = min(width, stop - done)
                copy_bytes(data.ctypes.data + done, blocks.ctypes.data + block * width, count)
                done, block = done + count, after[block]


class BlockPool:
    """A chain is known by its first block and its size in bytes. Free blocks are one more chain."""

    def __init__(self, block_bytes: int) -> None:
        self._width = block_bytes
        self._blocks, self._after = GrowableArray(np.uint8, block_bytes), GrowableArray(np.int32)
        self._state = np.array([-1, 0], np.int64)
        # The blocks in chains. Whoever puts or releases chains counts them here.
        self.used = 0

    @property
    def arrays(self) -> PoolArrays:
        """For the kernels. They are valid until `make_room`."""
        return self._blocks.array, self._after.array, self._state

    def bytes_of(self, blocks: int) -> int:
        return blocks * (self._width + 4)

    def make_room(self, more: int) -> int:
        """For so many more blocks, or fewer. Returns how many will then ever have been used."""
        used, high_water = self.used + more, self._state.item(_HIGH_WATER)
        if used <= high_water:
            return high_water
        if used > _MAX_BLOCKS:
            raise MemoryError(
                f"a buffer has room for {_MAX_BLOCKS:,} blocks of {self._width} bytes"
            )
        self._blocks.reserve(used)
        self._after.reserve(used)
        return used

    def get(self, rest: "BlockPool", heads: Int32s, sizes: Int32s, total: int) -> Bytes:
        """Runs that fill whole blocks here and end in `rest`, from a row of two heads for each."""
        data = np.empty(total, np.uint8)
        pools, links = (
            (self._blocks.array, rest._blocks.array),
            (self._after.array, rest._after.array),
        )
        _get(pools, links, heads, sizes, data)
        return data

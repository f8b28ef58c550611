"""Runs of bytes in chains of equal blocks. Any block fits anywhere, so nothing is compacted."""

import numpy as np
from numpy.typing import NDArray

from ..kernels import Ints, kernel, prefetch
from .growable import GrowableArray

Bytes = NDArray[np.uint8]
_Links = NDArray[np.int32]
_MAX_BLOCKS = 2**31 - 1
_AHEAD = 4


@kernel("void(u1[::1], u1[::1], i8)")
def _copy(target: Bytes, source: Bytes, count: int) -> None:
    # Numba's slice assignment is several times slower than this loop.
    for i in range(count):
        target[i] = source[i]


@kernel("Tuple((i8[::1], i8, i8))(u1[:, ::1], i4[::1], i8, i8, u1[::1], i8[::1], i8[::1])")
def _put(
    blocks: Bytes, after: _Links, free: int, high_water: int, data: Bytes, starts: Ints, sizes: Ints
) -> tuple[Ints, int, int]:
    heads, width = np.zeros(len(sizes), np.int64), blocks.shape[1]
    for i in range(len(sizes)):
        last = -1
        for done in range(0, sizes[i], width):
            if free >= 0:
                block, free = free, after[free]
            else:
                block, high_water = high_water, high_water + 1
            _copy(blocks[block], data[starts[i] + done :], min(width, sizes[i] - done))
            if last < 0:
                heads[i] = block
            else:
                after[last] = block
            last = block
    return heads, free, high_water


@kernel("void(UniTuple(u1[:, ::1], 2), UniTuple(i4[::1], 2), i4[:, ::1], i4[::1], u1[::1])")
def _get(
    pools: tuple[Bytes, ...], links: tuple[_Links, ...], heads: _Links, sizes: _Links, data: Bytes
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
                _copy(data[done:], blocks[block], count)
                done, block = done + count, after[block]


@kernel("i8(i4[::1], i8, i8[::1], i8[::1])")
def _release(after: _Links, free: int, heads: Ints, counts: Ints) -> int:
    # Backwards, so that the blocks are taken again in the order that they had.
    for i in range(len(heads) - 1, -1, -1):
        if counts[i]:
            last = heads[i]
            for _ in range(counts[i] - 1):
                last = after[last]
            after[last], free = free, heads[i]
    return free


class BlockPool:
    """A chain is known by its first block and its size in bytes. Free blocks are one more chain."""

    def __init__(self, block_bytes: int) -> None:
        self._width = block_bytes
        self._blocks, self._after = GrowableArray(np.uint8, block_bytes), GrowableArray(np.int32)
        self._free = -1
        # Blocks in chains, and blocks that were ever used.
        self.used = self.high_water = 0

    def bytes_of(self, blocks: int) -> int:
        return blocks * (self._width + 4)

    def _counts(self, sizes: Ints) -> Ints:
        return -(-sizes // self._width)

    def make_room(self, coming: Ints, going: Ints) -> int:
        """Prepare to release chains of the sizes `going`, then put others.

        Returns what `high_water` will then be.
        """
        used = self.used + int(self._counts(coming).sum() - self._counts(going).sum())
        if used > _MAX_BLOCKS:
            raise MemoryError(
                f"a buffer has room for {_MAX_BLOCKS:,} blocks of {self._width} bytes"
            )
        self._blocks.reserve(used)
        self._after.reserve(used)
        return max(self.high_water, used)

    def put(self, data: Bytes, starts: Ints, sizes: Ints) -> Ints:
        heads, self._free, self.high_water = _put(
            self._blocks.array, self._after.array, self._free, self.high_water, data, starts, sizes
        )
        self.used += int(self._counts(sizes).sum())
        return heads

    def get(self, rest: "BlockPool", heads: _Links, sizes: _Links) -> Bytes:
        """Runs that fill whole blocks here and end in `rest`, from a row of two heads for each."""
        data = np.empty(sizes.sum(), np.uint8)
        pools, links = (
            (self._blocks.array, rest._blocks.array),
            (self._after.array, rest._after.array),
        )
        _get(pools, links, heads, sizes, data)
        return data

    def release(self, heads: Ints, sizes: Ints) -> None:
        counts = self._counts(sizes)
        self._free = _release(self._after.array, self._free, heads, counts)
        self.used -= int(counts.sum())

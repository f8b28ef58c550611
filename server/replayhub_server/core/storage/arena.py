"""Frames and values of variable length. Each is stored once, and freed with its last reference."""

from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny

from ..change import Blobs
from ..index.id_table import IdTable
from ..index.population import in_chunks
from ..kernels import Ints, Mask, repeats
from .growable import GrowableArray
from .pool import BlockPool, Bytes

# A blob fills large blocks, which cost few links, and ends in small ones, which waste little.
_LARGE, _SMALL = 256, 32
# An upper bound: its hash (16), count (8), size (4), two chains (8) and place in the free list
# (4), and two cells of the index (16).
_ENTRY_BYTES = 56


class ArenaPlan(NamedTuple):
    """What a change does to the arena, worked out before anything is touched."""

    blobs: Blobs
    # For each of the blobs: how often it is referred to, and the handle that it has already.
    uses: Ints
    found: Ints
    fresh: Mask
    # The handles that lose references, how many each, and those that lose their last.
    dropped: Ints
    drops: Ints
    freed: Ints
    memory_bytes: int


class Arena:
    """A blob is known by a handle. The handle 0 is no blob, and has the size 0."""

    def __init__(self) -> None:
        self._pools = (BlockPool(_LARGE), BlockPool(_SMALL))
        self._counts, self._sizes = GrowableArray(np.int64), GrowableArray(np.int32)
        self._heads = GrowableArray(np.int32, 2)
        # The index knows the first half of each hash, and this has the second.
        self._index, self._checks = IdTable(64), GrowableArray(np.int64)
        self._spare, self._spares = GrowableArray(np.int32), 0
        self._high_water = 1
        # The sizes of all blobs, and of those without a hash, which are not frames.
        self.stored_bytes = self.variable_bytes = 0

    @property
    def memory_bytes(self) -> int:
        return self._memory(self._high_water, *(pool.high_water for pool in self._pools))

    @property
    def live_bytes(self) -> int:
        """The memory that it would take without the space that is free for reuse."""
        return self._memory(self._high_water - self._spares, *(pool.used for pool in self._pools))

    def _memory(self, entries: int, *blocks: int) -> int:
        return (entries - 1) * _ENTRY_BYTES + sum(map(BlockPool.bytes_of, self._pools, blocks))

    def sizes(self, handles: NDArrayAny) -> Ints:
        return np.asarray(self._sizes.array.take(handles), np.int64)

    def counts(self, handles: NDArrayAny) -> Ints:
        return np.asarray(self._counts.array.take(handles))

    def find(self, hashes: Ints) -> Ints:
        """The handle of the frame with each hash, or 0."""
        handles = np.maximum(self._index.find(hashes[:, 0].copy()), 0)
        return np.asarray(handles * (self._checks.array[handles] == hashes[:, 1]))

    def read(self, handles: NDArrayAny) -> tuple[Ints, Bytes]:
        """The sizes of these blobs, and their bytes one after another."""
        sizes, heads = self.sizes(handles), self._heads.array[handles].T.astype(np.int64, order="C")
        data, starts = np.empty(sizes.sum(), np.uint8), sizes.cumsum() - sizes
        for pool, chains, part in zip(self._pools, heads, _split(sizes), strict=True):
            pool.get(chains, data, starts, part)
            starts = starts + part
        return sizes, data

    def blobs(self, handles: NDArrayAny) -> Blobs:
        hashes = np.stack([self._index.ids[handles], self._checks.array[handles]], axis=1)
        return Blobs(hashes, *self.read(handles))

    def plan(self, blobs: Blobs, referred: NDArrayAny, released: NDArrayAny) -> ArenaPlan:
        """`referred` has numbers of `blobs`, counted from 1, and `released` has handles."""
        uses = np.bincount(referred, minlength=len(blobs.sizes) + 1)[1:]
        found = self.find(blobs.hashes) * (uses > 0)
        fresh = (uses > 0) & (found == 0) & (blobs.sizes > 0)
        dropped, drops = np.unique(released[released > 0], return_counts=True)
        freed = dropped[self.counts(dropped) == drops].astype(np.int64)
        freed = freed[~np.isin(freed, found[found > 0])]
        high_water = self._high_water + max(
            int(np.count_nonzero(fresh)) - self._spares - len(freed), 0
        )
        self._make_room(high_water)
        parts = _split(blobs.sizes[fresh]), _split(self.sizes(freed))
        memory = self._memory(high_water, *map(BlockPool.make_room, self._pools, *parts))
        return ArenaPlan(blobs, uses, found, fresh, dropped, drops, freed, memory)

    def _make_room(self, high_water: int) -> None:
        for column in (self._counts, self._sizes, self._heads, self._checks, self._spare):
            column.reserve(high_water)
        if high_water > len(self._index.ids):
            keys, larger = self._index.ids, IdTable(1 << (high_water - 1).bit_length())
            for chunk in in_chunks(self._high_water):
                hashed = chunk[keys[chunk] != 0]
                larger.occupy(hashed, keys[hashed])
            self._index = larger

    def apply(self, arena_plan: ArenaPlan) -> Ints:
        """Returns the handle for each number: 0, then one for each of the blobs."""
        handles = arena_plan.found.copy()
        self._counts.array[arena_plan.dropped] -= arena_plan.drops
        self._free(arena_plan.freed)
        handles[arena_plan.fresh] = self._put(arena_plan.blobs, arena_plan.fresh)
        np.add.at(self._counts.array, handles, arena_plan.uses * (handles > 0))
        return np.concatenate([[0], handles])

    def _free(self, handles: Ints) -> None:
        sizes, heads = self.sizes(handles), self._heads.array[handles].T.astype(np.int64, order="C")
        for pool, chains, part in zip(self._pools, heads, _split(sizes), strict=True):
            pool.release(chains, part)
        self._tally(-sizes, self._checks.array[handles])
        self._index.vacate(handles)
        self._spare.array[self._spares : self._spares + len(handles)] = handles[::-1]
        self._spares += len(handles)

    def _put(self, blobs: Blobs, chosen: Mask) -> Ints:
        sizes, starts = blobs.sizes[chosen], (blobs.sizes.cumsum() - blobs.sizes)[chosen]
        handles = self._take_handles(len(sizes))
        for number, (pool, part) in enumerate(zip(self._pools, _split(sizes), strict=True)):
            self._heads.array[handles, number] = pool.put(blobs.data, starts, part)
            starts = starts + part
        keys, checks = blobs.hashes[chosen].T.copy()
        self._sizes.array[handles], self._checks.array[handles] = sizes, checks
        self._tally(sizes, checks)
        # Of two frames whose hashes differ only in their second half, one goes unshared.
        indexed = (keys != 0) & repeats(keys)[0] & (self._index.find(keys) < 0)
        self._index.occupy(handles[indexed], keys[indexed])
        return handles

    def _take_handles(self, count: int) -> Ints:
        reused = min(count, self._spares)
        self._spares -= reused
        spare = self._spare.array[self._spares : self._spares + reused][::-1]
        self._high_water += count - reused
        return np.concatenate(
            [spare, np.arange(self._high_water - count + reused, self._high_water)]
        )

    def _tally(self, sizes: Ints, checks: Ints) -> None:
        self.stored_bytes += int(sizes.sum())
        self.variable_bytes += int(sizes[checks == 0].sum())


def _split(sizes: Ints) -> tuple[Ints, Ints]:
    """The bytes of each blob that go in large blocks, and those that go in small ones."""
    rest = sizes % _LARGE
    return sizes - rest, rest

"""Frames and values of variable length. Each is stored once, and freed with its last reference."""

from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny

from .. import scratch
from ..change import Blobs
from ..index.id_table import IdTable
from ..index.population import in_chunks
from ..kernels import Ints, Mask, distinct, is_last, pieces, tally
from .growable import GrowableArray
from .pool import BlockPool, Bytes

# A blob fills large blocks, which cost few links, and ends in small ones, which waste little.
_LARGE, _SMALL = 256, 32
# An upper bound: its hash (16), count (8), size (4), two chains (8), base (4) and place in the
# free list (4), and two cells of the index (16).
_ENTRY_BYTES = 60
_NONE = np.empty(0, np.int64)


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
    """A blob is known by a handle. The handle 0 is no blob, and has the size 0.

    Items refer to blobs, and each patch refers once to its base.
    """

    def __init__(self) -> None:
        self._pools = (BlockPool(_LARGE), BlockPool(_SMALL))
        self._counts, self._sizes = GrowableArray(np.int64), GrowableArray(np.int32)
        self._heads, self._bases = GrowableArray(np.int32, 2), GrowableArray(np.int32)
        # The handles of all bases, in the order in which they last got a patch.
        self._by_last_use: dict[int, None] = {}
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

    def rehashes(self, blobs: int) -> int:
        """How many entries the index would have to move, to make room for so many more."""
        fits = self._high_water + blobs - self._spares <= len(self._index.ids)
        return 0 if fits else self._high_water

    def sizes(self, handles: NDArrayAny) -> Ints:
        return np.asarray(self._sizes.array.take(handles), np.int64)

    def counts(self, handles: NDArrayAny) -> Ints:
        return np.asarray(self._counts.array.take(handles))

    def bases(self, handles: NDArrayAny) -> NDArrayAny:
        """The handle of each patch's base, and 0 for other blobs."""
        return self._bases.array.take(handles)

    def recent_bases(self) -> Ints:
        """Every base, from the one that got a patch last."""
        return np.fromiter(reversed(self._by_last_use), np.int64)

    def hashes(self, handles: NDArrayAny) -> Ints:
        return np.stack([self._index.ids[handles], self._checks.array[handles]], axis=1)

    def find(self, hashes: Ints) -> Ints:
        """The handle of the frame with each hash, or 0."""
        handles = np.maximum(self._index.find(hashes[:, 0].copy()), 0)
        return np.asarray(handles * (self._checks.array[handles] == hashes[:, 1]))

    def read(self, handles: NDArrayAny) -> tuple[Ints, Bytes]:
        """The sizes of these blobs, and their bytes one after another."""
        sizes, (large, small) = self._sizes.array.take(handles), self._pools
        scratch.need(int(sizes.sum(dtype=np.int64)))
        data = large.get(small, self._heads.array.take(handles, axis=0), sizes)
        return sizes.astype(np.int64), data

    def blobs(self, handles: NDArrayAny) -> Blobs:
        """These blobs, and then the bases that they need."""
        bases = self.bases(handles)
        needed = distinct(bases[bases > 0])
        numbers = np.zeros(len(handles) + len(needed), np.int64)
        numbers[: len(handles)] = (needed.searchsorted(bases) + len(handles) + 1) * (bases > 0)
        handles = np.concatenate([handles, needed])
        return Blobs(self.hashes(handles), *self.read(handles), numbers)

    def plan(self, blobs: Blobs, referred: NDArrayAny, released: NDArrayAny) -> ArenaPlan:
        """`referred` has numbers of `blobs`, counted from 1, and `released` has handles."""
        uses = np.bincount(referred, minlength=len(blobs.sizes) + 1)[1:]
        if _has_frames(blobs):
            found = self.find(blobs.hashes)
            # A frame that is here already stays in the form that it has, and needs no other base.
            uses += np.bincount(blobs.bases[(uses > 0) & (found == 0)], minlength=len(uses) + 1)[1:]
            found *= uses > 0
            fresh = (uses > 0) & (found == 0) & (blobs.sizes > 0)
        else:
            found, fresh = np.zeros(len(uses), np.int64), np.logical_and(uses, blobs.sizes)
        dropped, drops, freed = self._release(released, found)
        if self._by_last_use and (bases := self.bases(freed)).any():
            dropped, drops, freed = self._release(np.concatenate([released, bases]), found)
        high_water = self._high_water + max(
            int(np.count_nonzero(fresh)) - self._spares - len(freed), 0
        )
        self._make_room(high_water)
        parts = _split(blobs.sizes[fresh]), _split(self.sizes(freed))
        memory = self._memory(high_water, *map(BlockPool.make_room, self._pools, *parts))
        return ArenaPlan(blobs, uses, found, fresh, dropped, drops, freed, memory)

    def _release(self, released: NDArrayAny, kept: Ints) -> tuple[Ints, Ints, Ints]:
        """The last three of an `ArenaPlan`'s arrays. The handles in `kept` gain references."""
        if not np.count_nonzero(released):
            return _NONE, _NONE, _NONE
        released = released[released > 0].astype(np.int64)
        once, times = is_last(released), tally(released)
        dropped, drops = released[once], times[once]
        unused = dropped[self.counts(dropped) == drops]
        last = is_last(np.concatenate([unused, kept]))
        return dropped, drops, unused[last[: len(unused)]]

    def _make_room(self, high_water: int) -> None:
        columns = self._counts, self._sizes, self._heads, self._bases, self._checks, self._spare
        for column in columns:
            column.reserve(high_water)
        if high_water > len(self._index.ids):
            keys, larger = self._index.ids, IdTable(1 << (high_water - 1).bit_length())
            for chunk in in_chunks(self._high_water):
                hashed = chunk[keys[chunk] != 0]
                larger.occupy(hashed, keys[hashed])
            self._index = larger

    def apply(self, arena_plan: ArenaPlan) -> Ints:
        """Returns the handle for each number: 0, then one for each of the blobs."""
        handles, fresh = np.concatenate([[0], arena_plan.found]), arena_plan.fresh
        if len(arena_plan.dropped):
            self._counts.array[arena_plan.dropped] -= arena_plan.drops
            self._free(arena_plan.freed)
        handles[1:][fresh] = added = self._put(arena_plan.blobs, fresh)
        self._bases.array[added] = bases = handles[arena_plan.blobs.bases[fresh]]
        for piece in pieces(len(bases)):
            for base in set(bases[piece].tolist()) - {0}:
                self._by_last_use[base] = self._by_last_use.pop(base, None)
        uses = arena_plan.uses * (handles[1:] > 0)
        for piece in pieces(len(uses)):
            np.add.at(self._counts.array, handles[1:][piece], uses[piece])
        return handles

    def _free(self, handles: Ints) -> None:
        sizes, heads = self.sizes(handles), self._heads.array[handles].T.astype(np.int64, order="C")
        for pool, chains, part in zip(self._pools, heads, _split(sizes), strict=True):
            pool.release(chains, part)
        self._tally(-sizes, self._checks.array[handles])
        self._index.vacate(handles)
        for piece in pieces(len(handles) if self._by_last_use else 0):
            for base in self._by_last_use.keys() & handles[piece].tolist():
                del self._by_last_use[base]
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
        if not np.count_nonzero(keys):
            return handles
        # Of two frames whose hashes differ only in their second half, one goes unshared.
        indexed = (keys != 0) & is_last(keys) & (self._index.find(keys) < 0)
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


def _has_frames(blobs: Blobs) -> bool:
    """Values of variable length have no hash and no base."""
    return bool(np.count_nonzero(blobs.hashes))


def _split(sizes: Ints) -> tuple[Ints, Ints]:
    """The bytes of each blob that go in large blocks, and those that go in small ones."""
    rest = sizes % _LARGE
    return sizes - rest, rest

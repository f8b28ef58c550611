"""Frames and values of variable length. Each is stored once, and freed with its last reference."""

from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny

from .. import scratch
from ..change import Blobs
from ..index.id_table import IdTable
from ..index.population import in_chunks
from ..kernels import Ints, Mask, distinct, is_last, pieces
from . import arena_kernels
from .growable import GrowableArray
from .pool import BlockPool, Bytes, Int32s

_NONE = np.empty(0, np.int64)


class ArenaPlan(NamedTuple):
    """What a change does to the arena, worked out before anything is touched."""

    blobs: Blobs
    # By number: how often each blob is referred to, and the handle that it has already.
    uses: Ints
    found: Ints
    # Which of the blobs are to be stored, and how many those are.
    fresh: Mask
    added: int
    # The handles that lose a reference, and those that lose their last.
    released: Int32s
    freed: Ints
    # How many more large and small blocks are then in use.
    blocks: tuple[int, int]
    memory_bytes: int


class Arena:
    """A blob is known by a handle. The handle 0 is no blob, and has the size 0.

    Items refer to blobs, and each patch refers once to its base.
    """

    # An upper bound: its hash (16), count (8), size (4), two chains (8), base (4) and place in the
    # free list (4), and two cells of the index (16).
    entry_bytes = 60

    def __init__(self) -> None:
        self._pools = (BlockPool(arena_kernels.LARGE), BlockPool(arena_kernels.SMALL))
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
        self.memory_bytes = 0

    @property
    def live_bytes(self) -> int:
        """The memory that it would take without the space that is free for reuse."""
        return self._memory(self._high_water - self._spares, *(pool.used for pool in self._pools))

    def _memory(self, entries: int, large: int, small: int) -> int:
        blocks = self._pools[0].bytes_of(large) + self._pools[1].bytes_of(small)
        return (entries - 1) * self.entry_bytes + blocks

    def rehashes(self, blobs: int) -> int:
        """How many entries the index would have to move, to make room for so many more."""
        fits = self._high_water + blobs - self._spares <= len(self._index.ids)
        return 0 if fits else self._high_water

    def sizes_in_memory(self, handles: NDArrayAny) -> Ints:
        return np.asarray(self._sizes.array.take(handles), np.int64)

    def sizes(self, handles: NDArrayAny) -> Ints:
        return self.sizes_in_memory(handles)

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

    def read(self, handles: NDArrayAny, *, later: bool = False) -> tuple[Ints, Bytes]:
        """The sizes of these blobs, and their bytes one after another.

        `later` says that nobody looks at the bytes before the reply is sent.
        """
        sizes, (large, small) = self._sizes.array.take(handles), self._pools
        wide = sizes.astype(np.int64)
        scratch.need(total := int(wide.sum()))
        return wide, large.get(small, self._heads.array.take(handles, axis=0), sizes, total)

    def blobs(self, handles: NDArrayAny) -> Blobs:
        """These blobs, and then the bases that they need."""
        bases = self.bases(handles)
        needed = distinct(bases[bases > 0])
        numbers = np.zeros(len(handles) + len(needed), np.int64)
        numbers[: len(handles)] = (needed.searchsorted(bases) + len(handles) + 1) * (bases > 0)
        return self._as_blobs(np.concatenate([handles, needed]), numbers)

    def _as_blobs(self, handles: NDArrayAny, bases: Ints) -> Blobs:
        return Blobs(self.hashes(handles), *self.read(handles), bases)

    @property
    def _entries(self) -> arena_kernels.Entries:
        return (
            self._counts.array,
            self._sizes.array,
            self._bases.array,
            self._heads.array,
            self._checks.array,
            self._spare.array,
        )

    def plan(self, blobs: Blobs, referred: Int32s, released: Int32s) -> ArenaPlan:
        """`referred` has numbers of `blobs`, counted from 1, and `released` has handles."""
        count = len(blobs.sizes)
        uses, found = np.zeros(count + 1, np.int64), np.zeros(count + 1, np.int64)
        fresh = np.empty(count, np.bool_)
        if _has_frames(blobs):
            found[1:] = self.find(blobs.hashes)
        added, large, small = arena_kernels.count_uses(
            blobs.sizes, blobs.sizes_in_memory(), blobs.bases, referred, found, uses, fresh
        )
        freed = _NONE
        if np.count_nonzero(released):
            # Each may take its base with it.
            freed = np.empty(2 * len(released), np.int64)
            going = arena_kernels.find_freed(self._entries, released, found, uses, freed)
            freed, large, small = freed[: going[0]], large - going[1], small - going[2]
        else:
            released = released[:0]
        high_water = self._high_water + max(added - self._spares - len(freed), 0)
        if high_water > self._high_water:
            self._make_room(high_water)
        blocks = self._pools[0].make_room(large), self._pools[1].make_room(small)
        memory = self._memory(high_water, *blocks)
        return ArenaPlan(blobs, uses, found, fresh, added, released, freed, (large, small), memory)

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

    def apply(self, plan: ArenaPlan) -> Ints:
        """Returns the handle for each number: 0, then one for each of the blobs."""
        large, small = self._pools
        arrays, handles = (self._entries, large.arrays, small.arrays), plan.found
        if len(plan.released):
            stored, variable = arena_kernels.free(*arrays, self._spares, plan.released, plan.freed)
            self.stored_bytes -= stored
            self.variable_bytes -= variable
            self._spares += len(plan.freed)
            self._unindex(plan.freed)
        if len(plan.fresh):
            blobs = plan.blobs
            stored, variable = arena_kernels.put(
                *arrays,
                self._spares,
                self._high_water,
                blobs.hashes,
                blobs.sizes_in_memory(),
                blobs.data,
                blobs.bases,
                plan.fresh,
                plan.uses,
                handles,
            )
            self.stored_bytes += stored
            self.variable_bytes += variable
            reused = min(plan.added, self._spares)
            self._spares -= reused
            self._high_water += plan.added - reused
            if _has_frames(plan.blobs):
                self._index_frames(handles[1:][plan.fresh], plan.blobs.hashes[plan.fresh, 0])
        large.used += plan.blocks[0]
        small.used += plan.blocks[1]
        self.memory_bytes = plan.memory_bytes
        return handles

    def _unindex(self, handles: Ints) -> None:
        self._index.vacate(handles)
        for piece in pieces(len(handles) if self._by_last_use else 0):
            for base in self._by_last_use.keys() & handles[piece].tolist():
                del self._by_last_use[base]

    def _index_frames(self, handles: Ints, keys: Ints) -> None:
        # Of two frames whose hashes differ only in their second half, one goes unshared.
        indexed = (keys != 0) & is_last(keys) & (self._index.find(keys) < 0)
        self._index.occupy(handles[indexed], keys[indexed])
        bases = self.bases(handles)
        for piece in pieces(len(bases)):
            for base in set(bases[piece].tolist()) - {0}:
                self._by_last_use[base] = self._by_last_use.pop(base, None)


def _has_frames(blobs: Blobs) -> bool:
    """Values of variable length have no hash and no base."""
    return bool(np.count_nonzero(blobs.hashes))

"""`max_bytes`: which items must go, or how many may come, for the stored bytes to fit.

An item frees only the frames that no other refers to, so its size depends on what else is there.
"""

import heapq
from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny

from ..change import Blobs
from ..contents import Contents
from ..kernels import Floats, Ints, Mask, kernel
from ..policies.eviction import Noise


class NewItemSizes(NamedTuple):
    # What each takes in the columns.
    plain_bytes: int
    # For each, a row of numbers of `blobs`.
    numbers: NDArrayAny
    blobs: Blobs


def added_bytes(new: NewItemSizes, contents: Contents | None) -> Ints:
    """The bytes that the items up to and including each would add to `contents`, or to nothing."""
    sizes = new.blobs.sizes
    if contents is not None:
        sizes = sizes * (contents.columns.arena.find(new.blobs.hashes) == 0)
    numbers, first = np.unique(new.numbers, return_index=True)
    count, width = new.numbers.shape
    each = np.bincount(first // max(width, 1), np.concatenate([[0], sizes])[numbers], count)
    return (each.astype(np.int64) + new.plain_bytes).cumsum()


@kernel("b1[::1](i8[:, ::1], i8[::1], i8[::1], f8[::1], b1, i8, i8, i8, i8, i8)")
def _simulate(
    blobs_of: Ints,
    counts: Ints,
    sizes: Ints,
    keys: Floats,
    relative: bool,
    ranked: int,
    size: int,
    capacity: int,
    spare_bytes: int,
    plain_bytes: int,
) -> Mask:
    """Adds the new items, which follow the `ranked` stored ones, one by one.

    Returns which of them all are gone, or nothing if more stored items must be ranked to tell.
    """
    gone = np.zeros(len(keys), np.bool_)
    heap = [(keys[i], i) for i in range(ranked)]
    left, complete, now = ranked, ranked == size, 0.0
    # Without new items, there is one round that only evicts.
    for item in range(ranked, max(len(keys), ranked + 1)):
        if item < len(keys):
            size, spare_bytes = size + 1, spare_bytes - plain_bytes
            for blob in blobs_of[item]:
                spare_bytes -= sizes[blob] * (counts[blob] == 0)
                counts[blob] += 1
        while size > capacity or spare_bytes < 0:
            if not left and not complete:
                return gone[:0]
            if not heap:
                break
            now, victim = heapq.heappop(heap)
            gone[victim], left = True, left - (victim < ranked)
            size, spare_bytes = size - 1, spare_bytes + plain_bytes
            for blob in blobs_of[victim]:
                counts[blob] -= 1
                spare_bytes += sizes[blob] * (counts[blob] == 0)
        if item < len(keys):
            heapq.heappush(heap, (keys[item] + (now if relative else 0.0), item))
    return gone


def displace(
    contents: Contents, new: NewItemSizes, priorities: Floats, noise: Noise
) -> tuple[Ints, Mask]:
    """The slots of the stored items that go, and which new ones stay.

    Every call of `noise` must start at the same position.
    """
    config, arena, size = contents.config, contents.columns.arena, contents.slots.size
    assert contents.eviction is not None
    assert config.max_bytes is not None
    spare_bytes = config.max_bytes - contents.stored_bytes
    fits = len(priorities) * new.plain_bytes + new.blobs.sizes.sum() <= spare_bytes
    if fits and size + len(priorities) <= config.capacity:
        return np.empty(0, np.int64), np.ones(len(priorities), np.bool_)
    # Blobs that the arena does not have yet get negative names.
    found = arena.find(new.blobs.hashes)
    names = np.concatenate([[0], np.where(found, found, -np.arange(1, len(found) + 1))])
    ranked = 2 * len(priorities) + 16
    while True:
        ranking = contents.eviction.rank(min(ranked, size), priorities, noise)
        rows = [contents.columns.handles(ranking.slots)] if size else []
        named = np.concatenate([*rows, names[new.numbers]])
        distinct, blobs_of = np.unique(named, return_inverse=True)
        handles = np.maximum(distinct, 0)
        sizes = arena.sizes(handles)
        sizes[distinct < 0] = new.blobs.sizes[-distinct[distinct < 0] - 1]
        gone = _simulate(
            *(blobs_of.reshape(named.shape), arena.counts(handles), sizes),
            *(np.concatenate([ranking.keys, ranking.arriving]), ranking.relative),
            *(len(ranking.slots), size, config.capacity, spare_bytes, new.plain_bytes),
        )
        if len(gone):
            return ranking.slots[gone[: len(ranking.slots)]], ~gone[len(ranking.slots) :]
        ranked *= 4

"""`max_bytes`: which items must go, or how many may come, for the stored bytes to fit.

An item frees only the frames that no other refers to, so its size depends on what else is there.
"""

import heapq
from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny

from ..change import Blobs
from ..contents import Contents
from ..kernels import Floats, Ints, Mask, distinct, kernel
from ..policies.eviction import Noise
from ..storage.arena import Arena


class NewItemSizes(NamedTuple):
    # What each takes in the columns.
    plain_bytes: int
    # For each, a row of numbers of `blobs`.
    numbers: NDArrayAny
    blobs: Blobs


def added_bytes(new: NewItemSizes, contents: Contents | None) -> Ints:
    """The bytes that the items up to and including each would add to `contents`, or to nothing."""
    sizes, bases = new.blobs.sizes, new.blobs.bases
    if contents is not None:
        missing = contents.columns.arena.find(new.blobs.hashes) == 0
        sizes, bases = sizes * missing, bases * missing
    needed = np.concatenate([new.numbers, np.concatenate([[0], bases])[new.numbers]], axis=1)
    numbers, first = np.unique(needed, return_index=True)
    count, width = needed.shape
    each = np.bincount(first // max(width, 1), np.concatenate([[0], sizes])[numbers], count)
    return (each.astype(np.int64) + new.plain_bytes).cumsum()


@kernel("b1[::1](i8[:, ::1], i8[::1], i8[::1], i8[::1], f8[::1], b1, i8, i8, i8, i8, i8)")
def _simulate(
    blobs_of: Ints,
    counts: Ints,
    sizes: Ints,
    bases: Ints,
    keys: Floats,
    relative: bool,
    ranked: int,
    size: int,
    capacity: int,
    spare_bytes: int,
    plain_bytes: int,
) -> Mask:
    """Adds the new items, which follow the `ranked` stored ones, one by one.

    A blob that is no patch has a base of the size 0.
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
                counts[blob] += 1
                if counts[blob] == 1:
                    base = bases[blob]
                    counts[base] += 1
                    spare_bytes -= sizes[blob] + sizes[base] * (counts[base] == 1)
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
                if counts[blob] == 0:
                    base = bases[blob]
                    counts[base] -= 1
                    spare_bytes += sizes[blob] + sizes[base] * (counts[base] == 0)
        if item < len(keys):
            heapq.heappush(heap, (keys[item] + (now if relative else 0.0), item))
    return gone


def _number_blobs(
    named: Ints, names: Ints, new: Blobs, arena: Arena
) -> tuple[Ints, Ints, Ints, Ints]:
    """The first four arguments of `_simulate`, from a row of names for each item.

    A name is a handle, or the negated number of a blob that only `new` has.
    """
    known = distinct(np.concatenate([named.ravel(), names, arena.bases(named.clip(0)).ravel()]))
    handles, numbers = known.clip(0), -known[known < 0]
    sizes, bases = arena.sizes(handles), arena.bases(handles).astype(np.int64)
    sizes[known < 0], bases[known < 0] = new.sizes[numbers - 1], names[new.bases[numbers - 1]]
    blobs_of, bases = known.searchsorted(named), known.searchsorted(bases)
    return blobs_of, arena.counts(handles), sizes, bases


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
        gone = _simulate(
            *_number_blobs(np.concatenate([*rows, names[new.numbers]]), names, new.blobs, arena),
            *(np.concatenate([ranking.keys, ranking.arriving]), ranking.relative),
            *(len(ranking.slots), size, config.capacity, spare_bytes, new.plain_bytes),
        )
        if len(gone):
            return ranking.slots[gone[: len(ranking.slots)]], ~gone[len(ranking.slots) :]
        ranked *= 4

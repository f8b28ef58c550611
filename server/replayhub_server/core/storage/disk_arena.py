"""An arena whose blobs are in files. It keeps only where they are, and does no I/O itself.

No address is ever used twice, so a snapshot or a journal can name a blob by its address for as
long as the file is kept.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny

from .. import scratch
from ..change import NO_BLOBS, Blobs
from ..extents import OFFSET_BITS, Extents, Moves, ValueFiles
from ..kernels import Ints, Mask, distinct
from .arena import Arena, ArenaPlan
from .growable import GrowableArray
from .pool import Bytes


class DeferredRead(NamedTuple):
    run: Callable[[], None]
    # Of the array that it fills.
    nbytes: int


class DiskArena(Arena):
    """A blob that comes without an address stays in memory, as in any arena."""

    # Its address (8), checksum (8) and length (4).
    entry_bytes = Arena.entry_bytes + 20

    def __init__(self) -> None:
        super().__init__()
        self._addresses, self._checksums = GrowableArray(np.int64), GrowableArray(np.int64)
        self._lengths = GrowableArray(np.int32)
        self._files: ValueFiles | None = None
        # The bytes of its blobs on disk: in each file that has any, and in all.
        self.bytes_by_file: dict[int, int] = {}
        self.disk_bytes = 0
        # While this is a list, reads that may come later are put in it instead of being done.
        self.deferred: list[DeferredRead] | None = None

    def attach(self, files: ValueFiles) -> None:
        if self._files is not files:
            self._files = files
            files.keep(self)

    def file_numbers(self) -> set[int]:
        return set(self.bytes_by_file)

    def sizes(self, handles: NDArrayAny) -> Ints:
        return self.sizes_in_memory(handles) + self._lengths.array.take(handles)

    def extents(self, handles: NDArrayAny) -> Extents:
        addresses, checksums = self._addresses.array, self._checksums.array
        return Extents(addresses.take(handles), checksums.take(handles), self._files)

    def in_file(self, number: int) -> Ints:
        """The handles of the blobs in this file, in its order."""
        addresses = self._addresses.array[: self._high_water]
        first, end = number << OFFSET_BITS, number + 1 << OFFSET_BITS
        handles = np.flatnonzero((addresses >= first) & (addresses < end))
        return handles[addresses[handles].argsort()]

    def read(self, handles: NDArrayAny, *, later: bool = False) -> tuple[Ints, Bytes]:
        sizes = self.sizes(handles)
        stops = sizes.cumsum()
        total = int(stops[-1]) if len(stops) else 0
        return sizes, self._read(handles, stops - sizes, total, later=later)

    def read_rows(self, handles: NDArrayAny, width: int, *, later: bool = False) -> Bytes:
        """Blobs of one size, one after another. The handle 0 gives zeros."""
        starts = np.arange(len(handles)) * width
        data = self._read(handles, starts, len(handles) * width, later=later)
        data.reshape(-1, width)[handles == 0] = 0
        return data

    def _read(self, handles: NDArrayAny, starts: Ints, total: int, *, later: bool) -> Bytes:
        lengths = self._lengths.array.take(handles)
        on_disk, deferred = np.flatnonzero(lengths), self.deferred if later else None
        if len(on_disk) and deferred is None:
            scratch.need_thread()
        scratch.need(total)
        out = np.empty(total, np.uint8)
        if len(on_disk) < len(handles):
            sizes, data = super().read(handles)
            _scatter(data, sizes, starts, out)
        if len(on_disk):
            assert self._files is not None
            places = self.extents(handles[on_disk]), lengths[on_disk], starts[on_disk]
            read = functools.partial(self._files.read, *places, out)
            if deferred is None:
                read()
            else:
                deferred.append(DeferredRead(read, total))
        return out

    def _as_blobs(self, handles: NDArrayAny, bases: Ints) -> Blobs:
        data = super().read(handles)[1]
        return Blobs(self.hashes(handles), self.sizes(handles), data, bases, self.extents(handles))

    def _make_room(self, high_water: int) -> None:
        super()._make_room(high_water)
        for column in self._addresses, self._checksums, self._lengths:
            column.reserve(high_water)

    def apply(self, plan: ArenaPlan) -> Ints:
        if len(freed := plan.freed):
            self._count(freed, -1)
            self._addresses.array[freed] = self._lengths.array[freed] = 0
        handles = super().apply(plan)
        if (extents := plan.blobs.extents) is not None:
            if extents.files is not None:
                self.attach(extents.files)
            chosen = plan.fresh & (extents.addresses != 0)
            new = handles[1:][chosen]
            self._addresses.array[new] = extents.addresses[chosen]
            self._checksums.array[new] = extents.checksums[chosen]
            self._lengths.array[new] = plan.blobs.sizes[chosen]
            self._count(new, 1)
        return handles

    def move(self, moves: Moves) -> None:
        """Addresses that no blob has any more are passed over."""
        handles = self.in_file(int(moves.old[0]) >> OFFSET_BITS)
        addresses = self._addresses.array[handles]
        places = moves.old.searchsorted(addresses).clip(max=len(moves.old) - 1)
        moved = moves.old[places] == addresses
        self._count(handles := handles[moved], -1)
        self._addresses.array[handles] = moves.new[places[moved]]
        self._count(handles, 1)

    def _count(self, handles: Ints, sign: int) -> None:
        lengths = self._lengths.array.take(handles).astype(np.int64)
        if not (total := int(lengths.sum())):
            return
        self.disk_bytes += sign * total
        self.stored_bytes += sign * total
        self.variable_bytes += sign * int(lengths[self._checks.array.take(handles) == 0].sum())
        files = self._addresses.array.take(handles)[lengths > 0] >> OFFSET_BITS
        numbers = distinct(files)
        sums = np.bincount(numbers.searchsorted(files), lengths[lengths > 0])
        for number, size in zip(numbers.tolist(), sums.tolist(), strict=True):
            if left := self.bytes_by_file.get(number, 0) + sign * int(size):
                self.bytes_by_file[number] = left
            else:
                del self.bytes_by_file[number]


def _scatter(data: Bytes, sizes: Ints, starts: Ints, out: Bytes) -> None:
    """Copy blobs that follow one another in `data` to their places in `out`."""
    some = np.flatnonzero(sizes)
    source, target, done = data.data, out.data, 0
    for start, size in zip(starts[some].tolist(), sizes[some].tolist(), strict=True):
        target[start : start + size] = source[done : done + size]
        done += size


def write_blobs(blobs: Blobs, chosen: Mask, files: ValueFiles) -> Blobs:
    """The same blobs, of which the chosen ones are now on disk. It waits for the disk."""
    sizes = blobs.sizes_in_memory()
    written = files.write(_bytes_of(blobs.data, sizes, chosen), sizes[chosen])
    addresses, checksums = np.zeros((2, len(sizes)), np.int64)
    if blobs.extents is not None:
        addresses[:], checksums[:] = blobs.extents.addresses, blobs.extents.checksums
    addresses[chosen], checksums[chosen] = written.addresses, written.checksums
    extents = Extents(addresses, checksums, files)
    return blobs._replace(data=_bytes_of(blobs.data, sizes, ~chosen), extents=extents)


def _bytes_of(data: Bytes, sizes: Ints, chosen: Mask) -> Bytes:
    if (count := np.count_nonzero(chosen)) in (0, len(chosen)):
        return data if count else NO_BLOBS.data
    edges = np.append(0, sizes.cumsum())[np.diff(chosen, prepend=False, append=False)].tolist()
    runs = [data[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    return np.concatenate([data[:0], *runs])

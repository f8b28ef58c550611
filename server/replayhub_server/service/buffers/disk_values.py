"""The reads and writes of a buffer with `storage="disk"`, which all run in threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from replayhub.protocol.errors import StorageError

from ...core import scratch
from ...core.change import Blobs, Change
from ...core.contents import Contents
from ...core.extents import OFFSET_BITS
from ...core.kernels import Mask
from ...core.storage.disk_arena import DiskArena, write_blobs
from ...core.storage.layout import StorageLayout
from ...persistence.value_files import UnreadableValueError, ValueFiles
from ..context import Context

_Result = TypeVar("_Result")

_READERS = 8
# Of ids in an error, and of faults among the problems.
_SHOWN = 5


def _waits_for_disk() -> str:
    return "it waits for the disk"


def arena_of(contents: Contents) -> DiskArena:
    arena = contents.columns.arena
    assert isinstance(arena, DiskArena)
    return arena


class DiskValues:
    """The threads are this buffer's own, so that its disk keeps no other buffer waiting."""

    def __init__(self, files: ValueFiles) -> None:
        self.files = files
        self._readers = ThreadPoolExecutor(_READERS, "replayhub-read")
        self._writer = ThreadPoolExecutor(1, "replayhub-write")
        # What `files.written` was when the last finished round of compaction began.
        self.compacted_through = 0
        # Starts a round.
        self.compact_soon: Callable[[], None] = lambda: None
        # By file: why it could not be read.
        self._faults: dict[int, str] = {}

    def adopt(self, contents: Contents) -> None:
        """Contents that were made or loaded."""
        arena, sizes = arena_of(contents), self.files.sizes()
        arena.attach(self.files)
        self.files.skip_past(arena.bytes_by_file)
        self._faults = {
            number: f"{self.files.path(number)} is missing, so some items cannot be read; put it "
            "back, restore a snapshot, or clear the buffer"
            for number in sorted(arena.bytes_by_file.keys() - sizes.keys())
        }

    def problems(self, contents: Contents) -> list[str]:
        """A fault is listed until no item needs its file."""
        live = arena_of(contents).bytes_by_file
        return [fault for number, fault in self._faults.copy().items() if number in live][:_SHOWN]

    def outruns_compaction(self, contents: Contents) -> bool:
        """Writes must then wait, which keeps the bound on the buffer's files."""
        ahead = self.files.written - self.compacted_through
        if ahead >= self.files.file_bytes:
            self.compact_soon()
        return ahead > max(arena_of(contents).disk_bytes // 4, 2 * self.files.file_bytes)

    def needed(self, contents: Contents) -> dict[int, int]:
        """The files that have live values, and their sizes."""
        sizes = self.files.sizes()
        return {number: sizes.get(number, 0) for number in arena_of(contents).bytes_by_file}

    def deferring(
        self, contents: Callable[[], Contents], context: Context, act: Callable[[], _Result]
    ) -> Callable[[], _Result]:
        """`act`, made to leave its reads in `context`. The buffer serves others during them."""

        def run() -> _Result:
            arena = arena_of(contents())
            reads: list[Callable[[], None]] = []
            arena.deferred = reads
            try:
                result = act()
            finally:
                arena.deferred = None
            context.reads = reads
            return result

        return run

    async def read(self, context: Context) -> None:
        reads, context.reads = context.reads, ()

        def read_all() -> None:
            for read in reads:
                read()

        context.progress = _waits_for_disk
        await asyncio.get_running_loop().run_in_executor(self._readers, read_all)

    async def write(self, context: Context, blobs: Blobs, chosen: Mask) -> Blobs:
        """Ahead of a change, while the buffer serves other calls."""
        context.progress = _waits_for_disk
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._writer, write_blobs, blobs, chosen, self.files)

    def write_rest(self, contents: Contents, change: Change) -> None:
        """What was not written ahead is written in a job, which the buffer's calls wait for."""
        if not (change.rows and len(change.blobs.data)):
            return
        layout = contents.columns.layout
        if change.schema is not None:
            layout = StorageLayout(contents.name, change.schema, contents.config)
        if (chosen := layout.due_on_disk(change.rows, change.blobs, contents.columns.arena)).any():
            scratch.need_thread()
            scratch.need(len(change.blobs.data) * (not chosen.all()))
            change.blobs = write_blobs(change.blobs, chosen, self.files)

    def explain(self, contents: Contents, error: UnreadableValueError) -> StorageError:
        """With the items that it concerns. That takes a pass over the buffer."""
        arena = arena_of(contents)
        handles = arena.in_file(error.address >> OFFSET_BITS)
        if not error.whole_file:
            addresses = arena.extents(handles).addresses
            ends = addresses + arena.sizes(handles)
            handles = handles[(addresses <= error.address) & (error.address < ends)]
        ids = np.sort(contents.slots.ids[contents.columns.slots_using(handles)]).tolist()
        named = ", ".join(map(str, ids[:_SHOWN]))
        if len(ids) > _SHOWN:
            named += f" and {len(ids) - _SHOWN:,} more"
        remedy = "put back a good copy of the file, restore a snapshot, or clear the buffer"
        if ids:
            remedy = f"put back a good copy of the file, or delete the items that need it: {named}"
        self._faults[error.address >> OFFSET_BITS] = fault = f"{error}; {remedy}"
        return StorageError(fault)

    def close(self) -> None:
        """It waits for the disk."""
        self._readers.shutdown()
        self._writer.shutdown()
        self.files.close()

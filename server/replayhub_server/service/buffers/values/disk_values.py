"""The reads and writes of a buffer with `storage="disk"`, which all run in threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ....core import scratch
from ....core.change import Blobs, Change
from ....core.contents import Contents
from ....core.kernels import Mask
from ....core.storage.disk_arena import DeferredRead, write_blobs
from ....core.storage.layout import StorageLayout
from ....persistence.value_files import MIN_FILE_BYTES, ValueFiles
from ...allowance import Allowance
from ...context import Context
from .value_faults import ValueFaults

_Result = TypeVar("_Result")

_READERS = 8


def _waits_for_disk() -> str:
    return "it waits for the disk"


class DiskValues:
    """The threads are this buffer's own, so that its disk keeps no other buffer waiting."""

    def __init__(self, files: ValueFiles, allowance: Allowance) -> None:
        self.files, self._allowance = files, allowance
        self._readers = ThreadPoolExecutor(_READERS, "replayhub-read")
        self._writer = ThreadPoolExecutor(1, "replayhub-write")
        # What `files.written` was when the last finished round of compaction began.
        self.compacted_through = 0
        # Starts a round.
        self.compact_soon: Callable[[], None] = lambda: None
        self.faults = ValueFaults(files)

    def adopt(self, contents: Contents) -> None:
        """Contents that were made or loaded."""
        arena = contents.columns.disk_arena
        arena.attach(self.files)
        self.files.skip_past(arena.bytes_by_file)
        self.faults.check_sizes(contents)

    def outruns_compaction(self, contents: Contents) -> bool:
        """Writes must then wait, which keeps the bound on the buffer's files."""
        ahead = self.files.written - self.compacted_through
        if ahead >= self.files.file_bytes:
            self.compact_soon()
        return ahead > max(contents.columns.disk_arena.disk_bytes // 4, 2 * self.files.file_bytes)

    def needed(self, contents: Contents) -> dict[int, int]:
        """The files that have live values, and their sizes."""
        sizes = self.files.sizes()
        return {
            number: sizes.get(number, 0) for number in contents.columns.disk_arena.bytes_by_file
        }

    def deferring(
        self, contents: Callable[[], Contents], context: Context, act: Callable[[], _Result]
    ) -> Callable[[], _Result]:
        """`act`, made to leave its reads in `context`. The buffer serves others during them."""

        def run() -> _Result:
            arena = contents().columns.disk_arena
            reads: list[DeferredRead] = []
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
                read.run()

        self._start_waiting(context, sum(read.nbytes for read in reads))
        await asyncio.get_running_loop().run_in_executor(self._readers, read_all)

    async def write(
        self, context: Context, contents: Contents, blobs: Blobs, chosen: Mask
    ) -> Blobs:
        """Ahead of a change, while the buffer serves other calls."""
        self._start_waiting(context, 0)
        return await asyncio.get_running_loop().run_in_executor(
            self._writer, self._write, blobs, chosen, self._spare_bytes(contents)
        )

    def _start_waiting(self, context: Context, size: int) -> None:
        """Small calls come uncharged, but any number of them can wait for a slow disk."""
        context.progress = _waits_for_disk
        self._allowance.resize(context, max(context.held, context.request_bytes + size))

    def _spare_bytes(self, contents: Contents) -> int:
        """To get space back takes some: for a snapshot, a file's live values and the journal."""
        return contents.memory_bytes + self.files.file_bytes + MIN_FILE_BYTES

    def _write(self, blobs: Blobs, chosen: Mask, spare: int) -> Blobs:
        self.files.check_room(int(blobs.sizes[chosen].sum()), spare)
        return write_blobs(blobs, chosen, self.files)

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
            change.blobs = self._write(change.blobs, chosen, self._spare_bytes(contents))

    def close(self) -> None:
        """It waits for the disk."""
        self._readers.shutdown()
        self._writer.shutdown()
        self.files.close()

"""Gives back the disk space of values that are gone, in a buffer with `storage="disk"`."""

import asyncio
import logging
import time
from collections.abc import Callable

import numpy as np

from replayhub.protocol.errors import ReplayHubError

from ....core.change import Change
from ....core.extents import Extents, Moves
from ....core.kernels import Ints
from ....persistence.disk import storage_errors
from ....persistence.folder import BufferFolder
from ....persistence.value_files import UnreadableValueError
from ..buffer_service import BufferService
from ..values.disk_values import DiskValues

log = logging.getLogger("replayhub")

# The files with live values may have this many bytes for each live one. Less means more copying.
_MOST_PER_LIVE_BYTE = 1.5
_PIECE_BYTES = 4 << 20
_RETRY_SECONDS = 60


class Compactor:
    """A round removes the files that nothing needs, and empties those that are mostly dead.

    For each file it holds the lifecycle's `lock`, so no snapshot is written or restored meanwhile.
    """

    def __init__(
        self, service: BufferService, values: DiskValues, folder: BufferFolder, lock: asyncio.Lock
    ) -> None:
        self._service, self._values, self._files = service, values, values.files
        self._folder, self._lock = folder, lock
        self._task: asyncio.Task[None] | None = None
        self._stopped = False
        self.problem: str | None = None
        # When to try again with each file that could not be read.
        self._unreadable: dict[int, float] = {}
        # What a start would need after it replayed a journal that has stopped.
        self._journaled: set[int] | None = None
        self._journaled_through = 0

    def start(self) -> None:
        if not self._stopped and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        """For good. The caller must not hold the lock."""
        self._stopped = True
        if self._task is not None:
            await self._task

    def note_end_of_journal(self) -> None:
        """The buffer is as the journal leaves it, and later changes are not journaled."""
        needed = self._service.buffer.contents.columns.disk_arena.file_numbers()
        # If the snapshot that began this journal failed, a start still replays the one before.
        self._journaled = needed | (self._journaled or set())
        self._journaled_through = self._folder.next_number()

    async def _run(self) -> None:
        service, through = self._service, self._files.written
        try:
            with storage_errors(f"free disk space of buffer {service.name!r}"):
                await self._round()
            self.problem = None
        except ReplayHubError as error:
            if self.problem is None:
                log.error("%s", error)
            self.problem = f"compaction has stopped: {error}"
        finally:
            self._values.compacted_through, self._task = through, None
            service.queues.wake()

    async def _round(self) -> None:
        # Not those that this round writes, or it might never end.
        among, first = set(self._files.sizes()), True
        while True:
            # A round can take an hour, which snapshots, `clear` and `restore` must not wait for.
            async with self._lock:
                if self._service.loaded is None or self._service.pause:
                    return
                if first:
                    await self._retry_faults()
                saved, first = await self._saved_files(), False
                await self._remove_unused(saved)
                if self._stopped or (number := await self._emptiest(among)) is None:
                    return
                among.remove(number)
                try:
                    await self._empty(number)
                except UnreadableValueError as error:
                    self._unreadable[number] = time.monotonic() + _RETRY_SECONDS
                    await self._service.explain(error)

    async def _retry_faults(self) -> None:
        if faults := self._values.faults:
            service = self._service
            values = await service.queues.exclusively(
                lambda: faults.to_try_again(service.buffer.contents)
            )
            cured = await asyncio.to_thread(faults.try_again, values)
            await service.idle()
            faults.forget(cured)

    async def _saved_files(self) -> set[int]:
        newest, numbers = await asyncio.to_thread(self._folder.saved_value_files)
        if newest > self._journaled_through:
            self._journaled = None
        self._files.skip_past(numbers)
        return numbers | (self._journaled or set())

    async def _remove_unused(self, saved: set[int]) -> None:
        service, files = self._service, self._files
        if files.current and files.current not in await self._needed(saved):
            await asyncio.to_thread(files.finish_file)
        # Before the users are asked, since a write to the current file makes a new one.
        finished = files.sizes().keys() - {files.current}
        if not (unused := finished - await self._needed(saved)):
            return
        if service.journal.active or self._journaled is not None:
            # The records that freed these values must outlast them.
            await service.sync_journal()
            await asyncio.to_thread(files.sync_mark)
        if not service.journal.failure:
            await asyncio.to_thread(files.remove, unused)

    async def _needed(self, saved: set[int]) -> set[int]:
        await self._service.idle()
        return self._files.in_use() | saved

    async def _emptiest(self, among: set[int]) -> int | None:
        """The file to empty next, if the files have too many dead bytes."""
        await self._service.idle()
        arena, sizes = self._service.buffer.contents.columns.disk_arena, self._files.sizes()
        self._files.scale_to(arena.disk_bytes)
        live = {number: size for number, size in arena.bytes_by_file.items() if sizes.get(number)}
        allowed = _MOST_PER_LIVE_BYTE * arena.disk_bytes + self._files.file_bytes
        if sum(sizes[number] for number in live) <= allowed:
            return None
        now = time.monotonic()
        shares = {
            number: live[number] / sizes[number]
            for number in live.keys() & among
            if self._unreadable.get(number, 0) < now
        }
        number = min(shares, key=shares.__getitem__, default=None)
        if number is None or shares[number] * _MOST_PER_LIVE_BYTE > 1:
            return None
        if number == self._files.current:
            await asyncio.to_thread(self._files.finish_file)
        return number

    async def _empty(self, number: int) -> None:
        """Copy a file's live values to the end of the newest file, while the buffer goes on."""
        service = self._service

        def find() -> tuple[Extents, Ints]:
            arena = service.buffer.contents.columns.disk_arena
            handles = arena.in_file(number)
            handles = handles[np.diff(arena.extents(handles).addresses, prepend=0) != 0]
            return arena.extents(handles), arena.sizes(handles)

        old, sizes = await service.queues.exclusively(find)
        if not len(sizes):
            return
        copies = await asyncio.to_thread(self._copy, old, sizes, lambda: self._stopped)
        if service.journal.active:
            await asyncio.to_thread(self._files.sync)
        if len(new := np.concatenate([sizes[:0], *(copy.addresses for copy in copies)])):
            moves = Moves(old.addresses[: len(new)], new)
            await service.queues.exclusively(
                lambda: service.commit(Change(service.buffer.counters, moves=moves))
            )

    def _copy(self, old: Extents, sizes: Ints, stopped: Callable[[], bool]) -> list[Extents]:
        # Half of a copy would use up the room, and free nothing.
        self._files.check_room(int(sizes.sum()))
        edges = np.flatnonzero(np.diff(sizes.cumsum() // _PIECE_BYTES)) + 1
        copies = []
        for piece in np.split(np.arange(len(sizes)), edges):
            if stopped():
                break
            extents = Extents(old.addresses[piece], old.checksums[piece])
            data = self._files.read_joined(extents, sizes[piece])
            copies.append(self._files.write(data, sizes[piece]))
        return copies

"""Takes one buffer's snapshots, knows when one is due, and divides its journal into segments."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

from replayhub.protocol.errors import StorageError, show_bytes
from replayhub.protocol.messages import SnapshotEntry

from ....core.change import Change
from ....core.contents import Contents
from ....core.snapshot_cursor import SnapshotCursor
from ....persistence import rollouts, snapshots
from ....persistence.disk import storage_error, storage_errors
from ....persistence.folder import BufferFolder
from ..buffer_service import BufferService

log = logging.getLogger("replayhub")

# A journal this much larger than its buffer is replaced by a snapshot before the timer is due.
_JOURNAL_SLACK = 1 << 30
_RETRY_SECONDS = 10
# Syncing this much of a journal keeps the disk busy.
_BUSY_BYTES = 16 << 20


class Snapshotter:
    """Stores and samples go on meanwhile. A snapshot needs `JobLocks.contents`."""

    def __init__(self, service: BufferService, folder: BufferFolder, keep: int) -> None:
        self.service, self.folder, self._keep = service, folder, keep
        self.newest: SnapshotEntry | None = None
        self.problem: str | None = None
        self.progress: str | None = None
        self._saved_bytes = 0
        self.mark_saved()

    def mark_unsaved(self) -> None:
        self._saved = (-1, -1, 0)

    async def prune(self) -> None:
        with contextlib.suppress(OSError):
            self.newest = await self._prune()

    async def _prune(self) -> SnapshotEntry:
        # This closes the finished segments. Windows cannot remove a file that is open.
        await self.service.sync_journal()
        newest = await asyncio.to_thread(self.folder.prune, self._keep)
        await asyncio.to_thread(self.measure)
        return newest

    def measure(self) -> None:
        """After files other than the journal have come or gone. It waits for the disk."""
        appended = self.service.journal.appended
        with contextlib.suppress(OSError):
            self._saved_bytes = self.folder.saved_bytes() - appended

    @property
    def disk_bytes(self) -> int:
        """Of all files in the buffer's folder."""
        values = sum(self.folder.values.sizes().values())
        return self._saved_bytes + self.service.journal.appended + values

    async def sync_journal(self, *, disk_busy: bool) -> None:
        """The timer's sync. `disk_busy` says that some buffer's snapshot is being written.

        While the kernel writes a file out, an append to that file can wait for the disk, and the
        event loop with it. So if that may take long, the appends go to a new segment first.
        """
        journal, path = self.service.journal, self.service.journal.path
        backlog = journal.appended - journal.synced
        if path is not None and backlog and (disk_busy or backlog >= _BUSY_BYTES):
            number = self.folder.next_number()
            await asyncio.to_thread(self.folder.create_segment, number)
            # Otherwise it has moved on to a higher number, or has stopped.
            if journal.path == path:
                journal.rotate(self.folder.segment_path(number))
        await self.service.sync_journal()

    async def sync_values(self) -> None:
        """As they come, so that a snapshot finds few that the disk does not have yet."""
        try:
            await asyncio.to_thread(self.folder.values.sync)
        except OSError as error:
            if self.service.loaded is None or self.service.pause:
                return  # Deleting the buffer takes its folder away.
            doing = f"sync the values of buffer {self.service.name!r}"
            if (problem := str(storage_error(doing, error))) != self.problem:
                log.error("%s", problem)
            self.problem = problem

    async def close_journal(self) -> None:
        """Leave no file open until the next change. Windows could not rename the folder."""
        if self.service.journal.active:
            self.service.journal.rotate(self.folder.segment_path(self.folder.next_number()))
        await self.service.sync_journal()

    def mark_saved(self) -> None:
        self._saved = self._position()
        self._attempted_at = time.monotonic()

    def _position(self) -> tuple[int, int, int]:
        service = self.service
        revision = service.idempotency_log.latest.number
        return service.change_count, revision, service.journal.appended

    def due(self, interval: float) -> bool:
        service, journal = self.service, self.service.journal
        if not self._saved_automatically():
            return False
        elapsed = time.monotonic() - self._attempted_at
        _, revision, appended = self._saved
        too_long = (
            journal.appended - appended > service.buffer.contents.memory_bytes + _JOURNAL_SLACK
        )
        if journal.failure or too_long or self._base_removed():
            return self.problem is None or elapsed > _RETRY_SECONDS
        return 0 < interval <= elapsed and service.idempotency_log.latest.number != revision

    def unsaved(self) -> bool:
        changed = self.service.change_count != self._saved[0]
        return self._saved_automatically() and (changed or self._base_removed())

    def at_risk(self) -> bool:
        """Whether a crash now would lose an acknowledged change."""
        journal = self.service.journal
        kept = journal.active and not journal.failure
        return not kept and self.service.idempotency_log.latest.number != self._saved[1]

    def _base_removed(self) -> bool:
        """Whether someone has removed the snapshot that the next start would load."""
        return self.newest is not None and not self.folder.has(self.newest)

    def _saved_automatically(self) -> bool:
        return self.service.loaded is not None and self.service.loaded.config.durability != "none"

    async def snapshot(
        self, reason: str, name: str | None = None, *, journal: bool = False
    ) -> SnapshotEntry:
        """Save one instant. With `journal`, changes from that instant on are journaled."""
        async with self.service.resources.snapshot_turns:
            return await self._snapshot(reason, name, journal=journal)

    async def _snapshot(self, reason: str, name: str | None, *, journal: bool) -> SnapshotEntry:
        service, started = self.service, time.monotonic()
        await service.idle()
        # Nothing yields from here until the cursor exists.
        buffer, number = service.buffer, self.folder.next_number()
        manifest = snapshots.SnapshotManifest(
            capacity=buffer.config.capacity,
            size=buffer.size,
            schema=buffer.schema.specs() if buffer.schema else None,
            counters=buffer.counters,
            idempotency_log=service.idempotency_log.save(),
            saved_at=time.time(),
            recent=tuple(buffer.contents.episodes.recent),
            arena_bytes=buffer.contents.columns.arena.live_bytes,
            rollouts=rollouts.saved_to_stored(buffer.contents.save_rollouts()),
            value_files=service.values.needed(buffer.contents) if service.values else {},
        )
        if journal or service.journal.active:
            service.journal.rotate(self.folder.segment_path(number))
        position, failure = self._position(), service.journal.failure
        try:
            with storage_errors(f"write a snapshot of buffer {service.name!r}"):
                self.progress = "in a snapshot"
                path = self.folder.snapshot_path(number, reason, name)
                await self._write(path, manifest, buffer.contents)
                entry = await self._prune()
        except StorageError as error:
            self.problem = f"the last snapshot failed: {error}"
            log.error("%s", error)
            raise
        finally:
            self._attempted_at = time.monotonic()
            self.progress = None
            service.queues.wake()
        self._saved, self.newest, self.problem = position, entry, None
        if failure is not None:
            service.journal.failure = None
        size, took = show_bytes(entry.file_bytes), time.monotonic() - started
        log.info("buffer %r: saved %s (%s in %.1f s)", service.name, entry.name, size, took)
        return entry

    async def _write(
        self, path: Path, manifest: snapshots.SnapshotManifest, contents: Contents
    ) -> None:
        writer = None
        snapshot_cursor = contents.start_snapshot()
        try:
            writer = await asyncio.to_thread(snapshots.SnapshotWriter, path)
            await asyncio.to_thread(writer.begin, manifest)
            # The log may drop these meanwhile, and counts on that to free their memory.
            manifest.idempotency_log.replies.clear()
            while (blocks := await self._take(snapshot_cursor)) is not None:
                self.progress = f"in a snapshot, of which {show_bytes(writer.written)} is written"
                await asyncio.to_thread(writer.write, blocks)
                self.service.queues.wake()
            await asyncio.to_thread(self.folder.values.sync)
            await asyncio.to_thread(writer.finish)
        finally:
            await self.service.idle()
            contents.snapshot_cursor = None
            if writer is not None:
                await asyncio.to_thread(writer.close)

    async def _take(self, snapshot_cursor: SnapshotCursor) -> list[Change] | None:
        # A call that runs in a thread changes both the buffer and the cursor.
        await self.service.idle()
        return snapshot_cursor.take()

"""Takes one buffer's snapshots, and knows when one is due."""

import asyncio
import contextlib
import logging
import time

from replayhub.protocol.errors import StorageError, show_bytes
from replayhub.protocol.messages import SnapshotEntry

from ...core.snapshot_cursor import SnapshotCursor
from ...persistence import snapshots
from ...persistence.disk import storage_errors
from ...persistence.folder import BufferFolder
from .buffer_service import BufferService

log = logging.getLogger("replayhub")

# A journal this much larger than its buffer is replaced by a snapshot before the timer is due.
_JOURNAL_SLACK = 1 << 30
_RETRY_SECONDS = 10


class Snapshotter:
    """Stores and samples go on meanwhile. The lifecycle's lock must be held for a snapshot."""

    def __init__(self, service: BufferService, folder: BufferFolder, keep: int) -> None:
        self.service, self.folder, self._keep = service, folder, keep
        self.newest: SnapshotEntry | None = None
        self.problem: str | None = None
        self.progress: str | None = None
        self.mark_saved()

    def mark_unsaved(self) -> None:
        self._saved = (-1, -1, 0)

    async def prune(self) -> None:
        with contextlib.suppress(OSError):
            self.newest = await asyncio.to_thread(self.folder.prune, self._keep)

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

    async def snapshot(self, reason: str, *, journal: bool = False) -> SnapshotEntry:
        """Save one instant. With `journal`, changes from that instant on are journaled."""
        service, buffer = self.service, self.service.buffer
        started = time.monotonic()
        number = self.folder.next_number()
        manifest = snapshots.SnapshotManifest(
            capacity=buffer.config.capacity,
            size=buffer.size,
            schema=buffer.schema.specs() if buffer.schema else None,
            counters=buffer.counters,
            idempotency_log=service.idempotency_log.save(),
            saved_at=time.time(),
            recent=tuple(buffer.contents.episodes.recent),
            arena_bytes=buffer.contents.columns.arena.live_bytes,
        )
        if journal or service.journal.active:
            service.journal.rotate(self.folder.segment_path(number))
        position, failure = self._position(), service.journal.failure
        try:
            with storage_errors(f"write a snapshot of buffer {service.name!r}"):
                await self._write(number, reason, manifest, buffer.contents.start_snapshot())
                entry = await asyncio.to_thread(self.folder.prune, self._keep)
        except StorageError as error:
            self.problem = f"the last snapshot failed: {error}"
            log.error("%s", error)
            raise
        finally:
            self._attempted_at = time.monotonic()
            buffer.contents.snapshot_cursor = self.progress = None
            service.queues.wake()
        self._saved, self.newest, self.problem = position, entry, None
        if failure is not None:
            service.journal.failure = None
        size, took = show_bytes(entry.file_bytes), time.monotonic() - started
        log.info("buffer %r: saved %s (%s in %.1f s)", service.name, entry.name, size, took)
        return entry

    async def _write(
        self,
        number: int,
        reason: str,
        manifest: snapshots.SnapshotManifest,
        snapshot_cursor: SnapshotCursor,
    ) -> None:
        path = self.folder.snapshot_path(number, reason)
        writer = await asyncio.to_thread(snapshots.SnapshotWriter, path)
        try:
            await asyncio.to_thread(writer.begin, manifest)
            while (blocks := snapshot_cursor.take()) is not None:
                self.progress = f"in a snapshot, of which {show_bytes(writer.written)} is written"
                await asyncio.to_thread(writer.write, blocks)
                self.service.queues.wake()
            await asyncio.to_thread(writer.finish)
        finally:
            await asyncio.to_thread(writer.close)

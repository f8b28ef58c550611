"""Lists, reads and deletes the snapshots that a buffer has saved."""

import asyncio
import logging

from replayhub.protocol.data.schema import Schema
from replayhub.protocol.errors import (
    BufferNotFoundError,
    ConflictError,
    StorageError,
    show,
    suggest,
)
from replayhub.protocol.messages import Empty

from ....core.buffer import Buffer
from ....core.contents import MemoryNeeds
from ....persistence import snapshots
from ....persistence.disk import storage_errors
from ....persistence.folder import MANUAL, BufferFolder, SnapshotFile
from ....persistence.meta import BufferMeta
from ....persistence.recovery import reading
from ...errors import SnapshotNotFoundError
from .snapshotter import Snapshotter

log = logging.getLogger("replayhub")


class SavedSnapshots:
    def __init__(self, name: str, folder: BufferFolder, snapshotter: Snapshotter) -> None:
        self._name, self._folder, self._snapshotter = name, folder, snapshotter

    async def listed(self) -> list[SnapshotFile]:
        with storage_errors(f"list the snapshots of buffer {self._name!r}"):
            try:
                return await asyncio.to_thread(self._folder.snapshots)
            except FileNotFoundError:
                raise BufferNotFoundError(f"buffer {self._name!r} was deleted") from None

    async def delete(self, name: str, meta: BufferMeta, *, missing_ok: bool) -> Empty:
        buffer, saved = self._name, await self.listed()
        doomed = [snapshot for snapshot in saved if snapshot.answers_to(name)]
        if not doomed and missing_ok:
            return Empty()
        needed = _choose(saved, name, buffer) is saved[-1]
        needed &= meta.config.durability != "none"
        if needed and saved[-1].entry.reason != MANUAL:
            raise ConflictError(
                f"snapshot {show(name)} cannot be deleted, because buffer {buffer!r} would load it "
                "at the next start: take another snapshot first"
            )
        try:
            with storage_errors(f"delete a snapshot of buffer {buffer!r}"):
                await asyncio.to_thread(self._folder.delete, doomed, keep_newest=needed)
        finally:
            left = await self.listed()
            self._snapshotter.newest = left[-1].entry if left else None
            await asyncio.to_thread(self._snapshotter.measure)
        log.info("buffer %r: deleted snapshot %s", buffer, doomed[-1].entry.name)
        return Empty()

    async def find(self, name: str | None) -> SnapshotFile:
        """By default the newest."""
        return _choose(await self.listed(), name, self._name)

    def verify(self, source: SnapshotFile, meta: BufferMeta) -> snapshots.SnapshotManifest:
        """It waits for the disk."""
        with reading(source.path, self._name), source.path.open("rb") as file:
            manifest = snapshots.verify(file, meta.known_capacities())
            for fault in self._folder.values.faults(manifest.value_files):
                raise StorageError(f"cannot restore snapshot {source.entry.name}: {fault}")
        return manifest

    def load(
        self, source: SnapshotFile, meta: BufferMeta, schema: Schema | None
    ) -> tuple[Buffer, int]:
        """The contents, which have yet to catch up, and their newest id. It waits for the disk."""

        def empty(needs: MemoryNeeds) -> Buffer:
            return Buffer(self._name, meta.loading_config(needs.capacity), meta.seed, schema)

        with reading(source.path, self._name), source.path.open("rb") as file:
            buffer, _ = snapshots.load(file, meta.known_capacities(), empty)
        buffer.configure(meta.loading_config())
        return buffer, buffer.newest_id()


def _choose(saved: list[SnapshotFile], name: str | None, buffer: str) -> SnapshotFile:
    for snapshot in reversed(saved):
        if name is None or snapshot.answers_to(name):
            return snapshot
    names = [snapshot.entry.name for snapshot in saved]
    which = "to restore" if name is None else f"named {show(name)}{suggest(name, names)}"
    raise SnapshotNotFoundError(f"buffer {buffer!r} has no snapshot {which}")

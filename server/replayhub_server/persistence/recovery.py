"""Rebuilding a buffer at start: its newest good snapshot, then its journal."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from replayhub.protocol.errors import StorageError
from replayhub.protocol.messages import SnapshotEntry
from replayhub.protocol.syncing import sync_path

from ..core.buffer import Buffer
from ..core.contents import MemoryNeeds
from ..core.idempotency import CachedReply, IdempotencyLog
from . import disk, snapshots
from .folder import ASIDE, BufferFolder
from .journal import GapError, Replay
from .meta import BufferMeta
from .records import DamagedError, NewerFormatError, TornError

log = logging.getLogger("replayhub")


@contextlib.contextmanager
def reading(path: Path, buffer: str) -> Iterator[None]:
    """Turn any reason that a file cannot be used into a StorageError that names it."""
    doing = f"read {path.name} of buffer {buffer!r}"
    try:
        with disk.storage_errors(doing):
            yield
    except (DamagedError, NewerFormatError) as error:
        raise StorageError(f"cannot {doing}: {error}") from error


@dataclass
class Recovery:
    """`reserve` is told a buffer's memory needs before the memory is taken, and may refuse."""

    folder: BufferFolder
    meta: BufferMeta
    reserve: Callable[[MemoryNeeds], None]
    problems: list[str] = field(default_factory=list)
    remember: Callable[[IdempotencyLog, CachedReply], None] = IdempotencyLog.remember
    base: SnapshotEntry | None = None
    saved_at: float | None = None
    replayed: int = 0

    def run(self) -> tuple[Buffer, IdempotencyLog]:
        self.problems += [
            f"{name} was kept aside at an earlier start; remove it to dismiss this"
            for name in self.folder.kept_aside()
        ]
        number, replay = self._load_base()
        replay.check_values = self.folder.values.check_unsynced
        for segment, path in self.folder.segments():
            if segment >= number:
                with reading(path, self.folder.name):
                    self._replay(replay, path, follows_base=segment == number)
        self.replayed = replay.applied
        replay.buffer.configure(self.meta.loading_config())
        return replay.buffer, replay.idempotency_log

    def make_buffer(self, needs: MemoryNeeds) -> Buffer:
        schema = needs.schema or self.meta.schema
        self.reserve(needs._replace(schema=schema))
        config = self.meta.loading_config(needs.capacity)
        return Buffer(self.folder.name, config, self.meta.seed, schema)

    def _load_base(self) -> tuple[int, Replay]:
        damaged = any(name.endswith(".snapshot" + ASIDE) for name in self.folder.kept_aside())
        capacities = self.meta.known_capacities()
        for snapshot in reversed(self.folder.snapshots()):
            # A newer format or a failing disk stops here. Falling back would bury good data.
            with reading(snapshot.path, self.folder.name):
                try:
                    with snapshot.path.open("rb") as file:
                        buffer, manifest = snapshots.load(file, capacities, self.make_buffer)
                except DamagedError as error:
                    damaged = True
                    self._keep_aside(snapshot.path, f"is damaged: {error}")
                    continue
            self.base, self.saved_at = snapshot.entry, manifest.saved_at
            return snapshot.number, Replay(
                buffer, IdempotencyLog(manifest.idempotency_log), self.reserve, self.remember
            )
        if damaged:
            raise StorageError(f"buffer {self.folder.name!r} has no readable snapshot")
        if self.folder.had_snapshot() and self.meta.config.durability != "none":
            raise StorageError(
                f"the snapshots of buffer {self.folder.name!r} are missing from "
                f"{self.folder.path}, but its values are kept: put one back, and start the server "
                "again"
            )
        empty = self.make_buffer(MemoryNeeds(None, capacity=capacities[0]))
        return 0, Replay(empty, IdempotencyLog(), self.reserve, self.remember)

    def _replay(self, replay: Replay, path: Path, *, follows_base: bool) -> None:
        good, before, modified = 0, replay.applied, path.stat().st_mtime
        try:
            with path.open("rb") as file:
                for good in replay.segment(file, follows_base=follows_base):  # noqa: B007
                    pass
        except TornError as error:
            if good < path.stat().st_size:
                name = self.folder.name
                log.warning("buffer %r: dropped the torn end of %s: %s", name, path.name, error)
                with contextlib.suppress(OSError):
                    os.truncate(path, good)
        except DamagedError as error:
            if (
                isinstance(error, GapError)
                and not good
                and self.meta.config.durability != "journal"
            ):
                # Left by a switch to the journal that did not finish, so nothing was promised.
                disk.discard(path)
                return
            lost = f"cannot be replayed past byte {good}, and its later changes are lost: {error}"
            self._keep_aside(path, lost, good)
        if replay.applied > before:
            self.saved_at = modified
            # A killed server may not have synced its last records, and the next ones need them.
            with contextlib.suppress(OSError):
                sync_path(path)
                sync_path(path.parent)

    def _keep_aside(self, path: Path, what: str, good_bytes: int = 0) -> None:
        try:
            self.folder.keep_aside(path, good_bytes)
            outcome = f"kept aside as {path.name}{ASIDE}"
        except OSError as error:
            outcome = f"left in place ({error.strerror})"
        self.problems.append(f"{path.name} {what}; {outcome}")
        log.error("buffer %r: %s", self.folder.name, self.problems[-1])

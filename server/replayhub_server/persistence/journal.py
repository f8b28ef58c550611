"""The journal: every persistent Change since a snapshot, in numbered segments."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from replayhub.protocol.errors import StorageError

from ..core.buffer import Buffer
from ..core.change import Change
from ..core.contents import MemoryNeeds
from ..core.idempotency import CachedReply, IdempotencyLog, Revision, SavedIdempotencyLog
from . import changes, disk
from .records import DamagedError, RecordFormat, record_head

FORMAT = RecordFormat(b"RHUBJRNL", version=2)


class GapError(DamagedError):
    """Changes are missing before this record."""


class _JournalEntry(Struct, tag="entry", forbid_unknown_fields=True):
    revision: Revision = msgspec.field(name="mark")
    change: changes.StoredChange
    reply: CachedReply | None = msgspec.field(name="receipt")


class _Restored(Struct, tag="restored", forbid_unknown_fields=True):
    """Follows a restored snapshot, whose own idempotency log is out of date."""

    idempotency_log: SavedIdempotencyLog = msgspec.field(name="ledger")


_RECORD = msgspec.msgpack.Decoder(_JournalEntry | _Restored)


@dataclass(eq=False)
class _Segment:
    path: Path
    descriptor: int | None = None
    size: int = 0
    listed: bool = False
    finished: bool = False


class Journal:
    """`append` and `rotate` run on the event loop; `sync` runs in one thread at a time."""

    def __init__(self, name: str) -> None:
        self._doing = f"write the journal of buffer {name!r}"
        self._segments: deque[_Segment] = deque()
        self._current: _Segment | None = None
        self.appended = 0
        self.synced = 0
        # Set when what is on disk is in doubt. Only a new snapshot makes up for that.
        self.failure: str | None = None

    @property
    def active(self) -> bool:
        return self._current is not None

    @property
    def needs_sync(self) -> bool:
        return self.synced < self.appended or len(self._segments) > self.active

    def rotate(self, path: Path | None) -> None:
        """Go on in a new segment, or stop. The file appears with its first record."""
        if self._current is not None:
            self._current.finished = True
        self._current = None if path is None else _Segment(path)
        if self._current is not None:
            self._segments.append(self._current)

    def append(self, revision: Revision, change: Change, reply: CachedReply | None) -> None:
        """Hand one record to the kernel, whole or not at all. That outlives `kill -9`."""
        segment = self._current
        if segment is None:
            return
        self.check()
        payload = msgspec.msgpack.encode(_JournalEntry(revision, changes.to_stored(change), reply))
        head = record_head(payload) if segment.size else FORMAT.head() + record_head(payload)
        try:
            if segment.descriptor is None:
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC | disk.BINARY
                segment.descriptor = os.open(segment.path, flags, 0o666)
            rest = memoryview(head + payload)
            while rest:
                rest = rest[os.write(segment.descriptor, rest) :]
        except OSError as error:
            self._take_back(segment)
            raise disk.storage_error(self._doing, error) from error
        segment.size += len(head) + len(payload)
        self.appended += len(head) + len(payload)

    def check(self) -> None:
        if self.failure is not None:
            raise StorageError(f"{self.failure}; changes are refused until a snapshot succeeds")

    def sync(self) -> None:
        appended = self.appended
        for segment in list(self._segments):
            finished, descriptor = segment.finished, segment.descriptor
            try:
                if descriptor is not None:
                    os.fsync(descriptor)
                    if not segment.listed:
                        disk.sync_folder(segment.path.parent)
                        segment.listed = True
            except OSError as error:
                # The kernel may have dropped the pages, and a second fsync would not say so.
                self.failure = str(disk.storage_error(self._doing, error))
            if finished:
                self._segments.remove(segment)
                if descriptor is not None:
                    os.close(descriptor)
        self.synced = appended

    def _take_back(self, segment: _Segment) -> None:
        try:
            if segment.descriptor is not None:
                os.ftruncate(segment.descriptor, segment.size)
        except OSError as error:
            self.failure = str(disk.storage_error(self._doing, error))


def write_restored(path: Path, idempotency_log: SavedIdempotencyLog) -> None:
    payload = msgspec.msgpack.encode(_Restored(idempotency_log))
    disk.write_atomically(path, FORMAT.head() + record_head(payload) + payload)


@dataclass(eq=False)
class Replay:
    """Applies segments to a buffer, in order. Revisions must follow on without a gap."""

    buffer: Buffer
    idempotency_log: IdempotencyLog
    reserve: Callable[[MemoryNeeds], None]
    applied: int = 0

    def segment(self, file: BinaryIO, *, follows_base: bool) -> Iterator[int]:
        """Yields how many bytes are good so far, after each record."""
        for payload in FORMAT.read(file):
            with changes.as_damage():
                record = _RECORD.decode(payload)
                if isinstance(record, _JournalEntry):
                    self._apply(record)
                elif follows_base:
                    self.idempotency_log = IdempotencyLog(record.idempotency_log)
            yield file.tell()

    def _apply(self, entry: _JournalEntry) -> None:
        expected = self.idempotency_log.latest.number + 1
        if entry.revision.number != expected:
            raise GapError(f"it goes on at change {entry.revision.number}, not {expected}")
        change = changes.from_stored(entry.change, self.buffer)
        if change.schema is not None:
            self.reserve(MemoryNeeds(change.schema))
        self.buffer.apply(change, lambda needs: self.reserve(needs) if needs else None)
        self.idempotency_log.advance(entry.revision)
        if entry.reply is not None:
            self.idempotency_log.remember(entry.reply)
        self.applied += 1

"""The journal: every persistent Change since a snapshot, in numbered segments."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from replayhub.protocol.errors import StorageError
from replayhub.protocol.syncing import sync_descriptor, sync_path

from ..core.buffer import Buffer
from ..core.change import Blobs, Change
from ..core.contents import MemoryNeeds
from ..core.idempotency import CachedReply, IdempotencyLog, Revision, SavedIdempotencyLog
from . import changes, disk
from .records import DamagedError, RecordFormat, record_head, record_pieces

FORMAT = RecordFormat(b"RHUBJRNL", version=4)
# A smaller record is quicker to copy and write at once than to write in pieces.
_PIECES_FROM_BYTES = 1 << 20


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
    """`rotate` runs on the event loop. `append` and `sync` each run in one thread at a time."""

    def __init__(self, name: str) -> None:
        self._doing = f"write the journal of buffer {name!r}"
        self._segments: deque[_Segment] = deque()
        self._current: _Segment | None = None
        self._appending = threading.Lock()
        self.appended = 0
        self.synced = 0
        # Set when what is on disk is in doubt. Only a new snapshot makes up for that.
        self.failure: str | None = None
        # Syncs the files that the records so far refer to.
        self.sync_values: Callable[[], None] = lambda: None

    @property
    def active(self) -> bool:
        return self._current is not None

    @property
    def needs_sync(self) -> bool:
        return self.synced < self.appended or len(self._segments) > self.active

    @property
    def path(self) -> Path | None:
        """Of the segment that takes the next record."""
        return None if self._current is None else self._current.path

    def rotate(self, path: Path | None) -> None:
        """Go on in a new segment, or stop. Its first record creates the file if need be."""
        previous, following = self._current, None if path is None else _Segment(path)
        if following is not None:
            self._segments.append(following)
        self._current = following
        if previous is not None:
            previous.finished = True

    def append(self, revision: Revision, change: Change, reply: CachedReply | None) -> None:
        """Hand one record to the kernel, whole or not at all. That outlives `kill -9`."""
        if self._current is None:
            return
        self.check()
        pieces = _encode(_JournalEntry(revision, changes.to_stored(change), reply), change)
        with self._appending:
            if (segment := self._current) is not None:
                self._write(segment, pieces if segment.size else [FORMAT.head(), *pieces])

    def _write(self, segment: _Segment, pieces: list[bytes | memoryview]) -> None:
        size = 0
        try:
            if segment.descriptor is None:
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | disk.BINARY
                segment.descriptor = os.open(segment.path, flags, 0o666)
            for piece in pieces:
                rest = memoryview(piece)
                size += len(rest)
                while rest:
                    rest = rest[os.write(segment.descriptor, rest) :]
        except OSError as error:
            self._take_back(segment)
            raise disk.storage_error(self._doing, error) from error
        segment.size += size
        self.appended += size

    def check(self) -> None:
        if self.failure is not None:
            raise StorageError(f"{self.failure}; changes are refused until a snapshot succeeds")

    def sync(self) -> None:
        """Force the records so far onto the disk, and close the segments that are finished."""
        appended = self.appended
        try:
            self.sync_values()
        except OSError as error:
            self.failure = str(disk.storage_error(self._doing, error))
        for segment in list(self._segments):
            if finished := segment.finished:
                # A record that was begun before the rotation may still be on its way into it.
                with self._appending:
                    self._segments.remove(segment)
            if (descriptor := segment.descriptor) is None:
                continue
            try:
                sync_descriptor(descriptor)
                if not segment.listed:
                    sync_path(segment.path.parent)
                    segment.listed = True
            except OSError as error:
                # The kernel may have dropped the pages, and a second fsync would not say so.
                self.failure = str(disk.storage_error(self._doing, error))
            if finished:
                os.close(descriptor)
        self.synced = appended

    def _take_back(self, segment: _Segment) -> None:
        try:
            if segment.descriptor is not None:
                os.ftruncate(segment.descriptor, segment.size)
        except OSError as error:
            self.failure = str(disk.storage_error(self._doing, error))


def _encode(entry: _JournalEntry, change: Change) -> list[bytes | memoryview]:
    """The entry's record, in one piece unless it is large."""
    size = change.slots.nbytes + change.blobs.data.nbytes
    if change.removed is not None:
        size += change.removed.nbytes
    for leaf in entry.change.rows or ():
        size += leaf.data.nbytes
    if entry.reply is not None:
        size += len(entry.reply.outcome or b"")
    if size >= _PIECES_FROM_BYTES:
        return record_pieces(entry)
    payload = msgspec.msgpack.encode(entry)
    return [record_head(payload) + payload]


def write_restored(path: Path, idempotency_log: SavedIdempotencyLog) -> None:
    disk.write_atomically(path, FORMAT.head(), *record_pieces(_Restored(idempotency_log)))


@dataclass(eq=False)
class Replay:
    """Applies segments to a buffer, in order. Revisions must follow on without a gap."""

    buffer: Buffer
    idempotency_log: IdempotencyLog
    reserve: Callable[[MemoryNeeds], None]
    # Puts a reply in the log, and may drop others to bound their memory.
    remember: Callable[[IdempotencyLog, CachedReply], None] = IdempotencyLog.remember
    # Raises DamagedError if the values that a record refers to were lost.
    check_values: Callable[[Blobs], None] = lambda _: None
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
        self.check_values(change.blobs)
        if change.schema is not None or change.capacity:
            schema, capacity = change.schema or self.buffer.schema, self.buffer.config.capacity
            self.reserve(MemoryNeeds(schema, capacity=max(change.capacity or 0, capacity)))
        self.buffer.apply(change, lambda needs: self.reserve(needs) if needs else None)
        self.idempotency_log.advance(entry.revision)
        if entry.reply is not None:
            self.remember(self.idempotency_log, entry.reply)
        self.applied += 1

"""A snapshot file: a manifest, the Changes that rebuild the buffer, and an end record."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol.data.arrays import FieldSpecs
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.syncing import sync_descriptor, sync_path

from ..core.buffer import Buffer
from ..core.change import Change, Count, Counters, EpisodeSummary
from ..core.contents import MemoryNeeds
from ..core.idempotency import CachedReply, SavedIdempotencyLog
from . import changes, disk, rollouts
from .records import DamagedError, RecordFormat, record_head, record_pieces
from .rollouts import StoredRollouts

FORMAT = RecordFormat(b"RHUBSNAP", version=4)
# Syncing as we go keeps the kernel's backlog short, which would otherwise stall journal writes.
_SYNC_BYTES = 16 << 20


class SnapshotManifest(Struct, tag="manifest", forbid_unknown_fields=True):
    capacity: int
    size: int
    schema: FieldSpecs | None
    counters: Counters
    idempotency_log: SavedIdempotencyLog = msgspec.field(name="ledger")
    saved_at: float
    recent: tuple[EpisodeSummary, ...] = ()
    arena_bytes: Count = 0
    # From format 3 on.
    rollouts: StoredRollouts | None = None
    # From format 4 on: the files of values that it needs, with their sizes then.
    value_files: dict[Count, Count] = {}

    def needs(self) -> MemoryNeeds:
        schema = None if self.schema is None else Schema.from_specs(self.schema)
        tracked = self.rollouts is not None and self.rollouts.missing is not None
        return MemoryNeeds(schema, self.arena_bytes, tracked, self.capacity)


class _LargeReply(Struct, tag="receipt"):
    """Apart from the manifest, whose encoding would otherwise hold up every request."""

    reply: CachedReply = msgspec.field(name="receipt")


class _End(Struct, tag="end"):
    blocks: int


_MANIFEST = msgspec.msgpack.Decoder(SnapshotManifest)
_BLOCK = msgspec.msgpack.Decoder(changes.StoredChange | _LargeReply | _End)


class SnapshotWriter:
    """Writes beside `path`. Nothing appears there until `finish` has synced all of it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = disk.partial(path).open("wb")
        self._blocks = 0
        self._synced = 0
        self.written = 0

    def begin(self, manifest: SnapshotManifest) -> None:
        self._file.write(FORMAT.head())
        revisions, replies = manifest.idempotency_log.revisions, manifest.idempotency_log.replies
        small = [reply for reply in replies if not reply.is_large]
        # It has no large value, but may have thousands of small ones.
        first = replace(manifest, idempotency_log=SavedIdempotencyLog(revisions, small))
        payload = msgspec.msgpack.encode(first)
        self.written += self._file.write(record_head(payload) + payload)
        for reply in replies:
            if reply.is_large:
                self._record(_LargeReply(reply))
                self._blocks += 1

    def write(self, blocks: list[Change]) -> None:
        """Empties the list as it goes, so that the event loop has nothing to free."""
        blocks.reverse()
        while blocks:
            self._record(changes.to_stored(blocks.pop()))
            self._blocks += 1

    def finish(self) -> None:
        self._record(_End(self._blocks))
        self._sync()
        self._file.close()
        disk.partial(self._path).replace(self._path)
        sync_path(self._path.parent)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        disk.discard(disk.partial(self._path))

    def _record(self, content: Struct) -> None:
        for piece in record_pieces(content):
            self.written += self._file.write(piece)
        if self.written - self._synced > _SYNC_BYTES:
            self._sync()

    def _sync(self) -> None:
        self._file.flush()
        sync_descriptor(self._file.fileno())
        self._synced = self.written


def value_files(file: BinaryIO) -> set[int]:
    with changes.as_damage():
        return set(_MANIFEST.decode(next(FORMAT.read(file), b"")).value_files)


def verify(file: BinaryIO, capacities: Sequence[int]) -> SnapshotManifest:
    """Check every checksum, holding one record at a time."""
    with changes.as_damage():
        manifest, blocks = _open(file, capacities)
        manifest.needs()
        for _ in blocks:
            pass
    return manifest


def load(
    file: BinaryIO, capacities: Sequence[int], make_buffer: Callable[[MemoryNeeds], Buffer]
) -> tuple[Buffer, SnapshotManifest]:
    with changes.as_damage():
        manifest, blocks = _open(file, capacities)
        buffer = make_buffer(manifest.needs())
        buffer.contents.start_loading()
        for block in blocks:
            buffer.apply(changes.from_stored(block, buffer))
        if buffer.size != manifest.size:
            raise DamagedError(f"it has {buffer.size} items, and its manifest says {manifest.size}")
        saved = rollouts.saved_from_stored(manifest.rollouts, buffer.contents)
    buffer.contents.finish_loading(saved)
    buffer.apply(Change(manifest.counters, finished=manifest.recent))
    return buffer, manifest


def _open(
    file: BinaryIO, capacities: Sequence[int]
) -> tuple[SnapshotManifest, Iterator[changes.StoredChange]]:
    records = FORMAT.read(file)
    manifest = _MANIFEST.decode(next(records, b""))
    if manifest.capacity not in capacities:
        known = " or ".join(map(str, capacities))
        raise DamagedError(f"it is of a buffer of capacity {manifest.capacity}, not {known}")
    return manifest, _blocks(records, manifest.idempotency_log)


def _blocks(
    records: Iterator[bytes], idempotency_log: SavedIdempotencyLog
) -> Iterator[changes.StoredChange]:
    for count, payload in enumerate(records):
        block = _BLOCK.decode(payload)
        if isinstance(block, _End):
            if block.blocks != count or next(records, None) is not None:
                raise DamagedError(f"it does not have the {block.blocks} blocks that it names")
            return
        if isinstance(block, _LargeReply):
            idempotency_log.replies.append(block.reply)
        elif block.schema is not None or block.capacity is not None:
            raise DamagedError("a block has a schema or a capacity of its own")
        elif block.rollouts is not None or block.cleared or block.moves:
            raise DamagedError("a block has more than items")
        else:
            yield block
    raise DamagedError("it has no end mark")

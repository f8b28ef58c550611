"""The framing that snapshots and journals share: a versioned header, then checksummed records."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import msgspec
from xxhash import xxh3_64
from xxhash import xxh3_64_intdigest as checksum

from replayhub.protocol.bodies import encode_large_body

# Both are followed by their own checksum, so that damage is never read as a length or a version.
_FILE_HEAD = struct.Struct("<8sQ")
_RECORD_HEAD = struct.Struct("<QQ")
_SEAL = struct.Struct("<Q")
HEAD_BYTES = 24
# Values of this size are written from where they are. msgpack gives them its longest header.
_LARGE_BYTES = 1 << 16


class DamagedError(Exception):
    """The bytes are not what was written."""


class TornError(DamagedError):
    """The damage is at the very end, where an interrupted write leaves it."""


class NewerFormatError(Exception):
    """A later release wrote the file."""

    def __init__(self, found: int, known: int) -> None:
        super().__init__(
            f"it has format version {found}, and this ReplayHub reads up to version {known}; "
            "upgrade ReplayHub"
        )


def _sealed(head: bytes) -> bytes:
    return head + _SEAL.pack(checksum(head))


def record_head(payload: bytes) -> bytes:
    return _sealed(_RECORD_HEAD.pack(len(payload), checksum(payload)))


def record_pieces(content: msgspec.Struct) -> list[bytes | memoryview]:
    """A whole record, without a copy of its large values.

    The encoder would hold the GIL while it copied them, and they would take their memory twice.
    """
    body = encode_large_body(content, _LARGE_BYTES)
    pieces = [body] if isinstance(body, bytes) else body.parts
    digest = xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return [_sealed(_RECORD_HEAD.pack(sum(map(len, pieces)), digest.intdigest())), *pieces]


@dataclass(frozen=True)
class RecordFormat:
    magic: bytes
    version: int

    def head(self) -> bytes:
        return _sealed(_FILE_HEAD.pack(self.magic, self.version))

    def check_head(self, file: BinaryIO) -> None:
        magic, version = _FILE_HEAD.unpack(_read_head(file))
        if magic != self.magic:
            raise DamagedError("it is another kind of file")
        if version > self.version:
            raise NewerFormatError(version, self.version)

    def read(self, file: BinaryIO) -> Iterator[bytes]:
        """Each record's payload. Between them, `file` stands at the end of the last good one."""
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        self.check_head(file)
        while (start := file.tell()) < size:
            length, expected = _RECORD_HEAD.unpack(_read_head(file))
            if length > size - file.tell():
                raise TornError(f"it ends inside the record at byte {start}")
            payload = file.read(length)
            if checksum(payload) != expected:
                raise _damage(file, f"the record at byte {start} fails its checksum")
            yield payload


def _read_head(file: BinaryIO) -> bytes:
    start = file.tell()
    head = file.read(HEAD_BYTES)
    if len(head) < HEAD_BYTES:
        raise TornError(f"it ends inside the header at byte {start}")
    if _sealed(head[: -_SEAL.size]) != head:
        raise _damage(file, f"the header at byte {start} fails its checksum")
    return head[: -_SEAL.size]


def _damage(file: BinaryIO, message: str) -> DamagedError:
    # After a power cut, a file may have its new length and zeros for its last writes.
    while rest := file.read(1 << 20):
        if rest.strip(b"\0"):
            return DamagedError(message)
    return TornError(message)

"""Frames: how they are named by their content, compressed, checked and put back in stacks.

A coded frame is its XXH3-128 hash, then data blocks of the LZ4 frame format: one for each 4 MiB.
Any number of frames' blocks make one LZ4 stream, so a whole batch is decoded in one call.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import lz4.block
import lz4.frame
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest, xxh32_intdigest

from ..errors import InvalidRequestError
from ..heap import expect_churn
from ..interrupts import unless_interrupt
from ..limits import MAX_BODY_BYTES, too_large
from .dtypes import NDArrayAny, dtype_named

HASH_BYTES = 16
_BLOCK_BYTES = 4 << 20
_BLOCK_HEAD = struct.Struct("<I")
_NOT_COMPRESSED = 1 << 31
_MAGIC = b"\x04\x22\x4d\x18"
# Format version 1, with independent blocks and the content's size.
_FLAGS = 0x68
# A coder remembers the frames of between one and two times this many raw bytes.
_REMEMBERED_BYTES = 64 << 20


class Stacking(NamedTuple):
    """A field of frames: the dtype and shape of one item, and the axis that counts its frames."""

    dtype: str
    shape: tuple[int, ...]
    axis: int | None

    @property
    def depth(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def frame_shape(self) -> tuple[int, ...]:
        axis = self.axis
        return self.shape if axis is None else self.shape[:axis] + self.shape[axis + 1 :]

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * dtype_named(self.dtype).itemsize

    def part_of(self, frames: NDArray[np.uint8], index: NDArrayAny) -> NDArrayAny | None:
        """Like `restack` without a copy, if the stacks lie in order and are most of `frames`."""
        if self.axis or not frames.flags.writeable or 2 * index.size <= len(frames):
            return None
        start = int(index.flat[0])
        if index.tobytes() != np.arange(start, start + index.size, dtype=index.dtype).tobytes():
            return None
        part = frames[start : start + index.size].view(dtype_named(self.dtype))
        return part.reshape(index.shape[:-1] + self.shape)

    def restack(self, frames: NDArray[np.uint8], index: NDArrayAny) -> NDArrayAny:
        """`frames` has one row of bytes for each. The last axis of `index` is a stack's."""
        expect_churn(index.size * self.frame_bytes)
        typed = frames.view(dtype_named(self.dtype)).reshape(-1, *self.frame_shape)
        lead = index.shape[:-1]
        if not self.axis:
            return typed.take(index, axis=0).reshape(lead + self.shape)
        stacks = np.empty(lead + self.shape, typed.dtype)
        # A frame at a time: a transposing copy of whole stacks is several times slower.
        for position, plane in enumerate(np.moveaxis(stacks, len(lead) + self.axis, 0)):
            plane[...] = typed.take(index[..., position], axis=0)
        return stacks


@dataclass(frozen=True, slots=True)
class Stacks:
    """A column of frames. Columns whose frames have the same size share their `table`."""

    stacking: Stacking
    index: NDArray[np.int32]
    # Distinct coded frames, each with its position.
    table: dict[bytes, int]

    @classmethod
    def of(
        cls,
        stacking: Stacking,
        lead: tuple[int, ...],
        coded: list[bytes],
        tables: dict[int, dict[bytes, int]],
    ) -> "Stacks":
        table = tables.setdefault(stacking.frame_bytes, {})
        index = np.array([table.setdefault(frame, len(table)) for frame in coded], np.int32)
        return cls(stacking, index.reshape(*lead, stacking.depth), table)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.index.shape[:-1] + self.stacking.shape

    def decode(self) -> NDArrayAny:
        """For frames that are not coded as their buffer keeps them."""
        if (size := self.index.size * self.stacking.frame_bytes) > MAX_BODY_BYTES:
            raise too_large("a field, decoded,", size, MAX_BODY_BYTES, "send fewer items at a time")
        blocks = b"".join(frame[HASH_BYTES:] for frame in self.table)
        frames = expand(blocks, len(self.table), self.stacking.frame_bytes)
        return self.stacking.restack(frames, self.index)


class Coder:
    """Codes frames, and gives the same object again for one that it saw a short while ago."""

    def __init__(self) -> None:
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}
        self._recent_bytes = 0

    def code(self, array: NDArrayAny, stacking: Stacking) -> list[bytes]:
        """Every frame of every stack. `array` may have leading axes."""
        if stacking.axis:
            lead = array.ndim - len(stacking.shape)
            array = np.moveaxis(array, lead + stacking.axis, lead)
        if array.dtype.kind == "b":
            array = array.view(np.uint8) != 0
        data, size = array.ravel().view(np.uint8).data, stacking.frame_bytes
        coded = []
        for start in range(0, len(data), size):
            raw = data[start : start + size]
            name = xxh3_128_digest(raw)
            coded.append(self._recent.get(name) or self._learn(name, raw))
        return coded

    def _learn(self, name: bytes, raw: memoryview) -> bytes:
        coded = self._older.get(name) or name + compress(raw)
        if self._recent_bytes > _REMEMBERED_BYTES:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        self._recent[name] = coded
        # The dict's entry counts too, for frames that are tiny.
        self._recent_bytes += len(raw) + 256
        return coded


def compress(raw: memoryview) -> bytes:
    parts = []
    for start in range(0, len(raw), _BLOCK_BYTES):
        piece = raw[start : start + _BLOCK_BYTES]
        packed = lz4.block.compress(piece, store_size=False)
        if len(packed) < len(piece):
            parts += [_BLOCK_HEAD.pack(len(packed)), packed]
        else:
            parts += [_BLOCK_HEAD.pack(len(piece) | _NOT_COMPRESSED), piece]
    return b"".join(parts)


def leave_uncompressed(frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Each row as a block of its own. It may have up to 4 MiB."""
    blocks = np.empty((len(frames), _BLOCK_HEAD.size + frames.shape[1]), np.uint8)
    head = np.frombuffer(_BLOCK_HEAD.pack(frames.shape[1] | _NOT_COMPRESSED), np.uint8)
    blocks[:, : len(head)], blocks[:, len(head) :] = head, frames
    return blocks


def expand(blocks: bytes | memoryview, count: int, frame_bytes: int) -> NDArray[np.uint8]:
    """The blocks of `count` frames that were checked before, as one row of bytes for each."""
    # The decoder allocates by the largest block that the stream says it has: 64 KiB to 4 MiB.
    largest = next((code for code in (4, 5, 6) if frame_bytes <= 1 << (8 + 2 * code)), 7)
    head = struct.pack("<BBQ", _FLAGS, largest << 4, count * frame_bytes)
    checksum = bytes([xxh32_intdigest(head) >> 8 & 0xFF])
    try:
        raw = lz4.frame.decompress(b"".join([_MAGIC, head, checksum, blocks, bytes(4)]))
    except unless_interrupt(RuntimeError) as error:
        raise InvalidRequestError(f"frames cannot be decoded: {error}") from None
    return np.frombuffer(raw, np.uint8).reshape(count, frame_bytes)


def check(coded: bytes, frame_bytes: int, what: str) -> None:
    """Refuse a frame that is not what its hash says. It would stand in for the real one."""
    try:
        raw = _read_blocks(coded, frame_bytes)
    except unless_interrupt(ValueError, struct.error, lz4.block.LZ4BlockError):
        raise InvalidRequestError(
            f"{what} has a damaged frame: it is not the LZ4 blocks of {frame_bytes} bytes"
        ) from None
    if xxh3_128_digest(raw) != coded[:HASH_BYTES]:
        raise InvalidRequestError(
            f"{what} has a damaged or mislabelled frame: its bytes do not have its hash"
        )


def _read_blocks(coded: bytes, frame_bytes: int) -> bytes:
    pieces, end = [], HASH_BYTES
    for done in range(0, frame_bytes, _BLOCK_BYTES):
        wanted = min(frame_bytes - done, _BLOCK_BYTES)
        (head,) = _BLOCK_HEAD.unpack_from(coded, end)
        start = end + _BLOCK_HEAD.size
        end = start + head % _NOT_COMPRESSED
        piece = coded[start:end]
        pieces.append(piece if head & _NOT_COMPRESSED else lz4.block.decompress(piece, wanted))
        if len(piece) > wanted or len(pieces[-1]) != wanted:
            raise ValueError
    if end != len(coded):
        raise ValueError
    return b"".join(pieces)

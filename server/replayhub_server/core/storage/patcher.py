"""Recodes arriving frames as patches, and learns the bases for them.

A base is the median of frames that resemble each other, so it shows their background. It is a blob
of its own, which each store that uses it carries along. So a Change needs nothing from the arena,
and the base lives exactly as long as its patches.
"""

import itertools
import struct
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from replayhub.protocol.data import frames, patches
from replayhub.protocol.data.frames import HASH_BYTES
from replayhub.protocol.data.patches import Words
from replayhub.protocol.heap import expect_churn

from ..change import Blobs
from ..kernels import Ints, kernel
from .arena import Arena
from .pool import Bytes

# For larger frames, looking for a base would hold up other requests.
_LARGEST_FRAME = 1 << 20
# The raw bytes of the frames that are recoded at a time. So few stay in the processor's cache.
_CHUNK_BYTES = 512 << 10
# Each store decodes the bases that it compares its frames with.
_MOST_BASES, _MOST_BASE_BYTES = 16, 4 << 20
# A base is sought in each sample of this many new frames. At first the sample has every frame, to
# have a base soon. Later it has one in `_WIDEST_STRIDE`, to have one that lasts.
_SAMPLE, _WIDEST_STRIDE = 32, 32
# A patch or a base is used only if frames then take at most this share of the bytes. Each further
# base must be decoded for almost every batch.
_WORTHWHILE = 0.75
# A base's name is 96 bits of a hash, then its raw size. The seed sets it apart from a frame's.
_NAME, _NAME_SEED = struct.Struct("<12sI"), 1


@kernel("i8[:, ::1](Array(u4, 2, 'C', readonly=True), Array(u4, 2, 'C', readonly=True))")
def _differing_words(rows: Words, others: Words) -> Ints:
    counts = np.empty((len(rows), len(others)), np.int64)
    for row in range(len(rows)):
        for other in range(len(others)):
            count = np.int32(0)
            for word in range(rows.shape[1]):
                count = np.int32(count + (rows[row, word] != others[other, word]))
            counts[row, other] = count
    return counts


def _patch_bytes(rows: Words, bases: Words) -> Ints:
    """At most the size of each frame's patch for each base."""
    always_listed = -(-rows.shape[1] // patches.LONGEST_STEP)
    return np.asarray((_differing_words(rows, bases) + always_listed) * patches.ENTRY.itemsize)


def sample_bytes(frame_bytes: int) -> int:
    """The most memory that a `Patcher` keeps between stores."""
    return (_SAMPLE + 1) * frame_bytes if frame_bytes <= _LARGEST_FRAME else 0


class _Bases(NamedTuple):
    # Each one's name and LZ4 blocks, like a coded frame.
    coded: list[bytes]
    words: Words


class Patcher:
    """For a buffer's frames of one size. What it keeps decides sizes only, and is never saved."""

    def __init__(self, frame_bytes: int, *, never_larger: bool, within_raw_size: bool) -> None:
        """With `never_larger`, a store's frames take no more than they came with, so a client can
        tell that they fit. With `within_raw_size`, no patch with its base outgrows its raw frame.
        """
        self._frame_bytes = frame_bytes
        self._never_larger, self._within_raw_size = never_larger, within_raw_size
        self._sample: list[bytes] = []
        self._stride, self._to_skip = 1, 0
        # The store that completes a sample may be of another scene, and leave its base unused.
        self._unused_base: bytes | None = None

    def recode(self, coded: list[bytes], arena: Arena) -> Blobs:
        """A blob for each of these coded frames, and then the bases that those need."""
        whole = _blobs(coded)
        new = np.flatnonzero(arena.find(whole.hashes) == 0)
        if self._frame_bytes > _LARGEST_FRAME or not len(new):
            return whole
        stored = self._stored_bases(arena)
        bases = self._bases_for([coded[position] for position in new.tolist()], stored)
        if not bases.coded:
            return whole
        coded, base_of = list(coded), np.full(len(coded), -1)
        expect_churn(max(_CHUNK_BYTES, self._frame_bytes))
        for start in range(0, len(new), rows := max(_CHUNK_BYTES // self._frame_bytes, 1)):
            chunk = new[start : start + rows]
            chosen, choices, recoded = self._patch([coded[at] for at in chunk.tolist()], bases)
            base_of[chunk[chosen]] = choices
            for position, patch in zip(chunk[chosen].tolist(), recoded, strict=True):
                coded[position] = patch
        used = sorted(set(base_of.tolist()) - {-1})
        blobs = _blobs(coded + [bases.coded[base] for base in used])
        numbers = np.searchsorted(used, base_of) + len(coded) + 1
        blobs.bases[: len(coded)] = numbers * (base_of >= 0)
        held = sum(len(bases.coded[base]) - HASH_BYTES for base in used if base < len(stored))
        return whole if self._never_larger and len(blobs.data) - held > len(whole.data) else blobs

    def _bases_for(self, coded: list[bytes], stored: list[bytes]) -> _Bases:
        """The stored bases, and then those that are learned but not stored."""
        if self._unused_base in stored:
            self._unused_base = None
        known = [*stored, self._unused_base] if self._unused_base else stored
        bases = _Bases(known, self._words(known))
        for start in range(0, len(coded), span := _SAMPLE * _WIDEST_STRIDE):
            if len(bases.coded) >= len(known) + _MOST_BASES:
                break
            if self._add_to_sample(coded[start : start + span]):
                bases = self._learn(bases)
        return bases

    def _words(self, coded: list[bytes]) -> Words:
        blocks = b"".join([frame[HASH_BYTES:] for frame in coded])
        return patches.to_words(frames.expand(blocks, len(coded), self._frame_bytes))

    def _stored_bases(self, arena: Arena) -> list[bytes]:
        """Those of this size that were used last."""
        if not len(handles := arena.recent_bases()):
            return []
        names = arena.hashes(handles)
        ours = np.flatnonzero(names.view("<u4")[:, -1] == self._frame_bytes)
        ours = ours[: min(_MOST_BASES, _MOST_BASE_BYTES // self._frame_bytes)]
        return _join([name.tobytes() for name in names[ours]], *arena.read(handles[ours]))

    def _patch(self, coded: list[bytes], bases: _Bases) -> tuple[Ints, Ints, list[bytes]]:
        """The positions of the frames that a base helps, each one's base, and their patches."""
        words = self._words(coded)
        sizes = _patch_bytes(words, bases.words)
        if self._within_raw_size:
            sizes[sizes + _sizes(bases.coded) > self._frame_bytes] = np.iinfo(np.int64).max
        chosen = np.flatnonzero(sizes.min(axis=1) <= _WORTHWHILE * _sizes(coded))
        choices = sizes.argmin(axis=1)[chosen]
        names = [coded[position][:HASH_BYTES] for position in chosen.tolist()]
        return chosen, choices, _join(names, *patches.make(words[chosen], bases.words[choices]))

    def _add_to_sample(self, coded: list[bytes]) -> bool:
        """Returns whether the sample is complete."""
        stride = max(self._stride, len(coded) // _SAMPLE)
        self._sample += coded[self._to_skip :: stride][: _SAMPLE - len(self._sample)]
        self._to_skip = (self._to_skip - len(coded)) % self._stride
        return len(self._sample) == _SAMPLE

    def _learn(self, bases: _Bases) -> _Bases:
        """Use up the sample, and add a base if it shows a scene for which one is worthwhile."""
        sample, self._sample = self._sample, []
        self._stride = min(2 * self._stride, _WIDEST_STRIDE)
        words = self._words(sample)
        sizes = np.column_stack([_sizes(sample), _patch_bytes(words, bases.words)]).min(axis=1)
        scene = _scene(words, sizes, self._frame_bytes)
        if not len(scene):
            return bases
        words, sizes = words[scene], sizes[scene]
        median = np.sort(words, axis=0)[None, len(scene) // 2]
        raw = patches.to_bytes(median, self._frame_bytes)[0].data
        blocks = frames.compress(raw)
        after = np.minimum(sizes, _patch_bytes(words, median)[:, 0]).sum() + len(blocks)
        if after > _WORTHWHILE * sizes.sum():
            return bases
        self._unused_base = _NAME.pack(xxh3_128_digest(raw, _NAME_SEED), self._frame_bytes) + blocks
        return _Bases([*bases.coded, self._unused_base], np.concatenate([bases.words, median]))


def _scene(words: Words, sizes: Ints, frame_bytes: int) -> Ints:
    """The frames that resemble the one which would save the others most, if any would."""
    patched = _patch_bytes(words, words)
    savings = np.maximum(sizes[:, None] - patched, 0)
    np.fill_diagonal(savings, 0)
    if not savings.any():
        return np.empty(0, np.int64)
    from_best = patched[savings.sum(axis=0).argmax()]
    # Two frames differ from each other about twice as much as from their median.
    return np.flatnonzero(from_best < np.minimum(2 * sizes, frame_bytes))


def _sizes(coded: list[bytes]) -> Ints:
    return np.fromiter(map(len, coded), np.int64, len(coded)) - HASH_BYTES


def _join(names: list[bytes], sizes: Ints, data: Bytes) -> list[bytes]:
    """Each name, followed by its part of the data."""
    spans, whole = itertools.pairwise([0, *sizes.cumsum().tolist()]), data.tobytes()
    return [name + whole[start:stop] for name, (start, stop) in zip(names, spans, strict=True)]


def _blobs(coded: list[bytes]) -> Blobs:
    hashes = np.frombuffer(b"".join([frame[:HASH_BYTES] for frame in coded]), np.int64)
    data = np.frombuffer(b"".join([frame[HASH_BYTES:] for frame in coded]), np.uint8)
    return Blobs(hashes.reshape(-1, 2), _sizes(coded), data, np.zeros(len(coded), np.int64))

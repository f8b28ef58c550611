"""Patches: a frame as the words in which it differs from another frame, its base.

A word is four bytes, and zeros fill up a frame's last one. Each entry of a patch moves on by `step`
words, starting from just before the frame, and replaces the word there. Every patch ends at its
frame's last word, so the patches of consecutive frames are applied as one.
"""

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidRequestError

Words = NDArray[np.uint32]

ENTRY = np.dtype([("step", "u1"), ("word", "<u4")])
LONGEST_STEP = 255
_WORD = ENTRY["word"]


def to_words(frames: NDArray[np.uint8]) -> Words:
    """A row of words for each row of bytes."""
    if missing := -frames.shape[1] % _WORD.itemsize:
        frames = np.pad(frames, ((0, 0), (0, missing)))
    return frames.view(_WORD)


def to_bytes(words: Words, frame_bytes: int) -> NDArray[np.uint8]:
    return np.ascontiguousarray(words.view(np.uint8)[:, :frame_bytes])


def make(frames: Words, bases: Words) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The size of each frame's patch for the base in the same row, and all their bytes."""
    listed = frames != bases
    # Listing these words too keeps every step short enough, and ends each patch at the last word.
    listed[:, ::-LONGEST_STEP] = True
    positions = np.flatnonzero(listed)
    entries = np.empty(len(positions), ENTRY)
    entries["step"], entries["word"] = np.diff(positions, prepend=-1), frames.take(positions)
    starts = positions.searchsorted(np.arange(len(frames) + 1) * frames.shape[1])
    return np.diff(starts) * ENTRY.itemsize, entries.view(np.uint8)


def apply(patches: memoryview, frames: Words) -> None:
    """Turn copies of the bases into the frames. They are contiguous, and at least one."""
    entries = np.frombuffer(patches, ENTRY, patches.nbytes // ENTRY.itemsize)
    positions = entries["step"].astype(np.intp)
    positions[:1] -= 1
    positions.cumsum(out=positions)
    if not len(positions) or positions[-1] != frames.size - 1:
        raise InvalidRequestError("frames cannot be decoded: their patches do not end with them")
    frames.reshape(-1)[positions] = entries["word"].copy()

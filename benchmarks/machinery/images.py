"""Images that do not compress, and what the benchmarks do to the files that hold them."""

import os
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from machinery import ROOT

SHAPE, BATCH = (128, 128, 3), 64
IMAGE_BYTES = 128 * 128 * 3
_DISTINCT = 4096
_NOISE = np.random.default_rng(0).integers(0, 256, IMAGE_BYTES + _DISTINCT, np.uint8)
_FLAT = np.lib.stride_tricks.sliding_window_view(_NOISE, IMAGE_BYTES)


def images(numbers: Any) -> Any:
    return _FLAT[np.asarray(numbers) % _DISTINCT].reshape(-1, *SHAPE)


def rows(start: int, stop: int) -> dict[str, Any]:
    return {"number": (numbers := np.arange(start, stop)), "image": images(numbers)}


def check(numbers: Any, given: Any) -> None:
    """Both ends of every image."""
    numbers, flat = np.asarray(numbers) % _DISTINCT, np.asarray(given).reshape(BATCH, IMAGE_BYTES)
    for part in np.s_[:8], np.s_[-8:]:
        if not np.array_equal(flat[:, part], _FLAT[numbers, part]):
            raise AssertionError("an image is not the one that was stored")


def folder() -> TemporaryDirectory[str]:
    """Not under /tmp, which may be memory."""
    (ROOT / "build").mkdir(exist_ok=True)
    return TemporaryDirectory(dir=ROOT / "build")


def files_in(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file())


def sync(files: Iterable[Path], *, evict: bool = False) -> None:
    """With `evict`, they also leave the page cache, except for pages that a process has mapped."""
    for path in files:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        os.fsync(descriptor)
        if evict:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def disk_use(path: Path) -> int:
    total = 0
    for file in files_in(path):
        try:
            total += file.stat().st_blocks * 512
        except FileNotFoundError:
            continue
    return total

"""The server-wide serial that ids and published versions come from. It never repeats."""

import contextlib
import threading
import time
from pathlib import Path

from replayhub.protocol.limits import SERIAL_MASK
from replayhub.protocol.syncing import sync_descriptor, sync_path

from . import disk

_EPOCH_2025 = 1_735_689_600
# A crash skips the rest of those reserved. This is one second of the clock, less than a restart.
_LEAST_RESERVED = 1 << 20
_LOW = 1 << 23
# How far another server's serials can pull ours ahead of the clock.
MAX_SKEW = 60_000_000


def _clock() -> int:
    return int((time.time() - _EPOCH_2025) * 1e6)


class Serials:
    """A file holds a number that no serial has reached, so a crash reissues none.

    Starting no lower than the clock in microseconds covers a lost data folder too, unless the
    server has averaged over a million items a second since it started.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._reserved, self._following = 0, False
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._reserved = int(path.read_bytes())
        self._next = max(self._reserved, _clock(), 1)

    @property
    def running_low(self) -> bool:
        return self._reserved - self._next < _LOW

    def skip_past(self, item_id: int) -> None:
        self._next = max(self._next, (item_id & SERIAL_MASK) + 1)

    def follow(self, after: int) -> None:
        """Keep up with the clock, and with a serial of another server, so that the two compare."""
        self._following = True
        self._next = max(self._next, _clock(), min(after + 1, _clock() + MAX_SKEW))

    def lacks(self, count: int) -> bool:
        """Whether `take` would wait for the disk."""
        return self._next + count > self._reserved

    def take(self, count: int) -> int:
        """The first of `count` consecutive serials."""
        if self.lacks(count):
            self.renew(count)
        self._next += count
        return self._next - count

    def renew(self, count: int = 0) -> None:
        """Reserve more serials. A thread does this ahead of time, so that `take` seldom waits."""
        with self._lock:
            reserved = max(self._next + count + _LEAST_RESERVED, _clock(), self._reserved)
            if self._following:  # Enough to last until the timer's next turn.
                reserved = max(reserved, _clock() + 2 * _LEAST_RESERVED)
            self._write(reserved)
            self._reserved = reserved

    def release(self) -> None:
        with self._lock:
            self._reserved = 0
            self._write(self._next)

    def _write(self, value: int) -> None:
        # In place and within one sector: atomic, and possible on a full disk.
        with disk.storage_errors("reserve ids"):
            new = not self._path.exists()
            with self._path.open("wb" if new else "r+b", buffering=0) as file:
                file.write(b"%020d\n" % value)
                file.truncate()
                sync_descriptor(file.fileno())
            if new:
                sync_path(self._path.parent)

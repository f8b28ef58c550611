"""A file without a name, which even a killed server leaves no trace of."""

import contextlib
import os
import tempfile
from pathlib import Path

from .disk import storage_errors


class SpillFile:
    """Up to `in_memory` bytes need no disk. One thread at a time may use it."""

    def __init__(self, folder: Path, in_memory: int, buffer: str) -> None:
        self._file = tempfile.SpooledTemporaryFile(in_memory, dir=str(folder))  # noqa: SIM115
        self._doing = f"keep an instant of buffer {buffer!r} in {folder}"

    def append(self, data: bytes | memoryview) -> int:
        with storage_errors(self._doing):
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        return start

    def read(self, start: int, size: int) -> bytes:
        with storage_errors(self._doing):
            self._file.seek(start)
            return self._file.read(size)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

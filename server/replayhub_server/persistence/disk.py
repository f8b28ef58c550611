"""Small file operations that survive a crash, and the one error that failures become."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from replayhub.protocol.errors import StorageError
from replayhub.protocol.syncing import sync_descriptor, sync_path

PARTIAL = ".partial"
BINARY: int = getattr(os, "O_BINARY", 0)


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise storage_error(doing, error) from error


def storage_error(doing: str, error: OSError) -> StorageError:
    where = f" ({error.filename})" if error.filename else ""
    return StorageError(f"cannot {doing}: {error.strerror or error}{where}")


def lock(path: Path, refusal: StorageError) -> filelock.BaseFileLock:
    """Raises `refusal` if another process has the lock. It is held for as long as the result is."""
    held = filelock.FileLock(path, thread_local=False)
    try:
        held.acquire(blocking=False)
    except filelock.Timeout:
        raise refusal from None
    return held


def partial(path: Path) -> Path:
    """Where `path` is written before it is renamed. Start-up removes what is left there."""
    return path.with_name(path.name + PARTIAL)


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    try:
        with partial(path).open("wb") as file:
            file.writelines(pieces)
            file.flush()
            sync_descriptor(file.fileno())
        partial(path).replace(path)
    finally:
        discard(partial(path))
    sync_path(path.parent)


def discard(path: Path) -> None:
    """Remove a file whose staying does no harm."""
    with contextlib.suppress(OSError):
        path.unlink()

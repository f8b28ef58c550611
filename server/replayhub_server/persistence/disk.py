"""Small file operations that survive a crash, and the one error that failures become."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from replayhub.protocol.errors import StorageError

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


def partial(path: Path) -> Path:
    """Where `path` is written before it is renamed. Start-up removes what is left there."""
    return path.with_name(path.name + PARTIAL)


def sync_folder(folder: Path) -> None:
    """Make the folder's renames and new files durable."""
    if os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    try:
        with partial(path).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial(path).replace(path)
    finally:
        discard(partial(path))
    sync_folder(path.parent)


def discard(path: Path) -> None:
    """Remove a file whose staying does no harm."""
    with contextlib.suppress(OSError):
        path.unlink()

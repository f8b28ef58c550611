"""The file that marks a buffer's folder as an unfinished copy."""

import os
import time
from pathlib import Path

from replayhub.protocol.syncing import sync_path

from .disk import storage_errors
from .folder import BufferFolder

# A start removes a folder that has the first, and keeps one that has the second out of sight.
_FILLING, _SEALED = "draft", "draft.sealed"


def mark(path: Path) -> None:
    """Before the folder's config is written, which syncs the folder."""
    (path / _FILLING).touch()


def is_abandoned(path: Path) -> bool:
    """At start."""
    return os.path.exists(path / _FILLING)


def is_sealed(folder: BufferFolder) -> bool:
    return os.path.exists(folder.path / _SEALED)


def seconds_sealed(folder: BufferFolder) -> float:
    with storage_errors(f"read the copy {folder.name!r}"):
        return time.time() - (folder.path / _SEALED).stat().st_mtime


def seal(folder: BufferFolder) -> None:
    with storage_errors(f"save the copy {folder.name!r}"):
        (folder.path / _SEALED).touch()
        (folder.path / _FILLING).unlink(missing_ok=True)
        sync_path(folder.path)


def publish(folder: BufferFolder) -> None:
    with storage_errors(f"save the copy {folder.name!r}"):
        for name in _FILLING, _SEALED:
            (folder.path / name).unlink(missing_ok=True)
        sync_path(folder.path)

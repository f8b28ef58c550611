"""The data folder: its lock, its serial, and one folder per buffer."""

import contextlib
import os
import re
import secrets
import shutil
import threading
from pathlib import Path

import msgspec

from replayhub.protocol.errors import FolderInUseError
from replayhub.protocol.limits import NAME_PATTERN, check_name
from replayhub.protocol.syncing import sync_path

from ..core.idempotency import RequestKey
from . import disk, drafts
from .folder import BufferFolder
from .meta import BufferMeta
from .serials import Serials

# The suffix keeps "Pong" and "pong" apart where file names ignore case, and "con" legal.
_BUFFER_FOLDER = re.compile(NAME_PATTERN + "-[0-9a-f]{8}")
_MAX_DELETIONS = 256


class DataDir:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser().absolute()
        self._buffers = path / "buffers"
        with disk.storage_errors(f"use {path} as the data folder"):
            self._buffers.mkdir(parents=True, exist_ok=True)
            in_use = FolderInUseError(
                f"another ReplayHub server is using the data folder {path}: "
                "stop it, or choose another folder with --data-dir"
            )
            self._lock = disk.lock(path / "lock", in_use)
            self.serials = Serials(path / "serial")
        # Keeps a retry from deleting a new buffer of the same name.
        self._deletions: dict[RequestKey, str] = {}
        self._deleting = threading.Lock()
        with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeError):
            noted = (path / "deletions").read_bytes()
            self._deletions = dict(msgspec.json.decode(noted, type=list[tuple[RequestKey, str]]))

    def folders(self) -> list[BufferFolder]:
        with disk.storage_errors("list the data folder"):
            paths = sorted(self._buffers.iterdir())
        folders = []
        for path in paths:
            if path.suffix == disk.PARTIAL and _BUFFER_FOLDER.fullmatch(path.stem):
                shutil.rmtree(path, ignore_errors=True)
            elif _BUFFER_FOLDER.fullmatch(path.name) and drafts.is_abandoned(path):
                # Renamed first, since a crash meanwhile could leave the folder without its mark.
                with contextlib.suppress(OSError):
                    shutil.rmtree(path.rename(disk.partial(path)))
            elif _BUFFER_FOLDER.fullmatch(path.name):
                folders.append(BufferFolder(path))
        return folders

    def create(self, name: str, meta: BufferMeta, *, draft: bool = False) -> BufferFolder:
        path = self._buffers / f"{check_name(name)}-{secrets.token_hex(4)}"
        with disk.storage_errors(f"create buffer {name!r}"):
            try:
                disk.partial(path).mkdir()
                if draft:
                    drafts.mark(disk.partial(path))
                BufferFolder(disk.partial(path)).write_meta(meta)
                disk.partial(path).rename(path)
                sync_path(self._buffers)
            except OSError:
                for unfinished in (path, disk.partial(path)):
                    shutil.rmtree(unfinished, ignore_errors=True)
                raise
        return BufferFolder(path)

    def removed_by(self, key: RequestKey | None) -> bool:
        """Whether this request has deleted its buffer, perhaps before a restart."""
        name = self._deletions.get(key) if key else None
        return name is not None and not os.path.exists(self._buffers / name)

    def remove(self, folder: BufferFolder, key: RequestKey | None) -> None:
        """Take a buffer out of the data folder in one step. `purge` then frees its space."""
        if key is not None:
            # A full disk is a reason to delete, so this note must not stand in the way.
            with self._deleting, contextlib.suppress(OSError):
                kept = [*self._deletions.items(), (key, folder.path.name)][-_MAX_DELETIONS:]
                self._deletions = dict(kept)
                disk.write_atomically(self.path / "deletions", msgspec.json.encode(kept))
        with disk.storage_errors(f"delete buffer {folder.name!r}"):
            if folder.path.exists():
                folder.path.rename(disk.partial(folder.path))
                sync_path(self._buffers)

    def purge(self, folder: BufferFolder) -> None:
        shutil.rmtree(disk.partial(folder.path), ignore_errors=True)

    def close(self) -> None:
        self._lock.release()

"""The files of a set, which its metadata names."""

import functools
import os
import pathlib
import re
from typing import Any

from ....protocol.errors import InvalidRequestError, StorageError, show
from ..._errors import library
from ..links import POINTER, inside, is_pointer

INFO = "meta/info.json"
# str.format would also follow attributes, and pad to any width.
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?[0-9]?d))?\}")


class MissingFileError(StorageError):
    """A file that has not been downloaded."""


def needed(module: str, purpose: str = "LeRobot sets") -> Any:
    return library(module, purpose, "'.[lerobot]'")


def root_of(path: pathlib.Path) -> pathlib.Path | None:
    """The set's folder, given that folder or its info.json."""
    if path.parts[-2:] == tuple(INFO.split("/")):
        return path.parent.parent
    return path if os.path.lexists(path / INFO) else None


def is_inside_set(path: pathlib.Path) -> bool:
    """Whether it is one of a set's own files or folders."""
    own = path.suffix in (".parquet", ".mp4", ".jsonl") or path.name in ("data", "meta", "videos")
    return own and path.exists() and any(map(root_of, path.absolute().parents[:4]))


def fill(pattern: str, **values: int | str) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise InvalidRequestError(
                f"{INFO} has the path {show(pattern)}, which may use only {', '.join(values)}"
            )
        return format(values[match[1]], match[2] or "")

    return _PLACEHOLDER.sub(value, pattern)


class Folder:
    def __init__(self, root: pathlib.Path) -> None:
        self.root = root.resolve()
        # Each column opens the file for itself.
        self.file = functools.lru_cache(64)(self._file)

    def _file(self, name: str) -> pathlib.Path:
        """A file that is there, inside the folder."""
        spelled = pathlib.PureWindowsPath(name)
        if spelled.anchor or ".." in spelled.parts or "\0" in name:
            raise InvalidRequestError(f"its metadata names {name!r}, which is outside its folder")
        path = inside(self.root, spelled.as_posix())
        if not path.is_file():
            raise MissingFileError(f"{name!r} is missing")
        if is_pointer(path):
            raise MissingFileError(f"{name!r} {POINTER}")
        return path

    def matching(self, pattern: str) -> list[str]:
        return sorted(path.relative_to(self.root).as_posix() for path in self.root.glob(pattern))

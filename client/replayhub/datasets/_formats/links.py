"""Entries of a data set that stand for other files: symbolic links and Git LFS pointers."""

import os
import pathlib

from ...protocol.errors import InvalidRequestError

POINTER = "is only a Git LFS pointer (git lfs pull fetches the file)"
_POINTER_START = b"version https://git-lfs"


def inside(root: pathlib.Path, name: str) -> pathlib.Path:
    """Where a name in the folder leads. `root` has been resolved."""
    path = pathlib.Path(os.path.realpath(root / name))
    # Hugging Face's cache has links in snapshots/REVISION/, and their contents in blobs/.
    caches = (above.parent / "blobs" for above in root.parents if above.name == "snapshots")
    if not (path.is_relative_to(root) or any(map(path.is_relative_to, caches))):
        raise InvalidRequestError(
            f"{name!r} is a link that leads outside the set's folder: copy the file into it"
        )
    return path


def is_pointer(path: pathlib.Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_POINTER_START)) == _POINTER_START

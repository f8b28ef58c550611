"""The formats, and how to tell them apart."""

import pathlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from ...protocol.errors import InvalidRequestError, StorageError, show
from .._names import Choice
from .._steps import Steps
from . import links, npz
from .folders import reader as folder
from .hdf5 import episodes, flat, tianshou
from .hdf5 import files as hdf5
from .lerobot import folder as lerobot_folder
from .lerobot import reader as lerobot
from .minari import export as minari_export
from .minari import ids as minari_ids
from .minari import reader as minari
from .zarr import reader as zarr
from .zarr import store as zarr_store


class DatasetFormat(NamedTuple):
    read: Callable[[pathlib.Path, Choice], AbstractContextManager[Steps]]
    # None for a format that is only imported.
    write: Callable[[pathlib.Path, Steps], None] | None = None
    # Those that ask for this format when an export names none.
    suffixes: tuple[str, ...] = ()
    # For a format that is a folder: what an export puts in it.
    contents: tuple[str, ...] = ()
    # Given a written draft and its destination, adds whatever depends on that place.
    register: Callable[[pathlib.Path, pathlib.Path], None] = lambda draft, destination: None


FORMATS = {
    "episodes": DatasetFormat(episodes.read, episodes.write),
    "flat": DatasetFormat(flat.read, flat.write, (".h5", ".hdf5")),
    "lerobot": DatasetFormat(lerobot.read),
    "minari": DatasetFormat(
        minari.read,
        minari_export.write,
        contents=minari_export.CONTENTS,
        register=minari_ids.register,
    ),
    "npz": DatasetFormat(npz.read, npz.write, (".npz",)),
    "zarr": DatasetFormat(zarr.read),
}
_CHOICES = ", ".join(map(repr, FORMATS))
_WRITTEN = ", ".join(repr(name) for name, format in FORMATS.items() if format.write)
_FOLDER = "folder"


def named(format: str) -> DatasetFormat:
    if not isinstance(format, str) or format not in FORMATS:
        raise InvalidRequestError(f"format is {show(format)}, but must be one of {_CHOICES}")
    return FORMATS[format]


def writer(format: str) -> Callable[[pathlib.Path, Steps], None]:
    if (write := named(format).write) is None:
        raise InvalidRequestError(
            f"format {format!r} can only be imported: export as one of {_WRITTEN}"
        )
    return write


def read(path: pathlib.Path, format: str, choice: Choice) -> AbstractContextManager[Steps]:
    if format in (*folder.FORMATS.values(), "flat") and path.is_dir():
        return folder.read(path, format, choice)
    return named(format).read(path, choice)


def by_suffix(path: pathlib.Path) -> str:
    for name, format in FORMATS.items():
        if path.suffix.lower() in format.suffixes:
            return name
    raise InvalidRequestError(
        f"its name does not tell the format: give format= (--format) as one of {_WRITTEN}"
    )


def by_content(path: pathlib.Path, format: str | None) -> str:
    """With a `format`, this only checks that the file can be of it."""
    if format is not None:
        named(format)
    container = _container(path)
    if container == _FOLDER:
        return folder.format_of(path, format)
    if format is None:
        return _hdf5_layout(path) if container == "hdf5" else container
    possible = {"hdf5": ("episodes", "flat", "minari")}.get(container, (container,))
    if container == "npz" and format == "zarr":
        # Both are zip files, and the reader can say better what this one lacks.
        return format
    if format not in possible and (format, path.name) != ("episodes", minari_export.MAIN_FILE):
        raise InvalidRequestError(
            f"format is {format!r}, but it can only be {' or '.join(map(repr, possible))}"
        )
    return format


def _container(path: pathlib.Path) -> str:
    data = minari.data_folder(path) if path.exists() else None
    if data and (data / minari_export.MAIN_FILE).is_file():
        return "minari"
    if lerobot_folder.root_of(path):
        return "lerobot"
    if zarr_store.is_store(path):
        return "zarr"
    # Many other writers leave a metadata.json too.
    if data and not (path.is_dir() and folder.has_files(path)):
        return "minari"
    if lerobot_folder.is_inside_set(path):
        raise InvalidRequestError(
            "it is only a part of a LeRobot set: name the folder that has meta/info.json, "
            "and choose episodes with episodes= (--episodes)"
        )
    if path.is_dir():
        return _FOLDER
    if path.exists() and not path.is_file():
        raise InvalidRequestError("it is a pipe or a device, but must be a file: it is read twice")
    if links.is_pointer(path):
        raise StorageError(f"it {links.POINTER}")
    with path.open("rb") as file:
        if (start := file.read(8)).startswith(b"PK"):
            return "npz"
        # HDF5's signature may come after a header of the user's.
        for offset in (0, *(1 << bits for bits in range(9, 24))):
            file.seek(offset)
            if file.read(8) == b"\x89HDF\r\n\x1a\n":
                return "hdf5"
    raise InvalidRequestError(
        f"{f'it starts with {show(start)}' if start else 'it is empty'}, so it is neither HDF5 nor "
        ".npz; save arrays with numpy.savez, since pickles are never opened"
    )


def _hdf5_layout(path: pathlib.Path) -> str:
    with hdf5.open_file(path) as file:
        manifest = hdf5.manifest_of(file)
        if (manifest and "metadata" in hdf5.keys_of(file)) or tianshou.is_buffer(file):
            return "flat"
        if flat.has_zarrs_groups(file):
            return "flat"
        parent, names, _, column = episodes.episode_groups(file)
        if names and column is not None:
            raise InvalidRequestError(
                f"its layout is ambiguous: {show(names[0])} looks like an episode, and "
                f"{show(column)} like a column of a flat file; "
                "give format= (--format) as 'episodes' or 'flat'"
            )
        if not names:
            return "flat"
        first = set(hdf5.keys_of(hdf5.member(parent, names[0])))
        is_minari = names[0] == "episode_0" and first >= {"observations", "terminations"}
        return "minari" if is_minari else "episodes"

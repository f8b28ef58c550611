"""A Zarr group's files, in a folder or a zip file. Metadata is read here, before Zarr sees it."""

import contextlib
import functools
import json
import pathlib
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from ....protocol.errors import InvalidRequestError, show
from ..._errors import library, reading
from ..links import inside

_ARRAY_FILES = (".zarray", "zarr.json")
_GROUP_FILES = (".zgroup", "zarr.json")
# Links may form a loop.
_DEEPEST = 8


class Store(NamedTuple):
    # Zarr's own.
    store: Any
    # The group's place in it: empty, or a folder with its "/".
    prefix: str
    # The names of all files that describe an array or a group, without the prefix.
    described: list[str]
    data_folders: set[str]
    # Gives None for a file that is missing.
    size: Callable[[str], int | None]
    open: Callable[[str], IO[bytes]]

    def arrays(self) -> dict[str, dict[str, Any]]:
        """The metadata of each array, by its path."""
        arrays = {}
        for name in sorted(self.described):
            path, _, file = name.rpartition("/")
            with reading(show(name)), self.open(name) as text:
                found = json.load(text) if file in _ARRAY_FILES else {}
                if not isinstance(found, dict):
                    raise ValueError("it is no JSON object")
            if file == ".zarray" or found.get("node_type") == "array":
                arrays[path] = found
        return arrays


def needed(module: str) -> Any:
    if not hasattr(library("zarr", "Zarr buffers", "'.[zarr]'"), "create_array"):
        raise ModuleNotFoundError(
            "Zarr buffers need zarr 3, which reads both formats, but an older one is installed: "
            "run pip install '.[zarr]' in ReplayHub's folder, in an environment of its own if "
            "your program needs the older one",
            name="zarr",
        )
    return library(module, "Zarr buffers", "'.[zarr]'")


def is_store(path: pathlib.Path) -> bool:
    if path.is_dir():
        return any((path / name).exists() for name in (*_GROUP_FILES, "meta/episode_ends"))
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(map(_describes, archive.namelist()))


def _describes(name: str) -> bool:
    return name.rpartition("/")[2] in (*_ARRAY_FILES, *_GROUP_FILES)


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[Store]:
    storage = needed("zarr.storage")
    if path.is_dir():
        described = [file.relative_to(path).as_posix() for file in _described_in(path)]
        folders = {inner.name for inner in path.glob("data/[!.]*") if inner.is_dir()}
        local = storage.LocalStore(path, read_only=True)
        file = functools.partial(inside, path.resolve())
        yield Store(
            local, "", described, folders, lambda n: _size(file(n)), lambda n: file(n).open("rb")
        )
        return
    with zipfile.ZipFile(path) as archive:
        described = list(filter(_describes, archive.namelist()))
        prefix = _prefix(described)
        described = [name[len(prefix) :] for name in described if name.startswith(prefix)]
        in_data = re.compile(f"{re.escape(prefix)}data/([^./][^/]*)/").match
        folders = {found[1] for name in archive.namelist() if (found := in_data(name))}
        sync = needed("zarr.core.sync").sync
        with contextlib.closing(sync(storage.ZipStore.open(path, mode="r"))) as zipped:

            def size(name: str) -> int | None:
                entry = archive.NameToInfo.get(prefix + name)
                return entry.file_size if entry else None

            yield Store(
                zipped, prefix, described, folders, size, lambda n: archive.open(prefix + n)
            )


def _size(file: pathlib.Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def _described_in(folder: pathlib.Path, depth: int = 0) -> Iterator[pathlib.Path]:
    """Without listing the chunks, of which there may be millions."""
    own = [folder / name for name in _ARRAY_FILES if (folder / name).is_file()]
    yield from own
    if depth < _DEEPEST and not any(map(_is_array, own)):
        for inner in folder.iterdir():
            if inner.is_dir():
                yield from _described_in(inner, depth + 1)


def _is_array(file: pathlib.Path) -> bool:
    with reading(show(f"{file.parent.name}/{file.name}")):
        return file.name == ".zarray" or dict(json.loads(file.read_bytes()))["node_type"] == "array"


def _prefix(described: list[str]) -> str:
    """A zip file may hold the group's folder, and not only what is in that."""
    ends = [name.rpartition("meta/episode_ends/") for name in described]
    found = sorted({before for before, marker, _ in ends if marker})
    if len(found) > 1:
        raise InvalidRequestError(
            f"it holds both {show(found[0])} and {show(found[1])}: unzip it, and import each"
        )
    return found[0] if found else ""

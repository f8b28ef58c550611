"""Which of a folder's files hold episodes, and one episode from each."""

import contextlib
import functools
import pathlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ....protocol.errors import InvalidRequestError, StorageError, show
from ..._columns import Column, joined
from ..._errors import reading
from ..._layouts.bounds import whole
from ..._names import Choice, is_flag, spelled_flag
from ..._selecting import natural
from ..._steps import Steps
from .. import dreamer, jpeg, npz
from ..groups import Episode, read_groups
from ..hdf5 import episodes, tianshou
from ..hdf5 import files as hdf5
from ..links import POINTER, inside, is_pointer
from . import grouped

# The format that a folder of such files has.
FORMATS = {".npz": "npz", ".h5": "episodes", ".hdf5": "episodes", ".hdf": "episodes"}
_KINDS = {"flat": "episodes"}
_CALVIN_INDEX = "ep_start_end_ids.npy"
_ONE_BY_ONE = (
    "import the files one by one, with append=True (--append), into a buffer with room for all "
    "(--capacity)"
)


def _entries(folder: pathlib.Path) -> dict[str, str | None]:
    """Each entry's format, in natural order. Hidden ones are other programs' records."""
    names = sorted((e.name for e in folder.iterdir() if not e.name.startswith(".")), key=natural)
    found = {name: FORMATS.get(pathlib.PurePath(name).suffix.lower()) for name in names}
    return {name: None if (folder / name).is_dir() else kind for name, kind in found.items()}


def has_files(folder: pathlib.Path) -> bool:
    return any(_entries(folder).values())


def format_of(folder: pathlib.Path, asked: str | None) -> str:
    found = sorted({kind for kind in _entries(folder).values() if kind})
    if asked == "flat" and "episodes" in found:
        return asked
    if not found:
        raise InvalidRequestError(
            "it is a folder, but holds no .npz or HDF5 files, and is no Minari set, LeRobot set "
            "or Zarr store: name the folder that the episodes lie in"
        )
    if asked is None and len(found) > 1:
        raise InvalidRequestError(
            "it holds both .npz and HDF5 files: give format= (--format) as 'npz' or 'episodes'"
        )
    if asked not in (None, *found):
        raise InvalidRequestError(
            f"format is {asked!r}, but it can only be {' or '.join(map(repr, found))}"
        )
    return asked or found[0]


@contextlib.contextmanager
def read(folder: pathlib.Path, format: str, choice: Choice) -> Iterator[Steps]:
    entries = _entries(folder)
    if _CALVIN_INDEX in entries:
        raise InvalidRequestError(
            f"it has {_CALVIN_INDEX!r}, so as in CALVIN each file is one step, and no format "
            "reads those: stack each episode's steps, and store them with add_episode()"
        )
    names = [name for name, kind in entries.items() if kind == _KINDS.get(format, format)]
    found = _Files(folder, names, choice, flat=format == "flat")
    stems = found.of_episodes()
    chains = dreamer.chains(stems)
    used = {found.names[stem] for chain in chains.values() for stem in chain}
    copies = {found.names[stem] for stem in stems}
    skipped = {
        name: "an earlier copy of a chunk" if name in copies else "no episode's file"
        for name in entries
        if name not in used
    }
    if found.has_groups(stems[0]):
        reader = grouped.read(stems, found.open_hdf5, choice, skipped)
    else:
        reader = _one_episode_each(chains, found.table_in, choice, skipped)
    with reader as steps:
        yield steps


class _Files:
    """Those of one format, by their stems."""

    def __init__(
        self, folder: pathlib.Path, names: list[str], choice: Choice, *, flat: bool
    ) -> None:
        self._root, self._choice, self._flat = folder.resolve(), choice, flat
        self.names = {pathlib.PurePath(name).stem: name for name in names}
        if len(self.names) < len(names):
            self.names = {name: name for name in names}

    def of_episodes(self) -> list[str]:
        """Without such files as stats.npz, which have neither a number nor an episode's arrays."""
        numbered = [stem for stem in self.names if re.search("[0-9]", stem)]
        if len(numbered) in (0, len(self.names)) or self.has_groups(numbered[0]):
            return list(self.names)
        usual = self._arrays(numbered[0])
        others = self.names.keys() - numbered
        unlike = {stem for stem in others if usual and not usual & self._arrays(stem)}
        return [stem for stem in self.names if stem not in unlike]

    def _arrays(self, stem: str) -> set[str]:
        with self.table_in(stem) as table:
            return {name for name, column in table.items() if column.rows is not None}

    def has_groups(self, stem: str) -> bool:
        if self._is_npz(stem):
            return False
        with self.open_hdf5(stem) as file, reading(f"file {show(self.names[stem])}"):
            return grouped.has_groups(file)

    def _is_npz(self, stem: str) -> bool:
        return self.names[stem].lower().endswith(".npz")

    def _path(self, stem: str) -> pathlib.Path:
        name = self.names[stem]
        if (target := inside(self._root, name)).exists() and not target.is_file():
            raise InvalidRequestError(f"{show(name)} is a pipe or a device, but must be a file")
        if is_pointer(target):
            raise StorageError(f"{show(name)} {POINTER}")
        return self._root / name

    @contextlib.contextmanager
    def open_hdf5(self, stem: str) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            with reading(f"file {show(self.names[stem])}"):
                file = stack.enter_context(hdf5.open_file(self._path(stem)))
                if hdf5.manifest_of(file) or tianshou.is_buffer(file):
                    raise self._whole_buffer(stem)
            yield file

    @contextlib.contextmanager
    def table_in(self, stem: str) -> Iterator[dict[str, Column]]:
        with contextlib.ExitStack() as stack:
            with reading(f"file {show(self.names[stem])}"):
                if self._is_npz(stem):
                    table, manifest = stack.enter_context(npz.table_of(self._path(stem)))
                    if manifest:
                        raise self._whole_buffer(stem)
                else:
                    group = self._episode_in(stack.enter_context(self.open_hdf5(stem)), stem)
                    table = jpeg.with_aloha_images(hdf5.table_of(group), self._choice, always=True)
            yield table

    def _episode_in(self, file: Any, stem: str) -> Any:
        """The file's root, or its only group of steps."""
        parent, names, _, column = episodes.episode_groups(file)
        if any(map(episodes.is_numbered, names)):
            raise InvalidRequestError(
                f"{show(self.names[stem])} has a group for each episode, but the files before it "
                "have not: move one kind of file to a folder of its own"
            )
        if self._flat or not names or column is not None:
            return file
        if names[1:]:
            raise InvalidRequestError(
                f"the groups {show(names[0])} and {show(names[1])} of {show(self.names[stem])} "
                "both hold steps: if they are parts of one episode, give format='flat' (--format "
                f"flat); if each is an episode, {_ONE_BY_ONE}"
            )
        return hdf5.member(parent, names[0])

    def _whole_buffer(self, stem: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"{show(self.names[stem])} is an export of a whole buffer: {_ONE_BY_ONE}"
        )


@contextlib.contextmanager
def _one_episode_each(
    chains: dict[str, list[str]],
    table_in: Callable[[str], AbstractContextManager[dict[str, Column]]],
    choice: Choice,
    skipped: dict[str, str],
) -> Iterator[Steps]:
    def chained(chain: list[str]) -> dict[str, Column]:
        rows: dict[str, int] = {}
        forms = None
        for stem in chain:
            with table_in(stem) as table:
                before, forms = forms, {name: column.form for name, column in table.items()}
                if before not in (None, forms):
                    raise InvalidRequestError(
                        f"{show(stem)} has other arrays than the chunk before"
                    )
                rows = {name: rows.get(name, 0) + (c.rows or 0) for name, c in table.items()}

        def parts(name: str) -> Iterator[Column]:
            for stem in chain:
                with table_in(stem) as part:
                    yield part[name]

        return {n: joined(c, rows[n], functools.partial(parts, n)) for n, c in table.items()}

    with contextlib.ExitStack() as current:

        def open_episode(name: str) -> Episode:
            # One file is open at a time.
            current.close()
            if len(chains[name]) > 1:
                return Episode(chained(chains[name]))
            table = current.enter_context(table_in(name))
            return Episode(table, repeats_flags=_flags_stay_true(table))

        layout = "a file for each episode"
        yield read_groups(
            list(chains), open_episode, None, choice, skipped, layout=layout, folder=True
        )


def _flags_stay_true(table: dict[str, Column]) -> bool:
    """A flag that turns false again is more likely to divide the file into several episodes."""
    flags = (whole(c) != 0 for c in table.values() if spelled_flag(c) and is_flag(c))
    return not any((flag[:-1] & ~flag[1:]).any() for flag in flags)

"""A folder with an .npz or HDF5 file for each episode."""

import contextlib
import functools
import pathlib
from collections.abc import Iterator

from ...protocol.errors import InvalidRequestError, show
from .._columns import Column, joined
from .._errors import reading
from .._layouts.bounds import whole
from .._names import Choice, is_flag, spelled_flag
from .._selecting import natural
from .._steps import Steps
from . import dreamer, jpeg, npz
from .groups import Episode, read_groups
from .hdf5 import episodes, tianshou
from .hdf5 import files as hdf5

# The format that a folder of such files has.
FORMATS = {".npz": "npz", ".h5": "episodes", ".hdf5": "episodes", ".hdf": "episodes"}
_ONE_BY_ONE = "import the files one by one, with append=True (--append) and room for all"


def _entries(folder: pathlib.Path) -> dict[str, str | None]:
    """Each entry's format, in natural order. Hidden ones are other programs' records."""
    names = sorted((e.name for e in folder.iterdir() if not e.name.startswith(".")), key=natural)
    found = {name: FORMATS.get(pathlib.PurePath(name).suffix.lower()) for name in names}
    return {name: None if (folder / name).is_dir() else kind for name, kind in found.items()}


def format_of(folder: pathlib.Path, asked: str | None) -> str:
    found = sorted({kind for kind in _entries(folder).values() if kind})
    asked = "episodes" if asked == "flat" else asked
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
    files = {pathlib.PurePath(name).stem: name for name, kind in entries.items() if kind == format}
    if len(files) < sum(kind == format for kind in entries.values()):
        files = {name: name for name, kind in entries.items() if kind == format}
    chains = dreamer.chains(list(files))
    used = {files[stem] for chain in chains.values() for stem in chain}
    skipped = {
        name: "an earlier copy of a chunk" if kind == format else "no episode's file"
        for name, kind in entries.items()
        if name not in used
    }

    @contextlib.contextmanager
    def table_in(stem: str) -> Iterator[dict[str, Column]]:
        path = _inside(folder, files[stem])
        with contextlib.ExitStack() as stack:
            with reading(f"file {show(path.name)}"):
                if format == "npz":
                    table, manifest = stack.enter_context(npz.table_of(path))
                else:
                    file = stack.enter_context(hdf5.open_file(path))
                    if tianshou.is_buffer(file) or episodes.episode_groups(file).episodes:
                        raise InvalidRequestError(f"it holds episodes of its own: {_ONE_BY_ONE}")
                    manifest = hdf5.manifest_of(file)
                    table = jpeg.with_aloha_images(hdf5.table_of(file), choice, always=True)
            if manifest:
                raise InvalidRequestError(f"it is an export of a whole buffer: {_ONE_BY_ONE}")
            yield table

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


def _inside(folder: pathlib.Path, name: str) -> pathlib.Path:
    path, root = folder / name, folder.resolve()
    target = path.resolve()
    # Hugging Face's cache keeps a data set's files in `blobs`, and links to them.
    caches = [above.parent / "blobs" for above in root.parents if above.name == "snapshots"]
    if not (target.is_relative_to(root) or target.parent in caches):
        raise InvalidRequestError(
            f"{show(name)} is a link that leads out of the folder: copy the file into it"
        )
    if target.exists() and not target.is_file():
        raise InvalidRequestError(f"{show(name)} is a pipe or a device, but must be a file")
    return path


def _flags_stay_true(table: dict[str, Column]) -> bool:
    """A flag that turns false again is more likely to divide the file into several episodes."""
    flags = (whole(c) != 0 for c in table.values() if spelled_flag(c) and is_flag(c))
    return not any((flag[:-1] & ~flag[1:]).any() for flag in flags)

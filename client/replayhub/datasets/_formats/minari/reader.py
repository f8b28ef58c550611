"""Minari sets. The minari package is not used: it may build the environment that a set names."""

import contextlib
import json
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ....protocol.data.fields import Field
from ....protocol.errors import InvalidRequestError, StorageError, show
from ..._columns import Column
from ..._errors import reading
from ..._manifest import POSITION, ExportManifest
from ..._names import Choice
from ..._steps import Steps
from .. import jpeg
from ..groups import Episode, read_groups
from ..hdf5 import files as hdf5
from ..hdf5.episodes import episode_of, episodes_in
from . import arrow
from .export import MAIN_FILE, METADATA

_SPACES = {"observations": "observation_space", "actions": "action_space"}


def data_folder(path: pathlib.Path) -> pathlib.Path | None:
    """The set's `data` folder, given that, the folder around it, or a file inside it."""
    if path.is_dir():
        places = [path / "data", path]
    elif path.suffix in (".arrow", ".parquet"):
        places = [path.absolute().parent.parent]
    else:
        places = [path.parent] if path.name in (MAIN_FILE, METADATA) else []
    found = (p for p in places if (p / METADATA).is_file() or (p / MAIN_FILE).is_file())
    return next(found, None)


@contextlib.contextmanager
def read(path: pathlib.Path, choice: Choice) -> Iterator[Steps]:
    folder, metadata = data_folder(path), {}
    spaces: dict[str, Mapping[str, Any]] = {}
    if folder is not None and (folder / METADATA).exists():
        with reading(METADATA):
            metadata = dict(json.loads((folder / METADATA).read_bytes()))
            for column, key in _SPACES.items():
                spaces |= _leaves(column, json.loads(metadata[key])) if metadata.get(key) else {}
    form = metadata.get("data_format", "hdf5")
    open_episode: Callable[[str], Episode]
    manifest: ExportManifest | None = None
    with contextlib.ExitStack() as opened:
        if form == "hdf5":
            with reading(MAIN_FILE):
                file = opened.enter_context(hdf5.open_file(folder / MAIN_FILE if folder else path))
            parent, names, _, _ = episodes_in(file)
            open_episode, manifest = lambda name: episode_of(parent, name), hdf5.manifest_of(file)
        elif folder is not None and form in ("arrow", "parquet"):
            names, open_episode = arrow.episodes(folder, form, spaces)
        else:
            raise InvalidRequestError(
                f"its data_format is {show(form)}, but must be 'hdf5', 'arrow' or 'parquet'"
            )

        def decoded(name: str) -> Episode:
            episode = open_episode(name)
            table = {key: _unless_jpeg(column, spaces) for key, column in episode.table.items()}
            return episode._replace(table=table)

        steps = read_groups(names, decoded, manifest, choice)
        counts = {"episodes": len(names)} | ({} if choice.episodes else {"steps": steps.rows})
        for what, count in counts.items():
            if (listed := metadata.get(f"total_{what}", count)) != count:
                raise StorageError(
                    f"it holds {count} {what}, but its {METADATA} has total_{what} "
                    f"{show(listed)}: fetch the set again, or correct that number"
                )
        yield steps


def _leaves(name: str, space: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Each space by the name of its array or group."""
    inner = space.get("subspaces", {})
    members = (
        inner if isinstance(inner, dict) else {f"{POSITION}{n}": s for n, s in enumerate(inner)}
    )
    found = {name: space}
    for key, member in members.items():
        found |= _leaves(f"{name}/{key}", member)
    return found


def _unless_jpeg(column: Column, spaces: Mapping[str, Mapping[str, Any]]) -> Column:
    """By content, so that a file which has lost its metadata gives images too."""
    form, declared = column.form, spaces.get(column.name)
    coded = isinstance(form, Field) and form.dtype == "uint8" and len(form.shape) == 1
    is_image = declared is None or len(declared.get("shape", ())) > 1
    if not (coded and is_image and column.rows and column.name.split("/")[0] in _SPACES):
        return column
    first = column.open()(1)[0].tobytes()
    if declared is None and not (first[:2] == b"\xff\xd8" and first[6:10] == b"JFIF"):
        return column
    return jpeg.decoded(column, first, jpeg.decode)

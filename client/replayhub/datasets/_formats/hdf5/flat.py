"""HDF5 with one array for each column, as D4RL and d3rlpy write it."""

import contextlib
import pathlib
from collections.abc import Iterator
from typing import Any

from ..._manifest import ExportManifest, name_in_file
from ..._names import Choice
from ..._steps import Steps
from .. import jpeg
from ..table import read_table, table_chunks
from . import d3rlpy, files, tianshou
from .episodes import episode_groups

_D4RL_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def has_zarrs_groups(file: Any) -> bool:
    """Diffusion policy's `data` holds the columns of all episodes, and is not itself one."""
    meta, data = (
        files.member(file, k) if k in files.keys_of(file) else None for k in ("meta", "data")
    )
    if not (files.is_group(meta) and files.is_group(data)):
        return False
    return "episode_ends" in files.keys_of(meta) and not episode_groups(data, 1).episodes


@contextlib.contextmanager
def read(path: pathlib.Path, choice: Choice) -> Iterator[Steps]:
    with files.open_file(path) as file:
        manifest = files.manifest_of(file)
        if manifest:
            yield read_table(files.table_of(file), manifest, choice)
        elif tianshou.is_buffer(file):
            yield tianshou.steps_of(file, choice)
        elif d3rlpy.is_dump(file):
            yield read_table(d3rlpy.table_of(file), None, choice, layout="d3rlpy 2")
        else:
            table = jpeg.with_aloha_images(files.table_of(file), choice, always=False)
            yield read_table(table, None, choice)


def write(path: pathlib.Path, steps: Steps) -> None:
    used = {field[0] for field in steps.fields}
    renames: dict[str | int, str] = {k: name for k, name in _D4RL_NAMES.items() if name not in used}
    names = {field: name_in_file(field, renames) for field in steps.fields}
    compressed = files.framed(steps, names)
    with files.new_file(path, ExportManifest.of(steps, names)) as file:
        for arrays in table_chunks(steps, names):
            files.append(file, arrays, compressed, more=True)

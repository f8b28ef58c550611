"""HDF5 with a group for each episode."""

import contextlib
import functools
import pathlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....protocol.errors import InvalidRequestError, show
from ....protocol.marks import END, RESUME
from ..._layouts.bounds import whole
from ..._manifest import ExportManifest, arrays_of, name_in_file
from ..._names import METADATA, Choice, bare, is_known
from ..._selecting import Splits, natural
from ..._steps import Steps
from ..groups import Episode, EpisodePart, pieces, read_groups
from . import files, tianshou

_NUMBERED = re.compile(r"(episode|ep|trajectory|traj|demo|rollout)?\d+")
# Groups of columns or of metadata, whatever they hold.
_NO_EPISODES = ("metadata", "info", "infos", "nextinfo", "nextinfos", "next")
# By their groups' names, the writers that go on recording after a success has set an end flag.
_WRITERS = {"demo_": "robomimic", "traj_": "ManiSkill"}
_NO_START, _NO_END = "replayhub_lacks_start", "replayhub_lacks_end"


class EpisodeGroups(NamedTuple):
    """The members of the group that has the episodes, if any has."""

    parent: Any
    episodes: list[str]
    others: list[str]
    # One of the others that makes the file look flat too.
    column: str | None


def episode_groups(parent: Any, depth: int = 0) -> EpisodeGroups:
    episodes, others, groups, known, arrays, certain = [], [], [], [], [], False
    for key in files.keys_of(parent):
        node, numbered = files.member(parent, key), is_numbered(key)
        if node is None and numbered:
            raise InvalidRequestError(
                f"episode {show(key)} lies in another file, and links out of a file are never "
                "followed: import that file itself"
            )
        if files.is_group(node) and not is_known(key) and bare(key) not in _NO_EPISODES:
            has_steps = not (certain and numbered) and any(map(is_known, files.keys_of(node)))
            certain |= has_steps
            if numbered or has_steps:
                episodes.append(key)
                continue
            groups.append(key)
        others.append(key)
        if is_known(key):
            known.append(key)
        elif getattr(node, "shape", None):
            arrays.append(key)
    if not (episodes or known or depth):
        # robomimic, for one, keeps its episodes in a group named "data".
        inner = [episode_groups(files.member(parent, key), 1) for key in groups]
        if len(found := [(k, it) for k, it in zip(groups, inner, strict=True) if it.episodes]) > 1:
            raise InvalidRequestError(
                f"both {show(found[0][0])} and {show(found[1][0])} hold episodes: "
                "copy each into a file of its own"
            )
        for key, listing in found:
            return listing._replace(others=[*listing.others, *(k for k in others if k != key)])
    column = next(iter(known or ([] if certain else arrays)), None)
    return EpisodeGroups(parent, sorted(episodes, key=natural), others, column)


def episode_of(parent: Any, name: str) -> Episode:
    group = files.member(parent, name)
    return Episode(files.table_of(group), _NO_START not in group.attrs, _NO_END not in group.attrs)


def writer_of(name: str) -> str:
    """Empty unless a group's name shows it."""
    return _WRITERS.get(name.rstrip("0123456789"), "")


def written_episode(parent: Any, name: str) -> Episode:
    """With what is known of its writer."""
    known = bool(writer_of(name))
    return episode_of(parent, name)._replace(repeats_flags=known, varies=known)


def is_numbered(name: str) -> bool:
    return bool(_NUMBERED.fullmatch(bare(name)))


def episodes_in(file: Any) -> EpisodeGroups:
    listing = episode_groups(file)
    if listing.episodes:
        return listing
    # The caller has said that the groups are episodes, whatever their names.
    groups = [k for k in listing.others if files.is_group(files.member(file, k))]
    groups = [key for key in groups if not is_known(key) and bare(key) not in _NO_EPISODES]
    if not groups:
        raise InvalidRequestError("it has no group for each episode; is its format 'flat'?")
    others = [key for key in listing.others if key not in groups]
    return EpisodeGroups(file, sorted(groups, key=natural), others, None)


@contextlib.contextmanager
def read(path: pathlib.Path, choice: Choice) -> Iterator[Steps]:
    with files.open_file(path) as file:
        if tianshou.is_buffer(file):
            yield tianshou.steps_of(file, choice)
            return
        parent, names, others, _ = episodes_in(file)
        manifest = files.manifest_of(file)
        skipped = dict.fromkeys(others, METADATA)
        layout, open_episode = writer_of(names[0]), functools.partial(written_episode, parent)
        splits = splits_of(file) if isinstance(choice.episodes, str) else None
        yield read_groups(
            names, open_episode, manifest, choice, skipped, splits=splits, layout=layout
        )


def splits_of(file: Any) -> Splits:
    """robomimic lists each split's episodes by name, in `mask/<split>`."""
    group = files.member(file, "mask") if "mask" in files.keys_of(file) else None

    def members(key: str) -> list[str]:
        column = files.column_of(group, key)
        names = whole(column).tolist() if column.rows else []
        return [name.decode() if isinstance(name, bytes) else str(name) for name in names]

    keys = files.keys_of(group) if files.is_group(group) else []
    return {key: functools.partial(members, key) for key in keys}


def group_for(file: Any, name: str, piece: EpisodePart) -> Any:
    """Metadata goes in attributes, since readers take every root entry for an episode."""
    group = file.create_group(name) if piece.first else file[name]
    if piece.chunk.marks[0] & RESUME:
        group.attrs[_NO_START] = True
    if piece.last and not piece.chunk.marks[-1] & END:
        group.attrs[_NO_END] = True
    return group


def write(path: pathlib.Path, steps: Steps) -> None:
    names = {field: name_in_file(field) for field in steps.fields}
    compressed = files.framed(steps, names)
    with files.new_file(path, ExportManifest.of(steps, names)) as file:
        for piece in pieces(steps, "episodes"):
            arrays = arrays_of(piece.chunk.columns, steps.fields, names)
            group = group_for(file, str(piece.number), piece)
            files.append(group, arrays, compressed, more=not piece.last)

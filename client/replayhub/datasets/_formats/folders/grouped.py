"""HDF5 files that each have a group for each episode, as LIBERO has one for each task."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from ....protocol.errors import InvalidRequestError, show
from ..._errors import reading
from ..._names import METADATA, Choice
from ..._steps import Steps
from ..groups import Episode, read_groups
from ..hdf5 import episodes

# The field that says which file a step is from, since nothing else tells the tasks apart.
_FILE = "file"


def has_groups(file: Any) -> bool:
    """Groups with other names, such as `left_arm`, may be parts of one episode."""
    return any(map(episodes.is_numbered, episodes.episode_groups(file).episodes))


@contextlib.contextmanager
def read(
    stems: list[str],
    open_file: Callable[[str], AbstractContextManager[Any]],
    choice: Choice,
    skipped: Mapping[str, str],
) -> Iterator[Steps]:
    places: dict[str, tuple[str, str, str]] = {}
    splits: dict[str, list[str]] = {}
    skipped = dict(skipped)
    for stem in stems:
        with open_file(stem) as file, reading(f"file {show(stem)}"):
            if not has_groups(file):
                raise InvalidRequestError(
                    f"{show(stem)} has no group for each episode, but {show(stems[0])} has: "
                    "move one kind of file to a folder of its own"
                )
            parent, names, others, _ = episodes.episode_groups(file)
            places |= {f"{stem}/{name}": (stem, parent.name, name) for name in names}
            skipped |= dict.fromkeys(others, METADATA)
            if isinstance(choice.episodes, str):
                own = episodes.splits_of(file)
                if choice.episodes not in own:
                    raise InvalidRequestError(
                        f"there is no split {show(choice.episodes)} in {show(stem)}: it has "
                        f"{show(list(own)) if own else 'no splits, so give episode numbers'}"
                    )
                members = (f"{stem}/{name}" for name in own[choice.episodes]())
                splits.setdefault(choice.episodes, []).extend(members)

    with contextlib.ExitStack() as current:

        @functools.lru_cache(1)
        def file_of(stem: str) -> Any:
            # One file is open at a time.
            current.close()
            return current.enter_context(open_file(stem))

        def open_episode(key: str) -> Episode:
            stem, parent, name = places[key]
            episode = episodes.written_episode(file_of(stem)[parent], name)
            if _FILE in choice.schema or not choice.schema:
                episode = episode._replace(constants={_FILE: stem})
            return episode

        yield read_groups(
            list(places),
            open_episode,
            None,
            choice,
            skipped,
            splits={name: members.copy for name, members in splits.items()},
            numbers=range(len(places)),
            layout=episodes.writer_of(next(iter(places.values()))[2]),
        )

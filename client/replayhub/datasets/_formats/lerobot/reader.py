"""Joins a set's tables, videos and tasks into episodes."""

import contextlib
import itertools
import pathlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ....protocol.data.dtypes import NDArrayAny
from ....protocol.data.fields import Field
from ....protocol.errors import InvalidRequestError, SchemaError, StorageError, counted, show
from ....protocol.interrupts import unless_interrupt
from ..._columns import LEAVE_OUT, Column, Take, objects
from ..._names import ARRIVING, LEAVING, Choice, arrive, following
from ..._selecting import selected
from ..._steps import Chunk, Steps
from .. import groups
from ..continued import Continued
from .folder import Folder, MissingFileError, root_of
from .metadata import Episode, Metadata
from .names import table_keys
from .tables import Tables
from .videos import Camera

_TASK, _TIME = "task", "timestamp"
_SECONDS = Field("float32"), Field("float64")
_SOME_IMAGE = Field("uint8", (8, 8, 3))


@contextlib.contextmanager
def read(path: pathlib.Path, choice: Choice) -> Iterator[Steps]:
    folder = Folder(root_of(path) or path)
    with contextlib.closing(_Set(folder, Metadata(folder), choice)) as found:
        yield found.steps()


class _Set:
    """The chosen episodes. A `place` is an episode's position among them."""

    def __init__(self, folder: Folder, metadata: Metadata, choice: Choice) -> None:
        self._folder, self._metadata, self._choice = folder, metadata, choice
        self._tables = Tables(folder, metadata)
        self._episodes = _chosen_episodes(metadata, choice)
        self._starts = [0, *itertools.accumulate(episode.length for episode in self._episodes)]
        self._places = {start: place for place, start in enumerate(self._starts)}
        self._forms: dict[str, Field | str] = {}
        self._skipped: dict[str, str] = {}
        self._sources: dict[str, Continued] = {}
        self._tasks: dict[int, str] | None = None

        self._find_columns()
        self._keys = table_keys(self._forms)
        self._cameras = {
            name: Camera(folder, name, metadata.info.fps) for name in self._chosen_cameras()
        }
        self._check_present()
        self._spans = list(map(self._tables.span_of, self._episodes))
        if self._cameras and self._forms.get(_TIME) not in _SECONDS:
            raise SchemaError(f"its rows have no {_TIME!r} in seconds, by which to find frames")
        self._forms |= {n: camera.form_of(self._episodes[0]) for n, camera in self._cameras.items()}

    def close(self) -> None:
        for source in self._sources.values():
            source.close()

    def _find_columns(self) -> None:
        """From the first table that is there, so that all missing files get the same advice."""
        features = self._metadata.info.features
        for name in self._metadata.cameras:
            if features[name].is_coded_depth:
                self._skipped[name] = "a video of coded depths, which is not decoded"
            else:
                self._forms[name] = _SOME_IMAGE
        present = (e for e in self._episodes if not self._missing([e.data]))
        if (first := next(present, None)) is None:
            raise self._not_downloaded(self._episodes[0], list(self._forms))
        span = self._tables.span_of(first)
        for name in self._tables.names(span):
            if name not in self._metadata.cameras:
                if (form := self._tables.form_of(name, span)) is not None:
                    self._forms[name] = form
                else:
                    self._skipped[name] = "neither numbers, text nor images"
        for name in features:
            if name not in self._forms:
                self._skipped.setdefault(name, "a feature that the tables lack")
        self._looks_up_tasks = "task_index" in self._forms and _TASK not in self._forms
        if self._looks_up_tasks:
            self._forms[_TASK] = Field("str")

    def _chosen_cameras(self) -> list[str]:
        columns = arrive(self._table(0), None, self._choice)[0]
        columns = {following(p): c for p, c in columns.items() if p[0] == "obs"} | columns
        chosen = set() if self._choice.names else {column.name for column in columns.values()}
        for name in self._choice.names or ():
            # It may name a field that is derived later, when a wrong name is refused too.
            with contextlib.suppress(SchemaError):
                chosen |= {column.name for column in Choice((name,)).pick(columns).values()}
        return [name for name in self._metadata.cameras if _spelled(name) in chosen]

    def _missing(self, files: list[str]) -> MissingFileError | None:
        try:
            for name in files:
                self._folder.file(name)
        except unless_interrupt(MissingFileError) as error:
            return error
        return None

    def _check_present(self) -> None:
        for episode in self._episodes:
            if self._missing(episode.files(self._cameras)):
                raise self._not_downloaded(episode, list(self._cameras))

    def _not_downloaded(self, episode: Episode, cameras: list[str]) -> StorageError:
        listed = sorted(self._metadata.episodes.items())
        whole = (n for n, e in listed if e.length and not self._missing(e.files(cameras)))
        advice = "download it"
        if some := list(itertools.islice(whole, 8)):
            flag = ",".join(map(str, some))
            advice += f", or choose episodes that are here: episodes={some} (--episodes {flag})"
        elif not self._missing([episode.data]):
            advice += ", or leave that camera out by naming the others with fields= (--field)"
        problem = self._missing(episode.files(cameras))
        return StorageError(f"{problem}, and episode {episode.number} needs it: {advice}")

    def steps(self) -> Steps:
        steps = self._read(self._table)

        def checked() -> Iterator[Chunk]:
            for name, camera in self._cameras.items():
                camera.check(self._timed(0), self._form(name))
            yield from self._read(self._without_frames).chunks()

        return replace(steps, undecoded=checked if self._cameras else None)

    def _read(self, table: Callable[[int], dict[str, Column]]) -> Steps:
        places = {str(episode.number): place for place, episode in enumerate(self._episodes)}

        def open_episode(name: str) -> groups.Episode:
            return groups.Episode(table(places[name]), repeats_flags=True)

        # Sets converted from RLDS keep its is_first and is_last, but LeRobot trains on every row.
        choice, plain = replace(self._choice, episodes=None), self._choice.alignment != ARRIVING
        layout = f"LeRobot {show(self._metadata.info.codebase_version)[1:-1]}"
        steps = groups.read_groups(
            list(places), open_episode, None, choice, self._skipped, plain=plain
        )
        return replace(steps, layout=layout, alignment=self._choice.alignment or LEAVING)

    def _table(self, place: int) -> dict[str, Column]:
        start, stop = self._starts[place : place + 2]
        return {
            self._keys[name]: Column.refused(_spelled(name), stop - start, form)
            if isinstance(form, str)
            else Column(
                _spelled(name), stop - start, form, partial(self._source(name).open, start, stop)
            )
            for name, form in self._forms.items()
        }

    def _without_frames(self, place: int) -> dict[str, Column]:
        table = self._table(place)
        for name in self._cameras:
            shape = (*(self._choice.resize or self._form(name).shape[:2]), 3)
            table[self._keys[name]] = replace(
                table[self._keys[name]], form=Field("uint8", shape), open=partial(_blank, shape)
            )
        return table

    def _form(self, name: str) -> Field:
        form = self._forms[name]
        assert isinstance(form, Field)
        return form

    def _source(self, name: str) -> Continued:
        if name not in self._sources:
            self._sources[name] = Continued(lambda row: self._values(name, self._places[row]))
        return self._sources[name]

    def _values(self, name: str, place: int) -> Iterator[NDArrayAny]:
        """From this episode on."""
        if name in self._cameras:
            return self._cameras[name].frames(self._timed(place), self._form(name))
        if name == _TASK and self._looks_up_tasks:
            return map(self._texts, self._values("task_index", place))
        spans = map(self._spans.__getitem__, range(place, len(self._spans)))
        return self._tables.values(name, self._form(name), spans)

    def _timed(self, first: int) -> Iterator[tuple[Episode, NDArrayAny]]:
        times = Continued(lambda row: self._values(_TIME, first))
        for place in range(first, len(self._episodes)):
            start, stop = self._starts[place : place + 2]
            yield self._episodes[place], times.open(start, stop)(stop - start)

    def _texts(self, numbers: NDArrayAny) -> NDArrayAny:
        if self._tasks is None:
            self._tasks = self._metadata.tasks()
        if unknown := set(numbers.tolist()) - self._tasks.keys():
            raise SchemaError(
                f"column {_TASK!r} has no text for the task_index {min(unknown)}, since the "
                f"tasks in meta/ lack it; {LEAVE_OUT}"
            )
        return objects(map(self._tasks.get, numbers.tolist()), numbers.shape)


def _chosen_episodes(metadata: Metadata, choice: Choice) -> list[Episode]:
    numbers = sorted(metadata.episodes)
    if len(numbers) < metadata.info.total_episodes and not isinstance(choice.episodes, frozenset):
        raise StorageError(
            f"meta/ lists {counted(len(numbers), 'episode')}, but total_episodes in its "
            f"info.json is {metadata.info.total_episodes:,}: download the rest, correct that "
            "number, or choose episodes by their numbers with episodes= (--episodes)"
        )
    splits = {name: partial(map, str, members) for name, members in metadata.splits().items()}
    names = selected(choice.episodes, list(map(str, numbers)), splits, numbers)
    episodes = [episode for name in names if (episode := metadata.episodes[int(name)]).length]
    if not episodes:
        raise InvalidRequestError("it holds no steps")
    return episodes


def _spelled(name: str) -> str:
    return name.replace(".", "/")


def _blank(shape: tuple[Any, ...]) -> Take:
    return lambda count: np.zeros((count, *shape), np.uint8)

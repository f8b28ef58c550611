"""One table for each episode, as episode HDF5 files, folders of files and Minari sets have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...protocol.data.fields import Field, Shape
from ...protocol.data.ragged import TEXT_TYPES
from ...protocol.data.tree import Path, label
from ...protocol.errors import InvalidRequestError, SchemaError, show
from ...protocol.marks import ALONE, END, OPENS, RESUME, START
from .._columns import (
    LEAVE_OUT,
    Column,
    common_length,
    constant,
    masks_of,
    read_together,
    read_with_next,
)
from .._errors import prefixed, reading
from .._layouts import episodes, lengths
from .._layouts.early_flags import EarlyFlags, is_end_flag
from .._layouts.final_observation import is_needed, with_final_observation
from .._layouts.recognising import Reading, recognise
from .._manifest import ExportManifest
from .._names import FLAGS, STORED, Choice, arrive, ends
from .._selecting import Splits, selected
from .._steps import Chunk, Steps

_MARKS: Path = (0,)


class Episode(NamedTuple):
    table: dict[str, Column]
    has_start: bool = True
    has_end: bool = True
    # Whether its writer goes on recording after an end flag, as robomimic does after a success.
    repeats_flags: bool = False
    # Whether its writer records a simulator's state, whose size depends on the scene.
    varies: bool = False
    # Texts that each of its steps gets, by the names of their fields.
    constants: Mapping[str, str] = {}


class _EpisodeSteps(NamedTuple):
    # Empty for an episode without steps.
    columns: dict[Path, Column]
    # Only if the layout has its own.
    marks: Column | None = None
    # The rows that were left out for want of a next observation.
    dropped: int = 0


def read_groups(
    names: Sequence[str],
    open_episode: Callable[[str], Episode],
    manifest: ExportManifest | None,
    choice: Choice,
    skipped: Mapping[str, str] | None = None,
    *,
    splits: Splits | None = None,
    numbers: Sequence[int] | None = None,
    layout: str = "",
    folder: bool = False,
    plain: bool = False,
) -> Steps:
    """`numbers` are the file's own for `names`. By default they are read from the names.

    With `plain`, every row is a step, whichever layout the columns' names suggest.
    """
    names = selected(choice.episodes, names, splits, numbers)
    how = Reading(alignment=STORED)
    if not (manifest or plain):
        current = names[0] if names else ""

        def tables() -> Iterator[dict[str, Column]]:
            nonlocal current
            for current in names:
                yield open_episode(current).table

        with prefixed(lambda: f"in episode {show(current)}"), reading("its layout"):
            how = recognise(tables, choice, folder=folder)
    reader = _EpisodeReader(manifest, choice, how, dict(skipped or {}))
    while (survey := reader.survey(names, open_episode)) is None:
        pass

    def chunks() -> Iterator[Chunk]:
        for name in names:
            with prefixed(f"in episode {show(name)}"):
                episode = open_episode(name)
                columns, marks, _ = reader.steps_of(episode)
                if columns:
                    flags = [] if manifest or marks else choice.end_flags(columns)
                    yield from _chunks(episode, columns, marks, flags)

    options = manifest.options if manifest else None
    name = "ReplayHub" if manifest else how.layout.name if how.layout.final_row else layout
    return Steps(*survey, chunks, options, reader.skipped, name, how.alignment, [*how.warnings])


class _EpisodeReader:
    """Reads all episodes alike, by what any one of them shows about the file."""

    def __init__(
        self, manifest: ExportManifest | None, choice: Choice, how: Reading, skipped: dict[str, str]
    ) -> None:
        self._manifest, self._choice, self._how, self.skipped = manifest, choice, how, skipped
        # For each column that may be skipped, how many more rows it has than there are steps.
        self._extra_rows: dict[str, int] = {}
        # The shapes of those columns in the first episode.
        self._shapes: dict[str, Shape] | None = None
        self._unfit: set[str] = set()
        self._early = EarlyFlags(choice, skipped)

    def survey(
        self, names: Sequence[str], open_episode: Callable[[str], Episode]
    ) -> tuple[dict[Path, Field], int] | None:
        """The fields and the number of rows, or None if earlier episodes must be read anew."""
        fields: dict[Path, Field] = {}
        rows = 0
        for name in names:
            with prefixed(f"in episode {show(name)}"), reading("its layout"):
                known = len(self._unfit) + len(self._early.found)
                columns, _, dropped = self.steps_of(open_episode(name), learn=True)
                if fields and known < len(self._unfit) + len(self._early.found):
                    return None
                rows += dropped
                if columns:
                    fields = _merged(fields, columns)
                    rows += common_length(columns)
        return fields, rows

    def steps_of(self, episode: Episode, *, learn: bool = False) -> _EpisodeSteps:
        table, foreign = episode.table, not self._manifest
        if not table:
            return _EpisodeSteps({})
        repeats = episode.repeats_flags and foreign and not self._how.has_marks
        choice = self._early.naming(table) if repeats else self._choice
        columns, skipped = arrive(table, self._manifest, choice, one_episode=True)
        count = rows = lengths.step_count(columns)
        if learn:
            self.skipped |= skipped
            if choice.names is None and foreign and count:
                self._note_lengths(columns, count)
                if episode.varies:
                    self._note_shapes(columns)
        columns = {path: c for path, c in columns.items() if c.name not in self._unfit}
        texts = {(n,): constant(n, text, count) for n, text in episode.constants.items()}
        columns |= {(n,): c for (n,), c in texts.items() if all(p[0] != n for p in columns)}
        if repeats and count:
            columns = self._early.at_end(table, columns, count, learn=learn)
        if foreign and count and not self._how.has_marks and is_needed(columns, count, choice):
            columns, count = with_final_observation(columns, count)
        columns, marks = lengths.with_final_states(columns, count), None
        if self._how.has_marks and count:
            columns, marks = self._by_marks(episode, columns, count)
        has_steps = any(column.rows for column in columns.values())
        return _EpisodeSteps(choice.pick(columns) if has_steps else {}, marks, rows - count)

    def _by_marks(
        self, episode: Episode, columns: dict[Path, Column], count: int
    ) -> tuple[dict[Path, Column], Column]:
        table, facts = episode.table, self._how.layout
        flags = {p: columns[p] for p in FLAGS if p in columns and is_end_flag(table, columns[p])}
        bounds = episodes.marked_bounds(facts, table, flags.values(), count)
        if not facts.first and len(bounds.ended) == 1:
            bounds = replace(bounds, ended=np.array([episode.has_end]))
        if self._how.shifts:
            columns, bounds = episodes.shifted_steps(facts, table, columns, flags, bounds)
        return columns, bounds.marks()

    def _note_lengths(self, columns: Mapping[Path, Column], count: int) -> None:
        if self._how.layout.final_row:
            self.skipped |= (odd := lengths.unfit(columns, count))
            self._unfit |= odd.keys()
        for path, column in columns.items():
            if not lengths.is_essential(path, column) and not isinstance(column.form, str):
                extra = (column.rows or 0) - count
                if extra not in (0, 1) or self._extra_rows.setdefault(column.name, extra) != extra:
                    self._unfit.add(column.name)
                    self.skipped[column.name] = lengths.OTHER_LENGTH

    def _note_shapes(self, columns: Mapping[Path, Column]) -> None:
        shapes = {
            column.name: column.form.shape
            for path, column in columns.items()
            if not lengths.is_essential(path, column) and not isinstance(column.form, str)
        }
        self._shapes = shapes if self._shapes is None else self._shapes
        for name, _ in sorted(shapes.items() ^ self._shapes.items(), key=str):
            self._unfit.add(name)
            self.skipped.setdefault(name, "not of one shape in all episodes")


def _merged(fields: Mapping[Path, Field], columns: Mapping[Path, Column]) -> dict[Path, Field]:
    """An episode whose rewards happen to be whole numbers may have been saved as integers."""
    if fields and (odd := fields.keys() ^ columns.keys()):
        path = min(odd, key=str)
        where = "missing, but earlier episodes have it" if path in fields else "new"
        raise SchemaError(f"{label(path)} is {where}; {LEAVE_OUT}")
    merged = {}
    for path, column in columns.items():
        merged[path] = before = fields.get(path, field := column.check())
        if field == before:
            continue
        if field.shape != before.shape or {field.dtype, before.dtype} & {*TEXT_TYPES, "bfloat16"}:
            raise SchemaError(
                f"column {show(column.name)} holds {field}, but in earlier episodes {before}; "
                + LEAVE_OUT
            )
        merged[path] = Field(np.promote_types(field.dtype, before.dtype), field.shape)
    return merged


def _chunks(
    episode: Episode, columns: dict[Path, Column], own_marks: Column | None, flags: list[Path]
) -> Iterator[Chunk]:
    rows, start = common_length(columns), 0
    if own_marks:
        for read in read_together(columns | {_MARKS: own_marks}, rows):
            marks = read.pop(_MARKS)
            yield Chunk(read, marks)
        return
    for read in read_with_next(columns | masks_of(columns), rows):
        marks = np.zeros(len(next(iter(read.values()))), np.uint8)
        if (early := ends(read, flags, len(marks))[: rows - 1 - start]).any():
            flag = next(flag for flag in flags if read[flag][early.argmax()].any())
            raise SchemaError(
                f"column {show(columns[flag].name)} is true at step {start + early.argmax()} "
                f"of {rows}, but only an episode's last step may end it; if the group holds "
                "many episodes, copy its arrays to the root of a file of their own; if a "
                "file of a folder does, import it by itself; if the "
                f"column ends none, then {LEAVE_OUT}"
            )
        if not start:
            marks[0] = START if episode.has_start else RESUME
        start += len(marks)
        if start == rows and episode.has_end:
            marks[-1] |= END
        yield Chunk(read, marks)


class EpisodePart(NamedTuple):
    """Some of an episode's steps."""

    chunk: Chunk
    number: int
    first: bool
    last: bool


def pieces(steps: Steps, format: str) -> Iterator[EpisodePart]:
    """An episode that is cut in the middle counts as two."""
    if key := (steps.options or {}).get("group_by"):
        raise InvalidRequestError(
            f"format {format!r} holds episodes, and cannot keep the groups of "
            f"group_by={show(key)}: use the format 'flat' or 'npz'"
        )
    held, number = None, -1
    for chunk in steps.chunks():
        if (chunk.marks & ALONE).any():
            raise InvalidRequestError(
                f"format {format!r} holds episodes, but items from add() or extend() stand alone: "
                "use the format 'flat' or 'npz'"
            )
        for part in chunk.split():
            first = bool(part.marks[0] & OPENS)
            if held is not None:
                yield held._replace(last=first)
            number += first
            held = EpisodePart(part, number, first, True)
    if held is not None:
        yield held

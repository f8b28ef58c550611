"""One table for each episode, as episode HDF5 files and Minari sets have them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...protocol.data.fields import Field
from ...protocol.data.ragged import TEXT_TYPES
from ...protocol.data.tree import Path, label
from ...protocol.errors import InvalidRequestError, SchemaError, show
from ...protocol.marks import ALONE, END, OPENS, RESUME, START
from .._columns import LEAVE_OUT, Column, common_length, masks_of, read_together
from .._errors import prefixed, reading
from .._manifest import ExportManifest
from .._names import Choice, arrive, ends, following
from .._selecting import Splits, selected
from .._steps import Chunk, Steps

# These may have a row more than there are steps: one for the state that the episode ends in.
_STATES = ("obs", "infos")


class Episode(NamedTuple):
    table: dict[str, Column]
    has_start: bool = True
    has_end: bool = True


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
) -> Steps:
    """`numbers` are the file's own for `names`. By default they are read from the names."""
    names = selected(choice.episodes, names, splits, numbers)
    fields: dict[Path, Field] = {}
    rows, metadata = 0, dict(skipped or {})
    for name in names:
        with prefixed(f"in episode {show(name)}"), reading("its layout"):
            columns, passed_over = _steps_of(open_episode(name), manifest, choice)
            metadata |= passed_over
            if columns:
                fields = _merged(fields, columns)
                rows += common_length(columns)

    def chunks() -> Iterator[Chunk]:
        for name in names:
            with prefixed(f"in episode {show(name)}"):
                episode = open_episode(name)
                if columns := _steps_of(episode, manifest, choice)[0]:
                    flags = [] if manifest else choice.end_flags(columns)
                    yield from _chunks(episode, columns, flags)

    return Steps(fields, rows, chunks, manifest.options if manifest else None, metadata, layout)


def _steps_of(
    episode: Episode, manifest: ExportManifest | None, choice: Choice
) -> tuple[dict[Path, Column], dict[str, str]]:
    """No columns for an episode without steps."""
    if not episode.table:
        return {}, {}
    columns, skipped = arrive(episode.table, manifest, choice)
    keys = {path[0] for path in columns}
    states = [path for path in columns if path[0] in _STATES and following(path)[0] not in keys]
    others = [path for path in columns if path not in states]
    # The lengths of known columns are the most likely to be the number of steps.
    others.sort(key=lambda p: (isinstance(columns[p].form, str), p[0] not in ("action", "reward")))
    count = min((columns[path].rows or 0 for path in others[:1] or states), default=0)
    for path in states:
        if (column := columns[path]).rows == count + 1:
            columns[path] = replace(column, rows=count)
            columns[following(path)] = replace(column.shifted(), rows=count)
    return choice.pick(columns) if any(c.rows for c in columns.values()) else {}, skipped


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


def _chunks(episode: Episode, columns: dict[Path, Column], flags: list[Path]) -> Iterator[Chunk]:
    rows, start = common_length(columns), 0
    for read in read_together(columns | masks_of(columns), rows):
        marks = np.zeros(len(next(iter(read.values()))), np.uint8)
        for flag in flags:
            if (early := ends(read, [flag], len(marks))[: rows - 1 - start]).any():
                raise SchemaError(
                    f"column {show(columns[flag].name)} is true at step {start + early.argmax()} "
                    f"of {rows}, but only an episode's last step may end it; if the group holds "
                    "many episodes, copy its arrays to the root of a file of their own; if the "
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

"""Columns of equal length, as flat HDF5 and .npz files have them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.fields import Field
from ...protocol.data.tree import Path
from ...protocol.errors import InvalidRequestError, SchemaError, show
from ...protocol.marks import ALONE, END, RESUME, START
from .._columns import Column, common_length, masks_of, read_together
from .._manifest import MARKS, ExportManifest, arrays_of
from .._names import (
    DONE,
    FLAGS,
    TERMINATED,
    TRUNCATED,
    Choice,
    arrive,
    ends,
    following,
    own_flags,
    spelled_flag,
)
from .._steps import Chunk, Steps

# Keys for what is read beside the fields. No field's path starts with a number.
_MARKS: Path = (0,)
# Before a flag's path: this row's and the next row's. Before a field's: the next row's.
_FLAG, _FLAG_AHEAD, _AHEAD = 1, 2, 3
_VALID_MARKS = np.array([0, START, RESUME, ALONE, END, START | END, RESUME | END])
_BAD_MARKS = (
    f"{MARKS!r} no longer fits the rows: remove it, and the end flags will tell the episodes"
)


def read_table(table: dict[str, Column], manifest: ExportManifest | None, choice: Choice) -> Steps:
    marks = table.pop(MARKS, None)
    columns, skipped = arrive(table, manifest, choice)
    if not columns:
        others = f", only {show(list(skipped))}" if skipped else ""
        raise InvalidRequestError(
            f"it has no array with a row for each step{others}; pickled objects are never opened, "
            "so save each column as an array, as numpy.savez(path, **columns) does"
        )
    endings = _endings(table, columns, manifest, choice) if marks is None else {}
    flags = list(endings)
    derived = {} if manifest or choice.flags else _next_observations(columns, flags)
    chosen = choice.pick(columns | derived)
    masks = masks_of(chosen)
    sources = {
        path: columns[path] for path in columns if following(path) in derived.keys() & chosen
    }
    needed = chosen | masks | sources
    needed |= {(_FLAG, *flag): column for flag, column in endings.items()}
    if sources:
        needed |= {(_FLAG_AHEAD, *flag): column.shifted() for flag, column in endings.items()}
        shown = {p: c for p, c in chosen.items() if p in FLAGS or spelled_flag(c)}
        needed |= {(_AHEAD, *path): column.shifted() for path, column in shown.items()}
    fields = {path: column.check() for path, column in chosen.items()}
    rows = common_length(needed)
    if marks is not None:
        if (marks.rows, marks.form) != (rows, Field("uint8")):
            raise SchemaError(_BAD_MARKS)
        needed[_MARKS] = marks.mapped(Field("uint8"), _checked_marks)

    def chunks() -> Iterator[Chunk]:
        left, opening = rows, True
        for read in read_together(needed, rows):
            count = len(next(iter(read.values())))
            left -= count
            if not flags:
                chunk = Chunk(read, read.get(_MARKS, np.full(count, ALONE)))
            else:
                chunk = Chunk(read, ends(read, [(_FLAG, *flag) for flag in flags], count) * END)
                if sources:
                    chunk = _with_next_observations(chunk, list(sources), flags, final=not left)
                if not len(chunk.marks):
                    continue
                ended = chunk.marks != 0
                chunk.marks[np.append(opening, ended[:-1])] |= START
                opening = ended[-1]
            yield Chunk({path: chunk.columns[path] for path in chosen | masks}, chunk.marks)

    return Steps(fields, rows, chunks, manifest.options if manifest else None, skipped)


def _endings(
    table: Mapping[str, Column],
    columns: Mapping[Path, Column],
    manifest: ExportManifest | None,
    choice: Choice,
) -> dict[Path, Column]:
    """The columns that end episodes, by their meaning, whether or not they are stored."""
    flags = {path: columns[path] for path in choice.end_flags(columns)}
    if any(isinstance(column.form, str) for column in flags.values()):
        # It is refused unless it is left out, and the others alone would join episodes.
        return {}
    return flags if manifest else own_flags(flags, table)


def _checked_marks(marks: NDArrayAny) -> NDArrayAny:
    if not np.isin(marks, _VALID_MARKS).all():
        raise SchemaError(_BAD_MARKS)
    return marks


def _next_observations(columns: Mapping[Path, Column], flags: list[Path]) -> dict[Path, Column]:
    """Only where the flags say which rows follow on, and how each episode ended."""
    usual = flags and all(flag in FLAGS for flag in flags)
    if not usual or any(path[0] in ("next_obs", "next") for path in columns):
        return {}
    return {following(path): c.shifted() for path, c in columns.items() if path[0] == "obs"}


def _with_next_observations(
    chunk: Chunk, sources: list[Path], flags: list[Path], *, final: bool
) -> Chunk:
    """The next row is another episode's wherever one ends, so it cannot be the next observation.

    A terminated row repeats its own, which no target uses. Any other last row is dropped.
    """
    read, count, ended = chunk.columns, len(chunk.marks), chunk.marks != 0

    def any_of(row: int, *some: Path) -> NDArrayAny:
        return ends(read, [(row, *flag) for flag in some if flag in flags], count)

    def terminal(row: int) -> NDArrayAny:
        if TERMINATED in flags:
            return any_of(row, TERMINATED)
        return any_of(row, DONE) & ~any_of(row, TRUNCATED)

    terminated = terminal(_FLAG)
    for path in sources:
        after = read[following(path)] = read[following(path)].copy()
        after[terminated] = read[path][terminated]

    now_last = ~ended & any_of(_FLAG_AHEAD, *flags) & ~terminal(_FLAG_AHEAD)
    chunk.marks[now_last] = END
    # It takes over the flags of the row that goes, under whatever names they arrive.
    for path in [key[1:] for key in read if key[0] == _AHEAD]:
        read[path] = read[path].copy()
        read[path][now_last] = read[_AHEAD, *path][now_last]
    if TRUNCATED in read:
        read[TRUNCATED] = read[TRUNCATED] | now_last
    kept = terminated | ~ended
    kept[-1] &= terminated[-1] or not final
    return chunk.rows(kept)


def table_chunks(steps: Steps, names: Mapping[Path, str]) -> Iterator[dict[str, Any]]:
    for chunk in steps.chunks():
        yield arrays_of(chunk.columns, steps.fields, names) | {MARKS: chunk.marks}

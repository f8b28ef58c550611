"""Columns of equal length, as flat HDF5 and .npz files have them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..protocol.dtypes import NDArrayAny
from ..protocol.errors import InvalidRequestError, SchemaError
from ..protocol.fields import Field
from ..protocol.marks import ALONE, END, RESUME, START
from ..protocol.tree import Path
from ._columns import Column, common_length, read_together
from ._manifest import MARKS, Manifest, arrays_of
from ._names import DONE, FLAGS, TERMINATED, TRUNCATED, Choice, arrive, ends, following
from ._steps import Chunk, Steps

# Keys for what is read beside the fields. No field's path starts with a number.
_MARKS: Path = (0,)
_AHEAD = 1
_VALID_MARKS = np.array([0, START, RESUME, ALONE, END, START | END, RESUME | END])
_BAD_MARKS = (
    f"{MARKS!r} no longer fits the rows: remove it, and the end flags will tell the episodes"
)


def read_table(table: dict[str, Column], manifest: Manifest | None, choice: Choice) -> Steps:
    marks = table.pop(MARKS, None)
    columns, skipped = arrive(table, manifest, choice)
    if not columns:
        raise InvalidRequestError("it has no array with a row for each step")
    flags = choice.end_flags(columns) if marks is None else []
    derived = {} if manifest else _next_observations(columns, flags)
    chosen = choice.pick(columns | derived)
    sources = {
        path: columns[path] for path in columns if following(path) in derived.keys() & chosen
    }
    needed = chosen | sources | {flag: columns[flag] for flag in flags}
    if sources:
        needed |= {(_AHEAD, *flag): columns[flag].shifted() for flag in flags}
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
                chunk = Chunk(read, ends(read, flags, count) * END)
                if sources:
                    chunk = _with_next_observations(chunk, list(sources), flags, final=not left)
                if not len(chunk.marks):
                    continue
                ended = chunk.marks != 0
                chunk.marks[np.append(opening, ended[:-1])] |= START
                opening = ended[-1]
            yield Chunk({path: chunk.columns[path] for path in chosen}, chunk.marks)

    return Steps(fields, rows, chunks, manifest.options if manifest else None, skipped)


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
    terminal = [flag for flag in (TERMINATED, DONE) if flag in flags][:1]
    terminated = ends(read, terminal, count)
    for path in sources:
        after = read[following(path)] = read[following(path)].copy()
        after[terminated] = read[path][terminated]

    def ahead(some: list[Path]) -> NDArrayAny:
        return ends(read, [(_AHEAD, *flag) for flag in some], count)

    now_last = ~ended & ahead(flags) & ~ahead(terminal)
    chunk.marks[now_last] = END
    for flag in read.keys() & {TRUNCATED, DONE}:
        read[flag] = read[flag] | now_last
    kept = terminated | ~ended
    kept[-1] &= terminated[-1] or not final
    return chunk.rows(kept)


def table_chunks(steps: Steps, names: Mapping[Path, str]) -> Iterator[dict[str, Any]]:
    for chunk in steps.chunks():
        yield arrays_of(chunk.columns, steps.fields, names) | {MARKS: chunk.marks}

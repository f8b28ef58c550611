"""Columns of equal length, as flat HDF5 and .npz files have them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.tree import Path
from ...protocol.errors import InvalidRequestError, SchemaError, show
from ...protocol.marks import ALONE, END, RESUME, START
from .._agents import has_agents
from .._columns import LEAVE_OUT, Column, common_length, masks_of, read_together
from .._images import scaled
from .._layouts import episodes
from .._layouts import next_observations as after
from .._layouts.bounds import MARK, Bounds, marks_from
from .._layouts.lengths import step_count, unfit
from .._layouts.recognising import Reading, recognise
from .._manifest import MARKS, ExportManifest, arrays_of
from .._names import FLAGS, STORED, Choice, arrive, following, is_flag, own_flags, spelled_flag
from .._selecting import positions
from .._steps import Chunk, Steps

ZARR_ENDS = "meta/episode_ends"
_MARKS: Path = (0,)
_VALID_MARKS = np.array([0, START, RESUME, ALONE, END, START | END, RESUME | END])
_BAD_MARKS = (
    f"{MARKS!r} no longer fits the rows: remove it, and the end flags will tell the episodes"
)


class Rows(NamedTuple):
    columns: dict[Path, Column]
    # None if the rows belong to no episode.
    marks: Column | None
    # The end flags by their meaning, where the last rows of episodes are still steps.
    flags: dict[Path, Column]


def read_table(
    table: dict[str, Column],
    manifest: ExportManifest | None,
    choice: Choice,
    *,
    layout: str = "",
    openings: Column | None = None,
) -> Steps:
    """A caller that knows the `layout` may mark, in `openings`, rows that follow on from none."""
    marks = table.pop(MARKS, None)
    if ZARR_ENDS in table and not manifest:
        table = _without_zarrs_groups(table)
    reading = Reading(alignment=STORED)
    if not manifest:
        reading = recognise(lambda: [table], choice, folder=False)
    facts = reading.layout
    set_aside = (*facts.per_episode, facts.stops, facts.lengths, facts.split_points, facts.terminal)
    rest = {name: column for name, column in table.items() if name not in set_aside}
    columns, skipped = arrive(rest, manifest, choice)
    skipped |= {name: "one row for each episode" for name in facts.per_episode if name in table}
    if not columns:
        others = f", only {show(list(skipped))}" if skipped else ""
        raise InvalidRequestError(
            f"it has no array with a row for each step{others}; pickled objects are never opened, "
            "so save each column as an array, as numpy.savez(path, **columns) does"
        )
    count, warnings = step_count(columns), list(reading.warnings)
    if choice.names is None and (layout or facts.starts or facts.split_points):
        skipped |= (odd := unfit(columns, count))
        columns = {path: column for path, column in columns.items() if column.name not in odd}
    if not (manifest or facts.split_points):
        _check_no_final_row({p: c for p, c in columns.items() if choice.takes(p, c)}, count)
    flags = {}
    if marks is None:
        flags = _end_flags(rest, columns, manifest, choice, warnings)
        if flags:
            count = common_length(flags)
            marks = marks_from(count, flags.values(), openings)
    else:
        if (marks.rows, marks.form) != (common_length(choice.pick(columns)), MARK):
            raise SchemaError(_BAD_MARKS)
        marks = marks.mapped(MARK, _checked_marks)
    rows = _arranged(Rows(columns, marks, flags), table, reading, choice, count)
    foreign = not manifest
    derives = foreign and not choice.flags and reading.alignment != STORED
    derived = after.derived_columns(rows.columns, list(rows.flags)) if derives else {}
    chosen = choice.pick(rows.columns | derived)
    sources = {p: c for p, c in rows.columns.items() if following(p) in derived.keys() & chosen}
    sources = {path: scaled(column, choice.resize) for path, column in sources.items()}
    needed = chosen | masks_of(chosen) | sources
    if rows.marks is not None:
        needed[_MARKS] = rows.marks
        needed |= _for_deriving(rows.marks, rows.flags, chosen) if sources else {}
    count = common_length(needed)
    may_jump = foreign and (rows.flags or (facts.starts and not reading.shifts))
    pairs = after.observation_pairs(rows.columns, count) if may_jump else {}
    pairs = {path: scaled(column, choice.resize) for path, column in pairs.items()}

    def chunks() -> Iterator[Chunk]:
        jumps = after.Jumps(pairs, cut=reading.alignment != STORED)
        for read in read_together(pairs | needed, count):
            size = len(next(iter(read.values())))
            chunk = Chunk(read, read.get(_MARKS, np.full(size, ALONE)))
            jumps.note(chunk)
            if sources:
                chunk = after.with_derived(chunk, list(sources), list(rows.flags))
            if len(chunk.marks):
                yield Chunk({p: chunk.columns[p] for p in chosen | masks_of(chosen)}, chunk.marks)
        if jumps.count and jumps.warning() not in warnings:
            warnings.append(jumps.warning())

    fields = {path: column.check() for path, column in chosen.items()}
    options = manifest.options if manifest else None
    name = layout or ("ReplayHub" if manifest else facts.name)
    return Steps(fields, count, chunks, options, skipped, name, reading.alignment, warnings)


def _without_zarrs_groups(table: Mapping[str, Column]) -> dict[str, Column]:
    """Diffusion policy's buffer is saved in other containers too."""
    return {
        name.removeprefix("meta/" if name == ZARR_ENDS else "data/"): column
        if name == ZARR_ENDS or not name.startswith("meta/")
        else Column.refused(name, None, "is metadata")
        for name, column in table.items()
    }


def _check_no_final_row(columns: Mapping[Path, Column], count: int) -> None:
    longer = [c for path, c in columns.items() if path[0] == "obs" and c.rows == count + 1]
    others = [c for path, c in columns.items() if path[0] != "obs"]
    if longer and others and all(column.rows == count for column in others):
        raise SchemaError(
            f"column {show(others[0].name)} has {count} rows, but {show(longer[0].name)} has "
            f"{count + 1}; if the file is one episode with its final observation, import a "
            f"folder that holds just such files; if one of them is metadata, then {LEAVE_OUT}"
        )


def _arranged(
    rows: Rows, table: Mapping[str, Column], reading: Reading, choice: Choice, count: int
) -> Rows:
    """Applies the layout's facts, and leaves only the episodes that are wanted."""
    (columns, marks, flags), facts = rows, reading.layout
    if facts.split_points and not reading.shifts:
        every = episodes.split_bounds(facts, table, count)
        numbers = range(len(every.starts))
        wanted = numbers if choice.episodes is None else positions(choice.episodes, numbers)
        columns, bounds = episodes.split_steps(facts, table, columns, every, np.array(wanted))
        return Rows(columns, bounds.marks(), {})
    if facts.split_points:
        raise InvalidRequestError(episodes.WHOLE_STEPS)
    if facts.starts or facts.final_row:
        count = (table[facts.first].rows or 0) if facts.first else count
        bounds = episodes.marked_bounds(facts, table, flags.values(), count)
    elif choice.episodes is None:
        return rows
    else:
        bounds = Bounds.scan(marks or marks_from(0, ()))
    bounds = bounds.select(choice.episodes)
    if reading.shifts:
        columns, bounds = episodes.shifted_steps(facts, table, columns, flags, bounds)
        return Rows(columns, bounds.marks(), {})
    columns = {path: bounds.cut(column) for path, column in columns.items()}
    if facts.starts and facts.adds_flags and not flags and reading.alignment != STORED:
        ended = episodes.end_flags(bounds, np.zeros_like(bounds.ended))
        # Each episode would lose its last step for a next observation.
        return Rows(columns | ended, bounds.marks(), ended if choice.wants_next_obs() else {})
    return Rows(columns, bounds.marks(), {path: bounds.cut(flag) for path, flag in flags.items()})


def _end_flags(
    table: Mapping[str, Column],
    columns: Mapping[Path, Column],
    manifest: ExportManifest | None,
    choice: Choice,
    warnings: list[str],
) -> dict[Path, Column]:
    """The columns that end episodes, by their meaning, whether or not they are stored."""
    flags = {path: columns[path] for path in choice.end_flags(columns)}
    taken = {p: column for p, column in columns.items() if choice.takes(p, column)}
    rows = step_count(taken or columns)
    for path, column in flags.items():
        left_out = path not in taken
        in_file, unchecked = table.get(column.name, column), not has_agents(column.form)
        if isinstance(column.form, str) or (
            left_out
            and (column.rows != rows or (path in FLAGS and unchecked and not is_flag(in_file)))
        ):
            # It is refused unless it is left out, and the others alone would join episodes.
            warnings.append(
                f"column {show(column.name)} does not hold a 0 or 1 for each step, "
                "so the file's end flags do not divide its rows into episodes"
            )
            return {}
    if flags:
        common_length(taken | flags)
    if manifest:
        return flags
    return own_flags(flags, {name: c for name, c in table.items() if c.rows == rows})


def _for_deriving(
    marks: Column, flags: Mapping[Path, Column], chosen: Mapping[Path, Column]
) -> dict[Path, Column]:
    needed = {after.MARKS_AHEAD: marks.shifted()}
    needed |= {(after.FLAG, *flag): column for flag, column in flags.items()}
    needed |= {(after.FLAG_AHEAD, *flag): column.shifted() for flag, column in flags.items()}
    shown = {path: c for path, c in chosen.items() if path in FLAGS or spelled_flag(c)}
    return needed | {(after.AHEAD, *path): column.shifted() for path, column in shown.items()}


def _checked_marks(marks: NDArrayAny) -> NDArrayAny:
    if not np.isin(marks, _VALID_MARKS).all():
        raise SchemaError(_BAD_MARKS)
    return marks


def table_chunks(steps: Steps, names: Mapping[Path, str]) -> Iterator[dict[str, Any]]:
    for chunk in steps.chunks():
        yield arrays_of(chunk.columns, steps.fields, names) | {MARKS: chunk.marks}

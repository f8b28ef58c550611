"""Finds a layout's episodes, and turns their rows into steps."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.tree import Path
from ...protocol.errors import InvalidRequestError, SchemaError, show
from ...protocol.marks import RESUME, START
from .._agents import has_agents
from .._columns import LEAVE_OUT, Column, Take
from .._names import ARRIVING, FLAGS, TERMINATED, TRUNCATED, following, is_number, role_of
from .bounds import MARK, Bounds, marks_from, sparse, whole
from .known import Layout

Columns = dict[Path, Column]

WHOLE_STEPS = (
    "it has next observations, so each row is a whole step already: leave out alignment= "
    "(--alignment)"
)
_LAST, _TERMINAL, _DISCOUNT = "is_last", "is_terminal", "discount"
# What else is recorded with an action, or with a reward.
_BESIDE = {"logprob": "action", "action_prob": "action", _DISCOUNT: "reward"}
# A learner's own records, which are no part of an observation.
_RECORDS = ("log_", "log/", "dyn/", "enc/", "dec/", "stepid", "consec", "policy_")


def _number(table: Mapping[str, Column], name: str, rows: int) -> Column | None:
    column = table.get(name)
    return column if column and is_number(column.form) and column.rows == rows else None


def marked_bounds(
    layout: Layout, table: Mapping[str, Column], flags: Iterable[Column], rows: int
) -> Bounds:
    """Without a column that marks first rows, the table starts with one."""
    last, terminal = _number(table, _LAST, rows), _number(table, _TERMINAL, rows)
    ends = [flag for flag in (*flags, last, terminal) if flag and flag.rows == rows]
    first = _number(table, layout.first or "", rows) or _first_rows(layout, table, rows)
    openings = None
    if first:

        def start() -> Take:
            take, at_start = first.open(), True

            def marks(count: int) -> NDArrayAny:
                nonlocal at_start
                found = (take(count).reshape(count) == layout.first_value) * START
                if at_start and not found[0]:
                    found[0] = RESUME
                at_start = False
                return np.asarray(found)

            return marks

        openings = Column(first.name, rows, MARK, start)
    bounds = Bounds.scan(marks_from(rows, ends, openings))
    # Where ends are marked too, an episode without the mark was cut short.
    if last or (ends and not layout.final_row) or (ends and not first and len(bounds.ended) > 1):
        return bounds
    return replace(bounds, ended=np.ones_like(bounds.ended))


def listed_edges(layout: Layout, table: Mapping[str, Column]) -> NDArrayAny | None:
    """Each episode's first row and the number of rows, if `stops` or `lengths` can mean that."""
    given = whole(table[layout.stops or layout.lengths or ""])
    edges = np.append(0, given if layout.stops else given.cumsum())
    fit = (np.diff(edges) >= 0).all() and (np.isfinite(edges) & (edges == np.floor(edges))).all()
    return edges.astype(np.int64) if fit else None


def _first_rows(layout: Layout, table: Mapping[str, Column], rows: int) -> Column | None:
    if not (name := layout.stops or layout.lengths) or name not in table:
        return None
    if (edges := listed_edges(layout, table)) is None or edges[-1] != rows:
        rule = "ascend to" if layout.stops else "add up to"
        raise SchemaError(
            f"{show(name)} is {show(whole(table[name]).tolist())}, but must hold whole numbers "
            f"that {rule} {rows}, the number of steps; {LEAVE_OUT}"
        )
    starts = np.unique(edges)[:-1]
    return sparse(name, rows, starts, np.ones(len(starts), np.uint8))


def end_flags(bounds: Bounds, terminated: NDArrayAny) -> Columns:
    """An episode that ended, but is not known to have terminated, is truncated."""
    return {
        TERMINATED: bounds.at_ends("terminated", bounds.ended & terminated),
        TRUNCATED: bounds.at_ends("truncated", bounds.ended & ~terminated),
    }


def shifted_steps(
    layout: Layout,
    table: Mapping[str, Column],
    columns: Columns,
    flags: Columns,
    bounds: Bounds,
) -> tuple[Columns, Bounds]:
    """Each row but an episode's last becomes a step, with the row after it as its outcome."""
    if any(path[0] in ("next_obs", "next") for path in columns):
        raise InvalidRequestError(WHOLE_STEPS)
    if any(has_agents(columns[path].form) for path in FLAGS if path in columns):
        raise InvalidRequestError(
            "its end flags have an axis of agents, so its rows cannot be shifted: give "
            "alignment='stored' (--alignment stored)"
        )
    bounds = bounds.where(bounds.stops - bounds.starts > 1)
    before, after = bounds.trimmed(tail=1), bounds.trimmed(head=1)
    roles = {path: _role(path, column) for path, column in columns.items()}
    if not {"action", "reward"} & {*roles.values()}:
        raise InvalidRequestError(
            "it has no action or reward to align: name their columns with fields= (--field "
            "action=COLUMN), or give alignment='stored' (--alignment stored)"
        )
    marks = {layout.first, _LAST, _TERMINAL, *(["reset"] if layout.first == "is_first" else [])}
    observed = any(role_of(column.name) == "obs" for column in columns.values())
    steps: Columns = {}
    for path, column in columns.items():
        role = roles[path]
        if path in FLAGS or (path == (column.name,) and column.name in marks):
            continue
        is_flag = column.name in (_LAST, _TERMINAL) or role in ("terminated", "truncated", "done")
        arrives = role in ("action", "reward") and getattr(layout, role) == ARRIVING
        steps[path] = (after if arrives or is_flag else before).cut(column)
        # Dreamer gives each part of an observation a name of its own.
        is_part = not (observed or role or is_flag or column.name.startswith(_RECORDS))
        if (role == "obs" or (is_part and column.name != "id")) and following(path) not in columns:
            steps[following(path)] = after.cut(column)
    ended = end_flags(before, _terminated(table, flags, bounds))
    if (done := ("done",)) in columns and TERMINATED not in columns:
        # The caller, or the buffer, wants the one flag under this name.
        return steps | {done: after.cut(columns[done])}, before
    return steps | ended, before


def _role(path: Path, column: Column) -> str | None:
    """By the name under which it arrives, or else by the file's."""
    arriving = path[0] if path[0] in ("obs", "action", "reward") else None
    return str(arriving or role_of(column.name) or _BESIDE.get(column.name, "")) or None


def _terminated(table: Mapping[str, Column], flags: Columns, bounds: Bounds) -> NDArrayAny:
    def at_end(column: Column) -> NDArrayAny:
        return whole(bounds.last_rows().cut(column)).astype(np.bool_)

    if terminal := _number(table, _TERMINAL, bounds.rows):
        return at_end(terminal)
    flag = flags.get(TERMINATED) or flags.get(("done",))
    # A `done` is also true at a time limit, where the discount is not zero.
    is_exact = flag and role_of(flag.name) != "done"
    if (discount := _number(table, _DISCOUNT, bounds.rows)) and not is_exact:
        return ~at_end(discount)
    return at_end(flag) if flag else np.zeros(len(bounds.ended), np.bool_)


def split_bounds(layout: Layout, table: Mapping[str, Column], rows: int) -> Bounds:
    name = layout.split_points or ""
    edges = np.concatenate([[0], whole(table[name]), [rows]])
    if not ((np.diff(edges) >= 0).all() and (edges == np.floor(edges)).all()):
        raise SchemaError(
            f"{show(name)} is {show(edges[1:-1].tolist())}, but must hold ascending whole numbers "
            f"from 0 to {rows}, the number of steps"
        )
    edges, count = edges.astype(np.int64), len(edges) - 1
    return Bounds(rows, edges[:-1], edges[1:], np.full(count, START), np.ones(count, np.bool_))


def split_steps(
    layout: Layout,
    table: Mapping[str, Column],
    columns: Columns,
    every: Bounds,
    numbers: NDArrayAny,
) -> tuple[Columns, Bounds]:
    """The episodes with these numbers, whose observations have one more row each."""
    numbers = numbers[(every.starts < every.stops)[numbers]]
    bounds = every.where(numbers)
    longer = replace(
        bounds,
        rows=every.rows + len(every.starts),
        starts=bounds.starts + numbers,
        stops=bounds.stops + numbers + 1,
    )
    steps = {}
    for path, column in columns.items():
        if role_of(column.name) == "obs" or column.rows == longer.rows:
            steps[path] = longer.trimmed(tail=1).cut(column)
            steps[following(path)] = longer.trimmed(head=1).cut(column)
        else:
            steps[path] = bounds.cut(column)
    return steps | end_flags(bounds, whole(table[layout.terminal or ""])[numbers] != 0), bounds

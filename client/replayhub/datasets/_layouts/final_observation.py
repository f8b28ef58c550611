"""Next observations for an episode that lacks its final one. They are derived only on request."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.tree import Path
from .._agents import has_agents
from .._columns import Column, Take
from .._names import DONE, FLAGS, TERMINATED, TRUNCATED, Choice, is_number, spelled_flag
from .bounds import Bounds, marks_from, sparse, whole


def is_needed(columns: Mapping[Path, Column], count: int, choice: Choice) -> bool:
    # Flags that `roles` name would be lost with an episode's last row.
    if choice.flags or not choice.wants_next_obs():
        return False
    if any(p[0] == "next_obs" or (p in FLAGS and has_agents(c.form)) for p, c in columns.items()):
        return False
    return any(path[0] == "obs" and column.rows == count for path, column in columns.items())


def with_final_observation(
    columns: Mapping[Path, Column], count: int
) -> tuple[dict[Path, Column], int]:
    """Gives the observations one row more than there are steps, and the number of those.

    An episode that terminated repeats its last one, which no target uses. Any other loses a step.
    """
    states = [path for path, c in columns.items() if path[0] == "obs" and c.rows == count]
    usable = {p: c for p, c in columns.items() if c.rows == count and is_number(c.form)}
    # By their meaning, which a column keeps when it arrives under another name.
    flags = {spelled_flag(column): column for column in usable.values()}
    flags |= {path: usable[path] for path in FLAGS if path in usable}
    last = {path: bool(whole(flag)[-1]) for path, flag in flags.items() if path}
    if last.get(TERMINATED, last.get(DONE) and not last.get(TRUNCATED)):
        return {**columns, **{path: _repeating_last(columns[path]) for path in states}}, count
    shorter = {p: c if p in states else _without_last(c) for p, c in columns.items()}
    if TRUNCATED in usable and count > 1:
        shorter[TRUNCATED] = replace(
            sparse("", count - 1, np.array([count - 2]), np.array([True])),
            name=usable[TRUNCATED].name,
        )
    return shorter, count - 1


def _without_last(column: Column) -> Column:
    if not column.rows:
        return column
    return Bounds.scan(marks_from(column.rows, ())).trimmed(tail=1).cut(column)


def _repeating_last(column: Column) -> Column:
    rows = column.rows or 0

    def start() -> Take:
        take, left, last = column.open(), rows, np.empty(0)

        def padded(count: int) -> NDArrayAny:
            nonlocal left, last
            if not left:
                return last
            real = take(min(count, left))
            left, last = left - len(real), real[-1:]
            return real if len(real) == count else np.concatenate([real, last])

        return padded

    return replace(column, rows=rows + 1, open=start)

"""Columns that do not have one row for each step."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ...protocol.data.tree import Path
from .._columns import Column
from .._names import following, role_of

OTHER_LENGTH = "not one row for each step"
# These are refused, not skipped, if their length fits nothing.
_STATES = ("obs", "infos")
_ESSENTIAL = ("obs", "next_obs", "action", "reward", "terminated", "truncated", "done")


def step_count(columns: Mapping[Path, Column]) -> int:
    """The lengths of known columns are the most likely to be the number of steps."""
    usable = {path: c for path, c in columns.items() if not isinstance(c.form, str)} or columns
    for keys in (("action",), ("reward",), _ESSENTIAL[1:]):
        for path, column in usable.items():
            if path[0] in keys or role_of(column.name) in keys:
                return column.rows or 0
    states = [column.rows or 0 for path, column in usable.items() if path[0] in _STATES]
    others = Counter(c.rows or 0 for path, c in usable.items() if path[0] not in _STATES)
    near = [rows for rows in others if not states or min(states) - rows in (0, 1)]
    if len(near) == 2 and abs(near[0] - near[1]) == 1:
        return min(near)
    return max(near, key=lambda rows: (others[rows], rows)) if near else min(states, default=0)


def is_essential(path: Path, column: Column) -> bool:
    return path[0] in _ESSENTIAL or role_of(column.name) is not None


def unfit(columns: Mapping[Path, Column], count: int) -> dict[str, str]:
    """What a known layout may hold beside its steps, by name, and why it cannot be stored."""
    return {
        column.name: "neither numbers nor text" if isinstance(column.form, str) else OTHER_LENGTH
        for path, column in columns.items()
        if not is_essential(path, column) and (column.rows != count or isinstance(column.form, str))
    }


def with_final_states(columns: Mapping[Path, Column], count: int) -> dict[Path, Column]:
    """In one episode, a row more than there are steps is for the state that it ends in."""
    keys, split = {path[0] for path in columns}, dict(columns)
    for path, column in columns.items():
        is_state = path[0] in _STATES or role_of(column.name) == "obs"
        may_be = is_state or not is_essential(path, column)
        if column.rows == count + 1 and may_be and following(path)[0] not in keys:
            split[path] = replace(column, rows=count)
            split[following(path)] = replace(column.shifted(), rows=count, follows=path)
    return split

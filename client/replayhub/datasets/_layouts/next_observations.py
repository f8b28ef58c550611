"""A flat table's next observations: derived where it has none, and checked where it has."""

from collections.abc import Mapping

import numpy as np

from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.tree import Path
from ...protocol.errors import counted
from ...protocol.marks import END, OPENS, START
from .._agents import has_agents
from .._columns import Column, differing_rows
from .._names import DONE, FLAGS, TERMINATED, TRUNCATED, ends, following
from .._steps import Chunk

# Keys for what is read beside the fields. No field's path starts with a number.
# Before a flag's path: this row's and the next row's. Before a field's: the next row's.
FLAG, FLAG_AHEAD, AHEAD = 1, 2, 3
MARKS_AHEAD: Path = (4,)


def derived_columns(columns: Mapping[Path, Column], flags: list[Path]) -> dict[Path, Column]:
    """Only where the flags say which rows follow on, and how each episode ended."""
    usual = flags and all(flag in FLAGS for flag in flags)
    usual = usual and not any(has_agents(columns[f].form) for f in FLAGS if f in columns)
    if not usual or any(path[0] in ("next_obs", "next") for path in columns):
        return {}
    return {following(path): c.shifted() for path, c in columns.items() if path[0] == "obs"}


def with_derived(chunk: Chunk, sources: list[Path], flags: list[Path]) -> Chunk:
    """The next row is another episode's wherever one ends, so it cannot be the next observation.

    A terminated row repeats its own, which no target uses. Any other last row is dropped.
    """
    read, count, ahead = chunk.columns, len(chunk.marks), chunk.columns[MARKS_AHEAD]
    last = ahead & OPENS != 0

    def any_of(row: int, *some: Path) -> NDArrayAny:
        return ends(read, [(row, *flag) for flag in some if flag in flags], count)

    def terminal(row: int) -> NDArrayAny:
        if TERMINATED in flags:
            return any_of(row, TERMINATED)
        return any_of(row, DONE) & ~any_of(row, TRUNCATED)

    terminated = terminal(FLAG)
    for path in sources:
        after = read[following(path)] = read[following(path)].copy()
        after[terminated] = read[path][terminated]

    now_last = ~last & (ahead & END != 0) & ~terminal(FLAG_AHEAD)
    chunk.marks[now_last] |= END
    # It takes over the flags of the row that goes, under whatever names they arrive.
    for path in [key[1:] for key in read if key[0] == AHEAD]:
        read[path] = read[path].copy()
        read[path][now_last] = read[AHEAD, *path][now_last]
    if TRUNCATED in read:
        read[TRUNCATED] = read[TRUNCATED] | now_last
    return chunk.rows(terminated | ~last)


def observation_pairs(columns: Mapping[Path, Column], rows: int) -> dict[Path, Column]:
    """The observations that can be compared with their next ones, and those too."""
    pairs: dict[Path, Column] = {}
    for path, column in columns.items():
        after = columns.get(following(path)) if path[0] == "obs" else None
        comparable = after and (after.form, after.rows, column.rows) == (column.form, rows, rows)
        if after and comparable and not isinstance(column.form, str):
            pairs |= {path: column, following(path): after}
    return pairs


class Jumps:
    """Finds the rows of an episode whose observation is not the next one of the row before."""

    def __init__(self, pairs: Mapping[Path, Column], *, cut: bool) -> None:
        self._paths, self._cut = [path for path in pairs if path[0] == "obs"], cut
        self._expected: dict[Path, NDArrayAny] = {}
        self.count = 0

    def note(self, chunk: Chunk) -> None:
        jumps = np.zeros(len(chunk.marks), np.bool_)
        for path in self._paths:
            now, after = chunk.columns[path], chunk.columns[following(path)]
            jumps[1:] |= differing_rows(now[1:], after[:-1])
            jumps[:1] |= differing_rows(now[:1], self._expected.get(path, now[:1]))
            self._expected[path] = after[-1:].copy()
        jumps &= chunk.marks & OPENS == 0
        self.count += int(np.count_nonzero(jumps))
        if self._cut:
            chunk.marks[jumps] |= START

    def warning(self) -> str:
        outcome = "n-step returns and windows will join unrelated steps there"
        if self._cut:
            outcome = (
                "the episodes are cut there, unless you give alignment='stored' "
                "(--alignment stored)"
            )
        return (
            f"in at least {counted(self.count, 'step')} of the file, next_obs is not the obs of "
            f"the row after, and there is no end flag, as if its rows were shuffled or it "
            f"lacked time-outs; {outcome}"
        )

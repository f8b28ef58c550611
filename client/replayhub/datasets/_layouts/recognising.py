"""Which layout a file has, and so how its rows are read."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from ...protocol.data.ragged import TEXT_TYPES
from ...protocol.marks import START
from .._columns import Column, read_together
from .._names import ARRIVING, LEAVING, STORED, Choice, is_flag, role_of
from .episodes import listed_edges, marked_bounds
from .known import LAYOUTS, MARKED, PLAIN, RLDS, Layout

Table = Mapping[str, Column]
# A role, and the alignment under which its unused rows are all zeros.
_Zeros = set[tuple[str, str]]
_OPTION = "alignment='{0}' (--alignment {0})"
_MARKED_WARNING = (
    "'is_first' marks the file's episodes, but their first rows hold actions or rewards, so each "
    f"row is read as a step: give {_OPTION.format(ARRIVING)} if a row's action and reward led to "
    "its observation, or 'leaving' to confirm"
)


@dataclass(frozen=True)
class Reading:
    """A layout, with the facts that `alignment` overrides."""

    layout: Layout = PLAIN
    alignment: str = LEAVING
    warnings: tuple[str, ...] = ()
    folder: bool = False

    @property
    def has_marks(self) -> bool:
        """Whether a group's or a file's own columns divide it into episodes."""
        return self.layout.final_row or (self.folder and self.layout.starts is not None)

    @property
    def shifts(self) -> bool:
        return self.layout.final_row and self.alignment != STORED


def recognise(tables: Callable[[], Iterable[Table]], choice: Choice, *, folder: bool) -> Reading:
    """`tables` gives the file's only table, or one for each of its groups or files."""
    return replace(_reading(tables, choice, folder=folder), folder=folder)


def _reading(tables: Callable[[], Iterable[Table]], choice: Choice, *, folder: bool) -> Reading:
    first = next(filter(None, tables()), {})
    candidates = [layout for layout in LAYOUTS if layout.matches(first)]
    if choice.names is not None:
        # An array that is left out is no reason to refuse.
        candidates = [layout for layout in candidates if _adds_up(layout, first)]
    # Before `tables` goes on to another file, and closes this one.
    is_marked = MARKED.matches(first) and is_flag(first[MARKED.first or ""])
    layout, doubt = _best(candidates, tables)
    asked = choice.alignment
    if asked == ARRIVING:
        marked = (c for c in candidates if c.starts and c.first != "reset")
        layout = next(marked, PLAIN) if layout is PLAIN else layout
        action = LEAVING if layout.action_always_leaves else ARRIVING
        return Reading(replace(layout, final_row=True, action=action, reward=ARRIVING), asked)
    if layout is PLAIN and is_marked:
        roles = set(map(role_of, first))
        is_clear = asked or "next_obs" in roles or not roles & {"action", "reward"}
        return Reading(MARKED, asked or LEAVING, () if is_clear else (_MARKED_WARNING,))
    if not (layout.shifts or folder or (layout.first and asked == STORED)):
        warning = (
            f"the file looks like one of {layout.name}, where a row's action and reward led to its "
            f"observation, but it is read as it is: give {_OPTION.format(ARRIVING)} to shift them, "
            "or 'stored' to confirm"
        )
        return Reading(PLAIN, asked or LEAVING, () if asked else (warning,))
    if asked:
        return Reading(replace(layout, action=LEAVING, reward=LEAVING), asked)
    warning = _shift_warning(layout, doubt=doubt) if layout.final_row else layout.warning
    # Open X-Embodiment's sets have their only reward in the row that RLDS calls invalid.
    if (
        doubt
        and layout.reward == LEAVING
        and ("reward", LEAVING) not in (_zeros(layout, tables) or ())
    ):
        warning = (
            "the episodes' last rows hold rewards, which are lost, since in RLDS's layout a last "
            f"row gives only the final observation: give {_OPTION.format(STORED)} if every row is "
            "a step, as in Open X-Embodiment, 'arriving' if a row's action and reward led to its "
            "observation, or 'leaving' to confirm"
        )
    return Reading(layout, layout.reward, (warning,) if warning else ())


def _adds_up(layout: Layout, table: Table) -> bool:
    if not (layout.stops or layout.lengths):
        return True
    edges = listed_edges(layout, table)
    return edges is not None and edges[-1] in {column.rows for column in table.values()}


def _best(candidates: list[Layout], tables: Callable[[], Iterable[Table]]) -> tuple[Layout, bool]:
    """Also whether the data leaves that in doubt."""
    if not candidates or candidates[0].certain:
        return next(iter(candidates), PLAIN), False
    rivals = [c for c in candidates if not c.certain and c.first == candidates[0].first]
    zeros = _zeros(rivals[0], tables)

    def unused(layout: Layout) -> _Zeros:
        return {("action", layout.action), ("reward", layout.reward)}

    if zeros is not None:
        if fitting := [layout for layout in rivals if unused(layout) <= zeros]:
            return fitting[0], len({layout.name for layout in fitting}) > 1
        # RLDS allows any values in a last row, and its names leave no doubt about the episodes.
        if named := [layout for layout in rivals if layout.name == RLDS.name]:
            arrives = ("action", ARRIVING) in zeros and ("action", LEAVING) not in zeros
            return rivals[0] if arrives else named[0], True
    return _best([c for c in candidates if c not in rivals], tables)


def _zeros(layout: Layout, tables: Callable[[], Iterable[Table]]) -> _Zeros | None:
    """None if the marks are no marks, or there is nothing to align."""
    zeros = {(role, side) for role in ("action", "reward") for side in (ARRIVING, LEAVING)}
    seen = False
    for table in tables():
        if not table or not layout.matches(table):
            continue
        numbers = {n: c for n, c in table.items() if c.rows and _is_numeric(c)}
        columns = [(r, c) for n, c in numbers.items() if (r := role_of(n)) in ("action", "reward")]
        if not columns:
            continue
        if layout.first and layout.first_value and not is_flag(table[layout.first]):
            return None
        flags = [c for n, c in numbers.items() if role_of(n) in ("terminated", "truncated", "done")]
        bounds = marked_bounds(layout, table, filter(is_flag, flags), columns[0][1].rows or 0)
        edges = {
            ARRIVING: bounds.where(bounds.opens == START).first_rows(),
            LEAVING: bounds.where(bounds.ended).last_rows(),
        }
        seen |= bool(len(edges[ARRIVING].starts)) or (
            layout.first == "is_first" and "is_last" in table
        )
        for role, column in columns:
            for side, rows in edges.items():
                fits = (role, side) in zeros and column.rows == bounds.rows
                if fits and not _is_zero(rows.cut(column)):
                    zeros.remove((role, side))
    return zeros if seen else None


def _is_numeric(column: Column) -> bool:
    form = column.form
    return not isinstance(form, str) and None not in form.shape and form.dtype not in TEXT_TYPES


def _is_zero(column: Column) -> bool:
    """NaN is another way to write that there is no value."""
    chunks = read_together({0: column}, column.rows or 0)
    return all(((chunk[0] == 0) | (chunk[0] != chunk[0])).all() for chunk in chunks)


def _shift_warning(layout: Layout, *, doubt: bool) -> str:
    moved = [role for role in ("action", "reward") if getattr(layout, role) == ARRIVING]
    how = "an episode's last row gives only its final observation"
    if moved:
        how = f"each step takes its {' and '.join(moved)} from the row after its observation"
    stored = f"{_OPTION.format(STORED)} keeps every row as it is"
    if doubt:
        return (
            "the data does not tell whether a row's action and reward follow its observation or "
            f"led to it; it is read as {layout.name}'s layout, so {how}: give alignment='leaving' "
            f"or 'arriving' to settle it; {stored}"
        )
    return f"the file has {layout.name}'s layout, so {how}; {stored}"

"""The layouts that an import knows, each as a few facts about what its writer stores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .._columns import Column
from .._names import ARRIVING, LEAVING, is_number, role_of


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    # Entries by which it is recognised, beside those that mark its episodes.
    has: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()

    # A column that has `first_value` in each episode's first row, and only there.
    first: str | None = None
    first_value: int = 1
    # In its place, an array with the row before which each episode stops, or with their lengths.
    stops: str | None = None
    lengths: str | None = None
    # An array of the steps at which all episodes but the first begin. Observations then have a
    # row more for each episode.
    split_points: str | None = None
    # Arrays with a row for each episode. `terminal` is the one that says which terminated.
    per_episode: tuple[str, ...] = ()
    terminal: str | None = None

    # Whether a single file without end flags gets them, with every episode truncated.
    adds_flags: bool = True
    # Whether an episode has a row for its final observation.
    final_row: bool = False
    action: str = LEAVING
    reward: str = LEAVING
    # The writer never stores an arriving action, so `alignment` speaks only of the rest.
    action_always_leaves: bool = False
    # Whether the entries settle it. Otherwise its unused actions and rewards must be zeros.
    certain: bool = True
    # Whether an import shifts a single file's rows unasked. Otherwise it only warns.
    shifts: bool = True
    # Said by an import that was given no `alignment`.
    warning: str = ""

    @property
    def starts(self) -> str | None:
        """The entry that tells each episode's first row, where all columns have the same rows."""
        return self.first or self.stops or self.lengths

    def matches(self, table: Mapping[str, Column]) -> bool:
        needed = {*self.has, self.starts, self.split_points, self.terminal} - {None}
        if not needed <= table.keys() or table.keys() & self.lacks:
            return False
        if self.split_points and self.terminal:
            points, terminal = table[self.split_points], table[self.terminal]
            numbers = is_number(points.form) and is_number(terminal.form)
            return numbers and (points.rows or 0) + 1 == terminal.rows
        if self.starts and not is_number(table[self.starts].form):
            return False
        if self.starts and not self.first:
            # With a row for each step, it is a flag.
            most = max(column.rows or 0 for column in table.values())
            return (table[self.starts].rows or 0) < most
        roles = [(role_of(name), column.rows) for name, column in table.items()]
        if self.final_row and any(role == "next_obs" for role, _ in roles):
            return False
        lengths = {rows for role, rows in roles if role in ("obs", "action")}
        return not self.first or lengths <= {table[self.first].rows}


PLAIN = Layout(name="plain")
# Dreamer's and RLDS's names mark the episodes, but the rows fit neither's alignment.
MARKED = replace(PLAIN, first="is_first", adds_flags=False)
_DREAMER = Layout(
    name="Dreamer",
    first="is_first",
    final_row=True,
    action=ARRIVING,
    reward=ARRIVING,
    certain=False,
)
_DREAMER_3 = replace(
    _DREAMER, name="DreamerV3", has=("is_last",), action=LEAVING, action_always_leaves=True
)
RLDS = Layout(name="RLDS", has=("is_last",), first="is_first", final_row=True, certain=False)
_D3RLPY = Layout(
    name="d3rlpy 0.x",
    has=("create_mask",),
    lacks=("version",),
    action_always_leaves=True,
    warning="the file is from d3rlpy 0.x, whose own reader gives each step the next row's reward, "
    "but many such files hold it in the step's own row, and so it is read: give "
    "alignment='arriving' (--alignment arriving) for the next row's, or 'leaving' to confirm",
)

# The first that fits is taken.
LAYOUTS = (
    replace(_DREAMER_3, has=("is_last", "stepid"), certain=True),
    replace(_DREAMER_3, has=("is_last", "id", "reset"), certain=True),
    _DREAMER,
    RLDS,
    replace(RLDS, has=("is_terminal",)),
    _DREAMER_3,
    replace(_DREAMER, first="reset", lacks=("is_first",)),
    replace(_DREAMER, name="dm_env", first="step_type", first_value=0, shifts=False),
    # The first Dreamer, DrQ-v2 and ExORL write a file for each episode, and mark nothing.
    replace(_DREAMER, first=None, has=("discount",), lacks=("is_first", "reset"), shifts=False),
    Layout(name="Stable Baselines", first="episode_starts", per_episode=("episode_returns",)),
    Layout(name="diffusion policy", stops="episode_ends"),
    Layout(name="DPPO", lengths="traj_lengths"),
    Layout(name="imitation", has=("obs", "acts"), split_points="indices", terminal="terminal"),
    _D3RLPY,
    replace(_D3RLPY, has=("discrete_action",)),
)

"""Which of a file's columns arrive, and under which names."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..protocol.data.agents import agents_ended, by_agent
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.fields import Field, is_variable
from ..protocol.data.tree import Path, dotted
from ..protocol.errors import InvalidRequestError, SchemaError, show, suggest
from ._agents import has_agents, why_no_agents
from ._columns import LEAVE_OUT, Column, Take, read_together
from ._images import resized
from ._manifest import POSITION, ExportManifest
from ._selecting import Wanted, wanted_episodes

Name = str | Path
Fields = Iterable[Name] | Mapping[str, Name]

# Without case and separators.
_SPELLINGS = {
    "obs": "obs observation observations",
    "action": "action actions act acts",
    "reward": "reward rewards rew rews",
    "next_obs": "nextobs nextobservation nextobservations obsnext newobs obs2 obstp1",
    "terminated": "terminated terminateds terminal terminals termination terminations",
    "truncated": "truncated truncateds truncation truncations timeout timeouts",
    "done": "done dones episodeterminals",
}
_ROLES = {spelling: role for role, known in _SPELLINGS.items() for spelling in known.split()}
# Beside observations, these are the simulator's state.
_STATES = {"state": "obs", "states": "obs", "nextstate": "next_obs", "nextstates": "next_obs"}

FLAGS: tuple[Path, ...] = ("terminated",), ("truncated",), ("done",)
TERMINATED, TRUNCATED, DONE = FLAGS
REWARD: Path = ("reward",)

ALIGNMENTS = LEAVING, ARRIVING, STORED = "leaving", "arriving", "stored"
_LONGEST_SIDE = 8192
METADATA = "metadata"


def bare(key: object) -> str:
    return re.sub(r"[-_ ]", "", str(key)).lower()


def is_known(key: object) -> bool:
    return bare(key) in _ROLES or bare(key) in _STATES


def role_of(name: str) -> str | None:
    """What the file's name for a column, or for the group that it lies in, says that it is."""
    return _ROLES.get(bare(name.partition("/")[0]))


def is_number(form: Field | str | None) -> bool:
    """Whether it can be a reward or an end flag."""
    return isinstance(form, Field) and not is_variable(form) and form.shape in ((), (1,))


def spelled_flag(column: Column) -> Path | None:
    """The end flag that a column is by the file's name for it, whatever name it arrives under."""
    role = (_ROLES.get(bare(column.name), ""),)
    return role if role in FLAGS and is_number(column.form) else None


def following(path: Path) -> Path:
    return (f"next_{path[0]}", *path[1:])


@dataclass(frozen=True)
class Choice:
    """What the caller and the buffer ask of a file's columns."""

    names: tuple[Name, ...] | None = None
    renames: Mapping[str, Name] = field(default_factory=dict)
    # The keys that the buffer already uses. Columns with these names keep them.
    keep: frozenset[str] = frozenset()
    # The end flags that the buffer's `roles` name, unless the name means that anyway.
    flags: tuple[Name, ...] = ()
    episodes: Wanted = None
    resize: tuple[int, int] | None = None
    alignment: str | None = None
    # The keys of the buffer's schema, if it has one.
    schema: frozenset[str] = frozenset()

    def with_options(self, episodes: Any, resize: Any, alignment: Any) -> "Choice":
        if alignment is not None and not (isinstance(alignment, str) and alignment in ALIGNMENTS):
            raise InvalidRequestError(
                f"alignment is {show(alignment)}, but must be 'leaving', 'arriving' or 'stored'"
            )
        if resize is not None:
            sides = resize if isinstance(resize, tuple | list) else ()
            whole = all(isinstance(n, int | np.integer) and n is not True for n in sides)
            if len(sides) != 2 or not whole or not all(0 < n <= _LONGEST_SIDE for n in sides):
                raise InvalidRequestError(
                    f"resize is {show(resize)}, but must be (height, width), "
                    f"each from 1 to {_LONGEST_SIDE:,}"
                )
            resize = int(sides[0]), int(sides[1])
        return replace(self, episodes=wanted_episodes(episodes), resize=resize, alignment=alignment)

    @classmethod
    def of(cls, fields: Fields | None, keys: Iterable[str], roles: Mapping[str, Any]) -> "Choice":
        schema, following = frozenset(keys), roles.get("next") or ()
        named = [roles.get("reward"), *([following] if isinstance(following, str) else following)]
        flags = tuple(_name(roles[role]) for role in ("terminated", "truncated") if roles.get(role))
        keep = frozenset([*schema, *(_spelled(n).split(".")[0] for n in (*named, *flags) if n)])
        usual = {"terminated": ("terminated", "done"), "truncated": ("truncated",)}
        unusual = [r for r in usual if roles.get(r) and _spelled(roles[r]) not in usual[r]]
        flags = tuple(_name(roles[role]) for role in unusual)
        if fields is None:
            return cls(None, {}, keep, flags, schema=schema)
        names = (
            tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else ()
        )
        pairs = fields.items() if isinstance(fields, Mapping) else ()
        renames = {name: column for name, column in pairs if name != column}
        if not names or not all(isinstance(n, str | tuple) for n in (*names, *renames.values())):
            raise InvalidRequestError(
                f"fields is {show(fields)}, but must be a list of one or more names, "
                "or a dict from new names to the file's"
            )
        return cls(names, renames, keep, flags, schema=schema)

    def pick(self, columns: Mapping[Path, Column]) -> dict[Path, Column]:
        if self.names is None:
            return resized(columns, self.resize)
        chosen = {path for name in self.names for path in _find(columns, name)}
        return resized({p: column for p, column in columns.items() if p in chosen}, self.resize)

    def takes(self, path: Path, column: Column) -> bool:
        """Whether a name asks for the column, by either of its own."""
        spelled = tuple(column.name.split("/"))
        return self.names is None or any(_depth(path, n) or _depth(spelled, n) for n in self.names)

    def wants_next_obs(self) -> bool:
        """Whether `fields`, or else the buffer's schema, asks for it."""
        names = self.keep if self.names is None else self.names
        return self.alignment != STORED and any(
            _spelled(name).split(".")[0] == "next_obs" for name in names
        )

    def end_flags(self, columns: Mapping[Path, Column]) -> list[Path]:
        named = [_spelled(name) for name in self.flags]
        # TorchRL ends an episode with the flags under `next`.
        others = [
            path
            for path, column in columns.items()
            if dotted(path) in named or (path[0] == "next" and path[1:] in FLAGS)
            if is_number(column.form)
        ]
        return list(dict.fromkeys([*(path for path in columns if path in FLAGS), *others]))


def own_flags(arriving: Mapping[Path, Column], table: Mapping[str, Column]) -> dict[Path, Column]:
    """Adds to the flags that arrive as such those that were renamed, or keep the file's name."""
    flags = dict(arriving)
    # A file's `terminals` may arrive as `done`, but do not mean either ending for that.
    if DONE in flags and (role := spelled_flag(flags[DONE])):
        flags.setdefault(role, flags.pop(DONE))
    settled = set(map(spelled_flag, flags.values()))
    settled |= flags.keys()
    for column in table.values():
        role = spelled_flag(column)
        if role and role not in settled and is_flag(column):
            # Of two spellings that are both left out, either ends an episode.
            flags[role] = _either(flags[role], column) if role in flags else column
    return flags


def _either(flag: Column, other: Column) -> Column:
    def start() -> Take:
        take, take_other = flag.open(), other.open()
        return lambda count: np.logical_or(take(count).ravel(), take_other(count).ravel())

    return replace(flag, form=Field("bool"), open=start)


def is_flag(column: Column) -> bool:
    """A column may have been renamed just because it is no flag, such as a `timeout` in seconds."""
    chunks = read_together({0: column}, column.rows or 0)
    return is_number(column.form) and all(np.isin(chunk[0], (0, 1)).all() for chunk in chunks)


def _name(name: Any) -> Name:
    return name if isinstance(name, str) else tuple(name)


def _spelled(name: Any) -> str:
    return name.replace("/", ".") if isinstance(name, str) else dotted(tuple(name))


def _depth(path: Path, name: Name) -> int:
    """How many of the path's keys make up this name; 0 if it is not under it."""
    ends = range(1, len(path) + 1)
    if not isinstance(name, str):
        return len(name) if path[: len(name)] == name else 0
    return next((end for end in ends if dotted(path[:end]) in (name, _spelled(name))), 0)


def _find(columns: Mapping[Path, Column], name: Name) -> list[Path]:
    """By the name under which they arrive, or else by the file's."""
    found = [path for path in columns if _depth(path, name)]
    if not found:
        spelled = [path for path, c in columns.items() if _depth(tuple(c.name.split("/")), name)]
        # A derived next_obs has the name of the array that it comes from.
        found = [path for path in spelled if path not in map(following, spelled)]
    if not found:
        raise SchemaError(
            f"there is no column {show(name)}{suggest(_spelled(name), map(dotted, columns))}"
        )
    return found


def arrive(
    table: Mapping[str, Column],
    manifest: ExportManifest | None,
    choice: Choice,
    *,
    one_episode: bool = False,
) -> tuple[dict[Path, Column], dict[str, str]]:
    """The columns by the paths that they will have, and what is skipped, with the reason."""
    rest, skipped = dict(table), {}
    columns = manifest.claim(rest) if manifest else {}
    for name, column in rest.items():
        path = _path(name)
        if column.rows is not None and bare(path[0]) != "metadata":
            columns[path] = column
        elif len(path) == 1 and bare(name) in _ROLES and choice.names is None:
            raise SchemaError(
                f"column {show(name)} is a scalar or a pickled object, "
                f"but must be an array with a row for each step; {LEAVE_OUT}"
            )
        else:
            skipped[name] = METADATA
    renamed = {}
    for new, old in choice.renames.items():
        if _is_derived(new, old, choice) and not any(_depth(path, old) for path in columns):
            continue
        for path in _find(columns, old):
            renamed[(*new.split("."), *path[_depth(path, old) or len(path) :])] = path
    taken = {path[0] for path in renamed}
    others = {p: c for p, c in columns.items() if p not in renamed.values()}
    keys = {path[0]: path[0] for path in others} if manifest else _keys(others, taken, choice)
    arrived = {(keys[p[0]], *p[1:]): c for p, c in others.items() if p[0] in keys}
    arrived = {path: column for path, column in arrived.items() if path[0] not in taken}
    arrived |= {new: columns[old] for new, old in renamed.items()}
    return (arrived if manifest else _with_usual_forms(arrived, choice, one_episode)), skipped


def _is_derived(new: str, old: Name, choice: Choice) -> bool:
    """Beside obs=image, next_obs=next_image names what the import derives after renaming."""
    source = choice.renames.get(new.removeprefix("next_"))
    return new.startswith("next_") and isinstance(source, str) and old == f"next_{source}"


def _path(name: str) -> Path:
    top, *keys = name.split("/")
    return (top, *(int(k[len(POSITION) :]) if _is_position(k) else k for k in keys))


def _is_position(key: str) -> bool:
    return bool(re.fullmatch(f"{POSITION}(0|[1-9][0-9]{{0,3}})", key))


def _keys(
    columns: Collection[Path], taken: Collection[str | int], choice: Choice
) -> dict[str | int, str | int]:
    """The new name of each top-level key. Of rivals for one name, only the chosen one is there."""
    present = dict.fromkeys(path[0] for path in columns)
    observed = "obs" in taken or any(_ROLES.get(bare(key)) == "obs" for key in present)
    roles = _ROLES if observed else _ROLES | _STATES
    rivals: dict[str | int, list[str | int]] = {}
    for key in present:
        rivals.setdefault(key if key in choice.keep else roles.get(bare(key), key), []).append(key)
    asked = {_spelled(name).split(".")[0] for name in choice.names or ()}
    keys = {}
    for role, group in rivals.items():
        chosen = [key for key in group if key in asked] or group
        if len(chosen) == 1:
            keys[chosen[0]] = role
        elif role not in taken and (not asked or asked & {role, *group}):
            raise SchemaError(
                f"columns {show(chosen[0])} and {show(chosen[1])} would both arrive as {role!r}; "
                "name the columns that you want with fields= (--field)"
            )
    return keys


def _with_usual_forms(
    columns: dict[Path, Column], choice: Choice, one_episode: bool
) -> dict[Path, Column]:
    """Flags become bools, and lose their last axis along with the reward."""
    flags = {path: columns[path] for path in FLAGS if path in columns}
    doubt = None
    if several := {path for path, flag in flags.items() if has_agents(flag.form)}:
        others = (column for path, column in columns.items() if path not in flags)
        doubt = why_no_agents(flags, others, one_episode=one_episode)
        if DONE in several and TERMINATED in flags.keys() - several:
            doubt = "the file also has one that terminates them all"
    columns |= {path: _as_flag(flag, doubt) for path, flag in flags.items()}
    reward = columns.get(REWARD)
    if reward and is_number(reward.form):
        columns[REWARD] = reward.mapped(Field(reward.check().dtype), np.ravel)
    if DONE in columns and "done" not in choice.keep and DONE[0] not in choice.renames:
        # `done` is either ending, so it stands in for the flag that is missing.
        if TERMINATED not in columns:
            columns[TERMINATED] = _unless(columns.pop(DONE), columns.get(TRUNCATED))
        elif TRUNCATED not in columns:
            columns[TRUNCATED] = _unless(columns.pop(DONE), columns[TERMINATED])
    return columns


def _as_flag(column: Column, doubt: str | None) -> Column:
    """`doubt` says why flags with a second axis are not those of agents."""
    form = column.form
    if isinstance(form, str):
        return column
    if has_agents(form) and not doubt:
        return column.mapped(Field("bool", form.shape[:1]), lambda rows: by_agent(rows, 1) != 0)
    if not is_number(form):
        why = f"holds a {form} for each step, but an end flag is one number"
        if has_agents(form):
            why = (
                f"holds a {form} for each step, but not the flags of agents, since {doubt}; "
                "otherwise an end flag is one number"
            )
        return Column.refused(column.name, column.rows, why)

    def convert(rows: NDArrayAny) -> NDArrayAny:
        if (odd := (rows != 0) & (rows != 1)).any():
            raise SchemaError(
                f"column {show(column.name)} has the value {rows[odd][0]}, "
                "but an end flag must be 0 or 1"
            )
        return rows.reshape(-1).astype(np.bool_)

    return column.mapped(Field("bool"), convert)


def _unless(flag: Column, other: Column | None) -> Column:
    # Columns that do not fit together are named by the checks that follow.
    if other is None or other.rows != flag.rows or str in (type(flag.form), type(other.form)):
        return flag

    def start() -> Take:
        take, take_other = flag.open(), other.open()

        def unless(count: int) -> NDArrayAny:
            own, others = take(count), by_agent(take_other(count), 1)
            return np.asarray(own & ~(others.all(axis=1) if own.ndim == 1 else others))

        return unless

    return replace(flag, open=start)


def ends(columns: Mapping[Any, NDArrayAny], flags: Iterable[Any], count: int) -> NDArrayAny:
    """With an axis of agents, where all of them have ended."""
    ended = agents_ended([np.zeros(count, np.bool_), *(columns[flag] for flag in flags)])
    return np.asarray(ended.all(axis=1))

"""Which fields are the reward, the end flags and the next state."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, dotted, label
from replayhub.protocol.errors import InvalidRequestError, SchemaError, show

FieldName = StrictStr | Annotated[tuple[StrictStr | StrictInt, ...], Field(min_length=1)]
_FLAG_NAMES = ("terminated", "truncated", "done")
# How multi-agent libraries name a dict of flags, one of which may be given a role.
_FLAG_GROUPS = ("terminateds", "truncateds", "dones", "terminations", "truncations")


class RoleNames(BaseModel):
    """Other names for the fields that have a meaning. Each is a dotted name or a path."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    reward: FieldName | None = None
    terminated: FieldName | None = None
    truncated: FieldName | None = None
    next: StrictStr | tuple[FieldName, ...] | None = None
    version: FieldName | None = None


@dataclass(frozen=True)
class Roles:
    reward: Path | None = None
    terminated: Path | None = None
    truncated: Path | None = None
    # Every field that ends an episode: those two, and `done`.
    flags: tuple[Path, ...] = ()
    next: tuple[Path, ...] = ()
    # What an n-step return takes from its last step.
    from_last: frozenset[Path] = frozenset()
    # Fields that have a role's usual name, but not one number per step.
    unfit: tuple[str, ...] = ()

    def need_reward(self, option: str, buffer: str) -> Path:
        if self.reward is None:
            raise InvalidRequestError(
                f"{option} needs a reward, but buffer {buffer!r} has no field 'reward' of shape () "
                'or (1,); name another when you create it: roles={"reward": ...}'
            )
        return self.reward


def find_roles(names: RoleNames | None, schema: Schema | None) -> Roles:
    """A role that was named must fit the schema. One that was not may be absent."""
    if schema is None:
        return Roles()
    names, unfit = names or RoleNames(), []

    def single(role: str, given: str | Path | None) -> Path | None:
        if given is None and not any(path[0] == role for path in schema.fields):
            return None
        name = given or role
        path, *others = _select(schema, role, name)
        is_leaf = not others and dotted(path) == (name if isinstance(name, str) else dotted(name))
        if is_leaf and schema.fields[path].shape in ((), (1,)) and path not in schema.variable:
            return path
        if given is not None:
            raise SchemaError(
                f"roles gives {role} as {show(given)}, which is not one number per step"
            )
        unfit.append(role)
        return None

    reward = single("reward", names.reward)
    terminated = single("terminated", names.terminated)
    truncated = single("truncated", names.truncated)
    named = [path for path in (reward, terminated, truncated) if path is not None]
    if len(set(named)) < len(named):
        raise SchemaError(f"roles gives {label(max(named, key=named.count))} two roles")
    done = None if ("done",) in named else single("done", None)
    if names.next is None:
        following = [p for p in schema.fields if p[0] == "next" or str(p[0]).startswith("next_")]
    else:
        wanted = [names.next] if isinstance(names.next, str) else names.next
        following = [path for name in wanted for path in _select(schema, "next", name)]
    flags = tuple(path for path in (terminated, truncated, done) if path is not None)
    # Flags that end no episode, such as one for each agent, still describe the next state.
    groups = {*_FLAG_NAMES, *(path[0] for path in flags if path[0] in _FLAG_GROUPS)}
    other_flags = [path for path in schema.fields if path[0] in groups and path != reward]
    return Roles(
        reward,
        terminated or done,
        truncated,
        flags,
        tuple(following),
        frozenset((*flags, *other_flags, *following)),
        tuple(role for role in unfit if role != "reward" and not (role == "done" and terminated)),
    )


def _select(schema: Schema, role: str, name: str | Path) -> list[Path]:
    try:
        return schema.select([name])
    except SchemaError as error:
        raise SchemaError(f"roles gives {role} as {show(name)}, but {error}") from None

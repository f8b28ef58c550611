"""Which fields are the reward, the end flags and the next state."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from replayhub.protocol.data.agents import agent_axis
from replayhub.protocol.data.fields import Shape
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
    # Fields that have a flag's usual name, but no shape that a flag can have.
    unfit: tuple[str, ...] = ()
    # Those of `flags` that have an axis of agents, and its length.
    agent_flags: tuple[Path, ...] = ()
    agents: int = 1
    # (A,) if the reward has that axis.
    reward_axis: Shape = ()

    @property
    def shared_flags(self) -> tuple[Path, ...]:
        """Those that end the episode for all agents at once."""
        return tuple(path for path in self.flags if path not in self.agent_flags)

    def need_reward(self, option: str, buffer: str) -> Path:
        if self.reward is None:
            raise InvalidRequestError(
                f"{option} needs a reward, but buffer {buffer!r} has no field 'reward' with one "
                "number per step, or one for each agent of its end flags; name another when you "
                'create it: roles={"reward": ...}'
            )
        return self.reward


def find_roles(names: RoleNames | None, schema: Schema | None) -> Roles:
    """A role that was named must fit the schema. One that was not may be absent."""
    if schema is None:
        return Roles()
    names, unfit = names or RoleNames(), []
    # The fields that have a role and an axis of agents. The first decides its length.
    axes: dict[Path, Shape] = {}

    def single(role: str, given: str | Path | None, *, per_agent: bool = True) -> Path | None:
        if given is None and not any(path[0] == role for path in schema.fields):
            return None
        name = given or role
        path, *others = _select(schema, role, name)
        is_leaf = not others and dotted(path) == (name if isinstance(name, str) else dotted(name))
        fixed = is_leaf and path not in schema.variable
        axis = agent_axis(schema.fields[path].shape) if fixed else None
        if axis == ():
            return path
        agents = next(iter(axes.values()), None)
        if axis and per_agent and agents in (None, axis):
            axes[path] = axis
            return path
        if given is not None:
            each = f"each of the flags' {agents[0]} agents" if agents else "each agent"
            raise SchemaError(
                f"roles gives {role} as {show(given)}, which is not one number per step, nor one "
                f"for {each}"
            )
        unfit.append(role)
        return None

    terminated = single("terminated", names.terminated)
    truncated = single("truncated", names.truncated)
    done = None
    if ("done",) not in (terminated, truncated) and names.reward not in ("done", ("done",)):
        # Beside one `terminated` for all agents, a `done` for each only describes the step.
        done = single("done", None, per_agent=terminated is None or terminated in axes)
    reward = single("reward", names.reward)
    named = [path for path in (reward, terminated, truncated) if path is not None]
    if len(set(named)) < len(named):
        raise SchemaError(f"roles gives {label(max(named, key=named.count))} two roles")
    if names.next is None:
        following = [p for p in schema.fields if p[0] == "next" or str(p[0]).startswith("next_")]
    else:
        wanted = [names.next] if isinstance(names.next, str) else names.next
        following = [path for name in wanted for path in _select(schema, "next", name)]
    flags = tuple(path for path in (terminated, truncated, done) if path is not None)
    agent_flags = tuple(path for path in flags if path in axes)
    # Flags that have lost their role to another field still describe the next state.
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
        agent_flags,
        axes[agent_flags[0]][0] if agent_flags else 1,
        axes.get(reward or (), ()),
    )


def _select(schema: Schema, role: str, name: str | Path) -> list[Path]:
    try:
        return schema.select([name])
    except SchemaError as error:
        raise SchemaError(f"roles gives {role} as {show(name)}, but {error}") from None

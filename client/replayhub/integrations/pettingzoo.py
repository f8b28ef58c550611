"""Store the transitions of a PettingZoo parallel environment's agents as you step it.

Install PettingZoo with `pip install '.[pettingzoo]'`.

```python
with RecordParallel(parallel_env, buffer) as env:
    env.reset(seed=0)
    while env.agents:
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
```
"""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from .. import Buffer, InvalidRequestError, SchemaError, Writer
from ..protocol.data.tree import flatten, label, unflatten
from ..protocol.errors import show
from ._recording import Copyable, leave, reset_needed, transition_fields
from ._spaces import owned

__all__ = ["RecordParallel"]

_ByAgent = dict[Any, Any]
_OUTCOME = ("reward", "terminated", "truncated")


class _Team:
    """The agents that share a buffer. Each is one stream of its writer."""

    def __init__(self, agents: list[Any], writer: Writer) -> None:
        self.agents, self.writer = agents, writer

    def add(self, items: _ByAgent) -> None:
        rows = {agent: flatten(items[agent]) for agent in self.agents if agent in items}
        if rows:
            # Any row will do in the place of an absent agent, since the writer skips it.
            filler = next(iter(rows.values()))
            every = [rows.get(agent, filler) for agent in self.agents]
            columns = {path: np.stack([row[path] for row in every]) for path in filler}
            self.writer.add(unflatten(columns), mask=[agent in rows for agent in self.agents])

    def end(self, agents: list[Any]) -> None:
        if streams := [n for n, agent in enumerate(self.agents) if agent in agents]:
            self.writer.end_episode(streams)


class RecordParallel(Copyable, BaseParallelWrapper):  # type: ignore[misc]
    """A wrapper that stores each agent's transitions as a stream of its own.

    A transition has the fields of `replayhub.integrations.gymnasium.schema_for`, and `agent`, which
    is the agent's index in `possible_agents`. An agent's episode starts when it appears in
    `env.agents`, and ends when it is terminated or truncated, whatever the others do. If it leaves
    with neither flag, its last step is stored as truncated. Infos and `state()` are not stored.

    Apply it after every wrapper that changes observations, actions, rewards or episode ends. Values
    are copied at once and sent in the background. Call `close`, or use a `with` block, to send the
    last of them. A copy that `copy.deepcopy` or `pickle` makes stores nothing.

    Attributes:
        writer: The `replayhub.Writer` that sends the steps. It is `None` in a copy, and if the
            agents have several buffers.
    """

    def __init__(
        self,
        env: ParallelEnv,
        buffer: Buffer | Mapping[Any, Buffer | None],
        **options: Any,
    ) -> None:
        """Wrap a parallel environment.

        Args:
            env: The environment to record. It must have `possible_agents`.
            buffer: The buffer that receives every agent's transitions, or a dict that gives each
                possible agent its buffer, or `None` to leave that agent out. Agents that share a
                buffer must have spaces of the same shapes and dtypes.
            **options: The options of `replayhub.Buffer.writer`, except `num_envs`. They apply to
                each buffer's writer:

                - `batch_size`: Steps are sent once this many are waiting. Defaults to `1024`.
                - `flush_interval`: They are also sent after this many seconds. Defaults to `0.1`.
                - `timeout`: How many seconds a call may wait when the writer has too many unsent
                  steps. Defaults to `math.inf`, and `None` means the client's timeout.
                - `max_backlog`: `step` waits while the server has yet to acknowledge this many
                  steps. By default, from 8 to 72 batches.

        Raises:
            SchemaError: A space cannot be stored, or agents with unequal spaces share a buffer.
            InvalidRequestError: `env` is not a parallel environment or has no `possible_agents`,
                the dict's keys are not those agents, an option has a wrong value, or `num_envs` is
                given.
        """
        agents = _possible_agents(env)
        if "num_envs" in options:
            raise InvalidRequestError(
                "RecordParallel takes no num_envs, since it has a stream for each possible agent"
            )
        super().__init__(env)
        self._numbers = {agent: np.int64(number) for number, agent in enumerate(agents)}
        self._schemas: _ByAgent = {}
        teams = _by_buffer(agents, buffer)
        for _, members in teams:
            self._schemas |= dict.fromkeys(members, _common_schema(env, members))
        self._teams = [
            _Team(members, target.writer(num_envs=len(members), **options))
            for target, members in teams
        ]
        self.writer: Writer | None = self._teams[0].writer if len(teams) == 1 else None
        # Of the recorded agents that act next. None where no step may follow, as after one that
        # raised: it may have happened without being stored.
        self._obs: _ByAgent | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_teams": []}

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_ByAgent, _ByAgent]:
        """Reset the environment. The last step of each agent that was still in becomes `truncated`.

        Args:
            seed: Passed to the environment. Defaults to `None`.
            options: Passed to the environment. Defaults to `None`.

        Returns:
            The environment's observations and infos, unchanged.

        Raises:
            SchemaError: An observation does not fit its space, or an agent is not among
                `possible_agents`.
        """
        self._obs = None
        for team in self._teams:
            team.writer.end_episode()
        obs, infos = self.env.reset(seed=seed, options=options)
        if self._teams:
            self._obs = {agent: self._own("obs", obs, agent) for agent in self._present()}
        return obs, infos

    def step(self, actions: _ByAgent) -> tuple[_ByAgent, ...]:
        """Take a step in the environment, and store a transition for each agent that acted.

        An agent that joins in this step has no transition until the next, so a reward that it gets
        on joining is not stored. If an agent terminates without a final observation, its `next_obs`
        repeats its `obs`.

        Args:
            actions: An action for each of `env.agents`. It is passed to the environment unchanged.

        Returns:
            The environment's observations, rewards, terminations, truncations and infos, unchanged.

        Raises:
            ResetNeeded: `reset` has not been called, or not since the environment or the writer
                raised an error.
            SchemaError: A value is missing, or does not fit its space or the buffer's schema. For
                an action, this is raised before the environment takes the step.
            ReplayHubError: A writer could not send earlier steps, or its `timeout` passed.
        """
        if not self._teams:
            return self._step(actions)
        if self._obs is None:
            raise reset_needed("the environment")
        # Copied first, because an environment may change its actions in place.
        items = {
            agent: {"obs": obs, "action": self._own("action", actions, agent)}
            for agent, obs in self._obs.items()
        }
        self._obs = None
        result = self._step(actions)
        observations, _, terminations, truncations, _ = result
        going_on = {
            agent: self._own("obs", observations, agent)
            for agent in self._present()
            if not (terminations.get(agent) or truncations.get(agent))
        }
        left = [agent for agent in items if agent not in going_on]
        for agent in left:
            if not any(agent in values for values in result[:4]):
                del items[agent]
            elif agent not in observations and not terminations.get(agent):
                raise SchemaError(
                    f"agent {show(agent)} left without being terminated, so its value depends on "
                    "its final observation, which the environment's step must return"
                )
        for agent, item in items.items():
            if agent in going_on or agent not in observations:
                item["next_obs"] = going_on.get(agent, item["obs"])
            else:
                item["next_obs"] = self._own("next_obs", observations, agent)
            for name, values in zip(_OUTCOME, result[1:], strict=False):
                item[name] = self._own(name, values, agent)
            item["agent"] = self._numbers[agent]
        for team in self._teams:
            team.add(items)
            team.end(left)
        self._obs = going_on
        return result

    def _step(self, actions: _ByAgent) -> tuple[_ByAgent, ...]:
        return tuple(self.env.step(actions))

    def _present(self) -> list[Any]:
        """The recorded agents that are in the environment."""
        agents = self.env.agents
        for agent in agents:
            if agent not in self._numbers:
                raise SchemaError(f"agent {show(agent)} is not among the env's possible_agents")
        return [agent for agent in agents if agent in self._schemas]

    def _own(self, name: str, values: _ByAgent, agent: Any) -> Any:
        if agent not in values:
            raise SchemaError(f"agent {show(agent)} is in the environment, but has no {name!r}")
        return owned(self._schemas[agent][name], values[agent], (name, str(agent)))

    def flush(self) -> None:
        """Wait until the server has every transition so far, in each of the buffers.

        Raises:
            ReplayHubError: The steps could not be sent, or a writer's `timeout` passed.
        """
        for team in self._teams:
            team.writer.flush()

    def close(self) -> None:
        """Send the remaining steps, and close the environment even if sending fails.

        An episode that is under way stays incomplete. Its n-step returns bootstrap as they do
        after a truncation, but it does not count as a whole episode.

        Raises:
            ReplayHubError: The remaining steps could not be sent.
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> Literal[False]:
        """Send the remaining steps and close the environment, as `close` does."""
        return leave([team.writer for team in self._teams], self.env, error)


def _possible_agents(env: ParallelEnv) -> list[Any]:
    if isinstance(env, AECEnv):
        raise InvalidRequestError(
            "RecordParallel takes a parallel environment, but this one takes turns: make it with "
            "parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel"
        )
    if not (agents := list(getattr(env, "possible_agents", ()))):
        raise InvalidRequestError(
            "RecordParallel needs the environment's possible_agents, which it has a stream for "
            "each of: set that attribute to a list of every agent that can appear"
        )
    return agents


def _by_buffer(
    agents: list[Any], buffer: Buffer | Mapping[Any, Buffer | None]
) -> list[tuple[Buffer, list[Any]]]:
    if not isinstance(buffer, Mapping):
        return [(buffer, agents)]
    for agent in buffer:
        if agent not in agents:
            raise InvalidRequestError(f"buffer names {show(agent)}, which is no possible agent")
    teams: dict[int, tuple[Buffer, list[Any]]] = {}
    for agent in agents:
        if agent not in buffer:
            raise InvalidRequestError(
                f"buffer lacks the agent {show(agent)}: give it a Buffer, or None to leave it out"
            )
        if (target := buffer[agent]) is not None:
            teams.setdefault(id(target), (target, []))[1].append(agent)
    return list(teams.values())


def _common_schema(env: ParallelEnv, agents: list[Any]) -> dict[str, Any]:
    schemas = [transition_fields(env.observation_space(a), env.action_space(a)) for a in agents]
    first = flatten(schemas[0])
    for agent, fields in zip(agents, map(flatten, schemas), strict=True):
        for path in first | fields:
            if first.get(path) != fields.get(path):
                raise SchemaError(
                    f"{label(path)} is {first.get(path, 'absent')} for agent {show(agents[0])}, "
                    f"but {fields.get(path, 'absent')} for agent {show(agent)}, so they cannot "
                    "share a buffer: pass a dict that gives each agent its buffer, or pad the "
                    "spaces to one shape with a wrapper"
                )
    return schemas[0]

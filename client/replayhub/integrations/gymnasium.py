"""Store a Gymnasium environment's transitions as you step it.

Wrap a single environment in `Record`, and a vector environment in `RecordVector`. Install
Gymnasium with `pip install '.[gymnasium]'`.

```python
with Record(gym.make("CartPole-v1"), buffer) as env:
    env.reset(seed=0)
    env.step(env.action_space.sample())
```
"""

import copy
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from .. import Buffer, InvalidRequestError, SchemaError, Writer
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.tree import flatten
from ..protocol.interrupts import unless_interrupt
from ._recording import Copyable, leave, reset_needed, transition_fields
from ._spaces import owned, single_space

__all__ = ["Record", "RecordVector", "schema_for"]

_Env = gym.Env[Any, Any]
_Envs = VectorEnv[Any, Any, Any]
_Wrapper = gym.Wrapper[Any, Any, Any, Any]
_Info = dict[str, Any]
_Step = tuple[Any, Any, Any, Any, _Info]

_SINGLE_SPACES = {
    "obs": "single_observation_space",
    "next_obs": "single_observation_space",
    "action": "single_action_space",
}
# These write a vector's autoreset mode into metadata that all vectors of that class share.
_SHARES_METADATA = gym.__version__.startswith(("1.1.", "1.2.", "1.3."))

log = logging.getLogger("replayhub")


def schema_for(env: _Env | _Envs) -> dict[str, Any]:
    """Return the schema of one transition, for `create_buffer(schema=...)`.

    A `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary` space becomes an array with the space's
    dtype and shape. `Text` becomes a `str` field, and `Dict` and `Tuple` become nested fields.

    Args:
        env: A single or a vector environment. For a vector, the schema is that of one of its
            environments. If a wrapper has changed `observation_space` or `action_space` without
            its `single_` counterpart, the changed one counts.

    Returns:
        A dict of `replayhub.Field`s: `obs`, `action` and `next_obs` follow the spaces, `reward` is
        float32, and `terminated` and `truncated` are bool. To store a field with another dtype,
        edit the dict before you create the buffer.

    Raises:
        SchemaError: The environment has a kind of space that is not listed above.
    """
    if isinstance(env, VectorEnv):
        obs, action = single_space(env, "observation_space"), single_space(env, "action_space")
    else:
        obs, action = env.observation_space, env.action_space
    return transition_fields(obs, action)


def _outcome(own: Callable[[str, Any], Any], result: _Step) -> dict[str, Any]:
    names = ("next_obs", "reward", "terminated", "truncated")
    return {name: own(name, value) for name, value in zip(names, result[:4], strict=True)}


class _Unlisted(_Wrapper):
    """A wrapper that changes no value, so the environment can be made again without it."""

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The wrapped environment's spec, which does not list this wrapper."""
        return self.env.spec


class Record(Copyable, _Unlisted):
    """A wrapper that stores each transition of a single environment in a buffer.

    It stores the values that pass through it, so apply it after every wrapper that changes
    observations, actions, rewards or episode ends, including `TimeLimit`. Each transition has the
    fields of `schema_for`; `info` is not stored. Values are copied at once and sent in the
    background. Call `close`, or use a `with` block, to send the last of them.

    A copy that `copy.deepcopy` or `pickle` makes stores nothing, so a planner can step it freely.
    Neither does an environment that is made from the wrapper's `spec`.

    Attributes:
        writer: The `replayhub.Writer` that sends the steps. `writer.flush()` waits until the
            server has all of them. In a copy, it is `None`.
    """

    def __init__(self, env: _Env, buffer: Buffer, **options: Any) -> None:
        """Wrap an environment.

        Args:
            env: The environment to record.
            buffer: The buffer that receives the transitions. If it has no schema yet, it gets
                that of `schema_for` at the first step.
            **options: The options of `replayhub.Buffer.writer`, except `num_envs`:

                - `batch_size`: Steps are sent once this many are waiting. Defaults to `1024`.
                - `flush_interval`: They are also sent after this many seconds. Defaults to `0.1`.
                - `timeout`: How many seconds a call may wait when the writer has too many unsent
                  steps. Defaults to `math.inf`, and `None` means the client's timeout.
                - `max_backlog`: `step` waits while the server has yet to acknowledge this many
                  steps. By default, from 8 to 72 batches.

        Raises:
            SchemaError: The environment has a space that `schema_for` does not support.
            InvalidRequestError: `env` is a vector environment, an option has a wrong value, or
                `num_envs` is given.
        """
        if isinstance(env, VectorEnv):
            raise InvalidRequestError("Record takes a single environment: use RecordVector")
        if "num_envs" in options:
            raise InvalidRequestError(
                "Record takes no num_envs, since it records one environment: leave it out, "
                "or wrap a vector environment in RecordVector"
            )
        super().__init__(env)
        self._schema = schema_for(env)
        self._autoresets = _has_autoreset(env)
        # None where no step may follow. That includes a step that raised: it may have happened
        # without being stored, and the episode must not go on across the gap.
        self._obs: Any = None
        self._resetting = False
        self.writer: Writer = buffer.writer(num_envs=None, **options)

    def reset(self, *, seed: int | None = None, options: _Info | None = None) -> tuple[Any, _Info]:
        """Reset the environment. If an episode is under way, its last step becomes `truncated`.

        Args:
            seed: Passed to the environment. Defaults to `None`.
            options: Passed to the environment. Defaults to `None`.

        Returns:
            The environment's observation and info, unchanged.

        Raises:
            SchemaError: The observation does not fit its space.
        """
        if self.writer is None:
            return self.env.reset(seed=seed, options=options)
        self._obs, self._resetting = None, False
        self.writer.end_episode()
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = self._own("obs", obs)
        return obs, info

    def step(self, action: Any) -> _Step:
        """Take a step in the environment, and store the transition.

        If the environment is wrapped in `gymnasium.wrappers.Autoreset`, the step that only resets
        it is not stored.

        Args:
            action: The action, which is passed to the environment unchanged.

        Returns:
            The environment's observation, reward, terminated, truncated and info, unchanged.

        Raises:
            ResetNeeded: No episode is under way. Call `reset` before the first step, after an
                episode ends, and after the environment or the writer has raised an error.
            SchemaError: A value does not fit its space or the buffer's schema. An action that
                does not fit its space is refused before the environment takes the step.
            ReplayHubError: The writer could not send earlier steps, or its `timeout` passed.
        """
        if self.writer is None:
            return self.env.step(action)
        if self._obs is None:
            raise reset_needed("the environment")
        # Copied first, because an environment may change its action in place.
        item = {"obs": self._obs, "action": self._own("action", action)}
        self._obs = None
        result = self.env.step(action)
        item |= _outcome(self._own, result)
        if not self._resetting:
            self.writer.add(item)
        self._resetting = bool(item["terminated"] or item["truncated"])
        if self._autoresets or not self._resetting:
            self._obs = item["next_obs"]
        return result

    def _own(self, name: str, value: Any) -> Any:
        return owned(self._schema[name], value, (name,))

    def close(self) -> None:
        """Send the remaining steps, and close the environment even if sending fails.

        An episode that is under way stays incomplete. Its n-step returns bootstrap as they do
        after a truncation, but it does not count as a whole episode.

        Raises:
            ReplayHubError: The remaining steps could not be sent.
        """
        self.__exit__(None, None, None)

    def __exit__(self, *error: Any) -> Literal[False]:
        """Send the remaining steps and close the environment, as `close` does."""
        return leave([self.writer], self.env, error)


def _has_autoreset(env: _Env) -> bool:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False


# Without type arguments, which VectorWrapper takes only from Gymnasium 1.4 on.
class RecordVector(Copyable, VectorWrapper):
    """A wrapper that stores each transition of a vector environment in a buffer.

    It works like `Record`, and keeps the episodes of the environments apart. It stores the same
    transitions in all three of Gymnasium's autoreset modes, and never one that leads from an
    episode's final observation to the next episode's first. Make every `step` and `reset` call
    through the wrapper.

    It reads the mode from `envs.metadata["autoreset_mode"]`. If that key is missing, it warns and
    assumes `NEXT_STEP`. For an `AsyncVectorEnv` in `SAME_STEP` mode, it may build and step one more
    copy of an environment in this process, to test whether it reuses its observation array.

    Attributes:
        writer: The `replayhub.Writer` that sends the steps. `writer.flush()` waits until the
            server has all of them. In a copy, it is `None`.
    """

    def __init__(self, envs: _Envs, buffer: Buffer, **options: Any) -> None:
        """Wrap a vector environment.

        Args:
            envs: The vector environment to record.
            buffer: The buffer that receives the transitions. If it has no schema yet, it gets
                that of `schema_for` at the first step.
            **options: The options of `replayhub.Buffer.writer`, except `num_envs`:

                - `batch_size`: Steps are sent once this many are waiting. Defaults to `1024`.
                - `flush_interval`: They are also sent after this many seconds. Defaults to `0.1`.
                - `timeout`: How many seconds a call may wait when the writer has too many unsent
                  steps. Defaults to `math.inf`, and `None` means the client's timeout.
                - `max_backlog`: `step` waits while the server has yet to acknowledge this many
                  steps. By default, from 8 to 72 batches.

        Raises:
            SchemaError: The environments have a space that `schema_for` does not support.
            InvalidRequestError: `envs` is a single environment, an option has a wrong value, or
                `num_envs` is given. Or `envs` is an `AsyncVectorEnv` that would corrupt `Text`
                observations: create it with `shared_memory=False`.
        """
        if not isinstance(envs, VectorEnv):
            raise InvalidRequestError("RecordVector takes a vector environment: use Record")
        if "num_envs" in options:
            raise InvalidRequestError(
                "RecordVector takes no num_envs, since it reads the number from the vector "
                f"environment, which has {envs.num_envs}: leave it out"
            )
        self._schema = schema_for(envs)
        _refuse_shared_text(envs.unwrapped)
        self._mode = _autoreset_mode(envs)
        self._lead = (envs.num_envs,)
        self._obs: Any = None
        # A step that raised may have happened without being stored, so it stops every stream.
        self._stopped = np.ones(self._lead, bool)
        # The streams whose next step may be an autoreset, which is no transition.
        self._resetting = np.zeros(self._lead, bool)
        self._guessing = False
        self.writer: Writer = buffer.writer(num_envs=envs.num_envs, **options)
        # After all that may refuse `envs`: up to Gymnasium 1.2, a wrapper closes it when collected.
        super().__init__(envs)

        base = envs.unwrapped
        self._obeys_masks = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Without shared memory, Gymnasium's workers go through with an autoreset despite reset().
        self._reset_cancels = not isinstance(base, AsyncVectorEnv) or base.shared_memory
        # In SAME_STEP, the reset overwrites a final observation whose array is reused. That can
        # be prevented in this process, but in a worker only noticed.
        self._workers = base if isinstance(base, AsyncVectorEnv) else None
        self._checked = np.zeros(self._lead, bool)
        if self._mode is AutoresetMode.SAME_STEP and isinstance(base, SyncVectorEnv):
            base.envs[:] = map(_CopyFinal, base.envs)

    def reset(self, *, seed: Any = None, options: _Info | None = None) -> tuple[Any, _Info]:
        """Reset the environments. The last step of each interrupted episode becomes `truncated`.

        Args:
            seed: Passed to the environments. Defaults to `None`.
            options: Passed to the environments. Defaults to `None`. With `{"reset_mask": mask}`,
                only the episodes of the environments that are reset end, and the others continue.

        Returns:
            The environments' observations and info, unchanged.

        Raises:
            SchemaError: An observation does not fit its space.
        """
        if self.writer is None:
            return self.env.reset(seed=seed, options=options)
        # Read first, because Gymnasium removes the key.
        mask = np.array((options or {}).get("reset_mask", np.ones(self._lead)), bool)
        stopped, self._stopped = self._stopped, np.ones(self._lead, bool)
        obs, info = self.env.reset(seed=seed, options=options)
        before, self._obs = self._obs, self._own("obs", obs)
        if self._reset_cancels:
            self._resetting &= ~mask
        if not self._obeys_masks and before is not None and not mask.all():
            # Some, such as Gymnasium's vectorized CartPole, ignore the mask and reset everything.
            mask |= _changed_rows(before, self._obs)
        self.writer.end_episode(np.flatnonzero(mask))
        self._stopped = stopped & ~mask
        return obs, info

    def step(self, actions: Any) -> _Step:
        """Take a step in every environment, and store the transitions.

        A step that only resets an environment, in `NEXT_STEP` mode, is not stored. In `SAME_STEP`
        mode, an episode's last `next_obs` comes from `info["final_obs"]`.

        Args:
            actions: One action for each environment, passed on unchanged.

        Returns:
            The environments' observations, rewards, terminations, truncations and info, unchanged.

        Raises:
            ResetNeeded: An environment has no episode under way. Call `reset` before the first
                step, after an episode ends in `DISABLED` mode, and after the environments or the
                writer have raised an error.
            SchemaError: A value does not fit its space or the buffer's schema. Actions that do
                not fit their space are refused before the environments take the step.
            InvalidRequestError: `info` is not a dict or contradicts the autoreset mode, or an
                `AsyncVectorEnv` in `SAME_STEP` mode has overwritten a final observation.
            ReplayHubError: The writer could not send earlier steps, or its `timeout` passed.
        """
        if self.writer is None:
            return self.env.step(actions)
        if self._stopped.any():
            raise reset_needed(f"environment {np.flatnonzero(self._stopped)[0]}")
        # Copied first, because an environment may change its action in place.
        action = self._own("action", actions)
        next_step = self._mode is AutoresetMode.NEXT_STEP
        real = ~self._resetting
        if self._guessing and not real.all():
            # The step that is skipped may be a real one.
            self.writer._cut(np.flatnonzero(~real).tolist())
        # These stand if the step raises, when it is unknown which episodes have ended.
        self._stopped[:], self._resetting[:], self._guessing = True, next_step, True
        result = self.env.step(actions)

        item = {"obs": self._obs, "action": action, **_outcome(self._own, result)}
        self._obs = item["next_obs"]
        ended = item["terminated"] | item["truncated"]
        self._resetting, self._guessing = ended & next_step, False
        if not isinstance(result[4], Mapping):
            raise InvalidRequestError("info is not a dict: put RecordVector inside DictInfoToList")
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            item["next_obs"] = self._with_final_obs(ended, result[4])
        elif "final_obs" in result[4] and ended.any():
            raise InvalidRequestError(
                "info has a 'final_obs', so the environments reset in the same step, but their "
                f"mode is {self._mode.name}: set metadata['autoreset_mode'] to SAME_STEP"
            )
        self.writer.add(item, mask=real)
        self._stopped = ended & (self._mode is AutoresetMode.DISABLED)
        return result

    def _own(self, name: str, value: Any) -> Any:
        try:
            return owned(self._schema[name], value, (name,), self._lead)
        except unless_interrupt(SchemaError) as error:
            if space := _SINGLE_SPACES.get(name):
                error.args = (f"{error}; if a wrapper changes it, that wrapper must set {space}",)
            raise

    def _with_final_obs(self, ended: NDArrayAny, info: _Info) -> Any:
        """The observations just returned, with those of the resets put back to the final ones."""
        if "final_obs" not in info:
            raise InvalidRequestError(
                "an episode ended in autoreset mode SAME_STEP, but info has no 'final_obs'"
            )
        finals, fields = info["final_obs"], self._schema["next_obs"]
        next_obs = copy.deepcopy(self._obs)
        columns = flatten(next_obs)
        # Gymnasium's own classes give one object per environment; others may give a batch.
        one_each = isinstance(finals, np.ndarray) and finals.dtype == object
        batch = {} if one_each else flatten(owned(fields, finals, ("next_obs",), self._lead))
        for n in np.flatnonzero(ended):
            if one_each:
                final = flatten(owned(fields, finals[n], ("next_obs",)))
            else:
                final = {path: column[n] for path, column in batch.items()}
            for path, column in columns.items():
                if self._workers is not None and _same(column[n], final[path]):
                    self._refuse_reuse(self._workers, int(n))
                column[n, ...] = final[path]
        return next_obs

    def _refuse_reuse(self, workers: AsyncVectorEnv, n: int) -> None:
        """An episode may truly end as the next begins. Only a copy in this process can tell."""
        if self._checked[n]:
            return
        with workers.env_fns[n]() as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            stepped = env.step(env.action_space.sample())[0]
            before = owned(self._schema["obs"], stepped, ("obs",))
            fresh = env.reset(seed=1)[0]
            after = owned(self._schema["obs"], stepped, ("obs",))
            pairs = zip(flatten(before).values(), flatten(after).values(), strict=True)
            overwritten = not all(_same(old, new) for old, new in pairs)
            if overwritten or _share_memory(stepped, fresh):
                raise InvalidRequestError(
                    f"environment {n} reuses its observation, so in autoreset mode SAME_STEP its "
                    "reset overwrites the final one inside the AsyncVectorEnv's worker; make it "
                    "return copies, or use NEXT_STEP"
                )
        self._checked[n] = True

    def close(self, **kwargs: Any) -> None:
        """Send the remaining steps, and close the environments even if sending fails.

        Episodes that are under way stay incomplete, as they do with `Record.close`.

        Args:
            **kwargs: Passed to the vector environment's `close`.

        Raises:
            ReplayHubError: The remaining steps could not be sent.
        """
        try:
            if self.writer is not None:
                self.writer.close()
        finally:
            self.env.close(**kwargs)

    def __enter__(self) -> Self:
        """Return the wrapper itself. The end of the `with` block closes it."""
        return self

    def __exit__(self, *error: Any) -> Literal[False]:
        """Send the remaining steps and close the environments, as `close` does."""
        return leave([self.writer], self.env, error)


def _refuse_shared_text(base: _Envs) -> None:
    def has_text(space: gym.Space[Any]) -> bool:
        members = getattr(space, "spaces", ())
        parts = members.values() if isinstance(members, Mapping) else members
        return isinstance(space, spaces.Text) or any(map(has_text, parts))

    shared = isinstance(base, AsyncVectorEnv) and base.shared_memory
    if shared and has_text(base.single_observation_space):
        raise InvalidRequestError(
            "AsyncVectorEnv returns wrong Text observations through shared memory: "
            "create it with shared_memory=False"
        )


def _autoreset_mode(envs: _Envs) -> AutoresetMode:
    if "autoreset_mode" in envs.metadata:
        base = envs.unwrapped
        shared = _SHARES_METADATA and envs.metadata is base.metadata
        if shared and isinstance(base, SyncVectorEnv | AsyncVectorEnv):
            return base.autoreset_mode
        return AutoresetMode(envs.metadata["autoreset_mode"])
    warnings.warn(
        f"{envs} has no metadata['autoreset_mode'], so RecordVector assumes NEXT_STEP; "
        "in any other mode it would store wrong transitions",
        stacklevel=3,
    )
    return AutoresetMode.NEXT_STEP


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, str) or one.dtype == object:
        return bool(np.array(one, object) == np.array(other, object))
    return bool(one.tobytes() == other.tobytes())


def _changed_rows(before: Any, after: Any) -> Any:
    pairs = zip(flatten(before).values(), flatten(after).values(), strict=True)
    changed = [[not _same(a, b) for a, b in zip(old, new, strict=True)] for old, new in pairs]
    return np.any(changed, axis=0)


def _share_memory(one: Any, other: Any) -> bool:
    """Whether a write to one observation could change the other."""
    if isinstance(one, np.ndarray):
        return one.flags.writeable and np.shares_memory(one, other)
    if one is other and isinstance(one, dict | list):
        return True
    if isinstance(one, Mapping):
        return any(_share_memory(one[key], other[key]) for key in one if key in other)
    return isinstance(one, list | tuple) and any(map(_share_memory, one, other))


class _CopyFinal(_Unlisted):
    def step(self, action: Any) -> _Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs = copy.deepcopy(obs)
        return obs, reward, terminated, truncated, info

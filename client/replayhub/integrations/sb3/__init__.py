"""Keep the replay buffer of a Stable-Baselines3 (SB3) model on a server.

Install SB3 with `pip install '.[sb3]'`.

```python
model = DQN(
    "MlpPolicy",
    "CartPole-v1",
    replay_buffer_class=RemoteReplayBuffer,
    replay_buffer_kwargs={"url": client.url, "name": "cartpole"},
)
```
"""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from ... import Buffer, Client, ConflictError, InvalidRequestError
from ...protocol.data.dtypes import NDArrayAny
from ...protocol.errors import counted
from ...protocol.limits import check_count, check_name
from . import _opening
from ._converter import Obs, StepConverter
from ._fetcher import BatchFetcher, FetchMode, check_returns
from ._recorder import Recorder

__all__ = ["RemoteReplayBuffer"]

# Writing behind and drawing ahead may hide this share of a model's newest steps from a sample.
_MOST_HIDDEN = 0.1


@dataclass
class _BufferRecord:
    """What a model knows of its buffer. It travels in the pickle."""

    created_at: datetime
    # The buffer's size as last seen.
    size: int
    # Its count of inserts when it was last seen empty, if it ever was, and ours since then.
    empty_at: int | None
    added: int = 0


@dataclass
class _OpenBuffer:
    """A model's use of its buffer in this process."""

    buffer: Buffer
    history: _BufferRecord
    fetcher: BatchFetcher
    # A limiter may hold our steps until we sample, so we must not wait for them.
    limited: bool
    recorder: Recorder | None = None
    # The steps added since the last `catch_up`.
    hidden: int = 0

    def flush(self, *, even_if_limited: bool = False) -> None:
        if self.recorder is not None and (even_if_limited or not self.limited):
            self.recorder.writer.flush()

    def catch_up(self) -> None:
        self.flush()
        self.fetcher.forget()
        self.hidden = 0

    def count(self) -> int:
        self.flush()
        return len(self.buffer)


class RemoteReplayBuffer(ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3 that keeps its steps on a server.

    Models with the same `url` and `name` share their steps, so a new run that reuses an old run's
    name also trains on the old run's steps. `save_replay_buffer` saves only the buffer's address.
    The class has no `pos`, and none of SB3's arrays such as `observations`.

    The buffer is created or opened when the model first uses it. That first call raises:

    - `replayhub.ConflictError` if the buffer exists with another capacity or other options, or was
      replaced after `save_replay_buffer`.
    - `replayhub.BufferNotFoundError` if the buffer was deleted after `save_replay_buffer`.
    - `replayhub.SchemaError` if the buffer's fields do not fit the model's spaces.
    - `replayhub.InvalidRequestError` if a buffer option is wrong, or the sampler is not uniform.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        name: str,
        url: str | None = None,
        timeout: float = 60,
        n_steps: int = 1,
        gamma: float | None = None,
        **options: Any,
    ) -> None:
        """Check the arguments, without contacting the server.

        SB3 passes the arguments from `buffer_size` to `optimize_memory_usage` itself. Put the
        others in the model's `replay_buffer_kwargs`.

        Args:
            buffer_size: The buffer's capacity, in steps.
            observation_space: The observation space of one environment. It may be a `Dict`.
            action_space: The action space of one environment.
            device: The device that samples are put on. Defaults to `"auto"`, which is a GPU if
                there is one.
            n_envs: The number of environments. Defaults to `1`.
            optimize_memory_usage: Defaults to `False`, and `True` is refused. To store each image
                once, use the option `"frames": {"obs": 0, "next_obs": 0}` instead.
            handle_timeout_termination: If true, a step that hit a time limit is not `done` in a
                sample. Defaults to `True`.
            name: The buffer's name.
            url: The server's address. Defaults to the environment variable `REPLAYHUB_URL`, or else
                `http://127.0.0.1:8000`. The token always comes from `REPLAYHUB_TOKEN`.
            timeout: How many seconds to wait for steps to sample, for room to store, or for an
                unreachable server. Defaults to `60`.
            n_steps: The number of steps in an n-step return. Defaults to `1`. SB3 does not pass on
                the model's own `n_steps`.
            gamma: The discount of n-step returns, which `n_steps` above 1 requires. Defaults to
                `None`. Give the model's `gamma`: SB3 does not pass it on, and nothing checks that
                the two match.
            **options: The options of `replayhub.Client.create_buffer`, such as `durability`,
                `min_size` or `frames`, but not `capacity`, `schema` or `roles`. With a `seed`,
                each sample waits until the server has every step, which makes a run repeatable
                but slower.

        Raises:
            InvalidRequestError: An argument has a wrong value, `n_steps` is above 1 without
                `gamma`, or an option is not supported. That includes `token`, which `model.save`
                would write as plain text.
            NotImplementedError: SB3 does not support one of the spaces.
        """
        # SB3's constructor is not called, because it allocates the whole buffer.
        if optimize_memory_usage:
            raise InvalidRequestError(
                "RemoteReplayBuffer has no optimize_memory_usage; to store each image once, put "
                "'frames': {'obs': 0, 'next_obs': 0} in replay_buffer_kwargs"
            )
        _opening.check_options(options)
        check_returns(n_steps, gamma)
        self._name, self._timeout = check_name(name), timeout
        self._capacity = check_count(buffer_size, "buffer_size", 1, 2**30)
        self._n_steps, self._gamma, self._options = n_steps, gamma, options
        self._client = Client(url, timeout=timeout)
        # The client's has the absolute path of a `file:` url.
        self._url = None if url is None else self._client.url
        self._converter = StepConverter(observation_space, action_space)
        # With a seed, what a sample sees must not depend on timing.
        self._repeatable = options.get("seed") is not None
        self._history: _BufferRecord | None = None
        self._opened: _OpenBuffer | None = None

        self.buffer_size, self.n_envs = max(buffer_size // n_envs, 1), n_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = self._converter.obs_shape  # type: ignore[assignment]
        self.action_dim = self._converter.action_dim
        self.device = get_device(device)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination

    def add(
        self,
        obs: Obs,
        next_obs: Obs,
        action: NDArrayAny,
        reward: NDArrayAny,
        done: NDArrayAny,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of each environment. The steps are sent in the background, within 0.1 s.

        Args:
            obs: Each environment's observation before the step.
            next_obs: Each environment's observation after it.
            action: The actions. A `Box` action comes scaled to [-1, 1], and is stored in the
                environment's units.
            reward: The rewards.
            done: Whether each step ended its episode.
            infos: Each environment's info. Only "TimeLimit.truncated" is read from it. With
                `handle_timeout_termination`, it ends an episode even where `done` is false.

        Raises:
            SchemaError: A value does not fit the buffer's fields.
            ReplayHubError: Earlier steps could not be sent, or there was no room within `timeout`.
        """
        opened, n_envs = self._open(), len(infos)
        # A model may load a replay buffer that was saved with another number of environments.
        if opened.recorder is None or opened.recorder.n_envs != n_envs:
            opened.flush()
            timeouts = self.handle_timeout_termination
            opened.recorder = Recorder(opened.buffer, self._converter, n_envs, timeouts=timeouts)
            self.buffer_size, self.n_envs = max(self._capacity // n_envs, 1), n_envs
        opened.recorder.add(obs, next_obs, action, reward, done, infos)
        opened.history.added += n_envs
        opened.hidden += n_envs

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Draw a batch from the steps of every process that writes to the buffer.

        Batches are fetched ahead, so a batch may miss up to the newest 10% of this model's steps.
        If the buffer has a limiter, it may miss more.

        Args:
            batch_size: The number of steps to draw.
            env: The `VecNormalize` that normalizes the observations and rewards. By default they
                come as they were stored.

        Returns:
            SB3's `ReplayBufferSamples`, or `DictReplayBufferSamples` for `Dict` observations.
            `discounts` is None unless `gamma` was given, and is 0 after a termination.

        Raises:
            WaitTimeoutError: The buffer could not supply a batch within `timeout`.
        """
        opened = self._open()
        allowed = (
            0 if self._repeatable else _MOST_HIDDEN * min(opened.history.added, self._capacity)
        )
        if opened.hidden > allowed and not opened.limited:
            opened.catch_up()
        arrays = opened.fetcher.draw(
            batch_size, env, timeouts_end=not self.handle_timeout_termination
        )
        kind = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(*map(self._tensors, arrays))

    @property
    def buffer(self) -> Buffer:
        """The `replayhub.Buffer` that holds the steps, for calls such as `info` and `snapshot`.

        Reading this property waits until the server has all of this model's steps, unless the
        buffer has a limiter.
        """
        opened = self._open()
        # Whoever asks may change it, so what was drawn ahead goes too.
        opened.catch_up()
        return opened.buffer

    def size(self) -> int:
        """Count the steps of every process that writes to the buffer.

        Returns:
            The number of steps, divided by `n_envs` and rounded down, as SB3 counts them.

        Raises:
            ServerUnavailableError: The server could not be reached within `timeout`.
        """
        return self._open().count() // self.n_envs

    @property
    def full(self) -> bool:  # type: ignore[override]
        """Whether the buffer is at its capacity, counting the steps of every process."""
        return self._open().count() >= self._capacity

    def reset(self) -> None:
        """Remove every step from the buffer.

        Raises:
            ConflictError: The buffer may hold steps that this model did not store. To remove
                those too, call `buffer.clear()`.
        """
        opened = self._open()
        opened.flush(even_if_limited=True)
        info, history = opened.buffer.info(), opened.history
        if info.size and info.inserted - history.added != history.empty_at:
            raise ConflictError(
                f"reset() would remove the {counted(info.size, 'step')} of buffer {self._name!r}, "
                "but this model is not the only one that wrote to it; if you mean that, call "
                "replay_buffer.buffer.clear()"
            )
        opened.buffer.clear()
        opened.catch_up()
        history.empty_at, history.added = info.inserted, 0

    def __getstate__(self) -> dict[str, Any]:
        # A model that has not used its buffer yet may have no server.
        if self._opened is not None:
            self._opened.history.size = self._opened.count()
        arguments = {
            "buffer_size": self._capacity,
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "device": self.device,
            "n_envs": self.n_envs,
            "handle_timeout_termination": self.handle_timeout_termination,
            "name": self._name,
            "url": self._url,
            "timeout": self._timeout,
            "n_steps": self._n_steps,
            "gamma": self._gamma,
            **self._options,
        }
        return {"arguments": arguments, "history": self._history and asdict(self._history)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RemoteReplayBuffer.__init__(self, **state["arguments"])
        self._history = state["history"] and _BufferRecord(**state["history"])

    def _open(self) -> _OpenBuffer:
        """Not in the constructor, which `load` calls even for a model that will only predict."""
        if self._opened is not None:
            return self._opened
        if (history := self._history) is None:
            buffer, info = _opening.create_or_join(
                self._client, self._name, self._capacity, self._converter, self._options
            )
            history = _BufferRecord(
                info.created_at, info.size, None if info.size else info.inserted
            )
        else:
            buffer, info = _opening.find_again(
                self._client, self._name, history.created_at, history.size
            )
        mode = FetchMode.of(buffer._backend.usable_info(), repeatable=self._repeatable)
        fetcher = BatchFetcher(buffer, self._converter, self._n_steps, self._gamma, mode)
        limited = info.config["samples_per_insert"] is not None
        self._history, self._opened = history, _OpenBuffer(buffer, history, fetcher, limited)
        return self._opened

    def _tensors(self, arrays: Any) -> Any:
        if isinstance(arrays, dict):
            return {key: self.to_torch(array, copy=False) for key, array in arrays.items()}
        return None if arrays is None else self.to_torch(arrays, copy=False)

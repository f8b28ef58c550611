"""A replay buffer for Stable-Baselines3 that keeps its steps on a server."""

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
from ...protocol.limits import check_count, check_name
from . import _opening
from ._layout import Layout, Obs
from ._recorder import Recorder
from ._sampler import Pace, Sampler, check_returns

__all__ = ["RemoteReplayBuffer"]

# Writing behind and drawing ahead may hide this share of a model's newest steps from a sample.
_MOST_HIDDEN = 0.1


@dataclass
class _History:
    """What a model knows of its buffer. It travels in the pickle."""

    created_at: datetime
    # The buffer's size as last seen.
    size: int
    # Its count of inserts when it was last seen empty, if it ever was, and ours since then.
    empty_at: int | None
    added: int = 0


@dataclass
class _Link:
    """A model's use of its buffer in this process."""

    buffer: Buffer
    history: _History
    sampler: Sampler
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
        self.sampler.forget()
        self.hidden = 0

    def count(self) -> int:
        self.flush()
        return len(self.buffer)


class RemoteReplayBuffer(ReplayBuffer):
    """For `replay_buffer_class=`, with `replay_buffer_kwargs={"url": ..., "name": ...}`.

    It creates or joins the buffer on first use. `options` are those of `Client.create_buffer`.
    `n_steps` and `gamma` must be given here, since SB3 does not pass on the model's.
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
        # SB3's constructor is not called, because it allocates the whole buffer.
        if optimize_memory_usage:
            raise InvalidRequestError(
                "RemoteReplayBuffer has no optimize_memory_usage; to store each image once, put "
                "'frames': {'obs': 0, 'next_obs': 0} in replay_buffer_kwargs"
            )
        _opening.check_options(options)
        check_returns(n_steps, gamma)
        self._name, self._url, self._timeout = check_name(name), url, timeout
        self._capacity = check_count(buffer_size, "buffer_size", 1, 2**30)
        self._n_steps, self._gamma, self._options = n_steps, gamma, options
        self._client = Client(url, timeout=timeout)
        self._layout = Layout(observation_space, action_space)
        # With a seed, what a sample sees must not depend on timing.
        self._repeatable = options.get("seed") is not None
        self._history: _History | None = None
        self._link: _Link | None = None

        self.buffer_size, self.n_envs = max(buffer_size // n_envs, 1), n_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = self._layout.obs_shape  # type: ignore[assignment]
        self.action_dim = self._layout.action_dim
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
        """Store one step of each environment, in the background."""
        link, n_envs = self._open(), len(infos)
        # A model may load a replay buffer that was saved with another number of environments.
        if link.recorder is None or link.recorder.n_envs != n_envs:
            link.flush()
            # Where a truncation counts as an end, marking a reset as one would change a target.
            mark = self.handle_timeout_termination
            link.recorder = Recorder(link.buffer, self._layout, n_envs, mark_resets=mark)
            self.buffer_size, self.n_envs = max(self._capacity // n_envs, 1), n_envs
        link.recorder.add(obs, next_obs, action, reward, done, infos)
        link.history.added += n_envs
        link.hidden += n_envs

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Draw from everyone's steps, normalized by `env` if there is one."""
        link = self._open()
        allowed = 0 if self._repeatable else _MOST_HIDDEN * min(link.history.added, self._capacity)
        if link.hidden > allowed and not link.limited:
            link.catch_up()
        arrays = link.sampler.draw(
            batch_size, env, timeouts_end=not self.handle_timeout_termination
        )
        kind = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(*map(self._tensors, arrays))

    @property
    def buffer(self) -> Buffer:
        """The server's buffer, once it has the steps added so far."""
        link = self._open()
        # Whoever asks may change it, so what was drawn ahead goes too.
        link.catch_up()
        return link.buffer

    def size(self) -> int:
        """Everyone's steps, divided by `n_envs` as SB3 counts them."""
        return self._open().count() // self.n_envs

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self._open().count() >= self._capacity

    def reset(self) -> None:
        """Empty the buffer, unless it may hold steps that are not this model's."""
        link = self._open()
        link.flush(even_if_limited=True)
        info, history = link.buffer.info(), link.history
        if info.size and info.inserted - history.added != history.empty_at:
            raise ConflictError(
                f"reset() would remove all {info.size} steps of buffer {self._name!r}, but this "
                "model is not the only one that wrote to it; if you mean that, call "
                "replay_buffer.buffer.clear()"
            )
        link.buffer.clear()
        link.catch_up()
        history.empty_at, history.added = info.inserted, 0

    def __getstate__(self) -> dict[str, Any]:
        # A model that has not used its buffer yet may have no server.
        if self._link is not None:
            self._link.history.size = self._link.count()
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
        self._history = state["history"] and _History(**state["history"])

    def _open(self) -> _Link:
        """Not in the constructor, which `load` calls even for a model that will only predict."""
        if self._link is not None:
            return self._link
        if (history := self._history) is None:
            buffer, info = _opening.create_or_join(
                self._client, self._name, self._capacity, self._layout, self._options
            )
            history = _History(info.created_at, info.size, None if info.size else info.inserted)
        else:
            buffer, info = _opening.find_again(
                self._client, self._name, history.created_at, history.size
            )
        pace = Pace.of(info.config, repeatable=self._repeatable)
        sampler = Sampler(buffer, self._layout, self._n_steps, self._gamma, pace)
        limited = info.config["samples_per_insert"] is not None
        self._history, self._link = history, _Link(buffer, history, sampler, limited)
        return self._link

    def _tensors(self, arrays: Any) -> Any:
        if isinstance(arrays, dict):
            return {key: self.to_torch(array, copy=False) for key, array in arrays.items()}
        return None if arrays is None else self.to_torch(arrays, copy=False)

"""Draws batches ahead, and gives them the shapes and meanings of SB3's own samples."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from ... import Batch, Batches, Buffer, InvalidRequestError
from ...protocol.dtypes import NDArrayAny
from ...protocol.errors import show
from ...protocol.limits import MAX_STEPS, check_count
from ._layout import Layout, Obs


class Arrays(NamedTuple):
    """In the order of SB3's samples."""

    observations: Obs
    actions: NDArrayAny
    next_observations: Obs
    dones: NDArrayAny
    rewards: NDArrayAny
    discounts: NDArrayAny | None


class Sampler:
    def __init__(
        self, layout: Layout, n_steps: int, gamma: float | None, *, prefetch: bool
    ) -> None:
        self._n_steps = check_count(n_steps, "n_steps", 1, MAX_STEPS)
        if gamma is None and n_steps > 1:
            raise InvalidRequestError(
                f"n_steps={n_steps} needs gamma, and SB3 does not pass on the model's: "
                "put the same value in replay_buffer_kwargs"
            )
        if gamma is not None and not (isinstance(gamma, numbers.Real) and 0 <= float(gamma) <= 1):
            raise InvalidRequestError(f"gamma is {show(gamma)}, but must be from 0 to 1")
        self._layout, self._gamma, self._prefetch = layout, gamma, prefetch
        self._batches: Batches | None = None
        self._asked: tuple[int, bool] | None = None

    def forget(self) -> None:
        """Drop the batches that were drawn ahead."""
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    def draw(
        self, buffer: Buffer, size: int, env: VecNormalize | None, *, timeouts_end: bool
    ) -> Arrays:
        # VecNormalize clips each reward before the sum, which the server therefore cannot take.
        windows = self._n_steps > 1 and env is not None and env.norm_reward
        batch = self._next(buffer, size, windows)
        obs, next_obs, reward = batch["obs"], batch["next_obs"], batch["reward"]
        dones, discounts = batch["terminated"], batch.discounts
        if timeouts_end:
            dones = dones | batch["truncated"]
        if env is not None:
            reward = env.normalize_reward(reward)
        if windows:
            lengths = batch.mask.sum(axis=1)
            last = np.arange(size), lengths - 1
            powers = np.float64(self._gamma) ** np.arange(self._n_steps + 1)
            reward = (reward * batch.mask) @ powers[:-1]
            discounts = powers[lengths] * ~batch["terminated"][last]
            next_obs, dones = _pick(next_obs, last), dones[last]

        obs, next_obs = self._layout.sampled_obs(obs), self._layout.sampled_obs(next_obs)
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
        actions = self._layout.sampled_action(batch["action"])
        discounts = None if discounts is None else _column(discounts)
        return Arrays(obs, actions, next_obs, _column(dones), _column(reward), discounts)

    def _next(self, buffer: Buffer, size: int, windows: bool) -> Batch:
        if self._batches is None or self._asked != (size, windows):
            self.forget()
            shape: dict[str, Any] = {}
            if windows:
                shape = {"sequence_length": self._n_steps, "pad": True}
                shape["first_only"] = ["obs", "action"]
            elif self._gamma is not None:
                shape = {"n_step": self._n_steps, "gamma": self._gamma}
            self._batches = buffer.batches(
                size,
                prefetch=None if self._prefetch else 0,
                fields=list(self._layout.schema),
                # Not for ever: a model that alone fills the buffer would be waiting for itself.
                timeout=None,
                **shape,
            )
            self._asked = size, windows
        return next(self._batches)


def _pick(obs: Obs, index: Any) -> Obs:
    return {key: part[index] for key, part in obs.items()} if isinstance(obs, dict) else obs[index]


def _column(values: NDArrayAny) -> NDArrayAny:
    return values.astype(np.float32, copy=False).reshape(-1, 1)

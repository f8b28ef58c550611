"""Draws batches ahead, and gives them the shapes and meanings of SB3's own samples."""

import enum
import numbers
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from ... import Batches, Buffer, InvalidRequestError
from ...protocol import messages
from ...protocol.data.dtypes import NDArrayAny
from ...protocol.errors import show
from ...protocol.limits import MAX_STEPS, check_count
from ._converter import Obs, StepConverter

# A small batch costs little beyond its request, so one request brings several.
_BUNDLE_BATCHES = 8
_BUNDLE_BYTES = 1 << 20


class FetchMode(enum.Enum):
    ON_DEMAND = enum.auto()
    AHEAD = enum.auto()
    BUNDLED = enum.auto()

    @classmethod
    def of(cls, info: messages.Info, *, repeatable: bool) -> "FetchMode":
        config = info.config
        if repeatable or info.traits().consumes:
            return cls.ON_DEMAND
        # Only with replacement is a bundle the same as its batches, and a limiter counts it whole.
        return cls.BUNDLED if config["replace"] and not config["samples_per_insert"] else cls.AHEAD


def check_returns(n_steps: int, gamma: float | None) -> None:
    if check_count(n_steps, "n_steps", 1, MAX_STEPS) > 1 and gamma is None:
        raise InvalidRequestError(
            f"n_steps={n_steps} needs gamma, and SB3 does not pass on the model's: "
            "put the same value in replay_buffer_kwargs"
        )
    if gamma is not None and not (isinstance(gamma, numbers.Real) and 0 <= float(gamma) <= 1):
        raise InvalidRequestError(f"gamma is {show(gamma)}, but must be from 0 to 1")


class Arrays(NamedTuple):
    """In the order of SB3's samples."""

    observations: Obs
    actions: NDArrayAny
    next_observations: Obs
    dones: NDArrayAny
    rewards: NDArrayAny
    discounts: NDArrayAny | None


class BatchFetcher:
    def __init__(
        self,
        buffer: Buffer,
        converter: StepConverter,
        n_steps: int,
        gamma: float | None,
        mode: FetchMode,
    ) -> None:
        self._buffer, self._converter, self._mode = buffer, converter, mode
        self._n_steps, self._gamma = n_steps, gamma
        self._batches: Batches | None = None
        self._asked: tuple[int, bool] | None = None
        self._ready: list[dict[str, Any]] = []

    def forget(self) -> None:
        """Drop the batches that were drawn ahead."""
        if self._batches is not None:
            self._batches.close()
        self._batches, self._ready = None, []

    def draw(self, size: int, env: VecNormalize | None, *, timeouts_end: bool) -> Arrays:
        # VecNormalize clips each reward before the sum, which the server therefore cannot take.
        windows = self._n_steps > 1 and env is not None and env.norm_reward
        batch = self._next(size, windows)
        obs, next_obs, reward = batch["obs"], batch["next_obs"], batch["reward"]
        dones, discounts = batch["terminated"], batch["discounts"]
        if timeouts_end:
            dones = dones | batch["truncated"]
        if env is not None:
            reward = env.normalize_reward(reward)
        if windows:
            lengths = batch["mask"].sum(axis=1)
            last = np.arange(size), lengths - 1
            powers = np.float64(self._gamma) ** np.arange(self._n_steps + 1)
            reward = (reward * batch["mask"]) @ powers[:-1]
            discounts = powers[lengths] * ~batch["terminated"][last]
            next_obs, dones = _pick(next_obs, last), dones[last]

        obs, next_obs = self._converter.sampled_obs(obs), self._converter.sampled_obs(next_obs)
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
        actions = self._converter.sampled_action(batch["action"])
        discounts = None if discounts is None else _column(discounts)
        return Arrays(obs, actions, next_obs, _column(dones), _column(reward), discounts)

    def _next(self, size: int, windows: bool) -> dict[str, Any]:
        if self._batches is None or self._asked != (size, windows):
            self.forget()
            self._batches, self._asked = self._start(size, windows), (size, windows)
        if not self._ready:
            batch = next(self._batches)
            columns = {**batch.data, "mask": batch.mask, "discounts": batch.discounts}
            starts = range(0, len(batch), size)
            self._ready = [_pick(columns, slice(start, start + size)) for start in starts]
        return self._ready.pop()

    def _start(self, size: int, windows: bool) -> Batches:
        size = check_count(size, "the batch size")
        shape: dict[str, Any] = {}
        if windows:
            shape = {"sequence_length": self._n_steps, "pad": True, "first_only": ["obs", "action"]}
        elif self._gamma is not None:
            shape = {"n_step": self._n_steps, "gamma": self._gamma}
        bundle = 1
        if self._mode is FetchMode.BUNDLED:
            batch_bytes = size * self._converter.item_bytes * (self._n_steps if windows else 1)
            bundle = min(max(_BUNDLE_BYTES // batch_bytes, 1), _BUNDLE_BATCHES)
        return self._buffer.batches(
            size * bundle,
            prefetch=0 if self._mode is FetchMode.ON_DEMAND else 1,
            fields=list(self._converter.schema),
            # Not for ever: a model that alone fills the buffer would be waiting for itself.
            timeout=None,
            **shape,
        )


def _pick(tree: Any, index: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _pick(part, index) for key, part in tree.items()}
    return None if tree is None else tree[index]


def _column(values: NDArrayAny) -> NDArrayAny:
    return values.astype(np.float32, copy=False).reshape(-1, 1)

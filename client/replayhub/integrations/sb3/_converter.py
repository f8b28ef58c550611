"""Between SB3's arrays and stored steps, which have the fields and units that `Record` stores."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from ... import Field, SchemaError
from ...protocol.data.dtypes import NDArrayAny, dtype_named, is_float
from ...protocol.data.fields import Shape, is_variable
from ...protocol.data.schema import Schema
from ...protocol.data.tree import flatten, label
from ..gymnasium import schema_for

# An array, or a dict of them.
Obs = Any


class StepConverter:
    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.obs_shape = get_obs_shape(observation_space)
        self.action_dim = get_action_dim(action_space)
        env: gym.Env[Any, Any] = gym.Env()
        env.observation_space, env.action_space = observation_space, action_space
        self.schema = schema_for(env)

        action = self.schema["action"]
        self._action_dtype = "float32" if action.dtype == "float64" else action.dtype
        # SB3's -1 and 1 stand for a Box's bounds.
        self._bounds: tuple[NDArrayAny, NDArrayAny] | None = None
        if isinstance(action_space, spaces.Box):
            low, high = action_space.low.astype(np.float64), action_space.high.astype(np.float64)
            self._bounds = (high + low).reshape(-1) / 2, (high - low).reshape(-1) / 2
            # The extra bits let SB3's float32 come back from the environment's units unchanged.
            self.schema["action"] = Field("float64", action.shape)
        self.item_bytes = Schema.from_tree(self.schema).item_bytes

    def check(self, stored: Mapping[str, Any], buffer: str) -> None:
        """Refuse a buffer that lacks one of our fields. It may have others."""
        fields = flatten(stored)
        for path, wanted in flatten(self.schema).items():
            if not _serves(found := fields.get(path), wanted):
                raise SchemaError(
                    f"{label(path)} of buffer {buffer!r} is {found or 'missing'}, but the model's "
                    f"spaces need {wanted}; use another name, or delete the buffer first"
                )

    def stored_obs(self, obs: Obs, lead: Shape) -> Obs:
        def shape(array: NDArrayAny, field: Field, _: Any) -> NDArrayAny:
            return np.asarray(array).reshape(lead + field.shape)

        return self._each(shape, obs)

    def stored_action(self, action: NDArrayAny, lead: Shape) -> NDArrayAny:
        action = np.asarray(action).reshape(*lead, self.action_dim)
        if self._bounds is not None:
            centre, radius = self._bounds
            action = centre + radius * action
        return action.reshape(lead + self.schema["action"].shape)

    def sampled_obs(self, obs: Obs) -> Obs:
        def shape(array: NDArrayAny, field: Field, sb3_shape: Any) -> NDArrayAny:
            return array.astype(field.dtype, copy=False).reshape(len(array), *sb3_shape)

        return self._each(shape, obs)

    def sampled_action(self, action: NDArrayAny) -> NDArrayAny:
        action = action.reshape(len(action), self.action_dim)
        if self._bounds is not None:
            centre, radius = self._bounds
            action = (action - centre) / radius
        return action.astype(self._action_dtype, copy=False)

    def _each(self, convert: Callable[[NDArrayAny, Field, Any], NDArrayAny], obs: Obs) -> Obs:
        fields, shapes = self.schema["obs"], self.obs_shape
        if isinstance(shapes, dict):
            return {key: convert(obs[key], fields[key], shapes[key]) for key in shapes}
        return convert(obs, fields, shapes)


def _serves(found: Field | None, wanted: Field) -> bool:
    if found is None or is_variable(found) or found.shape != wanted.shape:
        return False
    have, want = dtype_named(found.dtype), dtype_named(wanted.dtype)
    # Integers for floats are another space, such as pixels that were not scaled.
    return is_float(have) if is_float(want) else bool(np.can_cast(have, want))

"""Gymnasium's spaces as a buffer's fields, and their values as arrays that fit those fields."""

from collections.abc import Mapping
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from .. import Field, SchemaError
from ..protocol.data.dtypes import cast, dtype_named
from ..protocol.data.fields import Shape
from ..protocol.data.tree import Path, label
from ..protocol.data.values import to_array
from ..protocol.errors import show

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def single_space(
    envs: VectorEnv[Any, Any, Any], name: Literal["observation_space", "action_space"]
) -> gym.Space[Any]:
    """The space of one environment, also under a wrapper that changes only the batch's space."""
    single: gym.Space[Any] = getattr(envs, f"single_{name}")
    while isinstance(envs, VectorWrapper) and getattr(envs.env, f"single_{name}", None) == single:
        if (batch := getattr(envs, name, None)) != getattr(envs.env, name, None):
            row = _row_of(batch, envs.num_envs)
            # Some wrappers put one environment's space where the batch's belongs.
            return single if row is None or _shapes(batch) == _shapes(single) else row
        envs = envs.env
    return single


def _row_of(batch: Any, count: int) -> gym.Space[Any] | None:
    """A space with the dtypes and shapes of one row. None if `batch` has no `count` rows."""
    if isinstance(batch, spaces.Dict):
        named: dict[str, Any] = {key: _row_of(part, count) for key, part in batch.items()}
        return None if any(row is None for row in named.values()) else spaces.Dict([*named.items()])
    if isinstance(batch, spaces.Tuple):
        if len(batch) == count and all(isinstance(part, spaces.Text) for part in batch):
            return batch[0]
        rows: list[Any] = [_row_of(part, count) for part in batch]
        return None if any(row is None for row in rows) else spaces.Tuple(rows)
    if isinstance(batch, _ARRAY_SPACES) and batch.shape and batch.shape[0] == count:
        return spaces.Box(0, 1, batch.shape[1:], np.dtype(batch.dtype).type)
    return None


def _shapes(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _shapes(part) for key, part in space.items()}
    return [*map(_shapes, space)] if isinstance(space, spaces.Tuple) else space.shape


def fields_of(space: gym.Space[Any], path: Path) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: fields_of(part, (*path, key)) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(fields_of(part, (*path, n)) for n, part in enumerate(space.spaces))
    if isinstance(space, _ARRAY_SPACES):
        return Field(space.dtype, space.shape or ())
    if isinstance(space, spaces.Text):
        return Field("str")
    raise SchemaError(
        f"{label(path)} is a {type(space).__name__} space, but only Box, Discrete, MultiDiscrete, "
        "MultiBinary, Text, Dict and Tuple can be stored; convert or drop it with a wrapper"
    )


def owned(fields: Any, value: Any, path: Path, lead: Shape = ()) -> Any:
    """A copy of `value` with the nesting, dtypes and shapes of `fields`, after the axes `lead`."""
    if isinstance(fields, dict):
        if not isinstance(value, Mapping) or any(key not in value for key in fields):
            raise SchemaError(
                f"{label(path)} is {show(value)}, but its space has the keys {list(fields)}"
            )
        return {key: owned(part, value[key], (*path, key), lead) for key, part in fields.items()}
    if isinstance(fields, tuple):
        listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if not listed or len(value) != len(fields):
            raise SchemaError(
                f"{label(path)} is {show(value)}, but its space is a Tuple of {len(fields)}"
            )
        return tuple(owned(part, value[n], (*path, n), lead) for n, part in enumerate(fields))
    if fields.dtype == "str":
        # Objects, because NumPy's own strings lose their trailing NULs.
        text = np.array(value, object)
        if text.shape != lead or not all(isinstance(cell, str) for cell in text.flat):
            raise SchemaError(f"{label(path)} is {show(value)}, but its space is Text")
        return text

    given, shape = to_array(value, path), lead + fields.shape
    # Axes of length 1 may come or go, as when a number stands for a Box of one value.
    if given.shape != shape and given.squeeze().shape != tuple(n for n in shape if n != 1):
        raise SchemaError(f"{label(path)} has shape {given.shape}, but its space needs {shape}")
    array, lost = cast(given, dtype_named(fields.dtype))
    if lost is not None:
        raise SchemaError(
            f"{label(path)} has the value {lost}, which its space's {fields.dtype} cannot hold"
        )
    return array.reshape(shape).copy()

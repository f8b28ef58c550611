"""Rewards and end flags that have one number for each agent, and when such an episode ends."""

import functools
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .dtypes import NDArrayAny
from .fields import Shape


def agent_axis(shape: Shape) -> Shape | None:
    """`()` for one number per step, `(A,)` for one per agent, and None for any other shape."""
    if shape in ((), (1,)):
        return ()
    return shape[:1] if shape[1:] in ((), (1,)) and shape[0] else None


def by_agent(values: NDArrayAny, axes: int) -> NDArrayAny:
    """With one axis after the first `axes`. Its length is 1 for a value that the agents share."""
    return values.reshape(*values.shape[:axes], math.prod(values.shape[axes:]))


def agents_ended(flags: Iterable[NDArrayAny], axes: int = 1) -> NDArray[np.bool_]:
    """For each step and agent, whether any of one or more end flags is true, as a new array."""
    return functools.reduce(np.logical_or, (by_agent(f, axes).astype(np.bool_) for f in flags))

"""Checks on what a record holds. The kernels themselves check no bounds."""

import numpy as np

from replayhub.protocol.data.arrays import Array, unpack
from replayhub.protocol.data.dtypes import NDArrayAny

from .records import DamagedError


def column(packed: Array, dtype: str, *shape: int) -> NDArrayAny:
    require((packed.dtype, packed.shape) == (dtype, shape), "a misshapen column")
    return np.array(unpack(packed, "a column"))


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise DamagedError(f"a record has {otherwise}")

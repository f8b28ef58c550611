"""From a learner's new priorities to the message that sets them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..protocol import messages
from ..protocol.data.arrays import Array
from ..protocol.data.values import NO_ID, to_ids, to_priorities
from ..protocol.limits import MAX_ITEMS

_INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("int64", "float32", "float64"))


def pair_priorities(ids: Any, priorities: Any) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Both as flat arrays, which may be the caller's own. Padding has the priority 0."""
    ready = (
        type(ids) is type(priorities) is np.ndarray
        and ids.dtype is _INT64
        and (priorities.dtype is _FLOAT64 or priorities.dtype is _FLOAT32)
        and ids.shape == priorities.shape == (ids.size,)
        and ids.size <= MAX_ITEMS
    )
    if ready:
        priorities = priorities.astype(_FLOAT64, copy=False)
    else:
        ids = to_ids(ids)
        ids, priorities = ids.reshape(-1), to_priorities(priorities, ids.shape)
    if ids.size and ids.item(ids.argmin()) <= NO_ID:
        priorities = np.where(ids == NO_ID, 0.0, priorities)
    return ids, priorities


def priority_update(
    ids: NDArray[np.int64], priorities: NDArray[np.float64]
) -> messages.UpdatePriorities:
    """It holds copies of the two flat arrays."""
    return messages.UpdatePriorities(
        Array("int64", ids.shape, memoryview(ids.tobytes())),
        Array("float64", ids.shape, memoryview(priorities.tobytes())),
    )

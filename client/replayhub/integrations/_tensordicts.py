"""TorchRL's layout of a step, as a buffer's fields and back."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict
from tensordict.utils import is_non_tensor

from .. import SchemaError
from ..protocol.data.tree import Path, flatten, label

FLAGS = ("done", "terminated", "truncated")
# TorchRL has these under "next", and a buffer looks for them at the top. TorchRL's own at the top
# belong to the step before, so they make way.
_OUTCOME = ("reward", *FLAGS)
_DISPLACED = "previous_step"
# A field without values, whose shape is that of the batch axes that its group adds, as for agents.
_GROUP_AXES = "_batch_size"


def columns_of(data: Any) -> dict[Path, Any]:
    """The fields of a TensorDict, with its batch axes joined into one."""
    columns = {}
    for path, column in _leaves(data, (), data.ndim, math.prod(data.batch_size)):
        if path[0] == _DISPLACED:
            raise SchemaError(f"{label(path[:1])} has a name that the adapter needs: rename it")
        if path[0] in _OUTCOME:
            path = (_DISPLACED, *path)
        elif path[0] == "next" and path[1:2] and path[1] in _OUTCOME:
            path = path[1:]
        columns[path] = column
    return columns


def _leaves(group: Any, path: Path, axes: int, count: int) -> Iterator[tuple[Path, Any]]:
    for key in sorted(group.keys()):
        value, here = group.get(key), (*path, key)
        if isinstance(value, torch.Tensor):
            yield here, value.reshape(count, *value.shape[axes:])
        elif is_non_tensor(value):
            cells = np.empty(value.batch_size, object)
            cells[...] = value.tolist()
            yield here, cells.reshape(count, *cells.shape[axes:])
        else:
            if value.ndim > group.ndim:
                yield (*here, _GROUP_AXES), np.empty((count, *value.batch_size[axes:], 0), np.bool_)
            yield from _leaves(value, here, axes, count)


def tensordict_of(fields: dict[str, Any], shape: tuple[int, ...], device: Any) -> Any:
    """The reverse of `columns_of`, for tensors with the leading axes `shape`."""
    data = TensorDict(batch_size=shape, device=device)
    groups = {}
    for path, column in flatten(fields).items():
        if path[0] in _OUTCOME:
            path = ("next", *path)
        elif path[0] == _DISPLACED:
            path = path[1:]
        key = tuple(map(str, path))
        if key[-1] == _GROUP_AXES:
            groups[key[:-1]] = column.shape[:-1]
        elif column is not None:
            data.set(key, NonTensorStack.from_list(column) if isinstance(column, list) else column)
    # The innermost first, since a group's batch axes must lead those of its members.
    for key in sorted(groups, key=len, reverse=True):
        if key in data.keys(include_nested=True):
            data.get(key).batch_size = groups[key]
    return data

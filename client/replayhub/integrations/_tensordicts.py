"""TorchRL's layout of a step, as a buffer's fields and back."""

import math
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict
from tensordict.utils import is_non_tensor

from .. import SchemaError
from ..protocol.data.tree import Path, flatten, label
from ..protocol.interrupts import unless_interrupt

FLAGS = ("done", "terminated", "truncated")
# TorchRL has these under "next", and a buffer looks for them at the top. TorchRL's own at the top
# belong to the step before, so they make way.
_OUTCOME = ("reward", *FLAGS)
_DISPLACED = "previous_step"
# A field without values, whose shape is that of the batch axes that its group adds, as for agents.
_GROUP_AXES = "_batch_size"
# Under it, each member of a lazy stack has the keys in which the members differ.
_MEMBERS = "_members"
_DIFFERS = object()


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
    own = _differing_keys(group, axes)
    for number, member in enumerate(group.unbind(axes) if own else ()):
        here = (*path, _MEMBERS, str(number))
        if member.ndim > axes:
            yield _group_axes(member, here, axes, count)
        yield from _leaves(member.exclude(*{*member.keys()} - own), here, axes, count)
    for key in sorted({*group.keys()} - own):
        here = (*path, key)
        try:
            value = group.get(key)
        except unless_interrupt(RuntimeError) as error:
            raise SchemaError(
                f"{label(here)} cannot be stacked across steps: its shape may differ between "
                "agents, but not between steps or environments, so pad it"
            ) from error
        if isinstance(value, torch.Tensor):
            yield here, value.reshape(count, *value.shape[axes:])
        elif is_non_tensor(value):
            cells = np.empty(value.batch_size, object)
            cells[...] = value.tolist()
            yield here, cells.reshape(count, *cells.shape[axes:])
        else:
            if value.ndim > group.ndim or _differing_keys(value, axes):
                yield _group_axes(value, here, axes, count)
            yield from _leaves(value, here, axes, count)


def _group_axes(group: Any, path: Path, axes: int, count: int) -> tuple[Path, Any]:
    return (*path, _GROUP_AXES), np.empty((count, *group.batch_size[axes:], 0), np.bool_)


def _differing_keys(group: Any, axes: int) -> set[str]:
    """The keys that some members of a lazy stack lack, or have with another shape."""
    if not isinstance(group, LazyStackedTensorDict):
        return set()
    return {key for key, shape in _shapes(group, axes).items() if shape is _DIFFERS}


def _shapes(value: Any, axes: int) -> Any:
    """The shapes in one step, after the `axes` that count steps."""
    if isinstance(value, torch.Tensor):
        return value.shape[axes:]
    if is_non_tensor(value):
        return "text"
    if not isinstance(value, LazyStackedTensorDict):
        return {key: _shapes(member, axes) for key, member in value.items()}
    if value.stack_dim < axes:
        return _shapes(value.tensordicts[0], axes - 1)
    members = [_shapes(member, axes) for member in value.tensordicts]
    return {
        key: shape if all(other.get(key) == shape for other in members) else _DIFFERS
        for member in members
        for key, shape in member.items()
    }


def tensordict_of(
    fields: dict[str, Any], shape: tuple[int, ...], device: Any, json: Container[Path]
) -> Any:
    """The reverse of `columns_of`, for tensors with the leading axes `shape`."""
    data = TensorDict(batch_size=shape, device=device)
    groups = {}
    for path, column in flatten(fields).items():
        if path in json:
            column = _json_stack(column, len(shape))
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
            group = data.get(key)
            members = group.pop(_MEMBERS, None)
            group.batch_size = groups[key]
            if members is not None:
                data.set(key, _lazy_stack(group, members, len(shape)))
    return data


def _json_stack(values: Any, axes: int) -> Any:
    """`NonTensorStack.from_list` would take the lists in a value for batch axes."""
    if not axes:
        return NonTensorData(values, batch_size=())
    return NonTensorStack(*(_json_stack(value, axes - 1) for value in values))


def _lazy_stack(shared: Any, members: Any, axis: int) -> Any:
    parts = list(shared.unbind(axis))
    for number, own in members.items():
        parts[int(number)] = own.update(parts[int(number)])
    return LazyStackedTensorDict(*parts, stack_dim=axis)

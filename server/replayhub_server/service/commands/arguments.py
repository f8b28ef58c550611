"""Ids and priorities, which a request may give as a packed array or as a list."""

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Array, unpack
from replayhub.protocol.data.fields import Shape
from replayhub.protocol.data.values import to_ids, to_priorities
from replayhub.protocol.limits import MAX_ITEMS

from ...core.kernels import Floats, Ints


def read_ids(ids: messages.Ids) -> Ints:
    if not isinstance(ids, Array):
        return to_ids(ids)
    given = unpack(ids, "ids")
    # As the SDK sends them.
    return given.copy() if ids.dtype == "int64" and given.size <= MAX_ITEMS else to_ids(given)


def read_priorities(priorities: messages.Priorities, shape: Shape) -> Floats:
    if not isinstance(priorities, Array):
        return to_priorities(priorities, shape)
    given = unpack(priorities, "priorities")
    as_stored = priorities.dtype == "float64" and priorities.shape == shape
    return given.flatten() if as_stored else to_priorities(given, shape)

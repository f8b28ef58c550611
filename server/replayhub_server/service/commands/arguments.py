"""Ids and priorities, which a request may give as a packed array or as a list."""

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Array, unpack
from replayhub.protocol.data.fields import Shape
from replayhub.protocol.data.values import to_ids, to_priorities

from ...core.kernels import Floats, Ints


def read_ids(ids: messages.Ids) -> Ints:
    return to_ids(unpack(ids, "ids") if isinstance(ids, Array) else ids)


def read_priorities(priorities: messages.Priorities, shape: Shape) -> Floats:
    given = unpack(priorities, "priorities") if isinstance(priorities, Array) else priorities
    return to_priorities(given, shape)

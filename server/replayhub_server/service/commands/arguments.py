"""Ids and priorities, which a request may give as a packed array or as a list."""

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Array, unpack
from replayhub.protocol.data.fields import Shape
from replayhub.protocol.data.values import to_ids, to_priorities

from ...core import scratch
from ...core.kernels import Floats, Ints

# An id, its slot, its priority, and what it takes to find repeats among them.
_BYTES_PER_ID = 88


def read_ids(ids: messages.Ids) -> Ints:
    """Also asks for the scratch space in which the call works on these ids."""
    given = unpack(ids, "ids") if isinstance(ids, Array) else ids
    count = len(given) if isinstance(given, list) else getattr(given, "size", 1)
    scratch.need(_BYTES_PER_ID * count, count)
    return to_ids(given)


def read_priorities(priorities: messages.Priorities, shape: Shape) -> Floats:
    given = unpack(priorities, "priorities") if isinstance(priorities, Array) else priorities
    return to_priorities(given, shape)

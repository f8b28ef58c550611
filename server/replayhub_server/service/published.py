"""Named trees of arrays, such as a policy's weights. Only the newest of each is kept."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Leaf
from replayhub.protocol.data.leaves import unpack_values
from replayhub.protocol.data.tree import check_paths
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.limits import check_name

from ..core import scratch
from ..core.idempotency import IdempotencyLog
from .buffers.buffer_service import Resources, cached_reply
from .context import Context
from .waiting import Blocked, WaitQueue, WaitQueues

MAX_NAMES = 1024
# A leaf is several Python objects, and so is each key of its path and each axis of its shape.
_LEAF_BYTES, _KEY_BYTES, _AXIS_BYTES = 480, 96, 40


class PublishedValues:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._values: dict[str, messages.Fetched] = {}
        self._sizes: dict[str, int] = {}
        self._idempotency_log = IdempotencyLog()
        self._queue = WaitQueue("nothing to fetch")
        self._queues = WaitQueues(resources.requests, self._queue)

    def publish(self, name: str, request: messages.Publish, context: Context) -> messages.Version:
        check_name(name, "published")
        if (recalled := self._idempotency_log.recall(context.key, "publish")) is not None:
            return msgspec.msgpack.decode(recalled, type=messages.Version)
        if any(leaf.frames for leaf in request.value):
            raise InvalidRequestError("a published value cannot have coded frames")
        check_paths(unpack_values(request.value))
        if name not in self._values and len(self._values) >= MAX_NAMES:
            raise InvalidRequestError(
                f"{MAX_NAMES} names are published already, which is the limit: reuse one"
            )
        reply = messages.Version(self._version(request))
        # A copy may arrive after that of a newer value.
        if name not in self._values or self._values[name].version < reply.version:
            what = f"published value {name!r}"
            size = _kept_bytes(request.value)
            self._resources.budget.reserve((self, name), size, what)
            self._sizes[name] = size
            self._values[name] = messages.Fetched(reply.version, request.value)
        if (kept := cached_reply(context.key, "publish", reply)) is not None:
            self._idempotency_log.remember(kept)
        self._queues.wake()
        return reply

    def _version(self, request: messages.Publish) -> int:
        serials, seen = self._resources.serials, request.version or request.after
        if seen is not None:
            serials.follow(seen)
        own = serials.take(1)
        if request.version is not None and request.version > own:
            raise InvalidRequestError(
                f"version {request.version} is over a minute ahead of this server's clock"
            )
        return request.version or own

    async def fetch(self, name: str, request: messages.Fetch, context: Context) -> messages.Fetched:
        check_name(name, "published")

        def check() -> Blocked | None:
            if name not in self._values:
                return Blocked(f"{name!r} has not been published since the server started")
            if (version := self._values[name].version) <= request.newer_than:
                return Blocked(f"{name!r} has not been published again since version {version}")
            return None

        def read() -> messages.Fetched:
            # An unsent reply keeps its value alive, even after a newer one has come.
            scratch.need(self._sizes[name])
            return self._values[name]

        return await self._queues.serve(
            self._queue,
            context,
            check,
            read,
            check_key=lambda: (name, request.newer_than),
        )


def _kept_bytes(leaves: Sequence[Leaf]) -> int:
    """A leaf's data is a view, which keeps all of the request's body alive."""
    arrays = [array for leaf in leaves for array in (leaf, leaf.lengths) if array is not None]
    bodies = {id(array.data.obj): memoryview(array.data.obj).nbytes for array in arrays}
    return sum(bodies.values()) + sum(map(_object_bytes, leaves))


def _object_bytes(leaf: Leaf) -> int:
    keys = sum(
        _KEY_BYTES + 4 * len(key) if isinstance(key, str) else _KEY_BYTES for key in leaf.path
    )
    return _LEAF_BYTES * (1 if leaf.lengths is None else 2) + keys + _AXIS_BYTES * len(leaf.shape)


class PublishedValue(NamedTuple):
    """One name among the values, whether it has been published or not."""

    values: PublishedValues
    name: str

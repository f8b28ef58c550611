"""Named trees of arrays, such as a policy's weights. Only the newest of each is kept."""

import msgspec

from replayhub.protocol import messages
from replayhub.protocol.data.leaves import unpack_values
from replayhub.protocol.data.tree import check_paths
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.limits import check_name

from ..core.idempotency import IdempotencyLog
from .buffers.buffer_service import Shared, receipt
from .context import Call
from .waiting import Blocked, WaitingRoom, WaitQueue

MAX_NAMES = 1024


class PublishedValues:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._values: dict[str, messages.Fetched] = {}
        self._ledger = IdempotencyLog()
        self._line = WaitQueue("nothing to fetch")
        self._room = WaitingRoom(shared.calls, self._line)

    def publish(self, name: str, request: messages.Publish, call: Call) -> messages.Version:
        check_name(name, "published")
        if (recalled := self._ledger.recall(call.key, "publish")) is not None:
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
            self._shared.budget.reserve((self, name), call.body_bytes, f"published value {name!r}")
            self._values[name] = messages.Fetched(reply.version, request.value)
        if (kept := receipt(call.key, "publish", reply)) is not None:
            self._ledger.remember(kept)
        self._room.wake()
        return reply

    def _version(self, request: messages.Publish) -> int:
        serials, seen = self._shared.serials, request.version or request.after
        if seen is not None:
            serials.follow(seen)
        own = serials.take(1)
        if request.version is not None and request.version > own:
            raise InvalidRequestError(
                f"version {request.version} is over a minute ahead of this server's clock"
            )
        return request.version or own

    async def fetch(self, name: str, request: messages.Fetch, call: Call) -> messages.Fetched:
        check_name(name, "published")

        def check() -> Blocked | None:
            if name not in self._values:
                return Blocked(f"{name!r} has not been published since the server started")
            if (version := self._values[name].version) <= request.newer_than:
                return Blocked(f"{name!r} has not been published again since version {version}")
            return None

        return await self._room.serve(
            self._line,
            call,
            check,
            lambda: self._values[name],
            likeness=lambda: (name, request.newer_than),
        )

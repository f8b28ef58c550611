"""What a command knows about its caller, and which requests are in progress."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec import Struct

from replayhub.protocol.errors import ConflictError, ReplayHubError, ServerUnavailableError
from replayhub.protocol.limits import MAX_REPLY_BYTES

from ..core.idempotency import RequestKey, Revision
from .errors import OverloadedError

DEFAULT_TIMEOUT = 60.0
MAX_WAITERS = 4096
MAX_WAITING_BYTES = 2 << 30


async def _never() -> None:
    await asyncio.Event().wait()


def _working() -> str:
    return "the server is working on it"


class Context(Struct, eq=False):
    """One request, apart from its arguments. `Context()` suits a caller in the same process."""

    # A request that repeats its key takes effect once.
    key: RequestKey | None = None
    # The newest change that the caller has seen acknowledged.
    seen: Revision | None = None
    # "<group>:<number>", if the caller means a shard.
    shard: bytes | None = None
    # Seconds that it may wait for data or room.
    timeout: float = DEFAULT_TIMEOUT
    # The caller's name in the dashboard.
    sender: str = "unknown"
    # The memory that the request's arguments hold.
    request_bytes: int = 0
    # Returns once the caller has gone.
    disconnected: Callable[[], Awaitable[object]] = _never
    reply_limit: int = MAX_REPLY_BYTES
    # Whether the reply may hold `RowView`s, which the caller then sends without yielding.
    takes_row_views: bool = False

    # The service sets the rest. Whether the reply acknowledges a change, and the newest one:
    changed: bool = False
    acknowledged: Revision | None = None
    # Whether a restart took back the change `seen`.
    lost: bool = False
    progress: Callable[[], str] = _working
    # To call once nothing reads the reply's arrays any more, so that they can be used again.
    after_encoding: Callable[[], None] | None = None
    # While the request waits: ends the wait with an error.
    cancel: Callable[[ReplayHubError], None] | None = None


class ActiveRequests:
    """The requests in progress, by channel, and the bounds on those that wait."""

    def __init__(self) -> None:
        self._by_channel: dict[str, Context] = {}
        self._waiting: set[Context] = set()
        self._waiting_bytes = 0
        self._closed = False

    def enter(self, context: Context) -> None:
        self._check_open()
        if (key := context.key) is None:
            return
        earlier = self._by_channel.get(key.channel)
        if earlier is not None and earlier.key is not None:
            if earlier.key.sequence > key.sequence:
                raise ConflictError(f"channel {key.channel!r} has gone on to a later request")
            if earlier.cancel is not None:
                earlier.cancel(ServerUnavailableError("a retry took this request's place"))
        self._by_channel[key.channel] = context

    def leave(self, context: Context) -> None:
        if context.key is not None and self._by_channel.get(context.key.channel) is context:
            del self._by_channel[context.key.channel]

    def progress(self, channel: str) -> str | None:
        context = self._by_channel.get(channel)
        return None if context is None else context.progress()

    def start_waiting(self, context: Context) -> None:
        self._check_open()
        if len(self._waiting) >= MAX_WAITERS:
            raise OverloadedError(f"{MAX_WAITERS} requests are waiting already, which is the limit")
        if self._waiting_bytes + context.request_bytes > MAX_WAITING_BYTES:
            raise OverloadedError(
                f"waiting requests hold {MAX_WAITING_BYTES >> 30} GiB already, the limit"
            )
        self._waiting.add(context)
        self._waiting_bytes += context.request_bytes

    def stop_waiting(self, context: Context) -> None:
        self._waiting.remove(context)
        self._waiting_bytes -= context.request_bytes

    def close(self) -> None:
        self._closed = True
        for context in list(self._waiting):
            if context.cancel is not None:
                context.cancel(ServerUnavailableError("the server is shutting down"))

    def _check_open(self) -> None:
        if self._closed:
            raise ServerUnavailableError("the server is shutting down")

"""What a command knows about its caller."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from replayhub.protocol.errors import ReplayHubError
from replayhub.protocol.limits import MAX_REPLY_BYTES

from ..core.idempotency import RequestKey, Revision
from ..core.storage.disk_arena import DeferredRead

DEFAULT_TIMEOUT = 60.0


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
    # Its `SHARD_HEADER`, if the caller means a shard.
    shard: bytes | None = None
    # Seconds that it may wait for data or room.
    timeout: float = DEFAULT_TIMEOUT
    # The caller's name in the dashboard.
    sender: str = "unknown"
    # The memory that the request's arguments hold.
    request_bytes: int = 0
    # Returns once the caller has gone.
    disconnected: Callable[[], Awaitable[object]] = _never
    # The seconds that the caller has waited in earlier requests, as far as that is known.
    waited: float = 0
    # Its `AHEAD_HEADER`.
    ahead: int = 0
    reply_limit: int = MAX_REPLY_BYTES
    # How many times its arrays' size the reply takes beyond them, once it is encoded.
    reply_growth: int = 0
    # Whether the reply may hold `RowView`s, which the caller then sends without yielding.
    takes_row_views: bool = False

    # The service sets the rest. Whether the reply acknowledges a change, and the newest one:
    changed: bool = False
    acknowledged: Revision | None = None
    # Whether a restart took back the change `seen`.
    lost: bool = False
    progress: Callable[[], str] = _working
    # For a store to a shard: its `after`, which changes once any shard has served its client.
    stored_after: int | None = None
    # To call once nothing reads the reply's arrays any more, so that they can be used again.
    after_encoding: Callable[[], None] | None = None
    # Reads from the disk that fill the reply's arrays. They are done once the command has returned.
    reads: Sequence[DeferredRead] = ()
    # While the request waits: ends the wait with an error.
    cancel: Callable[[ReplayHubError], None] | None = None
    # Whether its wait cannot end by itself: it or the first in its line lacks items or memory.
    blocked: Callable[[], bool] = bool
    # Whether a later request of its channel has come.
    superseded: bool = False
    # Its part of the allowance, and its place among those who want more.
    held: int = 0
    arrival: int = 0
    # The most that any try at it has needed.
    needed: int = 0

"""What a buffer remembers about requests, so that a retry takes effect once."""

from collections import OrderedDict
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from replayhub.protocol.errors import ConflictError
from replayhub.protocol.messages import Rider

from .change import Count

MAX_CHANNELS = 16_384
_MAX_BOOTS = 64
# Outcomes under this size are bounded well enough by the number of channels.
_SMALL = 512


class RequestKey(NamedTuple):
    """Names a request. A channel has one request in flight, and its numbers only increase."""

    channel: str
    sequence: int


class Revision(NamedTuple):
    """Names a persistent change: the run of the server that made it, and its number."""

    boot: int
    number: Count


class CachedReply(Struct, frozen=True):
    """A channel's latest request that took effect, and what a retry of it is answered with."""

    channel: str
    sequence: int
    operation: str
    # None once it has been dropped to save memory.
    outcome: bytes | None

    @property
    def is_large(self) -> bool:
        return self.outcome is not None and len(self.outcome) > _SMALL


class SavedIdempotencyLog(Struct):
    revisions: list[Revision] = field(name="marks")
    replies: list[CachedReply] = field(name="receipts")


class IdempotencyLog:
    """The latest reply of each channel, and the latest revision of each run of the server."""

    def __init__(self, saved: SavedIdempotencyLog | None = None) -> None:
        self.latest = Revision(0, 0)
        self._last_of_boot: dict[int, int] = {}
        self._replies: OrderedDict[str, CachedReply] = OrderedDict()
        for revision in saved.revisions if saved else ():
            self.advance(revision)
        for reply in saved.replies if saved else ():
            self.remember(reply)

    def save(self) -> SavedIdempotencyLog:
        revisions = [Revision(*entry) for entry in self._last_of_boot.items()]
        return SavedIdempotencyLog(revisions, list(self._replies.values()))

    def advance(self, revision: Revision) -> None:
        self.latest = revision
        self._last_of_boot[revision.boot] = revision.number
        if len(self._last_of_boot) > _MAX_BOOTS:
            del self._last_of_boot[next(iter(self._last_of_boot))]

    def includes(self, revision: Revision) -> bool:
        return self._last_of_boot.get(revision.boot, -1) >= revision.number

    def has_seen(self, key: RequestKey | Rider) -> bool:
        reply = self._replies.get(key.channel)
        return reply is not None and reply.sequence >= key.sequence

    def recall(self, key: RequestKey | None, operation: str) -> bytes | None:
        """The outcome of this request if it has taken effect, or None if it is new."""
        if key is None or not self.has_seen(key):
            return None
        reply = self._replies[key.channel]
        if (reply.sequence, reply.operation) != (key.sequence, operation):
            raise ConflictError(
                f"request {key.sequence} ({operation}) of channel {key.channel!r} comes after "
                f"its request {reply.sequence} ({reply.operation}): numbers must increase"
            )
        if reply.outcome is None:
            raise ConflictError(
                f"this {operation} took effect, but its reply was lost and is no longer kept"
            )
        return reply.outcome

    def remember(self, reply: CachedReply) -> None:
        self._replies[reply.channel] = reply
        self._replies.move_to_end(reply.channel)
        if len(self._replies) > MAX_CHANNELS:
            self._replies.popitem(last=False)

    @property
    def channel_count(self) -> int:
        return len(self._replies)

    def keep_newest(self, count: int) -> None:
        while len(self._replies) > count:
            self._replies.popitem(last=False)

    def drop_outcome(self, key: RequestKey) -> None:
        """Free a request's outcome, and remember only that it took effect."""
        reply = self._replies.get(key.channel)
        if reply is not None and reply.sequence == key.sequence:
            self._replies[key.channel] = replace(reply, outcome=None)

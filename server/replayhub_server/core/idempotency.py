"""What a buffer remembers about requests, so that a retry takes effect once."""

import time
from collections import OrderedDict
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol.errors import ConflictError

from .change import Count

MAX_CHANNELS = 16_384
MAX_OUTCOME_BYTES = 256 << 20
OUTCOME_SECONDS = 600
_MAX_BOOTS = 64
# Outcomes under this size are bounded well enough by the number of channels.
_SMALL = 512


class Key(NamedTuple):
    """Names a request. A channel has one request in flight, and its numbers only increase."""

    channel: str
    sequence: int


class Mark(NamedTuple):
    """Names a change: the run of the server that made it, and its place in the buffer's history."""

    boot: int
    revision: Count


class CachedReply(Struct, frozen=True):
    channel: str
    sequence: int
    operation: str
    # None once it has been dropped to save memory.
    outcome: bytes | None

    @property
    def is_large(self) -> bool:
        return self.outcome is not None and len(self.outcome) > _SMALL


class SavedIdempotencyLog(Struct):
    marks: list[Mark]
    receipts: list[CachedReply]


class IdempotencyLog:
    def __init__(self, saved: SavedIdempotencyLog | None = None) -> None:
        self.latest = Mark(0, 0)
        self._last_of_boot: dict[int, int] = {}
        self._receipts: OrderedDict[str, CachedReply] = OrderedDict()
        # By channel, oldest first: the size of a large outcome, and when it came.
        self._large: dict[str, tuple[int, float]] = {}
        self._large_bytes = 0
        for mark in saved.marks if saved else ():
            self.advance(mark)
        for receipt in saved.receipts if saved else ():
            self.remember(receipt)

    def save(self) -> SavedIdempotencyLog:
        marks = [Mark(*entry) for entry in self._last_of_boot.items()]
        return SavedIdempotencyLog(marks, list(self._receipts.values()))

    def advance(self, mark: Mark) -> None:
        self.latest = mark
        self._last_of_boot[mark.boot] = mark.revision
        if len(self._last_of_boot) > _MAX_BOOTS:
            del self._last_of_boot[next(iter(self._last_of_boot))]

    def includes(self, mark: Mark) -> bool:
        return self._last_of_boot.get(mark.boot, -1) >= mark.revision

    def has_seen(self, key: Key) -> bool:
        receipt = self._receipts.get(key.channel)
        return receipt is not None and receipt.sequence >= key.sequence

    def recall(self, key: Key | None, operation: str) -> bytes | None:
        """The outcome of this request if it has taken effect, or None if it is new."""
        if key is None or not self.has_seen(key):
            return None
        receipt = self._receipts[key.channel]
        if (receipt.sequence, receipt.operation) != (key.sequence, operation):
            raise ConflictError(
                f"request {key.sequence} ({operation}) of channel {key.channel!r} comes after "
                f"its request {receipt.sequence} ({receipt.operation}): numbers must increase"
            )
        if receipt.outcome is None:
            raise ConflictError(
                f"this {operation} took effect, but its reply was lost and is no longer kept"
            )
        return receipt.outcome

    def remember(self, receipt: CachedReply) -> None:
        self._release(receipt.channel)
        self._receipts[receipt.channel] = receipt
        self._receipts.move_to_end(receipt.channel)
        if len(self._receipts) > MAX_CHANNELS:
            self._release(self._receipts.popitem(last=False)[0])
        if receipt.is_large:
            size = len(receipt.outcome or b"")
            self._large[receipt.channel] = (size, time.monotonic())
            self._large_bytes += size
            while self._large_bytes > MAX_OUTCOME_BYTES and len(self._large) > 1:
                self._drop_outcome(next(iter(self._large)))

    def expire(self) -> None:
        """Free the large outcomes that nobody has asked for again."""
        oldest = time.monotonic() - OUTCOME_SECONDS
        for channel in [channel for channel, (_, at) in self._large.items() if at < oldest]:
            self._drop_outcome(channel)

    def _drop_outcome(self, channel: str) -> None:
        self._release(channel)
        self._receipts[channel] = replace(self._receipts[channel], outcome=None)

    def _release(self, channel: str) -> None:
        self._large_bytes -= self._large.pop(channel, (0, 0))[0]

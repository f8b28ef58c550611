"""Bounds the replies that all buffers together keep for retries."""

import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from ..core.idempotency import MAX_CHANNELS, CachedReply, IdempotencyLog, RequestKey

KEPT_SECONDS = 600
# For this long after its sending began, an unsent reply is kept even if other calls must wait.
UNSENT_SECONDS = 60
# What a log holds for a channel whose reply is not large.
_CHANNEL_BYTES = 1024


@dataclass(slots=True)
class _Kept:
    log: IdempotencyLog
    sequence: int
    size: int
    since: float
    unsent: bool = False


class KeptReplies:
    """A client whose reply was dropped gets an error if it asks again, and never a second draw."""

    def __init__(self, share: int, on_freed: Callable[[], None]) -> None:
        self.size = 0
        self._share, self._on_freed = share, on_freed
        # By channel, oldest first.
        self._kept: dict[str, _Kept] = {}
        # The channels with a request in progress, whose reply has yet to reach its connection.
        self.in_progress: Container[str] = ()

    def remember(self, log: IdempotencyLog, reply: CachedReply) -> None:
        """Put any reply in a log."""
        if reply.channel in self._kept:
            self.forget(reply.channel)
        log.remember(reply)
        if reply.is_large:
            self._add(log, reply)

    def move(self, old: IdempotencyLog, new: IdempotencyLog) -> None:
        """Count the replies of `new`, which was loaded or copied, in place of those of `old`."""
        for reply in new.save().replies:
            kept = self._kept.get(reply.channel)
            if reply.is_large and kept and kept.log in (old, new):
                kept.log = new
            elif reply.is_large:
                self.remember(new, reply)
        if old is not new:
            self.forget_log(old)

    def _add(self, log: IdempotencyLog, reply: CachedReply) -> None:
        size = len(reply.outcome or b"")
        if self.size + size > self._share:
            sent = {name: one.size for name, one in self._kept.items() if not self._is_unsent(name)}
            self._free(sum(sent.values()) + size - self._share, list(sent))
        self._kept[reply.channel] = _Kept(log, reply.sequence, size, time.monotonic())
        self.size += size

    def _is_unsent(self, channel: str) -> bool:
        return self._kept[channel].unsent or channel in self.in_progress

    def set_unsent(self, key: RequestKey | None, unsent: bool) -> None:
        """A reply is unsent while its client is slow to read it, or was cut off for that."""
        if (
            key is not None
            and (kept := self._kept.get(key.channel))
            and kept.sequence == key.sequence
        ):
            was_unsent, kept.unsent = kept.unsent, unsent
            if was_unsent and not unsent:
                self._on_freed()

    def acknowledge(self, key: RequestKey) -> None:
        """A channel's next request shows that it has the reply to the last."""
        if (kept := self._kept.get(key.channel)) and kept.sequence < key.sequence:
            self.forget(key.channel)

    def forget(self, channel: str) -> None:
        if kept := self._kept.pop(channel, None):
            kept.log.drop_outcome(RequestKey(channel, kept.sequence))
            self.size -= kept.size
            self._on_freed()

    def forget_log(self, log: IdempotencyLog) -> None:
        for channel in [channel for channel, kept in self._kept.items() if kept.log is log]:
            self.forget(channel)

    def expire(self) -> None:
        """An unsent reply stays, since a learner may pause for any time with a prefetched batch."""
        oldest = time.monotonic() - KEPT_SECONDS
        for channel, kept in list(self._kept.items()):
            if kept.since < oldest and not self._is_unsent(channel):
                self.forget(channel)

    def bound_channels(self, logs: Sequence[IdempotencyLog]) -> None:
        """Small replies get a share of the same size. The longest logs lose their oldest."""
        counts, each = [log.channel_count for log in logs], MAX_CHANNELS
        most = max(self._share // _CHANNEL_BYTES, 2 * MAX_CHANNELS)
        while sum(min(count, each) for count in counts) > most:
            each -= each // 16 + 1
        for log in logs:
            log.keep_newest(each)

    def free(self, size: int) -> None:
        """Drop the replies that are least likely to be asked for, because a call needs room."""
        oldest, kept = time.monotonic() - UNSENT_SECONDS, self._kept
        channels = [name for name in kept if not self._is_unsent(name) or kept[name].since < oldest]
        self._free(size, sorted(channels, key=self._is_unsent))

    def _free(self, size: int, channels: list[str]) -> None:
        goal = self.size - size
        for channel in channels:
            if self.size > goal:
                self.forget(channel)

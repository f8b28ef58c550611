"""The latest drops."""

import itertools
import time
from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from replayhub.protocol.limits import MAX_DROP_KEY_BYTES, MAX_DROPS
from replayhub.protocol.messages import DropReason
from replayhub.protocol.rollouts import Drop

from ..change import Counters


class DropLog:
    """A shard numbers its drops `by_clock`, so that a client can merge the shards' logs."""

    def __init__(self, *, by_clock: bool = False) -> None:
        self._drops: deque[Drop] = deque()
        self._key_bytes = 0
        self.by_clock, self._now = by_clock, 0

    def now(self) -> int:
        """A number that every later drop's will be above. With `by_clock`, it is a microsecond."""
        self.skip_past(self._drops[-1].number if self._drops else 0)
        if self.by_clock:
            self.skip_past(time.time_ns() // 1000)
        return self._now

    def skip_past(self, number: int) -> None:
        """Whoever follows the log would miss a drop whose number had been used before."""
        self._now = max(self._now, number)

    def extend(self, drops: Sequence[Drop]) -> None:
        self._drops += drops
        self._key_bytes += sum(map(key_bytes, drops))
        while len(self._drops) > MAX_DROPS or self._key_bytes > MAX_DROP_KEY_BYTES:
            self._key_bytes -= key_bytes(self._drops.popleft())

    def after(self, number: int) -> list[Drop]:
        newer = itertools.takewhile(lambda drop: drop.number > number, reversed(self._drops))
        return list(newer)[::-1]

    def all(self) -> tuple[Drop, ...]:
        return tuple(self._drops)


def key_bytes(drop: Drop) -> int:
    return len(drop.key.encode()) if isinstance(drop.key, str) else 0


def record_drops(
    log: DropLog,
    counters: Counters,
    reason: DropReason,
    count: int,
    items: int,
    last_keys: Sequence[int | str],
) -> tuple[Counters, list[Drop]]:
    """For `count` drops of `items` in all. Only the last MAX_DROPS of them need a key."""
    by_reason = counters.drops()
    first = log.now() + 1 + (0 if log.by_clock else count - len(last_keys))
    counters = replace(
        counters,
        **{f"dropped_{reason}": by_reason[reason] + count},
        dropped_items=counters.dropped_items + items,
    )
    return counters, [Drop(number, key, reason) for number, key in enumerate(last_keys, first)]

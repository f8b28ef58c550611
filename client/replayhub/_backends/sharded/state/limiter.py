"""Holds calls to the limiter of the whole buffer, as `protocol/limiter.py` describes."""

import math
import os
import time
from collections.abc import Iterable

from msgspec.structs import replace

from ....protocol import commands, limiter
from ....protocol.errors import ReplayHubError, ServerUnavailableError
from ....protocol.interrupts import unless_interrupt
from ....protocol.limiter import Place, ShardBalance, Side
from ..servers import call_each
from .remote_shard import RemoteShard
from .shard_map import ShardMap

# The line ends a wait when the other side has done enough. This is for all other changes.
_LONGEST_PAUSE = 0.25
# Beyond its timeout, for a call that only waits to learn what the calls ahead of it come to.
_GRACE_SECONDS = 0.5


class ShardedLimiter:
    """Threads share it without a lock, since each of its values is replaced whole."""

    def __init__(self, shard_map: ShardMap) -> None:
        self.shard_map = shard_map
        # As last heard. If it is wrongly false, shards refuse a call, and so set it right.
        self.active = bool(shard_map.config.get("samples_per_insert"))
        self._known: tuple[float, tuple[ShardBalance, ...]] = -math.inf, ()

    def known(self) -> tuple[ShardBalance, ...]:
        at, balances = self._known
        return balances if time.monotonic() - at < limiter.KNOWN_SECONDS else ()

    def read(self, holder: RemoteShard, place: Place) -> list[ShardBalance] | None:
        """Each shard's balance, or a lost one's last. None until the holder has heard a guess."""
        last = {one.number: one for one in place.known}
        asked = {
            shard: limiter.ReadBalance(last.get(shard.number))
            for shard in self.shard_map.shards
            if shard is not holder
        }
        replies = self.shard_map.ask(commands.READ_BALANCE, asked, every=False)
        found = last | {one.number: one for one in (place.own, *replies.values())}
        unknown = [shard.number for shard in asked if shard.number not in found]
        balances = [*found.values(), *_guess(unknown, place.own, found.values())]
        self._known = time.monotonic(), tuple(balances)
        return None if unknown else balances


def _guess(
    numbers: list[int], like: ShardBalance, others: Iterable[ShardBalance]
) -> list[ShardBalance]:
    """For shards that were lost before anyone read them: the limiter has held until now."""
    if not numbers:
        return []
    whole = like.ratio * min(sum(one.inserted for one in others) - like.min_size, 0)
    each = (whole - sum(one.balance for one in others)) / len(numbers)
    empty = replace(like, boot=0, at=0.0, balance=each, size=0, inserted=0, sampled=0)
    return [replace(empty, number=number) for number in numbers]


class Ticket:
    """One call's place in the line. It does no I/O while the buffer has no limiter.

    Ask `why_wait`, with a `pause` after each reason. Once the call is made or given up, `leave`.
    """

    def __init__(self, shared: ShardedLimiter, side: Side, count: int) -> None:
        self._shared, self._side, self._count = shared, side, count
        self._name = ""
        # The shard whose line it is in, and that shard's answer until it is used.
        self._holder: RemoteShard | None = None
        self._place: Place | None = None
        self._excess = 0.0
        # What the call's requests tell the shards.
        self.admitted = False
        # How long past its timeout the call should wait for the last reason.
        self.grace = 0.0

    @property
    def is_waiting(self) -> bool:
        return self._excess > 0

    def why_wait(self) -> str | None:
        self._excess, self.grace = 0.0, 0.0
        while self._shared.active:
            if self._place is None:
                self._join()
            holder, place, self._place = self._holder, self._place, None
            if holder is None or place is None:
                continue
            if not place.own.ratio:
                self._shared.active, self.admitted = False, True
            elif balances := self._shared.read(holder, place):
                reason = self._judge(place, balances)
                self.admitted = reason is None
                return reason
        return None

    def _judge(self, place: Place, balances: list[ShardBalance]) -> str | None:
        own, stores = place.own, self._side == "store"
        size = sum(one.size for one in balances)
        if stores and (place.wanted or size + place.ahead < own.min_size):
            return None
        # Each shard's share of min_size is rounded, which must not tip a balance of exactly 0.
        balance = round(math.fsum(one.balance for one in balances), 6)
        past = (balance if stores else -balance) - own.tolerance
        self._excess = past + place.ahead * (own.ratio if stores else 1)
        if not self.is_waiting:
            return None
        if past > 0 and not (stores and size < own.min_size):
            counts = sum(b.inserted for b in balances), sum(b.sampled for b in balances)
            settings = own.ratio, own.tolerance, own.min_size
            reason = limiter.explain(balance, *settings, *counts, sharded=True)
        else:
            self.grace = _GRACE_SECONDS
            reason = (
                f"the limiter first lets earlier {self._side}s pass, which may take the balance of "
                f"samples_per_insert={own.ratio:g} past the tolerance of {own.tolerance:g}"
            )
        lost = [str(server.lost) for server in self._shared.shard_map.servers if server.lost]
        return "; ".join([reason, *lost])

    def pause(self, seconds: float, reason: str, waited: float) -> None:
        """In the line, so that its shard's dashboard and `info()` tell of the wait."""
        self._join(min(seconds, _LONGEST_PAUSE), reason, waited)

    def _join(self, seconds: float = 0, reason: str = "", waited: float = 0) -> None:
        shard_map = self._shared.shard_map
        if (holder := shard_map.live()[0]) is not self._holder:
            self.leave()
        self._holder, self._name = holder, self._name or os.urandom(12).hex()
        message = limiter.JoinLine(
            *(self._side, self._name, self._count, self._shared.known()),
            *(max(self._excess, 0.0), reason[:2000], waited),
        )
        request = holder.endpoint.request(commands.JOIN_LINE, message, seconds)
        (outcome,) = call_each([(holder.server, request)])
        if isinstance(outcome, Place):
            self._place = outcome
        elif not isinstance(outcome, ServerUnavailableError):
            raise shard_map.error_from(holder, outcome)

    def leave(self) -> None:
        """It never fails, since the call has its outcome, and a ticket that is left expires."""
        if (holder := self._holder) is None:
            return
        message = limiter.LeaveLine(self._side, self._name, self.admitted)
        self._holder, self._place, self._excess, self.grace = None, None, 0.0, 0.0
        self.admitted = False
        try:
            self._shared.shard_map.ask(commands.LEAVE_LINE, {holder: message}, every=False)
        except unless_interrupt(ReplayHubError):
            return

"""One take: split as a sample is, but whatever does not fill the batch is given back."""

import random
import time

from msgspec.structs import replace

from ....protocol import messages, rollouts
from ....protocol.data.tree import dotted
from ....protocol.errors import (
    LimitedShardError,
    ReplayHubError,
    ServerUnavailableError,
    WaitTimeoutError,
    counted,
    show,
)
from ....protocol.interrupts import unless_interrupt
from ...claims import Claim
from ..leases import whole_name
from ..state.remote_shard import RemoteShard
from ..state.shard_map import ShardMap
from ..state.stats import StatsCache
from . import splitting
from .sampler import PendingSample, ShardedSampler

_Stats = dict[RemoteShard, messages.ShardStats]
# Items that lack a field come oldest first and unweighted, whatever the buffer's sampler.
_UNFILLED = messages.DeliveryTraits(
    consumes=False, blocks=False, by_mass=False, order=messages.DrawOrder()
)
# Not the global generator: a retry must not change a seeded program's numbers.
_jitter = random.SystemRandom().uniform


class ShardedTaker(ShardedSampler):
    def __init__(
        self, shard_map: ShardMap, stats: StatsCache, request: rollouts.Take, claims: list[Claim]
    ) -> None:
        super().__init__(shard_map, stats, skeletons=None)
        self._request, self._claims, self._attempts = request, claims, 0
        if request.missing is not None:
            self._traits, self._is_draw = _UNFILLED, False

    def take(self, timeout: float) -> messages.Rows:
        rows = self._repeat(lambda request, afresh: self._try(), self._request, timeout)
        assert isinstance(rows, messages.Rows)
        return rows

    def can_prefetch(self, request: messages.Sample) -> bool:
        return False

    def _try(self) -> messages.Rows | str | None:
        self._release_claims()
        started, request = time.monotonic(), self._with_race(self._request)
        all_stats = self._stats.for_take(request)
        if reason := self._why_wait(self._lack(all_stats)):
            return reason
        drawable = sum(stats.drawable for stats in all_stats.values())
        # A late release of an earlier attempt must not end this one's lease.
        self._attempts += 1
        name = f"{request.name}-{self._attempts}"
        request = replace(request, n=min(request.n, drawable), name=name)
        asked = self._split(request, all_stats)
        given = self._ask(asked)
        if len(given) < (1 if request.partial else len(asked)):
            self._release_claims()
            # Takers that each got a part of the last batch must not try again in step.
            self._shard_map.servers[0].context.waiting.sleep(
                _jitter(0, min(time.monotonic() - started, 0.1))
            )
            return None
        shares = dict(zip(all_stats, splitting.shares(list(all_stats.values())), strict=True))
        parts = [self._rows(rows, shares[shard]) for shard, rows in given.items()]
        rows = self._merge(PendingSample(request, all_stats, [], started), parts)
        rows.lease = whole_name(name, given)
        return rows

    def _lack(self, all_stats: _Stats) -> str | None:
        request = self._request
        needed = 1 if request.partial else request.n
        if (field := request.missing) is None:
            return self._stats.lack(all_stats, needed)
        if (free := sum(stats.drawable for stats in all_stats.values())) >= needed:
            return None
        name = show(field if isinstance(field, str) else dotted(field))
        reason = f"it has {counted(free, 'item')} without {name} to lease and needs {needed:,}"
        lost = [str(server.lost) for server in self._shard_map.servers if server.lost]
        return "; ".join([reason, *lost])

    def _ask(self, asked: dict[RemoteShard, rollouts.Take]) -> dict[RemoteShard, messages.Rows]:
        """The rows of the shards that could give their parts."""
        claims, given = {}, {}
        for shard, request in asked.items():
            claims[shard] = claim = Claim.prepare(shard.endpoint, request, 0, self._claims)
            claim.send()
        for shard, claim in claims.items():
            try:
                given[shard] = claim.finish(self._claims, shard.server.finish)
            except unless_interrupt(WaitTimeoutError, ServerUnavailableError):
                continue
            except unless_interrupt(LimitedShardError):
                self._stats.limiter.active = True
            except unless_interrupt(ReplayHubError) as error:
                raise self._shard_map.error_from(shard, error) from None
        return given

    def _release_claims(self) -> None:
        """Those of attempts that failed. A lost shard's stay, for when it is back."""
        live = [shard.endpoint for shard in self._shard_map.shards if not shard.server.lost]
        for claim in self._claims.copy():
            claim.in_batch = False
            try:
                if claim.endpoint in live:
                    claim.release()
                    self._claims.remove(claim)
            except unless_interrupt(ReplayHubError):
                continue

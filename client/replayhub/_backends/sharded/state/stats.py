"""What each shard last said of its mass, and what consuming samples have left over."""

import functools
import logging
import math
import os
import time
from collections.abc import Hashable
from operator import attrgetter

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ...._collection import when_collected
from ...._lifecycle import on_fork
from ...._transport.channel import Channel
from ....protocol import commands, messages, rollouts
from ....protocol.errors import InvalidRequestError, counted
from ...unfinished import CallState
from ..rows import join
from .limiter import ShardedLimiter
from .remote_shard import RemoteShard
from .shard_map import ShardMap

log = logging.getLogger("replayhub")

FRESH_SECONDS = 1.0
_MAX_KINDS = 64
# The options of a sample on which a shard's statistics depend.
_KIND_OF = attrgetter(
    *("sequence_length", "pad", "cross_episodes", "stride", "whole_episodes"),
    *("n_step", "replace", "normalize"),
)


class SamplePart(Struct, frozen=True):
    """A request to one shard. `share` was that shard's chance at each draw."""

    shard: RemoteShard
    channel: Channel
    share: float
    # The number of the last update that it carries.
    last_update: int


class Leftovers:
    """Rows that shards have given up but no batch has taken, and requests that may hold more.

    Each moves between here and a call in one statement that calls nothing. So neither an interrupt
    nor another thread can find it in both places, or in none.
    """

    def __init__(self, name: str) -> None:
        self._held = CallState()
        when_collected(self, functools.partial(_warn_of_loss, name, self._held, os.getpid()))

    def lend(self, call: CallState) -> None:
        held = self._held
        call.rows, held.rows = call.rows + held.rows, ()
        call.parts, held.parts = call.parts + held.parts, ()

    def take_back(self, call: CallState, but: int = 0) -> None:
        """Its requests, and all but the first `but` of its rows."""
        while call.parts:
            self.keep_unanswered(call)
        place = 0
        while but and place < len(call.rows):
            rows = call.rows[place]
            if (count := rows.ids.shape[0]) > but:
                halves = join([rows], np.arange(but)), join([rows], np.arange(but, count))
                call.rows = call.rows[:place] + halves + call.rows[place + 1 :]
            place, but = place + 1, max(but - count, 0)
        held = self._held
        call.rows, held.rows = call.rows[:place], call.rows[place:] + held.rows

    def keep_unanswered(self, call: CallState) -> None:
        """Its first request, whose number of updates means nothing to the next to take it."""
        held, part = self._held, replace(call.parts[0], last_update=0)
        call.parts, held.parts = call.parts[1:], (*held.parts, part)


def _warn_of_loss(name: str, held: CallState, owner: int) -> None:
    if held.rows and os.getpid() == owner:
        count = sum(part.ids.shape[0] for part in held.rows)
        log.warning("lost %s from %r that filled no batch", counted(count, "consumed item"), name)


class StatsCache:
    """Threads share it without a lock, which costs at worst an extra request."""

    def __init__(self, shard_map: ShardMap) -> None:
        self._shard_map, self.limiter = shard_map, ShardedLimiter(shard_map)
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self._known: dict[Hashable, dict[RemoteShard, tuple[messages.ShardStats, float]]] = {}
        self._changed_at: dict[RemoteShard, float] = {}
        self._sizes: dict[RemoteShard, int] = {}
        self._leftovers: dict[str, Leftovers] = {}
        self._rng: np.random.Generator | None = None

    def changed(self, shard: RemoteShard) -> None:
        """This client has changed the shard, so its next sample must not use the old mass."""
        self._changed_at[shard] = time.monotonic()

    def all_changed(self) -> None:
        for shard in self._shard_map.shards:
            self.changed(shard)

    def _of(self, r: messages.Sample) -> dict[RemoteShard, tuple[messages.ShardStats, float]]:
        kind = _KIND_OF(r), r.hindsight is None, r.beta is None, not r.offsets, not r.burn_in
        if (known := self._known.get(kind)) is None:
            if len(self._known) > _MAX_KINDS:
                self._known = {}
            known = self._known.setdefault(kind, {})
        return known

    def note(
        self,
        request: messages.Sample,
        shard: RemoteShard,
        stats: messages.ShardStats,
        asked_at: float,
    ) -> None:
        known = self._of(request)
        if shard not in known or asked_at >= known[shard][1]:
            known[shard], self._sizes[shard] = (stats, asked_at), stats.size
            shard.sampled = asked_at, stats.size

    def current(
        self, request: messages.Sample, *, afresh: bool
    ) -> dict[RemoteShard, messages.ShardStats]:
        """Those of the shards that answer: one or more."""
        shard_map, known, changed_at = self._shard_map, self._of(request), self._changed_at
        while True:
            now, live = time.monotonic(), shard_map.live()
            current = {}
            for shard in () if afresh else live:
                if (heard := known.get(shard)) and (
                    now - FRESH_SECONDS < heard[1] > changed_at.get(shard, -math.inf)
                ):
                    current[shard] = heard[0]
            if len(current) < len(live):
                due = [shard for shard in live if shard not in current]
                confirms = shard_map.traits.must_confirm
                asked = dict.fromkeys(due, replace(request, riders=(), follows_traits=confirms))
                replies = shard_map.ask(commands.SHARD_STATS, asked, every=False)
                for shard, stats in replies.items():
                    self.note(request, shard, stats, now)
                current |= replies
                current = {shard: current[shard] for shard in live if shard in current}
            if current:
                return current

    def for_take(self, request: rollouts.Take) -> dict[RemoteShard, messages.ShardStats]:
        """Like `current`, but not kept: no sample may use those of the items that lack a field."""
        asked = replace(request, follows_traits=self._shard_map.traits.must_confirm)
        replies = self._shard_map.ask_live(commands.TAKE_STATS, asked)
        self._sizes |= {shard: stats.size for shard, stats in replies.items()}
        return replies

    def lack(self, all_stats: dict[RemoteShard, messages.ShardStats], n: int) -> str | None:
        """Why `n` cannot be drawn. A lost shard still counts toward min_size."""
        some, size = next(iter(all_stats.values())), 0
        for shard in self._shard_map.shards:
            size += self._sizes.get(shard, 0)
        unlinked = [stats.unlinked for stats in all_stats.values() if stats.size]
        if unlinked and all(unlinked) and len(all_stats) == len(self._shard_map.shards):
            raise InvalidRequestError(unlinked[0])
        drawable = sum(stats.drawable for stats in all_stats.values())
        needed = 1 if some.replace else n
        if size >= some.min_size and drawable >= needed:
            return None
        lacks = [f"on {s.server.url}, {own.lack}" for s, own in all_stats.items() if own.lack]
        lost = [str(server.lost) for server in self._shard_map.servers if server.lost]
        if max(size, needed) < some.min_size:
            reason = f"it holds {counted(size, 'item')} and min_size is {some.min_size:,}"
        elif drawable:
            plain = all(own.drawable == own.size for own in all_stats.values())
            things = counted(drawable, "item") if plain else f"{drawable:,} that can be drawn"
            reason = f"it holds {things} and the batch needs {n:,} distinct ones"
            reason = "; ".join([reason, *lacks])
        else:
            empty = "the shards that answer are empty" if lost else "it is empty"
            reason = "; ".join(lacks) or empty
        return "; ".join([reason, *lost])

    def leftovers(self, request: messages.Sample) -> Leftovers:
        """Rows suit any request that gives them the same fields and shape."""
        key = repr(replace(request, n=1, beta=None, normalize="batch", replace=None))
        return self._leftovers.get(key) or self._leftovers.setdefault(
            key, Leftovers(self._shard_map.name)
        )

    def rng(self) -> np.random.Generator:
        self._rng = self._rng or self._shard_map.new_generator()
        return self._rng

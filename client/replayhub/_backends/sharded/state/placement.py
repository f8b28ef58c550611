"""Which shard one writer's new episodes go to."""

import itertools
import math
import time

import numpy as np

from ....protocol import commands, messages
from .shard_map import RemoteShard, ShardMap
from .stats import FRESH_SECONDS

# A writer moves on after this share of a shard's capacity.
_TURN = 1 / 8


class Placement:
    """It stays on one shard for a turn, which keeps its episodes linked to one another.

    While there is room, the next is drawn by its room, so that writers who know the same do not
    all go one way. After that it is the one that this writer has given least, or longest ago.
    """

    def __init__(self, shard_map: ShardMap) -> None:
        self._shard_map = shard_map
        self._fills: dict[RemoteShard, tuple[messages.Fill, float]] = {}
        self._given: dict[RemoteShard, float] = {}
        self._given_at: dict[RemoteShard, int] = {}
        self._clock = itertools.count(1)
        self._target: RemoteShard | None = None
        self._turn = 0
        self._rng: np.random.Generator | None = None
        self.has_seen_an_end = False
        # No episode starts in the last so many slots of a shard, while another has more.
        self.margin = 0

    def room(self, shard: RemoteShard) -> int:
        room = self._fills[shard][0].room if shard in self._fills else 0
        if self.margin and any(fill.room > self.margin for fill, _ in list(self._fills.values())):
            return max(room - self.margin, 0)
        return room

    def capacity(self, shard: RemoteShard) -> int:
        """In items, also where max_bytes is what bounds it."""
        fill = self._fills[shard][0] if shard in self._fills else None
        return max(fill.size + fill.room, 1) if fill else 1

    def longest_episode(self) -> float:
        """That any shard could hold. One that has not been heard yet must not cut them all."""
        return max(min(map(self.capacity, list(self._fills)), default=math.inf), 2)

    def note(self, shard: RemoteShard, fill: messages.Fill | None, count: int) -> None:
        if fill is not None:
            self._fills[shard] = fill, time.monotonic()
        self._given[shard] = self._times_filled(shard) + count / self.capacity(shard)
        self._given_at[shard] = next(self._clock)
        self._turn += count * (shard is self._target)

    def _times_filled(self, shard: RemoteShard) -> float:
        """How often this writer has filled it. One fill replaces all, so none is further behind."""
        return max(self._given.get(shard, 0), max(self._given.values(), default=0) - 1)

    def forget(self) -> None:
        """Ask every shard again before the next store."""
        self._target = None
        self._fills = {s: (fill, -math.inf) for s, (fill, _) in self._fills.copy().items()}

    def choose(self, count: int, *, whole: bool, endless: bool) -> tuple[RemoteShard, int]:
        """A shard, and how many of `count` rows it should get.

        `whole` prefers one with room for all. With `endless`, moving cuts an episode, so a turn
        lasts until the shard holds nothing older.
        """
        target, live = self._target, self._shard_map.live()
        needed = count if whole else 1
        if (
            target is None
            or target.server.lost
            or self._turn >= self._turn_length(target, endless)
            or (self.room(target) < needed and any(self.room(s) > self.room(target) for s in live))
        ):
            target, live = self._move(needed)
        spare = sum(map(self.room, live))
        # Rows that later ones would evict anyway need not be spread. Two fills are sure to replace
        # what every shard held before.
        overflow = max(count - 2 * sum(map(self.capacity, live)), 0)
        if spare and ((room := self.room(target)) < spare or self.margin):
            return target, min(count, room + overflow)
        turn = self._turn_length(target, endless)
        if count <= (max(turn, spare) if whole else turn - self._turn):
            return target, count
        share = min(count // len(live), self.capacity(target))
        most = turn - self._turn if endless else max(turn, share, spare)
        return target, min(count, most + overflow)

    def _turn_length(self, shard: RemoteShard, endless: bool) -> int:
        return self.capacity(shard) if endless else math.ceil(self.capacity(shard) * _TURN)

    def _move(self, needed: int) -> tuple[RemoteShard, list[RemoteShard]]:
        live = self._refresh()
        self._rng = self._rng or self._shard_map.new_generator()
        rooms = np.array([self.room(shard) for shard in live], np.float64)
        if rooms.any():
            rooms *= rooms >= min(needed, rooms.max())
            target = live[self._rng.choice(len(live), p=rooms / rooms.sum())]
        else:
            target = min(
                (live[n] for n in self._rng.permutation(len(live))),
                key=lambda shard: (
                    round(self._times_filled(shard), 9),
                    self._given_at.get(shard, 0),
                ),
            )
        self._target, self._turn = target, 0
        return target, live

    def _refresh(self) -> list[RemoteShard]:
        while True:
            now, live = time.monotonic(), self._shard_map.live()
            due = [s for s in live if now - self._fills.get(s, (0, -math.inf))[1] > FRESH_SECONDS]
            asked = dict.fromkeys(due, messages.Request())
            replies = self._shard_map.ask(commands.FILL, asked, every=False)
            self._fills.update({shard: (fill, now) for shard, fill in replies.items()})
            if live := [shard for shard in live if shard in replies or shard not in due]:
                return live

"""Which shard one writer's new episodes go to."""

import itertools
import math
import time

import numpy as np
from numpy.typing import NDArray

from ....protocol import commands, messages
from .anchors import Anchors
from .remote_shard import RemoteShard
from .shard_map import ShardMap
from .stats import FRESH_SECONDS

# A writer moves on after this share of a shard's capacity.
_TURN = 1 / 8
# Streams without ends are cut when they move. So several writers of them stay until their shard is
# this far ahead, and of a crowd only half leave at once.
_ENDLESS_LEAD, _CROWD = 1 / 2, 4


class Placement:
    """It stays on one shard for a turn, which keeps its episodes linked to one another.

    A turn counts the rows of all writers. While there is room, the next shard is drawn by its room,
    so that writers who know the same do not all go one way. After that it is the one that is
    furthest behind: the one with the most items that are older than all of another shard's.
    """

    def __init__(self, shard_map: ShardMap) -> None:
        self._shard_map, self._shards = shard_map, shard_map.shards
        self._fills: dict[RemoteShard, tuple[messages.Fill, float]] = {}
        # How often each has been filled, from any common origin.
        self._given: dict[RemoteShard, float] = {}
        self._given_at: dict[RemoteShard, int] = {}
        self._clock = itertools.count(1)
        self._target: RemoteShard | None = None
        # The rows that the target has got in this turn: in all, and from this writer.
        self._turn = self._own_turn = 0
        # Whether other writers were seen to store rows in this turn, and in the one before.
        self._sees_others, self._saw_others = False, True
        self._compared: list[RemoteShard] = []
        self._anchors = Anchors()
        self._rng: np.random.Generator | None = None
        # Whether a shard has shown a new capacity, so that the others' room is out of date too.
        self._resized = False
        self.has_seen_an_end = False
        # No episode starts in the last so many slots of a shard, while another has more.
        self.margin = 0

    def room(self, shard: RemoteShard) -> int:
        room = self._fills[shard][0].room if shard in self._fills else 0
        if self.margin and any(self._fills[s][0].room > self.margin for s in self._heard()):
            return max(room - self.margin, 0)
        return room

    def capacity(self, shard: RemoteShard) -> int:
        """In items, also where max_bytes is what bounds it."""
        fill = self._fills[shard][0] if shard in self._fills else None
        return max(fill.size + fill.room, 1) if fill else 1

    def longest_episode(self) -> float:
        """That any shard could hold. One that has not been heard yet must not cut them all."""
        return max(min(map(self.capacity, self._heard()), default=math.inf), 2)

    def _heard(self) -> list[RemoteShard]:
        return [shard for shard in self._shard_map.shards if shard in self._fills]

    def note(self, shard: RemoteShard, fill: messages.Fill | None, count: int) -> None:
        """The shard has stored `count` of this writer's rows."""
        if fill and shard in self._fills and fill.size + fill.room > self.capacity(shard):
            self._resized |= not self._shard_map.config.get("max_bytes")
        total = (
            count if fill is None else max(self._note_fill(shard, fill, time.monotonic()), count)
        )
        self._sees_others |= total > count
        self._given[shard] = self._times_filled(shard) + total / self.capacity(shard)
        self._given_at[shard] = next(self._clock)
        if shard is self._target:
            self._turn, self._own_turn = self._turn + total, self._own_turn + count

    def _note_fill(self, shard: RemoteShard, fill: messages.Fill, now: float) -> int:
        """Returns how many rows it has got since it was last heard, if that is known."""
        before = self._fills[shard][0].inserted if shard in self._fills else None
        self._fills[shard] = fill, now
        return 0 if before is None or fill.inserted is None else fill.inserted - before

    def note_streams(self, stream_of: NDArray[np.int64], steps: NDArray[np.int64]) -> None:
        """Of a store that is about to be placed."""
        if len(steps) > 1:
            rows = np.bincount(stream_of, minlength=len(steps))
            self._anchors.note(rows, steps, self.capacity(self._shard_map.shards[0]))

    def anchors(self, streams: int, id_prefixes: list[int]) -> NDArray[np.int64]:
        """For each stream, the shard for its new episodes, or -1 to let `choose` decide.

        A store then takes a request to each shard. That is not worth it where the episodes in
        progress are known to fit one turn together.
        """
        turn = self.longest_episode() * _TURN if self._fills else 0
        are_short = self.has_seen_an_end and self._anchors.episodes_fit(streams, turn)
        if streams < max(len(id_prefixes), 2) or are_short or self.margin:
            return np.full(streams, -1)
        return self._anchors.assign(id_prefixes)

    def _times_filled(self, shard: RemoteShard) -> float:
        """One fill replaces all of a shard's items, so none is further behind than that."""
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
        if self._shards is not self._shard_map.shards:
            # One has been replaced, and is empty.
            self._shards, target = self._shard_map.shards, None
        # Rows that later ones would evict go to one shard below, so be sure of the capacities.
        if self._resized or (self._fills and count > 2 * sum(map(self.capacity, live))):
            self._resized, live = False, self._refresh(0)
        needed = count if whole else 1
        if (
            target is None
            or target.server.lost
            or self._turn >= self._turn_length(target, endless)
            or (self.room(target) < needed and any(self.room(s) > self.room(target) for s in live))
        ):
            target, live = self._move(needed, endless)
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

    def _move(self, needed: int, endless: bool) -> tuple[RemoteShard, list[RemoteShard]]:
        started = time.monotonic()
        live = self._refresh(FRESH_SECONDS)
        if not (self._shard_map.traits.blocks or any(map(self.room, live))):
            live = self._compare(live, started)
        self._rng = self._rng or self._shard_map.new_generator()
        rooms = np.array([self.room(shard) for shard in live], np.float64)
        if rooms.any():
            rooms *= rooms >= min(needed, rooms.max())
            target = live[self._rng.choice(len(live), p=rooms / rooms.sum())]
            self._compared = live
        else:
            target = self._furthest_behind(live, endless, self._rng)
        self._sees_others, self._saw_others = False, self._sees_others
        self._target, self._turn, self._own_turn = target, 0, 0
        return target, live

    def _furthest_behind(
        self, live: list[RemoteShard], endless: bool, rng: np.random.Generator
    ) -> RemoteShard:
        filled = {shard: round(self._times_filled(shard), 9) for shard in live}
        least, writers = min(filled.values()), self._turn / max(self._own_turn, 1)
        if endless and writers > 1 and self._target in filled:
            is_crowd = writers > _CROWD * len(live)
            if filled[self._target] - least <= _ENDLESS_LEAD or (is_crowd and rng.random() < 0.5):
                return self._target
        shuffled: list[RemoteShard] = [live[n] for n in rng.permutation(len(live))]
        if self._sees_others or self._saw_others:
            return next(shard for shard in shuffled if filled[shard] <= least + _TURN)
        return min(shuffled, key=lambda shard: (filled[shard], self._given_at.get(shard, 0)))

    def _compare(self, live: list[RemoteShard], started: float) -> list[RemoteShard]:
        """Learn from the shards how far each is behind. A writer that is alone knows that."""
        if self._sees_others or self._saw_others or self._compared != live:
            if any(self._fills[shard][1] < started for shard in live):
                live = self._refresh(0)
            serials = {shard: self._fills[shard][0].serials for shard in live}
            if all(serials.values()):
                newest_start = max(own[0] for own in serials.values())
                self._given = {
                    shard: 1 - float(np.interp(newest_start, own, np.linspace(0, 1, len(own))))
                    for shard, own in serials.items()
                }
                by_age = sorted(serials, key=serials.__getitem__)
                self._given_at = {shard: next(self._clock) for shard in by_age}
            self._compared = live
        return live

    def _refresh(self, seconds: float) -> list[RemoteShard]:
        """Ask the shards that have not been heard for so long. Returns those that answer."""
        while True:
            now, live = time.monotonic(), self._shard_map.live()
            due = [s for s in live if now - self._fills.get(s, (0, -math.inf))[1] >= seconds]
            asked = dict.fromkeys(due, messages.Request())
            replies = self._shard_map.ask(commands.FILL, asked, every=False)
            for shard, fill in replies.items():
                self._sees_others |= self._note_fill(shard, fill, now) > 0
            if live := [shard for shard in live if shard in replies or shard not in due]:
                return live

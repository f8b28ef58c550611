"""Which shard of a copy each row goes to, and which step it follows there."""

import numpy as np

from .._backends.sharded.rows import Ints
from ..protocol.limits import MAX_SHARDS
from .rows import Rows

# A shard gets no more new episodes once it is ahead by this share of its items. Within a turn, a
# stream's episodes stay linked to one another.
_TURN = 1 / 16


class Placer:
    """It takes rows oldest first. What it keeps grows only with the streams that are under way."""

    def __init__(self, source_sizes: list[int], capacities: list[int]) -> None:
        # With as many shards as the source, and room on each, every item keeps its shard.
        self._same_shards = len(source_sizes) == len(capacities) and all(
            size <= capacity for size, capacity in zip(source_sizes, capacities, strict=True)
        )
        # The slots that no episode has reserved.
        self._room = list(capacities)
        self._turn = max(int(sum(source_sizes) / len(capacities) * _TURN), 1)
        self._current = 0
        # By the key of a step that another follows: its new serial, its shard, how many more steps
        # of its episode have a slot there, and how many more there are.
        self._open: dict[int, tuple[int, int, int, int]] = {}
        # How often an episode had to go on in another shard.
        self.cuts = 0

    def place(self, rows: Rows, serials: Ints) -> tuple[Ints, Ints]:
        """Each row's shard, and the new serial of the step before it, or 0."""
        entries, spreads = rows.entries, len(self._room) > 1 and not self._same_shards
        shards = entries["shard"] * self._same_shards
        previous = np.zeros(rows.size, np.int64)
        chosen = np.arange(rows.size) if spreads else np.flatnonzero(entries["flags"])
        columns = (
            entries["key"],
            entries["previous"] * MAX_SHARDS + entries["shard"],
            entries["continued"],
            entries["lengths"],
            serials,
            shards,
        )
        placed, follows = [], []
        for key, earlier, continued, length, serial, shard in zip(
            *(column[chosen].tolist() for column in columns), strict=True
        ):
            before, home, reserved, left = self._open.pop(earlier, (0, self._current, 0, 0))
            if spreads:
                left = length or left
                if not reserved:
                    shard, reserved = self._reserve(home, left)
                    self.cuts += not length
                    before, home = before * (shard == home), shard
                placed.append(home)
            follows.append(before)
            if continued:
                self._open[key] = serial, home, reserved - 1, left - 1
        previous[chosen] = follows
        return np.array(placed) if spreads else shards, previous

    def _reserve(self, shard: int, count: int) -> tuple[int, int]:
        """Preferably on `shard`. Returns where, and for how many of `count` steps."""
        room, most = self._room, max(self._room)
        if room[shard] < max(count, most - self._turn):
            shard = self._current = room.index(most)
        count = min(count, room[shard])
        room[shard] -= count
        return shard, count

"""A writer's streams, when their steps are stored out of order.

Nothing reads links in a buffer with groups. But `end_episode` must still set `truncated` on the
step that was added last, so each cursor stays at the newest of its stream's stored steps.
"""

from collections import deque

import numpy as np

from ..._cursors import StreamCursors
from ...protocol import messages
from ...protocol.data.arrays import pack
from ...protocol.data.dtypes import NDArrayAny
from ..column_builders import Mask


class UnorderedStreams:
    """Every `rows` is a part of `HeldItems.rows`."""

    def __init__(self, count: int) -> None:
        self.cursors = StreamCursors.new(count)
        # The number of each stream's newest stored step.
        self._newest = np.full(count, -1)
        # Each needs a store without items, which ends episodes at steps that the server has.
        self.ends: deque[messages.Streams] = deque()

    def message(self, rows: NDArrayAny, *, passing: bool) -> messages.Streams:
        """Only the oldest items are linked, so that no step gets two successors."""
        behind = rows["stream"][rows["number"] < self._newest[rows["stream"]]]
        return messages.Streams(
            self.cursors.cut(slice(None) if passing else behind).message,
            pack(np.ascontiguousarray(rows["stream"])) if len(self._newest) > 1 else None,
            pack(np.ascontiguousarray(rows["last"])) if rows["last"].any() else None,
        )

    def end(self, streams: Mask, held: NDArrayAny) -> None:
        """End these streams' episodes at their newest steps, whether those are held or stored."""
        newest = self._newest_of(held)
        is_held = streams & (newest > self._newest)
        held["last"][np.searchsorted(held["number"], newest[is_held])] = True
        self._end_stored(streams & ~is_held, self.cursors)
        self.cursors = self.cursors.restart(streams & ~is_held)

    def advance(self, stored: NDArrayAny, ended: Mask, cursors: messages.Cursors) -> None:
        """`stored` are as they were sent, and `ended` says which of them end an episode by now."""
        replied, newest = StreamCursors(cursors), self._newest_of(stored)
        moved, ended_since = (
            newest > self._newest,
            self._newest_of(stored[ended & ~stored["last"]]) >= 0,
        )
        self._newest[moved] = newest[moved]
        self._end_stored(ended_since, replied)
        self.cursors = self.cursors.put(moved, replied.restart(ended_since).take(moved))

    def _end_stored(self, streams: Mask, cursors: StreamCursors) -> None:
        if streams.any():
            self.ends.append(messages.Streams(cursors.message, end_previous=pack(streams)))

    def _newest_of(self, rows: NDArrayAny) -> NDArrayAny:
        newest = np.full(len(self._newest), -1)
        np.maximum.at(newest, rows["stream"], rows["number"])
        return newest

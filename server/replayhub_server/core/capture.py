"""One instant of a buffer, read a slice at a time while the buffer goes on changing."""

from collections.abc import Callable

import numpy as np

from .change import Change, Counters
from .columns import Columns
from .kernels import Ints
from .links import Links
from .slots import Slots

SLICE_BYTES = 2 << 20


class _Part:
    """Some of the per-slot arrays, and which of their rows are still to be saved."""

    def __init__(self, slots: Slots, row_bytes: int, read: Callable[[Ints], Change]) -> None:
        self.read = read
        self.row_bytes = row_bytes + 8
        self.unsaved = np.zeros(slots.capacity, np.bool_)
        np.not_equal(slots.ids[: slots.reach], 0, out=self.unsaved[: slots.reach])
        self.cursor = 0


class Capture:
    """Yields Changes that rebuild the instant in an empty buffer, applied in any order.

    The buffer calls `preserve` before each change, which copies the unsaved rows that it is
    about to overwrite. Nothing else is ever copied twice, and nothing forks.
    """

    def __init__(
        self, slots: Slots, links: Links, columns: Columns, item_bytes: int, counters: Counters
    ) -> None:
        def read_entries(at: Ints) -> Change:
            entries = (slots.ids[at], slots.priorities[at], slots.times_sampled[at])
            return Change(counters, at, *entries, places=links.places(at))

        self._reach = slots.reach
        self._entries = _Part(slots, 37, read_entries)
        self._rows = _Part(
            slots, item_bytes, lambda at: Change(counters, at, rows=columns.read(at))
        )
        self._queue: list[Change] = []
        self._queued_bytes = self._taken_bytes = 0

    @property
    def unwritten_bytes(self) -> int:
        """What was taken last counts too: it is being written until the next `take`."""
        return self._queued_bytes + self._taken_bytes

    def preserve(self, change: Change) -> None:
        self._save(self._entries, change.slots)
        if change.removed is not None:
            self._save(self._entries, change.removed)
        if change.ended is not None:
            self._save(self._entries, change.ended)
            self._save(self._rows, change.ended)
        if change.rows is not None:
            self._save(self._rows, change.slots)

    def take(self) -> list[Change] | None:
        """What was preserved since the last call, and the next slice; None when all is saved."""
        # Entries go first, because every sample and priority update touches them.
        part = self._entries if self._entries.cursor < self._reach else self._rows
        self._taken_bytes = self._queued_bytes
        if part.cursor >= self._reach and not self._queue:
            return None
        end = min(part.cursor + max(SLICE_BYTES // part.row_bytes, 1), self._reach)
        self._save(part, np.arange(part.cursor, end, dtype=np.int64))
        part.cursor = end
        taken, self._queue, self._queued_bytes = self._queue, [], 0
        return taken

    def _save(self, part: _Part, slots: Ints) -> None:
        slots = slots[part.unsaved[slots]]
        if not len(slots):
            return
        if not (slots[1:] > slots[:-1]).all():
            slots = np.unique(slots)
        part.unsaved[slots] = False
        step = max(SLICE_BYTES // part.row_bytes, 1)
        self._queue += [part.read(slots[i : i + step]) for i in range(0, len(slots), step)]
        self._queued_bytes += len(slots) * part.row_bytes

"""One instant of a buffer, read a slice at a time while the buffer goes on changing."""

from collections.abc import Callable

import numpy as np

from .change import Change, Counters
from .episodes.links import Links
from .index.slots import Slots
from .kernels import Ints
from .storage.columns import Columns
from .system_columns import system_bytes

SLICE_BYTES = 2 << 20
# An id (8), a priority (8) and a position in a stream (13).
_ENTRY_BYTES = 29
# A slot's state. It is 0 until the slot is first looked at, so starting costs nothing for each.
_SEEN, _ENTRY_UNSAVED, _ROW_UNSAVED = map(np.uint8, (1, 2, 4))


class _ColumnGroup:
    """Some of the per-slot arrays, and how far they have been read in order."""

    def __init__(
        self,
        unsaved: np.uint8,
        read: Callable[[Ints], Change],
        row_bytes: int,
        more: Callable[[Ints], Ints] | None = None,
    ) -> None:
        """`unsaved` is its bit of a state. `more` gives what each row takes beyond `row_bytes`."""
        self.unsaved, self.read, self._more = unsaved, read, more
        self.row_bytes = row_bytes + 8
        self.cursor = 0
        # How many rows the next slice is likely to have.
        self.stride = max(SLICE_BYTES // self.row_bytes, 1)

    def totals(self, slots: Ints) -> Ints:
        """The bytes of the rows up to and including each of these."""
        totals = np.arange(1, len(slots) + 1) * self.row_bytes
        return totals if self._more is None else totals + self._more(slots).cumsum()


class SnapshotCursor:
    """Yields Changes that rebuild the instant in an empty buffer, applied in any order.

    The buffer calls `preserve` before each change, which copies the unsaved rows that it is
    about to overwrite. Nothing else is ever copied twice, and nothing forks.
    """

    def __init__(self, slots: Slots, links: Links, columns: Columns, counters: Counters) -> None:
        def read_entries(at: Ints) -> Change:
            system = {name: column[at] for name, column in slots.system.items()}
            entries = (slots.ids[at], slots.priorities[at], system)
            return Change(counters, at, *entries, positions=links.positions(at))

        def read_rows(at: Ints) -> Change:
            rows, blobs = columns.extract(at)
            return Change(counters, at, rows=rows, blobs=blobs)

        layout = columns.layout
        self._ids, self._states = slots.ids, np.zeros(slots.capacity, np.uint8)
        self._high_water, self._removal_frees_rows = slots.high_water, bool(layout.indirect)
        self._entries = _ColumnGroup(_ENTRY_UNSAVED, read_entries, _ENTRY_BYTES + system_bytes())
        row_bytes = layout.plain_bytes + 28 * layout.references
        self._rows = _ColumnGroup(
            _ROW_UNSAVED,
            read_rows,
            row_bytes,
            columns.estimate_extract if layout.indirect else None,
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
            if self._removal_frees_rows:
                self._save(self._rows, change.removed)
        if change.ended is not None:
            self._save(self._entries, change.ended)
            self._save(self._rows, change.ended)
        if change.rows is not None:
            self._save(self._rows, change.slots)

    def take(self) -> list[Change] | None:
        """What was preserved since the last call, and the next slice; None when all is saved."""
        # Entries go first, because every sample and priority update touches them.
        group = self._entries if self._entries.cursor < self._high_water else self._rows
        self._taken_bytes = self._queued_bytes
        if group.cursor >= self._high_water and not self._queue:
            return None
        ahead = np.arange(group.cursor, min(group.cursor + 2 * group.stride, self._high_water))
        ahead = ahead[: max(group.totals(ahead).searchsorted(SLICE_BYTES, "right"), 1)]
        self._save(group, ahead)
        group.cursor, group.stride = group.cursor + len(ahead), max(len(ahead), 1)
        taken, self._queue, self._queued_bytes = self._queue, [], 0
        return taken

    def _save(self, group: _ColumnGroup, slots: Ints) -> None:
        states = self._states
        # Every change to a slot comes here first, so one that is unseen is as it was at the start.
        if len(unseen := slots[states[slots] == 0]):
            states[unseen] = (self._ids[unseen] != 0) * (_ENTRY_UNSAVED | _ROW_UNSAVED) | _SEEN
        slots = slots[states[slots] & group.unsaved != 0]
        if not len(slots):
            return
        if not (slots[1:] > slots[:-1]).all():
            slots.sort()
            slots = slots[np.diff(slots, prepend=-1) != 0]
        states[slots] &= ~group.unsaved
        totals = group.totals(slots)
        edges = np.flatnonzero(np.diff((totals - 1) // SLICE_BYTES)) + 1
        self._queue += map(group.read, np.split(slots, edges))
        self._queued_bytes += int(totals[-1])

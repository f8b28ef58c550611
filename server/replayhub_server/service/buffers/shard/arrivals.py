"""When a shard's recent items came, by which writers tell the shard that is furthest behind."""

from bisect import bisect_right
from collections import deque

# A store is noted once this share of the capacity has come since the last that was.
_NOTES = 128
_INTERVALS = 16


class Arrivals:
    """It is not saved: after a restart, the items count as older than any other shard's."""

    def __init__(self) -> None:
        # The count of items inserted before a store, and the store's first serial.
        self._notes: deque[tuple[int, int]] = deque(maxlen=_NOTES + 2)

    def note(self, inserted: int, serial: int, capacity: int) -> None:
        notes = self._notes
        # A restore has turned the count back.
        while notes and notes[-1][0] >= inserted:
            notes.pop()
        if not notes or (inserted - notes[-1][0]) * _NOTES >= capacity:
            notes.append((inserted, serial))

    def serials(self, inserted: int, capacity: int) -> tuple[int, ...]:
        """Those of the last `capacity` items, at even intervals from the oldest to the newest.

        Items from before the first note count back from 0.
        """
        notes = [note for note in self._notes if note[0] < inserted]
        counts, serials = [count for count, _ in notes], []
        for step in range(_INTERVALS + 1):
            item = inserted - capacity + step * (capacity - 1) // _INTERVALS
            place = bisect_right(counts, item) - 1
            count, serial = notes[place] if place >= 0 else (min(counts, default=inserted), 0)
            serials.append(serial + item - count)
        return tuple(serials)

"""Reads items and field statistics for the dashboard, a bounded number of bytes at a time."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.fields import Field, fixed_bytes, is_variable, ragged_of, unit_bytes
from replayhub.protocol.data.ragged import JSON, LISTED, TEXT_TYPES, Ragged
from replayhub.protocol.data.tree import Path, dotted
from replayhub.protocol.errors import InvalidRequestError, show_bytes, with_status

from ..core.buffer import Buffer
from ..core.change import ENDED
from ..core.episodes.links import Flags, Pointers
from ..core.kernels import Ints, kernel
from ..core.sampling.leaves import decoded
from ..core.system_columns import TIMES_SAMPLED
from . import pictures, selection
from .activity import clock
from .ages import AgeTracker
from .item_reports import EpisodePosition, FieldPreview, FieldReport, FieldStats, Item, Items, Order

MAX_READ_BYTES = 16 << 20
MAX_SHOWN_FIELDS = 1024
STATS_ITEMS = 1024
_CHARACTERS, _NUMBERS = 2000, 64
# An episode is followed this far each way. One that never ends is as long as the buffer.
MAX_WALK = 30_000


@kernel("UniTuple(i8, 2)(i4[::1], i4[::1], u1[::1], i8, i8)")
def _walk(before: Pointers, after: Pointers, flags: Flags, slot: int, move: int) -> tuple[int, int]:
    """The slot so many steps on or back in its episode, or the nearest, and how far that is."""
    for steps in range(abs(move)):
        other = (after if move > 0 else before)[slot] - 1
        if other < 0 or flags[slot if move > 0 else other] & ENDED:
            return slot, steps
        slot = other
    return slot, abs(move)


class Inspector:
    """Serves one request, with random numbers of its own so that it changes no seeded draw."""

    def __init__(self, buffer: Buffer, age_tracker: AgeTracker) -> None:
        self._buffer, self._age_tracker = buffer, age_tracker
        self._slots, self._columns = buffer.contents.slots, buffer.contents.columns
        self._fields = buffer.schema.fields if buffer.schema else {}
        self._rng = np.random.default_rng()
        self._budget = MAX_READ_BYTES

    def items(self, order: Order, count: int) -> Items:
        if order == "newest":
            slots = selection.newest(self._slots, count)
        elif order == "priority":
            slots = selection.highest(self._slots, count)
        else:
            slots = selection.at_random(self._slots, count, self._rng)
        slots = slots[: max(MAX_SHOWN_FIELDS // max(len(self._fields), 1), 1)]
        sizes = sum(self._sizes(path, slots) for path in self._fields)
        fitting = max(int(np.cumsum(sizes).searchsorted(MAX_READ_BYTES, "right")), 1)
        return Items([self._item(slot) for slot in slots[:fitting, None]])

    def step(self, item_id: int, move: int) -> Item:
        """The step so many later or earlier in its episode, or the nearest that there is."""
        slot = self._slots.find(np.array([item_id]))
        if slot[0] < 0:
            gone = f"item {item_id} is not in buffer {self._buffer.name!r} any more"
            raise with_status(404, InvalidRequestError(gone))
        reached, _ = self._walk(slot, min(max(move, -2 * MAX_WALK), 2 * MAX_WALK))
        return self._item(np.array([reached]))

    def _walk(self, slot: Ints, move: int) -> tuple[int, int]:
        links = self._buffer.contents.episodes.links
        return _walk(links.before, links.after, links.flags, slot[0], move)

    def _place(self, slot: Ints) -> EpisodePosition | None:
        episodes = self._buffer.contents.episodes
        if not episodes.links.flags[slot[0]]:
            return None
        (first, earlier), (_, later) = self._walk(slot, -MAX_WALK), self._walk(slot, MAX_WALK)
        clipped = MAX_WALK in (earlier, later)
        whole = not clipped and bool(episodes.whole.members[first])
        number = int(episodes.links.numbers[slot[0]]) or None
        return EpisodePosition(earlier, earlier + 1 + later, whole, clipped, number)

    def _item(self, slot: Ints) -> Item:
        slots, ids = self._slots, self._slots.ids[slot]
        age = clock() - float(self._age_tracker.stored_at(ids)[0])
        return Item(
            id=str(ids[0]),
            priority=float(slots.priorities[slot[0]]),
            times_sampled=int(slots.system[TIMES_SAMPLED][slot[0]]),
            age=None if np.isnan(age) else age,
            place=self._place(slot),
            fields=[self._show(path, field, slot) for path, field in self._fields.items()],
        )

    def _show(self, path: Path, field: Field, slot: Ints) -> FieldPreview:
        shown = FieldPreview(dotted(path), field.dtype, list(field.shape))
        if not len(self._filled(path, slot)):
            shown.missing = True
            return shown
        if (size := int(self._sizes(path, slot)[0])) > self._budget:
            shown.note = f"{show_bytes(size)} is too large to show"
            return shown
        self._budget -= size
        column = self._read(path, slot)
        array = _images_of(column) if isinstance(column, Ragged) else column[0]
        stacking = self._columns.layout.stackings.get(path)
        if array is not None and (drawing := pictures.draw(array, stacking)):
            shown.picture, shown.note = drawing.picture, "; ".join(drawing.notes) or None
            return shown
        text = "\n".join(_lines(column)) if isinstance(column, Ragged) else _numbers(column[0])
        shown.text = text[:_CHARACTERS]
        shown.note = f"the first {_CHARACTERS:,} characters" if text[_CHARACTERS:] else None
        return shown

    def fields(self) -> FieldReport:
        slots = selection.at_random(self._slots, STATS_ITEMS, self._rng)
        filled = {path: self._filled(path, slots) for path in self._fields}
        sizes = {p: self._sizes(p, filled[p]) * _effort(f) for p, f in self._fields.items()}
        stats = {}
        # The small fields first, so that what they leave of the budget goes to the large.
        for done, path in enumerate(sorted(sizes, key=lambda path: sizes[path].sum())):
            totals = sizes[path].cumsum()
            count = int(totals.searchsorted(self._budget // (len(sizes) - done), "right"))
            field = self._fields[path]
            stats[path] = FieldStats(dotted(path), field.dtype, list(field.shape), count)
            if count:
                self._budget -= int(totals[count - 1])
                _measure(self._read(path, filled[path][:count]), stats[path])
        return FieldReport([stats[path] for path in self._fields])

    def _filled(self, path: Path, slots: Ints) -> Ints:
        """Without the items that lack this late field, whose zeros are no values."""
        tracker = self._buffer.contents.tracker
        if tracker is None or not self._fields[path].late:
            return slots
        return np.asarray(slots[tracker.missing[slots] & tracker.fields.bit(path) == 0])

    def _sizes(self, path: Path, slots: Ints) -> Ints:
        sizes = np.full(len(slots), fixed_bytes(self._fields[path]))
        if is_variable(self._fields[path]):
            cells = self._columns.arena.sizes(self._columns.take(path, slots))
            sizes += cells.sum(axis=tuple(range(1, cells.ndim)))
        return sizes

    def _read(self, path: Path, slots: Ints) -> NDArrayAny | Ragged:
        """Not through the reader, each call of which takes time for every field of the schema."""
        field, column = self._fields[path], self._columns.take(path, slots)
        if not is_variable(field):
            return decoded(self._columns, path, column)
        sizes, data = self._columns.arena.read(column.ravel())
        return ragged_of(field, data, (sizes // unit_bytes(field)).reshape(column.shape))


def _effort(field: Field) -> int:
    """Lists of text are measured one string at a time, so fewer bytes of them are read."""
    return 32 if field.dtype in TEXT_TYPES and None in field.shape else 1


def _images_of(column: Ragged) -> NDArrayAny | None:
    """One item's value, if it is a single array that may be images, such as a clip's frames."""
    return column.values if column.lengths.size == 1 and column.values.ndim > 2 else None


def _numbers(array: NDArrayAny) -> str:
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    # NumPy's own summary of many short axes would still print every value.
    array = array.ravel() if array.size > _NUMBERS and array.ndim > 2 else array
    return np.array2string(
        np.asarray(array), sys.maxsize, 5, separator=", ", threshold=_NUMBERS, edgeitems=8
    )


def _lines(column: Ragged) -> Iterator[str]:
    """One for each cell, until there is more than can be shown."""
    if column.text == JSON:
        # As it is stored, since only its start is shown. A character takes up to four bytes.
        yield column.values[: 4 * _CHARACTERS + 4].tobytes().decode(errors="ignore") or "null"
        return
    lengths = column.lengths.ravel()[: _CHARACTERS + 2]
    shown = 0
    for cell in Ragged(column.values, lengths, column.text).cells():
        yield (line := _line(cell))
        if (shown := shown + len(line) + 1) > _CHARACTERS + 1:
            return


def _line(cell: Any) -> str:
    if isinstance(cell, np.ndarray):
        return f"{_numbers(cell)} (length {len(cell):,})"
    cell = cell[: _CHARACTERS + 1]
    if isinstance(cell, list):
        return "\n".join(map(_line, cell))
    return cell if isinstance(cell, str) else repr(cell)


def _measure(column: NDArrayAny | Ragged, stats: FieldStats) -> None:
    if isinstance(column, Ragged) and column.text.endswith(LISTED):
        texts = (text for cell in column.cells() for text in cell)
        column = np.fromiter((len(t.encode() if isinstance(t, str) else t) for t in texts), int)
    elif isinstance(column, Ragged):
        column = column.lengths if column.text else column.values
    stats.values = column.size
    with np.errstate(invalid="ignore", over="ignore"):
        if column.dtype.kind not in "biu":
            finite = np.isfinite(column)
            stats.nan = int(np.count_nonzero(np.isnan(column)))
            stats.infinite = column.size - int(np.count_nonzero(finite)) - stats.nan
            column = column[finite].astype(np.promote_types(column.dtype, np.float32))
        if column.size:
            stats.minimum, stats.maximum = float(column.min()), float(column.max())
            stats.mean = float(column.mean(dtype=np.float64))
            if not np.isfinite(stats.mean):
                # The sum overflowed.
                stats.mean = float((column / column.size).sum())

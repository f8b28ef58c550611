"""Where a table's episodes begin and end."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from ...protocol.data.agents import agents_ended
from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.fields import Field
from ...protocol.errors import show
from ...protocol.marks import ALONE, END, OPENS, START
from .._columns import ChunkSizer, Column, Take, read_together
from .._selecting import Wanted, positions

MARK = Field("uint8")


def marks_from(rows: int, ends: Iterable[Column], openings: Column | None = None) -> Column:
    """Each row's marks. An episode starts after each end, unless `openings` has a mark there."""
    flags = list(ends)

    def start() -> Take:
        takes, opening = [flag.open() for flag in flags], True
        take_openings = openings.open() if openings else lambda count: np.zeros(count, np.uint8)

        def take(count: int) -> NDArrayAny:
            nonlocal opening
            marks = take_openings(count).copy()
            read = [np.zeros(count, np.bool_), *(take_flag(count) for take_flag in takes)]
            ended = np.asarray(agents_ended(read).all(axis=1))
            marks[np.append(opening, ended[:-1]) & (marks == 0)] = START
            opening = ended[-1]
            return marks | ended * END

        return take

    return Column(next((c.name for c in (*flags, openings) if c), "episodes"), rows, MARK, start)


def sparse(name: str, rows: int, places: NDArrayAny, values: NDArrayAny) -> Column:
    """Zeros, except at the ascending `places`."""

    def start() -> Take:
        position = 0

        def take(count: int) -> NDArrayAny:
            nonlocal position
            taken = np.zeros(count, values.dtype)
            inside = slice(*np.searchsorted(places, [position, position + count]))
            taken[places[inside] - position] = values[inside]
            position += count
            return taken

        return take

    return Column(name, rows, Field(values.dtype.name), start)


def whole(column: Column) -> NDArrayAny:
    """For a column with one number for each episode."""
    parts = [chunk[0].reshape(-1) for chunk in read_together({0: column}, column.rows or 0)]
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)


@dataclass(frozen=True)
class Bounds:
    """Some of the episodes in a table of `rows` rows. Each array has an entry for each."""

    rows: int
    starts: NDArrayAny
    stops: NDArrayAny
    # The mark of its first row, and whether its last row ends it.
    opens: NDArrayAny
    ended: NDArrayAny

    @classmethod
    def scan(cls, marks: Column) -> "Bounds":
        starts, opens, ends = ([np.zeros(0, dtype)] for dtype in (np.int64, np.uint8, np.int64))
        position = 0
        for chunk in read_together({0: marks}, marks.rows or 0):
            places = np.flatnonzero(chunk[0] & OPENS)
            starts.append(places + position)
            opens.append(chunk[0][places] & OPENS)
            ends.append(np.flatnonzero(chunk[0] & END) + position)
            position += len(chunk[0])
        first = np.concatenate(starts)
        stops = np.append(first, position)[1:]
        ended = np.isin(stops - 1, np.concatenate(ends))
        return cls(position, first, stops, np.concatenate(opens), ended)

    def where(self, kept: NDArrayAny) -> "Bounds":
        arrays = self.starts, self.stops, self.opens, self.ended
        return Bounds(self.rows, *(array[kept] for array in arrays))

    def select(self, wanted: Wanted) -> "Bounds":
        """Episodes are numbered from 0."""
        if wanted is None:
            return self
        episodes = self.where(self.opens != ALONE)
        return episodes.where(np.array(positions(wanted, range(len(episodes.starts)))))

    def trimmed(self, head: int = 0, tail: int = 0) -> "Bounds":
        """Without so many rows at the start and the end of each episode."""
        inner = replace(self, starts=self.starts + head, stops=self.stops - tail)
        return inner.where(inner.starts < inner.stops)

    def at_ends(self, name: str, values: NDArrayAny) -> Column:
        """Beside what `cut` gives: each episode's value in its last row, and zeros before."""
        lengths = self.stops - self.starts
        return sparse(name, int(lengths.sum()), lengths.cumsum() - 1, values)

    def marks(self) -> Column:
        """Of the rows that `cut` gives."""
        lengths = self.stops - self.starts
        rows = int(lengths.sum())
        openings = sparse("episodes", rows, lengths.cumsum() - lengths, self.opens)
        return marks_from(rows, [self.at_ends("episodes", self.ended)], openings)

    def first_rows(self) -> "Bounds":
        return replace(self, stops=self.starts + 1)

    def last_rows(self) -> "Bounds":
        return replace(self, starts=self.stops - 1)

    def cut(self, column: Column) -> Column:
        """The rows of these episodes, end to end."""
        rows = int((self.stops - self.starts).sum())
        if isinstance(column.form, str):
            return replace(column, rows=rows)
        if column.rows != self.rows:
            why = f"has {show(column.rows)} rows, but the episodes have {self.rows}"
            return Column.refused(column.name, rows, why)
        if rows == self.rows:
            return column
        missing = column.missing and self.cut(column.missing)
        return replace(column, rows=rows, open=self._reader(column, rows), missing=missing)

    def _reader(self, column: Column, rows: int) -> Callable[[], Take]:
        edges = np.column_stack([self.starts, self.stops]).reshape(-1)

        def start() -> Take:
            take_all, position, left = column.open(), 0, rows
            sizer, ahead = ChunkSizer({0: column.check()}), list[NDArrayAny]()

            def read(needed: int) -> NDArrayAny:
                nonlocal position
                # No further than is needed, or each column would hold a chunk's worth of memory.
                edge = int(np.searchsorted(edges, position, "right"))
                gap = (edges[edge] if edge < len(edges) else self.rows) - position
                wanted = max(2 * needed, 64 * (sizer.rows > 4096), 0 if edge % 2 else int(gap))
                count = min(wanted, sizer.rows, self.rows - position)
                block = take_all(count)
                sizer.note(count, {0: block})
                places = np.searchsorted(edges, np.arange(position, position + count), "right")
                position += count
                return np.asarray(block[places % 2 == 1])

            def take(count: int) -> NDArrayAny:
                nonlocal ahead, left
                held = sum(map(len, ahead))
                while held < count:
                    if len(part := read(count - held)):
                        ahead.append(part)
                        held += len(part)
                joined = ahead[0] if len(ahead) == 1 else np.concatenate(ahead)
                ahead, left = [joined[count:]], left - count
                # A checksum may cover the whole array, and is compared only at its end.
                while not left and position < self.rows:
                    read(1)
                return joined[:count]

            return take

        return start

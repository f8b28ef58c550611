"""A file's arrays, read a few rows at a time.

Between a file and a request, a field of variable length is an object array of its cells, so that
it can be sliced like any other. A cell of JSON stays bytes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ..protocol.data.dtypes import NDArrayAny, name_of
from ..protocol.data.fields import Field, Shape, is_variable
from ..protocol.data.ragged import JSON, LISTED, TEXT_TYPES, Ragged
from ..protocol.data.tree import Path
from ..protocol.errors import SchemaError, show
from ._errors import reading

CHUNK_BYTES = 4 << 20
# Each row may open a stream of its own, and a store has at most MAX_STREAMS.
_CHUNK_ROWS = 1 << 15
# Some, so that an unreadable column passes neither for metadata nor for an empty episode.
UNKNOWN_ROWS = 1
LEAVE_OUT = "to leave it out, name the columns that you want with fields= (--field)"

# Gives the next so many rows.
Take = Callable[[int], NDArrayAny]
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Column:
    # As the file has it, with "/" between the levels.
    name: str
    # None for a scalar.
    rows: int | None
    # One row's dtype and shape, or the end of a sentence that says why it cannot be stored.
    form: Field | str
    open: Callable[[], Take]
    # For a late field: a bool for each row, which says whether it lacks the value.
    missing: "Column | None" = None
    # The field whose next row it is, if that field's column can give one row more than it has.
    follows: Path | None = None

    @classmethod
    def refused(cls, name: str, rows: int | None, why: str) -> "Column":
        def never() -> Take:
            raise SchemaError(f"column {show(name)} {why}; {LEAVE_OUT}")

        return cls(name, rows, why, never)

    def check(self) -> Field:
        if isinstance(self.form, str):
            raise SchemaError(f"column {show(self.name)} {self.form}; {LEAVE_OUT}")
        return self.form

    def mapped(self, form: Field, convert: Callable[[NDArrayAny], NDArrayAny]) -> "Column":
        def start() -> Take:
            take = self.open()
            return lambda count: convert(take(count))

        return replace(self, form=form, open=start)

    def shifted(self) -> "Column":
        """Each row's successor. The last row has none, and gets the first in its place."""

        def start() -> Take:
            take, left = self.open(), (self.rows or 0) - 1
            first = take(1)

            def following(count: int) -> NDArrayAny:
                nonlocal left
                left -= count
                if left >= 0:
                    return take(count)
                return np.concatenate([take(count - 1), first]) if count > 1 else first

            return following

        return replace(self, open=start)


def joined(like: Column, rows: int, parts: Callable[[], Iterable[Column]]) -> Column:
    """Columns end to end. Each is asked for only once the one before it has been read."""

    def start() -> Take:
        later, left = iter(parts()), 0
        take_current: Take

        def take(count: int) -> NDArrayAny:
            nonlocal take_current, left
            taken = []
            while count:
                while not left:
                    column = next(later)
                    take_current, left = column.open(), column.rows or 0
                taken.append(take_current(size := min(count, left)))
                count, left = count - size, left - size
            return np.concatenate(taken)

        return take

    return like if like.rows is None else replace(like, rows=rows, open=start)


def constant(name: str, text: str, rows: int) -> Column:
    return Column(name, rows, Field("str"), lambda: lambda count: np.full(count, text, object))


def missing_key(path: Path) -> Path:
    """Where a chunk has the `missing` of this field. No field's path starts with a number."""
    return (-1, *path)


def masks_of(columns: Mapping[Path, Column]) -> dict[Path, Column]:
    return {missing_key(path): c.missing for path, c in columns.items() if c.missing is not None}


def numeric_form(dtype: np.dtype[Any], shape: tuple[int | None, ...]) -> Field | str:
    if not (name := name_of(dtype.newbyteorder("="))):
        return f"has dtype {show(str(dtype))}, but must hold bools, integers, floats or text"
    return Field(name, shape)


def common_length(columns: Mapping[Any, Column]) -> int:
    first, *others = columns.values()
    for column in columns.values():
        column.check()
    for other in others:
        if other.rows != first.rows:
            raise SchemaError(
                f"column {show(other.name)} has {other.rows} rows, but {show(first.name)} has "
                f"{first.rows}; if one of them is metadata, then {LEAVE_OUT}"
            )
    return first.rows or 0


class ChunkSizer:
    """How many rows make a chunk. Rows of variable length are found out by reading a few."""

    def __init__(self, fields: Mapping[Any, Field]) -> None:
        self._variable = any(map(is_variable, fields.values()))
        self.rows = 1 if self._variable else _fitting(sum(map(_row_bytes, fields.values())))

    def note(self, rows: int, chunk: Mapping[Any, NDArrayAny]) -> None:
        if self._variable:
            size = sum(map(_chunk_bytes, chunk.values()))
            self.rows = min(_fitting(size // rows), 4 * self.rows)


def _fitting(row_bytes: int) -> int:
    return min(max(CHUNK_BYTES // (row_bytes + 1), 1), _CHUNK_ROWS)


def _row_bytes(field: Field) -> int:
    return int(np.prod(field.shape)) * np.dtype(plain_dtype(field.dtype)).itemsize


def _chunk_bytes(array: NDArrayAny) -> int:
    if array.dtype != object:
        return array.nbytes
    # A Python object costs about a hundred bytes beside its contents.
    return sum(100 + getattr(cell, "nbytes", len(cell)) for cell in array.flat)


def plain_dtype(dtype: str) -> str:
    """Neither HDF5 nor NumPy has bfloat16. float32 holds all of its values."""
    return "float32" if dtype == "bfloat16" else dtype


def read_together(
    columns: Mapping[_Key, Column], rows: int, *, held: Mapping[_Key, Column] | None = None
) -> Iterator[dict[_Key, NDArrayAny]]:
    """`held` is what a chunk is sized by, if the caller adds to it."""
    sizer = ChunkSizer({key: column.check() for key, column in (held or columns).items()})
    start, takes = 0, {}
    while start < rows:
        count, chunk = min(sizer.rows, rows - start), {}
        for key, column in columns.items():
            with reading(f"rows {start} to {start + count - 1} of column {show(column.name)}"):
                if key not in takes:
                    takes[key] = column.open()
                chunk[key] = takes[key](count)
        sizer.note(count, chunk)
        start += count
        yield chunk


def read_with_next(columns: Mapping[Path, Column], rows: int) -> Iterator[dict[Path, NDArrayAny]]:
    """As `read_together`, but what is both a field and its next one is read or decoded once."""
    pairs = {c.follows: p for p, c in columns.items() if c.follows and c.follows in columns}
    before: dict[Path, NDArrayAny] = {}

    def ahead(path: Path) -> Take:
        take = columns[path].open()
        before[path] = take(1)
        return take

    needed = {path: column for path, column in columns.items() if path not in pairs}
    needed |= {new: replace(columns[new], open=partial(ahead, old)) for old, new in pairs.items()}
    for chunk in read_together(needed, rows, held=columns):
        for old, new in pairs.items():
            chunk[old], before[old] = (
                np.concatenate([before[old], chunk[new][:-1]]),
                chunk[new][-1:],
            )
        yield chunk


def objects(cells: Any, shape: Shape) -> NDArrayAny:
    return np.fromiter(cells, object, int(np.prod(shape))).reshape(shape)


def cells_of(column: Ragged) -> NDArrayAny:
    if column.text == JSON:
        column = replace(column, text="bytes")
    return objects(column.cells(), column.lengths.shape)


def text_kind(field: Field) -> str:
    """What a Ragged of this field has as its `text`."""
    if field.dtype not in TEXT_TYPES:
        return ""
    return field.dtype + (LISTED if None in field.shape else "")


def ragged_from(cells: NDArrayAny, field: Field) -> Ragged:
    flat = cells.reshape(-1).tolist()
    if field.dtype == JSON:
        return replace(Ragged.of_text(flat, cells.shape, "bytes"), text=JSON)
    if kind := text_kind(field):
        return Ragged.of_text(flat, cells.shape, kind)
    lengths = np.fromiter(map(len, flat), np.int64, len(flat))
    return Ragged(native(np.concatenate(flat)), lengths.reshape(cells.shape))


def native(array: NDArrayAny) -> NDArrayAny:
    if array.dtype.kind == "b":
        # A file can hold a true that is not 1, which the server refuses.
        return np.asarray(array.view(np.uint8) != 0)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def differing_rows(one: NDArrayAny, other: NDArrayAny) -> NDArrayAny:
    """Compares bytes, so that NaN equals itself."""
    if one.dtype == object:
        pairs = zip(one.flat, other.flat, strict=True)
        cells = [
            a != b if isinstance(a, str | bytes) else not np.array_equal(a, b) for a, b in pairs
        ]
        unequal = np.array(cells, bool).reshape(one.shape)
    else:
        unequal = one.view(f"u{one.itemsize}") != other.view(f"u{other.itemsize}")
    return np.asarray(unequal.any(axis=tuple(range(1, unequal.ndim))))

"""What Tianshou's `save_hdf5` writes: a ring of slots under `_meta`, or several end to end."""

from typing import Any, NamedTuple

import numpy as np

from ....protocol.errors import InvalidRequestError, SchemaError, counted, show
from ....protocol.marks import RESUME, START
from ..._columns import Column, joined
from ..._layouts.bounds import sparse, whole
from ..._names import METADATA, Choice
from ..._steps import Steps
from ..table import read_table
from . import files

_SLOTS = "_meta"
_TYPE = "__data_type__"
_PICKLED = "holds Python objects, which are never unpickled"


class _Ring(NamedTuple):
    offset: int
    slots: int
    used: int
    newest: int


def is_buffer(file: Any) -> bool:
    has_size = "_size" in file.attrs or "maxsize" in file.attrs
    return has_size and _SLOTS in files.keys_of(file) and files.is_group(files.member(file, _SLOTS))


def steps_of(file: Any, choice: Choice) -> Steps:
    group = files.member(file, _SLOTS)
    table = files.table_of(group)
    for name, column in table.items():
        is_array = column.rows is not None and not isinstance(column.form, str)
        if is_array and group[name].attrs.get(_TYPE, "ndarray") not in ("ndarray", "Tensor"):
            table[name] = Column.refused(name, column.rows, _PICKLED)
    lengths = [column.rows or 0 for column in table.values() if not isinstance(column.form, str)]
    slots = int(file.attrs.get("maxsize", max(lengths, default=0)))
    spans, places, marks, rows = [], [], [], 0
    for offset, size, used, newest in _rings(file, slots):
        if not (0 <= used <= size and 0 <= offset <= slots - size):
            raise SchemaError(f"it says that {used} of {size} slots from {offset} on are used")
        if used:
            oldest = (newest + 1) % used
            spans += [(offset + oldest, offset + used), (offset, offset + oldest)]
            places.append(rows)
            # The start of the oldest episode has probably been overwritten.
            marks.append(RESUME if oldest else START)
            rows += used

    if not rows:
        raise InvalidRequestError("it holds no steps")

    def in_order(name: str, column: Column) -> Column:
        if isinstance(column.form, str) or column.rows is None:
            return column
        if column.rows != slots:
            return Column.refused(
                name, rows, f"has {counted(column.rows, 'row')}, but there are {slots} slots"
            )
        return joined(column, rows, lambda: (files.rows_of(name, group[name], *s) for s in spans))

    ordered = {name: in_order(name, column) for name, column in table.items()}
    openings = sparse(_SLOTS, rows, np.array(places), np.array(marks, np.uint8))
    steps = read_table(ordered, None, choice, layout="Tianshou", openings=openings)
    steps.skipped.update({key: METADATA for key in files.keys_of(file) if key != _SLOTS})
    return steps


def _rings(file: Any, slots: int) -> list[_Ring]:
    keys = files.keys_of(file)

    def numbers(key: str) -> list[int]:
        return [int(number) for number in whole(files.column_of(file, key))]

    if {"_offset", "_lengths", "last_index"} <= {*keys}:
        offsets = numbers("_offset")
        rings = zip(
            offsets, [*offsets[1:], slots], *map(numbers, ("_lengths", "last_index")), strict=True
        )
        return [_Ring(start, stop - start, used, last - start) for start, stop, used, last in rings]
    # Later releases have the second name.
    index = next((name for name in ("_index", "_insertion_idx") if name in file.attrs), None)
    if index is None or "_size" not in file.attrs:
        raise SchemaError(
            f"its attributes {show(sorted(file.attrs))} do not say which slots are used: "
            "save the buffer again with Tianshou's save_hdf5"
        )
    return [_Ring(0, slots, int(file.attrs["_size"]), int(file.attrs[index]) - 1)]

"""Rows by their numbers: the argument of `Batch.select`, and picking and placing rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..protocol.data.values import to_array
from ..protocol.errors import InvalidRequestError, SchemaError, counted, show
from ..protocol.interrupts import unless_interrupt


def row_numbers(rows: Any, count: int) -> NDArray[np.int64]:
    """`count` is how many rows there are to choose from. Negative numbers count from the end."""
    try:
        chosen = np.arange(count)[rows] if isinstance(rows, slice) else to_array(rows, "rows")
    except unless_interrupt(SchemaError, TypeError, ValueError):
        chosen = None
    if chosen is None or chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise InvalidRequestError(
            f"rows is {show(rows)}, but must be a slice, a list or 1-D array of row numbers, "
            "or a mask with a bool for each row"
        )
    if chosen.dtype.kind == "b":
        if len(chosen) != count:
            raise InvalidRequestError(
                f"the mask has {counted(len(chosen), 'entry', 'entries')}, "
                f"but the batch has {counted(count, 'row')}"
            )
        return np.flatnonzero(chosen)
    for number in (int(chosen.min()), int(chosen.max())) if chosen.size else ():
        if not -count <= number < count:
            raise InvalidRequestError(
                f"there is no row {number} in a batch of {counted(count, 'row')}: "
                "select takes row numbers, not ids"
            )
    return chosen.astype(np.int64)


def pick(column: Any, numbers: NDArray[np.int64]) -> Any:
    """Of an array, a tensor or a list."""
    if isinstance(column, list):
        return [column[number] for number in numbers.tolist()]
    return column[numbers]


def scatter(columns: list[Any], places: list[NDArray[np.intp]]) -> Any:
    """One column of like arrays or lists, with the rows of each at its places."""
    first, count = columns[0], sum(map(len, places))
    if isinstance(first, list):
        return pick([row for column in columns for row in column], np.concatenate(places).argsort())
    joined = np.empty((count, *first.shape[1:]), first.dtype)
    for column, own in zip(columns, places, strict=True):
        if len(column) != len(own):  # NumPy would repeat a single row.
            raise ValueError(f"{len(column)} rows came for {len(own)} places")
        joined[own] = column
    return joined

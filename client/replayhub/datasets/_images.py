"""`resize=`: scales the columns that hold images, as they are read."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.fields import Field, is_variable
from ..protocol.data.tree import Path
from ..protocol.errors import InvalidRequestError, show
from ._columns import CHUNK_BYTES, Column, Take
from ._errors import library

Size = tuple[int, int]

_CHANNELS = (1, 3, 4)
# Smaller arrays are more likely to be poses, key points or boards.
_MIN_SIDE, _MIN_GREY_SIDE = 8, 16


def height_axis(form: Field | str) -> int | None:
    """In one row; the width follows it. None if the rows are no images."""
    if isinstance(form, str) or is_variable(form) or len(form.shape) < 2:
        return None
    shape = [int(n or 0) for n in form.shape]
    if len(shape) == 2:
        return 0 if form.dtype in ("uint8", "uint16") and min(shape) >= _MIN_GREY_SIDE else None
    if shape[-1] in _CHANNELS and min(shape[-3:-1]) >= _MIN_SIDE:
        return len(shape) - 3
    if shape[-3] in _CHANNELS and min(shape[-2:]) >= _MIN_SIDE:
        return len(shape) - 2
    return None


def resized(columns: Mapping[Path, Column], size: Size | None) -> dict[Path, Column]:
    """Columns that hold no images stay as they are, as do actions of any shape."""
    if size is None:
        return dict(columns)
    others = {path: column for path, column in columns.items() if path[0] != "action"}
    if all(isinstance(c.form, Field) and height_axis(c.form) is None for c in others.values()):
        raise InvalidRequestError(
            f"resize is {show(size)}, but no column that is imported holds images, such as "
            "(height, width, 3): leave out resize= (--resize)"
        )
    return {**columns, **{path: scaled(column, size) for path, column in others.items()}}


def scaled(column: Column, size: Size | None) -> Column:
    if size is None or (axis := height_axis(column.form)) is None:
        return column
    form = column.check()
    shape = (*form.shape[:axis], *size, *form.shape[axis + 2 :])
    if shape == form.shape:
        return column
    # A chunk is sized by the small images, so the large ones are read a few at a time.
    most = max(CHUNK_BYTES // int(np.prod(form.shape)), 1)

    def start() -> Take:
        take = column.open()

        def take_scaled(count: int) -> NDArrayAny:
            counts = [min(most, count - done) for done in range(0, count, most)] or [0]
            return np.concatenate([_scale(take(n), axis + 1, size) for n in counts])

        return take_scaled

    return replace(column, form=replace(form, shape=shape), open=start)


def _scale(rows: NDArrayAny, axis: int, size: Size) -> NDArrayAny:
    before, after = rows.shape[:axis], rows.shape[axis + 2 :]
    result = np.empty((*before, *size, *after), rows.dtype)
    if rows.dtype != np.uint8 and rows.dtype.kind != "f":
        # Integers are labels or depths, for which an average would be an invented value.
        for along, side in enumerate(size, axis):
            nearest = (np.arange(side) + 0.5) * rows.shape[along] / side
            rows = rows.take(nearest.astype(np.intp), along)
        return rows
    pillow = library("PIL.Image", "resized images")
    working = np.uint8 if rows.dtype == np.uint8 else np.float32
    # Pillow would take a fourth channel for transparency, and scale the others by it.
    planes = [()] if (working, after) == (np.uint8, (3,)) else list(np.ndindex(after))
    for index in np.ndindex(before):
        for plane in planes:
            place = (*index, ..., *plane)
            image = pillow.fromarray(np.ascontiguousarray(rows[place], working))
            result[place] = image.resize(size[::-1], pillow.Resampling.BILINEAR)
    return result

"""Images that a file holds as JPEG, one in each row."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.fields import Field
from ...protocol.interrupts import unless_interrupt
from .._columns import Column
from .._errors import library
from .._names import Choice, role_of

# ACT's and ALOHA's: each image's length before it was padded, with a row for each camera.
_LENGTHS = "compress_len"


def decoded(column: Column, first: bytes, decode: Callable[..., NDArrayAny]) -> Column:
    shape = decode(first).shape

    def convert(rows: NDArrayAny) -> NDArrayAny:
        return np.stack([decode(_bytes_of(row), shape) for row in rows])

    return column.mapped(Field("uint8", shape), convert)


def _bytes_of(row: Any) -> bytes:
    return row if isinstance(row, bytes) else bytes(row.tobytes())


def decode(data: bytes, shape: tuple[int, ...] | None = None) -> NDArrayAny:
    pillow = library("PIL.Image", "JPEG images")
    try:
        image = np.asarray(pillow.open(io.BytesIO(data), formats=["JPEG"]))
    except pillow.DecompressionBombError as error:
        raise ValueError(error) from None
    if shape not in (None, image.shape):
        raise ValueError(f"an image has shape {image.shape}, but the first has {shape}")
    return image


def _decode_as_opencv(data: bytes, shape: tuple[int, ...] | None = None) -> NDArrayAny:
    """OpenCV takes the channels that it is given for BGR, so this gives back what was recorded."""
    image = decode(data, shape)
    return image[..., ::-1] if image.ndim == 3 else image


def with_aloha_images(
    table: dict[str, Column], choice: Choice, *, always: bool
) -> dict[str, Column]:
    """Unless `always`, only in a file that says that its images are compressed."""
    if not (always or _LENGTHS in table):
        return table
    images = {n: _aloha_image(c, choice) for n, c in table.items() if role_of(n) == "obs"}
    if _LENGTHS in table:
        images[_LENGTHS] = Column.refused(_LENGTHS, None, "is metadata")
    return table | images


def _aloha_image(column: Column, choice: Choice) -> Column:
    form = column.form
    if isinstance(form, str) or not column.rows:
        return column
    if (form.dtype, len(form.shape)) not in (("uint8", 1), ("bytes", 0)):
        return column
    if not (first := _bytes_of(column.open()(1)[0])).startswith(b"\xff\xd8\xff"):
        return column
    try:
        return decoded(column, first, _decode_as_opencv)
    except unless_interrupt(ModuleNotFoundError, OSError, ValueError) as error:
        if choice.names is None:
            raise
        # It may be one that is left out.
        return Column.refused(column.name, column.rows, f"cannot be decoded: {error}")

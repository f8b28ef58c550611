"""Lists of rows of different lengths, as one array and a mask."""

from typing import Any

import numpy as np

from ..protocol.data.dtypes import cast
from ..protocol.data.ragged import Ragged
from ..protocol.data.values import to_array
from ..protocol.errors import InvalidRequestError, show
from .jax_arrays import is_jax
from .tensors import import_torch, to_tensor


def pad(column: list[Any], form: Ragged, value: object, side: str) -> tuple[Any, Any]:
    """`form` is an empty column of the same field."""
    if side not in ("left", "right"):
        raise InvalidRequestError(f"side is {show(side)}, but must be 'left' or 'right'")
    dtype, inner = form.values.dtype, form.values.shape[1:]
    filler, lost = cast(to_array(value, "value"), dtype)
    if lost is not None or filler.ndim:
        raise InvalidRequestError(f"value is {show(value)}, but must be one number of {dtype}")
    rows = column
    for _ in form.lengths.shape[1:]:
        rows = [row for group in rows for row in group]
    if rows and is_jax(rows[0]):
        rows = list(map(np.asarray, rows))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    positions = np.arange(lengths.max(initial=0))
    lengths = lengths.reshape(len(column), *form.lengths.shape[1:], 1)
    mask = (positions if side == "right" else positions[::-1]) < lengths
    values = np.full(mask.shape + inner, filler, dtype)
    if not rows or isinstance(rows[0], np.ndarray):
        values[mask] = np.concatenate([form.values, *rows])
        return values, mask
    torch = import_torch()
    padded, real = (to_tensor(array, torch).to(rows[0].device) for array in (values, mask))
    target, joined = padded, torch.cat(rows)
    if dtype.kind == "u" and joined.dtype == padded.dtype:
        # torch cannot assign through a mask in the unsigned types above uint8.
        signed = getattr(torch, dtype.name.removeprefix("u"))
        target, joined = padded.view(signed), joined.view(signed)
    target[real] = joined
    return padded, real

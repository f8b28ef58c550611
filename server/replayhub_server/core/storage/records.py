"""Keeps an item's narrow fields side by side.

A random row costs a page lookup and a cache line in each array that it is read from. For small
items that is most of a sample's time, so their fields share one array of records.
"""

from collections.abc import Mapping

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny, dtype_named
from replayhub.protocol.data.fields import Field
from replayhub.protocol.data.tree import Path

from ..row_copier import row_bytes

_NARROW_BYTES = 256


def allocate(fields: Mapping[Path, Field], capacity: int) -> dict[Path, NDArrayAny]:
    """A column of zeros for each field. A narrow one is a strided view, which may be unaligned."""
    rows = {path: np.empty((0, *f.shape), dtype_named(f.dtype)) for path, f in fields.items()}
    widths = {path: row_bytes(row) for path, row in rows.items()}
    narrow = {path: width for path, width in widths.items() if 0 < width <= _NARROW_BYTES}
    records = np.zeros((capacity, sum(narrow.values())), np.uint8)
    columns, offset = {}, 0
    for path, row in rows.items():
        shape = (capacity, *row.shape[1:])
        if path in narrow:
            cells = records[:, offset : offset + narrow[path]]
            columns[path] = cells.view(row.dtype).reshape(shape)
            offset += narrow[path]
        else:
            columns[path] = np.zeros(shape, row.dtype)
    return columns

"""Values as something that can be compared and looked up: integers, or digests of bytes."""

import numpy as np
from xxhash import xxh3_128_digest

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.tree import Path, label
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.limits import MAX_GROUP_KEY_BYTES

from ..change import Blobs
from ..kernels import Ints
from ..storage.columns import Columns
from ..storage.layout import FieldArrays, StorageLayout

Key = int | bytes


def new_keys(layout: StorageLayout, rows: FieldArrays, blobs: Blobs) -> list[Key]:
    """The groups' keys of items that are about to be stored."""
    path = layout.rollout_fields.key
    assert path is not None
    column = rows[path].ravel()
    if path not in layout.indirect:
        return list(column.tolist())
    sizes = blobs.sizes[column - 1]
    if (longest := sizes.max(initial=0)) > MAX_GROUP_KEY_BYTES:
        raise InvalidRequestError(
            f"{label(path)} is a group's key of {longest:,} bytes, but the limit is "
            f"{MAX_GROUP_KEY_BYTES:,}: group by a number or a hash instead"
        )
    return list(map(xxh3_128_digest, _cells(blobs.data, blobs.sizes.cumsum()[column - 1], sizes)))


def stored_keys(columns: Columns, path: Path, slots: Ints) -> list[Key]:
    if path in columns.layout.indirect:
        return list(map(xxh3_128_digest, _stored_cells(columns, path, slots)))
    return list(columns.array(path)[slots].ravel().tolist())


def shown_keys(columns: Columns, path: Path, slots: Ints) -> list[int | str]:
    """As the user gave them."""
    if path in columns.layout.indirect:
        return [str(cell, "utf-8", "replace") for cell in _stored_cells(columns, path, slots)]
    return list(columns.take(path, slots).ravel().tolist())


def comparable(columns: Columns, path: Path, slots: Ints) -> NDArrayAny:
    """A row for each slot, equal where their values are. Equal frames have one handle."""
    if columns.layout.schema and path in columns.layout.schema.variable:
        return np.array(stored_keys(columns, path, slots), "S16").reshape(len(slots), -1)
    return columns.take(path, slots).reshape(len(slots), -1)


def _stored_cells(columns: Columns, path: Path, slots: Ints) -> list[memoryview]:
    sizes, data = columns.arena.read(columns.take(path, slots).ravel())
    return _cells(data, sizes.cumsum(), sizes)


def _cells(data: NDArrayAny, stops: Ints, sizes: Ints) -> list[memoryview]:
    view = data.data
    return [view[stop - n : stop] for stop, n in zip(stops.tolist(), sizes.tolist(), strict=True)]

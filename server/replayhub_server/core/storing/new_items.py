"""Items that have been checked and wait to be stored."""

import itertools
from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol.data.dtypes import NDArrayAny, dtype_named
from replayhub.protocol.data.tree import Path, label
from replayhub.protocol.errors import SchemaError

from ..change import Blobs
from ..episodes.streams import CheckedStreams
from ..kernels import Floats, Mask
from ..rollouts.keys import Key
from ..storage.layout import FieldArrays, StorageLayout
from .byte_limit import NewItemSizes, added_bytes


class NewItems(Struct):
    layout: StorageLayout
    count: int
    rows: FieldArrays
    blobs: Blobs
    priorities: Floats | None
    has_priority: Mask | None
    streams: CheckedStreams | None
    # For each, a bit for each late field that it lacks, and its group's key.
    missing: NDArrayAny | None = None
    keys: list[Key] | None = None

    def sizes(self, count: int | None = None) -> NewItemSizes:
        numbers = self.layout.blob_numbers(self.rows, self.count)[:count]
        return NewItemSizes(self.layout.plain_bytes, numbers, self.blobs)

    def bytes_alone(self) -> int:
        """What the items would take in an empty buffer."""
        return int(added_bytes(self.sizes(), None)[-1])

    def select(self, chosen: Mask) -> "NewItems":
        def some(column: NDArrayAny) -> NDArrayAny:
            return column[chosen] if len(column) else column

        streams = self.streams
        return NewItems(
            self.layout,
            int(np.count_nonzero(chosen)),
            {path: column[chosen] for path, column in self.rows.items()},
            self.blobs,
            None if self.priorities is None else self.priorities[chosen],
            None if self.has_priority is None else self.has_priority[chosen],
            streams
            and replace(streams, stream_of=some(streams.stream_of), last=some(streams.last)),
            None if self.missing is None else self.missing[chosen],
            self.keys and list(itertools.compress(self.keys, chosen.tolist())),
        )


def fill_late_fields(
    layout: StorageLayout, rows: FieldArrays, count: int, masks: Mapping[Path, Mask]
) -> NDArrayAny | None:
    """Gives `rows` zeros where a late field is left out or masked. Returns `NewItems.missing`."""
    late = layout.rollout_fields.late
    for path in masks.keys() - {*late}:
        raise SchemaError(
            f"{label(path)} is given as missing, but is no late field of buffer {layout.name!r}"
        )
    if not late:
        return None
    missing = np.zeros(count, np.min_scalar_type((1 << len(late)) - 1))
    for position, path in enumerate(late):
        if path not in rows:
            field = layout.columns[path]
            rows[path] = np.zeros((count, *field.shape), dtype_named(field.dtype))
            missing |= 1 << position
        elif (mask := masks.get(path)) is not None:
            rows[path] = rows[path].copy()
            rows[path][mask] = 0
            missing[mask] |= 1 << position
    return missing

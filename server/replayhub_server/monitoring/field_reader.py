"""Reads one field of a few items, from memory or from files."""

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.fields import fixed_bytes, is_variable, ragged_of, unit_bytes
from replayhub.protocol.data.ragged import Ragged
from replayhub.protocol.data.tree import Path

from ..core.contents import Contents
from ..core.kernels import Ints
from ..core.sampling.leaves import decoded

# The most that one look reads.
MAX_READ_BYTES = 16 << 20


class FieldReader:
    """Not the samples' reader, each call of which takes time for every field of the schema."""

    def __init__(self, contents: Contents) -> None:
        self.fields = contents.schema.fields if contents.schema else {}
        self._columns, self._tracker = contents.columns, contents.tracker

    def filled(self, path: Path, slots: Ints) -> Ints:
        """Without the items that lack this late field, whose zeros are no values."""
        tracker = self._tracker
        if tracker is None or not self.fields[path].late:
            return slots
        return np.asarray(slots[tracker.missing[slots] & tracker.fields.bit(path) == 0])

    def sizes(self, path: Path, slots: Ints) -> Ints:
        sizes = np.full(len(slots), fixed_bytes(self.fields[path]))
        if is_variable(self.fields[path]):
            cells = self._columns.arena.sizes(self._columns.take(path, slots))
            sizes += cells.sum(axis=tuple(range(1, cells.ndim)))
        return sizes

    def read(self, path: Path, slots: Ints) -> NDArrayAny | Ragged:
        """A copy, which later changes do not reach."""
        field, column = self.fields[path], self._columns.take(path, slots)
        if not is_variable(field):
            return decoded(self._columns, path, column)
        sizes, data = self._columns.arena.read(column.ravel())
        return ragged_of(field, data, (sizes // unit_bytes(field)).reshape(column.shape))

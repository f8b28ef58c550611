"""The items' fields, as one typed array each. Those that are in the arena hold its handles."""

import math
import weakref
from collections.abc import Iterable, Mapping

import numpy as np

from replayhub.protocol.data.arrays import Leaf
from replayhub.protocol.data.dtypes import NDArrayAny, name_of
from replayhub.protocol.data.leaves import pack_leaf
from replayhub.protocol.data.tree import Path

from ..change import NO_BLOBS, Blobs, Change
from ..gather import Gather, row_bytes
from ..kernels import Ints, index_of, wraps_at
from .arena import Arena, ArenaPlan
from .layout import FieldArrays, StorageLayout
from .records import allocate
from .row_views import RowView, min_viewed_rows

# A frame that is shared more widely than a stack's frames are may still be alone in a slice.
_USUAL_SHARERS = 8
_MAX_READERS = 64


class _LeafReader:
    """Gathers some fields in one call, and cuts the result into their leaves."""

    def __init__(self, columns: FieldArrays) -> None:
        self._gather = Gather(list(columns.values()))
        self._fields = [
            (path, name_of(column.dtype), column.shape[1:], row_bytes(column))
            for path, column in columns.items()
        ]
        self.min_viewed_rows = min(map(min_viewed_rows, columns.values()), default=math.inf)

    def read(self, slots: Ints) -> list[Leaf]:
        data, lead, count = self._gather(slots).data, slots.shape, slots.size
        leaves, start = [], 0
        for path, dtype, shape, width in self._fields:
            stop = start + count * width
            leaves.append(Leaf(dtype, lead + shape, data[start:stop], path))
            start = stop
        return leaves


class Columns:
    """An empty slot has only handles of 0."""

    def __init__(self, layout: StorageLayout, capacity: int) -> None:
        self.layout, self.arena = layout, Arena()
        self._arrays = allocate(layout.columns, capacity)
        self._readers: dict[tuple[Path, ...], _LeafReader] = {}
        self._gathers = {path: Gather([column]) for path, column in self._arrays.items()}
        # None is quicker to test than an empty weak set.
        self._views: weakref.WeakSet[RowView] | None = None

    def read(self, slots: Ints, paths: Iterable[Path] | None = None) -> FieldArrays:
        chosen = self._arrays if paths is None else paths
        return {path: self.take(path, slots) for path in chosen}

    def take(self, path: Path, slots: Ints) -> NDArrayAny:
        """A slot of -1 is padding, and gives zeros."""
        column = self._arrays[path]
        return np.ndarray(slots.shape + column.shape[1:], column.dtype, self._gathers[path](slots))

    def leaves(self, paths: tuple[Path, ...], slots: Ints, *, row_views: bool) -> list[Leaf]:
        """Like `take`, for fields outside the arena, and packed for a reply.

        With `row_views`, nobody will look at the rows before they are sent, and none is padding.
        """
        if (reader := self._readers.get(paths)) is None:
            if len(self._readers) >= _MAX_READERS:
                self._readers.clear()
            reader = self._readers[paths] = _LeafReader({p: self._arrays[p] for p in paths})
        if not row_views or slots.size < reader.min_viewed_rows:
            return reader.read(slots)
        return [self._leaf(path, slots) for path in paths]

    def _leaf(self, path: Path, slots: Ints) -> Leaf:
        if slots.size < min_viewed_rows(self._arrays[path]):
            return pack_leaf(path, self.take(path, slots))
        self._views = self._views or weakref.WeakSet()
        self._views.add(view := RowView(self._arrays[path], slots))
        return view.leaf(path)

    def detach_views(self) -> None:
        if self._views is not None:
            for view in self._views:
                view.detach()
            self._views = None

    def handles(self, slots: Ints, paths: Iterable[Path] | None = None) -> NDArrayAny:
        """A row of handles for each slot."""
        indirect = [path for path in self.layout.indirect if paths is None or path in paths]
        return self.layout.blob_numbers(self.read(slots, indirect), len(slots))

    def estimate_bytes(self, slots: Ints, paths: Iterable[Path] | None = None) -> Ints:
        """About how many bytes of the arena each of these items needs when they travel together."""
        handles = self.handles(slots, paths)
        sharers = self.arena.counts(handles).clip(1, _USUAL_SHARERS)
        return np.asarray((self.arena.sizes(handles) // sharers).sum(axis=1))

    def extract(self, slots: Ints) -> tuple[FieldArrays, Blobs]:
        """Whole items, as a Change would write them."""
        rows = self.read(slots)
        if not self.layout.indirect:
            return rows, NO_BLOBS
        handles = np.union1d(self.layout.blob_numbers(rows, len(slots)), [0])
        for path in self.layout.indirect:
            rows[path] = np.asarray(handles.searchsorted(rows[path]), np.int32)
        return rows, self.arena.blobs(handles[1:])

    def plan(self, change: Change) -> ArenaPlan | None:
        """Make room for the change in the arena, if it touches that."""
        if not self.layout.indirect or (change.rows is None and change.removed is None):
            return None
        rows = change.rows or {}
        released = [self.handles(change.slots, rows).ravel()]
        if change.removed is not None:
            released.append(self.handles(change.removed).ravel())
        referred = self.layout.blob_numbers(rows, len(change.slots)).ravel()
        return self.arena.plan(change.blobs, referred, np.concatenate(released))

    def apply(self, change: Change, arena_plan: ArenaPlan | None) -> None:
        rows = change.rows or {}
        if arena_plan is not None:
            handles, indirect = self.arena.apply(arena_plan), self.layout.indirect
            rows = {path: handles[row] if path in indirect else row for path, row in rows.items()}
            if change.removed is not None:
                self.write(change.removed, dict.fromkeys(indirect, np.zeros((), np.int32)))
        where = change.where
        if not isinstance(where, slice) and (wrap := wraps_at(where)):
            for part in np.s_[:wrap], np.s_[wrap:]:
                self.write(index_of(change.slots[part]), {p: row[part] for p, row in rows.items()})
        else:
            self.write(where, rows)

    def write(self, slots: Ints | slice, rows: Mapping[Path, NDArrayAny]) -> None:
        for path, values in rows.items():
            self._arrays[path][slots] = values

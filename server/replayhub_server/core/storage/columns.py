"""The items' fields, as one typed array each. Those that are in the arena hold its handles."""

import contextlib
import weakref
from collections.abc import Iterable, Mapping

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny, dtype_named
from replayhub.protocol.data.tree import Path

from ..change import NO_BLOBS, Blobs, Change
from ..gather import Gather
from ..kernels import Ints, distinct, index_of, wraps_at
from .arena import Arena, ArenaPlan
from .disk_arena import DiskArena
from .layout import FieldArrays, StorageLayout
from .row_views import RowView, min_viewed_rows

# A frame that is shared more widely than a stack's frames are may still be alone in a slice.
_USUAL_SHARERS = 8
# The gathers that are kept cover this many columns, and each column this many more times.
_GATHERED_COLUMNS, _GATHERS_PER_COLUMN = 1024, 4
_MOVED_BYTES = 4 << 20
_NO_HANDLES = np.empty(0, np.int32)


class Columns:
    """An empty slot has only handles of 0."""

    def __init__(self, layout: StorageLayout, capacity: int, kept: "Columns | None" = None) -> None:
        """It takes over the arena and the arrays of `kept`, whose layout has fewer fields."""
        self.layout, self.arena = layout, DiskArena() if layout.on_disk else Arena()
        self._arrays: FieldArrays = {
            path: kept._arrays[path]
            if kept and path in kept._arrays
            else np.zeros((capacity, *field.shape), dtype_named(field.dtype))
            for path, field in layout.columns.items()
        }
        if kept:
            self.arena = kept.arena
        self._gathers: dict[tuple[Path, ...], Gather] = {}
        self._gathered = 0
        self._views: weakref.WeakSet[RowView] = weakref.WeakSet()

    @property
    def disk_arena(self) -> DiskArena:
        """With `storage="disk"`."""
        assert isinstance(self.arena, DiskArena)
        return self.arena

    def read(self, slots: Ints, paths: Iterable[Path] | None = None) -> FieldArrays:
        chosen = self._arrays if paths is None else paths
        return {path: self.take(path, slots) for path in chosen}

    def array(self, path: Path) -> NDArrayAny:
        """The column itself, to be read only."""
        return self._arrays[path]

    def take(self, path: Path, slots: Ints) -> NDArrayAny:
        """A slot of -1 is padding, and gives zeros."""
        column, gather = self._arrays[path], self.gather((path,))
        gather.read(slots, out := np.empty(slots.size * gather.row_bytes, np.uint8))
        return np.ndarray(slots.shape + column.shape[1:], column.dtype, out)

    def gather(self, paths: tuple[Path, ...]) -> Gather:
        if (gather := self._gathers.get(paths)) is None:
            self._gathered += len(paths)
            if self._gathered > _GATHERED_COLUMNS + _GATHERS_PER_COLUMN * len(self._arrays):
                self._gathers, self._gathered = {}, len(paths)
            gather = self._gathers[paths] = Gather([self._arrays[path] for path in paths])
        return gather

    def worth_viewing(self, paths: Iterable[Path], count: int) -> set[Path]:
        """Those for which a view of `count` rows costs less than a copy."""
        return {path for path in paths if count >= min_viewed_rows(self._arrays[path])}

    def view(self, path: Path, slots: Ints) -> RowView:
        """Like `take` without padding, for rows that nobody looks at before they are sent."""
        self._views.add(view := RowView(self._arrays[path], slots))
        return view

    def detach_views(self) -> None:
        if self._views:
            for view in self._views:
                view.detach()
            self._views.clear()

    def handles(self, slots: Ints, paths: Iterable[Path] | None = None) -> NDArrayAny:
        """A row of handles for each slot."""
        indirect = [path for path in self.layout.indirect if paths is None or path in paths]
        return self.layout.blob_numbers(self.read(slots, indirect), len(slots))

    def estimate_bytes(self, slots: Ints, paths: Iterable[Path] | None = None) -> Ints:
        """About how many bytes of the arena each of these items needs when they travel together."""
        handles = self.handles(slots, paths)
        return self._shares(handles, self.arena.sizes(handles))

    def estimate_extract(self, slots: Ints) -> Ints:
        """Like `estimate_bytes`, for `extract`, which leaves on disk what is there."""
        handles = self.handles(slots)
        return self._shares(handles, self.arena.sizes_in_memory(handles))

    def _shares(self, handles: NDArrayAny, sizes: Ints) -> Ints:
        return np.asarray((sizes // self.arena.counts(handles).clip(1, _USUAL_SHARERS)).sum(axis=1))

    def slots_using(self, handles: Ints) -> Ints:
        wanted = np.zeros(handles.max(initial=0) + 2, np.bool_)
        wanted[handles] = True
        found = (
            np.nonzero(wanted.take(self._arrays[p], mode="clip"))[0] for p in self.layout.indirect
        )
        return distinct(np.concatenate([handles[:0], *found]))

    def extract(self, slots: Ints) -> tuple[FieldArrays, Blobs]:
        """Whole items, as a Change would write them."""
        rows = self.read(slots)
        if not self.layout.indirect:
            return rows, NO_BLOBS
        handles = distinct(np.append(self.layout.blob_numbers(rows, len(slots)), 0))
        for path in self.layout.indirect:
            rows[path] = np.asarray(handles.searchsorted(rows[path]), np.int32)
        return rows, self.arena.blobs(handles[1:])

    def plan(self, change: Change) -> ArenaPlan | None:
        """Make room for the change in the arena, if it touches that."""
        if not self.layout.indirect or (change.rows is None and change.removed is None):
            return None
        indirect, rows = self.layout.indirect, change.rows or {}
        written = tuple([path for path in indirect if path in rows])
        referred = released = _NO_HANDLES
        if written:
            referred = np.concatenate([rows[path] for path in written], axis=None)
            released = self._all_handles(written, change.slots)
        if change.removed is not None:
            released = np.concatenate(
                [released, self._all_handles(tuple(indirect), change.removed)]
            )
        return self.arena.plan(change.blobs, referred, released)

    def _all_handles(self, paths: tuple[Path, ...], slots: Ints) -> NDArrayAny:
        """Column after column."""
        gather = self.gather(paths)
        gather.read(slots, out := np.empty(len(slots) * gather.row_bytes, np.uint8))
        return out.view(np.int32)

    def apply(self, change: Change, arena_plan: ArenaPlan | None) -> None:
        rows = change.rows or {}
        if arena_plan is not None:
            handles, indirect = self.arena.apply(arena_plan), self.layout.indirect
            rows = rows | {path: handles.take(rows[path]) for path in indirect if path in rows}
            if change.removed is not None:
                self.write(change.removed, dict.fromkeys(indirect, np.zeros((), np.int32)))
        if not rows:
            return
        where = change.where
        if not isinstance(where, slice) and (wrap := wraps_at(where)):
            for part in np.s_[:wrap], np.s_[wrap:]:
                self.write(index_of(where[part]), {p: row[part] for p, row in rows.items()})
        else:
            self.write(where, rows)

    def move_in(self, arrays: FieldArrays, slots: Ints) -> None:
        """Fill the first rows from these rising slots of other columns, which it uses up.

        Those shrink as they are copied, so that no row takes memory twice.
        """
        while arrays:
            path, source = arrays.popitem()
            target = self._arrays[path]
            step = max(_MOVED_BYTES // max(source[:1].nbytes, 1), 1)
            for start in reversed(range(0, len(slots), step)):
                rows = slots[start : start + step]
                target[start : start + len(rows)] = source[index_of(rows)]
                # NumPy refuses while a reader still has the array, which then stays as it is.
                with contextlib.suppress(ValueError):
                    source.resize((rows[0], *source.shape[1:]))

    def write(self, slots: Ints | slice, rows: Mapping[Path, NDArrayAny]) -> None:
        for path, values in rows.items():
            self._arrays[path][slots] = values

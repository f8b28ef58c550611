"""One instant of a buffer, read in order and at the reader's pace while the buffer changes.

A snapshot can save rows in any order, and at the pace of the disk. This reader may be far away or
dead, so rows that are overwritten before it has got to them wait in a spill file.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from msgspec import Struct

from replayhub.protocol import copying
from replayhub.protocol.data.arrays import bytes_of, pack
from replayhub.protocol.data.leaves import pack_leaf
from replayhub.protocol.errors import (
    ConflictError,
    InvalidRequestError,
    MemoryLimitError,
    ReplayHubError,
    StorageError,
    counted,
)
from replayhub.protocol.limits import MAX_REPLY_BYTES

from .. import scratch
from ..change import Blobs, Change, Counters
from ..contents import Contents
from ..kernels import PIECE, Ints, distinct, pieces
from ..sampling.leaves import export
from ..sampling.walk import in_episode_order
from ..storage.columns import Columns
from ..storage.layout import FieldArrays
from .entries import ENTRY, page_of, read_entries

# To put the items in order; and for each item of a piece, its entry and what that is made from.
_SORTING_BYTES, _PIECE_BYTES = 32, 2 * ENTRY.itemsize
# For each reference to the arena, while rows are measured or read.
_HANDLE_BYTES = 32
# The Python objects of some rows that are kept, and those of each of their fields.
_KEPT_BYTES, _FIELD_BYTES = 4096, 256
# Rows are copied this often on their way into a reply or the spill file.
_COPIES = 3


class Spill(Protocol):
    """Both calls raise `StorageError` if they fail."""

    def append(self, data: bytes | memoryview) -> int:
        """Returns where the data starts."""

    def read(self, start: int, size: int) -> bytes: ...


class _Kept(NamedTuple):
    """Rows as they were before a change."""

    # In the instant's order, rising.
    positions: Ints
    rows: FieldArrays
    blobs: Blobs
    nbytes: int


class _Spilled(Struct):
    # The start and size of the same page's record before this one. A size of 0 means none.
    earlier: tuple[int, int]
    part: copying.Part


_SPILLED = msgspec.msgpack.Decoder(_Spilled)


def memory_of_instant(contents: Contents, page_bytes: int) -> int:
    """What an instant holds while it is open, if no single row is larger than a page.

    That is two int32 for each slot, up to three pages of kept rows and their copies on the way to
    the spill file, and the page of that file which is in memory.
    """
    return 8 * contents.slots.high_water + (3 * _COPIES + 1) * page_bytes


def need_to_open(contents: Contents, page_bytes: int) -> None:
    count, references = contents.slots.high_water, contents.columns.layout.references
    piece = min(count, PIECE) * (_PIECE_BYTES + _HANDLE_BYTES * references)
    scratch.need(memory_of_instant(contents, page_bytes) + _SORTING_BYTES * count + piece)
    scratch.need_thread()


class Instant:
    """It holds no reference to the contents, which a restore must be able to free.

    `spill_soon` is called when enough rows are kept that someone should call `spill`.
    """

    def __init__(
        self,
        contents: Contents,
        request: copying.OpenInstant,
        spill: Spill,
        spill_soon: Callable[[], None],
    ) -> None:
        self._spill, self._spill_soon, self._page_bytes = spill, spill_soon, request.page_bytes
        self._name, self._layout = contents.name, contents.columns.layout
        self._arrays = weakref.ref(contents.columns), weakref.ref(contents.slots)
        # Why it cannot be read any more.
        self.ended: ReplayHubError | None = None

        slots = contents.slots
        order = in_episode_order(contents) if request.by_episode else slots.find(slots.live_ids())
        self._order = order.astype(np.int32)
        # For each slot whose row is still that of the instant, its position plus 1.
        self._places = np.zeros(slots.capacity, np.int32)
        self._places[order] = np.arange(1, len(order) + 1, dtype=np.int32)
        starts = []
        for piece in pieces(len(order)):
            spill.append(bytes_of(read_entries(contents, order[piece])))
            starts.append(piece.start + self._page_starts(contents.columns, order[piece]))
        self._edges = np.concatenate([*starts, [len(order)]]).astype(np.int64)
        self._newest_spilled = np.zeros((len(self._edges) - 1, 2), np.int64)
        self._page = 0
        self._kept: list[_Kept] = []
        self._kept_bytes = 0

        counters, eviction = contents.counters, contents.eviction
        seen = counters.inserted - counters.inserted_at_clear
        self.summary = copying.Instant(
            size=len(order),
            pages=len(self._edges) - 1,
            seen=seen if eviction and eviction.counts_seen else len(order),
            config=contents.config.shown(),
            schema=contents.schema.specs() if contents.schema else None,
            added=tuple(added.request() for added in contents.added),
        )
        contents.before_change += (self._before_change,)

    def _sizes(self, columns: Columns, at: Ints) -> Ints:
        """Before compression, which is what the rows take in a client."""
        schema = self._layout.schema
        assert schema is not None
        fixed = schema.fixed_bytes + ENTRY.itemsize + _HANDLE_BYTES * self._layout.references
        if not schema.variable:
            return np.full(len(at), fixed)
        return np.asarray(fixed + columns.arena.sizes(columns.handles(at, schema.variable)).sum(1))

    def _page_starts(self, columns: Columns, at: Ints) -> Ints:
        sizes = self._sizes(columns, at)
        return np.flatnonzero(np.diff((sizes.cumsum() - sizes) // self._page_bytes, prepend=-1))

    def end(self, why: ReplayHubError) -> None:
        """Any thread may call this. `free` must follow, while no call runs on the buffer."""
        self.ended = self.ended or why.with_traceback(None)

    def free(self) -> None:
        self._order = self._places = np.empty(0, np.int32)
        self._kept, self._kept_bytes = [], 0

    def _is_of(self, contents: Contents) -> bool:
        """Whether it can go on with these contents."""
        columns, slots = self._arrays
        if self.ended is None and not (
            columns() is contents.columns
            and slots() is contents.slots
            and self._layout is contents.columns.layout
            and len(self._places) == contents.slots.capacity
        ):
            replaced = "was cleared, restored, resized or given a field meanwhile"
            self.end(ConflictError(f"buffer {self._name!r} {replaced}"))
        return self.ended is None

    def _before_change(self, contents: Contents, change: Change) -> None:
        """A failure ends the instant, and never the change."""
        if not self._is_of(contents):
            others = (call for call in contents.before_change if call != self._before_change)
            contents.before_change = tuple(others)
            return
        # Without an arena, a removed item's row stays until its slot is used again.
        touched = (
            None if change.rows is None else change.slots,
            change.ended,
            change.removed if self._layout.indirect else None,
        )
        for slots in touched:
            if slots is not None:
                places = self._places[slots]
                if len(places := places[places > self._edges[self._page]]):
                    self._guarded(self._keep, contents.columns, distinct(places).astype(int) - 1)

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            if self.ended is None:
                work(*arguments)
        except StorageError as error:
            self.end(StorageError(str(error)))
        except ReplayHubError as error:
            self.end(type(error)(str(error)))
        except MemoryError:
            self.end(MemoryLimitError("the machine refused the memory for overwritten items"))

    def _keep(self, columns: Columns, positions: Ints) -> None:
        for some, size in self._in_pages(columns, positions):
            at = self._order[some].astype(np.int64)
            size += _KEPT_BYTES + _FIELD_BYTES * len(self._layout.columns)
            self._kept.append(_Kept(some, *columns.extract(at), size))
            self._kept_bytes += size
            self._places[at] = 0
            # Only a large change gets here, or several before `spill` has had its turn.
            if self._kept_bytes > 2 * self._page_bytes:
                self._spill_kept()
        if self._kept_bytes > self._page_bytes:
            self._spill_soon()

    def _in_pages(self, columns: Columns, positions: Ints) -> Iterator[tuple[Ints, int]]:
        """The positions in runs of about a page's bytes, and the bytes of each run."""
        for piece in pieces(len(positions)):
            some = positions[piece]
            at = self._order[some].astype(np.int64)
            sizes = self._sizes(columns, at)
            if (total := int(sizes.sum())) <= self._page_bytes:
                yield some, total
                continue
            for start, stop in itertools.pairwise([*self._page_starts(columns, at), len(at)]):
                yield some[start:stop], int(sizes[start:stop].sum())

    def spill(self) -> None:
        """It waits for the disk."""
        if self._kept_bytes > self._page_bytes:
            self._guarded(self._spill_kept)

    def _spill_kept(self) -> None:
        """One record for each page, so that reading a page reads no rows of others."""
        columns, positions = self._gather(self._edges[self._page], self._edges[-1])
        self._kept, self._kept_bytes = [], 0
        order = positions.argsort()
        pages = self._edges.searchsorted(positions[order], "right") - 1
        starts = np.flatnonzero(np.diff(pages, prepend=-1)).tolist()
        for start, stop in itertools.pairwise([*starts, len(order)]):
            page, at = pages[start], order[start:stop]
            part = _part(columns, at, positions[at] - self._edges[page])
            record = msgspec.msgpack.encode(_Spilled(self._newest_spilled[page].tolist(), part))
            self._newest_spilled[page] = self._spill.append(record), len(record)

    def _gather(self, start: int, stop: int) -> tuple[Columns, Ints]:
        """The kept rows between these positions, and the position that each slot has."""
        spans = [(kept, slice(*kept.positions.searchsorted((start, stop)))) for kept in self._kept]
        spans = [(kept, span) for kept, span in spans if span.stop > span.start]
        positions = np.concatenate([self._edges[:0], *(k.positions[span] for k, span in spans)])
        columns, filled = Columns(self._layout, max(len(positions), 1)), 0
        for kept, span in spans:
            slots = np.arange(filled, filled := filled + span.stop - span.start)
            rows = {path: column[span] for path, column in kept.rows.items()}
            change = Change(Counters(), slots, rows=rows, blobs=kept.blobs)
            columns.apply(change, columns.plan(change))
        return columns, positions

    def read(self, contents: Contents, page: int) -> copying.Page:
        """It waits for the disk. The same page may be read again."""
        if not self._is_of(contents):
            assert self.ended is not None
            raise type(self.ended)(str(self.ended))
        if not self._page <= page < self.summary.pages:
            raise InvalidRequestError(
                f"page is {page}, but the instant has {counted(self.summary.pages, 'page')}, "
                f"and those before page {self._page} were given up"
            )
        scratch.need(2 * _COPIES * self._page_bytes)
        scratch.need_thread()
        start, stop = self._edges[page : page + 2].tolist()
        self._page, parts = page, []
        self._kept = [kept for kept in self._kept if kept.positions[-1] >= start]
        self._kept_bytes = sum(kept.nbytes for kept in self._kept)

        at = self._order[start:stop].astype(np.int64)
        if len(unchanged := np.flatnonzero(self._places[at])):
            parts.append(_part(contents.columns, at[unchanged], unchanged))
        if len(unchanged) < len(at):
            columns, positions = self._gather(start, stop)
            if len(positions):
                parts.append(_part(columns, np.arange(len(positions)), positions - start))
        offset, size = self._newest_spilled[page].tolist()
        while size:
            spilled = _SPILLED.decode(self._spill.read(offset, size))
            parts.append(spilled.part)
            offset, size = spilled.earlier
        entries = self._spill.read(start * ENTRY.itemsize, len(at) * ENTRY.itemsize)
        return page_of(np.frombuffer(entries, ENTRY), self._layout.rollout_fields.late, parts)


def _part(columns: Columns, at: Ints, rows: Ints) -> copying.Part:
    values, indirect = columns.read(at), columns.layout.indirect
    handles = {path: values[path] for path in indirect}
    leaves = export(columns, handles, MAX_REPLY_BYTES, coded="patches") if indirect else {}
    items = [leaves.get(path) or pack_leaf(path, column) for path, column in values.items()]
    return copying.Part(pack(rows), items)

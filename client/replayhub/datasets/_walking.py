"""Reads a buffer for an export where its server cannot fix an instant."""

from collections.abc import Iterator, Mapping

import numpy as np

from .._backends.base import BufferBackend
from ..protocol import commands, messages
from ..protocol.data.arrays import pack, unpack_owned
from ..protocol.data.leaves import unpack_reply
from ..protocol.data.ragged import Ragged
from ..protocol.data.schema import Schema
from ..protocol.data.tree import Path
from ..protocol.errors import ConflictError
from ..protocol.marks import Marks
from ._columns import ChunkSizer, cells_of, missing_key
from ._steps import Chunk


def chunk_of(
    items: Mapping[Path, np.ndarray | Ragged],
    missing: Mapping[Path, np.ndarray | Ragged],
    marks: Marks,
) -> Chunk:
    columns = {**items, **{missing_key(path): mask for path, mask in missing.items()}}
    return Chunk(
        {p: cells_of(c) if isinstance(c, Ragged) else c for p, c in columns.items()}, marks
    )


class Walker:
    """The items that were there at the start, each as it is when its turn comes."""

    def __init__(self, backend: BufferBackend) -> None:
        self._backend = backend
        self._first = backend.call(commands.WALK, messages.Walk())
        info = backend.info()
        self.size, self.config = self._first.size, info.config
        self.schema = Schema.from_specs(info.schema) if info.schema else None

    def chunks(self, *, by_episode: bool) -> Iterator[Chunk]:
        assert self.schema is not None
        sizer = ChunkSizer(self.schema.fields)
        for ids, marks in self._pages() if by_episode else self._by_age():
            while count := min(sizer.rows, len(ids)):
                chunk = self._get(ids[:count], marks[:count])
                ids, marks = ids[count:], marks[count:]
                sizer.note(count, chunk.columns)
                yield chunk

    def _by_age(self) -> Iterator[tuple[np.ndarray, Marks]]:
        ids, marks = map(np.concatenate, zip(*self._pages(), strict=True))
        yield np.sort(ids), marks[ids.argsort()]

    def _pages(self) -> Iterator[tuple[np.ndarray, Marks]]:
        page, left = self._first, self.size
        request = messages.Walk(newest=page.newest)
        while True:
            ids, marks = unpack_owned(page.ids), unpack_owned(page.marks)
            if page.size != self.size or not len(ids):
                raise _lost_items()
            left, request.last = left - len(ids), int(ids[-1])
            yield ids, marks
            if not left:
                return
            page = self._backend.call(commands.WALK, request)

    def _get(self, ids: np.ndarray, marks: Marks) -> Chunk:
        request = messages.Get(pack(ids), coded_frames=self._backend.frame_coding())
        rows = self._backend.call(commands.GET, request)
        if rows.stale:
            raise _lost_items()
        return chunk_of(unpack_reply(rows.items), unpack_reply(rows.missing or ()), marks)


def _lost_items() -> ConflictError:
    return ConflictError(
        "items were evicted, consumed or deleted meanwhile, so nothing was written: "
        "pause whatever removes them, or take a snapshot() instead"
    )

"""The items that a writer has yet to store, of which any may leave first."""

from collections.abc import Iterator

import numpy as np

from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.tree import Path
from ..codec import Cells, RowCodec
from ..column_builders import Mask
from ..sender import BatchColumns

# `number` counts the writer's items. `last` ends an episode. `refused` is set once the item has
# been offered for a reserved slot in vain.
_ROW = np.dtype(
    [(name, np.int64) for name in ("number", "key", "bytes", "stream")]
    + [("last", np.bool_), ("refused", np.bool_)]
)
# Small batches are joined up to this size. Removing an item copies the rest of its chunk.
_CHUNK_BYTES = 256 << 10


class HeldItems:
    """`rows` describes the items, oldest first. Their values are kept in chunks."""

    def __init__(self, codec: RowCodec, group_by: Path) -> None:
        self._codec, self._group_by = codec, group_by
        self.rows: NDArrayAny = np.empty(0, _ROW)
        # Each has some consecutive rows' columns, and how many rows those are.
        self._chunks: list[tuple[Cells, int]] = []
        # How many items it has ever held.
        self.added = 0

    def append(self, batch: BatchColumns) -> None:
        codec, columns, count = self._codec, batch.columns, len(batch.last)
        if not count:
            return
        new = np.zeros(count, _ROW)
        new["number"] = np.arange(self.added, self.added + count)
        new["key"] = codec.keys(columns, self._group_by, count)
        new["bytes"] = codec.sizes(columns, count)
        new["stream"], new["last"] = batch.stream_of, batch.last
        self.rows, self.added = np.concatenate([self.rows, new]), self.added + count
        if self._chunks and self.rows["bytes"][-count - self._chunks[-1][1] :].sum() < _CHUNK_BYTES:
            earlier, before = self._chunks.pop()
            columns, count = codec.columns(earlier + columns), before + count
        self._chunks.append((columns, count))

    def positions(self, numbers: NDArrayAny) -> NDArrayAny:
        return np.searchsorted(self.rows["number"], numbers)

    def columns(self, numbers: NDArrayAny) -> Cells:
        chunks = self._select(self._mask(numbers))
        return self._codec.columns([cell for columns, _ in chunks for cell in columns])

    def remove(self, numbers: NDArrayAny) -> None:
        kept = ~self._mask(numbers)
        self._chunks, self.rows = list(self._select(kept)), self.rows[kept]

    def _mask(self, numbers: NDArrayAny) -> Mask:
        mask = np.zeros(len(self.rows), np.bool_)
        mask[self.positions(numbers)] = True
        return mask

    def _select(self, mask: Mask) -> Iterator[tuple[Cells, int]]:
        start = 0
        for columns, count in self._chunks:
            chosen, start = mask[start : start + count], start + count
            if (some := int(np.count_nonzero(chosen))) == count:
                yield columns, count
            elif some:
                yield self._codec.select(columns, chosen), some

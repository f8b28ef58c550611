"""Recognises the leaves of a store that need no conversion, which is how a writer sends them."""

from collections.abc import Sequence

from replayhub.protocol.data.arrays import Leaf, unpack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.tree import Path
from replayhub.protocol.limits import MAX_ITEMS

from ..storage.layout import StorageLayout


class FittingRows(dict[Path, NDArrayAny]):
    """Columns that have the dtypes and shapes of the buffer's own."""


class Form:
    """The path, dtype and shape of each leaf that a layout takes as it is."""

    def __init__(self, layout: StorageLayout) -> None:
        self.layout = layout
        fields = {} if layout.indirect else layout.columns
        self._leaves = [(path, field.dtype, field.shape) for path, field in fields.items()]

    def match(self, leaves: Sequence[Leaf]) -> FittingRows | None:
        """None for any other leaves, also faulty ones: the schema converts or refuses those."""
        if not leaves or len(leaves) != len(self._leaves):
            return None
        lead, rows = leaves[0].shape[:1], FittingRows()
        if not lead or lead[0] > MAX_ITEMS:
            return None
        for leaf, (path, dtype, shape) in zip(leaves, self._leaves, strict=True):
            same = leaf.path == path and leaf.dtype == dtype and leaf.shape == lead + shape
            if not same or leaf.lengths is not None or leaf.frames is not None:
                return None
            rows[path] = unpack(leaf, path)
        return rows

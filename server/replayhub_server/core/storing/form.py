"""Recognises the leaves of a store that need no conversion, which is how a writer sends them."""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from replayhub.protocol.bodies import LARGE_BYTES
from replayhub.protocol.data.arrays import Leaf, unpack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.fields import Field, Shape, unit_bytes
from replayhub.protocol.data.ragged import TEXT_TYPES
from replayhub.protocol.data.tree import Path
from replayhub.protocol.limits import MAX_ITEMS

from ..change import NO_BLOBS, Blobs
from ..kernels import Ints, kernel
from ..storage.layout import StorageLayout
from .costs import need_to_pack


class FittingRows(dict[Path, NDArrayAny]):
    """Columns that have the dtypes and shapes of the buffer's own, and the blobs of their rows."""

    blobs = NO_BLOBS


class _Expected(NamedTuple):
    path: Path
    dtype: str
    # Of each item, or for rows of any length, of each of a row's entries.
    shape: Shape
    # The bytes of such an entry, and 0 for a field of a fixed shape.
    unit: int


@kernel("b1(i8[::1], i8[::1], i8[::1])")
def _to_sizes(lengths: Ints, units: Ints, totals: Ints) -> bool:
    """Turns lengths into bytes, field after field. False unless each field's give its total."""
    count = len(lengths) // len(units)
    for field in range(len(units)):
        left = totals[field] // units[field]
        for cell in range(field * count, (field + 1) * count):
            if not 0 <= lengths[cell] <= left:
                return False
            left -= lengths[cell]
            lengths[cell] *= units[field]
        if left:
            return False
    return True


def _is_plain(field: Field) -> bool:
    """Of a variable field: whether each item has one row of numbers, which need no check."""
    return field.dtype not in TEXT_TYPES and field.shape[0] is None


class Form:
    """The path, dtype and shape of each leaf that a layout takes as it is."""

    def __init__(self, layout: StorageLayout, added: Container[Path] = ()) -> None:
        """A store may end where only `added` fields are left."""
        fields = layout.schema.fields if layout.schema and not layout.stackings else {}
        self._least = max((n for n, path in enumerate(fields, 1) if path not in added), default=0)

        def is_taken(path: Path) -> bool:
            return path not in layout.indirect or (
                path not in layout.wide and _is_plain(fields[path])
            )

        fields = {path: fields[path] for path in itertools.takewhile(is_taken, fields)}
        self._leaves = [
            _Expected(path, field.dtype, field.shape[1:], unit_bytes(field))
            if None in field.shape
            else _Expected(path, field.dtype, field.shape, 0)
            for path, field in fields.items()
        ]
        self._units = np.array([leaf.unit for leaf in self._leaves if leaf.unit], np.int64)

    def match(self, leaves: Sequence[Leaf]) -> FittingRows | None:
        """None for any other leaves, also faulty ones: the schema converts or refuses those."""
        if not leaves or not self._least <= len(leaves) <= len(self._leaves):
            return None
        lead, rows, ragged = (leaves[0].lengths or leaves[0]).shape[:1], FittingRows(), []
        if not lead or lead[0] > MAX_ITEMS:
            return None
        for leaf, (path, dtype, shape, unit) in zip(leaves, self._leaves, strict=False):
            if leaf.path != path or leaf.dtype != dtype or leaf.frames is not None:
                return None
            if unit:
                if not _is_ragged(leaf, lead, shape, unit):
                    return None
                # It keeps its place in the order of the fields.
                rows[path] = NO_BLOBS.sizes
                ragged.append(leaf)
            elif leaf.shape == lead + shape and leaf.lengths is None:
                rows[path] = unpack(leaf, path)
            else:
                return None
        return self._with_blobs(rows, ragged, lead[0]) if ragged else rows

    def _with_blobs(self, rows: FittingRows, ragged: list[Leaf], count: int) -> FittingRows | None:
        """Each row of any length becomes a blob, whose number takes its place in `rows`."""
        cells, totals = count * len(ragged), [leaf.data.nbytes for leaf in ragged]
        need_to_pack(sum(totals), cells)
        sizes = _joined([leaf.lengths.data for leaf in ragged if leaf.lengths]).view(np.int64)
        if not _to_sizes(sizes, self._units[: len(ragged)], np.array(totals, np.int64)):
            return None
        numbers = np.arange(1, cells + 1, dtype=np.int32)
        for position, leaf in enumerate(ragged):
            rows[leaf.path] = numbers[position * count : (position + 1) * count]
        hashes, bases = np.zeros((cells, 2), np.int64), np.zeros(cells, np.int64)
        rows.blobs = Blobs(hashes, sizes, _joined([leaf.data for leaf in ragged]), bases)
        return rows


def _is_ragged(leaf: Leaf, lead: Shape, shape: Shape, unit: int) -> bool:
    """Whether it has a length for each item, and whole entries of this shape."""
    if (lengths := leaf.lengths) is None or not leaf.shape or leaf.shape[1:] != shape:
        return False
    if leaf.dtype == "bool":
        unpack(leaf, leaf.path)
    sound = (lengths.dtype, lengths.shape, lengths.data.nbytes) == ("int64", lead, 8 * lead[0])
    return sound and leaf.data.nbytes == leaf.shape[0] * unit


def _joined(parts: list[memoryview]) -> NDArrayAny:
    # NumPy takes longer over a few small parts, but copies without the GIL.
    if sum(map(len, parts)) > LARGE_BYTES:
        return np.concatenate([np.frombuffer(part, np.uint8) for part in parts])
    return np.frombuffer(bytearray().join(parts), np.uint8)

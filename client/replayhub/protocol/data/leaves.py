"""Trees of columns as lists of leaves, and back."""

import codecs
import math
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidRequestError, SchemaError, counted, show
from ..interrupts import unless_interrupt
from ..limits import MAX_BODY_BYTES, MAX_ITEMS, too_large
from . import frames, json_cells, patches
from .arrays import (
    Array,
    Frames,
    FrameTable,
    Leaf,
    Origin,
    bytes_of,
    pack,
    unpack,
    unpack_as,
    unpack_owned,
)
from .dtypes import DTYPE_NAMES, NDArrayAny, name_of
from .frames import Stacking, Stacks
from .ragged import JSON, LISTED, TEXT_NAMES, Ragged
from .tree import Path, label
from .values import Column, Value

_TEXT_PIECE_BYTES = 1 << 20


def pack_leaf(path: Path, column: NDArrayAny | Ragged, origin: Origin = "array") -> Leaf:
    if isinstance(column, np.ndarray):
        return Leaf(name_of(column.dtype), column.shape, bytes_of(column), path, origin)
    leaf = pack_leaf(path, column.values, origin)
    leaf.dtype, leaf.lengths = column.text or leaf.dtype, pack(column.lengths)
    return leaf


def pack_tree(columns: Mapping[Path, Column]) -> list[Leaf]:
    return pack_values({path: Value(column, "array") for path, column in columns.items()})


def pack_values(values: Mapping[Path, Value]) -> list[Leaf]:
    leaves, sent = [], set()
    for path, (column, origin) in values.items():
        if not isinstance(column, Stacks):
            leaves.append(pack_leaf(path, column, origin))
            continue
        leaves.append(pack_leaf(path, column.index, origin))
        leaves[-1].frames = coding = Frames(*column.stacking)
        if column.stacking.frame_bytes not in sent:
            sent.add(column.stacking.frame_bytes)
            sizes = np.fromiter(map(len, column.table), np.int64, len(column.table))
            coding.table = FrameTable(pack(sizes), memoryview(b"".join(column.table)))
    return leaves


def unpack_values(leaves: Iterable[Leaf]) -> dict[Path, Value]:
    """The leaves of a request or a file, so nothing about them is assumed."""
    values: dict[Path, Value] = {}
    tables = _Tables()
    for leaf in leaves:
        if leaf.path in values:
            raise SchemaError(f"{label(leaf.path)} is given twice")
        column: Column
        if leaf.frames is not None:
            column = tables.stacks(leaf, leaf.frames)
        elif leaf.lengths is not None or leaf.dtype in TEXT_NAMES:
            column = _ragged(leaf)
        else:
            column = unpack(leaf, leaf.path)
        values[leaf.path] = Value(column, leaf.origin)
    return values


def _lengths(packed: Array, total: int, what: str, path: Path) -> NDArray[np.int64]:
    """`what` they are of the field. Its name is only formatted for an error."""
    if packed.dtype == "int64" and packed.data.nbytes == 8 * math.prod(packed.shape):
        lengths = unpack(packed, path).copy()
    else:
        lengths = unpack_as(packed, "int64", f"{what} of {label(path)}")
    # Negative numbers are large as uint64. With these bounds the sum cannot overflow.
    unsigned = lengths.view(np.uint64)
    longest = unsigned.item(unsigned.argmax()) if lengths.size else 0
    if not longest <= total < 1 << 32 or lengths.size > MAX_ITEMS or lengths.sum() != total:
        raise InvalidRequestError(
            f"{what} of {label(path)} must be at most {MAX_ITEMS:,} numbers, none negative, "
            f"that add up to {total}"
        )
    return lengths


def _ragged(leaf: Leaf) -> Ragged:
    text = leaf.dtype if leaf.dtype in TEXT_NAMES else ""
    if leaf.lengths is None or not leaf.shape or (text and len(leaf.shape) > 1):
        raise InvalidRequestError(
            f"{label(leaf.path)} needs lengths, and a shape that starts with their sum; "
            "text has no other axis"
        )
    values = unpack(Array("uint8" if text else leaf.dtype, leaf.shape, leaf.data), leaf.path)
    ragged = Ragged(values, _lengths(leaf.lengths, len(values), "the lengths", leaf.path), text)
    try:
        if text.endswith(LISTED):
            ragged.cells()
        elif text == JSON:
            _check_utf8(values.data)
            json_cells.check(values.data, ragged.lengths)
        elif text == "str":
            _check_utf8(values.data)
            ends = ragged.lengths.cumsum()
            if (values[ends[ends < len(values)]] >> 6 == 2).any():
                raise ValueError("a string starts in the middle of a character")
    except unless_interrupt(ValueError) as error:
        raise InvalidRequestError(f"{label(leaf.path)} is not valid {text}: {error}") from None
    return ragged


def _check_utf8(data: memoryview) -> None:
    """In pieces, since a string can take four times the room of its UTF-8."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    for start in range(0, len(data), _TEXT_PIECE_BYTES):
        stop = start + _TEXT_PIECE_BYTES
        decoder.decode(bytes(data[start:stop]), final=stop >= len(data))


def _check_bools(table: dict[bytes, int], index: NDArrayAny, frame_bytes: int, path: Path) -> None:
    """Only the frames that this field uses: the table may hold those of other dtypes too."""
    coded = list(table)
    used = [coded[position][frames.HASH_BYTES :] for position in np.unique(index)]
    raw = frames.expand(b"".join(used), len(used), frame_bytes)
    unpack(Array("bool", raw.shape, bytes_of(raw)), path)


class _Tables:
    """The tables of frames of one tree, checked."""

    def __init__(self) -> None:
        self._by_size: dict[int, dict[bytes, int]] = {}
        self._raw_bytes = 0

    def stacks(self, leaf: Leaf, coding: Frames) -> Stacks:
        name, stacking = label(leaf.path), Stacking(coding.dtype, coding.shape, coding.axis)
        known = coding.dtype in DTYPE_NAMES and (coding.axis or 0) < len(coding.shape)
        if not known or not 0 < math.prod(coding.shape) <= MAX_BODY_BYTES or leaf.lengths:
            raise InvalidRequestError(f"{name} cannot have frames of {show(tuple(stacking))}")
        size = stacking.frame_bytes
        if (size in self._by_size) == (coding.table is not None):
            raise InvalidRequestError(
                f"of the fields with frames of {size} bytes, such as {name}, "
                "the first must have the table, and no other"
            )
        if coding.table is not None:
            self._by_size[size] = self._read(coding.table, size, leaf.path)
        table, index = self._by_size[size], unpack_as(leaf, "int32", f"the positions of {name}")
        if index.shape[-1:] != (stacking.depth,) or ((index < 0) | (index >= len(table))).any():
            raise InvalidRequestError(
                f"{name} must have {counted(stacking.depth, 'position')} for each item, "
                f"each in its table of {counted(len(table), 'frame')}"
            )
        if coding.dtype == "bool":
            _check_bools(table, index, size, leaf.path)
        return Stacks(stacking, index, table)

    def _read(self, table: FrameTable, frame_bytes: int, path: Path) -> dict[bytes, int]:
        name = label(path)
        if table.patches is not None:
            raise InvalidRequestError(
                f"the table of {name} has patches, which only a reply may have"
            )
        sizes = _lengths(table.sizes, table.data.nbytes, "the sizes of the frames", path)
        self._raw_bytes += sizes.size * frame_bytes
        if self._raw_bytes > MAX_BODY_BYTES:
            what = "the request's frames, decoded,"
            raise too_large(what, self._raw_bytes, MAX_BODY_BYTES, "send fewer items at a time")
        checked: dict[bytes, int] = {}
        start = 0
        for position, stop in enumerate(sizes.cumsum().tolist()):
            frame, start = bytes(table.data[start:stop]), stop
            frames.check(frame, frame_bytes, name)
            if checked.setdefault(frame, position) != position:
                raise InvalidRequestError(f"the table of {name} has a frame twice")
        return checked


def decode_table(table: FrameTable, frame_bytes: int) -> NDArray[np.uint8]:
    """A reply's table, as one row of bytes for each position."""
    whole = frames.expand(table.data, table.sizes.shape[0], frame_bytes)
    if table.patches is None:
        return whole
    rows = np.concatenate([np.arange(len(whole)), unpack_owned(table.patches.bases)])
    words = patches.to_words(whole).take(rows, axis=0)
    patches.apply(table.patches.data, words[len(whole) :])
    return patches.to_bytes(words, frame_bytes)


def unpack_reply(leaves: Iterable[Leaf]) -> dict[Path, NDArrayAny | Ragged]:
    """Columns that the caller owns, with frames decoded. A reply's frames have no hashes."""
    columns: dict[Path, NDArrayAny | Ragged] = {}
    decoded = {}
    for leaf in leaves:
        if (coding := leaf.frames) is not None:
            stacking = Stacking(coding.dtype, coding.shape, coding.axis)
            size = stacking.frame_bytes
            if coding.table is not None:
                decoded[size] = decode_table(coding.table, size)
            index = unpack_owned(leaf)
            # Only one field may be a part of the table, or two could share memory.
            part = stacking.part_of(decoded[size], index) if coding.table else None
            columns[leaf.path] = stacking.restack(decoded[size], index) if part is None else part
        elif leaf.lengths is not None:
            text = leaf.dtype if leaf.dtype in TEXT_NAMES else ""
            values = np.frombuffer(leaf.data, np.uint8) if text else unpack_owned(leaf)
            columns[leaf.path] = Ragged(values, unpack_owned(leaf.lengths), text)
        else:
            columns[leaf.path] = unpack_owned(leaf)
    return columns

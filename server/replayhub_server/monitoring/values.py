"""Writes out one item's value of one field, exactly, as far as a limit allows."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.ragged import JSON, Ragged
from replayhub.protocol.errors import counted

from .item_reports import Cell, ItemValue

# NumPy holds the interpreter's lock while it writes numbers, about a millisecond for this many.
_NUMBERS_AT_ONCE = 2048
# A last axis up to this length, such as a pixel's channels, gets no line of its own.
_SHORT_AXIS = 4


class Limits(NamedTuple):
    """For one value. Bytes count as characters, and a cell is a string or an array of a list."""

    characters: int
    numbers: int
    cells: int


WHOLE = Limits(1_000_000, 250_000, 10_000)
PREVIEW = Limits(120, 16, 8)


def limits_in_item(fields: int) -> Limits:
    """Most values come whole with their item, since a busy buffer may soon have lost it."""
    share = -(-fields // 8)
    return Limits(max(32_000 // share, 200), max(2048 // share, 16), max(256 // share, 8))


def write_out(column: NDArrayAny | Ragged, limits: Limits) -> ItemValue:
    """`column` has one row."""
    if isinstance(column, Ragged) and column.text == JSON:
        return _json(column.values.tobytes() or b"null", limits.characters)
    value = column.tolist()[0] if isinstance(column, Ragged) else column[0, ...]
    characters, numbers, whole = limits.characters, limits.numbers, True
    cells: list[Cell] = []
    for index, leaf in _leaves(value, []):
        if not whole or len(cells) == limits.cells:
            whole = False
            break
        if isinstance(leaf, np.ndarray):
            cells.append(Cell(index, _numbers(leaf, numbers), leaf.size > numbers))
            numbers -= leaf.size
        else:
            start = leaf[:characters]
            text = start if isinstance(start, str) else repr(start)
            cells.append(Cell(index, text, len(leaf) > characters))
            characters -= len(leaf)
        whole = not cells[-1].cut
    literal = _literal(value, iter(cells)) if whole and isinstance(value, list) else None
    return ItemValue(_size(value, column), cells, whole, literal)


def preview(column: NDArrayAny | Ragged) -> str:
    """Its start, on one line."""
    value = write_out(column, PREVIEW)
    text = value.literal or " · ".join(cell.text for cell in value.cells)
    text = " ".join(text.split())
    return (
        text
        if value.whole and len(text) <= PREVIEW.characters
        else text[: PREVIEW.characters] + "…"
    )


def _json(stored: bytes, most: int) -> ItemValue:
    """Never parsed, which could round its numbers."""
    text = stored.decode()
    size = counted(len(text), "character")
    if len(text) <= most and len(indented := msgspec.json.format(text)) <= most:
        text = indented
    return ItemValue(size, [Cell([], text[:most], len(text) > most)], len(text) <= most)


def _leaves(value: Any, index: list[int]) -> Iterator[tuple[list[int], Any]]:
    """An empty list is one too, or nothing would show that it is there."""
    if isinstance(value, list) and value:
        for position, member in enumerate(value):
            yield from _leaves(member, [*index, position])
    else:
        yield index, value


def _literal(value: Any, cells: Iterator[Cell]) -> str:
    """As Python reads it. `cells` are those of its leaves, in order."""
    if isinstance(value, list) and value:
        return f"[{', '.join(_literal(member, cells) for member in value)}]"
    text = next(cells).text
    return json.dumps(text, ensure_ascii=False) if isinstance(value, str) else text


def _numbers(array: NDArrayAny, most: int) -> str:
    """Nested lists of the first `most`, each with the digits that tell it apart in its dtype."""
    flat = array.ravel()[:most]
    if not flat.size:
        return "[" if array.size else "[]"
    if flat.dtype.name == "bfloat16":
        flat = flat.astype(np.float32)
    parts: list[str] = []
    for start in range(0, flat.size, _NUMBERS_AT_ONCE):
        parts += flat[start : start + _NUMBERS_AT_ONCE].astype(str).tolist()
    short = array.ndim > 2 and array.shape[-1] <= _SHORT_AXIS
    for axis, length in reversed(list(enumerate(array.shape))):
        comma = ", " if axis >= array.ndim - 1 - short else ",\n" + " " * (axis + 1)
        parts = [f"[{comma.join(parts[n : n + length])}]" for n in range(0, len(parts), length)]
    return parts[0] if flat.size == array.size else parts[0].rstrip("]")


def _size(value: Any, column: NDArrayAny | Ragged) -> str:
    if isinstance(value, str | bytes):
        return counted(len(value), "character" if isinstance(value, str) else "byte")
    if not isinstance(column, Ragged):
        return counted(column.size, "number")
    if not column.text:
        return counted(column.values.size, "number")
    while value and isinstance(value[0], list):
        value = [member for inner in value for member in inner]
    return counted(len(value), "string" if column.dtype_name == "str" else "blob")

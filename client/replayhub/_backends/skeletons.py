"""Reads a reply to `sample` at the offsets where an earlier reply had its arrays.

A reply's *skeleton* is all of its bytes other than its arrays' values. Two replies with the same
skeleton decode to the same fields, dtypes and shapes, so comparing it replaces decoding. Nothing
else is assumed of the server, and nothing has to be forgotten when a buffer changes.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from .._batch.batch import Batch, assemble
from .._transport.requests import decode
from ..protocol import messages
from ..protocol.bodies import LARGE_BYTES
from ..protocol.data.arrays import Array
from ..protocol.data.dtypes import NDArrayAny, dtype_named
from ..protocol.data.tree import Path, unflatten
from ..protocol.interrupts import unless_interrupt

# Each number of rows has a skeleton of its own, and a shard's part of a batch varies.
_MOST_SKELETONS = 512
_decode_stats = msgspec.msgpack.Decoder(messages.ShardStats).decode


class _Columns:
    """What a reply holds, however many rows it has: the fields, and then its other arrays."""

    def __init__(self, rows: messages.Rows) -> None:
        paths, others = [leaf.path for leaf in rows.items], _other_arrays(rows)
        forms = [(array.dtype, array.shape[1:]) for array in _arrays(rows)]
        # The dtype and shape of one row of each array.
        self.rows = [(dtype_named(dtype), shape) for dtype, shape in forms]
        # Equal for replies that can be joined. It is text, whose hash Python keeps.
        self.signature = repr((paths, list(others), forms))
        self._flat = all(len(path) == 1 and isinstance(path[0], str) for path in paths)
        self._keys = [path[0] for path in paths] if self._flat else paths
        places = {name: place for place, name in enumerate(others, len(paths))}
        self._row_arrays = itemgetter(*(places.pop(name, -1) for name in messages.PER_ROW_ARRAYS))
        self._system_columns = {n: place for n, place in places.items() if isinstance(n, str)}
        self._masks = {n: place for n, place in places.items() if isinstance(n, tuple)}

    def batch(self, arrays: Iterable[NDArrayAny]) -> Batch:
        # The last stands for the arrays that the reply lacks.
        columns = (*arrays, None)
        fields: dict[Any, Any] = dict(zip(self._keys, columns))  # noqa: B905 - `strict=` is slow
        places = self._system_columns
        batch = assemble(
            fields if self._flat else unflatten(fields),
            self._row_arrays(columns),
            {name: columns[place] for name, place in places.items()} if places else {},
        )
        if self._masks:
            batch._masks = {path: columns[place] for path, place in self._masks.items()}
        return batch


class _Skeleton:
    """One skeleton, and where the values lie in it. It never changes, so threads can share it."""

    def __init__(self, body: memoryview, rows: messages.Rows, spans: list[range]) -> None:
        self.columns, self.count = _Columns(rows), rows.ids.shape[0]
        self.has_stats = rows.standing is not None
        gaps, values, end = "", "", 0
        for span in spans:
            gaps += f"{span.start - end}s{len(span)}x"
            values += f"{span.start - end}x{len(span)}s"
            end = span.stop
        # Each takes a body, and gives either the skeleton's pieces or those between them.
        self.fixed_of = struct.Struct(f"{gaps}{len(body) - end}s").unpack
        self.values_of = struct.Struct(f"{values}{len(body) - end}x").unpack
        self.fixed = self.fixed_of(body)
        members: Any = {
            str(span.start): (np.dtype((dtype, (self.count, *shape))), span.start)
            for (dtype, shape), span in zip(self.columns.rows, spans, strict=False)
        }
        # The reply as one NumPy record, whose members are its arrays.
        self.record, self.members_of = np.dtype(members), itemgetter(*members)


class ShardReply(msgspec.Struct):
    """A shard's part of a batch, cut into its arrays' bytes."""

    body: memoryview
    skeleton: _Skeleton
    values: tuple[bytes, ...]
    standing: messages.ShardStats


def join_replies(replies: Sequence[ShardReply], order: NDArray[np.int64]) -> Batch:
    """All of their rows, in this order. Their columns must have the same signature."""
    columns, count = replies[0].skeleton.columns, len(order)
    pieces = zip(*[reply.values for reply in replies], strict=True)
    return columns.batch(
        [
            np.ndarray((count, *shape), dtype, b"".join(values)).take(order, 0)
            for (dtype, shape), values in zip(columns.rows, pieces, strict=False)
        ]
    )


class KnownSkeletons:
    """The skeletons of one buffer's replies, by their length."""

    def __init__(self) -> None:
        # None after the first reply of a length.
        self._skeletons: dict[int, _Skeleton | None] = {}

    def _find(self, body: memoryview) -> _Skeleton | None:
        skeleton = self._skeletons.get(len(body))
        return skeleton if skeleton and skeleton.fixed_of(body) == skeleton.fixed else None

    def read(self, body: memoryview) -> Batch | None:
        """None unless its skeleton is known."""
        if (skeleton := self._find(body)) is None:
            return None
        views = skeleton.members_of(np.ndarray((), skeleton.record, body))
        # Copies, because msgpack does not align its values.
        return skeleton.columns.batch(map(np.ndarray.copy, views))

    def cut(self, body: memoryview) -> ShardReply | None:
        """Like `read`, for a shard's reply."""
        if (skeleton := self._find(body)) is None or not skeleton.has_stats:
            return None
        values = skeleton.values_of(body)
        try:
            return ShardReply(body, skeleton, values, _decode_stats(values[-1]))
        except unless_interrupt(msgspec.DecodeError):
            return None

    def decode(self, body: memoryview) -> messages.Rows:
        """Decode a reply in the ordinary way, and learn its skeleton if its length has come before.

        Learning takes as long as five decodings, which a caller that never repeats must not pay.
        """
        rows, length = decode(body, messages.Rows), len(body)
        # A large reply's arrays are better not copied.
        if length > LARGE_BYTES or self._find(body) or not _is_plain(rows):
            return rows
        if length not in self._skeletons:
            if len(self._skeletons) >= _MOST_SKELETONS:
                self._skeletons = {}
            self._skeletons[length] = None
        elif spans := _spans(body, rows):
            self._skeletons[length] = _Skeleton(body, rows, spans)
        return rows


def _other_arrays(rows: messages.Rows) -> dict[str | Path, Array]:
    """`Rows.arrays()` by name and the masks by path, in the order that they have in a body."""
    system = rows.system_columns or {}
    named = [(name, array) for name, array in rows.arrays().items() if name not in system]
    return dict([*named, *((leaf.path, leaf) for leaf in rows.masks or ()), *system.items()])


def _arrays(rows: messages.Rows) -> list[Array]:
    return [*rows.items, *_other_arrays(rows).values()]


def _is_plain(rows: messages.Rows) -> bool:
    """Whether it is arrays of equally many rows, and says nothing else that a caller must hear."""
    if rows.goals or rows.episodes or rows.warnings or rows.unsaved is not None or rows.stale:
        return False
    if rows.missing or rows.lease is not None or rows.share is not None:
        return False
    return not any(leaf.lengths or leaf.frames for leaf in rows.items) and all(
        array.shape[:1] == rows.ids.shape
        and 0 < array.data.nbytes == math.prod(array.shape) * dtype_named(array.dtype).itemsize
        for array in _arrays(rows)
    )


def _spans(body: memoryview, rows: messages.Rows) -> list[range] | None:
    """Where the arrays' values and a shard's statistics lie. None unless it is in this order."""
    spans, base = [], _address(body)
    for array in _arrays(rows):
        start = _address(array.data) - base
        spans.append(range(start, start + array.data.nbytes))
    if rows.standing is not None:
        encoded = msgspec.msgpack.encode(rows.standing)
        if body[-len(encoded) :] != encoded:
            return None
        spans.append(range(len(body) - len(encoded), len(body)))
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), len(body)]
    return spans if edges == sorted(edges) else None


def _address(data: memoryview) -> int:
    return int(np.frombuffer(data, np.uint8).__array_interface__["data"][0])

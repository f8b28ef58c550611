"""Fields that were added to a buffer, and the values that items without them get."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Leaf
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.fields import Field, Fitting, is_variable
from replayhub.protocol.data.leaves import pack_leaf, unpack_values
from replayhub.protocol.data.ragged import Ragged
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, label
from replayhub.protocol.errors import SchemaError
from replayhub.protocol.limits import MAX_DEFAULT_BYTES, MAX_LATE_FIELDS, too_large

from .. import scratch
from ..change import Blobs
from ..config import Config
from ..kernels import Mask
from .arena import Arena
from .layout import FieldArrays, StorageLayout


@dataclass(frozen=True)
class AddedField:
    path: Path
    field: Field
    # In the field's dtype. An array is kept as it was given, which may be a single number.
    default: Leaf

    @classmethod
    def of(cls, path: Path, request: messages.AddField, buffer: str) -> "AddedField":
        field, given, what = Field(request.dtype, request.shape), request.default, label(path)
        if given.frames is not None:
            raise SchemaError(f"the default of {what} cannot be in frames")
        size = given.data.nbytes + (given.lengths.data.nbytes if given.lengths else 0)
        if size > MAX_DEFAULT_BYTES:
            raise too_large(f"the default of {what}", size, MAX_DEFAULT_BYTES, "give one number")
        ((column, _),) = unpack_values([given]).values()
        wanted = field
        if isinstance(column, np.ndarray) and not is_variable(field):
            axes = zip(column.shape[::-1], field.shape[::-1], strict=False)
            if column.ndim <= len(field.shape) and all(n in (1, m) for n, m in axes):
                wanted = Field(field.dtype, column.shape)
        try:
            fitted = Fitting(path, wanted, (), buffer).fit(column)
        except SchemaError as error:
            # Its advice would be about creating a buffer.
            reason = str(error).partition(";")[0]
            raise SchemaError(f"the default does not fit {field}: {reason}") from None
        assert isinstance(fitted, np.ndarray | Ragged)
        leaf = pack_leaf((), fitted)
        # A view would keep the whole request alive.
        leaf.data = memoryview(bytes(leaf.data))
        return cls(path, field, leaf)

    def request(self) -> messages.AddField:
        return messages.AddField(self.path, self.field.dtype, self.default, self.field.shape)

    def is_like(self, other: "AddedField") -> bool:
        return self.field == other.field and self._whole() == other._whole()

    def _whole(self) -> Leaf:
        return pack_leaf((), self._column())

    def _column(self) -> NDArrayAny | Ragged:
        ((column, _),) = unpack_values([self.default]).values()
        if isinstance(column, Ragged):
            return column
        assert isinstance(column, np.ndarray)
        return np.broadcast_to(column, self.field.shape)

    def row(self, layout: StorageLayout) -> tuple[NDArrayAny, Blobs]:
        """The default as the column of one item, and the blobs that it refers to."""
        rows, blobs = layout.to_rows({self.path: self._column()}, (), Arena())
        return rows[self.path], blobs


def inherited(
    name: str, config: Config, schema: Schema | None, requests: Sequence[messages.AddField]
) -> tuple[AddedField, ...]:
    """Those of a source's added fields that its copy still has last, and not as frames."""
    if schema is None or not requests:
        return ()
    fields, framed = list(schema.fields.items()), schema.stackings(config.frames)
    added: list[AddedField] = []
    for request in reversed(requests):
        one = AddedField.of(tuple(request.name), request, name)
        room = len(fields) > 1 and len(added) + len(schema.late) < MAX_LATE_FIELDS
        if not room or fields.pop() != (one.path, one.field) or one.path in framed:
            break
        added.insert(0, one)
    return tuple(added)


def repeated(row: NDArrayAny, count: int) -> NDArrayAny:
    """It takes no memory, and all of its rows refer to the same blobs."""
    return np.broadcast_to(row, (count, *row.shape[1:]))


class Defaults:
    """Fills in the added fields that a store lacks."""

    def __init__(self, layout: StorageLayout, added: tuple[AddedField, ...]) -> None:
        self.layout, self.added = layout, added
        self._rows = {one.path: one.row(layout) for one in added}
        self.paths = self._rows.keys()

    def fill(
        self, rows: FieldArrays, blobs: Blobs, count: int, masks: Mapping[Path, Mask]
    ) -> Blobs:
        """Where a field is left out of `rows` or masked. Returns the blobs, with the defaults'."""
        for path, (row, own) in self._rows.items():
            if path in rows and path not in masks:
                continue
            # The journal spells out each row, however small the request was.
            scratch.need(count * row.nbytes + (blobs.data.nbytes if len(own.sizes) else 0))
            if len(own.sizes):
                row, blobs = row + np.int32(len(blobs.sizes)), _joined(blobs, own)
            if path in rows:
                rows[path] = rows[path].copy()
                rows[path][masks[path]] = row
            else:
                rows[path] = repeated(row, count)
        return blobs


def _joined(first: Blobs, second: Blobs) -> Blobs:
    """Neither is on disk yet, and `second` has no patches."""
    hashes, sizes, data, bases = map(np.concatenate, zip(first[:4], second[:4], strict=True))
    return Blobs(hashes, sizes, data, bases)

"""The record that an exported file keeps of its fields, and how each is laid out as arrays.

With it, an import gives back the same paths and dtypes, and guesses nothing from names.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.fields import Field, cell_shape, is_variable
from ..protocol.data.leaves import pack_leaf, unpack_values
from ..protocol.data.ragged import JSON, Ragged
from ..protocol.data.tree import Path
from ..protocol.errors import InvalidRequestError, show
from ._columns import (
    UNKNOWN_ROWS,
    Column,
    Take,
    cells_of,
    missing_key,
    plain_dtype,
    ragged_from,
    text_kind,
)
from ._steps import Steps

KEY = "replayhub"
# In a table, each row's place in its episode.
MARKS = "metadata/replayhub_marks"
# Before a late field's name: which rows lack it.
_MISSING = "metadata/replayhub_missing/"
# Minari's name for a tuple's members.
POSITION = "_index_"
# Version 2 has groups, late fields or JSON. A file without them stays readable by older releases.
_VERSION = 2
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "\\": "%5C"})
_RESERVED = (".", "..", "metadata")


class _Versioned(msgspec.Struct):
    version: int


class ManifestEntry(msgspec.Struct, omit_defaults=True):
    name: str
    path: tuple[str | int, ...]
    dtype: str
    shape: tuple[int | None, ...]
    late: bool = False
    # The array that says which rows lack a late field. Without it, none does.
    missing: str | None = None


class ExportManifest(_Versioned):
    columns: list[ManifestEntry]
    options: dict[str, Any]
    # Arrays that the format demands, but that were no field of the buffer.
    supplied: list[str] = []

    @classmethod
    def of(cls, steps: Steps, names: Mapping[Path, str], *, masks: bool = True) -> "ExportManifest":
        entries, options = [], steps.options or {}
        for path, name in names.items():
            field = steps.fields[path]
            missing = _MISSING + name if field.late and masks else None
            entries.append(ManifestEntry(name, path, field.dtype, field.shape, field.late, missing))
        is_new = "group_by" in options or any(e.late or e.dtype == JSON for e in entries)
        return cls(_VERSION if is_new else 1, entries, options)

    @classmethod
    def parse(cls, text: Any) -> "ExportManifest | None":
        if text is None:
            return None
        if (version := msgspec.json.decode(text, type=_Versioned).version) > _VERSION:
            raise InvalidRequestError(
                f"it has export version {version}, but this ReplayHub reads up to {_VERSION}: "
                "upgrade ReplayHub"
            )
        return msgspec.json.decode(text, type=cls)

    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def claim(self, table: dict[str, Column]) -> dict[Path, Column]:
        """Take the recorded columns out of `table`. Someone may have added others."""
        for name in self.supplied:
            table.pop(name, None)
        columns = {}
        for entry in self.columns:
            field, parts = Field(entry.dtype, entry.shape, late=entry.late), _parts(entry.name)
            if entry.name in table:
                columns[entry.path] = _restored(table.pop(entry.name), field)
            elif is_variable(field) and all(part in table for part in parts):
                columns[entry.path] = _joined(entry.name, field, *map(table.pop, parts))
            else:
                why = "was exported, but is no longer there"
                columns[entry.path] = Column.refused(entry.name, UNKNOWN_ROWS, why)
            if entry.missing is not None:
                mask = table.pop(entry.missing, None)
                columns[entry.path] = _masked(columns[entry.path], mask, entry.missing)
        return columns


def name_in_file(path: Path, renames: Mapping[str | int, str] | None = None) -> str:
    def level(key: str | int) -> str:
        if isinstance(key, int):
            return f"{POSITION}{key}"
        return f"%{ord(key[0]):02X}{key[1:]}" if key in _RESERVED else key.translate(_ESCAPES)

    return "/".join([(renames or {}).get(path[0]) or level(path[0]), *map(level, path[1:])])


def _parts(name: str) -> tuple[str, str]:
    return f"{name}/values", f"{name}/lengths"


def arrays_of(
    columns: Mapping[Path, NDArrayAny], fields: Mapping[Path, Field], names: Mapping[Path, str]
) -> dict[str, NDArrayAny]:
    """The named columns as arrays of numbers, which every format can hold."""
    arrays: dict[str, NDArrayAny] = {}
    for path, name in names.items():
        if is_variable(fields[path]):
            ragged = ragged_from(columns[path], fields[path])
            arrays.update(zip(_parts(name), (ragged.values, ragged.lengths), strict=True))
        else:
            arrays[name] = columns[path].astype(plain_dtype(fields[path].dtype), copy=False)
        if (missing := columns.get(missing_key(path))) is not None:
            arrays[_MISSING + name] = missing
            # For other tools, which would take a zero for a value.
            if name in arrays and arrays[name].dtype.kind == "f":
                arrays[name] = arrays[name].copy()
                arrays[name][missing] = np.nan
    return {name: a.astype(plain_dtype(a.dtype.name), copy=False) for name, a in arrays.items()}


def _masked(column: Column, mask: Column | None, name: str) -> Column:
    if isinstance(column.form, str):
        return column
    if mask is None or (mask.rows, mask.form) != (column.rows, Field("bool")):
        why = f"is late, but {show(name)} no longer says which rows lack it"
        return Column.refused(column.name, column.rows, why)
    return replace(column, form=replace(column.form, late=True), missing=mask)


def _restored(column: Column, field: Field) -> Column:
    dtype = plain_dtype(field.dtype)
    if field.shape == (1,) and column.form == Field(dtype):
        return column.mapped(field, lambda rows: rows[:, None])
    return replace(column, form=field) if column.form == Field(dtype, field.shape) else column


def _joined(name: str, field: Field, values: Column, lengths: Column) -> Column:
    kind, cells = text_kind(field), cell_shape(field)
    each = (
        Field("uint8") if kind else Field(plain_dtype(field.dtype), field.shape[len(cells) + 1 :])
    )
    if (values.form, lengths.form) != (each, Field("int64", cells)):
        return Column.refused(name, lengths.rows, f"no longer has the arrays of a {field}")

    def start() -> Take:
        take_values, take_lengths, left = values.open(), lengths.open(), values.rows or 0

        def take(count: int) -> NDArrayAny:
            nonlocal left
            sizes = take_lengths(count)
            if sizes.min() < 0 or sizes.sum(dtype=np.float64) > left:
                raise ValueError("its lengths do not fit its values")
            left -= (total := int(sizes.sum()))
            column = Ragged(take_values(total), sizes, kind)
            if kind == JSON:
                # The server's own check, which would otherwise come when storing has begun.
                unpack_values([pack_leaf((name,), column)])
            return cells_of(column)

        return take

    return Column(name, lengths.rows, field, start)

"""Minari's Arrow and Parquet forms: a folder for each episode, with every column T+1 rows long."""

import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ....protocol.data.dtypes import NDArrayAny
from ....protocol.data.fields import Field
from ..._columns import Column, Take, numeric_form, objects
from ..._errors import library
from ..._manifest import POSITION
from ..._selecting import natural
from ..groups import Episode

_Spaces = Mapping[str, Mapping[str, Any]]


def _arrow(module: str = "") -> Any:
    return library(f"pyarrow{module}", "Minari's Arrow and Parquet forms", "pyarrow")


def episodes(
    folder: pathlib.Path, form: str, spaces: _Spaces
) -> tuple[list[str], Callable[[str], Episode]]:
    arrow = _arrow()

    def table_in(file: pathlib.Path) -> Any:
        with arrow.OSFile(str(file)) as source:
            if form == "parquet":
                return _arrow(".parquet").ParquetFile(source).read()
            return arrow.ipc.open_file(source).read_all()

    def open_episode(name: str) -> Episode:
        files = sorted((folder / name).glob(f"[!._]*.{form}"), key=lambda f: natural(f.name))
        if not files:
            raise ValueError(f"it has no .{form} file")
        table = arrow.concat_tables(map(table_in, files))
        columns: dict[str, Column] = {}
        for field in table.schema:
            padding = field.name not in ("observations", "infos")
            values = table[field.name].combine_chunks()[: len(table) - padding]
            columns |= _columns(field.name, field, values, spaces)
        return Episode(columns)

    names = [entry.name for entry in folder.iterdir() if entry.is_dir() and entry.name.isdecimal()]
    return sorted(names, key=natural), open_episode


def _columns(name: str, field: Any, values: Any, spaces: _Spaces) -> dict[str, Column]:
    types, space, rows = _arrow().types, spaces.get(name, {}), len(values)
    if values.null_count:
        return {name: Column.refused(name, rows, "has missing values")}
    if types.is_struct(field.type):
        prefix = POSITION if space.get("type") == "Tuple" else ""
        columns: dict[str, Column] = {}
        for inner, members in zip(field.type, values.flatten(), strict=True):
            columns |= _columns(f"{name}/{prefix}{inner.name}", inner, members, spaces)
        return columns
    form: Field | str
    if types.is_string(field.type):
        array, form = objects(values.to_pylist(), (rows,)), Field("str")
    elif types.is_binary(field.type):
        cells = (np.frombuffer(cell, np.uint8) for cell in values.to_pylist())
        array, form = objects(cells, (rows,)), Field("uint8", (None,))
    else:
        listed = types.is_fixed_size_list(field.type)
        array = (values.flatten() if listed else values).to_numpy(zero_copy_only=False)
        array = array.reshape(rows, *_shape(field, space)) if listed else array
        form = numeric_form(array.dtype, array.shape[1:])
    if isinstance(form, str):
        return {name: Column.refused(name, rows, form)}
    return {name: Column(name, rows, form, lambda: _slices(array))}


def _shape(field: Any, space: Mapping[str, Any]) -> tuple[int, ...]:
    """Rows are stored flat. A space or, for infos, the field's metadata has their shape."""
    if (noted := (field.metadata or {}).get(b"shape")) is not None:
        return tuple(int(n) for n in noted.split(b",") if n)
    if "nvec" in space:
        return tuple(np.shape(space["nvec"]))
    return tuple(np.atleast_1d(space.get("shape", space.get("n", field.type.list_size))).tolist())


def _slices(array: NDArrayAny) -> Take:
    def take(count: int) -> NDArrayAny:
        nonlocal array
        rows, array = array[:count], array[count:]
        return rows

    return take

"""NumPy's .npz. `numpy.load` and `savez` hold whole arrays, so this streams the zip's members."""

import contextlib
import math
import pathlib
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ...protocol.data.dtypes import NDArrayAny
from ...protocol.data.fields import Field, Shape
from ...protocol.errors import InvalidRequestError, show
from .._columns import Column, Take, native, numeric_form, objects
from .._errors import reading
from .._layouts.bounds import Bounds, marks_from
from .._manifest import KEY, ExportManifest, name_in_file
from .._names import Choice
from .._steps import Steps
from . import dreamer
from .table import read_table, table_chunks

_MANIFEST = f"metadata/{KEY}"
# PyDreamer's images, which compress better with time as their last axis.
_TIME_LAST = "image_t"
_DATA_FILES = (".npz", ".h5", ".hdf5", "meta/info.json")
_TEXT = {"U": "str", "S": "bytes"}
_PICKLED = "holds Python objects, which are never unpickled: save it as an array of numbers"


class _Header(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: np.dtype[Any]


def _header(stream: IO[bytes]) -> _Header:
    early = npy.read_magic(stream) == (1, 0)
    return _Header(*(npy.read_array_header_1_0 if early else npy.read_array_header_2_0)(stream))


@contextlib.contextmanager
def read(path: pathlib.Path, choice: Choice) -> Iterator[Steps]:
    with table_of(path) as (table, manifest):
        packed = [name for name in table if name.endswith(_DATA_FILES)]
        if packed and all(column.rows is None for column in table.values()):
            raise InvalidRequestError(
                f"it is a zip file that holds {show(packed[0])}: unzip it, and import the folder "
                "that the episodes lie in"
            )
        yield read_table(table, manifest, choice)


@contextlib.contextmanager
def table_of(path: pathlib.Path) -> Iterator[tuple[dict[str, Column], ExportManifest | None]]:
    with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as opened:
        table, manifest = {}, None
        for entry in archive.infolist():
            name = entry.filename.removesuffix(".npy")
            if name in table:
                raise InvalidRequestError(f"it has two arrays named {show(name)}")
            with reading(f"column {show(name)}"):
                if name == _MANIFEST:
                    with archive.open(entry) as stream:
                        manifest = ExportManifest.parse(
                            str(npy.read_array(stream, allow_pickle=False))
                        )
                elif name != entry.filename and not name.startswith("__MACOSX/"):
                    table[name] = _column(name, archive, entry, opened)
                elif not entry.is_dir():
                    # Opening compares the two copies of its name, one of which may be damaged.
                    archive.open(entry).close()
                    table[name] = Column.refused(name, None, "is not an array")
        if _TIME_LAST in table and "reset" in table and "image" not in table and not manifest:
            entry = archive.getinfo(f"{_TIME_LAST}.npy")
            image = _column("image", archive, entry, opened, backwards=True)
            if image.rows == table["reset"].rows != table[_TIME_LAST].rows:
                del table[_TIME_LAST]
                table["image"] = image
        if (used := dreamer.used_rows(path.stem)) is not None and "is_first" in table:
            table = {name: _first_rows(column, used) for name, column in table.items()}
        yield table, manifest


def _first_rows(column: Column, count: int) -> Column:
    if column.rows is None or column.rows <= count:
        return column
    return replace(Bounds.scan(marks_from(count, ())), rows=column.rows).cut(column)


def _column(
    name: str,
    archive: zipfile.ZipFile,
    entry: zipfile.ZipInfo,
    opened: contextlib.ExitStack,
    *,
    backwards: bool = False,
) -> Column:
    """With `backwards`, the rows lie along the last axis."""
    with archive.open(entry) as stream:
        shape, fortran_order, dtype = header = _header(stream)
        size = entry.file_size - stream.tell()
    if backwards:
        shape, fortran_order, dtype = header = _Header(shape[::-1], not fortran_order, dtype)
    if not shape or dtype.hasobject:
        return Column.refused(name, shape[0] if shape else None, _PICKLED)
    text = _TEXT.get(dtype.kind)
    form = Field(text, shape[1:]) if text else numeric_form(dtype, shape[1:])
    if isinstance(form, str):
        return Column.refused(name, shape[0], form)
    if size != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{size:,} bytes are not {dtype} of shape {shape}")

    def start() -> Take:
        stream = opened.enter_context(archive.open(entry))
        _header(stream)
        transposed = fortran_order and size and len(shape) > 1
        take = _by_columns(stream, header, opened) if transposed else _by_rows(stream, header)
        if text:
            return lambda count: objects(take(count).reshape(-1).tolist(), (count, *shape[1:]))
        return lambda count: native(take(count))

    column = Column(name, shape[0], form, start)
    if backwards:
        turned = Field(form.dtype, form.shape[::-1])
        return column.mapped(turned, lambda rows: np.ascontiguousarray(np.moveaxis(rows.T, -1, 0)))
    return column


def _by_rows(stream: IO[bytes], header: _Header) -> Take:
    """The zip's checksum is verified as the last row is read."""

    def take(count: int) -> NDArrayAny:
        shape = (count, *header.shape[1:])
        data = stream.read(math.prod(shape) * header.dtype.itemsize)
        return np.ndarray(shape, header.dtype, data)

    return take


def _by_columns(stream: IO[bytes], header: _Header, opened: contextlib.ExitStack) -> Take:
    """In Fortran order a row is spread over the whole member, and a zip cannot seek."""
    copy = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    (rows, *each), position = header.shape, 0

    def take(count: int) -> NDArrayAny:
        nonlocal position
        lines = np.empty((math.prod(each), count), header.dtype)
        for number, line in enumerate(lines.view(np.uint8)):
            copy.seek((number * rows + position) * header.dtype.itemsize)
            copy.readinto(line)
        position += count
        return np.ascontiguousarray(lines.reshape(*each[::-1], count).T)

    return take


def write(path: pathlib.Path, steps: Steps) -> None:
    """A zip takes one member after another, so each column first gathers in a file of its own."""
    names = {field: name_in_file(field) for field in steps.fields}
    headers: dict[str, _Header] = {}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        for arrays in table_chunks(steps, names):
            for number, (name, array) in enumerate(arrays.items()):
                rows = len(array) + (headers[name].shape[0] if name in headers else 0)
                headers[name] = _Header((rows, *array.shape[1:]), False, array.dtype)
                with pathlib.Path(folder, str(number)).open("ab") as gathered:
                    gathered.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        with zipfile.ZipFile(path, "w") as archive:
            for number, (name, header) in enumerate(headers.items()):
                _add(archive, name, header, pathlib.Path(folder, str(number)))
            with archive.open(f"{_MANIFEST}.npy", "w") as stream:
                npy.write_array(stream, np.array(ExportManifest.of(steps, names).text()))


def _add(archive: zipfile.ZipFile, name: str, header: _Header, gathered: pathlib.Path) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as stream, gathered.open("rb") as data:
        described = {"descr": header.dtype.str, "fortran_order": False, "shape": header.shape}
        npy.write_array_header_1_0(stream, described)
        shutil.copyfileobj(data, stream)
    gathered.unlink()

"""Reads HDF5 groups as tables without leaving the file, and appends to them."""

import contextlib
import math
import pathlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ....protocol.data.dtypes import NDArrayAny
from ....protocol.data.fields import Field
from ....protocol.data.tree import Path, dotted
from ....protocol.limits import MAX_DEPTH
from ..._columns import UNKNOWN_ROWS, Column, Take, native, numeric_form, objects
from ..._errors import library
from ..._interrupts import raise_dropped
from ..._manifest import KEY, ExportManifest
from ..._steps import Steps

_STORED_CHUNK_BYTES = 64 << 10
_METADATA_CACHE_BYTES = 64 << 10
_READ_AHEAD_BYTES = 32 << 20
_OUTSIDE = "lies in another file, and links out of a file are never followed"


def h5py() -> Any:
    return library("h5py", "HDF5 files and Minari sets")


def open_file(path: pathlib.Path) -> Any:
    return _with_small_cache(h5py().File(path, "r", rdcc_nbytes=1 << 20))


def _with_small_cache(file: Any) -> Any:
    """HDF5 keeps every group that it has seen, up to a limit that counts a fraction of the cost."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
    return file


def manifest_of(file: Any) -> ExportManifest | None:
    # Not `get`, which would take a signal handler's KeyError for a missing manifest.
    return ExportManifest.parse(file.attrs[KEY] if KEY in file.attrs else None)  # noqa: SIM401


def member(group: Any, key: str, hops: int = 0) -> Any:
    """A group or a data set, or None if the way to it leads out of the file."""
    raise_dropped()
    library = h5py()
    kind = group.id.links.get_info(key.encode()).type
    if kind == library.h5l.TYPE_HARD:
        return group[key]
    if kind != library.h5l.TYPE_SOFT:
        return None
    if hops > MAX_DEPTH:
        raise ValueError(f"the link {key!r} leads in a circle")
    # A soft link stays in the file only if each link along its path does.
    target = group.get(key, getlink=True).path
    node = group.file if target.startswith("/") else group
    for part in target.split("/"):
        if part not in ("", ".") and node is not None:
            if not is_group(node):
                raise ValueError(f"the link {key!r} leads nowhere")
            node = member(node, part, hops + 1)
    return node


def is_group(node: Any) -> bool:
    return isinstance(node, h5py().Group)


def keys_of(group: Any) -> list[str]:
    # Several times quicker than iterating over the group.
    keys: list[bytes] = []
    group.id.links.iterate(keys.append)
    return [key.decode() for key in keys]


def table_of(group: Any, prefix: str = "", above: tuple[Any, ...] = ()) -> dict[str, Column]:
    table, above = {}, (*above, group)
    for key in keys_of(group):
        node, name = member(group, key), prefix + key
        if node is None:
            table[name] = Column.refused(name, UNKNOWN_ROWS, _OUTSIDE)
        elif isinstance(node, h5py().Dataset):
            table[name] = _column(name, node)
        elif is_group(node):
            if node in above or len(above) > MAX_DEPTH:
                table[name] = Column.refused(
                    name, UNKNOWN_ROWS, f"is nested more than {MAX_DEPTH} deep"
                )
            else:
                table |= table_of(node, name + "/", above)
    return table


def column_of(group: Any, key: str) -> Column:
    if (node := member(group, key)) is None:
        return Column.refused(key, UNKNOWN_ROWS, _OUTSIDE)
    if not isinstance(node, h5py().Dataset):
        return Column.refused(key, UNKNOWN_ROWS, "is not an array")
    return _column(key, node)


def rows_of(name: str, data: Any, start: int, stop: int) -> Column:
    return replace(_column(name, data, start), rows=stop - start)


def _column(name: str, data: Any, first: int = 0) -> Column:
    # Before its shape, which a virtual data set may ask its sources for.
    if data.is_virtual or data.external:
        return Column.refused(name, UNKNOWN_ROWS, _OUTSIDE)
    if not (shape := data.shape):
        return Column.refused(name, None, "is a scalar")
    # An array dtype adds axes of its own.
    stored, source = data.dtype, data
    dtype, each = stored.base, shape[1:] + stored.shape
    form: Field | str
    if text := h5py().check_string_dtype(dtype):
        form = Field("str" if text.encoding == "utf-8" else "bytes", each)
        source = data.asstr() if form.dtype == "str" else data
    elif (cell := h5py().check_vlen_dtype(dtype)) is not None:
        form = numeric_form(np.dtype(cell), (*each, None))
    else:
        form = numeric_form(dtype, each)
    if isinstance(form, str):
        return Column.refused(name, shape[0], form)

    def start() -> Take:
        take = _reader(data, source, first, shape[0])
        if text:
            return lambda count: objects(take(count).reshape(-1).tolist(), (count, *each))
        return lambda count: native(take(count))

    return Column(name, shape[0], form, start)


def _reader(data: Any, source: Any, first: int, rows: int) -> Take:
    """Reads on to the end of a compressed chunk, which would otherwise be unpacked many times."""
    position, ahead = first, np.empty(0)

    def take(count: int) -> NDArrayAny:
        nonlocal position, ahead
        if len(ahead) < count or not len(ahead):
            stop = position + count - len(ahead)
            if stop < rows and data.compression and not data.dtype.hasobject:
                most = _READ_AHEAD_BYTES * rows // max(data.nbytes, 1)
                stop += min(-stop % data.chunks[0], most)
            fresh, position = source[position:stop], stop
            ahead = np.concatenate([ahead, fresh]) if len(ahead) else fresh
        taken, ahead = ahead[:count], ahead[count:]
        return taken

    return take


@contextlib.contextmanager
def new_file(path: pathlib.Path, manifest: ExportManifest) -> Iterator[Any]:
    # From version 1.10 on, the file's own structure has checksums too.
    with h5py().File(path, "w", libver=("v110", "v110"), rdcc_nbytes=0) as file:
        # Of a fixed length, since those checksums leave out strings of variable length.
        _with_small_cache(file).attrs[KEY] = np.bytes_(manifest.text().encode())
        yield file


def framed(steps: Steps, names: Mapping[Path, str]) -> set[str]:
    """The arrays of frames, which would otherwise take many times what they do in the buffer."""
    frames = (steps.options or {}).get("frames") or {}
    return {name for path, name in names.items() if dotted(path) in frames}


def append(
    group: Any, arrays: Mapping[str, NDArrayAny], compressed: Collection[str], *, more: bool
) -> None:
    """`more` says that later calls may add rows."""
    raise_dropped()
    for name, array in arrays.items():
        if name in group:
            data = group[name]
            data.resize(len(data) + len(array), axis=0)
            data[len(data) - len(array) :] = array
            continue
        each = tuple(n or 1 for n in array.shape[1:])
        rows = max(_STORED_CHUNK_BYTES // (math.prod(each) * array.itemsize), 1)
        if not more and len(array):
            # Chunks of equal size, since the last takes its full room on disk.
            rows = math.ceil(len(array) / math.ceil(len(array) / rows))
        text = array.dtype == object
        group.create_dataset(
            name,
            data=array,
            dtype=h5py().string_dtype() if text else array.dtype,
            chunks=(rows, *each),
            maxshape=(None if more or not len(array) else len(array), *each),
            fletcher32=not text,
            compression=1 if name in compressed else None,
        )

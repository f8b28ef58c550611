"""The Parquet files: where each episode's rows are, and one column's values in order."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....protocol.data.dtypes import NDArrayAny
from ....protocol.data.fields import Field
from ....protocol.errors import SchemaError, StorageError, show
from ....protocol.interrupts import unless_interrupt
from ..._columns import CHUNK_BYTES, LEAVE_OUT, numeric_form, objects
from ..._errors import reading
from .folder import Folder, needed
from .metadata import Episode, Metadata

_IMAGES_AT_ONCE = 8
_IMAGE_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP")


class Span(NamedTuple):
    """An episode's rows."""

    file: str
    start: int
    stop: int


class Tables:
    def __init__(self, folder: Folder, metadata: Metadata) -> None:
        self._folder, self._metadata = folder, metadata
        self._arrow, self._parquet = needed("pyarrow"), needed("pyarrow.parquet")
        self._listings: dict[str, dict[int, Span]] = {}

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        with reading(repr(name)), self._arrow.OSFile(str(self._folder.file(name))) as source:
            # With a buffer, a column is read page by page, and not a whole row group at once.
            yield self._parquet.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False)

    def span_of(self, episode: Episode) -> Span:
        if self._metadata.shares_files:
            span = self._listing(episode.data).get(episode.number) or self._search(episode)
        else:
            with self._open(episode.data) as file:
                span = Span(episode.data, 0, file.metadata.num_rows)
        if span.stop - span.start != episode.length:
            raise StorageError(
                f"{span.file!r} has {span.stop - span.start:,} rows of episode {episode.number}, "
                f"but the set's metadata gives it {episode.length:,}"
            )
        return span

    def _search(self, episode: Episode) -> Span:
        """LeRobot reads all of data/ as one table, so it does not notice a wrong file number."""
        for name in self._folder.matching("data/*/[!.]*.parquet"):
            if span := self._listing(name).get(episode.number):
                return span
        return Span(episode.data, 0, 0)

    def _listing(self, name: str) -> dict[int, Span]:
        if name not in self._listings:
            with self._open(name) as file:
                numbers = file.read(["episode_index"])["episode_index"].combine_chunks()
                numbers = self._numbers(numbers).ravel()
            starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
            edges = itertools.pairwise([*starts, len(numbers)])
            self._listings[name] = {int(numbers[a]): Span(name, a, b) for a, b in edges}
        return self._listings[name]

    def names(self, span: Span) -> list[str]:
        with self._open(span.file) as file:
            return [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]

    def form_of(self, name: str, span: Span) -> Field | str | None:
        """By the first row, since `features` is often wrong in sets that other tools wrote.

        None for a type that no field has.
        """
        with self._open(span.file) as file:
            kind = file.schema_arrow.field(name).type
            if not (convert := self._converter(kind)):
                return None
            first = next(self._slices(file, name, [span], 1))
            try:
                row = convert(first)
            except _UnevenError as error:
                return str(error)
        feature = self._metadata.info.features.get(name)
        single = row.shape[1:] == (1,) and (feature is None or feature.shape == [1])
        if row.dtype == object:
            return Field("str")
        return numeric_form(row.dtype, () if single else row.shape[1:])

    def values(self, name: str, form: Field, spans: Iterable[Span]) -> Iterator[NDArrayAny]:
        """In pieces of any length."""
        size = int(np.prod(form.shape, dtype=np.int64))
        for run in _runs(spans):
            with self._open(run[0].file) as file:
                where = f"column {show(name)} of {run[0].file!r}"
                if name not in file.schema_arrow.names:
                    raise SchemaError(f"{where} is missing; {LEAVE_OUT}")
                convert = self._converter(file.schema_arrow.field(name).type)
                most = (
                    _IMAGES_AT_ONCE if convert == self._images else CHUNK_BYTES // (32 * size + 32)
                )
                for values in self._slices(file, name, run, max(most, 1)):
                    try:
                        if convert is None:
                            raise _UnevenError("has another type than in the first episode")
                        yield _fitted(convert(values), form)
                    except _UnevenError as error:
                        raise SchemaError(f"{where} {error}; {LEAVE_OUT}") from None

    def _slices(self, file: Any, name: str, spans: Sequence[Span], most: int) -> Iterator[Any]:
        sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        edges = np.cumsum([0, *sizes])
        skipped = int(np.searchsorted(edges, spans[0].start, "right")) - 1
        groups = range(skipped, len(sizes))
        # pyarrow takes "a" to mean "a.b" too, so the batch may have more columns than this one.
        batches = (
            batch[name]
            for group in groups
            for batch in file.iter_batches(most, [group], [name], use_threads=False)
        )
        start = stop = int(edges[skipped])
        batch: Any = None
        for span in spans:
            row = span.start
            while row < span.stop:
                while stop <= row:
                    if (batch := next(batches, None)) is None:
                        raise ValueError(f"column {show(name)} ends early")
                    start, stop = stop, stop + len(batch)
                end = min(stop, span.stop)
                yield batch[row - start : end - start]
                row = end

    def _converter(self, kind: Any) -> Callable[[Any], NDArrayAny] | None:
        types, kind = self._arrow.types, getattr(kind, "storage_type", kind)
        if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            return self._images
        if types.is_string(kind) or types.is_large_string(kind):
            return _texts
        while self._is_list(kind):
            kind = kind.value_type
        plain = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
        return self._numbers if plain else None

    def _is_list(self, kind: Any) -> bool:
        types = self._arrow.types
        return bool(
            types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        )

    def _numbers(self, values: Any) -> NDArrayAny:
        values, shape = getattr(values, "storage", values), [len(values)]
        while self._is_list(_complete(values).type):
            lengths = np.asarray(values.value_lengths())
            if (lengths != lengths[:1]).any():
                raise _UnevenError("has rows of different lengths")
            shape.append(int(lengths.max(initial=0)))
            values = values.flatten()
        return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)

    def _images(self, values: Any) -> NDArrayAny:
        pillow, images = needed("PIL.Image"), []
        for cell in _complete(values).to_pylist():
            if cell["bytes"] is None:
                raise _UnevenError("has the paths of images, but not the images")
            try:
                image = pillow.open(io.BytesIO(cell["bytes"]), formats=_IMAGE_FORMATS)
                pixels = np.asarray(image.convert("RGB") if image.mode == "P" else image)
            except unless_interrupt(SyntaxError, pillow.DecompressionBombError) as error:
                raise ValueError(error) from error
            images.append(np.atleast_3d(pixels))
        if len({image.shape for image in images}) > 1:
            raise _UnevenError("has images of different sizes")
        return np.stack(images)


class _UnevenError(Exception):
    """The end of a sentence about a column whose rows make no array."""


def _complete(values: Any) -> Any:
    if values.null_count:
        raise _UnevenError("has missing values")
    return values


def _texts(values: Any) -> NDArrayAny:
    return objects(_complete(values).to_pylist(), (len(values),))


def _fitted(rows: NDArrayAny, form: Field) -> NDArrayAny:
    dtype = np.dtype(object if form.dtype == "str" else form.dtype)
    if not form.shape and rows.shape[1:] == (1,):
        rows = rows[:, 0]
    floats = rows.dtype.kind == dtype.kind == "f"
    castable = floats or (
        rows.dtype == dtype if dtype.hasobject else np.can_cast(rows.dtype, dtype)
    )
    if rows.shape[1:] != form.shape or not castable:
        raise _UnevenError(
            f"has rows of {rows.dtype} with shape {rows.shape[1:]}, "
            f"but the first row is {form.dtype} with shape {form.shape}"
        )
    return rows.astype(dtype, copy=False)


def _runs(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """The spans that one pass over one file gives."""
    run: list[Span] = []
    for span in spans:
        if run and (span.file != run[-1].file or span.start < run[-1].stop):
            yield run
            run = []
        run.append(span)
    if run:
        yield run

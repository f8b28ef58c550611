"""One array of a store: whether it is safe to decode, whether it is whole, and its rows."""

import itertools
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ....protocol.data.dtypes import NDArrayAny
from ....protocol.data.fields import Field
from ....protocol.errors import StorageError, show
from ....protocol.interrupts import unless_interrupt
from ..._columns import CHUNK_BYTES, LEAVE_OUT, numeric_form
from ..._errors import library, reading
from .store import Store, needed

log = logging.getLogger("replayhub")

# Any other might run code from the file, as "pickle" does.
_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "zfpy", "pcodec"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("bytes", "sharding_indexed", "transpose", "vlen-utf8"),
}
_IMAGE_CODECS = {
    f"imagecodecs_{name}" for name in ("avif", "jpeg", "jpeg2k", "jpegls", "jpegxl", "png", "webp")
}
_OBJECT_CODECS = ("pickle", "json", "json2", "msgpack", "msgpack2", "vlen-array", "vlen-bytes")
_MAX_CHUNK_BYTES = 4 << 30


class Array:
    def __init__(self, store: Store, path: str, metadata: dict[str, Any]) -> None:
        self._store, self._path, self._metadata = store, path, metadata
        self._array: Any = None
        self._warned = False
        with reading(f"the metadata of {show(path)}"):
            self.rows: int | None = next(map(int, metadata["shape"]), None)
            self.form = self._refusal() or self._open()

    def _refusal(self) -> str | None:
        parts = [self._metadata.get(key) for key in ("compressor", "filters", "codecs")]
        for name in _codec_names(parts):
            if name in _OBJECT_CODECS:
                return f"holds objects in the codec {show(name)}, which is never run"
            if name in _IMAGE_CODECS:
                try:
                    codecs = library("imagecodecs.numcodecs", "images", "imagecodecs")
                except unless_interrupt(ModuleNotFoundError):
                    return f"needs the codec {show(name)}: run pip install imagecodecs"
                codecs.register_codecs([name], verbose=False)
            elif name not in _CODECS:
                return f"needs the codec {show(name)}, which is not known to be safe to run"
        return None

    def _open(self) -> Field | str:
        zarr, store = needed("zarr"), self._store
        # From the metadata that was checked: a second file beside it could name other codecs.
        place = needed("zarr.storage").StorePath(store.store, store.prefix + self._path)
        try:
            with warnings.catch_warnings():
                # They are advice for whoever wrote the file.
                warnings.simplefilter("ignore")
                array = self._array = zarr.Array.from_dict(place, self._metadata)
        except unless_interrupt(ValueError, TypeError, KeyError, ImportError) as error:
            return f"cannot be opened by Zarr: {show(str(error))}"
        if 0 in array.chunks or self._block_bytes() > _MAX_CHUNK_BYTES:
            return f"has chunks of {array.chunks}, which are empty or over 4 GiB for their rows"
        if array.dtype.kind in "UTO":
            return Field("str") if array.ndim == 1 else "holds several texts for each step"
        return numeric_form(array.dtype, array.shape[1:])

    def _block_bytes(self) -> int:
        """Of the chunks that share their rows."""
        array = self._array
        return int(math.prod(array.chunks[:1] + array.shape[1:]) * array.dtype.itemsize)

    def pieces(self, row: int) -> Iterator[NDArrayAny]:
        """Each ends where a chunk does."""
        array = self._array
        step = array.chunks[0] * min(max(CHUNK_BYTES // (self._block_bytes() + 1), 1), 64)
        while row < array.shape[0]:
            stop = min((row // step + 1) * step, array.shape[0])
            yield self._rows(row, stop)
            row = stop

    def _rows(self, start: int, stop: int) -> NDArrayAny:
        self._check_present(start, stop)
        try:
            rows = np.asarray(self._array[start:stop])
        except unless_interrupt(Exception) as error:
            # Each codec has its own errors.
            raise ValueError(error) from error
        return rows.astype(object) if rows.dtype.kind in "UT" else rows

    def _check_present(self, start: int, stop: int) -> None:
        """Zarr reads a missing chunk as the fill value, without a word."""
        array = self._array
        sides = array.shards or array.chunks
        counts = [-(-n // side) for n, side in zip((stop, *array.shape[1:]), sides, strict=True)]
        for index in itertools.product(
            range(start // sides[0], counts[0]), *map(range, counts[1:])
        ):
            name = f"{self._path}/{array.metadata.encode_chunk_key(index)}"
            if (size := self._store.size(name)) is None:
                self._note_missing(name)
            elif size < self._promised_size(name):
                raise ValueError(f"chunk {show(name)} ends early")

    def _promised_size(self, name: str) -> int:
        """Blosc trusts its header, and would decode whatever follows a cut chunk in memory."""
        outermost = self._metadata.get("compressor") or self._metadata.get("codecs", [])[-1:]
        if next(_codec_names(outermost), None) != "blosc":
            return 1
        with self._store.open(name) as file:
            return max(int.from_bytes(file.read(16)[12:], "little"), 16)

    def _note_missing(self, name: str) -> None:
        # Zarr 2 writes every chunk, and sorts its metadata. Zarr 3 does neither.
        if list(self._metadata) == sorted(self._metadata):
            raise StorageError(
                f"chunk {show(name)} is missing, so the copy is incomplete; if its rows are meant "
                f"to be {self._array.fill_value}, assign them with Zarr's write_empty_chunks; "
                + LEAVE_OUT
            )
        if not self._warned:
            self._warned = True
            log.warning(
                "chunk %s is missing, and reads as %s, like any other that is: Zarr leaves out a "
                "chunk that has only that value, but so does an incomplete copy",
                *(show(name), self._array.fill_value),
            )


def _codec_names(node: Any) -> Iterator[str]:
    """At any depth, since a codec for shards has codecs of its own."""
    if isinstance(node, list):
        for inner in node:
            yield from _codec_names(inner)
    elif isinstance(node, str):
        yield node.removeprefix("numcodecs.")
    elif isinstance(node, dict):
        yield from _codec_names([node.get("id"), node.get("name")])
        if isinstance(options := node.get("configuration"), dict):
            yield from _codec_names([options.get(key) for key in ("id", "codecs", "index_codecs")])

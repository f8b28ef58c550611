"""The items' fields, as one typed array each."""

from collections.abc import Iterable, Mapping

import numpy as np

from replayhub.protocol.dtypes import NDArrayAny, dtype_named
from replayhub.protocol.schema import Schema
from replayhub.protocol.tree import Path

from .kernels import Ints


class Columns:
    def __init__(self, schema: Schema | None, capacity: int) -> None:
        self._arrays = {
            path: np.zeros((capacity, *field.shape), dtype_named(field.dtype))
            for path, field in (schema.fields if schema else {}).items()
        }

    def read(self, slots: Ints, paths: Iterable[Path] | None = None) -> dict[Path, NDArrayAny]:
        chosen = self._arrays if paths is None else paths
        return {path: self.take(path, slots) for path in chosen}

    def take(self, path: Path, slots: Ints) -> NDArrayAny:
        return self._arrays[path].take(slots, axis=0)

    def write(self, slots: Ints, rows: Mapping[Path, NDArrayAny]) -> None:
        for path, values in rows.items():
            self._arrays[path][slots] = values

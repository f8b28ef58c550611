"""Rows on their way out of an instant, decoded."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._backends.sharded.rows import Ints, runs
from ..protocol import copying
from ..protocol.data.arrays import unpack_owned
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.leaves import unpack_reply
from ..protocol.data.ragged import Ragged
from ..protocol.data.tree import Path

_Key = TypeVar("_Key")


class Rows(NamedTuple):
    items: dict[Path, NDArrayAny | Ragged]
    missing: dict[Path, NDArrayAny]
    system: dict[str, NDArrayAny]
    # The other arrays of a `copying.Page` and of its entries, by their names.
    entries: dict[str, NDArrayAny]

    @property
    def size(self) -> int:
        return len(self.entries["ids"])

    def take(self, chosen: slice | Ints) -> "Rows":
        return Rows(
            _take(self.items, chosen),
            _take(self.missing, chosen),
            _take(self.system, chosen),
            _take(self.entries, chosen),
        )


def join(parts: Sequence[Rows]) -> Rows:
    return Rows(*map(_join, zip(*parts, strict=True)))


def rows_of(page: copying.Page) -> Rows:
    items = _join([unpack_reply(part.items) for part in page.parts])
    numbers = np.concatenate([unpack_owned(part.rows) for part in page.parts])
    if (np.diff(numbers) != 1).any():
        items = _take(items, numbers.argsort())
    entries = page.entries
    arrays = {name: getattr(page, name) for name in ("marks", "continued", "lengths")}
    for name in "ids", "priorities", "previous", "numbers", "flags":
        arrays[name] = getattr(entries, name)
    return Rows(
        items,
        {leaf.path: unpack_owned(leaf) for leaf in entries.missing},
        {name: unpack_owned(array) for name, array in entries.system.items()},
        {name: unpack_owned(array) for name, array in arrays.items()},
    )


def _take(columns: Mapping[_Key, Any], chosen: slice | Ints) -> dict[_Key, Any]:
    taken = {}
    for key, column in columns.items():
        if not isinstance(column, Ragged):
            taken[key] = column[chosen]
        elif isinstance(chosen, slice):
            taken[key] = column.rows(1, chosen)
        else:
            totals = column.lengths.sum(axis=tuple(range(1, column.lengths.ndim)))
            values = column.values[runs((totals.cumsum() - totals)[chosen], totals[chosen])]
            taken[key] = Ragged(values, column.lengths[chosen], column.text)
    return taken


def _join(parts: Sequence[Mapping[_Key, Any]]) -> dict[_Key, Any]:
    joined = dict(parts[0])
    for key, first in parts[0].items() if len(parts) > 1 else ():
        columns = [part[key] for part in parts]
        if isinstance(first, Ragged):
            values = np.concatenate([column.values for column in columns])
            joined[key] = Ragged(values, np.concatenate([c.lengths for c in columns]), first.text)
        else:
            joined[key] = np.concatenate(columns)
    return joined

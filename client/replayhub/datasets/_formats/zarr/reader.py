"""The arrays under data/, divided by meta/episode_ends."""

import contextlib
import pathlib
from collections.abc import Iterator
from functools import partial

import numpy as np

from ....protocol.data.fields import Field
from ....protocol.errors import InvalidRequestError, SchemaError, StorageError, show
from ..._columns import Column
from ..._errors import reading
from ..._names import METADATA, Choice
from ..._steps import Steps
from ..continued import Continued
from ..groups import Episode, read_groups
from .arrays import Array
from .store import opened

_DATA, _ENDS = "data/", "meta/episode_ends"
_PARTIAL = "has no .zarray or zarr.json, so the copy is incomplete"


@contextlib.contextmanager
def read(path: pathlib.Path, choice: Choice) -> Iterator[Steps]:
    with opened(path) as store:
        found = store.arrays()
        arrays = {n[len(_DATA) :]: Array(store, n, found[n]) for n in found if n.startswith(_DATA)}
        if _ENDS not in found or not arrays:
            raise InvalidRequestError(
                f"a Zarr buffer has arrays under {_DATA} and the array {_ENDS}, but it has "
                f"{show(list(found)) if found else 'no arrays; were its hidden files copied?'}"
            )
        edges = _edges(Array(store, _ENDS, found[_ENDS]))
        counts = {array.rows for array in arrays.values()} - {None}
        if len(counts) == 1 and (count := counts.pop()) != edges[-1]:
            raise SchemaError(
                f"{_ENDS} ends at {edges[-1]:,}, but every array has {count:,} rows, as if a "
                f"recording had stopped in an episode: set the last of {_ENDS} to {count:,}, or "
                "make the arrays as long as it says"
            )
        sources = {name: Continued(array.pieces) for name, array in arrays.items()}

        def column(name: str, start: int, stop: int) -> Column:
            rows, form = arrays[name].rows, arrays[name].form
            if rows not in (None, edges[-1]):
                form = f"has {rows:,} rows, but {_ENDS} ends at {edges[-1]:,}"
            count = None if rows is None else stop - start
            if isinstance(form, str):
                return Column.refused(name, count, form)
            return Column(name, count, form, partial(sources[name].open, start, stop))

        described = {name.split("/")[1] for name in store.described if name.startswith(_DATA)}
        undescribed = sorted(store.data_folders - described)

        def open_episode(number: str) -> Episode:
            start, stop = edges[int(number) : int(number) + 2]
            table = {name: column(name, start, stop) for name in arrays}
            table |= {name: Column.refused(name, stop - start, _PARTIAL) for name in undescribed}
            return Episode(table, repeats_flags=True)

        skipped = {name: METADATA for name in found if name != _ENDS and not name.startswith(_DATA)}
        names = list(map(str, range(len(edges) - 1)))
        yield read_groups(names, open_episode, None, choice, skipped, layout="diffusion policy")


def _edges(ends: Array) -> list[int]:
    """Each episode's first row, and the number of rows."""
    form = ends.form
    if not isinstance(form, Field) or form.shape or "int" not in form.dtype or ends.rows is None:
        why = form if isinstance(form, str) else f"holds {form.dtype} in {len(form.shape) + 1} axes"
        raise SchemaError(f"{_ENDS} must hold one integer for each episode, but it {why}")
    edges = [0]
    with reading(_ENDS):
        for piece in ends.pieces(0):
            # Zarr may give the ends that were never written as zeros.
            if (np.diff(piece.astype(np.int64), prepend=edges[-1]) < 0).any() or not piece.any():
                raise StorageError(f"{_ENDS} must increase, but has {show(piece.tolist())}")
            edges += piece.tolist()
    return edges

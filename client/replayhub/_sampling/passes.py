"""One pass over a buffer's items or episodes, although some may vanish meanwhile."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .._batch.batch import Batch, concat

Ids = NDArray[np.int64]
# What is still to be read, and the batches that are read but not yet given out.
_Rest = tuple[Ids, tuple[Batch, ...]]
# The next batch and what follows it. At the end, both are None.
_Step = tuple[Batch | None, _Rest | None]


class _Pass:
    """Not a generator, which would end without a word after an interrupt or a lost connection."""

    def __init__(self, ids: Ids, step: Callable[[_Rest], _Step]) -> None:
        self._rest: _Rest | None = ids, ()
        self._step = step

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batch, self._rest = (None, None) if self._rest is None else self._step(self._rest)
        if batch is None:
            raise StopIteration
        return batch

    def close(self) -> None:
        self._rest = None


def over_items(ids: Ids, get: Callable[[Ids], Batch], n: int, last: str) -> Iterator[Batch]:
    def read(ids: Ids) -> _Rest:
        """A full batch, or else all that is left."""
        parts, missing = [], n
        while missing and len(ids):
            parts.append(get(ids[:missing]))
            ids, missing = ids[missing:], missing - len(parts[-1])
        if missing == n or (missing and last == "drop"):
            return ids, ()
        return ids, (parts[0] if len(parts) == 1 else concat(parts),)

    def step(rest: _Rest) -> _Step:
        ids, held = rest if rest[1] else read(rest[0])
        if not held:
            return None, None
        if last != "merge":
            return held[0], (ids, ())
        # Only the batch after this one shows whether this is the last full one.
        ids, ahead = read(ids)
        if ahead and len(ahead[0]) < n:
            return concat([*held, *ahead]), (ids, ())
        return held[0], (ids, ahead)

    return _Pass(ids, step)


def over_episodes(starts: Ids, read: Callable[[Ids], _Rest]) -> Iterator[Batch]:
    """`read` takes some of the first `starts`, and gives the others and the whole episodes."""

    def step(rest: _Rest) -> _Step:
        starts, held = rest
        while not held:
            if not len(starts):
                return None, None
            starts, held = read(starts)
        return held[0], (starts, held[1:])

    return _Pass(starts, step)

"""One pass over a list of ids, in full batches although items may vanish meanwhile."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from .._batch.batch import Batch, concat

Ids = NDArray[np.int64]


def one_pass(ids: Ids, get: Callable[[Ids], Batch], n: int, last: str) -> Iterator[Batch]:
    batches = _in_batches(ids, get, n)
    if last == "short":
        return batches
    return (
        (batch for batch in batches if len(batch) == n) if last == "drop" else _merged(batches, n)
    )


def _in_batches(ids: Ids, get: Callable[[Ids], Batch], n: int) -> Iterator[Batch]:
    while len(ids):
        parts, missing = [], n
        while missing and len(ids):
            parts.append(get(ids[:missing]))
            ids, missing = ids[missing:], missing - len(parts[-1])
        if missing < n:
            yield parts[0] if len(parts) == 1 else concat(parts)


def _merged(batches: Iterator[Batch], n: int) -> Iterator[Batch]:
    # Only the batch after this one shows whether this is the last full one.
    if (held := next(batches, None)) is None:
        return
    for batch in batches:
        if len(batch) < n:
            held = concat([held, batch])
        else:
            yield held
            held = batch
    yield held

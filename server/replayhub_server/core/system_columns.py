"""The numbers that the server keeps for each item, beside its id and its priority.

A new one needs only an entry in SYSTEM_COLUMNS. Changes, snapshots, the journal, replies, order
trees and memory bounds all follow that table.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from replayhub.protocol.data.dtypes import NDArrayAny

from .change import Counters
from .kernels import Ints

# Both dtypes have this size, so that the same order trees serve both.
COLUMN_BYTES = 8


class SystemColumn(NamedTuple):
    """Its values must be finite."""

    dtype: Literal["int64", "float64"]
    # For new items, and for those in files that were written before the column existed.
    default: float
    # Whether the replies to `sample` and `get` carry it.
    in_replies: bool
    # Gives the new value for each row of a batch, or one value for all. Its arguments are the
    # old values, how often the batch has each row's item, and the counters before the draw.
    on_draw: Callable[[NDArrayAny, Ints, Counters], NDArrayAny | float]


TIMES_SAMPLED = "times_sampled"

# Snapshots and journals store these names.
SYSTEM_COLUMNS: dict[str, SystemColumn] = {
    TIMES_SAMPLED: SystemColumn(
        "int64", default=0, in_replies=True, on_draw=lambda old, draws, counters: old + draws
    ),
}


def system_bytes(*, replies_only: bool = False) -> int:
    """What one item's system columns take."""
    return COLUMN_BYTES * sum(c.in_replies or not replies_only for c in SYSTEM_COLUMNS.values())

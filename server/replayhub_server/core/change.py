"""The one form in which a buffer is changed."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from replayhub.protocol.dtypes import NDArrayAny
from replayhub.protocol.schema import Schema
from replayhub.protocol.tree import Path

from .kernels import Floats, Ints

Count = Annotated[int, Meta(ge=0, le=2**62)]


class Counters(Struct, frozen=True, omit_defaults=True):
    """Every number that is not per item. Snapshots and journals store these names."""

    inserted: Count = 0
    sampled: Count = 0
    evicted: Count = 0
    deleted: Count = 0
    consumed: Count = 0
    priority_updates: Count = 0
    stale_updates: Count = 0
    # Positions in the random streams. That of eviction is `evicted`.
    draws: Count = 0
    epochs: Count = 0
    # The limiter's (samples_per_insert, tolerance), and its balance when they were set.
    limiter: tuple[float | None, float | None] = (None, None)
    limiter_origin: float = 0.0


@dataclass(slots=True)
class Change:
    """A planned mutation. It holds final values, so that replaying it decides nothing."""

    counters: Counters
    # The slots that the next four fields write. With `ids` they get new items.
    slots: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    ids: Ints | None = None
    priorities: Floats | None = None
    times_sampled: Ints | None = None
    rows: dict[Path, NDArrayAny] | None = None
    # Emptied after the writes.
    removed: Ints | None = None
    # Set before the writes.
    schema: Schema | None = None
    cleared: bool = False
    # False where only statistics and random state move, which a crash may take back.
    lasting: bool = True

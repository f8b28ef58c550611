"""The one form in which a buffer is changed."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path

from .kernels import Floats, Ints, index_of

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
    episodes_ended: Count = 0
    # Positions in the random sequences. That of eviction is `evicted`.
    draws: Count = 0
    epochs: Count = 0
    # The limiter's (samples_per_insert, tolerance), and its balance when they were set.
    limiter: tuple[float | None, float | None] = (None, None)
    limiter_origin: float = 0.0
    # `inserted` at the last `clear`, under eviction rules that count the items seen since.
    inserted_at_clear: Count = 0


# A step's flags.
IN_STREAM, ENDED = 1, 2


class StepPositions(NamedTuple):
    """Each step's position in its stream."""

    # 0 where no step came before.
    previous_ids: Ints
    # Counted from 1 within the episode, or 0 where its start is unknown.
    numbers: NDArrayAny
    flags: NDArrayAny


class Blobs(NamedTuple):
    """Frames and values of variable length. Rows refer to them by number: 1 is the first."""

    # Two int64 for each: a frame's hash, or else zeros.
    hashes: Ints
    sizes: Ints
    data: NDArrayAny
    # For a patch, the number of its base, and otherwise 0. A base is never a patch.
    bases: Ints


_NO_INTS = np.empty(0, np.int64)
NO_BLOBS = Blobs(_NO_INTS.reshape(0, 2), _NO_INTS, np.empty(0, np.uint8), _NO_INTS)


class EpisodeSummary(NamedTuple):
    """An episode that has ended."""

    total_reward: float | None
    length: Count


class Change(Struct, eq=False):
    """A planned mutation. It holds final values, so that replaying it decides nothing."""

    counters: Counters
    # The slots that the next five fields write. With `ids` they get new items.
    slots: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    ids: Ints | None = None
    priorities: Floats | None = None
    # System columns by name. New items get the defaults of those that are left out.
    system: dict[str, NDArrayAny] | None = None
    rows: dict[Path, NDArrayAny] | None = None
    positions: StepPositions | None = None
    blobs: Blobs = NO_BLOBS
    # Before the writes, the episodes of these stored steps end, as truncated.
    ended: Ints | None = None
    finished: Sequence[EpisodeSummary] = ()
    # Emptied after the writes.
    removed: Ints | None = None
    # Set before the writes.
    schema: Schema | None = None
    cleared: bool = False
    # Whether it is journaled and gets a revision. False where only statistics and random state
    # change, which a crash may take back.
    persistent: bool = True

    @property
    def where(self) -> Ints | slice:
        """`slots`, as the quickest index for them."""
        return self.slots if self.ids is None else index_of(self.slots)

"""The one form in which a buffer is changed."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path
from replayhub.protocol.rollouts import Drop

from .extents import Extents, Moves
from .kernels import Floats, Ints, index_of

MAX_STEP = 2**62
Count = Annotated[int, Meta(ge=0, le=MAX_STEP)]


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
    # A drop is of one group, or without groups of one item.
    dropped_stale: Count = 0
    dropped_timeout: Count = 0
    dropped_equal: Count = 0
    dropped_undeliverable: Count = 0
    dropped_items: Count = 0

    def drops(self) -> dict[str, int]:
        return {
            "stale": self.dropped_stale,
            "timeout": self.dropped_timeout,
            "equal": self.dropped_equal,
            "undeliverable": self.dropped_undeliverable,
        }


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
    # The bytes of those that are not on disk.
    data: NDArrayAny
    # For a patch, the number of its base, and otherwise 0. A base is never a patch.
    bases: Ints
    extents: Extents | None = None

    def sizes_in_memory(self) -> Ints:
        return self.sizes if self.extents is None else self.sizes * (self.extents.addresses == 0)


_NO_INTS = np.empty(0, np.int64)
NO_BLOBS = Blobs(_NO_INTS.reshape(0, 2), _NO_INTS, np.empty(0, np.uint8), _NO_INTS)


class EpisodeSummary(NamedTuple):
    """An episode that has ended."""

    total_reward: float | None
    length: Count


class HeldRows(NamedTuple):
    """The items of a lease or a step, group by group, and what their draw said of them."""

    ids: Ints
    probabilities: Floats
    weights: NDArrayAny


class Lease(Struct, eq=False):
    name: str
    seconds: float
    # The position among the late fields of the one that it is to fill, if it is no draw.
    late: int | None
    rows: HeldRows
    # Set when it is applied or renewed, and never saved.
    deadline: float = 0.0


class Step(Struct, eq=False):
    """A training step, which has nothing to do with the steps of an episode."""

    number: int
    rows: HeldRows


class RolloutChange(Struct, eq=False):
    """What a Change does to late fields, leases, steps and the log of drops."""

    # For each of the Change's slots, a bit for each late field that its item lacks.
    missing: NDArrayAny | None = None
    leases: Sequence[Lease] = ()
    steps: Sequence[Step] = ()
    # The leases that end, and whether that counts towards their items' `max_deliveries`.
    ended: Sequence[str] = ()
    returned: bool = False
    # The steps up to this one end.
    committed: int | None = None
    drops: Sequence[Drop] = ()

    @property
    def new_holds(self) -> list[Lease | Step]:
        return [*self.leases, *self.steps]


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
    rollouts: RolloutChange | None = None
    # Whether `ended` also sets a `truncated` that has an axis of agents, as older journals do not.
    truncates_agents: bool = False
    # Compaction's, which changes nothing else.
    moves: Moves | None = None
    # After the removals, the items move to the first slots of a buffer of this capacity.
    capacity: int | None = None
    # `schema` has one more field than the buffer, and `rows` has one row of it, for every item.
    adds_field: bool = False
    # How many returns that are NaN or infinite `finished` had no room for. It is not journaled.
    unlisted_faulty: int = 0

    @property
    def where(self) -> Ints | slice:
        """`slots`, as the quickest index for them."""
        return self.slots if self.ids is None else index_of(self.slots)

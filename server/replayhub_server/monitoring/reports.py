"""What the dashboard and `replayhub top` are told.

Times are in seconds since 1970, by the server's clock, and rates are items a second. In JSON, a
number that is not finite is null.
"""

from typing import Literal

from msgspec import Struct

from replayhub.protocol.messages import Info

State = Literal["active", "idle", "waiting", "problem"]
Span = Literal["recent", "run"]
Origin = Literal["creation", "restart", "copy"]
# One that is `replaced` is quiet too, but its process has opened another writer since.
WriterState = Literal["quiet", "waiting", "active", "replaced"]


class RolloutSummary(Struct):
    """`open`, `unscored`, `ready` and `dropped` count groups if it is `grouped`, or else items."""

    grouped: bool
    open: int
    unscored: int
    ready: int
    leases: int
    # Those that are fixed and not committed.
    steps: int
    # By reason.
    dropped: dict[str, int]
    # Null without versions, and for a buffer so large that finding them would hold up its calls.
    lowest_version: int | None
    highest_version: int | None


class BufferSummary(Struct):
    name: str
    kind: str
    size: int
    capacity: int
    memory_bytes: int
    store_rate: float
    sample_rate: float
    # Samples per stored item, of late. Null while nothing is stored.
    replay_ratio: float | None
    smoothed_return: float | None
    # How many have stored something of late, or wait to.
    writers: int
    state: State
    # Who waits for what.
    sentence: str
    # If not, its contents are unknown rather than empty, and the sentence says why.
    loaded: bool
    # Null where `Info.rollouts` is.
    rollouts: RolloutSummary | None = None
    disk_bytes: int = 0
    # When it was last created, loaded, cleared or restored. Items seen before that may be gone.
    contents_since: float = 0
    # All that is wrong with it or its use. The sentence has the first too.
    warnings: list[str] = []
    # The item that a warning names.
    item: str | None = None
    # How many have stopped within the last hour.
    quiet_writers: int = 0
    # For a shard, how many there are in all.
    shards: int = 0
    # How much of `max_bytes` is in use, if it has that limit. It may be full by that alone.
    max_bytes_share: float | None = None


class Overview(Struct):
    now: float
    started_at: float
    version: str
    memory_limit: int
    memory_reserved: int
    buffers: list[BufferSummary]


class BufferHistory(Struct):
    """One value per point in each list. A rate is the mean since the point before."""

    time: list[float]
    size: list[float]
    memory_bytes: list[float]
    store_rate: list[float]
    sample_rate: list[float]
    replay_ratio: list[float | None]


class Returns(Struct):
    """One value per episode in each list. Times never fall, but may repeat."""

    time: list[float]
    # Both are null for an episode whose return is NaN or infinite.
    raw: list[float | None]
    smoothed: list[float | None]
    # How many were NaN or infinite since `contents_since`, in any span, and when the last was.
    faulty: int
    faulty_at: float


class PriorityHistogram(Struct):
    """A histogram of `looked_at` items. `edges` are spaced by a constant factor."""

    looked_at: int
    # The first is 0 if its bin also holds priorities that are far lower.
    edges: list[float]
    # For each bin: the share of all items, and for the prioritized sampler that of all draws.
    items: list[float]
    draws: list[float] | None
    # The share of items with a priority of 0, which no bin holds.
    zero: float
    highest: float
    # How many equally likely items would repeat as seldom. Null for ordered samplers.
    effective_size: float | None
    # How many items, or groups, can be drawn, and whether the effective size is far below that.
    drawable: int
    collapsed: bool


class Ages(Struct):
    """How many seconds before their draw the items of the latest batches were stored."""

    # The first is 0, and the others are spaced by a constant factor.
    edges: list[float]
    counts: list[int]
    # Those that this server did not see stored, which no bin holds.
    unknown: int
    median: float | None


class WriterReport(Struct):
    name: str
    # Environments. 0 for a process that calls add or extend.
    streams: int
    items: int
    rate: float
    heard_at: float
    state: WriterState
    # For how many seconds its store has been unanswered.
    waited: float


class Saving(Struct):
    """`info.last_snapshot` has the newest snapshot."""

    # Whether a crash now would lose a change.
    unsaved: bool
    # What the snapshot that is being written has done so far.
    progress: str | None
    # Seconds between timed snapshots, or null for none.
    interval: float | None


class Detail(Struct):
    now: float
    summary: BufferSummary
    info: Info
    history: BufferHistory
    returns: Returns
    priorities: PriorityHistogram | None
    ages: Ages | None
    # Those who need attention first, and how many there are in all.
    writers: list[WriterReport]
    writer_count: int
    saving: Saving
    # When and how the buffer came to this run of the server, which knows of no earlier activity.
    began_at: float
    origin: Origin
    # For a shard: the address of each, by number.
    shard_urls: list[str]

"""What calls return, other than batches."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from .protocol import messages
from .protocol.data.schema import Schema


@dataclass(frozen=True, kw_only=True)
class UpdateResult:
    """The result of a buffer's `update_priorities`, `update` or `delete`.

    The id -1, which marks padding, is in neither count.

    Attributes:
        applied: For how many of the ids the change was made.
        stale: How many of the ids had no item in the buffer, usually because it was evicted after
            you sampled it.
    """

    applied: int
    stale: int


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A file on the server that holds a whole buffer at one instant.

    Attributes:
        name: The name to pass to `Buffer.restore`.
        reason: Why the snapshot was taken, such as `"shutdown"`. It is `"manual"` if you asked for
            it, and the server never removes those by itself.
        created_at: When it was taken, in UTC.
        file_bytes: The size of its file.
    """

    name: str
    reason: str
    created_at: datetime
    file_bytes: int


@dataclass(frozen=True, kw_only=True)
class Published:
    """A value that was shared with `Client.publish`, as `Client.fetch` returns it.

    Attributes:
        value: The value, nested as it was published. Tensors come back as CPU tensors.
        version: Its version. Pass it as `newer_than` to fetch only a newer value.
    """

    value: Any
    version: int


@dataclass(frozen=True, kw_only=True)
class BufferInfo:
    """A buffer's state at one instant, from `Buffer.info` or `Client.buffers`.

    Attributes:
        name: The buffer's name.
        size: How many items it holds.
        capacity: How many items it can hold.
        config: Its current options, by their names in `Client.create_buffer`.
        schema: Its fields, as nested `Field` objects, or `None` if it has no schema yet.
        memory_bytes: An upper bound on the memory taken by the part of the capacity that has been
            used so far, including indexes.
        raw_bytes: The size that the items' values would have as plain arrays.
        stored_bytes: The size of the same values, with each distinct frame compressed and counted
            once. `max_bytes` limits this.
        compression_ratio: `raw_bytes` divided by `stored_bytes`.
        inserted: How many items have been stored.
        sampled: How many items have been sampled. Each real step of a window counts as one.
        evicted: How many items were removed to make room, or dropped by a full reservoir.
        deleted: How many items were removed by `delete` or `clear`.
        consumed: How many items were removed because they reached `max_times_sampled`.
        priority_updates: How many new priorities have been applied to items.
        stale_updates: How many updates were for items that were already gone.
        episodes: How many episodes have ended and still have all of their steps in the buffer.
        episodes_ended: How many episodes have ever ended.
        recent_returns: The undiscounted returns of the last 100 episodes that ended, including
            steps that have been evicted. A return is NaN if the buffer has no reward field, or if
            the sum is not finite.
        recent_lengths: The numbers of steps in the same episodes.
        created_at: When the buffer was created, in UTC.
        last_snapshot: The newest `Snapshot`, or `None` if there is none.
        waiting: Sentences that say which requests are waiting, and for what.
        problems: Sentences that describe any trouble with the buffer's files or its shards, and any
            call that worked but very likely did not do what was meant.
    """

    name: str
    size: int
    capacity: int
    config: dict[str, Any]
    schema: dict[str, Any] | None
    memory_bytes: int
    raw_bytes: int
    stored_bytes: int
    compression_ratio: float
    inserted: int
    sampled: int
    evicted: int
    deleted: int
    consumed: int
    priority_updates: int
    stale_updates: int
    episodes: int
    episodes_ended: int
    recent_returns: list[float]
    recent_lengths: list[int]
    created_at: datetime
    last_snapshot: Snapshot | None
    waiting: list[str]
    problems: list[str]


def update_result(reply: messages.Applied) -> UpdateResult:
    return UpdateResult(applied=reply.applied, stale=reply.stale)


def snapshot_of(entry: messages.SnapshotEntry) -> Snapshot:
    return Snapshot(
        name=entry.name,
        reason=entry.reason,
        created_at=datetime.fromtimestamp(entry.created_at, UTC),
        file_bytes=entry.file_bytes,
    )


def info_of(info: messages.Info) -> BufferInfo:
    values = {name: getattr(info, name) for name in BufferInfo.__dataclass_fields__}
    values.update(
        schema=None if info.schema is None else Schema.from_specs(info.schema).tree(),
        recent_returns=[math.nan if total is None else total for total in info.recent_returns],
        created_at=datetime.fromtimestamp(info.created_at, UTC),
        last_snapshot=None if info.last_snapshot is None else snapshot_of(info.last_snapshot),
    )
    return BufferInfo(**values)

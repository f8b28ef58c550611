"""What calls return, other than batches."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from .protocol import messages
from .protocol.data.schema import Schema


@dataclass(frozen=True, kw_only=True)
class UpdateResult:
    """How many of the ids were changed, and how many were gone or never given."""

    applied: int
    stale: int


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A saved instant of a buffer. Retention never removes those whose `reason` is "manual"."""

    name: str
    reason: str
    created_at: datetime
    file_bytes: int


@dataclass(frozen=True, kw_only=True)
class Published:
    """A published tree of arrays."""

    value: Any
    version: int


@dataclass(frozen=True, kw_only=True)
class BufferInfo:
    """A buffer's state at one instant. docs/sdk.md explains each attribute."""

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

"""What calls return, other than batches."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, get_args

from .protocol import members, messages, rollouts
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
        name: The name to pass to `Buffer.restore` or `Buffer.delete_snapshot`.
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
class Drop:
    """A group, or a single item, that a buffer has dropped, as `Buffer.dropped` lists it.

    Attributes:
        number: Later drops have higher numbers. Pass it as `after` to list only those.
        key: The group's value in the field `group_by`. Without groups, the item's id.
        reason: `"stale"` for a version below `min_version`, `"timeout"` for a group that was not
            ready within `group_timeout`, `"equal"` for `drop_if_equal`, or `"undeliverable"` for
            `max_deliveries`.
    """

    number: int
    key: int | str
    reason: messages.DropReason


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """A shard that `Buffer.replace_shard` has replaced, and what was lost with it.

    Attributes:
        old_url: Where the old shard was.
        new_url: Where the empty shard was made.
        lost_items: How many items the old shard held when a client last saw it. `None` if no client
            has told.
        last_seen: When that was, in UTC and by the old shard's clock, or `None`.
    """

    old_url: str
    new_url: str
    lost_items: int | None
    last_seen: datetime | None


@dataclass(frozen=True, kw_only=True)
class BufferInfo:
    """A buffer's state at one instant, from `Buffer.info` or `Client.buffers`.

    In a buffer without `group_by`, each item counts as a full group.

    Attributes:
        name: The buffer's name.
        size: How many items it holds.
        capacity: How many items it can hold.
        config: Its current options, by their names in `Client.create_buffer`.
        schema: Its fields, as nested `Field` objects, or `None` if it has no schema yet.
        memory_bytes: An upper bound on the memory taken by the part of the capacity that has been
            used so far, including indexes.
        disk_bytes: The size of its files in the data folder: snapshots, the journal, and with
            `storage="disk"` its values.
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
        dropped: How many drops there have been for each of the four reasons that `Drop` lists.
        dropped_items: How many items those drops removed.
        open_groups: How many groups still lack members.
        unscored_groups: How many full groups still lack a late field.
        ready_groups: How many groups are full and filled, and neither leased nor fixed in a step.
        missing: For each late field, by its dotted name, how many items lack it.
        reserved_slots: How much of the capacity the open groups hold for their other members.
        leases: How many batches from `take` are neither acked nor released yet.
        leased_items: How many items those batches hold.
        fixed_steps: How many steps `take_step` has fixed that are not committed yet.
        fixed_items: How many items those steps hold.
        committed_step: The newest step that was committed, or `None`.
        version_range: The lowest and the highest version of the items. It is `None` without items
            or a version field, and in a buffer that uses no groups, late fields, `min_version`,
            leases or steps.
        version_counts: How many items have each of those versions. It is empty if there are very
            many versions or items.
        replacements: A `Replacement` for each shard that has been replaced.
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
    dropped: dict[str, int]
    dropped_items: int
    open_groups: int
    unscored_groups: int
    ready_groups: int
    missing: dict[str, int]
    reserved_slots: int
    leases: int
    leased_items: int
    fixed_steps: int
    fixed_items: int
    committed_step: int | None
    version_range: tuple[int, int] | None
    version_counts: dict[int, int]
    disk_bytes: int
    replacements: list[Replacement]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle has no counts of drops and rollouts, disk use or replacements.
        plain = _drop_counts({}, 0) | _rollout_counts(plain_rollouts(state["size"]))
        vars(self).update(plain | {"disk_bytes": 0, "replacements": []} | state)


def update_result(reply: messages.Applied) -> UpdateResult:
    return UpdateResult(applied=reply.applied, stale=reply.stale)


def snapshot_of(entry: messages.SnapshotEntry) -> Snapshot:
    return Snapshot(
        name=entry.name,
        reason=entry.reason,
        created_at=datetime.fromtimestamp(entry.created_at, UTC),
        file_bytes=entry.file_bytes,
    )


def replacement_of(replacement: members.Replacement) -> Replacement:
    seen = replacement.last_seen
    return Replacement(
        old_url=replacement.old_url,
        new_url=replacement.new_url,
        lost_items=replacement.lost_items,
        last_seen=None if seen is None else datetime.fromtimestamp(seen, UTC),
    )


def drops_of(reply: rollouts.Drops) -> list[Drop]:
    return [Drop(number=drop.number, key=drop.key, reason=drop.reason) for drop in reply.drops]


def plain_rollouts(size: int) -> messages.RolloutInfo:
    """What it means that a buffer of this size reports none."""
    return messages.RolloutInfo(0, 0, size, {}, 0, 0, 0, 0, 0, None, None)


def _drop_counts(by_reason: dict[str, int], items: int) -> dict[str, Any]:
    every_reason = dict.fromkeys(get_args(messages.DropReason), 0) | by_reason
    return {"dropped": every_reason, "dropped_items": items}


def _rollout_counts(counts: messages.RolloutInfo) -> dict[str, Any]:
    versions = counts.versions
    return {
        "open_groups": counts.open_groups,
        "unscored_groups": counts.unscored_groups,
        "ready_groups": counts.ready_groups,
        "missing": counts.missing,
        "reserved_slots": counts.reserved,
        "leases": counts.leases,
        "leased_items": counts.leased_items,
        "fixed_steps": counts.steps,
        "fixed_items": counts.step_items,
        "committed_step": counts.committed_step,
        "version_range": None if versions is None else (versions.lowest, versions.highest),
        "version_counts": {} if versions is None else dict(versions.counts),
    }


def info_of(info: messages.Info) -> BufferInfo:
    values = _drop_counts(info.dropped, info.dropped_items)
    values |= _rollout_counts(info.rollouts or plain_rollouts(info.size))
    for name in BufferInfo.__dataclass_fields__.keys() - values.keys():
        values[name] = getattr(info, name)
    values.update(
        schema=None if info.schema is None else Schema.from_specs(info.schema).tree(),
        recent_returns=[math.nan if total is None else total for total in info.recent_returns],
        created_at=datetime.fromtimestamp(info.created_at, UTC),
        last_snapshot=None if info.last_snapshot is None else snapshot_of(info.last_snapshot),
        replacements=[replacement_of(replacement) for replacement in info.replacements],
    )
    return BufferInfo(**values)

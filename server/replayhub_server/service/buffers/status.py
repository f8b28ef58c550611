"""A buffer's state, for people: in brief, and in full."""

from ...core.buffer import Buffer
from ...core.config import Config
from ...monitoring import priorities
from ...monitoring.activity import clock
from ...monitoring.reports import BufferSummary, Detail, RolloutSummary, Saving, Span
from .info import describe_buffer
from .lifecycle import BufferLifecycle
from .status_line import status_line

_LISTED_WRITERS = 200
# Finding the versions takes a pass over the items, and every buffer is summarized each second.
_MOST_SCANNED = 1 << 18


def summarize(lifecycle: BufferLifecycle) -> BufferSummary:
    service, config = lifecycle.service, lifecycle.meta.config if lifecycle.meta else None
    buffer, activity = service.loaded, service.activity
    line, writers = status_line(lifecycle), activity.writers.by_state(clock())
    return BufferSummary(
        service.name,
        _kind(config) if config else "",
        buffer.size if buffer else 0,
        config.capacity if config else 0,
        buffer.contents.memory_bytes if buffer else 0,
        *activity.rates(),
        smoothed_return=activity.smoothed_return,
        writers=len(writers["active"]) + len(writers["waiting"]),
        state=line.state,
        sentence=line.sentence,
        loaded=buffer is not None,
        rollouts=_rollouts(buffer) if buffer else None,
        disk_bytes=lifecycle.snapshotter.disk_bytes,
        contents_since=activity.contents_since,
        warnings=line.warnings,
        item=line.item,
        quiet_writers=len(writers["quiet"]),
        shards=len(config.shard.urls) if config and config.shard else 0,
        max_bytes_share=_max_bytes_share(buffer) if buffer else None,
    )


def _max_bytes_share(buffer: Buffer) -> float | None:
    most = buffer.config.max_bytes
    return buffer.contents.stored_bytes / most if most else None


def _rollouts(buffer: Buffer) -> RolloutSummary | None:
    if (info := buffer.rollout_info(versions=buffer.size <= _MOST_SCANNED)) is None:
        return None
    return RolloutSummary(
        grouped=buffer.config.group_by is not None,
        open=info.open_groups,
        unscored=info.unscored_groups,
        ready=info.ready_groups,
        leases=info.leases,
        steps=info.steps,
        dropped=buffer.counters.drops(),
        lowest_version=info.versions.lowest if info.versions else None,
        highest_version=info.versions.highest if info.versions else None,
    )


def _kind(config: Config) -> str:
    shard = config.shard
    return config.kind + (f", shard {shard.number} of {len(shard.urls)}" if shard else "")


def detail(lifecycle: BufferLifecycle, span: Span, snapshot_interval: float) -> Detail:
    service, activity, now = lifecycle.service, lifecycle.service.activity, clock()
    timed = lifecycle.meta is not None and lifecycle.meta.config.durability != "none"
    members = lifecycle.membership.current() if lifecycle.membership else []
    return Detail(
        now=now,
        summary=summarize(lifecycle),
        info=describe_buffer(lifecycle),
        history=activity.history(span),
        returns=activity.returns(span),
        priorities=priorities.report(service.loaded.contents) if service.loaded else None,
        ages=activity.age_tracker.report(),
        writers=activity.writers.report(now, _LISTED_WRITERS),
        writer_count=len(activity.writers),
        saving=Saving(
            lifecycle.snapshotter.at_risk(),
            lifecycle.snapshotter.progress,
            (timed and snapshot_interval) or None,
        ),
        began_at=activity.began_at,
        origin=activity.origin,
        shard_urls=[member.url for member in members],
    )

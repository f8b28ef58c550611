"""A buffer's state, for people: in one line, and in full."""

import math

from ...core.buffer import Buffer
from ...core.config import Config
from ...monitoring import priorities
from ...monitoring.activity import clock
from ...monitoring.reports import BufferSummary, Detail, RolloutSummary, Saving, Span, State
from ...monitoring.words import duration
from .buffer_service import BufferService
from .info import describe_buffer
from .lifecycle import BufferLifecycle
from .waits import who_waits

# Who has been silent for longer than this has stopped.
QUIET_SECONDS = 10
_LISTED_WRITERS = 200
# Finding the versions takes a pass over the items, and every buffer is summarized each second.
_MOST_SCANNED = 1 << 18


def summarize(lifecycle: BufferLifecycle) -> BufferSummary:
    service, config = lifecycle.service, lifecycle.meta.config if lifecycle.meta else None
    buffer, activity = service.loaded, service.activity
    state, sentence = _state(lifecycle)
    return BufferSummary(
        service.name,
        _kind(config) if config else "",
        buffer.size if buffer else 0,
        config.capacity if config else 0,
        buffer.contents.memory_bytes if buffer else 0,
        *activity.rates(),
        smoothed_return=activity.smoothed_return,
        writers=activity.writers.active(clock()),
        state=state,
        sentence=sentence,
        loaded=buffer is not None,
        rollouts=_rollouts(buffer) if buffer else None,
        disk_bytes=lifecycle.snapshotter.disk_bytes,
        contents_since=activity.contents_since,
    )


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
    )


def _state(lifecycle: BufferLifecycle) -> tuple[State, str]:
    service = lifecycle.service
    if service.pause:
        return "waiting", f"Every call waits, because {service.pause.reason}."
    if fault := service.journal.failure if service.loaded else str(service.fault):
        return "problem", f"{fault[0].upper()}{fault[1:]}."
    if waits := who_waits(service):
        sentence = "; and ".join(waits)
        # It is the likely reason for the wait.
        if dropping := service.problem_log.drop_run.problem:
            sentence += f". Also, {dropping.sentence}"
        return "waiting", f"{sentence[0].upper()}{sentence[1:]}."
    if faults := lifecycle.faults():
        return "problem", f"Nobody is waiting, but {faults[0]}."
    state, sentence = _traffic(service)
    if suspect := service.problem_log.current(service.buffer):
        first = suspect[0].sentence
        return "problem", f"{sentence} But {first}{'' if first.endswith('?') else '.'}"
    return state, sentence


def _traffic(service: BufferService) -> tuple[State, str]:
    activity, now = service.activity, clock()
    clauses, active = [], False
    for at, going, stopped in (
        (activity.stored_at, "items are arriving", "no item has arrived"),
        (activity.sampled_at, "batches are being drawn", "no batch has been drawn"),
    ):
        if at is not None and now - at < QUIET_SECONDS:
            clauses.append(going)
            active = True
        elif at is not None:
            clauses.append(f"{stopped} for {duration(now - at)}")
        else:
            from_disk = service.buffer.counters.inserted > activity.stored
            clauses.append(f"{stopped} {'since the server started' if from_disk else 'yet'}")
    sentence = f"Nobody is waiting: {', and '.join(clauses)}"
    if not math.isfinite(activity.last_return or 0):
        return "problem", f"{sentence}, but the last episode's return is {activity.last_return}."
    return "active" if active else "idle", f"{sentence}."

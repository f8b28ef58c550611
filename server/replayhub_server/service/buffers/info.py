"""What `info()` reports."""

import time

import msgspec

from replayhub.protocol.data.schema import Schema
from replayhub.protocol.messages import Info, Shard

from ...core.change import Counters
from ...core.contents import Contents
from .lifecycle import BufferLifecycle
from .waits import waiting_requests


def schema_of(lifecycle: BufferLifecycle | None) -> Schema | None:
    if lifecycle is None:
        return None
    if buffer := lifecycle.service.loaded:
        return buffer.schema
    return lifecycle.meta.schema if lifecycle.meta else None


def list_problems(lifecycle: BufferLifecycle) -> list[str]:
    """The gravest first."""
    service, buffer, membership = lifecycle.service, lifecycle.service.loaded, lifecycle.membership
    fault = service.pause.reason if service.pause else None if buffer else str(service.fault)
    problems = [fault, *lifecycle.faults(), *lifecycle.problems, lifecycle.reshaper.problem]
    problems.append(membership.replaced if membership else None)
    if buffer:
        problems += [problem.sentence for problem in service.problem_log.current(buffer)]
    return [problem for problem in problems if problem]


def has_returns(contents: Contents) -> bool:
    """A return is added up as the steps are stored, when a late reward is not there yet."""
    reward = contents.roles.reward
    return reward is not None and reward not in contents.columns.layout.rollout_fields.late


def describe_buffer(lifecycle: BufferLifecycle) -> Info:
    """Works for a buffer that could not be loaded too: `problems` then says why."""
    service, meta, buffer = lifecycle.service, lifecycle.meta, lifecycle.service.loaded
    counters = buffer.counters if buffer else Counters()
    schema = schema_of(lifecycle)
    suspect = service.problem_log.current(buffer) if buffer else []
    membership = lifecycle.membership
    # A copy, since a call in a thread may add to it.
    recent = tuple(buffer.contents.episodes.recent) if buffer else ()
    raw, stored = (buffer.contents.raw_bytes, buffer.contents.stored_bytes) if buffer else (0, 0)
    part = meta.config.shard if meta else None
    return Info(
        name=service.name,
        size=buffer.size if buffer else 0,
        capacity=meta.config.capacity if meta else 0,
        config=meta.config.shown() if meta else {},
        schema=schema.specs() if schema else None,
        memory_bytes=buffer.contents.memory_bytes if buffer else 0,
        raw_bytes=raw,
        stored_bytes=stored,
        compression_ratio=raw / stored if stored else 1.0,
        inserted=counters.inserted,
        sampled=counters.sampled,
        evicted=counters.evicted,
        deleted=counters.deleted,
        consumed=counters.consumed,
        priority_updates=counters.priority_updates,
        stale_updates=counters.stale_updates,
        episodes=buffer.contents.episodes.whole.size if buffer else 0,
        episodes_ended=counters.episodes_ended,
        recent_returns=[episode.total_reward for episode in recent],
        recent_lengths=[episode.length for episode in recent],
        created_at=meta.created_at if meta else 0.0,
        loaded_saved_at=lifecycle.loaded_saved_at,
        last_snapshot=lifecycle.snapshotter.newest,
        waiting=waiting_requests(service),
        problems=list_problems(lifecycle),
        end_flags=list(buffer.contents.roles.flags) if buffer else [],
        shard=None if part is None else msgspec.convert(part, Shard, from_attributes=True),
        delivery=meta.config.delivery().traits if meta else None,
        sends_patches=True,
        suspect_calls=tuple(suspect),
        dropped=counters.drops(),
        dropped_items=counters.dropped_items,
        rollouts=buffer.rollout_info() if buffer else None,
        disk_bytes=lifecycle.snapshotter.disk_bytes,
        added_fields=tuple(added.path for added in buffer.contents.added) if buffer else (),
        members=membership.report(buffer) if membership else None,
        stand_alone=buffer.size - buffer.contents.episodes.links.in_streams if buffer else None,
        has_returns=has_returns(buffer.contents) if buffer and schema else None,
        now=time.time(),
    )

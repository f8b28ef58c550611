"""/metrics. Values are read at each scrape, so a deleted buffer leaves no series behind."""

import asyncio
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from operator import attrgetter

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from replayhub import __version__
from replayhub.protocol.messages import RolloutInfo

from ...monitoring.activity import clock
from ...service.buffers.lifecycle import BufferLifecycle
from ...service.hub import Hub
from ...service.waiting import WaitQueue
from ..traffic import BOUNDS, Traffic

router = APIRouter(tags=["management"])


def _held(name: str) -> Callable[[BufferLifecycle], float | None]:
    return lambda lifecycle: getattr(
        lifecycle.service.loaded and lifecycle.service.loaded.contents, name, None
    )


def _done(name: str) -> Callable[[BufferLifecycle], float | None]:
    return lambda lifecycle: attrgetter(name)(lifecycle.service.activity)


def _snapshot_age(lifecycle: BufferLifecycle) -> float | None:
    newest = lifecycle.snapshotter.newest
    return None if newest is None else max(time.time() - newest.created_at, 0)


def _healthy(lifecycle: BufferLifecycle) -> bool:
    service = lifecycle.service
    return bool(service.loaded or service.pause) and not lifecycle.faults()


# A value of None leaves the series out.
_PER_BUFFER: list[
    tuple[type[Gauge | Counter], str, str, Callable[[BufferLifecycle], float | None]]
] = [
    (
        Gauge,
        "items",
        "Items held.",
        lambda one: one.service.loaded.size if one.service.loaded else None,
    ),
    (
        Gauge,
        "capacity_items",
        "The most items.",
        lambda one: one.meta.config.capacity if one.meta else None,
    ),
    (Gauge, "memory_bytes", "Memory taken, with indexes.", _held("memory_bytes")),
    (Gauge, "stored_bytes", "Values held, as stored.", _held("stored_bytes")),
    (Gauge, "raw_bytes", "Values held, as plain arrays.", _held("raw_bytes")),
    (Gauge, "disk_bytes", "Its files in the data folder.", lambda one: one.snapshotter.disk_bytes),
    (Gauge, "healthy", "0 if it cannot be loaded, read or saved.", _healthy),
    (Gauge, "snapshot_age_seconds", "The age of the newest snapshot.", _snapshot_age),
    (Gauge, "writers", "Active writers.", lambda one: one.service.activity.writers.active(clock())),
    (Gauge, "episode_return", "The smoothed return of episodes.", _done("smoothed_return")),
    (Counter, "stored_items", "Items stored.", _done("stores.total")),
    (Counter, "sampled_items", "Items sampled.", _done("samples.total")),
    (Counter, "evicted_items", "Items evicted.", _done("evicted")),
    (Counter, "episodes", "Episodes ended.", _done("episodes")),
    (Counter, "priority_updates", "Priorities set.", _done("priority_updates")),
    (Counter, "stale_updates", "Updates of items that were gone.", _done("stale_updates")),
]

# For each name, its description and its labels other than the buffer.
_ROLLOUT_GAUGES = {
    "groups": ("Groups that are open, unscored or ready.", "state"),
    "missing_items": ("Items that lack a late field.", "field"),
    "leases": ("Leases that have not ended.",),
    "leased_items": ("Items that leases hold.",),
    "uncommitted_steps": ("Steps that are fixed and not committed.",),
    "uncommitted_items": ("Items that uncommitted steps hold.",),
    "committed_step": ("The newest committed step.",),
    "lowest_version": ("The lowest version of an item.",),
    "highest_version": ("The highest version of an item.",),
}


def _rollout_values(info: RolloutInfo) -> Iterator[tuple[str, list[str], int]]:
    yield "groups", ["open"], info.open_groups
    yield "groups", ["unscored"], info.unscored_groups
    yield "groups", ["ready"], info.ready_groups
    for field, count in info.missing.items():
        yield "missing_items", [field], count
    yield "leases", [], info.leases
    yield "leased_items", [], info.leased_items
    yield "uncommitted_steps", [], info.steps
    yield "uncommitted_items", [], info.step_items
    if info.committed_step is not None:
        yield "committed_step", [], info.committed_step
    if info.versions:
        yield "lowest_version", [], info.versions.lowest
        yield "highest_version", [], info.versions.highest


class _Collector(Collector):
    def __init__(self, hub: Hub, traffic: Traffic) -> None:
        self._hub, self._traffic = hub, traffic

    def collect(self) -> Iterator[Metric]:
        hub = self._hub
        build = Gauge("replayhub_build_info", "The server's version.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build
        yield Gauge("replayhub_memory_limit_bytes", "--max-memory.", hub.budget.limit)
        yield Gauge(
            "replayhub_memory_reserved_bytes", "What is reserved of it.", hub.budget.reserved
        )
        for kind, name, about, read in _PER_BUFFER:
            family = kind(f"replayhub_{name}", about, labels=["buffer"])
            for buffer, lifecycle in hub.lifecycles.items():
                if (value := read(lifecycle)) is not None:
                    family.add_metric([buffer], value)
            yield family
        rollouts = yield from self._rollouts()
        yield from self._waits(rollouts)
        yield from self._requests()

    def _rollouts(self) -> Generator[Metric, None, set[str]]:
        """Returns the names of the buffers that have these series."""
        gauges = {
            name: Gauge(f"replayhub_{name}", about, labels=["buffer", *labels])
            for name, (about, *labels) in _ROLLOUT_GAUGES.items()
        }
        drops = Counter("replayhub_drops", "Groups dropped.", labels=["buffer", "reason"])
        items = Counter("replayhub_dropped_items", "Items dropped.", labels=["buffer"])
        found = set()
        for buffer, lifecycle in self._hub.lifecycles.items():
            loaded, activity = lifecycle.service.loaded, lifecycle.service.activity
            info = loaded.rollout_info() if loaded else None
            for name, labels, value in _rollout_values(info) if info else ():
                gauges[name].add_metric([buffer, *labels], value)
            # A restore can take the gauges away, but not what has been counted.
            if info or activity.dropped_items:
                found.add(buffer)
                items.add_metric([buffer], activity.dropped_items)
                for reason, count in activity.drops.items():
                    drops.add_metric([buffer, reason], count)
        yield from (*gauges.values(), drops, items)
        return found

    def _waits(self, with_rollouts: set[str]) -> Iterator[Metric]:
        labels, now = ["buffer", "call"], clock()
        waiting = Gauge("replayhub_waiting_requests", "Requests that wait now.", labels=labels)
        waited = Counter("replayhub_wait_seconds", "Time that requests have waited.", labels=labels)
        for buffer, lifecycle in self._hub.lifecycles.items():
            service = lifecycle.service
            sides: dict[str, tuple[WaitQueue, ...]] = {
                "sample": (service.samples, service.shard_waits),
                "store": (service.stores, service.shard_stores),
            }
            if buffer in with_rollouts:
                sides |= {"take_step": (service.steps,), "take_missing": (service.late,)}
            for call, queues in sides.items():
                waiting.add_metric([buffer, call], sum(len(queue.waiters) for queue in queues))
                waited.add_metric([buffer, call], sum(queue.waited(now) for queue in queues))
        yield from (waiting, waited)

    def _requests(self) -> Iterator[Metric]:
        traffic, bounds = self._traffic, [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
        about = "The time until a reply is ready, waiting included."
        latency = Histogram("replayhub_request_duration_seconds", about, labels=["route"])
        errors = Counter("replayhub_errors", "Requests that failed.", labels=["route", "code"])
        for route, seen in traffic.latency.items():
            buckets = list(zip(bounds, itertools.accumulate(seen.counts), strict=True))
            latency.add_metric([route], buckets, seen.seconds)
        for labels, count in traffic.errors.items():
            errors.add_metric(labels, count)
        yield from (latency, errors)


class _Read(Collector):
    """Values that have been read, which a thread may encode."""

    def __init__(self) -> None:
        self.families: list[Metric] = []

    def collect(self) -> Iterator[Metric]:
        return iter(self.families)


def registry_of(hub: Hub, traffic: Traffic) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(hub, traffic))
    ProcessCollector(registry=registry)
    return registry


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """For Prometheus."""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    # With a thousand buffers, all of it takes some tenths of a second.
    read = _Read()
    for family in request.app.state.metrics.collect():
        read.families.append(family)
        await asyncio.sleep(0)
    text = await asyncio.to_thread(encode, read)
    return Response(text, headers={"content-type": content_type})

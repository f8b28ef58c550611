"""/metrics. Values are read at each scrape, so a deleted buffer leaves no series behind."""

import itertools
import time
from collections.abc import Callable, Iterator

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from replayhub import __version__

from ...monitoring.activity import clock
from ...monitoring.traffic import BOUNDS
from ...service.buffers.lifecycle import BufferLifecycle
from ...service.hub import Hub

router = APIRouter(tags=["management"])


def _held(name: str) -> Callable[[BufferLifecycle], float | None]:
    return lambda keeper: getattr(
        keeper.hosted.loaded and keeper.hosted.loaded.contents, name, None
    )


def _done(name: str) -> Callable[[BufferLifecycle], float | None]:
    return lambda keeper: getattr(keeper.hosted.activity, name)


def _snapshot_age(keeper: BufferLifecycle) -> float | None:
    newest = keeper.snapshotter.newest
    return None if newest is None else max(time.time() - newest.created_at, 0)


def _healthy(keeper: BufferLifecycle) -> bool:
    hosted = keeper.hosted
    return bool(hosted.loaded or hosted.pause) and not (
        hosted.journal.failure or keeper.snapshotter.problem
    )


# A value of None leaves the series out.
_PER_BUFFER: list[
    tuple[type[Gauge | Counter], str, str, Callable[[BufferLifecycle], float | None]]
] = [
    (Gauge, "items", "Items held.", lambda k: k.hosted.loaded.size if k.hosted.loaded else None),
    (
        Gauge,
        "capacity_items",
        "The most items.",
        lambda k: k.meta.config.capacity if k.meta else None,
    ),
    (Gauge, "memory_bytes", "Memory taken, with indexes.", _held("memory_bytes")),
    (Gauge, "stored_bytes", "Values held, as stored.", _held("stored_bytes")),
    (Gauge, "raw_bytes", "Values held, as plain arrays.", _held("raw_bytes")),
    (Gauge, "healthy", "0 if it cannot be loaded or saved.", _healthy),
    (Gauge, "snapshot_age_seconds", "The age of the newest snapshot.", _snapshot_age),
    (Gauge, "writers", "Active writers.", lambda k: k.hosted.activity.writers.active(clock())),
    (Gauge, "episode_return", "The smoothed return of episodes.", _done("smoothed_return")),
    (Counter, "stored_items", "Items stored.", _done("stored")),
    (Counter, "sampled_items", "Items sampled.", _done("sampled")),
    (Counter, "evicted_items", "Items evicted.", _done("evicted")),
    (Counter, "episodes", "Episodes ended.", _done("episodes")),
    (Counter, "priority_updates", "Priorities set.", _done("priority_updates")),
    (Counter, "stale_updates", "Updates of items that were gone.", _done("stale_updates")),
]


class _Collector(Collector):
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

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
            for buffer, keeper in hub.keepers.items():
                if (value := read(keeper)) is not None:
                    family.add_metric([buffer], value)
            yield family
        yield from self._waits()
        yield from self._requests()

    def _waits(self) -> Iterator[Metric]:
        labels, now = ["buffer", "call"], clock()
        waiting = Gauge("replayhub_waiting_requests", "Requests that wait now.", labels=labels)
        waited = Counter("replayhub_wait_seconds", "Time that requests have waited.", labels=labels)
        for buffer, keeper in self._hub.keepers.items():
            hosted = keeper.hosted
            sides = {"sample": (hosted.samples, hosted.awaiting), "store": (hosted.stores,)}
            for call, lines in sides.items():
                waiting.add_metric([buffer, call], sum(len(line.waiters) for line in lines))
                waited.add_metric([buffer, call], sum(line.waited(now) for line in lines))
        yield from (waiting, waited)

    def _requests(self) -> Iterator[Metric]:
        traffic, bounds = self._hub.traffic, [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
        about = "The time until a reply is ready, waiting included."
        latency = Histogram("replayhub_request_duration_seconds", about, labels=["route"])
        errors = Counter("replayhub_errors", "Requests that failed.", labels=["route", "code"])
        for route, seen in traffic.latency.items():
            buckets = list(zip(bounds, itertools.accumulate(seen.counts), strict=True))
            latency.add_metric([route], buckets, seen.seconds)
        for labels, count in traffic.errors.items():
            errors.add_metric(labels, count)
        yield from (latency, errors)


def registry_of(hub: Hub) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(hub))
    ProcessCollector(registry=registry)
    return registry


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """For Prometheus."""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(request.app.state.metrics), headers={"content-type": content_type})

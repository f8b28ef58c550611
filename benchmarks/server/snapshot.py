"""What a snapshot of a 2 GB buffer costs the requests that go on meanwhile."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

import replayhub
from machinery.common import ITEM_BYTES, check, items, private_server, report

PAYLOAD = 2_000_000_000
PIXELS = 2 * 4 * 84 * 84


def load(
    buffer: replayhub.Buffer,
    server: psutil.Process,
    columns: dict[str, Any],
    done: Callable[[], bool],
) -> tuple[float, int]:
    """Store, sample and update without pause. Returns the longest call and the most memory."""
    n, longest, memory = len(columns["reward"]), 0.0, 0
    while not done():
        times = [time.perf_counter()]
        buffer.extend(columns)
        times.append(time.perf_counter())
        batch = buffer.sample(n)
        times.append(time.perf_counter())
        buffer.update_priorities(batch.ids, np.ones(n))
        times.append(time.perf_counter())
        check(batch, n)
        longest, memory = max(longest, *np.diff(times)), max(memory, server.memory_info().rss)
    return longest, memory


def measure(extra_bytes: int, n: int, **options: Any) -> bool:
    def columns(count: int) -> dict[str, Any]:
        pixels = {"pixels": np.ones((count, extra_bytes), np.uint8)} if extra_bytes else {}
        return items(0, count) | pixels

    capacity = PAYLOAD // (ITEM_BYTES + extra_bytes)
    print(f"  {capacity:,} items of {ITEM_BYTES + extra_bytes:,} bytes, batches of {n}, {options}")
    with (
        TemporaryDirectory() as data,
        private_server(data_dir=data) as (client, server),
        ThreadPoolExecutor(1) as pool,
    ):
        buffer = client.create_buffer("big", kind="prioritized", capacity=capacity, **options)
        block = columns(capacity // 500 + 1)
        for _ in range(500):
            buffer.extend(block)
        calm_until = time.monotonic() + 5
        calm, before = load(buffer, server, columns(n), lambda: time.monotonic() > calm_until)
        started = time.monotonic()
        saving = pool.submit(buffer.snapshot)
        longest, peak = load(buffer, server, columns(n), saving.done)
        elapsed = time.monotonic() - started
        if saving.result().file_bytes < 0.99 * PAYLOAD:
            raise AssertionError("the snapshot is smaller than the buffer")
        # Or the server would save it again as it stops.
        client.delete_buffer("big")
    return all(
        [
            report("  snapshot, seconds", elapsed),
            report("  longest call without a snapshot, ms", calm * 1000),
            report("  longest call during the snapshot, ms", longest * 1000, most=100),
            report("  memory growth, %", (peak / before - 1) * 100, most=10),
        ]
    )


def run() -> bool:
    return all(
        [
            measure(0, 256),
            measure(PIXELS, 32, eviction="random"),
            measure(0, 256, durability="journal"),
        ]
    )

"""How fast a buffer in use is copied, and what that costs its server and its other clients."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from machinery.common import ITEM_BYTES, items, private_server, report
from server.snapshot import PIXELS, load

PAYLOAD = 500_000_000


def measure(extra_bytes: int, n: int, **options: Any) -> bool:
    def columns(count: int) -> dict[str, Any]:
        pixels = {"pixels": np.ones((count, extra_bytes), np.uint8)} if extra_bytes else {}
        return items(0, count) | pixels

    capacity = PAYLOAD // (ITEM_BYTES + extra_bytes)
    print(f"  {capacity:,} items of {ITEM_BYTES + extra_bytes:,} bytes, batches of {n}, {options}")
    with (
        private_server() as (client, server),
        private_server() as (target, _),
        ThreadPoolExecutor(1) as pool,
    ):
        buffer = client.create_buffer("big", kind="prioritized", capacity=capacity, **options)
        block = columns(capacity // 500 + 1)
        for _ in range(500):
            buffer.extend(block)
        started = time.monotonic()
        buffer.copy_to(target)
        quiet = time.monotonic() - started
        target.delete_buffer("big")

        calm_until = time.monotonic() + 3
        calm, before = load(buffer, server, columns(n), lambda: time.monotonic() > calm_until)
        started, inserted = time.monotonic(), buffer.info().inserted
        copying = pool.submit(buffer.copy_to, target)
        longest, peak = load(buffer, server, columns(n), copying.done)
        busy, inserted = time.monotonic() - started, buffer.info().inserted - inserted
        if len(copying.result()) != capacity:
            raise AssertionError("the copy lacks items")
    return all(
        [
            report("  copy at rest, seconds", quiet),
            report("  copy in use, seconds", busy),
            report("  stored meanwhile, % of capacity", inserted / capacity * 100),
            report("  longest call without a copy, ms", calm * 1000),
            report("  longest call during the copy, ms", longest * 1000),
            report("  the source's memory growth, MB", (peak - before) / 1e6),
        ]
    )


def run() -> bool:
    return all(
        [
            measure(0, 256),
            measure(0, 256, eviction="random"),
            measure(PIXELS, 32, eviction="random"),
        ]
    )

"""A learner step (sample 256, update 256 priorities) on one million items, beside cpprb."""

import functools
import time
from collections.abc import Callable

import cpprb
import numpy as np

import replayhub
from common import ITEM_BYTES, alternate, check, items, private_server, ratio, report

CAPACITY = 1_000_000
BATCH = 256
STEPS = 600
PRIORITIES = np.random.default_rng(0).random((STEPS, BATCH)) + 0.01


def through_batches(buffer: replayhub.Buffer) -> None:
    with buffer.batches(BATCH, beta=0.4) as batches:
        for priorities, batch in zip(PRIORITIES, batches, strict=False):
            check(batch, BATCH)
            batches.update_priorities(batch.ids, priorities)


def through_plain_calls(buffer: replayhub.Buffer) -> None:
    for priorities in PRIORITIES:
        batch = buffer.sample(BATCH, beta=0.4)
        check(batch, BATCH)
        buffer.update_priorities(batch.ids, priorities)


def in_process(peer: cpprb.PrioritizedReplayBuffer) -> None:
    for priorities in PRIORITIES:
        batch = peer.sample(BATCH, beta=0.4)
        check(batch, BATCH)
        peer.update_priorities(batch["indexes"], priorities)


def rate(steps: Callable[..., None], buffer: object) -> float:
    started = time.perf_counter()
    steps(buffer)
    return STEPS / (time.perf_counter() - started)


def run() -> bool:
    fields = {
        name: {"shape": column.shape[1:] or 1, "dtype": column.dtype}
        for name, column in items(0, 1).items()
    }
    peer = cpprb.PrioritizedReplayBuffer(CAPACITY, fields, alpha=0.6, eps=1e-6)
    with private_server() as (client, server):
        empty = server.memory_info().rss
        buffer = client.create_buffer("learner", kind="prioritized", capacity=CAPACITY)
        # Past the capacity, so that eviction's memory is counted too.
        for start in range(0, CAPACITY + 50_000, 10_000):
            columns = items(start, start + 10_000)
            buffer.extend(columns)
            peer.add(**columns)
        print("  steps a second: median (least to most)")
        ours, plain, theirs = alternate(
            {
                "batches()": functools.partial(rate, through_batches, buffer),
                "sample() and update_priorities()": functools.partial(
                    rate, through_plain_calls, buffer
                ),
                "cpprb in the learner's process": functools.partial(rate, in_process, peer),
            }
        ).values()
        overhead = (server.memory_info().rss - empty) / CAPACITY - ITEM_BYTES
        if buffer.info().priority_updates % (STEPS * BATCH) or buffer.info().stale_updates:
            raise AssertionError("not every priority update arrived")
    return all(
        [
            report("batches() / cpprb", ratio(ours, theirs), least=0.5),
            report("plain calls / cpprb", ratio(plain, theirs)),
            report("server bytes per item beyond the payload", overhead, most=128),
        ]
    )

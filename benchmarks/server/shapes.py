"""Learner steps with n-step returns and windows, on 100,000 and on one million linked items."""

import functools
import time
from typing import Any

import numpy as np

import replayhub
from machinery.common import ITEM_BYTES, alternate, items, private_server, ratio, report

STEPS = 300
GAMMA = 0.99
SHAPES: dict[str, tuple[int, dict[str, Any]]] = {
    "256 single steps": (256, {}),
    "256 with n_step=3": (256, {"n_step": 3, "gamma": GAMMA}),
    "1,024 single steps": (1024, {}),
    "16 windows of 64": (16, {"sequence_length": 64}),
}


def fill(client: replayhub.Client, capacity: int) -> replayhub.Buffer:
    """Four streams take turns, so that an episode's steps are not neighbours in memory."""
    buffer = client.create_buffer(f"b{capacity}", kind="prioritized", capacity=capacity)
    with buffer.writer(num_envs=4) as writer:
        for start in range(0, capacity + 50_000, 10_000):
            columns = items(start, start + 10_000)
            writer.extend({k: v.reshape(-1, 4, *v.shape[1:]) for k, v in columns.items()})
    return buffer


def check(batch: replayhub.Batch, n: int) -> None:
    numbers = batch["obs"][..., 0]
    if batch.mask is not None:
        right = (np.diff(numbers) == 4).all()
    elif batch.discounts is not None:
        # The first of one to three rewards is the step's number.
        right = (batch["reward"] >= numbers).all() and batch.discounts.max() <= GAMMA
    else:
        right = np.array_equal(batch["reward"], numbers)
    if len(batch) != n or not right:
        raise AssertionError("a batch does not have the shape that was asked for")


def rate(buffer: replayhub.Buffer, n: int, options: dict[str, Any]) -> float:
    priorities = np.random.default_rng(0).random((STEPS, n)) + 0.01
    started = time.perf_counter()
    with buffer.batches(n, **options) as batches:
        for row, batch in zip(priorities, batches, strict=False):
            check(batch, n)
            batches.update_priorities(batch.ids, row)
    return STEPS / (time.perf_counter() - started)


def run() -> bool:
    with private_server() as (client, server):
        empty = server.memory_info().rss
        large = fill(client, 1_000_000)
        rate(large, *SHAPES["16 windows of 64"])
        overhead = (server.memory_info().rss - empty) / 1_000_000 - ITEM_BYTES
        buffers = {"1M": large, "100k": fill(client, 100_000)}
        print("  steps a second: median (least to most)")
        rates = alternate(
            {
                f"{shape}, {size}": functools.partial(rate, buffer, *arguments)
                for shape, arguments in SHAPES.items()
                for size, buffer in buffers.items()
            }
        )
    single, n_step, many, windows = (rates[f"{shape}, 1M"] for shape in SHAPES)
    _, n_step_small, _, windows_small = (rates[f"{shape}, 100k"] for shape in SHAPES)
    return all(
        [
            report("rate of n_step=3 / single steps", ratio(n_step, single), least=0.7),
            report("cost of 16 windows / 1,024 single steps", ratio(many, windows), most=1.5),
            report("cost of n_step=3 at 1M / at 100k", ratio(n_step_small, n_step), most=2),
            report("cost of windows at 1M / at 100k", ratio(windows_small, windows), most=2),
            report("server bytes per item beyond the payload", overhead, most=128),
        ]
    )

"""Atari steps with `frames`: 84x84, stacks of 4 in obs and next_obs, 56 kB as plain arrays."""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import replayhub
from machinery.atari import Play, play
from machinery.common import alternate, private_server, ratio, report

STEPS = 100_000
FRAMES = {"obs": 0, "next_obs": 0}
BATCH = 32


def write(buffer: replayhub.Buffer, steps: Play, start: int, stop: int) -> None:
    with buffer.writer() as writer:
        for item in steps.items(start, stop):
            writer.add(item)


def bytes_per_step(steps: Play, capacity: int, eviction: str) -> float:
    with private_server() as (client, server):
        empty = server.memory_info().rss
        buffer = client.create_buffer(
            "b", kind="prioritized", capacity=capacity, eviction=eviction, frames=FRAMES
        )
        write(buffer, steps, 0, steps.steps)
        grown = server.memory_info().rss - empty
        for _ in range(100):
            steps.check(buffer.sample(BATCH), BATCH)
        return grown / len(buffer)


def drift(steps: Play, eviction: str) -> float:
    """The server's growth after 20 times the capacity, against that after 5 times.

    The play comes round again after 5 times the capacity, when under 1% of it is still there.
    A smaller buffer would be lost among the megabytes that requests take.
    """
    with private_server() as (client, server):
        empty, grown = server.memory_info().rss, []
        buffer = client.create_buffer(
            "b", capacity=steps.steps // 5, eviction=eviction, frames=FRAMES
        )
        for _ in range(4):
            write(buffer, steps, 0, steps.steps)
            grown.append(server.memory_info().rss - empty)
        steps.check(buffer.sample(BATCH), BATCH)
        return grown[-1] / grown[0]


def noise_overhead() -> float:
    rng = np.random.default_rng(0)
    with private_server() as (client, server):
        empty = server.memory_info().rss
        buffer = client.create_buffer("b", capacity=STEPS, frames={"obs": None})
        for _ in range(STEPS // 100):
            buffer.extend({"obs": rng.integers(0, 256, (100, 84, 84), np.uint8)})
        return (server.memory_info().rss - empty) / (STEPS * 84 * 84)


def learning_rate(buffer: replayhub.Buffer, steps: Play) -> float:
    priorities = np.random.default_rng(0).random((200, BATCH)) + 0.01
    started = time.perf_counter()
    with buffer.batches(BATCH) as batches:
        for values, batch in zip(priorities, batches, strict=False):
            steps.check(batch, BATCH)
            batches.update_priorities(batch.ids, values)
    return len(priorities) / (time.perf_counter() - started)


def writing_rate(buffer: replayhub.Buffer, steps: Play, starts: Iterator[int]) -> float:
    start, before = next(starts), buffer.info().inserted
    items: list[Any] = list(steps.items(start, start + 3000))
    started = time.perf_counter()
    with buffer.writer() as writer:
        for item in items:
            writer.add(item)
    took = time.perf_counter() - started
    if buffer.info().inserted != before + len(items):
        raise AssertionError("not every item arrived")
    return len(items) / took


def rates(steps: Play) -> list[bool]:
    with private_server() as (client, _):
        buffers = {
            name: client.create_buffer(name, kind="prioritized", capacity=20_000, frames=frames)
            for name, frames in (("frames", FRAMES), ("plain", None))
        }
        for buffer in buffers.values():
            write(buffer, steps, 0, 20_000)
        print("  steps a second: median (least to most)")
        contenders = {}
        for name, buffer in buffers.items():
            starts = itertools.count(20_000, 3000)
            contenders[f"learner, {name}"] = functools.partial(learning_rate, buffer, steps)
            contenders[f"writer, {name}"] = functools.partial(writing_rate, buffer, steps, starts)
        learner, writer, plain_learner, plain_writer = alternate(contenders).values()
    return [
        report("learner with frames / without", ratio(learner, plain_learner), least=0.8),
        report("writer with frames / without", ratio(writer, plain_writer), least=0.7),
    ]


def run() -> bool:
    met = []
    for game, most in (("Pong", None), ("MsPacman", 700)):
        steps = play(game, STEPS)
        met.append(
            report(f"{game}: bytes a step", bytes_per_step(steps, STEPS, "oldest"), most=most)
        )
        scattered = bytes_per_step(steps, STEPS // 5, "random")
        report("  after 5 times the capacity, random eviction", scattered)
    for eviction in ("oldest", "random"):
        met.append(report(f"memory at 20x / at 5x, {eviction}", drift(steps, eviction), most=1.1))
    met.append(report("memory of noise / its raw size", noise_overhead(), most=1.05))
    return all(met + rates(steps))

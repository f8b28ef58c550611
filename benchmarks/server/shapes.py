"""Learner steps with returns, windows and offsets, on 100,000 and on one million linked items."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

import replayhub
from machinery import ours, work
from machinery.common import ITEM_BYTES, alternate, compare, items, private_server, report
from machinery.loops import Check, step_rate

SECONDS = 0.25
GAMMA = 0.99
STREAMS = 4
N_STEP, WINDOW, CHUNK = 3, 64, 16
# Every field has as many steps as in a window of `CHUNK`, and the two lists take two walks.
OFFSETS = {"obs": range(1 - CHUNK, 1)} | dict.fromkeys(
    ("next_obs", "action", "reward", "terminated"), range(CHUNK)
)


def check_n_step(batch: replayhub.Batch, n: int, thorough: bool = False) -> None:
    """A step's reward is its number, and its stream's next step has that number plus four."""
    first = batch["obs"][:, 0]
    sound = len(batch.discounts) == n and batch["action"][:, -1].tobytes() == first.tobytes()
    if sound and thorough:
        steps = (batch["next_obs"][:, -1].astype(int) - first.astype(int)) // STREAMS + 1
        ahead = np.arange(N_STEP)
        rewards = (first[:, None] + STREAMS * ahead) * GAMMA**ahead * (ahead < steps[:, None])
        sound = (
            # Only the end of an episode or of a stream cuts a return short.
            np.mean(steps == N_STEP) > 0.9
            and np.allclose(batch["reward"], rewards.sum(axis=1))
            and np.allclose(batch.discounts, GAMMA**steps * ~batch["terminated"])
        )
    if not sound:
        raise AssertionError("a batch has the wrong size, or wrong n-step returns")


def check_windows(
    batch: replayhub.Batch, n: int, thorough: bool = False, length: int = WINDOW
) -> None:
    numbers = batch["obs"][..., 0]
    sound = numbers.shape == (n, length) and (np.diff(numbers) == STREAMS).all()
    if not sound or (thorough and not np.array_equal(batch["reward"], numbers)):
        raise AssertionError("a batch has the wrong size, or steps that do not follow each other")


def check_offsets(batch: replayhub.Batch, n: int, thorough: bool = False) -> None:
    """Past an end the nearest step repeats, so the numbers rise exactly where the mask is true."""
    history, chunk = batch["obs"][..., 0], batch["reward"]
    sound = chunk.shape == (n, CHUNK) and history[:, -1].tobytes() == chunk[:, 0].tobytes()
    sound = sound and (np.diff(chunk) == STREAMS * batch.masks["reward"][:, 1:]).all()
    if sound and thorough:
        sound = (np.diff(history) == STREAMS * batch.masks["obs"][:, :-1]).all()
    if not sound:
        raise AssertionError("a batch has the wrong size, or steps at the wrong offsets")


class Shape(NamedTuple):
    n: int
    check: Check
    options: dict[str, Any]


# The options of examples/apex_dqn.py, whose beta changes at every step.
APE_X = {"beta": replayhub.linear(0.4, 1.0, steps=100_000), "timeout": None}
SHAPES = {
    "256 single steps": Shape(256, work.check, {}),
    "256 with n_step=3": Shape(256, check_n_step, {"n_step": N_STEP, "gamma": GAMMA, **APE_X}),
    "1,024 single steps": Shape(1024, work.check, {}),
    "16 windows of 64": Shape(16, check_windows, {"sequence_length": WINDOW}),
    "256 windows of 16": Shape(
        256, partial(check_windows, length=CHUNK), {"sequence_length": CHUNK}
    ),
    "256 with 16 offsets": Shape(256, check_offsets, {"offsets": OFFSETS}),
}


def fill(client: replayhub.Client, capacity: int) -> replayhub.Buffer:
    """The streams take turns, so that an episode's steps are not neighbours in memory."""
    buffer = client.create_buffer(f"b{capacity}", kind="prioritized", capacity=capacity)
    with buffer.writer(num_envs=STREAMS) as writer:
        for start in range(0, capacity + 50_000, 10_000):
            columns = items(start, start + 10_000)
            writer.extend({k: v.reshape(-1, STREAMS, *v.shape[1:]) for k, v in columns.items()})
    return buffer


def rate(buffer: replayhub.Buffer, shape: Shape) -> float:
    opener = partial(ours.through_batches, buffer, **shape.options)
    return step_rate(opener, shape.n, shape.check, SECONDS)


def rates(buffers: dict[str, replayhub.Buffer], names: list[str]) -> list[list[float]]:
    print("  steps a second: median (least to most)")
    contenders = {
        f"{name}, {size}": partial(rate, buffer, SHAPES[name])
        for size, buffer in buffers.items()
        for name in names
    }
    return list(alternate(contenders, rounds=13).values())


def run() -> bool:
    with private_server() as (client, server):
        empty = server.memory_info().rss
        buffers = {"1M": fill(client, 1_000_000), "100k": fill(client, 100_000)}
        # Windows come last: once a buffer has served them, every update also moves their tree.
        single, n_step, _, n_step_small = rates(buffers, list(SHAPES)[:2])
        many, windows, _, windows_small = rates(buffers, list(SHAPES)[2:4])
        stored = sum(map(len, buffers.values()))
        overhead = (server.memory_info().rss - empty) / stored - ITEM_BYTES
        # After the memory is read, since these windows have an index of their own.
        chunks, offsets = rates({"1M": buffers["1M"]}, list(SHAPES)[4:])
    return all(
        [
            compare("rate of n_step=3 / single steps", n_step, single, least=0.7),
            compare("cost of 16 windows / 1,024 single steps", many, windows, most=1.5),
            compare("cost of offsets / windows of equal size", chunks, offsets, most=1.5),
            compare("cost of n_step=3 at 1M / at 100k", n_step_small, n_step, most=2),
            compare("cost of windows at 1M / at 100k", windows_small, windows, most=2),
            report("server bytes per item beyond the payload", overhead, most=128),
        ]
    )

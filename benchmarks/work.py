"""The small items that most benchmarks store. Needs only NumPy, as Reverb's side uses it too."""

from collections.abc import Iterator
from typing import Any

import numpy as np

ITEM_BYTES = 165
Columns = dict[str, Any]


def items(start: int, stop: int) -> Columns:
    """165 bytes each. The reward and obs[0] hold the item's number, so a batch can be checked."""
    count = stop - start
    rng = np.random.default_rng(start)
    obs = rng.random((count, 17), np.float32)
    obs[:, 0] = reward = np.arange(start, stop, dtype=np.float32)
    return {
        "obs": obs,
        "next_obs": rng.random((count, 17), np.float32),
        "action": rng.random((count, 6), np.float32),
        "reward": reward,
        "terminated": rng.random(count) < 0.01,
    }


def check(batch: Any, n: int) -> None:
    reward = batch["reward"].reshape(-1)
    if len(reward) != n or not np.array_equal(batch["obs"][:, 0], reward):
        raise AssertionError("a batch has the wrong size, or mixes the fields of different items")


def chunks(count: int) -> Iterator[Columns]:
    for start in range(0, count, 10_000):
        yield items(start, min(start + 10_000, count))


def rows(columns: Columns) -> list[Columns]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

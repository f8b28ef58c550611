"""The small items that most benchmarks store. Needs only NumPy, as Reverb's side uses it too."""

from collections.abc import Iterator
from typing import Any

import numpy as np

ITEM_BYTES = 165
Columns = dict[str, Any]


def items(start: int, stop: int) -> Columns:
    """165 bytes each. Each array holds the item's number, so that a batch can be checked."""
    count = stop - start
    rng = np.random.default_rng(start)
    obs, next_obs, action = (rng.random((count, width), np.float32) for width in (17, 17, 6))
    reward = np.arange(start, stop, dtype=np.float32)
    obs[:, 0] = obs[:, -1] = next_obs[:, -1] = action[:, -1] = reward
    return {
        "obs": obs,
        "next_obs": next_obs,
        "action": action,
        "reward": reward,
        "terminated": rng.random(count) < 0.01,
    }


def check(batch: Any, n: int, thorough: bool = False) -> None:
    reward = batch["reward"].reshape(-1)
    # Not array_equal, which would take a twentieth of the fastest contender's step.
    sound = len(reward) == n and batch["obs"][:, 0].tobytes() == reward.tobytes()
    if sound and thorough:
        ends = batch["obs"][:, 16], batch["next_obs"][:, 16], batch["action"][:, 5]
        sound = len(batch["terminated"]) == n and all(np.array_equal(end, reward) for end in ends)
    if not sound:
        raise AssertionError("a batch has the wrong size, or mixes the fields of different items")


def chunks(count: int) -> Iterator[Columns]:
    for start in range(0, count, 10_000):
        yield items(start, min(start + 10_000, count))


def rows(columns: Columns) -> list[Columns]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

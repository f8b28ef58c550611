"""What the benchmarks share: the items, a server to measure, and the report."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil

import replayhub

ITEM_BYTES = 165
# Many short rounds, because a shared machine's speed drifts from one second to the next.
ROUNDS = 25


def items(start: int, stop: int) -> dict[str, Any]:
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


@contextlib.contextmanager
def private_server() -> Iterator[tuple[replayhub.Client, psutil.Process]]:
    before = set(psutil.Process().children())
    with replayhub.local() as client:
        (process,) = set(psutil.Process().children()) - before
        yield client, process


def alternate(contenders: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Run the contenders in turn, after a round of warm-up. Returns each round's rates."""
    rounds = [[measure() for measure in contenders.values()] for _ in range(ROUNDS + 1)]
    rates = dict(zip(contenders, map(list, zip(*rounds[1:], strict=True)), strict=True))
    for name, measured in rates.items():
        spread = f"({min(measured):,.0f} to {max(measured):,.0f})"
        print(f"  {name:<48}{statistics.median(measured):>9,.0f}  {spread}")
    return rates


def ratio(rates: list[float], others: list[float]) -> float:
    """The median over rounds, each compared within itself."""
    return statistics.median(rate / other for rate, other in zip(rates, others, strict=True))


def report(
    name: str, value: float, *, least: float | None = None, most: float | None = None
) -> bool:
    """Print a figure beside its target, and return whether it meets it."""
    met = (least is None or value >= least) and (most is None or value <= most)
    bound = f"at least {least:g}" if least is not None else f"at most {most:g}" if most else None
    print(
        f"  {name:<48}{value:>9.2f}" + (f"  {'met' if met else 'MISSED'}: {bound}" if bound else "")
    )
    return met

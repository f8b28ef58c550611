"""The CPU time of an export and an import, client and server together, at ten times the size."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

import replayhub
from machinery.common import report
from machinery.servers import cpu_seconds, private_server

GROWTH = 10
BLOCK = 100_000
# The steps in an episode, with 0 for stand-alone items; the smaller size; the formats.
CASES = {
    "stand-alone items": (0, 400_000, ("flat", "npz")),
    "episodes of 100 steps": (100, 400_000, ("flat", "npz")),
    "one episode": (10**9, 400_000, ("episodes", "minari")),
    # These formats spend their time on each episode's group.
    "episodes of 10 steps": (10, 500, ("episodes", "minari")),
}


def fill(buffer: replayhub.Buffer, count: int, length: int) -> None:
    """The items are small, so that copying their bytes hides nothing."""
    with buffer.writer() as writer:
        for start in range(0, count, BLOCK):
            x = np.arange(start, min(start + BLOCK, count), dtype=np.int32)
            columns = {"obs": x, "action": x, "reward": x, "next_obs": x + 1}
            if length:
                writer.extend(columns | {"terminated": (x + 1) % length == 0})
            else:
                buffer.extend(columns)


def measure(
    client: replayhub.Client,
    server: psutil.Process,
    count: int,
    length: int,
    formats: tuple[str, ...],
    rounds: int,
) -> Counter[str]:
    """The mean CPU seconds of each."""
    source = client.create_buffer("source", capacity=count, durability="none")
    fill(source, count, length)
    both, seconds = (psutil.Process(), server), Counter()
    pids = [process.pid for process in both]

    def user_seconds() -> float:
        return sum(process.cpu_times().user for process in both)

    for format in formats * rounds:
        copy = client.create_buffer("copy", capacity=count, durability="none")
        with tempfile.TemporaryDirectory() as folder:
            started = cpu_seconds(pids)
            replayhub.datasets.save(source, Path(folder, "data"), format=format)
            seconds[f"export {format}"] += (cpu_seconds(pids) - started) / rounds
            # Without system time: a large buffer gets new pages, and a small one reuses old ones.
            started = user_seconds()
            replayhub.datasets.load(Path(folder, "data"), copy)
            seconds[f"import {format}"] += (user_seconds() - started) / rounds
        if (len(copy), copy.info().episodes) != (count, source.info().episodes):
            raise AssertionError(f"steps or episodes were lost in the format {format!r}")
        client.delete_buffer("copy")
    client.delete_buffer("source")
    return seconds


def run() -> bool:
    met = True
    with private_server() as (client, server):
        for case, (length, count, formats) in CASES.items():
            small = measure(client, server, count, length, formats, GROWTH)
            large = measure(client, server, GROWTH * count, length, formats, 1)
            for name, seconds in large.items():
                figures = f"{name}, {case}, {small[name]:.2f} to {seconds:.2f} s"
                met &= report(figures, seconds / small[name], most=13)
    return met

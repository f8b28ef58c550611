"""The client's peak memory for an export and an import, when the file is ten times as large."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import replayhub
from machinery.common import ITEM_BYTES, check, items, private_server, report

SIZES = (200_000, 2_000_000)
EPISODE = 5_000
FORMATS = ("episodes", "flat", "minari", "npz")


def fill(buffer: replayhub.Buffer, count: int) -> None:
    """The first half is one episode, which no chunk can hold."""
    with buffer.writer(batch_size=EPISODE) as writer:
        for start in range(0, count, EPISODE):
            columns = items(start, start + EPISODE)
            following = items(start + EPISODE, start + 2 * EPISODE)["obs"][:1]
            columns["next_obs"] = np.concatenate([columns["obs"][1:], following])
            columns["terminated"] = (np.arange(EPISODE) == EPISODE - 1) & (start >= count // 2)
            writer.extend(columns)


def transfer(buffer: replayhub.Buffer, path: Path, format: str | None) -> tuple[int, float]:
    """Exports to `format`, or imports without one. Returns the peak bytes and the seconds."""
    started = time.perf_counter()
    if format:
        replayhub.datasets.save(buffer, path, format=format)
    else:
        replayhub.datasets.load(path, buffer)
    elapsed = time.perf_counter() - started
    # Not getrusage, whose peak a new process inherits from its parent.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024, elapsed


def measure(client: replayhub.Client, count: int) -> dict[str, tuple[int, float]]:
    source, measured = client.create_buffer("source", capacity=count, durability="none"), {}
    fill(source, count)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for format in FORMATS:
            copy = client.create_buffer("copy", capacity=count, durability="none")
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "data")
                measured[f"export {format}"] = fresh.submit(transfer, source, path, format).result()
                measured[f"import {format}"] = fresh.submit(transfer, copy, path, None).result()
            if (len(copy), copy.info().episodes) != (count, source.info().episodes):
                raise AssertionError(f"steps or episodes were lost in the format {format!r}")
            check(copy.sample(1000), 1000)
            client.delete_buffer("copy")
    client.delete_buffer("source")
    return measured


def run() -> bool:
    with private_server() as (client, _):
        small, large = (measure(client, count) for count in SIZES)
    print(f"  files of {SIZES[0] * ITEM_BYTES / 1e6:.0f} and {SIZES[1] * ITEM_BYTES / 1e6:.0f} MB")
    met = True
    for name, (peak, seconds) in large.items():
        before, speed = small[name][0], SIZES[1] * ITEM_BYTES / 1e6 / seconds
        figures = f"{name}, {before / 1e6:.0f} to {peak / 1e6:.0f} MB, {speed:.0f} MB/s"
        met &= report(figures, peak / before, most=1.1)
    return met

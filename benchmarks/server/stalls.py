"""How long others wait during the largest calls, and what those cost at ten times the size."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import replayhub
from machinery.common import private_server, report, say
from machinery.options import OPTIONS
from machinery.probe import PAUSE, longest_wait, probing
from machinery.work import Columns

SIZES = (100_000, 1_000_000) if OPTIONS.small else (1_000_000, 10_000_000)
MOST_WAIT_MS = 100
# For ten times the items. Only the smaller buffer fits the processor's caches.
MOST_TIME_RATIO, MOST_MEMORY_RATIO = 20, 15
# Less counts as this much, since a ratio of such figures would be noise.
LEAST_SECONDS, LEAST_BYTES = 0.02, 16 << 20
_STEPS_IN_A_STORE = 100_000
_AFTERMATH_SECONDS = 0.1

# A name, and a call that returns whether its result is right.
Calls = Iterator[tuple[str, Callable[[], bool]]]


class Cost(NamedTuple):
    seconds: float
    # By which the server's resident set grew, at its peak.
    peak_bytes: int
    # The longest of each kind of request, in seconds.
    waits: dict[str, float]


def steps(start: int, stop: int, size: int) -> Columns:
    """21 bytes each, of one episode that has `size` steps. The reward is the step's number."""
    numbers, goal = np.arange(start, stop, dtype=np.float32), np.zeros(stop - start, np.float32)
    return {
        "obs": {"achieved_goal": numbers, "desired_goal": goal},
        "next_obs": {"achieved_goal": numbers + 1, "desired_goal": goal},
        "reward": numbers,
        "terminated": numbers == size - 1,
    }


def draws_nearly_all(buffer: replayhub.Buffer, size: int) -> bool:
    count, seen = size * 99 // 100, np.zeros(size, bool)
    seen[buffer.sample(count, replace=False)["reward"].astype(np.int64)] = True
    return np.count_nonzero(seen) == count


def in_one_episode(client: replayhub.Client, size: int, folder: Path) -> Calls:
    buffer = client.create_buffer("episode", kind="prioritized", capacity=size, durability="none")
    with buffer.writer(batch_size=_STEPS_IN_A_STORE) as writer:
        for start in range(0, size - 10, _STEPS_IN_A_STORE):
            writer.extend(steps(start, min(start + _STEPS_IN_A_STORE, size - 10), size))
        writer.flush()

        def end() -> bool:
            writer.extend(steps(size - 10, size, size))
            writer.flush()
            return buffer.info().episodes == 1

        yield "the store that ends the episode", end

    def hindsight() -> bool:
        future = replayhub.Hindsight(lambda achieved, desired, info: desired, ratio=1.0)
        batch = buffer.sample(256, hindsight=future)
        return bool((batch["obs"]["desired_goal"] > batch["obs"]["achieved_goal"]).all())

    def first_windows() -> bool:
        return bool((np.diff(buffer.sample(16, sequence_length=64)["reward"]) == 1).all())

    def configure() -> bool:
        buffer.configure(alpha=0.3)
        return buffer.info().config["alpha"] == 0.3

    def resize(capacity: int) -> bool:
        before = len(buffer)
        buffer.configure(capacity=capacity)
        return len(buffer) == min(before, capacity)

    def add_field() -> bool:
        buffer.add_field("source", replayhub.Field("str"), "unknown")
        return list(buffer.sample(1)["source"]) == ["unknown"]

    def clear() -> bool:
        buffer.clear()
        return len(buffer) == 0

    rng = np.random.default_rng(0)
    ids, values = rng.permutation(buffer.ids()), 1 + rng.random(size, np.float32)
    yield "hindsight, 256 rows", hindsight
    yield "sample_episodes", lambda: len(buffer.sample_episodes(1)[0]) == size
    yield "a first window shape", first_windows
    yield "update_priorities of all", lambda: buffer.update_priorities(ids, values).applied == size
    yield "99% without replacement, prioritized", lambda: draws_nearly_all(buffer, size)
    yield "ids", lambda: len(buffer.ids()) == size
    yield "epoch", lambda: len(next(buffer.epoch(256))) == 256
    yield "configure(alpha=)", configure
    yield "get of all", lambda: np.array_equal(buffer.get(ids).ids, ids)
    yield "export", lambda: replayhub.datasets.save(buffer, folder / "export.npz").steps == size
    yield "update of all", lambda: buffer.update(ids, {"reward": values}).applied == size
    yield "twice the capacity", lambda: resize(2 * size)
    yield "add_field, text", add_field
    yield "delete of half", lambda: buffer.delete(ids[: size // 2]).applied == size // 2
    yield "shrinking to half of the items", lambda: resize(size // 4)
    yield "clear", clear
    client.delete_buffer("episode")


def with_a_journal(client: replayhub.Client, size: int, folder: Path) -> Calls:
    buffer = client.create_buffer("journaled", capacity=size, durability="journal")
    columns = steps(0, size, size)

    def restore() -> bool:
        buffer.restore()
        return (len(buffer), buffer.info().sampled) == (size, 0)

    yield "one extend of all, journaled", lambda: len(buffer.extend(columns)) == size
    yield "snapshot in journal mode", lambda: buffer.snapshot().file_bytes > 21 * size
    yield "99% without replacement, uniform", lambda: draws_nearly_all(buffer, size)
    yield "restore", restore
    client.delete_buffer("journaled")


def by_priority(client: replayhub.Client, size: int, folder: Path) -> Calls:
    options = {"sampler": "highest_priority", "durability": "none"}
    buffer = client.create_buffer("ordered", capacity=size, **options)
    buffer.extend(steps(0, size, size), priorities=np.random.default_rng(0).random(size))
    yield "99% by highest_priority", lambda: draws_nearly_all(buffer, size)
    client.delete_buffer("ordered")


def in_a_queue(client: replayhub.Client, size: int, folder: Path) -> Calls:
    buffer = client.create_buffer("queue", kind="queue", capacity=size, durability="none")
    buffer.extend(steps(0, size, size))
    yield "99% from a queue", lambda: draws_nearly_all(buffer, size)


def memory(pid: int, name: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[name].split()[0]) * 1024


def measure(size: int) -> dict[str, Cost]:
    measured = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        private_server(data_dir=Path(folder, "data"), timeout=600) as (client, server),
        probing(client.url) as probes,
    ):
        for calls in (in_one_episode, with_a_journal, by_priority, in_a_queue):
            for name, call in calls(client, size, Path(folder)):
                # Linux's way to start the peak again.
                Path(f"/proc/{server.pid}/clear_refs").write_text("5")
                before, start = memory(server.pid, "VmRSS"), time.monotonic()
                if not call():
                    raise AssertionError(f"{name} gave a wrong result")
                end = time.monotonic()
                # What the server still does after its answer counts for this call, not the next.
                time.sleep(_AFTERMATH_SECONDS)
                measured[name] = start, end, memory(server.pid, "VmHWM") - before
                time.sleep(4 * PAUSE)
    return {
        name: Cost(
            end - start,
            max(peak, 0),
            {
                kind: longest_wait(spans, start, end + _AFTERMATH_SECONDS)
                for kind, spans in probes.items()
            },
        )
        for name, (start, end, peak) in measured.items()
    }


def run() -> bool:
    # For the servers. glibc would otherwise keep one call's arrays of under 32 MiB for the next,
    # whose memory would then look free in the smaller buffer alone.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(900_000), MALLOC_TRIM_THRESHOLD_=str(4 << 20))
    costs = []
    for size in SIZES:
        say(f"{size:,} items")
        costs.append(measure(size))
    met = []
    for name, large in costs[1].items():
        small = costs[0][name]
        for size, cost in zip(SIZES, (small, large), strict=True):
            report(f"{name}: s at {size / 1e6:g}M", cost.seconds)
        for size, cost in zip(SIZES, (small, large), strict=True):
            report(f"  peak MiB at {size / 1e6:g}M", cost.peak_bytes / 2**20)
        slower = large.seconds / max(small.seconds, LEAST_SECONDS)
        larger = large.peak_bytes / max(small.peak_bytes, LEAST_BYTES)
        met.append(report("  time, large / small", slower, most=MOST_TIME_RATIO))
        met.append(report("  memory, large / small", larger, most=MOST_MEMORY_RATIO))
        for kind, wait in large.waits.items():
            met.append(report(f"  longest wait of {kind}, ms", wait * 1000, most=MOST_WAIT_MS))
    return all(met)

"""What each of the server's shortcuts gains, against a server in which it is turned off."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import replayhub
from machinery import atari, ours
from machinery.common import alternate, ratios, report
from machinery.loops import step_rate
from machinery.work import chunks, items

# Two processes of the same code differ by a few percent, so each comparison is made with several.
SERVER_PAIRS = 3
# Takes a client, fills a buffer, and returns what measures one round's rate.
Workload = Callable[[replayhub.Client], Callable[[], float]]


def small_batches(client: replayhub.Client) -> Callable[[], float]:
    buffer = ours.filled(client, "small", 1_000_000, chunks(1_050_000))
    return partial(step_rate, partial(ours.through_batches, buffer), seconds=0.2)


def atari_batches(client: replayhub.Client) -> Callable[[], float]:
    steps = atari.benchmark_play()
    parts = (steps.columns(start, start + 200) for start in range(0, 20_000, 200))
    buffer = ours.filled(client, "atari", 20_000, parts)
    return partial(step_rate, partial(ours.through_batches, buffer), 32, steps.check, 0.2)


def small_stores(client: replayhub.Client) -> Callable[[], float]:
    buffer = ours.filled(client, "steps", 100_000, chunks(100_000))
    steps = items(0, 10)

    def rate() -> float:
        with buffer.writer() as writer:
            started = time.perf_counter()
            for _ in range(400):
                writer.extend(steps)
                writer.flush()
            return 400 / (time.perf_counter() - started)

    return rate


class Shortcut(NamedTuple):
    # Code that the server runs before it starts.
    turn_off: str
    # The first is the one that the shortcut is for.
    workloads: list[Workload]


SHORTCUTS = {
    "known heads": Shortcut(
        "from replayhub_server.api import heads; heads.Routes.__missing__ = lambda *_: None",
        [small_batches],
    ),
    "reused replies": Shortcut(
        "from replayhub_server.core.sampling import shaping\n"
        "shaping.Shaper.release = lambda self: None",
        [small_batches],
    ),
    "a writer's form": Shortcut(
        "from replayhub_server.core.storing import form; form.Form.match = lambda *_: None",
        [small_stores],
    ),
    "cache prefetching": Shortcut(
        "from replayhub_server.core import kernels\n"
        "kernels.prefetch = kernels.numba.njit('void(i8, i8)')(lambda address, size: None)",
        [small_batches],
    ),
    "row views": Shortcut(
        "from replayhub_server.core.storage import row_views; row_views._WIDE_BYTES = 1 << 62",
        [atari_batches],
    ),
}


@contextlib.contextmanager
def serving(prelude: str) -> Iterator[replayhub.Client]:
    program = f"{prelude}\nimport replayhub_server.__main__"
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-P",
            "-c",
            program,
            "serve",
            "--port",
            "0",
            "--data-dir",
            folder,
        ]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as server:
            try:
                if not (ready := server.stdout.readline()):
                    raise RuntimeError(f"the server did not start after:\n{prelude}")
                with replayhub.Client(ready.split()[-1]) as client:
                    yield client
            finally:
                server.kill()


def gains(shortcut: Shortcut) -> list[list[float]]:
    """For each workload, each round's rate with the shortcut against that without."""
    results: list[list[float]] = [[] for _ in shortcut.workloads]
    for _ in range(SERVER_PAIRS):
        with serving("") as fast, serving(shortcut.turn_off) as plain:
            for workload, result in zip(shortcut.workloads, results, strict=True):
                contenders = {"with": workload(fast), "without": workload(plain)}
                result += ratios(*alternate(contenders, rounds=11).values())
    return results


def run() -> bool:
    met = []
    for name, shortcut in SHORTCUTS.items():
        for number, gain in enumerate(gains(shortcut)):
            title = f"{name}: {shortcut.workloads[number].__name__.replace('_', ' ')}"
            met.append(report(title, gain, least=None if number else 1.05))
    return all(met)

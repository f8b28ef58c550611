"""The time to a ready server, on its first start and on later ones, and to import the SDK."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import replayhub
from machinery.common import alternate, compare, report, say
from machinery.options import OPTIONS
from machinery.work import check, items
from peers import release

READY = "ReplayHub is ready at "
FIRST_STARTS = 3


class Start(NamedTuple):
    """Seconds from launching `replayhub serve`."""

    # Until it says that it compiles, if it does.
    explained: float | None
    ready: float
    # Until it has served a learner's first step, so that no compiling can hide in a request.
    served: float


def start(**variables: str) -> Start:
    clean = {name: value for name, value in os.environ.items() if not name.startswith("REPLAYHUB_")}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-m", "replayhub_server", "serve", "--port", "0"]
        started = time.perf_counter()
        with subprocess.Popen(
            [*command, "--data-dir", folder],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=clean | variables,
        ) as server:
            try:
                said, explained = "", None
                while READY not in said:
                    if not (line := server.stdout.readline()):
                        raise RuntimeError(f"the server did not start:\n{said}")
                    if "still starting" in line:
                        explained = time.perf_counter() - started
                    said += line
                ready = time.perf_counter() - started
                with replayhub.Client(said.partition(READY)[2].split()[0]) as client:
                    use(client)
                return Start(explained, ready, time.perf_counter() - started)
            finally:
                server.kill()


def use(client: replayhub.Client) -> None:
    buffer = client.create_buffer("b", kind="prioritized", capacity=100)
    with buffer.writer() as writer:
        writer.extend(items(0, 100))
    check(batch := buffer.sample(10), 10)
    buffer.update_priorities(batch.ids, batch.weights)
    buffer.sample(10, n_step=3, gamma=0.99)


def first_start(variables: dict[str, str]) -> Start:
    with tempfile.TemporaryDirectory() as cache:
        times = start(NUMBA_CACHE_DIR=cache, **variables)
        if not any(Path(cache).rglob("*.nbc")):
            raise AssertionError("a first start compiled nothing")
    return times


def first_starts() -> list[bool]:
    """Today's and the release's run at once, on a core each, so that both meet the same machine."""
    sides = [{}] if "release" in OPTIONS.without else [{}, {"PYTHONPATH": release.python_path()}]
    rounds = min(OPTIONS.rounds or FIRST_STARTS, FIRST_STARTS)
    say(f"{rounds} first starts, with nothing in Numba's cache")
    with ThreadPoolExecutor(len(sides)) as pool:
        starts = [list(pool.map(first_start, sides)) for _ in range(rounds)]
    today, old = [both[0] for both in starts], [one.served for both in starts for one in both[1:]]
    served = [one.served for one in today]
    silent = [one.explained or one.ready for one in today]
    return [
        report("seconds of a first start", served),
        report("  the release's", old),
        compare("first start / the release's", served, old, most=1),
        report("seconds until a first start says why it waits", silent, most=2),
    ]


def milliseconds_to_import(module: str) -> float:
    """In a new interpreter, whose own start is not counted."""
    program = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return 1000 * float(subprocess.check_output([sys.executable, "-P", "-c", program]))


def run() -> bool:
    print("  milliseconds: median (least to most)")
    # The round of warm-up compiles the kernels if need be.
    ready, sdk, _ = alternate(
        {
            "start to ready": lambda: 1000 * start().ready,
            "import replayhub": partial(milliseconds_to_import, "replayhub"),
            "import numpy, which is part of that": partial(milliseconds_to_import, "numpy"),
        },
        rounds=7,
    ).values()
    return all(
        [
            report("seconds from start to ready", [ms / 1000 for ms in ready], most=2),
            report("seconds to import replayhub", [ms / 1000 for ms in sdk], most=0.25),
            *first_starts(),
        ]
    )

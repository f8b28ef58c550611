"""The time to a ready server, after its first start, and the time to import the SDK."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import replayhub
from machinery.common import alternate, report
from machinery.work import check, items

READY = "ReplayHub is ready at "


def milliseconds_to_ready() -> float:
    clean = {name: value for name, value in os.environ.items() if not name.startswith("REPLAYHUB_")}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "replayhub_server", "serve", "--port", "0"]
        started = time.perf_counter()
        with subprocess.Popen(
            [*command, "--data-dir", folder],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=clean,
        ) as server:
            try:
                said = ""
                while READY not in said:
                    if not (line := server.stdout.readline()):
                        raise RuntimeError(f"the server did not start:\n{said}")
                    said += line
                took = time.perf_counter() - started
                with replayhub.Client(said.partition(READY)[2].split()[0]) as client:
                    buffer = client.create_buffer("b", kind="prioritized", capacity=100)
                    buffer.extend(items(0, 100))
                    check(buffer.sample(10), 10)
            finally:
                server.kill()
    return 1000 * took


def milliseconds_to_import(module: str) -> float:
    """In a new interpreter, whose own start is not counted."""
    program = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return 1000 * float(subprocess.check_output([sys.executable, "-P", "-c", program]))


def run() -> bool:
    print("  milliseconds: median (least to most)")
    # The round of warm-up is the first start, which compiles the kernels if need be.
    ready, sdk, _ = alternate(
        {
            "start to ready": milliseconds_to_ready,
            "import replayhub": partial(milliseconds_to_import, "replayhub"),
            "import numpy, which is part of that": partial(milliseconds_to_import, "numpy"),
        },
        rounds=7,
    ).values()
    return all(
        [
            report("seconds from start to ready", [ms / 1000 for ms in ready], most=2),
            report("seconds to import replayhub", [ms / 1000 for ms in sdk], most=0.25),
        ]
    )

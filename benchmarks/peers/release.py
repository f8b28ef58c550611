"""The last release, from git: its own SDK in one process, and its own server in another.

This file is also the program of the first. It takes the same steps as today's code does.
"""

import contextlib
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import replayhub
from machinery import BENCHMARKS, ROOT, ours
from machinery.loops import step_rate
from machinery.work import chunks

# Takes the name of a learner in `ours` and a batch size, and returns one round's steps a second.
StepRate = Callable[[str, int], float]


@contextlib.contextmanager
def filled(capacity: int, count: int) -> Iterator[StepRate]:
    """A buffer that has had `count` items stored."""
    releases = runpy.run_path(str(ROOT / "scripts" / "releases.py"))
    folder = releases["prepare"](releases["RELEASES"][-1])
    paths = os.pathsep.join([releases["python_path"](folder), str(BENCHMARKS)])
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(capacity), str(count)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": paths},
    ) as process:

        def answer() -> str:
            if not (line := process.stdout.readline()):
                raise RuntimeError("the release's process ended; its error is above")
            return line.strip()

        def rate(learner: str, n: int) -> float:
            print(learner, n, file=process.stdin, flush=True)
            return float(answer())

        if not Path(sdk := answer()).is_relative_to(folder):
            raise AssertionError(f"the release's process imported {sdk}")
        # Leaving closes its input, on which it stops its server and ends.
        yield rate


def main(capacity: int, count: int) -> None:
    # The server inherits PYTHONPATH, and so is the release's too.
    with replayhub.local() as client:
        buffer = ours.filled(client, "learner", capacity, chunks(count))
        print(replayhub.__file__, flush=True)
        for line in sys.stdin:
            learner, n = line.split()
            print(step_rate(partial(getattr(ours, learner), buffer), int(n)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

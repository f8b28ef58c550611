"""The last release, from git: its own SDK in one process, and its own server in another.

This file is also the program of the first. It runs the same benchmark code as today's side does,
so that code may use only what the release has too.
"""

import contextlib
import importlib
import json
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import replayhub
from machinery import BENCHMARKS, ROOT
from peers import starting

# By name, functions that each run one round and return what JSON can carry.
Measures = dict[str, Callable[[], Any]]
# Starts servers and fills their buffers.
SetUp = Callable[..., contextlib.AbstractContextManager[Measures]]


def python_path() -> str:
    """The PYTHONPATH that puts the release ahead of today's code."""
    releases = runpy.run_path(str(ROOT / "scripts" / "releases.py"))
    return releases["python_path"](releases["prepare"](releases["RELEASES"][-1]))


def start(stack: contextlib.ExitStack, set_up: SetUp, *arguments: Any) -> Measures:
    """What `set_up(*arguments)` yields on the release's code, or nothing if that is left out."""
    return starting.start(stack, "release", _running(set_up, arguments)) or {}


@contextlib.contextmanager
def _running(set_up: SetUp, arguments: tuple[Any, ...]) -> Iterator[Measures]:
    paths = python_path()
    job = json.dumps([set_up.__module__, set_up.__name__, arguments])
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, job],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        # Its servers inherit this, and so are the release's too.
        env=os.environ | {"PYTHONPATH": os.pathsep.join([paths, str(BENCHMARKS)])},
    ) as process:

        def answer() -> Any:
            if not (line := process.stdout.readline()):
                raise RuntimeError("the release's process ended; its error is above")
            return json.loads(line)

        def measure(name: str) -> Any:
            print(name, file=process.stdin, flush=True)
            return answer()

        sdk, names = answer()
        if str(Path(sdk).parents[1]) not in paths.split(os.pathsep):
            raise AssertionError(f"the release's process imported {sdk}")
        # Leaving closes its input, on which it stops its servers and ends.
        yield {name: partial(measure, name) for name in names}


def main(module: str, function: str, arguments: list[Any]) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    with getattr(importlib.import_module(module), function)(*arguments) as measures:
        print(json.dumps([replayhub.__file__, list(measures)]), file=answers, flush=True)
        for line in sys.stdin:
            print(json.dumps(measures[line.rstrip("\n")]()), file=answers, flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

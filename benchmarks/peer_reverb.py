"""Drives Reverb's two processes, its server and its client, so that it takes turns with the rest.

They are apart as ours are: within one process, Reverb's sampler would bypass the network.
"""

import contextlib
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import isolation
from common import say
from reverb_install import HOME, PYTHON

LOG = HOME / "last-run.log"
# The same item as five columns, and packed into one by the user: Reverb pays by the column.
PACKED = "Reverb, fields packed into one"
LAYOUTS = {"Reverb": "fields", PACKED: "packed"}


@contextlib.contextmanager
def _process(script: str, *arguments: str) -> Iterator[subprocess.Popen[str]]:
    with (
        LOG.open("a") as log,
        subprocess.Popen(
            [PYTHON, Path(__file__).with_name(script), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        ) as process,
    ):
        try:
            yield process
        finally:
            # Freeing millions of items one by one would take a while.
            process.kill()


def _ask(process: subprocess.Popen[str], *request: Any) -> Any:
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(request), file=process.stdin, flush=True)
    while line := process.stdout.readline():
        if not isinstance(reply := json.loads(line), str):
            return reply
        say(reply)
    raise RuntimeError(f"Reverb's process ended; {LOG} says why")


@contextlib.contextmanager
def filled(capacity: int, *layouts: str) -> Iterator[Callable[..., float]]:
    """A full table for each layout. Yields a function that calls one of reverb_client.Turns."""
    isolation.require()
    LOG.write_text("")
    with _process("reverb_server.py") as server, _process("reverb_client.py") as client:
        _ask(client, "connect", _ask(server, capacity, layouts))
        for layout in layouts:
            _ask(client, "fill", layout, capacity)
        yield lambda *request: _ask(client, *request)

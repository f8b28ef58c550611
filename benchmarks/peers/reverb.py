"""Drives Reverb's two processes, its server and its client, so that it takes turns with the rest.

They are apart as ours are: within one process, Reverb's sampler would bypass the network.
"""

import contextlib
import json
import operator
import os
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from machinery import BENCHMARKS, isolation
from machinery.common import say
from peers import starting
from peers.reverb_install import HOME, PYTHON

LOG = HOME / "last-run.log"
# The same item as five columns, and packed into one by the user: Reverb pays by the column.
PACKED = "Reverb, fields packed into one"
LAYOUTS = {"Reverb": "fields", PACKED: "packed"}
Ask = Callable[..., Any]


@contextlib.contextmanager
def _process(module: str) -> Iterator[subprocess.Popen[str]]:
    settings = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(BENCHMARKS)}
    with (
        LOG.open("a") as log,
        # Reverb makes a folder for checkpoints, and never removes it.
        tempfile.TemporaryDirectory(dir=HOME) as folder,
        subprocess.Popen(
            # Not by its path, which would let this file take the place of the reverb package.
            [PYTHON, "-P", "-m", f"peers.{module}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | settings | {"TMPDIR": folder},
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


def _checkpoint(capacity: int, layouts: tuple[str, ...]) -> Path:
    """Named after the code that fills the tables, so that a changed one is never reused."""
    items = "machinery/atari" if "atari" in layouts else "machinery/work"
    sources = (items, "peers/reverb_client", "peers/reverb_server")
    code = zlib.crc32(b"".join((BENCHMARKS / f"{name}.py").read_bytes() for name in sources))
    return HOME / "tables" / f"{'-'.join(layouts)}-{capacity}" / f"{code:08x}"


@contextlib.contextmanager
def filled(capacity: int, *layouts: str) -> Iterator[Ask]:
    """A full table for each layout. Yields a function that calls one of reverb_client.Turns.

    Reverb loads its own checkpoint many times faster than it takes inserts, so it is filled once.
    """
    isolation.require()
    LOG.write_text("")
    kept = _checkpoint(capacity, layouts)
    saved = str(kept) if kept.exists() else None
    with _process("reverb_server") as server, _process("reverb_client") as client:
        ask = partial(_ask, client)
        ask("connect", _ask(server, capacity, layouts, saved))
        if not saved:
            for layout in layouts:
                ask("fill", layout, capacity)
            (written,) = ask("checkpoint")
            shutil.rmtree(kept.parent, ignore_errors=True)
            kept.parent.mkdir(parents=True)
            Path(written).rename(kept)
        if ask("sizes") != dict.fromkeys(layouts, capacity):
            raise AssertionError(f"Reverb's tables are not full: remove {kept}")
        yield ask


def learner(ask: Ask, layout: str, n: int) -> Callable[[], float]:
    """Acme's default of 12 interleaved datasets lost to these on two cores."""
    settings = {
        f"{datasets} x dataset, {update}": partial(ask, "step_rate", layout, n, datasets, update)
        for datasets in (1, os.cpu_count())
        for update in ("TFClient", "mutate_priorities")
    }
    return starting.best(f"Reverb, {layout}", operator.call, settings)


def actor(ask: Ask, layout: str) -> Callable[[], float]:
    """TrajectoryWriter lost to both of these, with chunks of 1 and of 16."""
    settings = {
        kind: partial(ask, "item_rate", layout, kind) for kind in ("Writer", "StructuredWriter")
    }
    return starting.best(f"Reverb, {layout}", operator.call, settings)

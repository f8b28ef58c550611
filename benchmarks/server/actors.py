"""32 actor processes paced at 1,000 steps a second each, and a learner that computes for 2 ms."""

import contextlib
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import psutil

import replayhub
from machinery import ours
from machinery.common import counted, private_server, report, say
from machinery.loops import COMPUTE, learn, spin
from machinery.work import check, chunks, items, rows

CAPACITY = 1_000_000
ACTORS = 32
PACE = 1000
SECONDS = 3
STEPS = PACE * SECONDS
# Real actors do not all send at the same moment, so their starts are spread over this long.
STAGGER = 0.1
SLOWEST = "the slowest actor's steps a second"


def act(buffer: replayhub.Buffer, orders: Connection, delay: float) -> None:
    """For each first number that it is sent, stores a round's steps and reports their pace."""
    with buffer.writer() as writer:
        while True:
            first = orders.recv()
            steps = rows(items(first, first + STEPS))
            orders.send("ready")
            orders.recv()
            time.sleep(delay)
            started = time.perf_counter()
            for count, step in enumerate(steps, 1):
                writer.add(step)
                if (early := started + count / PACE - time.perf_counter()) > 0:
                    time.sleep(early)
            writer.flush()
            orders.send(STEPS / (time.perf_counter() - started))


@contextlib.contextmanager
def actors(buffer: replayhub.Buffer) -> Iterator[list[Connection]]:
    context, pipes = multiprocessing.get_context("spawn"), []
    with contextlib.ExitStack() as stack:
        for number in range(ACTORS):
            pipe, theirs = context.Pipe()
            process = context.Process(target=act, args=(buffer, theirs, STAGGER * number / ACTORS))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.terminate)
            pipes.append(pipe)
        yield pipes


def one_round(
    buffer: replayhub.Buffer, server: psutil.Process, pipes: list[Connection]
) -> tuple[dict[str, float], int]:
    """Returns the figures, and how many items were lost or stored twice."""
    first = buffer.info().inserted
    for number, pipe in enumerate(pipes):
        pipe.send(first + number * STEPS)
    for pipe in pipes:
        pipe.recv()
    for pipe in pipes:
        pipe.send("go")
    time.sleep(STAGGER)
    server.cpu_percent()
    opener = partial(ours.through_batches, buffer, evicting=True)
    waits, took = learn(opener, 256, check, SECONDS - 2 * STAGGER, partial(spin, COMPUTE))
    share = server.cpu_percent()
    paces = [pipe.recv() for pipe in pipes]

    ids = buffer.ids()
    numbers = buffer.get(ids[len(ids) - (buffer.info().inserted - first) :])["reward"]
    copies = np.bincount(numbers.astype(np.int64) - first, minlength=ACTORS * STEPS)
    figures = {
        SLOWEST: min(paces),
        "learner steps a second": len(waits) / took,
        "learner's wait, median, ms": 1000 * np.median(waits),
        "learner's wait, 99th percentile, ms": 1000 * np.percentile(waits, 99),
        "server's CPU, % of one core": share,
    }
    return figures, int(np.abs(copies - 1).sum())


def run() -> bool:
    measured, wrong = defaultdict(list), 0
    with private_server() as (client, server):
        buffer = ours.filled(client, "actors", CAPACITY, chunks(CAPACITY))
        say(f"starting {ACTORS} actors")
        with actors(buffer) as pipes:
            for number in counted(3):
                figures, errors = one_round(buffer, server, pipes)
                wrong += errors
                for name, value in figures.items() if number else ():
                    measured[name].append(value)
    # Its time includes its last flush.
    kept_pace = report(SLOWEST, measured.pop(SLOWEST), least=0.95 * PACE)
    for name, values in measured.items():
        report(name, values)
    return report("items lost or stored twice", wrong, most=0) and kept_pace

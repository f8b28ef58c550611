"""1,000 writers at 100 steps a second each, and a learner, on one server."""

import resource
import time
from collections import defaultdict
from functools import partial

import numpy as np

import replayhub
from machinery import load, ours, recording
from machinery.common import counted, private_server, report
from machinery.loops import COMPUTE, learn
from machinery.servers import cpu_seconds
from machinery.work import check, chunks

CAPACITY = 1_000_000
WRITERS = 1000
# By default a writer sends what it has every 0.1 s.
INTERVAL, SIZE = 0.1, 10
# A round's items must fit in the buffer, to be checked there.
SECONDS = 8
# The usual soft limit, under which the server is started.
OPEN_FILES = 1024

GROWTH = "growth of the backlog, % of the stores offered"
LATE = "a store's delay at the end, median, ms"
# Of 10,000 stores a second, 50 more waiting; and a writer's next store is not due yet.
MOST = {GROWTH: 0.5, LATE: 1000 * INTERVAL}


def one_round(
    buffer: replayhub.Buffer, url: str, pid: int, template: recording.StoreTemplate, number: int
) -> dict[str, float]:
    # Numbers are float32, so they are used again after a few rounds.
    offered = load.Load(
        WRITERS, round(SECONDS / INTERVAL), SIZE, INTERVAL, CAPACITY * (1 + number % 8)
    )
    inserted = buffer.info().inserted
    with load.running(url, template, offered) as outcome:
        time.sleep(INTERVAL)
        waits, (took, cpu) = learn(
            partial(ours.through_batches, buffer, evicting=True),
            256,
            check,
            SECONDS - 4 * INTERVAL,
            # As if on an accelerator: two cores cannot also hold a learner that spins.
            partial(time.sleep, COMPUTE),
            lambda: np.array([time.perf_counter(), cpu_seconds([pid])]),
        )
        delays, generator_share = outcome()
    load.confirm(buffer, offered, inserted)
    return {
        "items that arrived once, in order and linked": offered.count,
        GROWTH: 100 * load.backlog_growth(offered, delays),
        LATE: 1000 * np.median(delays[:, -offered.stores // 4 :]),
        "a store's delay, 99th percentile, ms": 1000 * np.percentile(delays, 99),
        "learner steps a second": len(waits) / took,
        "learner's wait, median, ms": 1000 * np.median(waits),
        "learner's wait, 99th percentile, ms": 1000 * np.percentile(waits, 99),
        "server's CPU, % of one core": 100 * cpu / took,
        "load generator's CPU, % of one core": 100 * generator_share,
    }


def run() -> bool:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, most), most))
    measured = defaultdict(list)
    with private_server() as (client, server):
        buffer = ours.filled(client, "thousand", CAPACITY, chunks(CAPACITY))
        template = recording.record(buffer.name, client.url, SIZE)
        for number in counted(3):
            figures = one_round(buffer, client.url, server.pid, template, number)
            for name, value in figures.items() if number else ():
                measured[name].append(value)
    met = [report(name, values, most=MOST.get(name)) for name, values in measured.items()]
    return all(met)

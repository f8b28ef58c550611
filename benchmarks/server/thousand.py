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
# By default a writer sends what it has after 0.1 s.
INTERVAL, SIZE = 0.1, 10
# A round's items must fit in the buffer, to be checked there.
SECONDS, WARM_UP_SECONDS = 8, 2
UNJOINED_STORES = 20
# The usual soft limit, under which the server is started.
OPEN_FILES = 1024

GROWTH = "growth of the backlog, % of the steps offered"
# The delay follows the machine's speed, whose drift moves this by up to 3 in either direction.
MOST = {GROWTH: 3}


def one_round(
    buffer: replayhub.Buffer, url: str, pid: int, template: recording.StoreTemplate, number: int
) -> dict[str, float]:
    seconds = SECONDS if number else WARM_UP_SECONDS
    # Numbers are float32, so they are used again after a few rounds.
    offered = load.Load(
        WRITERS, round(seconds / INTERVAL), SIZE, INTERVAL, CAPACITY * (1 + number % 8)
    )
    inserted = buffer.info().inserted
    with load.prepared(url, template, offered) as generator:

        def meter() -> np.ndarray:
            # The load begins after the learner's untimed steps. Under load those can take seconds,
            # and the learner would then be timed on an idle server at the end.
            if not generator.started:
                generator.start()
                time.sleep(2 * INTERVAL)
            return np.array([time.perf_counter(), cpu_seconds([pid])])

        waits, (took, cpu) = learn(
            partial(ours.through_batches, buffer, evicting=True),
            256,
            check,
            seconds - 5 * INTERVAL,
            # As if on an accelerator: two cores cannot also hold a learner that spins.
            partial(time.sleep, COMPUTE),
            meter,
        )
        delays, stores, lasted, generator_share = generator.outcome()
    load.confirm(buffer, offered, inserted)
    last_quarter = delays[:, -offered.groups // 4 :]
    return {
        "items that arrived once, in order and linked": offered.count,
        GROWTH: 100 * load.backlog_growth(offered, delays),
        "a step's delay at the end, median, ms": 1000 * np.median(last_quarter),
        "a step's delay, 99th percentile, ms": 1000 * np.percentile(delays, 99),
        "items in a store, mean": offered.count / stores,
        "stores a second": stores / lasted,
        "learner steps a second": len(waits) / took,
        "learner's wait, median, ms": 1000 * np.median(waits),
        "learner's wait, 99th percentile, ms": 1000 * np.percentile(waits, 99),
        "server's CPU, % of one core": 100 * cpu / took,
        "load generator's CPU, % of one core": 100 * generator_share,
    }


def unjoined_rate(buffer: replayhub.Buffer, url: str, template: recording.StoreTemplate) -> float:
    """Stores a second, with no learner, where each writer sends as soon as it has its reply."""
    offered = load.Load(WRITERS, UNJOINED_STORES, SIZE, 1e-6, 0, most=SIZE)
    inserted = buffer.info().inserted
    with load.prepared(url, template, offered) as generator:
        generator.start()
        _, stores, lasted, _ = generator.outcome()
    load.confirm(buffer, offered, inserted)
    return stores / lasted


def run() -> bool:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, most), most))
    measured = defaultdict(list)
    with private_server() as (client, server):
        buffer = ours.filled(client, "thousand", CAPACITY, chunks(CAPACITY))
        template = recording.record(buffer.name, client.url)
        for number in counted(3):
            figures = one_round(buffer, client.url, server.pid, template, number)
            for name, value in figures.items() if number else ():
                measured[name].append(value)
        unjoined = unjoined_rate(buffer, client.url, template)
    measured[f"stores of exactly {SIZE} items a second, at most"] = [unjoined]
    met = [report(name, values, most=MOST.get(name)) for name, values in measured.items()]
    return all(met)

"""Kill a journaling server at random under a mixed workload, and check it against a model.

    python tests/run_crashes.py [--kills 1000] [--seed 0] [--disk]

crash_workloads.py has the clients: two that change episodes in every way, two writers and a
learner on a queue, one that takes snapshots, and one that creates and deletes buffers. The first
difference ends the run.
"""

import argparse
import io
import logging
import os
import random
import re
import sys
import tempfile
import textwrap
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

from crash_workloads import FRAMES, Episodes, Lifetimes, QueueLearner, Snapshots
from harness import ALL_ON_DISK, Server, until

# Small buffers then take the ways of large ones: snapshots of many slices with changes between
# them, changes made in a thread, records in several writes, and a journal of many segments.
PRELUDE = """
from replayhub_server.core import scratch, snapshot_cursor
from replayhub_server.persistence import journal, records
from replayhub_server.service.buffers.jobs import snapshotter

snapshot_cursor.SLICE_BYTES = 8192
scratch.JOB_ROWS = 16
journal._PIECES_FROM_BYTES, records._LARGE_BYTES = 4096, 512
snapshotter._BUSY_BYTES = 20_000
"""


class Runner:
    """Runs a workload in a thread. That is a daemon, since it may wait for one that has failed."""

    def __init__(self, workload, stop):
        self.workload, self.steps, self.outcome = workload, 0, Future()
        threading.Thread(target=self._run, args=(stop,), daemon=True).start()

    def _run(self, stop):
        try:
            while not stop.is_set():
                self.workload.step()
                self.steps += 1
            self.outcome.set_result(self.workload.finish())
        except BaseException as error:
            self.outcome.set_exception(error)


def all_of(runners, condition):
    """Wait until each runner meets the condition, and raise the error of any that fails."""

    def met():
        for runner in runners:
            if runner.outcome.done():
                runner.outcome.result()
        return all(map(condition, runners))

    until(met, 180)


def kill_at_random(server, runners, rng):
    """Yields where each kill fell, after it. The server is running again at the end."""
    if rng.random() < 0.8:
        before = {runner: runner.steps for runner in runners}
        all_of(runners, lambda runner: runner.steps > before[runner])
        time.sleep(rng.uniform(0, 0.3))
    else:
        # While the clients repeat their requests.
        time.sleep(rng.uniform(0, 0.1))
    server.kill()
    saving = any(server.data_dir.glob("buffers/*/*.snapshot.partial"))
    yield "in a snapshot" if saving else "while serving"
    if rng.random() < 0.1:
        server.launch()
        time.sleep(rng.uniform(0, 0.2))
        server.kill()
        yield "at a start"
    server.start()


def run(kills, seed, folder, fault):
    """Returns the kills and the acknowledged calls by kind. Raises at the first difference."""
    rng, stop, killed = random.Random(seed), threading.Event(), Counter()
    prelude = PRELUDE + textwrap.dedent(fault)
    server = Server(folder, "--snapshot-interval", 0.2, prelude=prelude, reimport=False).start()
    try:
        ring = {"kind": "prioritized", "frames": FRAMES}
        heap = {"eviction": "lowest_priority", "journal_sync": "always"}
        learner = QueueLearner(server)
        workloads = [
            Episodes(server, "ring", [seed, 0], **ring),
            Episodes(server, "heap", [seed, 1], **heap),
            Snapshots(server, "ring", "heap", "queue"),
            Lifetimes(server),
            *(learner, *learner.writers),
        ]
        runners = [Runner(workload, stop) for workload in workloads]
        while killed.total() < kills:
            for where in kill_at_random(server, runners, rng):
                killed[where] += 1
                print(f"kill {killed.total()} of {kills}, {where}", file=sys.stderr)
        stop.set()
        all_of(runners, lambda runner: runner.outcome.done())
        for runner in runners:
            runner.outcome.result()
    finally:
        stop.set()
        server.kill()
    faults = re.search("Traceback|ERROR", server.log)
    assert not faults, server.log[faults.start() :][:5000]
    killed["of which tore a record"] = server.log.count("dropped the torn end")
    return killed, sum((workload.done for workload in workloads), Counter())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--fault", default="", help="code that breaks the server, to test this test"
    )
    parser.add_argument("--disk", action="store_true", help='with storage="disk"')
    arguments = parser.parse_args()
    arguments.fault = textwrap.dedent(ALL_ON_DISK) * arguments.disk + arguments.fault
    warnings = io.StringIO()
    logging.basicConfig(stream=warnings)
    with tempfile.TemporaryDirectory() as folder:
        results = run(arguments.kills, arguments.seed, Path(folder), arguments.fault)
    assert "may have lost" not in warnings.getvalue(), warnings.getvalue()
    for title, counts in zip(("kills", "acknowledged"), results, strict=True):
        print(f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in counts.items()))
    print("nothing was lost, doubled or changed")


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
        # At an ordinary exit, the other clients would wait for the server that is gone.
        os._exit(1)

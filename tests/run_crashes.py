"""Kill a journaling server at random while 4 writers and a learner use it, and count the items.

    python tests/run_crashes.py [--kills 50] [--seed 0]

The buffer is a queue, so the learner must receive every numbered item exactly once, each writer's
in order. Timed snapshots run every half second, so that some kills land in one.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import replayhub
from harness import Server, until

WRITERS = 4


def write(queue: replayhub.Buffer, name: int, stop: Path) -> int:
    """Returns how many items were acknowledged: `close` returns only once all are."""
    count = 0
    with queue.writer(batch_size=64 << name) as writer:
        while not stop.exists():
            for number in range(count, count + 100):
                writer.add({"writer": name, "number": number, "echo": np.full(8, number)})
            count += 100
    return count


def learn(queue: replayhub.Buffer, drain: Path) -> list[tuple[int, int]]:
    received: list[tuple[int, int]] = []
    with queue.batches(100, timeout=0.5) as batches:
        while True:
            writers_done = drain.exists()
            try:
                batch = next(batches)
            except replayhub.WaitTimeoutError:
                if writers_done:
                    return received
                continue
            if not (batch["echo"] == batch["number"][:, None]).all():
                raise AssertionError("an item's fields do not belong together")
            received += zip(batch["writer"].tolist(), batch["number"].tolist(), strict=True)


def main(kills: int, seed: int, folder: Path) -> int:
    rng = random.Random(seed)
    server = Server(folder, "--snapshot-interval", 0.5).start()
    queue = server.client().create_buffer("q", kind="queue", capacity=50_000, durability="journal")
    with ProcessPoolExecutor(WRITERS + 1, multiprocessing.get_context("spawn")) as pool:
        try:
            writers = [pool.submit(write, queue, name, folder / "stop") for name in range(WRITERS)]
            learner = pool.submit(learn, queue, folder / "drain")
            for kill in range(1, kills + 1):
                before = queue.info()
                until(lambda: queue.info().consumed > before.consumed)  # noqa: B023
                time.sleep(rng.uniform(0, 1))
                server.crash()
                print(f"kill {kill} of {kills}: {queue.info().inserted:,} stored", file=sys.stderr)
            (folder / "stop").touch()
            counts = [writer.result() for writer in writers]
            (folder / "drain").touch()
            received, info = learner.result(), queue.info()
        finally:
            (folder / "stop").touch()
            server.kill()

    times = Counter(received)
    lost = sum((name, n) not in times for name, count in enumerate(counts) for n in range(count))
    duplicated = len(received) - len(times) + info.size
    in_order = all(
        [number for writer, number in received if writer == name] == list(range(count))
        for name, count in enumerate(counts)
    )
    print(f"kills {kills}, acknowledged {sum(counts):,}, lost {lost}, duplicated {duplicated}")
    print(f"in order: {in_order}; problems reported: {info.problems}")
    return 0 if in_order and not (lost or duplicated or info.problems) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(arguments.kills, arguments.seed, Path(temporary)))

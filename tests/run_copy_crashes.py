"""Kills the client, the source or a target during copies of a buffer that is in use.

Afterwards the copy must be one whole instant or absent, and if absent, a second try must work.
"""

import argparse
import collections
import logging
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import replayhub
from forking import Forked
from harness import Server, until
from programs import source_environment

CAPACITY, EPISODE = 2000, 10
COPY = """
import sys, replayhub
from replayhub.protocol import copying
copying.PAGE_BYTES = 32 << 10
sys.modules["replayhub._copying.instant"]._LEAST_PAGE_BYTES = 32 << 10
source = replayhub.Client(sys.argv[1]).buffer("live")
print("starting", flush=True)
source.copy_to(replayhub.Client(sys.argv[2]), "copy", capacity=int(sys.argv[3]))
"""


def keep_busy(buffer, stop, failures):
    """In turn, it adds an episode, and gives every item the next `round`."""
    try:
        for number in range(CAPACITY // EPISODE, sys.maxsize):
            if stop.is_set():
                return
            buffer.add_episode(episode(number, number - 1))
            ids = buffer.ids()
            buffer.update(ids, {"round": np.full(len(ids), number)})
    except Exception as error:
        failures.append(error)


def episode(number, round):
    x = np.arange(number * EPISODE, (number + 1) * EPISODE)
    return {"x": x, "text": [str(n) * (n % 20) for n in x], "round": np.full(EPISODE, round)}


def check(copy):
    batch = copy.get(copy.ids())
    x = np.arange(batch["x"][0], batch["x"][0] + CAPACITY)
    assert np.array_equal(batch["x"], x), "items are missing, doubled or out of order"
    assert list(batch["text"]) == [str(n) * (n % 20) for n in x]
    (round,) = np.unique(batch["round"])
    assert x[-1] // EPISODE - round in (0, 1), "the items are of different instants"
    assert copy.info().episodes == CAPACITY // EPISODE


class Run:
    def __init__(self, folder, seed):
        self.folder, self.random, self.outcomes = folder, random.Random(seed), collections.Counter()
        self.servers = [Server(folder / str(number)) for number in range(3)]

    def start_copy(self, targets):
        (output := self.folder / "copy.out").write_text("")
        urls = [self.servers[0].url, ",".join(server.url for server in targets)]
        process = Forked(
            COPY,
            [*urls, str(CAPACITY + 2 * EPISODE)],
            stdout=output,
            stderr=output,
            env=source_environment(),
            reimport=False,
        )
        until(lambda: output.read_text() or process.poll() is not None)
        return process

    def copy_whole(self, targets):
        assert self.start_copy(targets).wait(120) == 0, (self.folder / "copy.out").read_text()

    def check_and_delete(self, targets):
        """Returns whether there was a copy."""
        with replayhub.Client([server.url for server in targets]) as client:
            if not (listed := client.buffers()):
                return False
            assert listed[0].size == CAPACITY, f"a copy of {listed[0].size} items is listed"
            check(client.buffer("copy", timeout=0))
            client.delete_buffer("copy")
        assert not any(server.files("copy") for server in targets)
        return True

    def kill(self, count):
        self.copy_whole(self.servers[1:])
        assert self.check_and_delete(self.servers[1:])
        # About how long a copy takes. It shrinks whenever a kill comes too late.
        seconds = 1.0
        for number in range(count):
            targets = self.servers[1 : self.random.choice([2, 3])]
            victim, process = ("client", "source", "target")[number % 3], self.start_copy(targets)
            time.sleep(self.random.uniform(0, seconds))
            late = process.poll() is not None
            seconds *= 0.7 if late else 1.1
            if victim == "client":
                process.kill()
            else:
                (self.servers[0] if victim == "source" else self.random.choice(targets)).crash()
            status = process.wait(120)
            if victim == "client":
                # What it had sent may still be at work.
                for server in targets:
                    server.crash() if self.random.random() < 0.5 else time.sleep(0.2)
            whole = self.check_and_delete(targets)
            assert whole or status, "the copy reported success, but is absent"
            if not whole:
                self.copy_whole(targets)
                assert self.check_and_delete(targets)
            outcome = "finished before" if late else "whole" if whole else "absent"
            self.outcomes[f"{victim}: {outcome}"] += 1

    def run(self, kills):
        stop, failures = threading.Event(), []
        try:
            for server in self.servers:
                server.start()
            client = self.servers[0].client()
            buffer = client.create_buffer("live", capacity=CAPACITY, durability="journal")
            for number in range(episodes := CAPACITY // EPISODE):
                buffer.add_episode(episode(number, episodes - 1))
            writer = threading.Thread(target=keep_busy, args=[buffer, stop, failures], daemon=True)
            writer.start()
            self.kill(kills)
            stop.set()
            writer.join()
            assert not failures, failures
            assert not any("Traceback" in server.log for server in self.servers)
        finally:
            for server in self.servers:
                if server.process:
                    server.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        (run := Run(Path(folder), arguments.seed)).run(arguments.kills)
    print(
        f"{arguments.kills} kills, after which the copy was: {dict(sorted(run.outcomes.items()))}"
    )


if __name__ == "__main__":
    main()

"""Kill the server, the workers and the trainer's ranks at random, and account for every group.

    python tests/run_rollout_crashes.py [--kills 500] [--seed 0]

rollout_workloads.py has the processes. When one rank dies, all of them start again from the last
checkpoint, often with another world size. No group may be split, skipped or repeated, a replayed
step must have the same rows, and training must go on after every kill.
"""

import argparse
import itertools
import json
import random
import re
import sys
import tempfile
import textwrap
import time
from collections import Counter, defaultdict
from pathlib import Path

import rollout_workloads as workloads
from forking import Forked
from harness import Server, until
from programs import ROOT, source_environment
from rollout_workloads import GROUP_SIZE, MAX_AGE, STEP_GROUPS, Files
from run_crashes import PRELUDE

MAIN = f"""
import sys
sys.path.append({str(ROOT / "tests")!r})
import rollout_workloads
rollout_workloads.main(*sys.argv[1:])
"""
WORKERS = [
    *(("rollout_worker", uses_writers) for uses_writers in (False, False, True)),
    *2 * [("reward_worker",), ("lease_holder",)],
]
# With no progress for this long, something hangs.
PATIENCE = 90


class Job:
    """All the processes."""

    def __init__(self, server, folder, rng):
        self.server, self.files, self.rng = server, Files(folder), rng
        self.log, self.starts = folder / "workers.log", itertools.count()
        self.log.touch()
        self.client = server.client()
        self.queues = workloads.create_queues(self.client)
        self.workers, self.ranks = [self._start(*worker) for worker in WORKERS], []
        self._start_ranks()

    def _start(self, role, *arguments):
        arguments = [role, self.server.url, str(self.files.folder), json.dumps(arguments)]
        options = {"env": source_environment(), "reimport": False}
        return Forked(MAIN, arguments, stdout=self.log, stderr=self.log, **options)

    def _start_ranks(self):
        shared, world_size = (
            (next(self.starts), self.files.checkpoint()),
            self.rng.choice([1, 2, 4]),
        )
        self.ranks = [
            self._start("trainer_rank", *shared, rank, world_size) for rank in range(world_size)
        ]

    def check_logs(self):
        for log in (self.server.log, self.log.read_text()):
            fault = re.search("Traceback|ERROR|may have lost", log)
            assert not fault, log[fault.start() :][:5000]

    def wait_until(self, condition):
        try:
            until(lambda: self.check_logs() or condition(), PATIENCE)
        except AssertionError as error:
            error.add_note(f"the queues: {[queue.info() for queue in self.queues.values()]}")
            raise

    def wait_for_a_checkpoint(self):
        before = self.files.checkpoint()
        self.wait_until(lambda: self.files.checkpoint() > before)

    def kill_one(self):
        """Kills a process and starts it again. Returns what it was."""
        victim = self.rng.choice(["server", "trainer_rank", "worker"])
        if victim == "server":
            self.server.crash()
        elif victim == "trainer_rank":
            if self.rng.random() < 0.7:
                # Otherwise most kills find the ranks waiting, with nothing to replay.
                self.wait_until(lambda: self.queues["steps"].info().fixed_steps)
            self.rng.shuffle(self.ranks)
            kill(self.ranks[:1])
            # The other ranks run on until they find out.
            time.sleep(self.rng.uniform(0, 0.02))
            kill(self.ranks)
            self._start_ranks()
        else:
            number = self.rng.randrange(len(WORKERS))
            kill([self.workers[number]])
            victim, self.workers[number] = WORKERS[number][0], self._start(*WORKERS[number])
        return victim

    def drain(self):
        """Stop the stores, and train on what is left, so that both queues end up empty."""
        self.files.stop.touch()
        storing = [p for p, w in zip(self.workers, WORKERS, strict=True) if "rollout_worker" in w]
        self.wait_until(lambda: all(process.poll() is not None for process in storing))
        kill(self.ranks)
        queue, start, checkpoint = self.queues["steps"], next(self.starts), self.files.checkpoint()

        def is_settled():
            info = queue.info()
            return info.open_groups + info.unscored_groups + len(self.queues["leases"]) == 0

        self.wait_until(is_settled)
        queue.commit_step(checkpoint)
        for step in itertools.count(checkpoint + 1):
            queue.configure(min_version=step - MAX_AGE)
            if not len(queue):
                return
            info = queue.info()
            n = STEP_GROUPS if info.fixed_steps else info.ready_groups
            workloads.take_share(queue, self.files, start, step, n, 0, 1)
            queue.commit_step(step)

    def close(self):
        kill(self.workers + self.ranks)
        self.client.close()


def kill(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def trained_prompts(shares):
    """The prompts of each step in turn, and how often a step was taken again."""
    tries, same_share = defaultdict(lambda: defaultdict(list)), {}
    for share in shares:
        step = share["step"]
        tries[step][share["start"]].append(share)
        earlier = same_share.setdefault((step, share["rank"], share["world_size"]), share)
        assert share["ids"] == earlier["ids"], f"a share of step {step} changed"
        assert share["lowest"] >= step - MAX_AGE, f"step {step} has a stale group"
    trained = []
    for step in range(len(tries)):
        whole = [one for one in tries[step].values() if len(one) == one[0]["world_size"]]
        assert whole, f"step {step} was skipped"
        prompts = [prompt for share in whole[-1] for prompt in share["prompts"]]
        ids = {item_id for share in whole[-1] for item_id in share["ids"]}
        tokens = sum(len(workloads.tokens_of(p, m)) for p in prompts for m in range(GROUP_SIZE))
        for one in tries[step].values():
            taken = [item_id for share in one for item_id in share["ids"]]
            assert len(ids & set(taken)) == len(taken), f"step {step} changed, or has a row twice"
            assert {len(share["ids"]) * share["world_size"] for share in one} == {len(ids)}
            assert {(s["total_tokens"], s["parts"]) for s in one} == {(tokens, one[0]["parts"])}
        trained += prompts
    return trained, sum(len(starts) - 1 for starts in tries.values())


def account(queue, events, used):
    """Each prompt that was stored must be in `used` once, or be dropped. Returns the drops."""
    storing, stored = (
        Counter(event["prompt"] for event in events[what] if event["queue"] == queue.name)
        for what in ("storing", "stored")
    )
    info, drops = queue.info(), queue.dropped()
    assert len(drops) == sum(info.dropped.values()), "the run is too long for the log of drops"
    reasons = defaultdict(list)
    for drop in drops:
        reasons[drop.key].append(drop.reason)
    assert not (repeated := [p for p, count in Counter(used).items() if count > 1]), repeated
    assert not (both := reasons.keys() & used), f"used, and dropped too: {both}"
    assert not (skipped := stored.keys() - used - reasons.keys()), f"skipped: {skipped}"
    assert all(storing[prompt] == 2 for prompt in used)
    # After an open group is dropped, each later answer to its prompt can start another.
    assert all(len(why) <= 2 * storing[prompt] for prompt, why in reasons.items())
    assert all(len(why) == 1 for why in reasons.values() if {"equal", "stale"} & set(why))
    assert 2 * stored.total() <= info.inserted <= 2 * storing.total()
    assert (info.size, info.consumed) == (0, GROUP_SIZE * len(used))
    assert info.inserted == info.consumed + info.dropped_items
    return drops


def check_steps(queue, events):
    trained, replays = trained_prompts(events["share"])
    drops = account(queue, events, trained)
    assert not any(workloads.has_equal_rewards(p) or workloads.cannot_be_scored(p) for p in trained)
    assert all(workloads.has_equal_rewards(drop.key) for drop in drops if drop.reason == "equal")
    counts = {"groups trained on": len(trained), "steps replayed": replays}
    return counts | Counter(f"dropped as {drop.reason}" for drop in drops)


def check_leases(queue, events):
    acking, acked, refused = (
        Counter(prompt for event in events[what] for prompt in event["prompts"])
        for what in ("acking", "acked", "refused")
    )
    # A process that was killed in an ack does not know whether it took effect.
    in_doubt = (acking - refused).keys() - acked.keys()
    account(queue, events, [*acked.elements(), *in_doubt])
    return {"groups acked": len(acked), "acks cut short": len(in_doubt)}


def run(kills, seed, folder, fault):
    """Returns the kills by victim, and what became of the groups. Raises at the first fault."""
    rng, killed = random.Random(seed), Counter()
    prelude = PRELUDE + textwrap.dedent(fault)
    server = Server(folder, "--snapshot-interval", 0.2, prelude=prelude, reimport=False)
    try:
        job = Job(server.start(), folder, rng)
        try:
            while killed.total() < kills:
                if rng.random() < 0.6:
                    job.wait_for_a_checkpoint()
                time.sleep(rng.uniform(0, 0.1))
                killed[victim := job.kill_one()] += 1
                print(f"kill {killed.total()} of {kills}, {victim}", file=sys.stderr)
            job.wait_for_a_checkpoint()
            job.drain()
            job.check_logs()
            events = defaultdict(list)
            for event in job.files.events():
                events[event["what"]].append(event)
            steps, leases = job.queues.values()
            return killed, check_steps(steps, events) | check_leases(leases, events)
        finally:
            job.close()
    finally:
        server.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--fault", default="", help="code that breaks the server, to test this test"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = run(arguments.kills, arguments.seed, Path(folder), arguments.fault)
    for title, counts in zip(("kills", "outcome"), results, strict=True):
        print(f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in counts.items()))
    print("no group was split, skipped or repeated")


if __name__ == "__main__":
    main()

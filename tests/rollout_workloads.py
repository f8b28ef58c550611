"""The processes of run_rollout_crashes.py. Any of them may be killed at any moment.

Each prompt has four answers, which two rollout workers store in halves. They go to the queue
"steps", where they are scored and trained on, and to "leases", where they are taken and acked.
All that a row holds follows from its prompt and its place in the group, other than its version.
"""

import contextlib
import fcntl
import itertools
import json
import os
import time
from pathlib import Path

import numpy as np

import replayhub
from replayhub import ConflictError, Field

GROUP_SIZE, STEP_GROUPS, STEPS_PER_CHECKPOINT = 4, 4, 3
MAX_TOKENS, MAX_AGE, LEASE_SECONDS = 60, 8, 0.5


def create_queues(client):
    schema = {
        **{name: Field("int64") for name in ("prompt", "member", "version")},
        "tokens": Field("int32", (None,)),
    }
    options = {"kind": "queue", "capacity": 32 * GROUP_SIZE, "durability": "journal"}
    options |= {"group_by": "prompt", "group_size": GROUP_SIZE, "group_timeout": 1.5}
    scored = schema | {"reward": Field("float32", late=True)}
    return {
        "steps": client.create_buffer(
            "steps", schema=scored, drop_if_equal="reward", max_deliveries=4, **options
        ),
        "leases": client.create_buffer("leases", schema=schema, **options),
    }


def has_equal_rewards(prompt):
    return prompt % 7 == 3


def cannot_be_scored(prompt):
    return prompt % 23 == 5


def is_born_stale(prompt):
    return prompt % 17 == 9


def tokens_of(prompt, member):
    return np.full(1 + (7 * prompt + 13 * member) % 40, prompt + member, np.int32)


def reward_of(prompt, member):
    return 1.0 if has_equal_rewards(prompt) else float(1 + (prompt + member) % 3)


def prompts_of(batch):
    """The prompts of a batch, which must have whole groups with the right values."""
    prompts, members = batch["prompt"].tolist(), batch["member"].tolist()
    for start in range(0, len(prompts), GROUP_SIZE):
        rows = slice(start, start + GROUP_SIZE)
        found = sorted(zip(prompts[rows], members[rows], strict=True))
        assert found == [(prompts[start], m) for m in range(GROUP_SIZE)], f"not a group: {found}"
    for row, (prompt, member) in enumerate(zip(prompts, members, strict=True)):
        assert np.array_equal(batch["tokens"][row], tokens_of(prompt, member))
        assert "reward" not in batch.data or batch["reward"][row] == reward_of(prompt, member)
    return prompts[::GROUP_SIZE]


class Files:
    """What the processes share apart from the server."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.stop = self.folder / "stop"

    def record(self, what, **details):
        # The newline comes first, so that a line that a kill cut short spoils no other.
        with open(self.folder / "events", "ab", buffering=0) as file:
            file.write(b"\n" + json.dumps({"what": what, **details}).encode())

    def events(self):
        for line in (self.folder / "events").read_text().splitlines():
            with contextlib.suppress(ValueError):
                yield json.loads(line)

    def next_number(self):
        with open(self.folder / "numbers", "ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(b".")
            return file.tell() - 1

    def checkpoint(self):
        """The newest step that is saved, or -1."""
        path = self.folder / "checkpoint"
        return int(path.read_text()) if path.exists() else -1

    def save_checkpoint(self, step):
        (partial := self.folder / "checkpoint.partial").write_text(str(step))
        partial.replace(self.folder / "checkpoint")

    def barrier(self, name, world_size):
        with open(self.folder / f"barrier-{name}", "ab", buffering=0) as file:
            file.write(b".")
            while os.fstat(file.fileno()).st_size < world_size:
                time.sleep(0.002)


def rollout_worker(client, files, uses_writers):
    queues = [client.buffer(name) for name in ("steps", "leases")]
    writers = [queue.writer() for queue in queues] if uses_writers else None
    while not files.stop.exists():
        prompt, half = divmod(files.next_number(), 2)
        version = -100 if is_born_stale(prompt) else files.checkpoint()
        items = [
            {"prompt": prompt, "member": m, "version": version, "tokens": tokens_of(prompt, m)}
            for m in (2 * half, 2 * half + 1)
        ]
        for number, queue in enumerate(queues):
            files.record("storing", queue=queue.name, prompt=prompt, version=version)
            if writers:
                for item in items:
                    writers[number].add(item)
                writers[number].flush()
            else:
                queue.extend({name: [item[name] for item in items] for name in items[0]})
            files.record("stored", queue=queue.name, prompt=prompt)


def reward_worker(client, files):
    queue = client.buffer("steps")
    while True:
        batch = queue.take(14, missing="reward", partial=True, lease=LEASE_SECONDS)
        # A lease can end while its process waits for a turn on a busy machine.
        with contextlib.suppress(ConflictError), batch:
            scorable = batch.select(~cannot_be_scored(batch["prompt"]))
            if rewards := list(map(reward_of, scorable["prompt"], scorable["member"])):
                queue.update(scorable.ids, {"reward": rewards})


def lease_holder(client, files):
    queue = client.buffer("leases")
    for turn in itertools.count():
        batch = queue.take(3, partial=True, lease=LEASE_SECONDS)
        prompts = prompts_of(batch)
        time.sleep(0.005)
        if turn % 5 == 4:
            batch.release()
            continue
        files.record("acking", prompts=prompts)
        try:
            batch.ack()
        except ConflictError:
            files.record("refused", prompts=prompts)
        else:
            files.record("acked", prompts=prompts)


def take_share(queue, files, start, step, n, rank, world_size):
    options = {"rank": rank, "world_size": world_size, "balance": "tokens"}
    share = queue.take_step(step, n, max_tokens=MAX_TOKENS, **options)
    lengths = np.array([len(tokens) for tokens in share["tokens"]])
    assert sorted(np.concatenate(share.parts)) == list(range(len(lengths)))
    assert all(len(rows) == 1 or 0 < lengths[rows].sum() <= MAX_TOKENS for rows in share.parts)
    files.record(
        "share",
        start=start,
        step=step,
        rank=rank,
        world_size=world_size,
        prompts=prompts_of(share),
        ids=share.ids.tolist(),
        parts=len(share.parts),
        total_tokens=share.total_tokens,
        lowest=int(share["version"].min()),
    )


def trainer_rank(client, files, start, checkpoint, rank, world_size):
    """`start` counts the times that the ranks were started, which they are together."""
    queue = client.buffer("steps")
    if checkpoint >= 0:
        queue.commit_step(checkpoint)
    for step in itertools.count(checkpoint + 1):
        queue.configure(min_version=step - MAX_AGE)
        take_share(queue, files, start, step, STEP_GROUPS, rank, world_size)
        files.barrier(f"{start}-{step}", world_size)
        if rank == 0 and (step + 1) % STEPS_PER_CHECKPOINT == 0:
            files.save_checkpoint(step)
            queue.commit_step(step)


def main(role, url, folder, arguments):
    with replayhub.Client(url, timeout=300) as client:
        globals()[role](client, Files(folder), *json.loads(arguments))

"""Write the missing fixtures of today's storage formats: python scripts/make_fixture.py."""

import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import httpx
import numpy as np

import replayhub
from replayhub import Field
from replayhub.datasets import _manifest
from replayhub_server.persistence import journal, meta, snapshots


def item(x: int) -> dict[str, Any]:
    return {
        "x": x,
        "reward": x,
        "truncated": False,
        "obs": {"parts": (np.array([x, x / 2], np.float16), x % 2 == 0)},
    }


def fill(client: replayhub.Client) -> None:
    ring = client.create_buffer(
        "ring", kind="prioritized", capacity=5, eviction="random", seed=1, durability="journal"
    )
    with ring.writer() as writer:
        for x in range(4):
            writer.add(item(x), x + 1)
            if x == 1:
                writer.end_episode()
        writer.flush()
        ids = ring.ids()
        ring.sample(4, replace=False)
        ring.snapshot()
        ring.configure(alpha=0.5)
        writer.add(item(4), 5)
        writer.flush()
        writer.end_episode()
    ring.delete(ids[1:2])
    ring.add({**item(5), "x": 2**53 + 1}, 6)
    ring.update_priorities(ids[:1], [9])
    ring.update(ids[2:3], {"x": [20]})

    queue = client.create_buffer("queue", kind="queue", capacity=5, durability="journal")
    queue.add({"x": -1})
    queue.clear()
    queue.extend({"x": np.arange(5)})
    queue.sample(2)

    arena = client.create_buffer(
        "arena", capacity=9, frames={"obs": -1}, max_bytes=700, durability="journal"
    )
    frames = np.arange(4 * 64, dtype=np.uint8).reshape(4, 64) // [[1], [8], [64], [255]]
    stacks = np.stack([frames[:-1], frames[1:]], axis=-1).astype(np.uint8)
    tokens, turns = [[], [1, 2], [3] * 50], [["hi", "yo"], [], [""]]
    ids = arena.extend({"obs": stacks, "text": ["", "café", "c"], "tokens": tokens, "turns": turns})
    arena.snapshot()
    arena.update(ids[2:], {"text": ["z" * 150]})

    film = client.create_buffer("film", capacity=99, frames={"obs": None}, durability="journal")
    frames = np.tile(np.arange(255, dtype=np.uint8), (50, 1))
    frames[np.arange(50), np.arange(50)] = 255
    film.extend({"obs": frames[:40]})
    film.snapshot()
    film.extend({"obs": frames[40:]})


def fill_rollouts(client: replayhub.Client) -> None:
    """The same state twice, at other prompts and steps: in a snapshot, and in the journal."""
    queue = client.create_buffer(
        "rollouts",
        kind="queue",
        capacity=40,
        durability="journal",
        group_by="prompt",
        group_size=2,
        drop_if_equal="reward",
        min_version=1,
        max_deliveries=2,
        schema={
            "prompt": Field("str"),
            "version": Field("int64"),
            "tokens": Field("int32", (None,)),
            "chat": Field("json"),
            "reward": Field("float32", late=True),
        },
    )

    def store(prompt: str, *rewards: float | None, version: int = 1) -> None:
        for n, reward in enumerate(rewards):
            rollout = {"prompt": prompt, "version": version, "tokens": [n] * (n + 1)}
            scored = {} if reward is None else {"reward": reward}
            queue.add({**rollout, "chat": [{"é": prompt, "n": n}, None], **scored})

    def call(verb: str, **body: object) -> None:
        """Not through the SDK, which would give a lease back when its batch is collected."""
        url = f"{client.url}/v1/buffers/rollouts/{verb}"
        httpx.post(url, json=body, trust_env=False).raise_for_status()

    for turn in (0, 1):
        store(f"equal {turn}", 1, 1)
        store(f"stale {turn}", 0, 1, version=0)
        store(f"acked {turn}", 0, 1)
        queue.take(1).ack()
        if turn == 0:
            store("committed", 0, 1)
            queue.take_step(0, 1)
            queue.commit_step(0)
        store(f"in step {turn}", 0, 1)
        queue.take_step(turn + 1, 1, balance="tokens")
        store(f"leased {turn}", 0, 1)
        # Once more, and it is undeliverable.
        queue.take(1).release()
        call("take", n=1, name=f"plain-{turn}", lease=3600)
        store(f"unscored {turn}", None, None)
        call("take", n=2, missing="reward", name=f"scoring-{turn}", lease=3600)
        queue.update(queue.ids()[-2:-1], {"reward": [0.5]})
        store(f"open {turn}", 0)
        if turn == 0:
            queue.snapshot()
    store("ready", 0, 1)


def wide(numbers: Iterable[int]) -> dict[str, Any]:
    x = np.fromiter(numbers, np.int64)
    return {"x": x, "row": x[:, None] + np.arange(40), "text": ["é" * (n % 50) for n in x.tolist()]}


def start_disk(client: replayhub.Client) -> None:
    buffer = client.create_buffer("disk", capacity=9, storage="disk", durability="journal")
    buffer.extend(wide([0, 40]))


def finish_disk(client: replayhub.Client) -> None:
    """After a restart, so that the snapshot's file takes no more values. Compaction moves these."""
    buffer = client.buffer("disk")
    ids = buffer.extend({**wide([1, 2, 3]), "text": ["é", "éé", "é" * 3_000_000]})
    buffer.delete(ids[2:])
    while buffer.info().disk_bytes > 1 << 20:
        time.sleep(0.05)
    buffer.extend(wide([45]))


def fill_reshaped(client: replayhub.Client) -> None:
    """A capacity and a field each in a named snapshot, and others in the journal after it."""
    buffer = client.create_buffer("reshaped", capacity=4, durability="journal")
    buffer.extend({"x": np.arange(4)})
    buffer.snapshot("step 1/é")
    buffer.configure(capacity=8)
    buffer.add_field("weight", Field("float32", (2,)), 0.5)
    buffer.extend({"x": [4, 5], "weight": [[4, 4], [5, 5]]})
    buffer.snapshot("step-2")
    buffer.extend({"x": [6, 7]})
    buffer.add_field("note", Field("str"), "é")
    buffer.configure(capacity=6)
    buffer.add({"x": 8, "note": "own"})


def copy_running(folder: str | Path, target: Path) -> None:
    """As a crash would leave it: shutdown trims the journal."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("lock"))


def one_server(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with replayhub.local(data_dir=folder) as client:
            start_disk(client)
        with replayhub.local(data_dir=folder) as client:
            finish_disk(client)
            fill(client)
            fill_rollouts(client)
            fill_reshaped(client)
            copy_running(folder, target)


def shards(target: Path) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        replayhub.local(data_dir=Path(folder, "0")) as first,
        replayhub.local(data_dir=Path(folder, "1")) as second,
        replayhub.Client([first.url, second.url]) as client,
    ):
        client.create_buffer("gone", capacity=2)
        client.delete_buffer("gone")
        buffer = client.create_buffer("b", kind="prioritized", capacity=6, durability="journal")
        buffer.extend({"x": np.arange(4)}, np.arange(1, 5))
        buffer.snapshot()
        buffer.extend({"x": [4, 5]}, [5, 6])
        buffer = client.create_buffer("reshaped", capacity=8, durability="journal")
        buffer.extend({"x": np.arange(4)})
        buffer.snapshot("step 1/é")
        buffer.configure(capacity=12)
        buffer.add_field("note", Field("str"), "é")
        buffer.add({"x": 4, "note": "own"})
        copy_running(folder, target)


def exports(target: Path) -> None:
    """A buffer without groups, late fields and json would be written as version 1."""
    target.mkdir()
    with replayhub.local() as client:
        schema = {"key": Field("str"), "chat": Field("json"), "reward": Field("float32", late=True)}
        buffer = client.create_buffer("b", capacity=9, group_by="key", group_size=2, schema=schema)
        buffer.extend({"key": ["é", "b", "é"], "chat": [[{"n": 0}], None, 2], "reward": [0, 1, 2]})
        buffer.add({"key": "b", "chat": "3"})
        for name, format in (("flat.h5", "flat"), ("all.npz", "npz")):
            replayhub.datasets.save(buffer, target / name, format=format)


if __name__ == "__main__":
    stored = max(snapshots.FORMAT.version, journal.FORMAT.version, meta.VERSION)
    for name, make in (
        (f"format-{stored}", one_server),
        (f"shards-{stored}", shards),
        (f"exports-{_manifest._VERSION}", exports),
    ):
        if not (path := Path(__file__).parents[1] / "tests" / "fixtures" / name).exists():
            make(path)

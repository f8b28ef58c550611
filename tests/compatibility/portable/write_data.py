"""Fills the server at one url and the shards at another, and exports. Notes what they then hold.

Every buffer changes before its snapshot and after it, so that a crash leaves a journal to replay.
Sampling that consumes nothing comes before the snapshot, since the journal leaves it out.
"""

import pickle
import sys
from pathlib import Path

import httpx
import msgpack
import numpy as np

import replayhub

from . import steps

EXPORTS = {"flat": "flat.h5", "episodes": "episodes.h5", "npz": "all.npz", "minari": "minari-v0"}
ROLES = {"reward": "r", "terminated": "fell", "next": ["after"]}
# The attributes of `info()` that a restart keeps.
_KEPT = (
    *("size", "capacity", "config", "raw_bytes", "inserted", "sampled", "evicted", "deleted"),
    *("consumed", "priority_updates", "stale_updates", "episodes", "episodes_ended"),
    *("recent_returns", "recent_lengths", "created_at", "problems"),
)
_PER_ROW = ("ids", "data", "priorities", "times_sampled")
# The body of a request to the queue, by its key and its route.
KEYED = {
    ("actor:1", "store"): b'{"items": {"x": [6, 7]}}',
    ("learner:1", "sample"): msgpack.packb({"n": 2}),
    ("curl:1", "sample"): b'{"n": 1}',
}


def send_keyed(url):
    """Send the requests of `KEYED`, and return the bodies of their replies."""
    with httpx.Client(base_url=f"{url}/v1/buffers/queue", trust_env=False) as http:
        replies = [
            http.post(route, content=body, headers={"ReplayHub-Key": key})
            for (key, route), body in KEYED.items()
        ]
    return [reply.raise_for_status().content for reply in replies]


def describe(buffer):
    """All that a buffer holds, as plain values. It changes nothing."""
    info, rows = buffer.info(), buffer.get(buffer.ids())
    # A clean stop adds a snapshot, which shards list as "newest" under any one shard's reason.
    manual = [one for one in buffer.snapshots() if one.reason == "manual" and one.name != "newest"]
    return {
        **{name: getattr(info, name) for name in _KEPT},
        **{name: getattr(rows, name) for name in _PER_ROW},
        "whole_episodes": [episode.ids for episode in buffer.episodes()],
        "snapshots": [(snapshot.name, snapshot.created_at) for snapshot in manual],
    }


def fill_steps(client):
    buffer = client.create_buffer(
        "steps",
        kind="prioritized",
        capacity=64,
        schema=steps.SCHEMA,
        frames=steps.FRAMES,
        alpha=0.5,
        epsilon=0,
        max_bytes="1MB",
        durability="journal",
    )
    # The snapshot falls within the second episode.
    with buffer.writer() as writer:
        writer.extend(steps.columns(range(5)), np.ones(5))
        writer.flush()
        buffer.sample(5, replace=False)
        buffer.sample(5, replace=False)
        buffer.snapshot()
        writer.extend(steps.columns(range(5, steps.COUNT)))
    buffer.delete([buffer.extend(steps.columns([99]))[0]])
    ids = steps.read(buffer).ids
    buffer.update(ids[4:6], {"text": ["wrong", "wrong"]})
    buffer.update(ids[4:6], {"text": steps.columns([4, 5])["text"]})
    buffer.update_priorities(ids, np.arange(steps.COUNT) + 1)
    buffer.configure(alpha=1)


def fill_queue(client):
    queue = client.create_buffer("queue", kind="queue", capacity=20, durability="journal")
    queue.extend({"x": np.arange(4)})
    queue.sample(1)
    queue.snapshot()
    queue.extend({"x": [4, 5]})


def fill_policies(client):
    """Buffers whose state shows only in what they do next."""
    options = {"capacity": 4, "durability": "journal"}
    ring = client.create_buffer("ring", **options)
    ranked = client.create_buffer(
        "ranked", sampler="highest_priority", eviction="lowest_priority", **options
    )
    twice = client.create_buffer("twice", sampler="oldest", max_times_sampled=2, **options)
    limited = client.create_buffer("limited", samples_per_insert=2, tolerance=2, **options)
    for buffer in (ring, ranked, twice, limited):
        buffer.extend({"x": [0, 1, 2]}, [5, 1, 7])
        buffer.sample(1)
        buffer.snapshot()
    for buffer in (ring, ranked):
        buffer.extend({"x": [3, 4]}, [2, 6])
    twice.sample(2)


def export(client, folder):
    for format, name in EXPORTS.items():
        replayhub.datasets.save(client.buffer("steps"), folder / name, format=format)
    # With roles of its own, an episode that ends without a flag, and an item that stands alone.
    buffer = client.create_buffer("roles", capacity=9, roles=ROLES)
    buffer.add_episode({"r": [1, 2], "fell": [False, False], "after": [1, 2], "a/b": [3, 4]})
    buffer.add({"r": 4, "fell": False, "after": 3, "a/b": 5})
    replayhub.datasets.save(buffer, folder / "roles.npz")
    client.delete_buffer("roles")


def main(one, shards):
    noted = {}
    for name, url in (("one", one), ("shards", shards)):
        with replayhub.Client(url) as client:
            fill_steps(client)
            fill_queue(client)
            if name == "one":
                fill_policies(client)
                export(client, Path.cwd())
                noted["replies"] = send_keyed(url)
            noted[name] = {i.name: describe(client.buffer(i.name)) for i in client.buffers()}
    Path("noted.pickle").write_bytes(pickle.dumps(noted))


if __name__ == "__main__":
    main(*sys.argv[1:])

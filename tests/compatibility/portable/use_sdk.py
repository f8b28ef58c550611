"""Makes every call of the SDK against the server or shards at a url, and checks the results.

It prints the calls that it left out, as JSON.
"""

import functools
import inspect
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import replayhub
from replayhub import Field

from . import steps
from .steps import assert_same, assert_steps

TOTAL_MASS = sum(range(1, steps.COUNT + 1))


def contents(buffer):
    return buffer.get(buffer.ids())["x"].tolist()


def managing(client):
    options = {"kind": "prioritized", "capacity": 60, "alpha": 0.5, "max_bytes": 600_000}
    buffer = client.create_buffer("b", schema={"x": Field("int64")}, **options)
    assert client.create_buffer("b", exist_ok=True, **options).name == "b"
    buffer.extend({"x": [1, 2, 3]})
    buffer.configure(min_size=2, beta=1, durability="journal")
    (info,) = client.buffers()
    assert (info.name, info.size, info.capacity, info.inserted) == ("b", 3, 60, 3)
    assert (info.schema, info.problems) == ({"x": Field("int64")}, [])
    wanted = {"alpha": 0.5, "min_size": 2, "beta": 1, "durability": "journal", "max_bytes": 600_000}
    assert {name: client.buffer("b").info().config[name] for name in wanted} == wanted

    snapshot = buffer.snapshot()
    assert [one.name for one in buffer.snapshots() if one.reason == "manual"] == [snapshot.name]
    buffer.clear()
    assert (len(buffer), buffer.info().deleted) == (0, 3)
    buffer.restore(snapshot)
    assert contents(buffer) == [1, 2, 3]
    client.delete_buffer("b")
    assert client.buffers() == []


def changing_items(client):
    buffer = client.create_buffer("b", kind="prioritized", capacity=60)
    first = buffer.add({"x": 0, "text": "a"}, 2.5)
    ids = buffer.extend({"x": [1, 2, 3], "text": ["b", "", "é"]}, [1, 2, 3])
    assert buffer.ids().tolist() == [first, *ids]
    assert buffer.delete(ids[:1]).applied == 1
    result = buffer.update(ids[:2], {"x": [10, 20], "text": ["gone", "new"]})
    assert (result.applied, result.stale) == (1, 1)
    result = buffer.update_priorities(ids, [7, 8, 9])
    assert (result.applied, result.stale) == (2, 1)
    rows = buffer.get([*ids[::-1], first])
    assert_same(rows.data, {"x": np.array([3, 20, 0]), "text": ["é", "new", "a"]})
    assert (rows.priorities.tolist(), rows.stale) == ([9, 8, 2.5], 1)
    assert list(buffer.get(ids, fields=["x"]).keys()) == ["x"]
    passed = [batch["x"].tolist() for batch in buffer.epoch(2)]
    assert (list(map(len, passed)), sorted(passed[0] + passed[1])) == ([2, 1], [0, 3, 20])


def sampling(client):
    buffer = steps.create(client, "b")
    assert_steps(steps.read(buffer), range(steps.COUNT))
    batch = buffer.sample(500, beta=0.5, normalize="none")
    assert_steps(batch)
    assert_same(batch.priorities, batch["x"] + 1.0)
    assert_allclose(batch.probabilities, batch.priorities / TOTAL_MASS)
    assert_allclose(batch.weights, (steps.COUNT * batch.probabilities) ** -0.5, rtol=1e-6)
    assert_same(steps.read(buffer).times_sampled, np.bincount(batch["x"], minlength=steps.COUNT))

    batch = buffer.sample(steps.COUNT, replace=False, n_step=2, gamma=0.5)
    order = np.argsort(batch["x"])
    assert batch["reward"][order].tolist() == [0.5, 2, 2, 5, 6.5, 8, 6, 11, 12.5, 9, 15.5, 11]
    discounts = [0.25, 0, 0, 0.25, 0.25, 0.25, 0.5, 0.25, 0, 0, 0.25, 0.5]
    assert batch.discounts[order].tolist() == discounts

    assert steps.links(buffer) == steps.LINKS
    batch = buffer.sample(500, sequence_length=3, pad=True, stride=2, first_only=["reward"])
    windows = [[0, 1, 2], [2, 0, 0], [3, 4, 5], [5, 6, 0], [7, 8, 9], [9, 0, 0], [10, 11, 0]]
    assert np.unique(batch["x"], axis=0).tolist() == windows
    assert_same(batch["reward"], batch["x"][:, 0].astype(np.float32))
    assert_same(batch.mask, batch.step_ids != -1)
    assert_same(batch.is_first[:, 0], np.isin(batch["x"][:, 0], [0, 3, 7, 10]))

    assert steps.episodes(buffer) == steps.EPISODES
    drawn = sorted(buffer.sample_episodes(3, replace=False), key=lambda episode: episode["x"][0])
    for episode, numbers in zip(drawn, steps.EPISODES, strict=True):
        assert_steps(episode, numbers)
    assert drawn[0].returns(0.5).tolist() == [1, 2, 2]
    assert sorted(buffer.info().recent_returns) == [3, 18, 24]


def relabelling(client):
    buffer = client.create_buffer("b", capacity=60)
    assert len(buffer.add_episode(steps.goal_steps())) == 3
    hindsight = replayhub.Hindsight(steps.goal_reward, strategy="final", ratio=1)
    steps.assert_final_goals(buffer.sample(50, hindsight=hindsight))


def wide_rows(client):
    """Large replies may take another way through the server than small ones."""
    buffer = client.create_buffer("b", capacity=60)
    pixels = np.random.default_rng(0).integers(256, size=(8, 4, 84, 84), dtype=np.uint8)
    buffer.extend({"x": np.arange(8), "obs": pixels})
    with buffer.batches(32) as batches:
        for batch in (buffer.sample(32), next(batches), next(batches)):
            assert_same(batch["obs"], pixels[batch["x"]])


def writing(client):
    buffer = client.create_buffer("b", capacity=600)
    with buffer.writer(batch_size=2) as writer:
        for x in range(5):
            writer.add({"x": x, "truncated": False}, float(x))
        writer.flush()
        assert steps.read(buffer).priorities.tolist() == [0, 1, 2, 3, 4]
        writer.end_episode()
    writer = buffer.writer(num_envs=2)
    writer.extend({"x": [[10, 20], [11, 21]], "truncated": np.zeros((2, 2), bool)})
    writer.add({"x": [12, 22], "truncated": [False, False]}, mask=[True, False])
    writer.end_episode([0, 1])
    writer.close()
    assert steps.episodes(buffer) == [[0, 1, 2, 3, 4], [10, 11, 12], [20, 21]]
    rows = steps.read(buffer)
    assert rows["x"][rows["truncated"]].tolist() == [4, 12, 21]


def iterating(client):
    buffer = steps.create(client, "b")
    with buffer.batches(8, beta=replayhub.linear(0, 1, steps=2), prefetch=0) as batches:
        for beta in (0, 0.5, 1, 1):
            batch = next(batches)
            assert_steps(batch)
            expected = (batch.priorities / batch.priorities.min()) ** -beta
            assert_allclose(batch.weights, expected, rtol=1e-6)

    # With requests in flight, the updates must still apply in order.
    ids, batches = steps.read(buffer).ids, buffer.batches(8)
    for step, batch in zip(range(1, 31), batches, strict=False):
        assert_steps(batch)
        batches.update_priorities(ids, np.arange(steps.COUNT) + step)
    batches.flush()
    assert_same(steps.read(buffer).priorities, np.arange(steps.COUNT) + 30.0)
    assert buffer.info().priority_updates == 30 * steps.COUNT
    batches.update(ids[:1], {"text": ["new"], "reward": [-1]})
    batches.close()
    assert (buffer.get(ids[:1])["text"], buffer.get(ids[:1])["reward"][0]) == (["new"], -1)


def queueing(client):
    queue = client.create_buffer("b", kind="queue", capacity=12)
    with ThreadPoolExecutor(1) as pool, queue.writer(batch_size=5) as writer:
        learner = pool.submit(lambda: [x for _ in range(20) for x in queue.sample(2)["x"]])
        writer.extend({"x": np.arange(42)})
        writer.flush()
        assert learner.result() == list(range(40))
    with queue.batches(2) as batches:
        assert next(batches)["x"].tolist() == [40, 41]
    assert (len(queue), queue.info().consumed) == (0, 42)


def publishing(client):
    weights = {"layer": (np.eye(2, dtype=np.float16), np.arange(3)), "step": 10, "note": "é"}
    version = client.publish("weights", weights)
    fetched = client.fetch("weights")
    assert_same((fetched.version, fetched.value), (version, weights))
    assert client.fetch("weights", newer_than=version, timeout=0) is None
    assert client.publish("weights", {"step": 11}) > version
    assert client.fetch("weights", newer_than=version).value == {"step": 11}


def fails(kind, words, call, /, *arguments, **options):
    """The call raises this very class, with these words."""
    with pytest.raises(kind, match=words) as caught:
        call(*arguments, **options)
    assert caught.type is kind, repr(caught.value)


def failing(client):
    buffer, create = client.create_buffer("b", capacity=60), client.create_buffer
    ids = buffer.extend({"x": [1]})
    fails(replayhub.ConflictError, "'b'", create, "b", capacity=60)
    fails(replayhub.ConflictError, "capacity", create, "b", capacity=90, exist_ok=True)
    fails(replayhub.InvalidRequestError, "nonsense", create, "c", capacity=60, kind="nonsense")
    huge = {"x": Field("uint8", (1 << 20,))}
    fails(replayhub.MemoryLimitError, "memory", create, "c", capacity=1 << 30, schema=huge)
    fails(replayhub.BufferNotFoundError, "'c'", client.buffer, "c", timeout=0)
    fails(replayhub.SchemaError, "'x'", buffer.add, {"x": 0.5})
    fails(replayhub.SchemaError, "'y'", buffer.sample, 1, fields=["y"])
    fails(replayhub.InvalidRequestError, "nan", buffer.update_priorities, ids, [np.nan])
    fails(replayhub.InvalidRequestError, "snapshot", buffer.restore, "nonsense")
    assert contents(buffer) == [1]

    # Only the server refuses this update, and the one after it still applies.
    steps_buffer = steps.create(client, "steps")
    ids, batches = steps.read(steps_buffer).ids[:1], steps_buffer.batches(1, prefetch=0)
    batches.update(ids, {"terminated": [True]})
    batches.update_priorities(ids, [5])
    fails(replayhub.SchemaError, "terminated", next, batches)
    batches.close()
    assert steps_buffer.get(ids).priorities.tolist() == [5]

    client.delete_buffer("b")
    fails(replayhub.BufferNotFoundError, "'b'", buffer.sample, 1)


def timing_out(client, older_server):
    # A wait on shards may take several requests. An older server's message is shown as it came,
    # and so gives the seconds of the last one.
    seconds = r"[\d.]+" if older_server else r"0\.2"

    def times_out(words, call, *arguments, **options):
        started = time.monotonic()
        fails(replayhub.WaitTimeoutError, words, call, *arguments, **options)
        assert 0.19 < time.monotonic() - started < 10

    buffer = client.create_buffer("b", capacity=60, min_size=17)
    buffer.extend({"x": np.arange(13)})
    with buffer.batches(1, timeout=0.2) as batches:
        for call in (functools.partial(buffer.sample, 1, timeout=0.2), batches.__next__):
            # The reason, with its numbers, comes from the server.
            times_out(r"'b' within 0\.2 s: \D*13\D*17\D*$", call)
    fails(replayhub.WaitTimeoutError, r"\b13\b.*\b17\b", buffer.sample, 1, timeout=0)
    times_out(rf"within {seconds} s: 'unknown'", client.fetch, "unknown", timeout=0.2)

    queue = client.create_buffer("queue", kind="queue", capacity=6)
    for x in range(6):
        queue.add({"x": x})
    times_out(rf"'queue' within {seconds} s: \w", queue.add, {"x": 6}, timeout=0.2)
    with queue.writer() as writer:
        writer.add({"x": 7})
        times_out("'queue'", writer.flush, 0.2)
        assert queue.sample(6)["x"].tolist() == [0, 1, 2, 3, 4, 5]
    assert contents(queue) == [7]


def closing(client):
    other = replayhub.Client(client.url)
    writer = other.create_buffer("b", capacity=60).writer(flush_interval=60)
    writer.add({"x": 1})
    other.close()
    assert contents(client.buffer("b")) == [1]


def track_calls():
    """Returns the set of the public methods, from which each one goes when it is called."""
    unused = set()

    def tracked(name, method):
        @functools.wraps(method)
        def call(*arguments, **options):
            unused.discard(name)
            return method(*arguments, **options)

        unused.add(name)
        return call

    for cls in (replayhub.Client, replayhub.Buffer, replayhub.Writer, replayhub.Batches):
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if not name.startswith("_"):
                setattr(cls, name, tracked(f"{cls.__name__}.{name}", method))
    return unused


def main(url, *flags):
    unused = track_calls()
    parts = (managing, changing_items, sampling, relabelling, wide_rows, writing, iterating)
    timeouts = functools.partial(timing_out, older_server="--older-server" in flags)
    for part in (*parts, queueing, publishing, failing, timeouts, closing):
        with replayhub.Client(url, timeout=20) as client:
            try:
                part(client)
            finally:
                for info in client.buffers():
                    client.delete_buffer(info.name)
    print(json.dumps(sorted(unused)))


if __name__ == "__main__":
    main(*sys.argv[1:])

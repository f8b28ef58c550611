"""`eviction="reservoir"`: a uniform sample of the items that arrived since the last `clear`."""

import itertools
from collections import Counter

import httpx
import numpy as np
import pytest

from harness import contents, numbered, steps
from replayhub import (
    Client,
    ConflictError,
    Field,
    Hindsight,
    InvalidRequestError,
    WaitTimeoutError,
    datasets,
)


@pytest.fixture
def reservoir(make):
    return lambda capacity, **options: make(capacity=capacity, eviction="reservoir", **options)


def store(buffer, start, stop, size):
    for first in range(start, stop, size):
        if size == 1:
            buffer.add({"x": first})
        else:
            buffer.extend(numbered(first, min(first + size, stop)))


def assert_ten_equal_shares(counts):
    """Pearson's test. With 9 degrees of freedom, chance exceeds 27.9 once in 1,000 seeds."""
    counts = np.array(counts)
    assert len(counts) == 10
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 27.9, counts


def assert_uniform(buffer, start, stop):
    x = np.array(contents(buffer))
    assert len(set(x)) == len(x) == buffer.info().capacity
    assert_ten_equal_shares(np.bincount((x - start) * 10 // (stop - start), minlength=10))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_each_pair_of_five_items_is_kept_equally_often_after_every_clear(reservoir, size):
    buffer, kept = reservoir(2), Counter()
    for _ in range(500):
        store(buffer, 0, 5, size)
        kept[tuple(contents(buffer))] += 1
        buffer.clear()
    assert_ten_equal_shares([kept[pair] for pair in itertools.combinations(range(5), 2)])


@pytest.mark.parametrize("size", [70, 2500, 20_000])
def test_every_part_of_a_long_run_has_its_share_whatever_its_priority(reservoir, size):
    buffer = reservoir(1000, kind="prioritized")
    for first in range(0, 20_000, size):
        items = numbered(first, min(first + size, 20_000))
        buffer.extend(items, priorities=items["x"] + 1)
    assert_uniform(buffer, 0, 20_000)
    batch, total = buffer.sample(100), sum(contents(buffer)) + 1000
    np.testing.assert_allclose(batch.probabilities, (batch["x"] + 1) / total)


def test_the_size_of_the_stores_does_not_change_what_a_seed_keeps(reservoir):
    buffers = {size: reservoir(5) for size in (1, 2, 3, 7, 200)}
    for size, buffer in buffers.items():
        store(buffer, 0, 200, size)
    assert len({tuple(contents(buffer)) for buffer in buffers.values()}) == 1


@pytest.mark.parametrize("how", ["crash", "restart", "restore"])
def test_the_count_since_the_last_clear_survives(server, how):
    with server.client() as client:
        options = {"capacity": 1000, "eviction": "reservoir", "seed": 0}
        buffer = client.create_buffer("b", durability="journal", **options)
        store(buffer, 0, 50_000, 50_000)
        buffer.clear()
        store(buffer, 0, 9900, 700)
        # Most of these are journaled without any item.
        store(buffer, 9900, 10_000, 1)
        if how == "restore":
            saved = buffer.snapshot()
            buffer.clear()
            store(buffer, 0, 3000, 3000)
            buffer.restore(saved)
        else:
            getattr(server, how)()
        store(buffer, 10_000, 20_000, 700)
        assert_uniform(buffer, 0, 20_000)
        undisturbed = client.create_buffer("u", **options)
        store(undisturbed, 0, 50_000, 50_000)
        undisturbed.clear()
        store(undisturbed, 0, 20_000, 20_000)
        assert contents(buffer) == contents(undisturbed)


def test_a_dropped_item_has_an_id_that_is_stale_and_counts_as_evicted(reservoir, shared_server):
    buffer = reservoir(10)
    ids = np.concatenate([buffer.extend(numbered(x, x + 4)) for x in range(0, 400, 4)])
    assert (np.diff(ids) > 0).all()
    batch = buffer.get(ids)
    assert (batch.stale, batch.ids.tolist()) == (390, ids[batch["x"]].tolist())
    assert buffer.update_priorities(ids, np.arange(400)).stale == 390
    assert buffer.get(ids).priorities.tolist() == batch["x"].tolist()
    info = buffer.info()
    assert (info.inserted, info.evicted, info.size) == (400, 390, 10)
    watched = httpx.get(f"{shared_server.url}/watch/buffers/{buffer.name}", trust_env=False)
    assert watched.status_code == 200


def test_the_next_items_take_the_room_that_delete_frees(reservoir):
    buffer = reservoir(10)
    store(buffer, 0, 10_000, 10_000)
    buffer.delete(buffer.ids()[:3])
    left = contents(buffer)
    store(buffer, 10_000, 10_003, 3)
    assert contents(buffer) == [*left, 10_000, 10_001, 10_002]


def test_the_limiter_counts_dropped_items(reservoir):
    buffer = reservoir(2, samples_per_insert=1, tolerance=0)
    store(buffer, 0, 101, 101)
    buffer.sample(99, timeout=0)
    with pytest.raises(WaitTimeoutError, match="sampling is 1 item behind"):
        buffer.add({"x": 0}, timeout=0)


def test_frames_and_text_stay_with_their_items_and_dropped_ones_take_no_room(server):
    def items(x):
        frames = np.stack([np.random.default_rng(n).integers(0, 256, (16, 16)) for n in x])
        return {"x": np.array(x), "obs": frames.astype(np.uint8), "text": ["a" * n for n in x]}

    schema = {"x": Field("int64"), "obs": Field("uint8", (16, 16)), "text": Field("str")}
    options = {"capacity": 8, "schema": schema, "frames": {"obs": None}, "seed": 0}
    with server.client() as client:
        buffer = client.create_buffer("b", eviction="reservoir", durability="journal", **options)
        for first in range(0, 600, 3):
            buffer.extend(items(range(first, first + 3)))
        kept = items(contents(buffer))
        fresh = client.create_buffer("fresh", **options)
        fresh.extend(kept)
        expected_bytes = fresh.info().stored_bytes
        for step in (lambda: None, server.crash, server.restart):
            step()
            batch = buffer.get(buffer.ids())
            assert batch["text"] == kept["text"]
            np.testing.assert_array_equal(batch["obs"], kept["obs"])
            assert buffer.info().stored_bytes == expected_bytes


def test_a_writers_episodes_are_counted_in_full_and_never_joined_across_a_gap(
    reservoir, make, tmp_path
):
    buffer = reservoir(300)
    with buffer.writer(batch_size=2) as writer:
        for first in range(0, 600, 3):
            writer.extend(steps(first, first + 3))
            writer.flush()
            writer.end_episode()
    info, kept = buffer.info(), contents(buffer)
    assert (info.episodes_ended, info.recent_lengths) == (200, [3] * 100)
    assert info.recent_returns == [3 * first + 3 for first in range(300, 600, 3)]
    runs = [[first, first + 1, first + 2] for first in range(0, 600, 3)]
    whole = [run for run in runs if set(run) <= set(kept)]
    assert 0 < len(whole) < 100
    assert info.episodes == len(whole)
    batch = buffer.sample(300, replace=False, gamma=0.5)
    assert (batch["truncated"] == (batch["x"] % 3 == 2)).all()

    copy = make(capacity=300)
    datasets.save(buffer, tmp_path / "kept.npz")
    datasets.load(tmp_path / "kept.npz", copy)
    assert [episode["x"].tolist() for episode in copy.episodes()] == whole
    batch = copy.sample(300, replace=False, n_step=2, gamma=1.0)
    reach = {x: x + 1 + (x % 3 < 2 and x + 1 in kept) for x in kept}
    assert dict(zip(batch["x"].tolist(), batch["next_x"].tolist(), strict=True)) == reach


def test_an_import_that_is_too_large_needs_evict_and_leaves_a_uniform_sample(reservoir, tmp_path):
    np.savez(tmp_path / "run.npz", **steps(0, 10_000, "terminated"))
    buffer = reservoir(1000)
    with pytest.raises(ConflictError, match="has room for 1,000"):
        datasets.load(tmp_path / "run.npz", buffer)
    assert datasets.load(tmp_path / "run.npz", buffer, evict=True).steps == 10_000
    assert_uniform(buffer, 0, 10_000)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_bytes": 1000}, "max_bytes"),
        ({"max_times_sampled": 3}, "max_times_sampled=3"),
        ({"kind": "queue"}, "max_times_sampled=1"),
    ],
)
def test_options_that_would_bias_the_sample_are_refused(reservoir, options, named):
    with pytest.raises(InvalidRequestError, match=f"{named} cannot work with eviction='reservoir'"):
        reservoir(10, **options)


def test_shards_are_refused_and_keep_no_part_of_the_buffer(shared_shards):
    with Client([server.url for server in shared_shards]) as client:
        with pytest.raises(InvalidRequestError, match="shards cannot work with eviction='reserv"):
            client.create_buffer("b", capacity=9, eviction="reservoir")
        assert client.buffers() == []


def test_draws_of_several_steps_are_refused(reservoir):
    buffer = reservoir(10)
    buffer.add_episode(steps(0, 5, "terminated"))
    draws = {
        "n_step=2": lambda: buffer.sample(1, n_step=2, gamma=0.9),
        "sequence_length=2": lambda: buffer.sample(1, sequence_length=2, pad=True),
        "hindsight": lambda: buffer.sample(1, hindsight=Hindsight(np.add)),
        "sample_episodes": lambda: buffer.sample_episodes(1),
        r"episodes\(\)": buffer.episodes,
    }
    for named, draw in draws.items():
        with pytest.raises(InvalidRequestError, match=f"{named} cannot work with eviction='reserv"):
            draw()

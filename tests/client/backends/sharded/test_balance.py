"""Where stores go."""

import contextlib

import numpy as np
import pytest

from harness import contents, numbered, steps
from replayhub import Field, InvalidRequestError, SchemaError
from replayhub._backends.sharded.state.placement import Placement


def shard_sizes(buffer):
    return np.bincount(buffer.ids() >> 53, minlength=3).tolist()


@pytest.mark.parametrize("piece", [1, 7, 400, 1000])
def test_stores_of_any_size_fill_the_whole_capacity_before_any_is_evicted(make, piece):
    buffer = make(capacity=1000)
    for start in range(0, 1000, piece):
        buffer.extend(numbered(start, min(start + piece, 1000)))
    assert contents(buffer) == list(range(1000))
    for start in range(1000, 4000, max(piece, 7)):
        buffer.extend(numbered(start, start + max(piece, 7)))
    assert min(contents(buffer)) > 2500


@pytest.mark.parametrize("way", ["extend", "episodes", "endless"])
def test_no_shard_keeps_old_items_through_stores_larger_than_the_buffer(make, way):
    rng = np.random.default_rng(0)
    for seed in range(20):
        buffer, items = make(capacity=300, seed=seed), numbered(0, 2000)
        if way == "episodes":
            items["done"] = rng.random(2000) < 0.3
        with buffer.writer(batch_size=2000) as writer:
            for rows in np.split(np.arange(2000), np.sort(rng.integers(1, 250, seed % 4))):
                part = {name: column[rows] for name, column in items.items()}
                (buffer if way == "extend" else writer).extend(part)
                writer.flush()
        assert min(contents(buffer)) >= (1700 if way == "endless" else 1400)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("flags", [{}, {"done": np.zeros(3500, bool)}])
def test_one_endless_stream_fills_every_shard_and_keeps_them_fresh(make, flags, seed):
    buffer = make(capacity=900, seed=seed)
    with buffer.writer(batch_size=64) as writer:
        writer.extend({**numbered(0, 3500), **flags})
    assert contents(buffer) == list(range(2600, 3500))
    windows = buffer.sample(500, sequence_length=50)["x"]
    assert (np.diff(windows) == 1).all()


@pytest.mark.parametrize("batch_size", [5, 1024])
def test_episodes_stay_whole_on_one_shard_and_the_shards_fill_evenly(make, batch_size):
    buffer, rng = make(capacity=3000), np.random.default_rng(0)
    x = np.arange(2500)[:, None] + np.arange(4) * 10_000
    ends, by_call = rng.random((2500, 4)) < 0.05, rng.random((2500, 4)) < 0.01
    with buffer.writer(num_envs=4, batch_size=batch_size) as writer:
        for t in range(2500):
            writer.add({"x": x[t], "reward": np.ones(4), "done": ends[t]})
            writer.end_episode(np.flatnonzero(by_call[t]))
    ends |= by_call
    assert shard_sizes(buffer) == [1000] * 3
    episodes = list(buffer.episodes())
    for episode in episodes:
        env, t = np.divmod(episode["x"], 10_000)
        assert len(set(episode.ids >> 53)) == len(set(env)) == 1
        assert ends[t[0] - 1 : t[-1] + 1, env[0]].tolist() == [1, *[0] * (len(t) - 1), 1]
    held = set(contents(buffer))
    ended = [run for n in range(4) for run in np.split(x[:, n], ends[:, n].nonzero()[0] + 1)[:-1]]
    assert sorted(episode["x"].tolist() for episode in episodes) == sorted(
        run.tolist() for run in ended if held.issuperset(run)
    )
    # With so few streams, none is older than twice the capacity, however batches were joined.
    assert min(n % 10_000 for n in held) >= 1000
    info = buffer.info()
    assert (info.episodes_ended, info.recent_returns) == (ends.sum(), info.recent_lengths)


def oldest_age(buffer, writers, streams, lengths, *, steps_a_store=1, fills=4):
    """In capacities, the most that it ever was. Each item holds its place among all that came."""
    rng, capacity = np.random.default_rng(0), buffer.info().capacity
    left = rng.choice(lengths, (writers, streams)) if lengths else None
    stored = oldest = turns = 0
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(buffer.writer(num_envs=streams)) for _ in range(writers)]
        while stored < fills * capacity:
            number = turns % writers
            for _ in range(steps_a_store):
                item = numbered(stored, stored := stored + streams)
                if left is not None:
                    left[number] -= 1
                    item["done"] = ended = left[number] == 0
                    left[number, ended] = rng.choice(lengths, ended.sum())
                opened[number].add(item)
            opened[number].flush()
            turns += 1
            if turns % max(capacity // (12 * streams * steps_a_store), 1) == 0:
                oldest = max(oldest, stored - min(contents(buffer)))
    return oldest / capacity


@pytest.mark.parametrize(
    ("writers", "streams", "lengths", "most"),
    [
        # Each shard has at least `streams // 3` of the streams, however long the episodes are.
        (1, 64, [50], 64 / 63),
        (1, 64, range(5, 100), 64 / 63),
        (1, 4, [450], 4 / 3),
        (1, 5, range(150, 450), 5 / 3),
        (4, 16, range(5, 100), 16 / 15),
        # The episodes in progress are a small part of the capacity.
        (1, 4, range(2, 12), 2),
        (1, 1, [50], 2),
        (8, 1, range(5, 30), 2),
        # Streams without ends are cut.
        (1, 64, None, 1),
        (5, 1, None, 2),
    ],
)
def test_the_age_of_the_oldest_item_is_bounded(make, writers, streams, lengths, most):
    steps_a_store = max(32 // streams, 1)
    age = oldest_age(make(capacity=1500), writers, streams, lengths, steps_a_store=steps_a_store)
    # Each writer has stored a batch at a time.
    assert age <= most + 2 * writers * streams * steps_a_store / 1500


def test_batches_that_are_smaller_than_a_step_share_the_streams_out_too(make):
    buffer = make(capacity=600)
    with buffer.writer(num_envs=60, batch_size=20) as writer:
        for step in range(30):
            writer.add({"x": np.full(60, step), "done": np.zeros(60, bool)})
    assert sorted(contents(buffer)) == np.repeat(np.arange(20, 30), 60).tolist()


@pytest.mark.parametrize("ending", [1, 30])
def test_an_early_end_does_not_stop_the_streams_being_shared_out(make, ending):
    buffer = make(capacity=3000)
    with buffer.writer(num_envs=30, batch_size=60) as writer:
        for step in range(150):
            writer.add({"x": np.full(30, step), "done": (np.arange(30) < ending) & (step == 0)})
    assert sorted(contents(buffer)) == np.repeat(np.arange(50, 150), 30).tolist()


def test_one_busy_stream_among_quiet_ones_still_goes_round(make):
    buffer = make(capacity=900)
    with buffer.writer(num_envs=6) as writer:
        for step in range(3000):
            x, busy = np.full(6, step), np.arange(6) == 0
            writer.add({"x": x, "done": x % 30 == 29}, mask=busy | (step % 100 == 29))
            if step % 10 == 9:
                writer.flush()
    assert min(contents(buffer)) >= 3000 - 2 * 900


def test_a_divided_store_carries_frames_text_and_priorities(make):
    rng = np.random.default_rng(0)
    film = rng.integers(0, 256, (64, 5, 5), np.uint8)
    items = {
        "obs": np.stack([film[:60], film[1:61]], 1),
        "next_obs": np.stack([film[1:61], film[2:62]], 1),
        "tokens": [[list(range(n % 4)), [n]] for n in range(60)],
        "say": ["é" * n for n in range(60)],
    }
    schema = dict.fromkeys(("obs", "next_obs"), Field("uint8", (2, 5, 5)))
    schema |= {"tokens": Field("int64", (2, None)), "say": Field("str")}
    buffer = make(capacity=60, schema=schema, frames={"obs": 0, "next_obs": 0})
    ids, order = buffer.extend(items, np.arange(60)), rng.permutation(60)
    buffer.update(ids.reshape(6, 10), {"say": np.reshape([f"{n}" for n in range(60)], (6, 10))})
    got = buffer.get(ids[order])
    assert shard_sizes(buffer) == [20] * 3
    assert got.priorities.tolist() == order.tolist() == list(map(int, got["say"]))
    assert [[row.tolist() for row in pair] for pair in got["tokens"]] == [
        items["tokens"][n] for n in order
    ]
    np.testing.assert_equal(
        (got["obs"], got["next_obs"]), (items["obs"][order], items["next_obs"][order])
    )


def test_a_divided_store_or_update_is_refused_whole(make):
    buffer = make(capacity=30)
    ids, late = buffer.extend(numbered(0, 30)), np.append(np.arange(29), 0.5)
    with pytest.raises(SchemaError, match=r"0\.5"):
        buffer.extend({"x": late})
    with pytest.raises(SchemaError, match=r"0\.5"):
        buffer.update(ids[::-1], {"x": late})
    assert (contents(buffer), buffer.info().inserted) == (list(range(30)), 30)


def test_a_divided_store_that_a_later_shard_refuses_is_taken_back(make):
    buffer = make(capacity=30, max_bytes=3000)
    with pytest.raises(InvalidRequestError, match="can never fit"):
        buffer.extend({"say": ["a"] * 29 + ["a" * 1001]})
    assert (len(buffer), buffer.info().deleted) == (0, 20)


def test_whole_episodes_go_where_they_fit(make):
    buffer = make(capacity=30)
    for start in (0, 10, 20):
        buffer.add_episode(steps(start, start + 9, "terminated"))
    assert shard_sizes(buffer) == [9] * 3


def test_seeded_actors_that_start_together_spread_over_the_shards(make):
    shard_map = make(capacity=3000)._backend._cache.current().shard_map
    firsts = [Placement(shard_map).choose(1, whole=False, endless=False)[0] for _ in range(60)]
    assert np.bincount([shard.number for shard in firsts], minlength=3).min() >= 10


def test_a_store_that_does_not_wait_finds_the_room_that_a_sample_made(make):
    queue = make("queue", capacity=30)
    for start in range(0, 120, 10):
        if start >= 30:
            assert queue.sample(10)["x"][0] == start - 30
        queue.extend(numbered(start, start + 10), timeout=0)


def test_a_writer_fills_max_bytes_with_items_whose_size_no_shard_knows_yet(make):
    buffer = make(capacity=3000, max_bytes=30_000)
    with buffer.writer() as writer:
        writer.extend({"x": np.arange(240), "say": [f"{n:100}" for n in range(240)]})
        with pytest.raises(InvalidRequestError, match="can never fit"):
            writer.add({"x": 0, "say": "a" * 15_000})
    assert contents(buffer) == list(range(240))

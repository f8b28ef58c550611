"""`sampler="least_sampled"`: the lowest `times_sampled` first, and the oldest among equals."""

import itertools

import numpy as np
import pytest

from harness import contents, numbered, steps
from replayhub import Client, InvalidRequestError

pytestmark = pytest.mark.also_on_shards


def drawn(buffer, *sizes):
    return [buffer.sample(n, timeout=0)["x"].tolist() for n in sizes]


def test_items_take_turns_and_a_new_one_catches_up(make):
    buffer = make(sampler="least_sampled", capacity=9)
    buffer.extend(numbered(0, 5))
    assert drawn(buffer, 3, 3, 4) == [[0, 1, 2], [3, 4, 0], [1, 2, 3, 4]]
    buffer.add({"x": 5})
    assert drawn(buffer, 2, 2, 2) == [[5, 0], [5, 1], [2, 3]]
    batch = buffer.sample(3)
    assert (batch["x"].tolist(), batch.times_sampled.tolist()) == ([4, 5, 0], [3, 3, 4])
    assert batch.probabilities.tolist() == batch.weights.tolist() == [1, 1, 1]


@pytest.mark.parametrize("limit", [None, 3])
def test_the_order_follows_stores_evictions_deletes_and_consuming_draws(make, limit):
    buffer = make(sampler="least_sampled", capacity=30, max_times_sampled=limit)
    rng, counts = np.random.default_rng(0), {}
    for first in range(0, 600, 10):
        buffer.extend(numbered(first, first + int(rng.integers(3, 10))))
        buffer.delete(rng.choice(buffer.ids(), 1))
        counts = {x: counts.get(x, 0) for x in contents(buffer)}
        n = int(rng.integers(1, len(counts) + 1))
        expected = sorted(counts, key=lambda x: (counts[x], x))[:n]
        assert drawn(buffer, n) == [expected]
        counts |= {x: counts[x] + 1 for x in expected}
        assert contents(buffer) == [x for x, count in counts.items() if count != limit]


def test_batches_go_round_in_order_and_reading_does_not_count(make):
    buffer = make(sampler="least_sampled", capacity=7)
    ids = buffer.extend(numbered(0, 7))
    buffer.get(ids[:2])
    next(buffer.epoch(3))
    with buffer.batches(3, prefetch=0) as batches:
        rows = np.concatenate([next(batches)["x"] for _ in range(14)])
    assert rows.tolist() == [*range(7)] * 6


def test_prefetched_batches_may_swap_places_but_each_continues_the_round(make):
    buffer = make(sampler="least_sampled", capacity=7)
    buffer.extend(numbered(0, 7))
    with buffer.batches(3) as batches:
        for batch in itertools.islice(batches, 30):
            turns = (batch.times_sampled - 1) * 7 + batch["x"]
            assert (turns - turns[0]).tolist() == [0, 1, 2]
            assert turns[0] % 3 == 0


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("how", "limit", "expected"),
    [("restart", None, [4, 5, 0]), ("crash", 9, [4, 5, 0]), ("crash", None, [1, 2, 3])],
)
def test_the_counts_survive_unless_a_crash_takes_back_draws_that_consume_nothing(
    start_server, shards, how, limit, expected
):
    servers = [start_server() for _ in range(shards)]
    with Client([server.url for server in servers]) as client:
        buffer = client.create_buffer(
            "b", capacity=6, sampler="least_sampled", max_times_sampled=limit, durability="journal"
        )
        buffer.extend(numbered(0, 6))
        assert drawn(buffer, 1) == [[0]]
        saved = buffer.snapshot()
        assert drawn(buffer, 3) == [[1, 2, 3]]
    for server in servers:
        getattr(server, how)()
    with Client([server.url for server in servers]) as client:
        buffer = client.buffer("b")
        assert drawn(buffer, 3) == [expected]
        buffer.restore(saved)
        assert drawn(buffer, 6) == [[1, 2, 3, 4, 5, 0]]


def test_n_step_counts_only_the_first_step_and_windows_are_refused(make):
    buffer = make(sampler="least_sampled")
    ids = buffer.add_episode(steps(0, 4, "terminated"))
    assert buffer.sample(2, n_step=2, gamma=1.0)["reward"].tolist() == [0 + 1, 1 + 2]
    assert buffer.get(ids).times_sampled.tolist() == [1, 1, 0, 0]
    for options in ({"sequence_length": 2}, {"replace": True}):
        with pytest.raises(InvalidRequestError, match="sampler='least_sampled'"):
            buffer.sample(1, **options)

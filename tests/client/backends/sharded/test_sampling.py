"""Samples from shards are those of one buffer."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

import replayhub
from harness import numbered, until, waiting
from replayhub import WaitTimeoutError


@pytest.fixture
def uneven(make):
    """Shards of 60, 6 and 0 items. The 6 have 100 times the priorities of the 60, in sum."""

    def uneven(kind, **options):
        buffer = make(kind, 180, **options)
        ids = buffer.extend(numbered(0, 180))
        large, small, empty = (ids[ids >> 53 == number] for number in range(3))
        buffer.delete(np.concatenate([small[6:], empty]))
        kept = np.concatenate([large, small[:6]])
        priorities = np.concatenate([np.arange(1.0, 61), np.arange(1, 7) * 183_000 / 21])
        buffer.update(kept, numbered(0, 66))
        buffer.update_priorities(kept, priorities)
        return buffer, priorities

    return uneven


@pytest.mark.parametrize(
    ("kind", "options"),
    [("uniform", {}), ("prioritized", {}), ("prioritized", {"stratified": False})],
)
def test_frequencies_are_those_of_the_whole_buffer_in_any_slice(uneven, kind, options):
    buffer, priorities = uneven(kind, **options)
    mass = priorities if kind == "prioritized" else np.ones(66)
    with buffer.batches(8000) as batches:
        drawn = np.array([batch["x"] for batch in itertools.islice(batches, 150)])
    for rows in (drawn, drawn[:, :4000]):
        counts = np.bincount(rows.ravel(), minlength=66)
        assert chisquare(counts, mass / mass.sum() * rows.size).pvalue > 0.001


def test_single_draws_by_short_lived_clients_are_fair(uneven, client):
    buffer, _ = uneven("uniform")
    drawn = [replayhub.Client(client.url).buffer(buffer.name).sample(1) for _ in range(150)]
    assert 4 <= sum(batch["x"][0] >= 60 for batch in drawn) <= 26


def test_draws_without_replacement_are_fair(uneven):
    buffer, _ = uneven("fifo")
    batches = [buffer.sample(20)["x"] for _ in range(400)]
    assert {len(set(batch)) for batch in batches} == {20}
    assert chisquare(np.bincount(np.concatenate(batches))).pvalue > 0.001


@pytest.mark.parametrize("normalize", ["batch", "buffer", "none"])
def test_weights_equal_those_of_one_server(uneven, shared_server, normalize):
    buffer, priorities = uneven("prioritized", alpha=0.7, epsilon=0.01, beta=0.6)
    with shared_server.client() as alone:
        twin = alone.create_buffer("twin", kind="prioritized", capacity=66, alpha=0.7, epsilon=0.01)
        twin.extend(numbered(0, 66), priorities)
        theirs = twin.sample(66, replace=False, beta=0.6, normalize=normalize)
        alone.delete_buffer("twin")
    by_x = theirs["x"].argsort()
    for ours in (
        buffer.sample(50_000, normalize=normalize),
        buffer.sample(66, replace=False, normalize=normalize),
    ):
        assert set(ours["x"]) == set(range(66))
        np.testing.assert_allclose(ours.probabilities, theirs.probabilities[by_x][ours["x"]])
        np.testing.assert_allclose(ours.weights, theirs.weights[by_x][ours["x"]], rtol=1e-6)


def test_a_shard_that_is_not_asked_is_heard_again(uneven, client):
    buffer, _ = uneven("prioritized")
    other = replayhub.Client(client.url).buffer(buffer.name)
    with buffer.batches(16) as batches:
        next(batches)
        ids = other.extend(numbered(100, 214), np.zeros(114))
        other.update_priorities(ids[ids >> 53 == 2], np.full(60, 1e12))
        until(lambda: set(next(batches).ids >> 53) == {2})
        # Updates reach a shard that has no mass left to be asked for.
        light = buffer.ids()[:1]
        batches.update_priorities(light, [1e20])
        until(lambda: set(next(batches).ids) == set(light))


def test_min_size_is_that_of_the_whole_buffer(make, background):
    buffer = make(capacity=30, min_size=25)
    buffer.extend(numbered(0, 24))
    with pytest.raises(WaitTimeoutError, match="it holds 24 items and min_size is 25"):
        buffer.sample(1, timeout=0)
    learner = background(buffer.sample, 500)
    waiting(buffer)
    buffer.add({"x": 24})
    assert set(learner.result()["x"]) == set(range(25))
    buffer.configure(min_size=26)
    with buffer.batches(1) as batches:
        consumer = background(list, batches)
        until(lambda: "min_size is 26" in "".join(buffer.info().waiting))
    assert consumer.result() == []


def test_a_queue_keeps_its_order_and_needs_no_shard_to_hold_a_batch(make, background):
    queue = make("queue", capacity=30)
    with queue.writer(batch_size=7) as writer:
        learner = background(lambda: [queue.sample(25)["x"] for _ in range(8)])
        writer.extend(numbered(0, 200))
    assert np.concatenate(learner.result()).tolist() == list(range(200))


def test_learners_that_race_for_a_queue_get_each_item_once(make, client, background):
    queue = make("queue", capacity=90)

    def learn():
        own = replayhub.Client(client.url).buffer(queue.name)
        return [x for _ in range(20) for x in own.sample(10)["x"]]

    learners = [background(learn) for _ in range(3)]
    with queue.writer(batch_size=13) as writer:
        writer.extend(numbered(0, 600))
    assert Counter(x for learner in learners for x in learner.result()) == Counter(range(600))


def test_seeded_learners_that_start_together_draw_different_items(make, client):
    buffer = make("prioritized", 3000)
    buffer.extend(numbered(0, 3000))
    learners = [replayhub.Client(client.url).buffer(buffer.name) for _ in range(4)]
    for learner in learners:
        # As if each had got this far before any had drawn.
        learner._backend._cache.current().stats.rng()
    batches = [frozenset(learner.sample(4, replace=False)["x"]) for learner in learners]
    assert len(set(batches)) == 4

"""Frequencies are tested by chi-square, with seeds, so a pass or a failure repeats."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from harness import contents, numbered
from replayhub import InvalidRequestError, WaitTimeoutError

pytestmark = pytest.mark.also_on_shards


def assert_fits(counts, shares):
    expected = np.array(shares) / np.sum(shares) * np.sum(counts)
    assert chisquare(counts, expected).pvalue > 0.001


def draws(buffer, n, count, **options):
    with buffer.batches(n, prefetch=0, **options) as batches:
        return [batch["x"].tolist() for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "uniform"},
        {"kind": "random_replace"},
        {"kind": "prioritized"},
        {"kind": "prioritized", "stratified": False},
        {"kind": "prioritized", "alpha": 0.6},
    ],
    ids=str,
)
def test_frequencies_with_replacement(make, options):
    buffer = make(capacity=300, **options)
    ids = buffer.extend(numbered(0, 450), 1 + np.arange(450) % 7)
    buffer.delete(ids[::5])
    live = np.array(contents(buffer))
    exponent = options.get("alpha", 1) if options["kind"] == "prioritized" else 0
    counts = np.bincount(np.ravel(draws(buffer, 100, 600)), minlength=450)
    assert counts[live].sum() == 60_000
    assert_fits(counts[live], (1.0 + live % 7) ** exponent)


@pytest.mark.parametrize(("kind", "mass"), [("fifo", [1, 1, 1, 1]), ("prioritized", [1, 2, 3, 8])])
def test_frequencies_without_replacement_are_those_of_successive_draws(make, kind, mass):
    buffer = make(kind)
    buffer.extend(numbered(0, 4), [1, 2, 3, 8])
    counts = Counter(map(tuple, draws(buffer, 2, 3000, replace=False)))
    total, pairs = sum(mass), list(itertools.permutations(range(4), 2))

    def chance(a, b):
        return mass[a] / total * mass[b] / (total - mass[a])

    assert set(counts) == set(pairs)
    # Rows are shuffled, so both orders of a pair are equally likely.
    assert_fits([counts[pair] for pair in pairs], [chance(a, b) + chance(b, a) for a, b in pairs])
    batch = buffer.sample(4, replace=False)
    assert batch.probabilities.tolist() == [mass[x] / total for x in batch["x"]]


def test_the_first_row_of_a_stratified_batch_is_a_fair_sample(make):
    buffer = make("prioritized")
    buffer.extend(numbered(0, 4), [1, 2, 3, 4])
    batches = np.array(draws(buffer, 10, 1500))
    assert (np.sort(batches) == [0, 1, 1, 2, 2, 2, 3, 3, 3, 3]).all()
    assert_fits(np.bincount(batches[:, 0]), [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [("oldest", [1, 2, 3]), ("newest", [5, 4, 3]), ("highest_priority", [2, 4, 1])],
)
def test_ordered_samplers_return_the_same_distinct_items_with_certainty(make, sampler, expected):
    buffer = make(capacity=5, sampler=sampler)
    buffer.extend(numbered(0, 6), [9, 3, 5, 1, 5, 2])
    assert draws(buffer, 3, 5) == [expected] * 5
    batch = buffer.sample(3)
    assert batch.probabilities.tolist() == batch.weights.tolist() == [1, 1, 1]
    assert batch.times_sampled.tolist() == [6, 6, 6]
    with pytest.raises(InvalidRequestError, match=f"sampler='{sampler}' never repeats"):
        buffer.sample(1, replace=True)


@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_random_eviction_picks_each_item_equally_and_keeps_the_new_one(make):
    buffer = make("random_replace", 5)
    before = list(buffer.extend(numbered(0, 5)))
    ranks = []
    for x in range(5, 800):
        newest = buffer.add({"x": x})
        after = list(buffer.ids())
        assert after[-1] == newest
        ranks.append(before.index((set(before) - set(after)).pop()))
        before = after
    assert_fits(np.bincount(ranks), [1] * 5)


@pytest.mark.parametrize("eviction", ["oldest", "random", "lowest_priority"])
@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_a_batch_beyond_the_capacity_acts_like_its_items_one_by_one(make, eviction):
    whole, single = make(capacity=7, eviction=eviction), make(capacity=7, eviction=eviction)
    priorities = np.random.default_rng(0).integers(0, 6, 40)
    for part in (slice(0, 3), slice(3, 40)):
        whole.extend({"x": np.arange(40)[part]}, priorities[part])
    for x, priority in enumerate(priorities):
        single.add({"x": x}, priority)
    assert contents(whole) == contents(single)
    assert contents(whole)[-1] == 39
    assert whole.info().evicted == 33


def test_the_same_seed_gives_the_same_draws(make):
    def run(seed):
        buffer = make("prioritized", 50, eviction="random", seed=seed)
        buffer.extend(numbered(0, 80))
        return draws(buffer, 8, 3), [batch["x"].tolist() for batch in buffer.epoch(25)]

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)


def test_a_sample_waits_for_min_size_and_says_so(make, background):
    buffer = make(min_size=10)
    buffer.extend(numbered(0, 4))
    message = f"no sample from '{buffer.name}' within 0.05 s: it holds 4 items and min_size is 10"
    with pytest.raises(WaitTimeoutError, match=message):
        buffer.sample(2, timeout=0.05)
    pending = background(buffer.sample, 2)
    buffer.extend(numbered(4, 10))
    assert len(pending.result()) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 11, "replace": False}, "11 distinct items can never be drawn.*capacity is 10"),
        ({"n": 0}, "batch size is 0"),
        ({"n": 2.5}, "batch size is 2.5, but must be an integer"),
        ({"n": 1, "beta": -1}, "beta is -1"),
        ({"n": 1, "beta": lambda step: 1}, r"only batches\(\) takes a function"),
        ({"n": 1, "replace": "no"}, "replace is 'no'"),
        ({"n": 1, "normalize": "max"}, "normalize is 'max'"),
        ({"n": 1, "fields": ["xx"]}, "no field 'xx'; did you mean 'x'"),
        ({"n": 1, "timeout": -1}, "timeout is -1"),
    ],
)
def test_a_sample_that_can_never_be_served_fails_at_once(make, arguments, message):
    buffer = make(capacity=10, min_size=5)
    buffer.add({"x": 1})
    with pytest.raises(InvalidRequestError, match=message):
        buffer.sample(**{"timeout": np.inf, **arguments})

import math

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import replayhub
from harness import chains, contents, steps, waiting
from replayhub import InvalidRequestError, WaitTimeoutError

pytestmark = pytest.mark.also_on_shards


@pytest.fixture
def buffer(make):
    """Episodes of 3 and 4 steps, and 2 steps of an unfinished one."""
    buffer = make("prioritized")
    with buffer.writer() as writer:
        for part in (steps(1, 4, "terminated"), steps(4, 8, "truncated"), steps(8, 10)):
            writer.extend(part)
    return buffer


@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_windows_never_wrap_from_the_newest_step_to_the_oldest(make, kind):
    buffer = make(kind, 5)
    with buffer.writer() as writer:
        writer.extend(steps(0, 7))
    assert chains(buffer, sequence_length=3) == [[2, 3, 4], [3, 4, 5], [4, 5, 6]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 2, 3], [4, 5, 6], [5, 6, 7]]),
        ({"stride": 2}, [[1, 2, 3], [4, 5, 6]]),
        ({"stride": 2, "pad": True}, [[1, 2, 3], [3, 0, 0], [4, 5, 6], [6, 7, 0], [8, 9, 0]]),
        ({"stride": 2, "cross_episodes": True}, [[1, 2, 3], [3, 4, 5], [4, 5, 6], [6, 7, 8]]),
    ],
    ids=str,
)
def test_each_option_picks_its_windows(buffer, options, expected):
    assert chains(buffer, sequence_length=3, **options) == expected


def test_a_padded_window_marks_its_real_steps_and_episode_starts(buffer):
    ids = buffer.ids()
    buffer.update_priorities(ids, np.arange(9) == 6)
    options = {"sequence_length": 4, "pad": True, "cross_episodes": True, "first_only": ["next_x"]}
    batch = buffer.sample(1, n_step=2, gamma=0.5, **options)
    assert (batch["x"].tolist(), batch["next_x"].tolist()) == ([[7, 8, 9, 0]], [8])
    assert batch["reward"].tolist() == [[7, 12.5, 9, 0]]
    assert batch.discounts.tolist() == [[0.5, 0.25, 0.5, 0]]
    assert (batch.ids.tolist(), batch.step_ids.tolist()) == ([ids[6]], [[*ids[6:], -1]])
    assert (batch.mask.tolist(), batch.is_first.tolist()) == ([[1, 1, 1, 0]], [[0, 1, 0, 0]])
    assert buffer.info().sampled == 3
    tensors = replayhub.concat([batch, batch]).torch()
    assert (tensors.mask.dtype, tensors.discounts.shape) == (torch.bool, (2, 4))
    assert isinstance(tensors.step_ids, np.ndarray)


def test_probabilities_and_weights_are_those_among_valid_windows(buffer):
    buffer.configure(stratified=False)
    chains(buffer, sequence_length=3)
    buffer.update_priorities(buffer.ids(), [1, 50, 50, 3, 4, 50, 0.01, 50, 50])
    expected = {"none": [8 / 3, 8 / 9, 2 / 3], "buffer": [1, 1 / 3, 1 / 4]}
    for normalize, weights in expected.items():
        batch = buffer.sample(8000, sequence_length=3, beta=1, normalize=normalize)
        starts, rows, counts = np.unique(batch["x"][:, 0], return_index=True, return_counts=True)
        assert starts.tolist() == [1, 4, 5]
        assert batch.probabilities[rows].tolist() == [1 / 8, 3 / 8, 4 / 8]
        assert batch.weights[rows] == pytest.approx(weights)
        assert chisquare(counts, [1000, 3000, 4000]).pvalue > 0.001
    buffer.configure(alpha=0)
    assert set(buffer.sample(9, sequence_length=3).probabilities) == {1 / 3}


def test_one_valid_window_among_many_steps_is_found(make):
    buffer = make(capacity=200_000)
    with buffer.writer(batch_size=50_000) as writer:
        x = np.arange(200_000)
        writer.extend({"x": x, "done": (x < 70_000) | (x >= 70_063)})
    batch = buffer.sample(50, sequence_length=64, timeout=0)
    assert (set(batch["x"][:, 0]), set(batch.probabilities)) == ({70_000}, {1})


@pytest.mark.one_server("its messages count one server's items")
def test_without_a_valid_window_the_call_waits_and_says_so(buffer, background):
    message = "holds 9 items, but no windows of 5 consecutive steps of one episode"
    with pytest.raises(WaitTimeoutError, match=message):
        buffer.sample(1, sequence_length=5, timeout=0.01)
    with pytest.raises(WaitTimeoutError, match=r"holds 3 windows of 3 .* needs 4 distinct"):
        buffer.sample(4, sequence_length=3, replace=False, timeout=0)
    pending = background(buffer.sample, 1, sequence_length=5)
    waiting(buffer)
    buffer.add_episode(steps(20, 25))
    assert pending.result()["x"].tolist() == [[20, 21, 22, 23, 24]]


def test_a_learner_writes_state_back_through_step_ids(buffer):
    with buffer.batches(200, sequence_length=4, pad=True) as batches:
        batch = next(batches)
        batches.update(batch.step_ids, {"x": -batch["x"]})
        batches.update_priorities(batch.step_ids, np.where(batch.mask, 2, math.nan))
    assert contents(buffer) == list(range(-1, -10, -1))
    assert (set(buffer.get(buffer.ids()).priorities), buffer.info().stale_updates) == ({2}, 0)


def test_a_limiter_lets_actors_reach_the_first_window(make, background):
    buffer = make(samples_per_insert=1, tolerance=1)
    learner = background(buffer.sample, 1, sequence_length=20)
    with buffer.writer(batch_size=1) as writer:
        writer.extend(steps(0, 20))
    assert learner.result()["x"].tolist() == [list(range(20))]


HINDSIGHT = replayhub.Hindsight(lambda achieved, desired, info: achieved)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"n_step": 3}, "n_step=3 needs gamma"),
        ({}, {"n_step": 0, "gamma": 0.5}, "n_step is 0"),
        ({}, {"gamma": 1.5}, "gamma is 1.5"),
        ({}, {"nstep": 3}, "no option 'nstep'; did you mean 'n_step'"),
        ({}, {"pad": True}, "pad needs sequence_length"),
        ({}, {"stride": 2}, "stride needs sequence_length"),
        ({}, {"sequence_length": 101}, "can never be drawn.*capacity is 100"),
        ({}, {"sequence_length": 2, "first_only": ["h"]}, "no field 'h'"),
        ({}, {"hindsight": HINDSIGHT, "sequence_length": 1}, "hindsight cannot work with sequence"),
        (
            {},
            {"hindsight": HINDSIGHT, "n_step": 2, "gamma": 1},
            "hindsight cannot work with n_step",
        ),
        ({}, {"hindsight": HINDSIGHT}, "hindsight needs the field 'obs.desired_goal'"),
        ({"sampler": "newest"}, {"sequence_length": 2}, "cannot work with sampler='newest'"),
        (
            {"kind": "queue"},
            {"n_step": 2, "gamma": 1},
            "n_step=2 cannot work with max_times_sampled",
        ),
        ({"max_times_sampled": 3}, {"sequence_length": 2}, "cannot work with max_times_sampled=3"),
    ],
)
@pytest.mark.one_server("what must fit the buffer must fit one shard")
def test_options_that_cannot_work_are_refused_by_name(make, config, options, message):
    buffer = make(**config)
    buffer.add_episode(steps(0, 3))
    for draw in (buffer.sample, lambda n, **options: next(buffer.batches(n, **options))):
        with pytest.raises(InvalidRequestError, match=message):
            draw(1, **options)


def test_items_that_stand_alone_point_to_the_writer(make):
    buffer = make()
    buffer.extend(steps(0, 5))
    for draw in (
        lambda: buffer.sample(1, n_step=2, gamma=0.5),
        lambda: buffer.sample(1, sequence_length=2, pad=True),
        lambda: buffer.sample_episodes(1),
    ):
        with pytest.raises(InvalidRequestError, match=r"stand alone: store them with writer\(\)"):
            draw()
    buffer.add_episode(steps(10, 12))
    assert chains(buffer, sequence_length=2) == [[10, 11]]


def test_a_learner_that_waits_for_windows_holds_up_no_other_under_a_limiter(make, background):
    buffer = make(samples_per_insert=1, tolerance=5)
    buffer.add_episode(steps(0, 3))
    pending = background(buffer.sample, 1, sequence_length=5)
    waiting(buffer)
    assert len(buffer.sample(1, timeout=0)) == 1
    buffer.add_episode(steps(3, 8))
    assert pending.result()["x"].tolist() == [[3, 4, 5, 6, 7]]

import numpy as np
import pytest
from scipy.stats import chisquare

from replayhub import Hindsight, InvalidRequestError, SchemaError

pytestmark = pytest.mark.also_on_shards


def episode(start, stop):
    """Step x achieves the goal x + 1, and wants -1."""
    x = np.arange(start, stop)

    def observation(achieved):
        return {"achieved_goal": achieved[:, None], "desired_goal": np.full((len(x), 1), -1)}

    return {
        "x": x,
        "obs": observation(x),
        "next_obs": observation(x + 1),
        "reward": np.full(len(x), -9, np.float32),
        "terminated": x == stop - 1,
        "done": x == stop - 1,
        "info": {"twice": 2 * x},
    }


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=1)


@pytest.fixture
def buffer(make):
    buffer = make(capacity=15)
    with buffer.writer() as writer:
        writer.extend(episode(0, 10))
        writer.extend(episode(10, 20))
    return buffer


@pytest.mark.parametrize(
    ("strategy", "step", "goals"),
    [
        ("future", 13, range(14, 21)),
        ("future", 9, [10]),
        ("final", 13, [20]),
        ("final", 6, [10]),
        ("episode", 13, range(11, 21)),
        ("episode", 7, range(6, 11)),
    ],
)
@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_goals_come_evenly_from_the_steps_own_episode(buffer, strategy, step, goals):
    batch = buffer.sample(30_000, hindsight=Hindsight(reached, strategy=strategy, ratio=1))
    np.testing.assert_equal(batch["obs.desired_goal"], batch["next_obs.desired_goal"])
    drawn, counts = np.unique(batch["obs.desired_goal"][batch["x"] == step], return_counts=True)
    assert drawn.tolist() == list(goals)
    assert len(counts) == 1 or chisquare(counts).pvalue > 0.001


def test_only_the_chosen_share_is_relabelled_and_the_buffer_is_untouched(buffer):
    def reward(achieved, desired, info):
        assert (info["twice"] == 2 * (achieved[:, 0] - 1)).all()
        return reached(achieved, desired, info) - 1.0

    with buffer.batches(10_000, hindsight=Hindsight(reward)) as batches:
        batch = next(batches)
    goal = batch["obs.desired_goal"][:, 0]
    changed = goal != -1
    assert chisquare([changed.sum(), (~changed).sum()], [8000, 2000]).pvalue > 0.001
    np.testing.assert_equal(batch["reward"], np.where(changed, (goal == batch["x"] + 1) - 1, -9))
    np.testing.assert_equal(batch["terminated"], batch["x"] % 10 == 9)
    assert set(buffer.get(buffer.ids())["reward"]) == {-9}
    assert set(buffer.sample(50, hindsight=Hindsight(reward, ratio=0))["reward"]) == {-9}


def test_compute_terminated_moves_the_flags_and_the_discounts(buffer):
    hindsight = Hindsight(reached, compute_terminated=reached, strategy="episode", ratio=1)
    batch = buffer.sample(2000, hindsight=hindsight, gamma=0.5)
    success = batch["obs.desired_goal"][:, 0] == batch["x"] + 1
    for flag in ("terminated", "done"):
        np.testing.assert_equal(batch[flag], success)
    np.testing.assert_equal(batch.discounts, np.where(success, 0, 0.5))


def test_mistakes_are_named(buffer, make):
    with pytest.raises(InvalidRequestError, match=r"returned the shape \(\) for 5 rows"):
        buffer.sample(5, hindsight=Hindsight(lambda *_: 0.0, ratio=1))
    with pytest.raises(InvalidRequestError, match=r"needs 'info\.twice', which fields leaves out"):
        buffer.sample(5, hindsight=Hindsight(reached), fields=["obs", "next_obs", "reward"])
    for options in ({"strategy": "past"}, {"ratio": 2}, {"compute_terminated": 1}):
        with pytest.raises(InvalidRequestError, match=next(iter(options))):
            Hindsight(reached, **options)
    whole = make()
    whole.add_episode({**episode(0, 3), "reward": np.zeros(3, np.int8)})
    with pytest.raises(SchemaError, match=r"gives 0\.5, but field 'reward' is int8"):
        whole.sample(5, hindsight=Hindsight(lambda a, *_: np.full(len(a), 0.5), ratio=1))

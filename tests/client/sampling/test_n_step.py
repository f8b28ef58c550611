import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.buffers import NStepReplayBuffer

from harness import steps
from replayhub import Field, InvalidRequestError, SchemaError

pytestmark = pytest.mark.also_on_shards


def write(buffer, *parts):
    with buffer.writer() as writer:
        for part in parts:
            writer.extend(part)
    return buffer


def in_order(buffer, **options):
    """Every item once, by `sample` and by `batches`, which must agree."""
    with buffer.batches(len(buffer), replace=False, **options) as batches:
        both = [buffer.sample(len(buffer), replace=False, **options), next(batches)]
    first, second = (
        {
            name: column[np.argsort(batch.ids)]
            for name, column in {**batch, "discounts": batch.discounts}.items()
        }
        for batch in both
    )
    np.testing.assert_equal(first, second)
    return first


@pytest.mark.parametrize(
    ("flags", "discounts"),
    [
        (["truncated"], [0.125, 0.25, 0.5]),
        (["terminated"], [0, 0, 0]),
        (["terminated", "truncated"], [0, 0, 0]),
    ],
)
def test_a_return_stops_at_the_end_of_its_episode(make, flags, discounts):
    first, second = steps(0, 3, *flags), steps(3, 4)
    buffer = write(make(), {**first, "reward": [1, 2, 4]}, {**second, "reward": [100]})
    got = in_order(buffer, n_step=3, gamma=0.5)
    assert got["reward"].tolist() == [3, 4, 4, 100]
    assert got["discounts"].tolist() == [*discounts, 0.5]
    assert (got["x"].tolist(), got["next_x"].tolist()) == ([0, 1, 2, 3], [3, 3, 3, 4])
    assert got[flags[0]].tolist() == [True, True, True, False]
    assert (got["reward"].dtype, got["discounts"].dtype) == (np.float32, np.float32)


@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_a_cut_bootstraps_and_never_reads_the_slots_new_item(make):
    buffer = write(make(capacity=5), steps(0, 5, "terminated"))
    buffer.delete(buffer.ids()[2:3])
    write(buffer, steps(100, 101))
    got = in_order(buffer, n_step=9, gamma=0.5)
    assert got["reward"].tolist() == [0.5, 1, 5, 4, 100]
    assert got["next_x"].tolist() == [2, 2, 5, 5, 101]
    assert got["discounts"].tolist() == [0.25, 0.5, 0, 0, 0.5]


def test_gamma_alone_gives_one_step_discounts_also_in_a_queue(make):
    queue = make("queue")
    queue.extend({"done": np.array([[0.0], [1.0]])})
    assert queue.sample(2, gamma=0.5).discounts.tolist() == [0.5, 0]
    assert write(make(), steps(0, 1)).sample(1).discounts is None


def test_done_beside_terminated_ends_an_episode_without_zeroing_its_discount(make):
    buffer = write(
        make(), {"reward": [1, 1, 1], "terminated": [0, 0, 0], "done": [0, 1, 0], "next": [1, 2, 3]}
    )
    got = in_order(buffer, n_step=3, gamma=0.5)
    assert (got["discounts"].tolist(), got["done"].tolist()) == ([0.25, 0.5, 0.5], [1, 1, 0])


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16", "float64"])
def test_roles_name_other_fields_of_any_numeric_type(make, dtype):
    roles = {
        "reward": "r",
        "terminated": ("end", "fell"),
        "truncated": "end.late",
        "next": ["after"],
    }
    flag = Field(dtype, 1)
    schema = {
        "r": flag,
        "end": {"fell": flag, "late": flag},
        "after": Field(int),
        "next_id": Field(int),
    }
    buffer = make(roles=roles, schema=schema)
    ends = {"fell": [[0], [0], [2], [0]], "late": [[0]] * 4}
    with buffer.writer() as writer:
        writer.extend({"r": [[100]] * 4, "end": ends, "after": range(4), "next_id": range(4)})
        writer.flush()
        writer.end_episode()
    batch = buffer.sample(4, replace=False, n_step=2, gamma=0.5)
    order = np.argsort(batch["next_id"])
    assert batch["r"][order].tolist() == [[150], [150], [100], [100]]
    assert batch["after"][order].tolist() == [1, 2, 2, 3]
    assert batch.discounts[order].tolist() == [0.25, 0, 0, 0.5]
    assert batch["end.late"][order].astype(float).tolist() == [[0], [0], [0], [1]]


def test_a_python_number_in_a_renamed_reward_becomes_float32(make):
    for store in (lambda b: b.add({"r": 0}), lambda b: write(b, {"r": [0]})):
        buffer = make(roles={"reward": "r"})
        store(buffer)
        assert buffer.info().schema == {"r": Field("float32")}


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"rewards": "x"}, "no role 'rewards'; did you mean 'reward'"),
        ({"reward": 5}, "option 'roles' is 5"),
        ({"reward": "rew"}, "roles gives reward as 'rew', but there is no field 'rew'"),
        ({"next": ["nope"]}, "roles gives next as 'nope'"),
        ({"terminated": "wide"}, "not one number per step"),
        ({"terminated": "x", "truncated": "x"}, "field 'x' two roles"),
    ],
)
def test_roles_that_do_not_fit_are_refused_before_anything_is_stored(make, client, roles, message):
    schema = {"x": Field(int), "wide": Field(int, (2, 2))}
    for attempt in (
        lambda: make(roles=roles, schema=schema),
        lambda: make(roles=roles).add({"x": 1, "wide": [[1, 2]] * 2}),
        lambda: make(roles=roles).writer().add({"x": 1, "wide": [[1, 2]] * 2}),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            attempt()
    assert not any(info.schema for info in client.buffers())


def test_fields_that_cannot_play_their_role_are_stored_but_refuse_shapes(make):
    buffer = write(make(), {"reward": [1.0], "terminated": [[[True, False]] * 2]})
    assert len(buffer.sample(1)) == 1
    with pytest.raises(SchemaError, match=r"'terminated' .* cannot end episodes"):
        buffer.sample(1, gamma=0.9)
    renamed = write(make(roles={"terminated": "all"}), {"done": [[1, 1]], "all": [1]})
    assert renamed.sample(1, gamma=0.9).discounts.tolist() == [0]
    with pytest.raises(InvalidRequestError, match="n_step=2 needs a reward"):
        write(make(), {"reward": [[[1.0, 2.0]]], "done": [True]}).sample(1, n_step=2, gamma=0.9)


def test_the_sdk_warns_once_of_a_missing_end_flag_or_next_state(make, caplog):
    buffer = write(make(), {"reward": [1, 2], "ended": [0, 1]})
    buffer.sample(1)
    assert not caplog.messages
    for _ in range(3):
        buffer.sample(1, n_step=2, gamma=0.5)
    no_flag, no_next = caplog.messages
    assert ("one endless episode" in no_flag, "no field next" in no_next) == (True, True)
    ended = make()
    ended.add_episode({"reward": [1, 2], "next_x": [1, 2]})
    ended.sample(1, n_step=2, gamma=0.5)
    assert len(caplog.messages) == 2


@pytest.mark.parametrize("n_step", [1, 3, 7])
@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_results_equal_those_of_stable_baselines3_on_cartpole(make, n_step):
    env, rng, count = gym.make("CartPole-v1", max_episode_steps=20), np.random.default_rng(0), 600
    theirs = NStepReplayBuffer(
        count + 1, env.observation_space, env.action_space, "cpu", n_steps=n_step, gamma=0.9
    )
    buffer = make("fifo", count)
    obs, _ = env.reset(seed=0)
    with buffer.writer(batch_size=37) as writer:
        for _ in range(count):
            action = int(rng.integers(2))
            next_obs, _, terminated, truncated, _ = env.step(action)
            # CartPole pays 1 for every step, which would hide rewards taken from the wrong ones.
            reward = float(next_obs[2])
            step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
            writer.add({**step, "terminated": terminated, "truncated": truncated})
            info = {"TimeLimit.truncated": truncated and not terminated}
            done = np.array([terminated or truncated])
            theirs.add(obs, next_obs, np.array([action]), np.array([reward]), done, [info])
            obs = env.reset()[0] if done[0] else next_obs
    ours, expected = (
        in_order(buffer, n_step=n_step, gamma=0.9),
        theirs._get_samples(np.arange(count)),
    )
    assert min(ours["terminated"].sum(), ours["truncated"].sum()) > 5
    np.testing.assert_equal(ours["obs"], expected.observations.numpy())
    np.testing.assert_equal(ours["next_obs"], expected.next_observations.numpy())
    np.testing.assert_equal(ours["terminated"], expected.dones.numpy()[:, 0])
    np.testing.assert_allclose(ours["reward"], expected.rewards.numpy()[:, 0], atol=1e-6)
    discounts = (expected.discounts * (1 - expected.dones)).numpy()[:, 0]
    np.testing.assert_allclose(ours["discounts"], discounts, rtol=1e-6)

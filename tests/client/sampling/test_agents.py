"""Rewards and end flags with an axis of agents."""

import numpy as np
import pytest

from replayhub import InvalidRequestError, SchemaError, datasets

pytestmark = pytest.mark.also_on_shards

GAMMA = 0.5


def episode(ends, truncated=(), first=0):
    """Agent a's last step is `ends[a]`. Rewards go on after it, and must not count."""
    t = np.arange(max(ends) + 1)
    over, cut = t[:, None] >= np.array(ends), np.isin(np.arange(len(ends)), truncated)
    return {
        "t": first + t,
        "next_t": first + t + 1,
        "reward": (first + t[:, None] + 1.0) * (np.arange(len(ends)) + 1),
        "terminated": over & ~cut,
        "truncated": over & cut,
    }


def random_episodes(count=12):
    rng, first, episodes = np.random.default_rng(0), 0, []
    for _ in range(count):
        ends, truncated = rng.integers(7, size=3), np.flatnonzero(rng.random(3) < 0.4)
        episodes.append((episode(ends, truncated, first), ends, truncated))
        first += max(ends) + 1
    return episodes


def reference(steps, ends, truncated, t, n):
    """The row of step t: each agent's sum and discount, and the step of its next state."""
    last = min(t + n - 1, max(ends), *(ends[a] for a in truncated if ends[a] >= t))
    sums, discounts = [], []
    for a, end in enumerate(ends):
        own = range(t, max(min(last, end), t) + 1)
        sums.append(sum(GAMMA ** (s - t) * steps["reward"][s, a] for s in own))
        bootstraps = end > last or (end == last and a in truncated)
        discounts.append(GAMMA ** (last - t + 1) * bootstraps)
    return sums, discounts, last


def write(buffer, *parts):
    with buffer.writer(batch_size=5) as writer:
        for part in parts:
            writer.extend(part)
    return buffer


def in_order(buffer, **options):
    batch = buffer.sample(len(buffer), replace=False, gamma=GAMMA, **options)
    order = np.argsort(batch["t"].reshape(len(batch), -1)[:, 0])
    return {name: column[order] for name, column in {**batch, "discounts": batch.discounts}.items()}


@pytest.mark.parametrize("tail", [(), (1,)])
def test_returns_equal_a_reference(make, tail, caplog):
    episodes = random_episodes()
    parts = [
        {name: x.reshape(x.shape + tail * (x.ndim - 1)) for name, x in steps.items()}
        for steps, _, _ in episodes
    ]
    buffer = write(make(capacity=300), *parts)
    assert buffer.info().episodes == len(episodes)
    for n in (1, 2, 4):
        got, windows = (
            in_order(buffer, n_step=n, **o) for o in ({}, {"sequence_length": 2, "pad": True})
        )
        assert (got["reward"].shape[1:], got["discounts"].shape[1:]) == ((3, *tail), (3,))
        for steps, ends, truncated in episodes:
            for t, row in enumerate(steps["t"]):
                sums, discounts, last = reference(steps, ends, truncated, t, n)
                assert got["reward"][row].ravel().tolist() == sums
                assert got["discounts"][row].tolist() == discounts
                for name in ("next_t", "terminated", "truncated"):
                    np.testing.assert_equal(got[name][row].ravel(), steps[name][last].ravel())
                for name in ("reward", "discounts", "next_t"):
                    np.testing.assert_equal(windows[name][row, 0], got[name][row])
                    after = got[name][row + 1] if t < max(ends) else 0
                    np.testing.assert_equal(windows[name][row, 1], after)
    assert not caplog.messages


def test_a_row_stops_where_an_agent_is_truncated(make):
    got = in_order(write(make(), episode([1, 4], truncated=[0])), n_step=3)
    assert got["next_t"].tolist() == [2, 2, 5, 5, 5]
    assert got["reward"][0].tolist() == [1 + 2 / 2, 2 + 4 / 2]
    assert got["discounts"].tolist() == [[0.25, 0.25], [0.5, 0.5], [0, 0], [0, 0], [0, 0]]


def test_a_first_only_reward_is_the_sum_from_the_windows_start(make):
    buffer = write(make(), episode([0, 2]))
    got = in_order(buffer, n_step=2, sequence_length=2, pad=True, first_only=["reward"])
    assert got["reward"].tolist() == [[1, 4], [2, 7], [3, 6]]


def test_get_and_burn_in_give_the_same_returns(make):
    buffer = write(make(), episode([1, 3], truncated=[0]))
    expected, options = in_order(buffer, n_step=2), {"n_step": 2, "gamma": GAMMA}
    got = buffer.get(buffer.ids(), **options)
    np.testing.assert_equal(got.discounts, expected["discounts"])
    options |= {"sequence_length": 1, "burn_in": 1, "first_only": ["reward"]}
    got = buffer.get(buffer.ids(), **options)
    np.testing.assert_equal(got["reward"], expected["reward"][[0, 0, 1, 2]])
    np.testing.assert_equal(got.discounts[:, 1], expected["discounts"])
    assert got.discounts[0, 0].tolist() == [0, 0]


def test_a_shared_reward_has_one_return_that_lasts_while_any_agent_does(make):
    steps = episode([0, 2, 3], truncated=[0]) | {"reward": np.ones(4)}
    got = in_order(write(make(), steps), n_step=3)
    assert got["reward"].tolist() == [1.75, 1.75, 1.5, 1]
    assert got["discounts"].tolist() == [0.125, 0, 0, 0]


def test_shared_flags_give_one_discount_for_all_agents(make):
    steps = episode([2, 2]) | {"terminated": [False, False, True], "truncated": [False] * 3}
    buffer = write(make(), steps)
    got = in_order(buffer, n_step=2)
    assert got["reward"].tolist() == [[2, 4], [3.5, 7], [3, 6]]
    assert got["discounts"].tolist() == [0.25, 0, 0]
    assert in_order(buffer)["discounts"].tolist() == [0.5, 0.5, 0]


def test_a_shared_time_limit_truncates_the_agents_that_are_left(make):
    steps = episode([0, 2], truncated=[1]) | {"truncated": [False, False, True]}
    buffer = write(make(), steps)
    assert buffer.info().episodes == 1
    assert in_order(buffer, n_step=2)["discounts"].tolist() == [[0, 0.25], [0, 0.25], [0, 0.5]]


@pytest.mark.parametrize("flush", [False, True])
def test_end_episode_truncates_the_agents_that_go_on(make, flush):
    buffer = make()
    with buffer.writer() as writer:
        writer.extend({name: x[:2] for name, x in episode([0, 5]).items()})
        if flush:
            writer.flush()
        writer.end_episode()
        writer.extend(episode([0, 0], first=2))
    got = in_order(buffer, n_step=3)
    assert got["truncated"].tolist() == [[False, True], [False, True], [False, False]]
    assert got["discounts"].tolist() == [[0, 0.25], [0, 0.5], [0, 0]]


def test_whole_episodes_have_returns_for_each_agent_and_for_all(make):
    buffer = write(make(), episode([1, 2]))
    (whole,) = buffer.sample_episodes(1)
    assert whole.returns(GAMMA).tolist() == [[2, 5.5], [2, 7], [3, 6]]
    assert list(buffer.info().recent_returns) == [18]
    with pytest.raises(InvalidRequestError, match="needs the agents' end flags"):
        buffer.sample_episodes(1, fields=["reward"])[0].returns(GAMMA)


def test_a_padded_episode_stays_whole_and_its_flags_can_be_updated(make):
    buffer, steps = make(), episode([1, 3])
    steps["terminated"][2] = True
    buffer.add_episode(steps)
    assert [len(whole) for whole in buffer.episodes()] == [4]
    assert in_order(buffer, n_step=4)["next_t"].tolist() == [3, 3, 3, 4]
    buffer.update(buffer.ids()[:1], {"truncated": np.ones((1, 2), bool)})


def test_flags_that_lost_their_role_to_a_shared_one_end_nothing(make):
    steps = episode([0, 2]) | {"all": [0, 0, 1], "late": [0, 0, 0], "done": np.ones((3, 2), bool)}
    steps["terminated"][:] = True
    buffer = write(make(roles={"terminated": "all", "truncated": "late"}), steps)
    assert in_order(buffer)["discounts"].tolist() == [0.5, 0.5, 0]
    assert buffer.info().episodes == 1


def test_a_flag_that_is_true_at_one_step_only_is_warned_of(make, caplog):
    steps = episode([1, 3])
    steps["terminated"][2:, 0] = False
    buffer = write(make(), steps, episode([1, 1], first=4))
    assert in_order(buffer, n_step=9)["reward"][0].tolist() == [2, 6.5]
    (message,) = caplog.messages
    assert "turns false again within an episode (see agent 0" in message
    assert any("turns false again" in problem for problem in buffer.info().problems)


def test_padding_after_an_agents_end_is_no_jump(make, caplog):
    steps = episode([3, 9])
    next_obs = np.stack([steps["next_t"]] * 2, axis=1) + 100.0
    obs = next_obs - 1
    obs[4:, 0] = next_obs[4:, 0] = 0
    in_order(write(make(), steps | {"obs": obs, "next_obs": next_obs}), n_step=2)
    assert not caplog.messages


def test_what_cannot_work_with_agents_is_refused_by_name(make):
    steps = episode([1, 1])
    with pytest.raises(SchemaError, match=r"'truncated' .* the same A agents"):
        in_order(write(make(), steps | {"truncated": np.zeros((2, 3), bool)}))
    with pytest.raises(InvalidRequestError, match="one for each agent of its end flags"):
        in_order(write(make(), steps | {"reward": np.ones((2, 3))}), n_step=2)
    with pytest.raises(InvalidRequestError, match="reads for all agents"):
        write(make(), episode([0] * 1000)).sample(1000, n_step=100, gamma=GAMMA)


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
def test_an_export_keeps_the_episodes(make, tmp_path, suffix):
    buffer, copy = (
        write(make(capacity=300), *(e[0] for e in random_episodes(4))),
        make(capacity=300),
    )
    datasets.save(buffer, tmp_path / f"agents.{suffix}")
    datasets.load(tmp_path / f"agents.{suffix}", copy)
    assert copy.info().episodes == 4
    np.testing.assert_equal(in_order(copy, n_step=3), in_order(buffer, n_step=3))

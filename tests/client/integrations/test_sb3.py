"""The Stable-Baselines3 adapter, against SB3's own buffers and under its real algorithms."""

import contextlib
import copy
import functools
import importlib
import io
import itertools
import multiprocessing
import pickle
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from harness import until
from programs import ROOT
from replayhub import (
    BufferNotFoundError,
    ConflictError,
    Field,
    InvalidRequestError,
    SchemaError,
    WaitTimeoutError,
)
from replayhub.datasets import load
from replayhub.integrations import sb3
from replayhub.integrations.gymnasium import Record, schema_for
from replayhub.integrations.sb3 import RemoteReplayBuffer

VECTOR = spaces.Box(-9, 9, (3,), np.float32)
TORQUES = spaces.Box(np.float32([-0.3, 10]), np.float32([1.7, 13]))
CHOICE = spaces.Discrete(5)
IMAGE = spaces.Box(0, 255, (4, 6, 6), np.uint8)
MIXED = spaces.Dict({"joints": VECTOR, "arm.mode": spaces.Discrete(1000), "camera": IMAGE})

forks = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


class Random(gym.Env):
    """Random observations and rewards. Episodes terminate, hit a time limit, or both, in turn."""

    def __init__(self, observation_space=VECTOR, action_space=TORQUES, length=4):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)
        self.length, self.episode, self.actions = length, -1, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.episode, self.t = self.episode + 1, 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        self.actions.append(np.copy(action))
        ends = self.t == self.length
        flags = ends and self.episode % 3 != 1, ends and self.episode % 3 != 0
        return self.observation_space.sample(), self.np_random.normal(), *flags, {}


def envs(*spaces, lengths=(4, 5)):
    return DummyVecEnv([functools.partial(Random, *spaces, length=n) for n in lengths])


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def where(client, request):
    # A name of its own, since a dropped writer may still be sending as the next test starts.
    return {"url": client.url, "name": re.sub(r"\W", "_", request.node.name)}


@pytest.fixture
def model(where):
    def make(algorithm=SAC, env=None, *, seed=0, learning_starts=10, **buffer_kwargs):
        env = envs() if env is None else env
        model = algorithm(
            "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy",
            env,
            buffer_size=100,
            batch_size=8,
            learning_starts=learning_starts,
            train_freq=1,
            policy_kwargs={"net_arch": [4]},
            replay_buffer_class=RemoteReplayBuffer,
            replay_buffer_kwargs=where | buffer_kwargs,
            device="cpu",
            seed=seed,
        )
        model.set_logger(Logger(None, []))
        return model

    return make


@pytest.fixture
def adapter(where):
    def make(observation_space=VECTOR, action_space=TORQUES, size=100, **options):
        options = {"device": "cpu", **where, **options}
        return RemoteReplayBuffer(size, observation_space, action_space, **options)

    return make


def add(buffer, *numbers):
    """Steps of one environment from observation x to x + 1, each paying x."""
    for x in numbers:
        obs = np.full((1, 3), x, np.float32)
        buffer.add(obs, obs + 1, np.zeros((1, 2)), np.array([x]), np.array([False]), [{}])


def rewards(buffer):
    return set(buffer.sample(2000).rewards.flatten().tolist())


def play(env, buffers, steps=16):
    """Give the same transitions to each buffer, as SB3 would."""
    rng = np.random.default_rng(0)
    env.seed(0)
    env.action_space.seed(0)
    obs = env.reset()
    for _ in range(steps):
        action = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        new_obs, reward, done, infos = env.step(action)
        if isinstance(env.action_space, spaces.Box):
            action = rng.uniform(-1, 1, action.shape).astype(np.float32)
        next_obs = copy.deepcopy(new_obs)
        for n in np.flatnonzero(done):
            final = infos[n]["terminal_observation"]
            if isinstance(next_obs, dict):
                for key, part in next_obs.items():
                    part[n] = final[key]
            else:
                next_obs[n] = final
        for buffer in buffers:
            buffer.add(copy.copy(obs), copy.copy(next_obs), action, reward, done, infos)
        obs = new_obs


def distinct(samples):
    """Each field as an array, with every transition once and in a fixed order."""
    fields = {}
    for name, value in samples._asdict().items():
        parts = value if isinstance(value, dict) else {"": value}
        fields |= {f"{name} {key}": t.numpy() for key, t in parts.items() if t is not None}
    keys = sorted(name for name in fields if name.startswith(("observations", "actions")))
    rows = np.hstack([fields[name].reshape(len(fields[name]), -1) for name in keys])
    first = np.unique(rows, axis=0, return_index=True)[1]
    return {name: column[first] for name, column in fields.items()}


def assert_same_samples(ours, theirs, env=None, *, count=32, rounded=()):
    np.random.seed(0)  # noqa: NPY002
    got, wanted = ours.sample(1000, env), theirs.sample(1000, env)
    assert type(got) is type(wanted)
    assert len(got.rewards) == 1000
    if wanted.discounts is not None:
        wanted = wanted._replace(discounts=wanted.discounts * (1 - wanted.dones))
        if not ours.handle_timeout_termination:
            got = got._replace(discounts=got.discounts * (1 - got.dones))
    got, wanted = distinct(got), distinct(wanted)
    assert got.keys() == wanted.keys()
    assert len(wanted["rewards "]) == count
    for name in wanted:
        slack = 1e-6 if name.strip() in rounded else 0
        assert (got[name].dtype, got[name].shape) == (wanted[name].dtype, wanted[name].shape), name
        np.testing.assert_allclose(got[name], wanted[name], 0, slack, err_msg=name)


def normalizer(env, **options):
    """A VecNormalize with statistics of its own, whose limits clip some of the values."""
    env = VecNormalize(env, clip_obs=1.2, clip_reward=0.7, **options)
    env.seed(1)
    env.reset()
    for _ in range(20):
        env.step(np.zeros((env.num_envs, 2), np.float32))
    return env


def test_the_public_names_are_pinned():
    assert sb3.__all__ == ["RemoteReplayBuffer"]
    assert RemoteReplayBuffer.__module__ == "replayhub.integrations.sb3"


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (VECTOR, TORQUES),
        (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-3, 5, (2, 3), np.float64)),
        (IMAGE, CHOICE),
        (spaces.Discrete(10**6), CHOICE),
        (spaces.MultiDiscrete([99, 99, 99]), spaces.MultiDiscrete([2, 3])),
        (spaces.MultiBinary(30), spaces.MultiBinary(3)),
        (MIXED, TORQUES),
    ],
)
@pytest.mark.parametrize("timeouts", [True, False])
def test_samples_equal_those_of_sb3s_buffers(adapter, observation_space, action_space, timeouts):
    both = observation_space, action_space
    options = {"device": "cpu", "n_envs": 2, "handle_timeout_termination": timeouts}
    reference = DictReplayBuffer if observation_space is MIXED else ReplayBuffer
    ours, theirs = adapter(*both, **options), reference(100, *both, **options)
    play(envs(*both), [ours, theirs])
    assert_same_samples(ours, theirs)


@pytest.mark.parametrize(("steps", "full"), [(3, False), (16, True)])
def test_size_and_eviction_are_those_of_sb3s_buffer(adapter, steps, full):
    ours, theirs = adapter(size=10, n_envs=2), ReplayBuffer(10, VECTOR, TORQUES, "cpu", 2)
    play(envs(), [ours, theirs], steps)
    assert (ours.size(), ours.buffer_size, ours.full) == (theirs.size(), theirs.buffer_size, full)
    assert_same_samples(ours, theirs, count=min(2 * steps, 10))


@pytest.mark.parametrize("normalize", [None, {}, {"norm_reward": False}], ids=str)
@pytest.mark.parametrize("n_steps", [1, 3])
def test_n_step_samples_equal_those_of_sb3s_buffer(adapter, n_steps, normalize):
    options = {"device": "cpu", "n_envs": 2, "n_steps": n_steps, "gamma": 0.9}
    ours, theirs = adapter(**options), NStepReplayBuffer(100, VECTOR, TORQUES, **options)
    play(envs(), [ours, theirs], steps=17)
    env = None if normalize is None else normalizer(envs(), **normalize)
    assert_same_samples(ours, theirs, env, count=34, rounded=("rewards", "discounts"))


def test_a_return_stops_at_a_timeout_that_is_not_done(adapter):
    ours = adapter(n_steps=3, gamma=0.5)
    for x in range(4):
        obs, info = np.full((1, 3), x, np.float32), {"TimeLimit.truncated": x == 1}
        ours.add(obs, obs + 1, np.zeros((1, 2)), np.ones(1), np.array([False]), [info])
    samples = distinct(ours.sample(200))
    assert samples["rewards "].ravel().tolist() == [1.5, 1, 1.5, 1]
    assert not samples["dones "].any()


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize(("n_envs", "n_steps"), [(1, 3), (3, 1), (3, 4)])
def test_any_pattern_of_flags_gives_sb3s_samples(adapter, n_envs, n_steps, timeouts, normalize):
    options = {"device": "cpu", "n_envs": n_envs, "n_steps": n_steps, "gamma": 0.9}
    options["handle_timeout_termination"] = timeouts
    ours, theirs = adapter(size=60, **options), NStepReplayBuffer(60, VECTOR, TORQUES, **options)
    rng = np.random.default_rng(n_steps)
    obs = rng.normal(size=(n_envs, 3)).astype(np.float32)
    # More steps than fit, so that both rings wrap.
    for _ in range(100 // n_envs):
        next_obs, fresh = rng.normal(size=(2, n_envs, 3)).astype(np.float32)
        done, timeout = rng.random((2, n_envs)) < 0.25
        infos = [{"TimeLimit.truncated": flag} for flag in timeout]
        reward = rng.normal(size=n_envs).astype(np.float32)
        for buffer in (ours, theirs):
            buffer.add(obs, next_obs, np.zeros((n_envs, 2), np.float32), reward, done, infos)
        obs = np.where(done[:, None], fresh, next_obs)
    env = normalizer(envs(), norm_obs=False) if normalize else None
    assert_same_samples(ours, theirs, env, count=60, rounded=("rewards", "discounts"))


def test_normalized_dict_samples_equal_those_of_sb3s_buffer(adapter):
    ours, theirs = adapter(MIXED, n_envs=2), DictReplayBuffer(100, MIXED, TORQUES, "cpu", 2)
    play(envs(MIXED), [ours, theirs])
    assert_same_samples(ours, theirs, normalizer(envs(MIXED), norm_obs_keys=["joints"]))


@pytest.mark.parametrize("norm_reward", [True, False])
def test_n_step_works_for_dicts_which_sb3s_buffer_lacks(adapter, norm_reward):
    space = spaces.Dict({"x": VECTOR})
    options = {"device": "cpu", "n_envs": 2, "n_steps": 3, "gamma": 0.9}
    ours, theirs = adapter(space, **options), NStepReplayBuffer(100, VECTOR, TORQUES, **options)

    class Unwrapped:
        def add(self, obs, next_obs, *rest):
            theirs.add(obs["x"], next_obs["x"], *rest)

        def sample(self, size, env):
            plain = theirs.sample(size, env)
            wrapped = {"x": plain.observations}, plain.actions, {"x": plain.next_observations}
            return DictReplayBufferSamples(*wrapped, *plain[3:])

    play(envs(space), [ours, Unwrapped()])
    env = normalizer(envs(), norm_obs=False, norm_reward=norm_reward)
    assert_same_samples(ours, Unwrapped(), env, rounded=("rewards", "discounts"))


def test_frames_and_other_options_reach_the_buffer(adapter):
    options = {"frames": {"obs": 0, "next_obs": 0}, "durability": "none"}
    ours = adapter(IMAGE, CHOICE, n_envs=2, **options)
    theirs = ReplayBuffer(100, IMAGE, CHOICE, "cpu", 2)
    play(envs(IMAGE, CHOICE), [ours, theirs])
    assert_same_samples(ours, theirs)
    assert options.items() <= ours.buffer.info().config.items()


def test_samples_go_to_the_device_that_sb3_sets(adapter):
    buffer = adapter(n_steps=2, gamma=0.5)
    add(buffer, 0)
    buffer.device = torch.device("meta")
    assert {tensor.device.type for tensor in buffer.sample(2)} == {"meta"}


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
@pytest.mark.parametrize("fancy", [False, True])
def test_algorithms_train_unchanged(model, algorithm, fancy):
    action_space = CHOICE if algorithm is DQN else TORQUES
    if fancy:
        space = spaces.Dict({"joints": VECTOR, "mode": CHOICE})
        env = VecNormalize(envs(space, action_space), norm_obs_keys=["joints"])
        agent = model(algorithm, env, n_steps=3, gamma=0.99)
    else:
        agent = model(algorithm, Random(VECTOR, action_space))
    before = weights(agent)
    agent.learn(20)
    assert weights(agent).isfinite().all()
    assert not weights(agent).equal(before)
    info = agent.replay_buffer.buffer.info()
    assert (info.size, info.episodes) == (20, 4 if fancy else 5)


def test_a_seed_repeats_a_run_exactly(model, where):
    def run(name, seed):
        agent = model(name=where["name"] + name)
        options = {"device": "cpu", "n_envs": 2, "seed": seed, **agent.replay_buffer_kwargs}
        agent.replay_buffer = RemoteReplayBuffer(100, VECTOR, TORQUES, **options)
        return weights(agent.learn(60))

    first = run("a", 1)
    assert first.equal(run("b", 1))
    assert not first.equal(run("c", 2))


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("k", [1, 2])
def test_a_second_learn_starts_new_episodes(model, timeouts, k):
    env = envs(lengths=[50] * k)
    options = {"n_steps": 9, "gamma": 0.5, "handle_timeout_termination": timeouts}
    agent = model(env=env, learning_starts=99, **options)
    agent.learn(2 * k)
    agent.learn(k, reset_num_timesteps=False)
    agent.learn(2 * k)
    samples = distinct(agent.replay_buffer.sample(1000))
    # Each environment has a run of 3 steps and one of 2.
    assert sorted(samples["discounts "].flatten()) == [0.125] * k + [0.25] * 2 * k + [0.5] * 2 * k
    assert not samples["dones "].any()


def test_a_refused_step_leaves_a_gap_that_no_return_crosses(adapter):
    buffer = adapter(n_steps=3, gamma=1)
    add(buffer, 1)
    obs = np.full((1, 3), 2, np.float32)
    with pytest.raises(SchemaError, match="reward"):
        buffer.add(obs, obs, np.zeros((1, 2)), np.array([1e300]), np.array([False]), [{}])
    add(buffer, 2, 3)
    assert rewards(buffer) == {1, 5, 3}


def test_a_sample_sees_steps_that_were_just_added(adapter):
    buffer = adapter()
    add(buffer, 0)
    assert rewards(buffer) == {0}
    add(buffer, 1, 2)
    assert rewards(buffer) == {0, 1, 2}
    assert len(buffer.sample(7).rewards) == 7


def test_batches_that_share_a_request_are_independent_draws(adapter):
    buffer = adapter()
    add(buffer, *range(50))
    batches = [tuple(buffer.sample(20).rewards.flatten().tolist()) for _ in range(30)]
    assert (len(set(batches)), set(map(len, batches))) == (30, {20})


def test_without_replacement_a_batch_may_be_the_whole_buffer(adapter):
    buffer = adapter(kind="fifo", timeout=5)
    add(buffer, 0, 1, 2)
    for _ in range(3):
        assert sorted(buffer.sample(3).rewards.flatten().tolist()) == [0, 1, 2]


def test_the_last_steps_arrive_without_a_flush(model, client, where):
    agent = model(learning_starts=99).learn(6)
    until(lambda: len(client.buffer(where["name"])) == agent.num_timesteps)


def test_the_buffer_holds_the_actions_that_the_environment_got(model):
    env = Random()
    buffer = model(env=env).learn(14).replay_buffer.buffer
    np.testing.assert_allclose(buffer.get(buffer.ids())["action"], env.actions, atol=2e-6)


@pytest.mark.parametrize("creator", ["adapter", "schema_for", "no schema"])
def test_actions_from_record_are_scaled(adapter, client, where, creator):
    env, ours = Random(), adapter()
    if creator != "adapter":
        schema = schema_for(env) if creator == "schema_for" else None
        client.create_buffer(where["name"], capacity=100, schema=schema)
    with Record(env, ours.buffer) as env:
        env.reset(seed=0)
        env.step([-0.3, 13])
        env.step([1.2, 10.75])
    add(ours, 0)
    actions = np.unique(ours.sample(500).actions, axis=0)
    np.testing.assert_allclose(actions, [[-1, 1], [0, 0], [0.5, -0.5]], atol=1e-6)


def test_a_data_set_with_more_fields_and_other_dtypes_can_be_sampled(adapter, client, where):
    step = {"obs": np.ones(3), "next_obs": np.zeros(3), "action": np.uint8(4), "reward": 2.0}
    step |= {"terminated": True, "truncated": False, "note": "by hand"}
    client.create_buffer(where["name"], capacity=100).add(step)
    samples = adapter(VECTOR, CHOICE).sample(1)
    assert (samples.observations.dtype, samples.actions.dtype) == (torch.float32, torch.int64)
    assert [t.tolist() for t in samples[:5]] == [[[1] * 3], [[4]], [[0] * 3], [[1]], [[2]]]


def test_a_file_goes_into_the_models_own_buffer(adapter, tmp_path):
    ours, one = adapter(VECTOR, CHOICE), np.ones((1, 1))
    columns = {"observations": np.ones((1, 3)), "actions": [[3]], "rewards": one, "terminals": one}
    np.savez(tmp_path / "demos.npz", **columns)
    load(tmp_path / "demos.npz", ours.buffer)
    sample = ours.sample(1)
    assert (sample.actions.tolist(), sample.dones.tolist()) == ([[3]], [[1]])


def test_models_share_a_buffer_and_the_later_one_is_told(adapter, caplog):
    first, second = adapter(n_steps=2, gamma=1), adapter(n_steps=2, gamma=1)
    add(first, 1)
    assert (first.size(), caplog.text) == (1, "")
    add(second, 10)
    assert "already holds 1 step, which this model will train on" in caplog.text
    add(first, 2)
    add(second, 11)
    until(lambda: first.size() == second.size() == 4)
    assert rewards(first) == rewards(second) == {3, 2, 21, 11}


@forks
def test_processes_create_one_buffer_at_once_and_learn_from_each_other(model, client, where):
    context = multiprocessing.get_context("fork")
    together = context.Barrier(2, timeout=60)

    def learn(seed):
        ours = model(DQN, envs(VECTOR, CHOICE), seed=seed, n_steps=3, gamma=0.5)
        together.wait()
        ours.learn(20)

    model(DQN, envs(VECTOR, CHOICE))  # So that the children import nothing more.
    children = [context.Process(target=learn, args=(seed,)) for seed in (0, 100)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]
    # Neither flushed, and each environment's steps are linked only to its own.
    buffer = client.buffer(where["name"])
    episodes = list(buffer.episodes())
    assert (len(buffer), sorted(map(len, episodes))) == (40, [4] * 4 + [5] * 4)
    assert all((episode["obs"][1:] == episode["next_obs"][:-1]).all() for episode in episodes)


def test_reset_removes_only_a_models_own_steps(adapter):
    ours = adapter()
    for x in (1, 2):
        add(ours, x)
        assert rewards(ours) == {x}
        ours.reset()
        assert ours.size() == 0
    other = adapter()
    add(other, 3)
    assert other.size() == 1
    for buffer in (ours, adapter()):
        add(buffer, 4)
        with pytest.raises(ConflictError, match=r"not the only one.*buffer\.clear\(\)"):
            buffer.reset()
    assert ours.size() == 3


def saved(save):
    file = io.BytesIO()
    save(file)
    file.seek(0)
    return file


def test_a_saved_model_and_replay_buffer_go_on_training(model, caplog):
    agent = model(n_steps=2, gamma=0.5).learn(12)
    loaded = SAC.load(saved(agent.save), envs(lengths=(3, 4, 5)), device="cpu")
    loaded.load_replay_buffer(saved(agent.save_replay_buffer))
    loaded.set_logger(Logger(None, []))
    loaded.learn(6, reset_num_timesteps=False)
    assert not weights(loaded).equal(weights(agent))
    assert (len(loaded.replay_buffer.buffer), caplog.text) == (18, "")
    assert loaded.replay_buffer.sample(500).discounts.unique().tolist() == [0, 0.25, 0.5]


def test_a_saved_model_holds_no_token_and_predicts_without_a_server(
    model, start_server, monkeypatch
):
    token = "a-secret-for-this-test"
    server = start_server("--token", token)
    monkeypatch.setenv("REPLAYHUB_TOKEN", token)
    monkeypatch.setenv("REPLAYHUB_URL", server.url)
    agent = model(url=None, timeout=5).learn(4)
    files = [saved(agent.save), saved(agent.save_replay_buffer)]
    assert not any(token.encode() in file.getvalue() for file in files)

    server.restart()
    agent.load_replay_buffer(files[1])
    assert agent.replay_buffer.size() == 2
    server.kill()
    obs = np.ones(3, np.float32)
    action = SAC.load(files[0], device="cpu").predict(obs, deterministic=True)[0]
    assert (action == agent.predict(obs, deterministic=True)[0]).all()


def test_a_loaded_replay_buffer_tells_when_its_steps_are_gone(adapter, client, where, caplog):
    ours = adapter()
    add(ours, 1, 2)
    file = pickle.dumps(ours)
    ours.buffer.clear()
    assert pickle.loads(file).size() == 0
    assert "holds 0 steps, but had 2 when it was saved" in caplog.text
    client.delete_buffer(where["name"])
    with pytest.raises(BufferNotFoundError, match="only the address of its 2 steps"):
        pickle.loads(file).size()
    assert adapter().size() == 0
    with pytest.raises(ConflictError, match="not the one that was saved"):
        pickle.loads(file).sample(1)


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        ({"observation_space": spaces.Box(0, 1, (4,))}, SchemaError, r"'obs'.*\(3,\).*\(4,\)"),
        ({"observation_space": spaces.Box(0, 9, (3,), np.uint8)}, SchemaError, "float32.*uint8"),
        ({"observation_space": MIXED}, SchemaError, "'obs.+ is missing"),
        ({"action_space": CHOICE}, SchemaError, "'action'"),
        ({"size": 50}, ConflictError, "capacity=100, not 50"),
        ({"durability": "none"}, ConflictError, "durability"),
    ],
)
def test_a_buffer_made_for_another_model_is_refused(adapter, other, error, message):
    assert adapter().size() == 0
    with pytest.raises(error, match=message):
        adapter(**other).sample(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "prioritized"}, "neither applies importance weights"),
        ({"kind": "queue"}, "sampler='oldest'"),
        ({"roles": {"reward": "bonus"}}, "roles"),
    ],
)
def test_a_buffer_that_sb3_would_misread_is_refused(adapter, client, where, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        add(adapter(**options), 0)
    # That left nothing behind. Someone else's buffer is refused too, and stays.
    client.create_buffer(where["name"], capacity=100, **options)
    with pytest.raises(InvalidRequestError, match=message):
        add(adapter(), 0)
    assert [info.name for info in client.buffers()] == [where["name"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_steps": 3}, "n_steps=3 needs gamma"),
        ({"n_steps": 0}, "n_steps is 0"),
        ({"n_steps": 3, "gamma": 99}, "gamma is 99"),
        ({"n_step": 3}, "'n_steps'"),
        ({"token": "secret"}, "REPLAYHUB_TOKEN"),
        ({"capacity": 5}, "buffer_size"),
        ({"optimize_memory_usage": True}, "frames"),
        ({"name": "a/b"}, "name 'a/b'"),
    ],
)
def test_bad_arguments_are_refused_at_once(adapter, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        adapter(**options)


def test_sb3_warns_that_the_models_n_steps_does_not_reach_us(where):
    pytest.importorskip("stable_baselines3", minversion="2.9.2", reason="older ones do not warn")
    remote = {"replay_buffer_class": RemoteReplayBuffer, "replay_buffer_kwargs": where}
    with pytest.warns(UserWarning, match="n_steps=3.* is ignored"):
        DQN("MlpPolicy", Random(VECTOR, CHOICE), n_steps=3, **remote)


def test_a_lone_model_under_a_limiter_makes_progress_or_is_told_why_not(adapter):
    ours = adapter(samples_per_insert=4, tolerance=8, timeout=2)
    add(ours, *range(10))
    ours.sample(4)
    # The server holds these until sampling has caught up, so a sample must not wait for them.
    add(ours, *range(10, 20))
    for _ in range(15):
        ours.sample(4)
    with pytest.raises(WaitTimeoutError, match="limiter waits for inserts"):
        list(map(ours.sample, itertools.repeat(4, 100)))


@forks
def test_the_example_trains_on_what_its_collectors_store(client, monkeypatch, capfd):
    # In this process and on the tests' server, since starting both anew takes most of its time.
    monkeypatch.setattr("replayhub.local", lambda: contextlib.nullcontext(client))
    monkeypatch.setattr("sys.argv", ["sb3_sac.py", "--steps", "50"])
    monkeypatch.syspath_prepend(ROOT / "examples")
    with pytest.raises(SystemExit, match="under the pass mark of -300"):
        importlib.import_module("sb3_sac").main()
    output, errors = capfd.readouterr()
    assert "Traceback" not in errors
    assert not any(info.problems for info in client.buffers())
    assert int(re.search(r"step +50 +transitions +(\d+)", output)[1]) >= 500


def test_a_buffer_with_groups_is_refused(adapter, client, where):
    schema = schema_for(Random()) | {"key": Field("int64")}
    client.create_buffer(where["name"], capacity=100, group_by="key", group_size=2, schema=schema)
    with pytest.raises(InvalidRequestError, match="SB3 draws single steps"):
        adapter().sample(1)

"""The Gymnasium wrappers store what happened in real environments, and nothing else."""

import copy
import functools
import gc
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space

from replayhub import Field, InvalidRequestError, SchemaError, WaitTimeoutError
from replayhub.integrations import _recording
from replayhub.integrations import gymnasium as integration
from replayhub.integrations.gymnasium import Record, RecordVector, schema_for

# The shared client has threads, but the forked workers never use it.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
VECTORS = {
    "sync": SyncVectorEnv,
    "async": functools.partial(AsyncVectorEnv, context="fork"),
    "piped": functools.partial(AsyncVectorEnv, context="fork", shared_memory=False),
}
every_vector = pytest.mark.parametrize("kind", VECTORS)
every_mode = pytest.mark.parametrize("mode", AutoresetMode)


class Counter(gym.Env):
    """Shows 100 * length + 10 * episode + step, and pays its action. Even lengths terminate."""

    def __init__(self, length, reuse=False):
        self.observation_space = spaces.Box(0, 10_000, (1,), np.float32)
        self.action_space = spaces.Discrete(100)
        self.length, self.reuse, self.episode = length, reuse, -1
        self.array = np.zeros(1, np.float32)

    def show(self):
        self.array[0] = 100 * self.length + 10 * self.episode + self.steps
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        if action == 99:
            raise RuntimeError("the simulator crashed")
        end = self.steps == self.length
        return self.show(), action, end and self.length % 2 == 0, end and self.length % 2 == 1, {}


class Fixed(gym.Env):
    """Shows a new copy of the same value for ever, and ends at every step."""

    def __init__(self, space, value=None):
        self.observation_space = self.action_space = space
        self.value = value

    def reset(self, *, seed=None, options=None):
        return copy.deepcopy(self.value), {}

    def step(self, action):
        return self.reset()[0], 1, 1, 0, {}


def counters(kind, mode, lengths=(2, 3), reuse=False):
    makers = [functools.partial(Counter, length, reuse) for length in lengths]
    return VECTORS[kind](makers, autoreset_mode=mode, copy=False)


def stories(buffer):
    """Each whole episode of counters, as its observations and the way it ended."""
    told = []
    for episode in buffer.episodes():
        obs, next_obs = episode["obs"][:, 0], episode["next_obs"][:, 0]
        assert (next_obs == obs + 1).all()
        assert (episode["reward"] == episode["action"]).all()
        (end,) = (name for name in ("terminated", "truncated") if episode[name][-1])
        told.append((*obs.tolist(), next_obs[-1], end))
    return sorted(told)


def assert_only_real_steps(buffer):
    stored = buffer.get(buffer.ids())
    assert (stored["next_obs"] == stored["obs"] + 1).all()


def drive(envs, steps):
    for step in range(steps):
        _, _, terminated, truncated, _ = envs.step([step + 1] * envs.num_envs)
        ended = terminated | truncated
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})


NESTED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(3, start=-1)]),
    dials=spaces.MultiDiscrete([3, 300], dtype=np.int16, start=[-2, 0]),
    grip=spaces.Box(-1, 1, (1,), np.float32),
    lamps=spaces.MultiBinary([1, 2]),
)
NESTED_FIELDS = {
    "arm": (Field("float64", (2,)), Field("int64")),
    "dials": Field("int16", (2,)),
    "grip": Field("float32", (1,)),
    "lamps": Field("int8", (1, 2)),
}
NESTED_SCHEMA = {
    "obs": NESTED_FIELDS,
    "action": NESTED_FIELDS,
    "reward": Field("float32"),
    "next_obs": NESTED_FIELDS,
    "terminated": Field("bool"),
    "truncated": Field("bool"),
}
LOOSE = {"arm": [(0.1, 1), -1], "dials": (-2, 299), "grip": 1, "lamps": [[True, False]]}


def assert_holds_loose(buffer, rows):
    assert buffer.info().schema == NESTED_SCHEMA
    stored = buffer.get(buffer.ids())
    for name in ("obs", "action", "next_obs"):
        assert stored[name, "arm", 0].tolist() == [[0.1, 1]] * rows
        assert stored[name, "arm", 1].tolist() == [-1] * rows
        assert stored[name, "dials"].tolist() == [[-2, 299]] * rows
        assert stored[name, "grip"].tolist() == [[1]] * rows
        assert stored[name, "lamps"].tolist() == [[[1, 0]]] * rows


def test_only_the_integration_imports_gymnasium():
    code = "import sys, replayhub.integrations; assert 'gymnasium' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert integration.__all__ == ["Record", "RecordVector", "schema_for"]


def test_schema_follows_the_spaces_of_one_environment():
    assert schema_for(Fixed(NESTED)) == NESTED_SCHEMA
    assert schema_for(SyncVectorEnv([lambda: Fixed(NESTED)] * 3)) == NESTED_SCHEMA


@pytest.mark.parametrize(
    "space", [spaces.OneOf([spaces.Discrete(2)]), spaces.Sequence(spaces.Discrete(2))]
)
def test_unsupported_space_is_named_with_its_path(space):
    env = Fixed(spaces.Dict(task=spaces.Tuple([spaces.Discrete(2), space])))
    with pytest.raises(SchemaError, match=f"'obs.task.1' is a {type(space).__name__} space"):
        schema_for(env)


@pytest.mark.parametrize("schema", [None, NESTED_SCHEMA], ids=["inferred", "declared"])
def test_lists_and_numbers_are_stored_as_their_spaces_say(make, schema):
    buffer = make(schema=schema)
    with Record(Fixed(NESTED, LOOSE), buffer) as env:
        env.reset()
        env.step(LOOSE)
    assert_holds_loose(buffer, 1)


@every_mode
def test_vector_stores_nested_spaces(make, mode):
    buffer = make()
    obs = LOOSE | {"arm": ([0.1, 1.0], -1), "grip": [1.0], "lamps": np.int8([[1, 0]])}
    actions = {key: [value] * 2 for key, value in LOOSE.items()}
    actions["arm"] = [[(0.1, 1)] * 2, [-1] * 2]
    inner = SyncVectorEnv([lambda: Fixed(NESTED, obs)] * 2, autoreset_mode=mode)
    with RecordVector(inner, buffer) as envs:
        envs.reset()
        envs.step(actions)
    assert_holds_loose(buffer, 2)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (LOOSE | {"dials": [0.5, 1]}, "'action.dials' has the value 0.5"),
        (LOOSE | {"dials": [1, 1, 1]}, r"'action.dials' has shape \(3,\)"),
        (LOOSE | {"arm": 1}, "'action.arm' is 1, but its space is a Tuple of 2"),
        ({"grip": 1}, "its space has the keys"),
    ],
)
def test_action_that_does_not_fit_is_refused_and_the_episode_goes_on(make, action, message):
    buffer = make()
    with Record(Fixed(NESTED, LOOSE), buffer) as env:
        env.reset()
        with pytest.raises(SchemaError, match=message):
            env.step(action)
        env.step(LOOSE)
    assert_holds_loose(buffer, 1)


def test_action_is_stored_as_it_was_given(make):
    class Clipping(Fixed):
        def step(self, action):
            return super().step(np.clip(action, -1, 1, out=action))

    buffer = make()
    with Record(Clipping(spaces.Box(-1, 1, (1,)), [0]), buffer) as env:
        env.reset()
        env.step(np.float32([5]))
    assert buffer.get(buffer.ids())["action"].tolist() == [[5]]


def test_cartpole_episode_is_what_the_caller_saw(make):
    buffer = make()
    env = Record(gym.make("CartPole-v1"), buffer, flush_interval=1000)
    seen, terminated = [env.reset(seed=0)[0]], False
    while not terminated:
        obs, _, terminated, _, _ = env.step(1)
        seen.append(obs)
    assert len(buffer) == 0
    env.close()
    (episode,) = buffer.episodes()
    np.testing.assert_array_equal(episode["obs"], seen[:-1])
    np.testing.assert_array_equal(episode["next_obs"], seen[1:])


def test_reset_ends_an_unfinished_episode_and_leaves_a_finished_one(make):
    buffer = make()
    with Record(Counter(2, reuse=True), buffer) as env:
        for steps in (1, 0, 2, 1):
            env.reset()
            for _ in range(steps):
                env.step(1)
            env.writer.flush()
    assert stories(buffer) == [(200, 201, "truncated"), (220, 221, 222, "terminated")]
    assert len(buffer) == 4


def test_step_of_an_autoreset_wrapper_is_no_transition(make):
    buffer = make()
    with Record(gym.Wrapper(gym.wrappers.Autoreset(Counter(2))), buffer) as env:
        env.reset()
        for _ in range(5):
            env.step(1)
    assert stories(buffer) == [(200, 201, 202, "terminated"), (210, 211, 212, "terminated")]
    assert len(buffer) == 4


def test_num_envs_is_refused_by_name(make):
    with pytest.raises(InvalidRequestError, match=r"Record takes no num_envs.*RecordVector"):
        Record(Counter(1), make(), num_envs=1)
    with pytest.raises(InvalidRequestError, match=r"RecordVector takes no num_envs.*which has 2"):
        RecordVector(counters("sync", NEXT_STEP, (1, 3)), make(), num_envs=2)


def test_step_outside_an_episode_is_refused(make):
    single = Record(Counter(1), make())
    vector = RecordVector(counters("async", AutoresetMode.DISABLED, (1, 3)), make())
    for env, action in ((single, 1), (vector, [1, 1])):
        with env:
            with pytest.raises(ResetNeeded):
                env.step(action)
            env.reset()
            env.step(action)
            with pytest.raises(ResetNeeded):
                env.step(action)


@pytest.mark.parametrize("vector", [False, True])
def test_episode_does_not_go_on_after_a_step_that_raised(make, vector):
    buffer = make()
    if vector:
        env, act = RecordVector(counters("sync", NEXT_STEP, [4]), buffer), np.atleast_1d
    else:
        env, act = Record(Counter(4), buffer), int
    with env:
        env.reset()
        env.step(act(1))
        with pytest.raises(RuntimeError, match="crashed"):
            env.step(act(99))
        with pytest.raises(ResetNeeded):
            env.step(act(1))
        env.reset()
        env.step(act(1))
    assert stories(buffer) == [(400, 401, "truncated")]
    assert len(buffer) == 2


def test_losing_the_last_step_does_not_join_two_episodes(make, monkeypatch):
    def full(*args, **kwargs):
        raise WaitTimeoutError("no room")

    buffer = make()
    with RecordVector(counters("sync", SAME_STEP, [2]), buffer) as envs:
        envs.reset()
        envs.step([1])
        with monkeypatch.context() as patch:
            patch.setattr(envs.writer, "add", full)
            with pytest.raises(WaitTimeoutError):
                envs.step([1])
        with pytest.raises(ResetNeeded):
            envs.step([1])
        envs.reset()
        drive(envs, 2)
    assert stories(buffer) == [(200, 201, "truncated"), (220, 221, 222, "terminated")]


@every_vector
@every_mode
def test_every_autoreset_mode_stores_the_same_transitions(make, kind, mode):
    buffer = make()
    reuse = kind == "sync" or mode is not SAME_STEP
    envs = RecordVector(counters(kind, mode, reuse=reuse), buffer)
    envs.reset()
    drive(envs, 8 if mode is NEXT_STEP else 6)
    envs.close()
    assert stories(buffer) == [
        (200, 201, 202, "terminated"),
        (210, 211, 212, "terminated"),
        (220, 221, 222, "terminated"),
        (300, 301, 302, 303, "truncated"),
        (310, 311, 312, 313, "truncated"),
    ]
    assert len(buffer) == 12
    assert buffer.info().schema == schema_for(envs)


@every_vector
@every_mode
def test_masked_reset_ends_only_its_streams(make, kind, mode):
    buffer = make()
    with RecordVector(counters(kind, mode), buffer) as envs:
        envs.reset()
        drive(envs, 1)
        envs.reset(options={"reset_mask": np.array([True, False])})
        drive(envs, 2)
    assert stories(buffer) == [
        (200, 201, "truncated"),
        (210, 211, 212, "terminated"),
        (300, 301, 302, 303, "truncated"),
    ]


@every_vector
def test_reset_right_after_an_end_stores_no_autoreset(make, kind):
    buffer = make()
    with RecordVector(counters(kind, NEXT_STEP), buffer) as envs:
        envs.reset()
        drive(envs, 2)
        envs.reset()
        drive(envs, 3)
    assert_only_real_steps(buffer)
    # Without shared memory, the worker resets once more.
    start = 220 if kind == "piped" else 210
    assert stories(buffer) == [
        (200, 201, 202, "terminated"),
        (start, start + 1, start + 2, "terminated"),
        (300, 301, 302, "truncated"),
        (310, 311, 312, 313, "truncated"),
    ]


@pytest.mark.parametrize("kind", ["async", "piped"])
def test_final_observation_overwritten_in_a_worker_is_refused(make, kind):
    buffer = make()
    with RecordVector(counters(kind, SAME_STEP, reuse=True), buffer) as envs:
        envs.reset()
        with pytest.raises(InvalidRequestError, match="environment 0 reuses its observation"):
            drive(envs, 2)
    assert_only_real_steps(buffer)


def test_episode_may_end_as_the_next_begins(make):
    buffer = make()
    maker = functools.partial(Fixed, spaces.Box(0, 9, (1,)), np.float32([7]))
    with RecordVector(VECTORS["async"]([maker], autoreset_mode=SAME_STEP), buffer) as envs:
        envs.reset()
        for _ in range(2):
            envs.step([[1]])
    assert buffer.get(buffer.ids())["next_obs"].tolist() == [[7], [7]]


def test_environment_that_ignores_the_mask_joins_no_episodes(make):
    buffer = make(capacity=1000)
    inner = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    with RecordVector(inner, buffer) as envs:
        envs.reset(seed=0)
        envs.step(np.array([0, 1]))
        envs.reset(options={"reset_mask": np.array([True, False])})
        for _ in range(30):
            envs.step(np.array([0, 1]))
    episodes = list(buffer.episodes())
    assert len(episodes) > 4
    for episode in episodes:
        np.testing.assert_array_equal(episode["obs"][1:], episode["next_obs"][:-1])
        assert (episode["reward"] == 1).all()


def test_missing_mode_warns_and_a_wrong_one_is_refused(make):
    inner = counters("sync", SAME_STEP)
    inner.metadata = {}
    buffer = make()
    with pytest.warns(UserWarning, match="assumes NEXT_STEP"):
        envs = RecordVector(inner, buffer)
    with envs:
        envs.reset()
        envs.step([1, 1])
        with pytest.raises(InvalidRequestError, match="reset in the same step"):
            envs.step([1, 1])
    assert_only_real_steps(buffer)


def test_each_wrapper_points_to_the_other(make):
    with pytest.raises(InvalidRequestError, match="use RecordVector"):
        Record(counters("sync", NEXT_STEP), make())
    with pytest.raises(InvalidRequestError, match=r"use Record$"):
        RecordVector(Counter(2), make())


def test_episode_whose_first_step_may_have_been_skipped_is_not_whole(make):
    class FailsOnce(gym.vector.VectorWrapper):
        failed = False

        def step(self, actions):
            result = self.env.step(actions)
            if not self.failed:
                self.failed = True
                raise RuntimeError("the wrapper crashed")
            return result

    buffer = make()
    with RecordVector(FailsOnce(VECTORS["piped"]([lambda: Counter(3)])), buffer) as envs:
        envs.reset()
        with pytest.raises(RuntimeError):
            envs.step(np.ones(1, int))
        envs.reset()
        for _ in range(7):
            envs.step(np.ones(1, int))
    assert [episode["obs"].ravel().tolist() for episode in buffer.episodes()] == [[320, 321, 322]]
    assert buffer.info().recent_returns == [3]


class Echo(gym.Env):
    """Says what it was told, and ends at "stop"."""

    action_space = spaces.Text(9)
    observation_space = spaces.Dict(said=spaces.Text(20), count=spaces.Discrete(9))

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"said": "hello", "count": 0}, {}

    def step(self, action):
        self.count += 1
        return {"said": action * 2, "count": self.count}, 1, action == "stop", False, {}


def dialogue(buffer):
    batch = buffer.get(buffer.ids())
    return sorted(zip(batch["obs.said"], batch["action"], batch["next_obs.said"], strict=True))


def test_text_spaces_are_stored_as_strings(make):
    buffer = make(schema=schema_for(Echo()))
    with Record(Echo(), buffer) as env:
        env.reset()
        env.step("a")
        env.step("stop")
    assert dialogue(buffer) == [("aa", "stop", "stopstop"), ("hello", "a", "aa")]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(
    "vector",
    [SyncVectorEnv, functools.partial(AsyncVectorEnv, context="fork", shared_memory=False)],
)
def test_text_spaces_in_vector_environments(make, vector, mode):
    buffer = make()
    with RecordVector(vector([Echo] * 2, autoreset_mode=mode), buffer) as envs:
        envs.reset()
        envs.step(("a", "stop"))
        envs.step(("b", "c"))
    after_reset = [("hello", "c", "cc")] if mode is AutoresetMode.SAME_STEP else []
    assert dialogue(buffer) == sorted(
        [("hello", "a", "aa"), ("hello", "stop", "stopstop"), ("aa", "b", "bb"), *after_reset]
    )


def test_text_through_shared_memory_is_refused(make):
    envs = AsyncVectorEnv([Echo], context="fork")
    with pytest.raises(InvalidRequestError, match="shared_memory=False"):
        RecordVector(envs, make())
    envs.close()


def test_refused_environments_stay_open(make):
    inner = counters("sync", NEXT_STEP)
    with pytest.raises(InvalidRequestError, match="batch_size"):
        RecordVector(inner, make(), batch_size=0)
    gc.collect()
    assert not inner.closed


def test_mode_is_not_that_of_a_vector_made_later(make):
    buffer, inner = make(), counters("sync", SAME_STEP, [2])
    counters("sync", NEXT_STEP).close()
    with RecordVector(inner, buffer) as envs:
        envs.reset()
        drive(envs, 4)
    assert stories(buffer) == [(200, 201, 202, "terminated"), (210, 211, 212, "terminated")]


@pytest.mark.filterwarnings("ignore:.*(different from the unwrapped|Box observation space)")
def test_gymnasiums_checker_passes(make):
    buffer = make()
    with Record(gym.make("CartPole-v1"), buffer) as env:
        # Rendering needs pygame. The check of `close` makes the environment from its spec too.
        check_env(env, skip_render_check=True)
    assert len(buffer) > 0


def test_spec_makes_the_environment_without_the_recorder(make):
    buffer = make()
    with gym.wrappers.TimeAwareObservation(Record(gym.make("CartPole-v1"), buffer)) as env:
        spec = env.spec
    with gym.make(spec) as again:
        assert again.reset(seed=0)[0].shape == (5,)
        again.step(0)
    assert len(buffer) == 0


def through_pickle(env):
    return pickle.loads(pickle.dumps(env))


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_copy_goes_on_from_the_same_state_and_stores_nothing(make, caplog, clone, mode):
    _recording._warn_unpickled.cache_clear()
    buffer = make()
    if mode is None:
        env, action = Record(Counter(4), buffer), 1
    else:
        env, action = RecordVector(counters("sync", mode, [4]), buffer), [1]
    with env:
        env.reset()
        for step in range(4):
            with clone(env) as plan:
                assert (type(plan), plan.writer) == (type(env), None)
                assert plan.step(action)[1] == 1
                assert np.ravel(plan.reset()[0]) > 404
                plan.step(action)
            if step < 3:
                assert np.ravel(clone(env).step(action)[0]) == 401 + step
            env.step(action)
    assert stories(buffer) == [(400, 401, 402, 403, 404, "terminated")]
    assert len(buffer) == 4
    assert caplog.text.count("stores nothing") == (clone is through_pickle)


def test_a_copy_may_step_past_the_end_like_the_environment(make):
    with Record(Counter(1), make()) as env:
        env.reset()
        plan = copy.deepcopy(gym.Wrapper(env))
        assert [plan.step(1)[0][0] for _ in range(2)] == [101, 102]


def test_a_shallow_copy_shares_the_environment_and_still_stores(make):
    buffer = make()
    with copy.copy(Record(Counter(1), buffer)) as env:
        env.reset()
        env.step(1)
    assert stories(buffer) == [(100, 101, "truncated")]


class Showing(gym.vector.VectorObservationWrapper):
    """Shows `change(obs)`, and sets only the spaces that it is given."""

    def __init__(self, envs, change, **spaces):
        super().__init__(envs)
        self.observations = change
        for name, space in spaces.items():
            setattr(self, name, space)


def doubled(obs):
    return np.hstack([obs, obs])


@pytest.mark.parametrize(
    ("change", "space"),
    [
        (doubled, spaces.Box(0, 10_000, (2,))),
        (lambda obs: obs.astype(np.float64) / 3, spaces.Box(0, 10_000, (1,), np.float64)),
        (lambda obs: obs[:, 0].astype(int), spaces.Discrete(1000)),
        (
            lambda obs: (obs, obs > 0),
            spaces.Tuple([spaces.Box(0, 999), spaces.Box(0, 1, (1,), bool)]),
        ),
        (
            lambda obs: {"a": obs, "b": ("x", "y")},
            spaces.Dict(a=spaces.Box(0, 999), b=spaces.Text(1)),
        ),
    ],
)
@pytest.mark.parametrize("batch", [True, False], ids=["batch only", "single only"])
def test_wrapper_may_change_just_one_of_the_observation_spaces(make, change, space, batch):
    given = {"observation_space": batch_space(space, 2)} if batch else {}
    inner = Showing(
        counters("sync", NEXT_STEP), change, **given or {"single_observation_space": space}
    )
    buffer = make()
    with RecordVector(gym.vector.VectorWrapper(inner), buffer) as envs:
        envs.reset()
        shown = envs.step([1, 1])[0]
    assert buffer.info().schema == schema_for(envs)
    assert schema_for(envs)["obs"] == schema_for(Fixed(space))["obs"]
    np.testing.assert_equal(buffer.get(buffer.ids())["next_obs"], shown)


def test_wrapper_may_change_just_the_batchs_action_space(make):
    class Summing(gym.vector.VectorActionWrapper):
        def actions(self, actions):
            return actions.sum(axis=1).astype(int)

    inner, buffer = Summing(counters("sync", NEXT_STEP)), make()
    inner.action_space = spaces.Box(0, 9, (2, 3))
    with RecordVector(inner, buffer) as envs:
        envs.reset()
        envs.step(np.float32([[0.5, 0.5, 1], [1, 1, 1]]))
    stored = buffer.get(buffer.ids())
    assert stored["action"].tolist() == [[0.5, 0.5, 1], [1, 1, 1]]
    assert stored["reward"].tolist() == [2, 3]


def test_one_environments_space_is_not_taken_for_the_batchs(make):
    inner = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync")
    inner = Showing(inner, np.tanh, observation_space=spaces.Box(-1, 1, (4,)))
    assert schema_for(inner)["obs"] == Field("float32", (4,))


def test_values_that_fit_no_space_name_the_one_to_set(make):
    envs = RecordVector(Showing(counters("sync", NEXT_STEP), doubled), make())
    with envs, pytest.raises(SchemaError, match=r"\(2, 2\).*must set single_observation_space"):
        envs.reset()
    with RecordVector(counters("sync", NEXT_STEP), make()) as envs:
        envs.reset()
        with pytest.raises(SchemaError, match="must set single_action_space"):
            envs.step(np.ones((2, 2)))


def test_recorded_steps_wait_for_a_late_field_of_the_buffer(make):
    buffer = make(schema=schema_for(Counter(2)) | {"verdict": Field("json", late=True)})
    with Record(Counter(2), buffer) as env:
        env.reset()
        env.step(1)
        env.step(2)
    with buffer.take(1, missing="verdict") as batch:
        buffer.update(batch.ids, {"verdict": [{"good": True}]})
    assert buffer.sample(8)["action"].tolist() == [1] * 8

import multiprocessing
import pickle
import warnings

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from tensordict.nn import TensorDictParams
from torch import nn

from nginx import Nginx, plain_config
from replayhub import Client, Field, InvalidRequestError, SchemaError, WaitTimeoutError
from replayhub.integrations import torchrl as integration
from replayhub.integrations.torchrl import RemoteReplayBuffer

# TorchRL uses classes that it has deprecated itself.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from torchrl.collectors import Collector, MultiSyncCollector
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
    from torchrl.data.postprocs import MultiStep
    from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss, SoftUpdate
    from torchrl.objectives.value import TD0Estimator

# Importing TorchRL makes "spawn" the default of the whole process, and so of the other tests.
multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
torch.set_num_threads(1)

pytestmark = [
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
    pytest.mark.filterwarnings("ignore:split_trajs=True produces"),
    pytest.mark.filterwarnings("ignore:SharedMemWeightSyncScheme was created"),
]

GAMMA = 0.5


def cartpole():
    # The pole falls after about as many steps, so episodes end in both ways.
    return TransformedEnv(GymEnv("CartPole-v1"), StepCounter(9))


def actor():
    torch.manual_seed(0)
    network = nn.Linear(4, 2)
    network.bias.data[0] += 5  # It always pushes left.
    return QValueActor(network, in_keys=["observation"], action_space="one_hot")


def collect(envs=0, frames=12, batches=4, **options):
    """Runs a collector to its end, and returns its batches."""
    env = SerialEnv(envs, cartpole) if envs else cartpole()
    env.set_seed(0)
    collector = Collector(
        env,
        actor(),
        frames_per_batch=frames,
        total_frames=frames * batches,
        auto_register_policy_transforms=False,
        **options,
    )
    seen = list(collector)
    collector.shutdown()
    return seen


def everything(buffer, **options):
    """Each step once, oldest first."""
    data = RemoteReplayBuffer(buffer, len(buffer), replace=False, **options).sample()
    return data[data["index"].reshape(len(data), -1)[:, 0].argsort()]


def walk(start, stop, trajectory=None, **last):
    """Consecutive steps. Each pays its own number, and the last has the flags given."""
    x = torch.arange(start, stop).float()[:, None]
    flags = {name: (x == stop - 1) & last.get(name, False) for name in ("terminated", "truncated")}
    flags["done"] = flags["terminated"] | flags["truncated"]
    data = TensorDict(observation=x, next={"observation": x + 1, "reward": x, **flags})
    if trajectory is not None:
        data["collector", "traj_ids"] = torch.full((len(x),), trajectory)
    data.batch_size = [len(x)]
    return data


def reach(buffer):
    """For each stored step, the observation at which its links end."""
    return everything(buffer, n_step=20, gamma=1)["next", "observation"].flatten().tolist()


def assert_three_step_returns(buffer):
    """Against a plain loop over the stored steps of each trajectory."""
    steps, summed = everything(buffer), everything(buffer, n_step=3, gamma=GAMMA)
    trajectory, number = steps["collector", "traj_ids"], steps["step_count"][:, 0]
    for row in range(len(steps)):
        ahead = (trajectory == trajectory[row]) & (number >= number[row])
        following = steps["next"][ahead][:3]
        reward = sum(GAMMA**k * paid for k, paid in enumerate(following["reward"]))
        assert (summed["next"][row] == following[-1].clone().set("reward", reward)).all()
        if not following["terminated"][-1]:
            assert summed["steps_to_next_obs"][row].tolist() == [len(following)]
    assert (summed.exclude("next", "steps_to_next_obs") == steps.exclude("next")).all()
    assert buffer.info().episodes == steps["next", "done"].sum() > 0


def test_the_public_names_are_pinned():
    assert integration.__all__ == ["RemoteReplayBuffer"]


@pytest.mark.parametrize("envs", [0, 3])
def test_steps_come_back_as_from_torchrls_own_buffer(make, envs):
    buffer = make()
    ours, theirs = RemoteReplayBuffer(buffer), TensorDictReplayBuffer(storage=LazyTensorStorage(99))
    for data in collect(envs):
        theirs.extend(data.reshape(-1).clone())
        index = ours.extend(data)
        assert index.tolist() == data["index"].flatten().tolist() == buffer.ids()[-12:].tolist()
    assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count) == (48, 48)
    stored = everything(buffer)
    assert stored["index"].shape == stored["priority_weight"].shape == (48,)
    torch.testing.assert_close(
        stored.exclude("index", "priority_weight").to_dict(),
        theirs[:].exclude("index").to_dict(),
        rtol=0,
        atol=0,
    )
    ends = stored["next"]
    assert ends["terminated"].any()
    assert (ends["truncated"] & ~ends["terminated"]).any()
    assert_three_step_returns(buffer)


@pytest.mark.parametrize(
    "arrange",
    [lambda data: data.reshape(-1), lambda data: data.transpose(0, 1)],
    ids=["flattened", "time first"],
)
def test_trajectories_are_told_apart_in_any_arrangement(make, arrange, caplog):
    replay = RemoteReplayBuffer(buffer := make())
    for data in collect(envs=3):
        replay.extend(arrange(data))
    assert_three_step_returns(buffer)
    assert "follow on" not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"init_random_frames": 24},
        {"envs": 3, "init_random_frames": 12},
        {"envs": 3, "extend_buffer": False},
        {"envs": 3, "split_trajs": True},
        {"envs": 3, "reset_at_each_iter": True, "frames": 36, "batches": 2},
        {"envs": 3, "replay_write_mode": "trajectory"},
    ],
    ids=str,
)
def test_a_collector_writes_by_itself(make, options):
    buffer = make()
    assert set(collect(replay_buffer=RemoteReplayBuffer(buffer), **options)) == {None}
    if "replay_write_mode" not in options:
        assert len(buffer) == options.get("frames", 12) * options.get("batches", 4)
    assert_three_step_returns(buffer)


def test_collectors_in_other_processes_write_by_themselves(make):
    buffer = make()
    collector = MultiSyncCollector(
        [cartpole, cartpole],
        actor(),
        frames_per_batch=12,
        total_frames=48,
        replay_buffer=RemoteReplayBuffer(buffer),
        auto_register_policy_transforms=False,
    )
    try:
        list(collector)
    finally:
        collector.shutdown()
    assert buffer.info().inserted == len(buffer) == 48
    assert_three_step_returns(buffer)


def test_a_dqn_loss_gets_our_targets_and_weights_and_sends_priorities_back(make):
    buffer = make("prioritized")
    replay = RemoteReplayBuffer(buffer, 64, n_step=3, gamma=GAMMA, beta=1)
    collect(envs=2, replay_buffer=replay)
    policy = actor()
    loss = DQNLoss(policy, action_space="one_hot", delay_value=True)
    loss.make_value_estimator(gamma=GAMMA)
    SoftUpdate(loss, eps=0.9)
    network = policy.module[0].module
    # The targets, worked out from the buffer's own discounts.
    rows = buffer.sample(48, replace=False, n_step=3, gamma=GAMMA).torch()
    with torch.no_grad():
        target = rows["reward"][:, 0] + rows.discounts * network(rows["next.observation"]).amax(1)
        errors = ((network(rows["observation"]) * rows["action"]).sum(1) - target) ** 2
    assert set(rows.discounts.tolist()) == {0, 0.5, 0.25, 0.125}
    expected = dict(zip(rows.ids.tolist(), errors.tolist(), strict=True))

    for _ in range(2):
        held = buffer.get(buffer.ids()).priorities
        sample = replay.sample()
        ids = sample["index"].numpy()
        weights = held.min() / buffer.get(ids).priorities
        np.testing.assert_allclose(sample["priority_weight"], weights, rtol=1e-5)
        wanted = [expected[number] for number in ids]
        value = loss(sample)["loss"]
        assert value.item() == pytest.approx(np.average(wanted, weights=weights), rel=1e-4)
        replay.update_tensordict_priority(sample)
        np.testing.assert_allclose(buffer.get(ids).priorities, wanted, rtol=1e-3)
    value.backward()
    assert network.weight.grad.any()


def test_only_the_flags_under_next_end_an_episode(make):
    replay = RemoteReplayBuffer(buffer := make())
    data = torch.cat([walk(1, 4, truncated=True), walk(4, 6, terminated=True), walk(6, 8)])
    for flag in ("done", "terminated", "truncated", "reward"):
        data[flag] = data["next", flag].roll(1)
    replay.extend(data[:3].clone())
    replay.extend(data[3:].clone())
    summed = everything(buffer, n_step=3, gamma=GAMMA)
    assert summed["next", "reward"].flatten().tolist() == [2.75, 3.5, 3, 6.5, 5, 9.5, 7]
    assert summed["next", "observation"].flatten().tolist() == [4, 4, 4, 6, 6, 8, 8]
    assert summed["steps_to_next_obs"][[0, 1, 2, 5, 6], 0].tolist() == [3, 2, 1, 2, 1]
    assert (summed.select("done", "reward") == data.select("done", "reward")).all()
    assert buffer.info().recent_returns == [6, 9]


def test_without_trajectory_ids_steps_are_linked_where_their_observations_meet(make, caplog):
    replay = RemoteReplayBuffer(buffer := make())
    replay.extend(torch.stack([walk(0, 2), walk(10, 12)]))
    replay.add(torch.stack([walk(2, 3)[0], walk(12, 13)[0]]))
    replay.extend(torch.cat([walk(20, 22), walk(30, 32, terminated=True)]))
    assert reach(buffer) == [3, 3, 13, 13, 3, 13, 22, 22, 32, 32]
    assert buffer.info().episodes == 0
    assert "follow on" not in caplog.text


def test_steps_of_one_trajectory_that_do_not_follow_on_are_not_linked(make, caplog):
    replay = RemoteReplayBuffer(buffer := make())
    replay.extend(walk(0, 4, trajectory=7)[[2, 0, 1, 3]])
    replay.extend(walk(5, 7, trajectory=7))
    assert reach(buffer) == [3, 2, 2, 4, 7, 7]
    assert caplog.text.count("one of ['observation'] differs") == 1


def test_trajectories_may_take_turns_and_meet_by_chance(make):
    replay = RemoteReplayBuffer(buffer := make())
    for start, stop, trajectory in [(0, 2, 1), (2, 4, 0), (2, 3, 1), (4, 5, 0)]:
        replay.extend(walk(start, stop, trajectory))
    assert reach(buffer) == [3, 3, 5, 5, 3, 5]


def test_a_refused_store_leaves_the_links_as_they_were(make):
    replay = RemoteReplayBuffer(buffer := make())
    replay.extend(walk(0, 2))
    with pytest.raises(SchemaError, match="'obs' is not a field"):
        replay.extend(walk(2, 4).rename_key_("observation", "obs"))
    replay.extend(walk(2, 4))
    assert reach(buffer) == [4, 4, 4, 4]


def test_keys_that_the_first_steps_lacked_are_left_out_with_a_warning(make, caplog):
    replay = RemoteReplayBuffer(buffer := make())
    replay.extend(walk(0, 2))
    for start in (2, 4):
        replay.extend(walk(start, start + 2).set("action_value", torch.ones(2)))
    assert reach(buffer) == [6] * 6
    assert caplog.text.count("has no fields ['action_value'], so they are not stored") == 1
    with pytest.raises(SchemaError, match="'steps_to_next_obs' is not a field"):
        replay.extend(walk(6, 8).set("steps_to_next_obs", torch.full((2,), 3)))


def test_a_store_may_hold_more_trajectories_than_a_request_has_streams(make):
    count = 70_000
    buffer = make(capacity=count)
    data = walk(0, count)[torch.arange(count).flip(0)]
    index = RemoteReplayBuffer(buffer).extend(data)
    assert buffer.get(index)["observation"][:, 0].tolist() == list(range(count))[::-1]


def test_steps_go_in_pieces_that_fit_nginx_and_stay_linked(make, shared_server, tmp_path):
    direct, data = make(), torch.stack([walk(0, 10, 0), walk(50, 60, 1)])
    data["wide"] = torch.ones(2, 10, 40_000)
    nginx = Nginx(tmp_path / "nginx", plain_config([shared_server.url]))
    try:
        with Client(f"{nginx.url}/0") as outside:
            ids = RemoteReplayBuffer(outside.buffer(direct.name)).extend(data)
            with pytest.raises(InvalidRequestError, match="client_max_body_size"):
                RemoteReplayBuffer(outside.buffer(make().name)).extend(
                    walk(0, 2).set("wide", torch.ones(2, 400_000))
                )
    finally:
        nginx.stop()
    assert ids.tolist() == direct.ids().tolist()
    assert reach(direct) == [10] * 10 + [60] * 10


def test_windows_have_a_time_axis_a_mask_and_a_priority_for_each_step(make):
    buffer = make("prioritized")
    replay = RemoteReplayBuffer(buffer)
    first, second, third = replay.extend(walk(1, 4, terminated=True)).tolist()
    windows = everything(buffer, sequence_length=2, pad=True)
    assert (windows.shape, windows.names) == ((3, 2), [None, "time"])
    assert windows["index"].tolist() == [[first, second], [second, third], [third, -1]]
    assert windows["collector", "mask"].tolist() == [[True, True], [True, True], [True, False]]
    assert windows["priority_weight"].shape == (3, 2)
    replay.update_tensordict_priority(windows.set("td_error", windows["observation"] * 10))
    assert buffer.get(buffer.ids()).priorities.tolist() == [10, 20, 30]


def test_priorities_come_from_td_error_and_stay_out_of_the_schema(make):
    buffer = make("prioritized")
    replay = RemoteReplayBuffer(buffer, 2, priority_key=("loss", "error"))
    errors = torch.tensor([[1.0, 3.0], [5.0, 2.0]])
    index = replay.extend(TensorDict({"x": torch.arange(2), "loss": {"error": errors}}, [2]))
    assert list(buffer.info().schema) == ["x"]
    assert buffer.get(index).priorities.tolist() == [3, 5]
    sample, info = replay.sample(return_info=True)
    assert info["index"].tolist() == sample["index"].tolist()
    with pytest.raises(InvalidRequestError, match=r"no \('loss', 'error'\): pass the very sample"):
        replay.update_tensordict_priority(sample)
    again = replay.add(sample[0].lock_())
    replay.update_priority(index, 0.5)
    replay.update_priority(again, torch.tensor([4.0]))
    assert buffer.get(buffer.ids()).priorities.tolist() == [0.5, 0.5, 4]


def test_beta_may_follow_a_schedule(make):
    buffer = make("prioritized")
    buffer.extend({"x": [0, 1]}, priorities=[1, 4])
    replay = RemoteReplayBuffer(buffer, 2, replace=False, beta=lambda step: step / 2)
    assert [replay.sample()["priority_weight"].min().item() for _ in range(3)] == [1, 0.5, 0.25]


def test_groups_of_agents_text_and_frames_come_back(make):
    buffer = make(frames={"pixels": None, "next.pixels": None})
    pixels = torch.arange(3 * 64, dtype=torch.uint8).reshape(3, 8, 8)
    data = TensorDict(
        pixels=pixels[:2],
        task=NonTensorStack("open", "café"),
        agents=TensorDict(value=torch.arange(6).reshape(2, 3).bfloat16(), batch_size=[2, 3]),
        next={"pixels": pixels[1:]},
        batch_size=[2],
    )
    RemoteReplayBuffer(buffer).extend(data)
    stored = everything(buffer)
    assert (stored["agents"].batch_size, list(stored["task"])) == ((2, 3), ["open", "café"])
    assert (stored.exclude("priority_weight", "task") == data.exclude("task")).all()
    window = RemoteReplayBuffer(buffer, 1, sequence_length=2).sample()
    assert window.get("task").tolist() == [["open", "café"]]
    assert window["agents"].batch_size == (1, 2, 3)


def test_it_pickles_empties_and_gives_samples_on_its_device(make):
    replay = RemoteReplayBuffer(make(), 3, device="meta", timeout=0)
    assert (replay.extend(walk(0, 1)[:0]).tolist(), replay.write_count) == ([], 0)
    replay.extend(walk(0, 2))
    assert replay.write_count == 2
    sample = pickle.loads(pickle.dumps(replay)).sample()
    assert all(tensor.is_meta for tensor in sample.values(True, True))
    replay.empty()
    with pytest.raises(WaitTimeoutError):
        replay.sample()


def test_rewards_are_not_summed_twice(make):
    buffer = make()
    collect(replay_buffer=RemoteReplayBuffer(buffer), postproc=MultiStep(GAMMA, 3), batches=1)
    assert everything(buffer)["steps_to_next_obs"].max() > 1
    with pytest.raises(InvalidRequestError, match="sums already"):
        everything(buffer, n_step=3, gamma=GAMMA)


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ([1, 3], [[1.5, 1.75 + 3 / 8], [1, 1.75], [1, 1.5], [1, 1]]),
        ([3], [[1.75 + 3 / 8] * 2, [1.75] * 2, [1.5] * 2, [1] * 2]),
    ],
    ids=["own flags", "shared flags"],
)
def test_torchrls_targets_are_right_for_an_axis_of_agents(make, ends, expected):
    """Each step pays 1, and a state's value is its number."""
    buffer, data = make(), walk(0, 4)
    over = torch.arange(4)[:, None] >= torch.tensor(ends)
    over = over[..., None] if len(ends) > 1 else over
    data["next"].update({"reward": torch.ones(4, 2, 1), "terminated": over, "done": over})
    data["next", "truncated"] = torch.zeros_like(over)
    RemoteReplayBuffer(buffer).extend(data)
    assert buffer.info().episodes == 1
    sample = everything(buffer, n_step=3, gamma=GAMMA)
    for flag in ("done", "terminated"):
        sample["next", flag] = sample["next", flag].reshape(4, -1, 1).expand(4, 2, 1)
    values = sample["next", "observation"][..., None].expand(4, 2, 1)
    targets = TD0Estimator(gamma=GAMMA, value_network=None).value_estimate(
        sample, next_value=values
    )
    assert targets.squeeze(-1).tolist() == expected


def test_a_groups_reward_is_not_left_unsummed(make):
    replay = RemoteReplayBuffer(make(), 1, n_step=3, gamma=GAMMA)
    replay.extend(walk(0, 2).set(("next", "agents", "reward"), torch.ones(2, 3, 1)))
    with pytest.raises(InvalidRequestError, match=r"leave \('next', 'agents', 'reward'\)"):
        replay.sample()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: RemoteReplayBuffer(b).sample(), "give a batch_size"),
        (lambda b: RemoteReplayBuffer(b, 0), "the batch size is 0"),
        (lambda b: RemoteReplayBuffer(b, n_steps=3), "did you mean 'n_step'"),
        (lambda b: RemoteReplayBuffer(b, cross_episodes=True), "cannot take cross_episodes"),
        (lambda b: RemoteReplayBuffer(b).extend({"x": [1]}), "not as dict"),
        (lambda b: RemoteReplayBuffer(b).extend(walk(0, 1)[0]), r"for one step, add\(\)"),
        (lambda b: RemoteReplayBuffer(b).add(TensorDict(previous_step=1)), "rename it"),
    ],
)
def test_mistakes_are_named(make, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(make())


def test_a_state_dict_of_tensordict_parameters_is_published(client):
    def module(value):
        weights = TensorDict({"layer": {"w": torch.full((2, 3), value)}}, [2], device="cpu")
        return nn.ModuleDict({"params": TensorDictParams(weights)})

    trained, fresh = module(1.0), module(0.0)
    client.publish("agents", trained.state_dict())
    fresh.load_state_dict(client.fetch("agents").value)
    assert (fresh["params"]["layer", "w"] == 1).all()


def test_batch_size_counts_rows_in_a_buffer_with_groups(make):
    schema = {"key": Field("int64"), "reward": Field("float32", (1,), late=True)}
    queue = make("queue", group_by="key", group_size=2, schema=schema)
    replay = RemoteReplayBuffer(queue, 4)
    ids = replay.extend(TensorDict(key=[0, 1, 2, 0, 1, 2], logits=torch.ones(6), batch_size=6))
    queue.update(ids, {"reward": torch.arange(6.0)[:, None]})
    with pytest.raises(InvalidRequestError, match="multiple of the group_size 2"):
        replay.sample(3)
    assert replay.sample()["next", "reward"].flatten().tolist() == [0, 3, 1, 4]


@pytest.mark.parametrize("length", [None, 2])
def test_json_is_sampled_as_one_value_for_each_step(make, length):
    buffer = make(schema={"x": Field("int64"), "chat": Field("json")})
    chats = [[{"a": 1}, {"b": 2}], [[1], [2]], [3, 4], None]
    with buffer.writer() as writer:
        writer.extend({"x": range(4), "chat": chats})
    data = RemoteReplayBuffer(buffer, 20, sequence_length=length).sample().reshape(-1)
    assert [row["chat"] for row in data] == [chats[x] for x in data["x"]]


@pytest.mark.parametrize("value", ["text", {"a": 1}, [1, 2], 3])
def test_json_is_not_stored_as_something_else(make, value):
    buffer = make(schema={"x": Field("int64"), "chat": Field("json")})
    data = TensorDict(x=torch.arange(2), batch_size=2)
    data["chat"] = NonTensorStack(*(NonTensorData(value, batch_size=()) for _ in range(2)))
    with pytest.raises(SchemaError, match="'chat'"):
        RemoteReplayBuffer(buffer).extend(data)

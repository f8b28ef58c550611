"""The TorchRL adapter under TorchRL's own trainers, and with agents that differ."""

import itertools
import multiprocessing
import warnings

import pytest
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict
from torch import nn

from replayhub import InvalidRequestError, SchemaError, WaitTimeoutError
from replayhub.integrations.torchrl import RemoteReplayBuffer

# TorchRL uses classes that it has deprecated itself.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from torchrl.collectors import Collector
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
    from torchrl.envs import GymEnv
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss, SoftUpdate
    from torchrl.trainers import ReplayBufferTrainer, Trainer
    from torchrl.trainers.algorithms import DQNTrainer

# Importing TorchRL makes "spawn" the default of the whole process, and so of the other tests.
multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
torch.set_num_threads(1)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(CKPT_BACKEND|experimental|prototype|hook stage|SharedMemWeightSyncScheme)"
)


def trainer_for(replay, kind=Trainer, **options):
    """Collects 3 batches of 10 steps, and takes 2 samples after each."""
    torch.manual_seed(0)
    env, policy = GymEnv("CartPole-v1"), QValueActor(nn.Linear(4, 2), action_space="one_hot")
    env.set_seed(0)
    loss = DQNLoss(policy, action_space="one_hot")
    loss.make_value_estimator(gamma=0.99)
    options |= {
        "collector": Collector(
            env, policy, frames_per_batch=10, total_frames=30, auto_register_policy_transforms=False
        ),
        "total_frames": 30,
        "frame_skip": 1,
        "optim_steps_per_batch": 2,
        "loss_module": loss,
        "optimizer": torch.optim.SGD(loss.parameters(), 0.01),
        "progress_bar": False,
    }
    target = SoftUpdate(loss, eps=0.9)
    if kind is DQNTrainer:
        return kind(
            replay_buffer=replay, target_net_updater=target, enable_logging=False, **options
        )
    trainer = kind(**options)
    ReplayBufferTrainer(replay, iterate=True).register(trainer)
    return trainer


@pytest.mark.parametrize("kind", [Trainer, DQNTrainer])
def test_trainers_store_sample_and_update(make, caplog, kind):
    buffer = make("prioritized")
    replay = RemoteReplayBuffer(buffer, 4, n_step=2, gamma=0.99)
    trainer_for(replay, kind).train()
    info = buffer.info()
    assert (info.size, info.sampled, replay.batch_size) == (30, 24, 4)
    assert len(set(buffer.get(buffer.ids()).priorities)) > 4
    assert not [record for record in caplog.records if record.name == "replayhub"]


@pytest.mark.parametrize("format", ["torch", "memmap", "checkpoint"])
def test_a_checkpoint_resumes_the_beta_schedule_and_leaves_the_steps(
    make, tmp_path, monkeypatch, caplog, format
):
    def resumed():
        options = {"save_trainer_file": tmp_path / "saved"}
        if format == "checkpoint":
            options["checkpoint"] = pytest.importorskip("torchrl.checkpoint").Checkpoint()
        else:
            monkeypatch.setenv("CKPT_BACKEND", format)
        replay = RemoteReplayBuffer(buffer, 4, beta=lambda step: steps.append(step) or 1)
        return replay, trainer_for(replay, **options)

    buffer, steps = make("prioritized"), []
    resumed()[1].train()
    replay, trainer = resumed()
    trainer.load_from_file(tmp_path / "saved")
    replay.sample()
    trainer.shutdown()
    assert (steps, len(replay)) == (list(range(7)), 30)
    assert "checkpoint holds no steps" not in caplog.text


def numbers(count=3):
    return TensorDict(x=torch.arange(count), batch_size=[count])


@pytest.mark.parametrize("fate", ["replaced", "emptied", "restored"])
def test_steps_that_a_checkpoint_cannot_bring_back_are_named(make, caplog, fate):
    buffer = make()
    replay = RemoteReplayBuffer(buffer)
    replay.extend(numbers(1))
    early = buffer.snapshot()
    replay.extend(numbers(2))
    state = replay.state_dict()
    if fate == "replaced":
        replay = RemoteReplayBuffer(make())
    elif fate == "emptied":
        replay.empty()
    else:
        buffer.restore(early)
    replay.load_state_dict(state)
    assert "which counted 3. A checkpoint holds no steps" in caplog.text
    assert any("checkpoint" in problem for problem in replay._buffer.info().problems)


def test_the_state_of_another_class_is_refused(make):
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(3))
    theirs.extend(numbers())
    with pytest.raises(InvalidRequestError, match="not the state_dict of a RemoteReplayBuffer"):
        RemoteReplayBuffer(make()).load_state_dict(theirs.state_dict())


def test_iteration_goes_on_after_a_timeout(make):
    replay = RemoteReplayBuffer(make(), 2, timeout=0)
    samples = iter(replay)
    with pytest.raises(WaitTimeoutError):
        next(samples)
    replay.extend(numbers())
    assert [len(sample) for sample in itertools.islice(samples, 5)] == [2] * 5


def test_a_loss_without_priorities_suits_a_uniform_buffer(make):
    hook = ReplayBufferTrainer(RemoteReplayBuffer(buffer := make()), batch_size=2)
    hook.update_priority(hook.sample(hook.extend(numbers())))
    assert buffer.get(buffer.ids()).priorities.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("forget", "count"), [(False, 6), (True, 3)])
def test_emptying_restarts_the_count_only_if_asked(make, forget, count):
    replay = RemoteReplayBuffer(make())
    replay.extend(numbers())
    replay.empty(empty_write_count=forget)
    replay.extend(numbers())
    assert (len(replay), replay.write_count) == (3, count)


def agents(t):
    """They observe 3 and 5 numbers, and only the second has an arm."""
    first, second = (
        TensorDict(observation=torch.arange(n) + 10.0 * t, energy=torch.tensor([t + n]))
        for n in (3, 5)
    )
    second["arm", "angle"] = torch.tensor(t / 2)
    return LazyStackedTensorDict(first, second)


def step(t):
    outcome = {"agents": agents(t + 1), "reward": torch.ones(1), "done": torch.zeros(1, dtype=bool)}
    return TensorDict(agents=agents(t), t=torch.tensor(t), next=outcome)


def assert_agents(got, t):
    assert got.batch_size == (2,)
    for one, wanted in zip(got.unbind(0), agents(t).unbind(0), strict=True):
        assert set(one.keys(True, True)) == set(wanted.keys(True, True))
        for key, value in wanted.items(True, True):
            torch.testing.assert_close(one[key], value)


@pytest.mark.parametrize("stack", ["one by one", "dense", "lazy", "environments"])
def test_agents_that_differ_come_back_as_a_lazy_stack(make, stack):
    buffer, steps = make(), [step(t) for t in range(4)]
    replay = RemoteReplayBuffer(buffer)
    if stack == "one by one":
        for one in steps:
            replay.add(one)
    elif stack == "dense":
        replay.extend(LazyStackedTensorDict.maybe_dense_stack(steps))
    else:
        data = LazyStackedTensorDict(*steps)
        replay.extend(data if stack == "lazy" else LazyStackedTensorDict(data, data.clone()))
    assert buffer.get(buffer.ids())["agents.energy"].shape[1:] == (2, 1)

    for row in RemoteReplayBuffer(buffer, 8, n_step=2, gamma=1).sample().unbind(0):
        assert_agents(row["agents"], int(row["t"]))
        assert_agents(row["next", "agents"], min(int(row["t"]) + 2, 4))
    window = RemoteReplayBuffer(buffer, 1, sequence_length=4).sample()
    assert window["agents"].batch_size == (1, 4, 2)
    assert_agents(window["agents"][0, 3], 3)


def test_lazy_stacks_may_be_nested_and_hold_text(make):
    def team(t):
        group = agents(t)
        group.tensordicts[0]["role"] = NonTensorData("scout")
        return group

    inside = TensorDict(body=agents(1), batch_size=[2])
    one = TensorDict(teams=LazyStackedTensorDict(team(0), team(1), team(2)), inside=inside)
    replay = RemoteReplayBuffer(make(), 1)
    replay.add(one)
    got = replay.sample()[0]
    assert_agents(got["inside", "body"], 1)
    assert got["teams"].batch_size == (3, 2)
    assert got["teams"][2, 0]["role"] == "scout"
    assert_agents(got["teams"][2].exclude("role"), 2)


def test_a_shape_that_differs_between_steps_is_named(make):
    with pytest.raises(SchemaError, match="'observation' cannot be stacked across steps"):
        RemoteReplayBuffer(make()).extend(agents(0))

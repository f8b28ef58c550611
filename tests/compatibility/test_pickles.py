"""What a release pickled still loads and works, wherever its classes now live."""

import contextlib
import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from torch.utils.data import DataLoader

import replayhub
from compatibility.portable import steps
from compatibility.portable.steps import assert_same, assert_steps
from compatibility.portable.write_pickles import TOKEN, transitions
from harness import Server


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """They need a token, so that a pickle which lost its token would fail."""
    with contextlib.ExitStack() as stack:
        servers = [Server(tmp_path_factory.mktemp("pickles"), "--token", TOKEN) for _ in range(3)]
        for server in servers:
            stack.callback(server.start().kill)
        yield {"one": servers[0].url, "shards": f"{servers[1].url},{servers[2].url}"}


@pytest.fixture(scope="module")
def folder(release, servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pickles")
    release.run("write_pickles", servers["one"], servers["shards"], cwd=folder)
    yield folder
    for url in servers.values():
        with replayhub.Client(url, token=TOKEN) as client:
            for info in client.buffers():
                client.delete_buffer(info.name)


@pytest.fixture
def live(servers):
    with replayhub.Client(servers["one"], token=TOKEN) as client:
        yield client


@pytest.fixture
def load(folder):
    def load(name):
        value = pickle.loads((folder / f"{name}.pickle").read_bytes())
        assert_complete(value)
        return value

    return load


def assert_complete(value):
    """Unpickling skips `__init__`, so an attribute that was added since may be missing."""
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            assert_complete(part)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            assert_complete(getattr(value, field.name))
    elif isinstance(value, replayhub.Batch | replayhub.ReplayHubError):
        names = [name for name in dir(type(value)) if not name.startswith("_")]
        assert [name for name in names if not hasattr(value, name)] == []
        assert repr(pickle.loads(pickle.dumps(value))) == repr(copy.copy(value)) == repr(value)


@pytest.mark.parametrize("layout", ["one", "shards"])
def test_a_client_and_a_buffer_find_their_servers(load, servers, layout):
    with load(f"client-{layout}") as client:
        assert (type(client), client.url) == (replayhub.Client, servers[layout])
        assert len(client.buffer("steps")) == steps.COUNT
    buffer = load(f"buffer-{layout}")
    assert (type(buffer), buffer.name) == (replayhub.Buffer, "steps")
    assert_steps(steps.read(buffer), range(steps.COUNT))
    assert_steps(buffer.sample(8))


def test_a_batch_joins_one_of_today(load, live):
    batch = load("plain")
    joined = replayhub.concat([batch, live.buffer("steps").get(batch.ids, fields=["x", "obs"])])
    expected = steps.columns([0, 1, 2] * 2)
    assert_same(joined.data, {"x": expected["x"], "obs": expected["obs"]})
    assert (joined.priorities.tolist(), joined.stale) == ([1, 2, 3] * 2, 0)


def test_a_sample_keeps_what_it_has_for_each_row(load):
    batch = load("sampled")
    assert_steps(batch)
    assert_same(batch.priorities, batch["x"] + 1.0)
    np.testing.assert_allclose(batch.probabilities, batch.priorities / 78)
    np.testing.assert_allclose(batch.weights, 1 / batch.priorities, rtol=1e-6)
    assert batch.times_sampled.tolist() == [1] * steps.COUNT
    assert batch.discounts.tolist() == np.where(batch["terminated"], 0, 0.5).tolist()


def test_a_batch_of_variable_lengths_and_text_still_pads_and_joins(load, live):
    batch = load("variable")
    assert_steps(batch, range(4))
    assert_steps(batch.select([3, 1]), [3, 1])
    assert (batch.missing, batch.parts) == ({}, None)
    tokens, mask = batch.padded("tokens", -1)
    assert_same(tokens, np.array([[-1, -1, -1], [1, -1, -1], [2, 3, -1], [3, 4, 5]], np.int32))
    assert_same(mask, tokens != -1)
    assert batch.torch().padded("tokens", -1)[0].tolist() == tokens.tolist()
    assert_steps(replayhub.concat([batch, live.buffer("steps").get(batch.ids)]), [0, 1, 2, 3] * 2)


def test_a_batch_of_windows_keeps_its_masks(load):
    batch = load("windows")
    first = batch["x"][:, 0]
    followed = np.isin(first, [x for x, _ in steps.LINKS])
    assert_same(batch["x"][:, 1], np.where(followed, first + 1, 0))
    assert batch["text"] == [["é" * x for x in window] for window in batch["x"]]
    assert_same(batch.mask, np.stack([np.ones(50, bool), followed], axis=1))
    assert_same(batch.step_ids != -1, batch.mask)
    assert_same(batch.is_first[:, 0], np.isin(first, [0, 3, 7, 10]))
    assert_same(batch.padded("tokens")[1].sum(axis=-1), batch["x"] % 4)


def test_a_whole_episode_still_gives_its_returns(load):
    assert_steps(load("episode"), [0, 1, 2])
    assert load("episode").returns(0.5).tolist() == [1, 2, 2]
    tensors = load("tensors")
    assert torch.equal(tensors.returns(0.5), torch.tensor([1.0, 2, 2]))
    assert (tensors["pair"][0].dtype, tensors["text"]) == (torch.bfloat16, ["", "é", "éé"])
    assert tensors.padded("tokens")[0].tolist() == [[0, 0], [1, 0], [2, 3]]


def test_fields_a_schedule_and_hindsight_work_as_arguments(load, make):
    schema = load("schema")
    assert schema == steps.SCHEMA == make(schema=schema).info().schema
    assert schema["tokens"] in {replayhub.Field("int32", (None,))}
    assert [load("linear")(step) for step in (0, 1, 4, 9)] == [1, 1.5, 3, 3]
    buffer = make()
    buffer.add_episode(steps.goal_steps())
    steps.assert_final_goals(buffer.sample(50, hindsight=load("hindsight")))


def test_results_keep_their_values(load, live):
    info, snapshot, summary = load("info"), load("snapshot"), load("summary")
    assert (type(info), info.size, info.schema) == (replayhub.BufferInfo, 12, steps.SCHEMA)
    assert (info.recent_returns, info.last_snapshot) == ([3, 18, 24], snapshot)
    assert (info.dropped["stale"], info.ready_groups, info.committed_step) == (0, 12, None)
    assert live.buffer("steps").snapshots() == [snapshot]
    assert (load("update").applied, load("update").stale) == (2, 0)
    version, published = load("published")
    assert (published.version, published.value["w"].tolist()) == (version, [1, 1])
    assert type(summary) is replayhub.datasets.Summary
    assert (summary.format, summary.steps, summary.episodes, summary.skipped) == ("npz", 12, 4, [])


def test_errors_keep_their_classes_and_messages(load):
    errors = load("errors")
    assert len(errors) >= 10
    for name, error in errors.items():
        assert (type(error), str(error)) == (getattr(replayhub, name), "the message")
    for name, code in (("timeout", "wait_timeout"), ("refusal", "schema")):
        error, message = load(name)
        assert (error.code, str(error)) == (code, message)


def test_a_dataset_feeds_a_loader_and_follows_its_schedule(load):
    batches = iter(DataLoader(load("dataset"), batch_size=None))
    for beta in (0, 1):
        batch = next(batches)
        assert batch["text"] == ["é" * x for x in batch["x"].tolist()]
        expected = (batch.priorities / batch.priorities.min()) ** -beta
        np.testing.assert_allclose(batch.weights.numpy(), expected.numpy(), rtol=1e-6)


def test_the_torchrl_adapter_stores_and_samples(load):
    adapter = load("torchrl")
    adapter.extend(transitions(10, 12))
    assert (len(adapter), adapter.write_count, len(adapter.sample())) == (5, 5, 50)
    sample = adapter.sample(500)
    pairs = torch.cat([sample["observation"], sample["next", "reward"]], dim=1).unique(dim=0)
    assert pairs.tolist() == [[0, 0.5], [1, 2], [2, 2], [10, 15.5], [11, 11]]


@pytest.mark.parametrize("name", ["sb3", "sb3-unused"])
def test_the_sb3_adapter_finds_its_steps(load, live, monkeypatch, name):
    monkeypatch.setenv("REPLAYHUB_TOKEN", TOKEN)
    adapter, buffer = load(name), live.buffer("sb3")
    assert adapter.size() == len(buffer) >= 20
    sample, stored = adapter.sample(200), buffer.get(buffer.ids())["obs"].tolist()
    assert all(obs in stored for obs in sample.observations.tolist())
    # CartPole pays 1 for each step, and the pickle says n_steps=2 and gamma=0.5.
    assert set(sample.rewards.ravel().tolist()) == {1, 1.5}


@pytest.mark.parametrize("file", ["model.zip", "model-with-buffer.zip"])
def test_a_saved_sb3_model_goes_on_learning(folder, live, monkeypatch, file):
    monkeypatch.setenv("REPLAYHUB_TOKEN", TOKEN)
    before = len(live.buffer("sb3"))
    model = DQN.load(folder / file, make_vec_env("CartPole-v1", seed=0), device="cpu")
    if file == "model.zip":
        model.load_replay_buffer(folder / "replay.pkl")
    model.learn(8, reset_num_timesteps=False)
    assert model.replay_buffer.size() == len(live.buffer("sb3")) == before + 8

"""Pickles one of everything, for the server at one url and the shards at another."""

import os
import pickle
import sys
from pathlib import Path

import torch
from stable_baselines3 import DQN
from tensordict import TensorDict

import replayhub
from replayhub.integrations import sb3, torchrl
from replayhub.integrations.torch import ReplayDataset

from . import steps

TOKEN = "the-token-of-the-pickled-clients"


def dump(name, value):
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value))


def raised(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except replayhub.ReplayHubError as error:
        return error, str(error)
    raise AssertionError("the call succeeded")


def transitions(start, stop):
    """Steps of one trajectory, as TorchRL has them."""
    x = torch.arange(start, stop, dtype=torch.float32)[:, None]
    after = {"observation": x + 1, "reward": x, "done": x < 0, "terminated": x < 0}
    return TensorDict({"observation": x, "next": after}, [stop - start])


def dump_batches(client):
    buffer = client.buffer("steps")
    ids = steps.read(buffer).ids
    dump("plain", buffer.get(ids[:3], fields=["x", "obs"]))
    dump("sampled", buffer.sample(steps.COUNT, replace=False, beta=1, gamma=0.5))
    dump("variable", buffer.get(ids[:4]))
    dump("windows", buffer.sample(50, sequence_length=2, pad=True, fields=["x", "tokens", "text"]))
    dump("episode", next(buffer.episodes()))
    # Not `pair.1`: torch cannot unpickle its own uint64.
    dump("tensors", next(buffer.episodes(fields=["reward", "pair.0", "tokens", "text"])).torch())


def dump_results(client):
    buffer = client.buffer("steps")
    dump("snapshot", buffer.snapshot())
    dump("info", buffer.info())
    dump("update", buffer.update_priorities(steps.read(buffer).ids[:2], [1, 2]))
    dump("published", (client.publish("pickled", {"w": torch.ones(2)}), client.fetch("pickled")))
    dump("summary", replayhub.datasets.save(buffer, "steps.npz"))
    public = [getattr(replayhub, name) for name in replayhub.__all__]
    classes = [c for c in public if isinstance(c, type) and issubclass(c, Exception)]
    dump("errors", {cls.__name__: cls("the message") for cls in classes})
    empty = client.create_buffer("empty", capacity=1)
    dump("timeout", raised(empty.sample, 1, timeout=0))
    dump("refusal", raised(buffer.sample, 1, fields=["nonsense"]))


def dump_integrations(client):
    buffer = client.buffer("steps")
    dump("dataset", ReplayDataset(buffer, 50, beta=replayhub.linear(0, 1, 1), prefetch=0))

    adapter = torchrl.RemoteReplayBuffer(
        client.create_buffer("torchrl", capacity=100), 50, n_step=2, gamma=0.5
    )
    adapter.extend(transitions(0, 3))
    assert (adapter.write_count, len(adapter.sample())) == (3, 50)
    dump("torchrl", adapter)

    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=100,
        learning_starts=8,
        seed=0,
        device="cpu",
        replay_buffer_class=sb3.RemoteReplayBuffer,
        replay_buffer_kwargs={"url": client.url, "name": "sb3", "n_steps": 2, "gamma": 0.5},
    )
    dump("sb3-unused", model.replay_buffer)
    model.learn(20)
    dump("sb3", model.replay_buffer)
    model.save_replay_buffer("replay.pkl")
    model.save("model.zip")
    model.save("model-with-buffer.zip", include=["replay_buffer"])


def main(one, shards):
    # For the SB3 adapter, which takes no token as an argument.
    os.environ["REPLAYHUB_TOKEN"] = TOKEN
    for name, url in (("one", one), ("shards", shards)):
        client = replayhub.Client(url, token=TOKEN, timeout=20)
        dump(f"client-{name}", client)
        dump(f"buffer-{name}", steps.create(client, "steps"))
    dump("schema", steps.SCHEMA)
    dump("hindsight", replayhub.Hindsight(steps.goal_reward, strategy="final", ratio=1))
    dump("linear", replayhub.linear(1, 3, steps=4))
    with replayhub.Client(one, token=TOKEN) as client:
        dump_batches(client)
        dump_results(client)
        dump_integrations(client)


if __name__ == "__main__":
    main(*sys.argv[1:])

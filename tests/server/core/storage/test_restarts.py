"""Real Atari frames, and text, through episode ends, wrap-around and restarts."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest

from replayhub import Field
from replayhub.integrations.gymnasium import Record, RecordVector

pytestmark = pytest.mark.also_on_shards

gym.register_envs(ale_py)
FRAMES = {"obs": 0, "next_obs": 0}


def atari(game="MsPacman", padding="reset"):
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
    env = gym.wrappers.TimeLimit(env, 110)
    return gym.wrappers.FrameStackObservation(env, 4, padding_type=padding)


def stacks(batch):
    return [
        (a.tobytes(), b.tobytes()) for a, b in zip(batch["obs"], batch["next_obs"], strict=True)
    ]


@pytest.mark.parametrize(("game", "padding"), [("MsPacman", "reset"), ("Pong", "zero")])
def test_atari_frames_survive_episode_ends_wrap_around_and_restarts(server, game, padding):
    with server.client() as client:
        buffer = client.create_buffer("b", capacity=250, frames=FRAMES, durability="journal")
        seen = []
        with Record(atari(game, padding), buffer, batch_size=50) as env:
            env.action_space.seed(0)
            obs, _ = env.reset(seed=0)
            for step in range(1, 601):
                next_obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
                seen.append((obs.tobytes(), next_obs.tobytes()))
                obs = env.reset()[0] if terminated or truncated else next_obs
                if step in (300, 500):
                    env.writer.flush()
                    before = buffer.info()
                    server.restart() if step == 300 else server.crash()
                    assert buffer.info().stored_bytes == before.stored_bytes
                    assert stacks(buffer.get(buffer.ids())) == seen[-250:]
        assert stacks(buffer.get(buffer.ids())) == seen[-250:]
        assert set(stacks(buffer.sample(32))) <= set(seen[-250:])
        assert buffer.info().episodes_ended == 5
        assert buffer.info().compression_ratio > 25


@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_a_vector_of_atari_games_gives_the_same_bytes_with_and_without_frames(make):
    framed, plain = make(capacity=200, frames=FRAMES), make(capacity=200)
    with RecordVector(RecordVector(gym.vector.SyncVectorEnv([atari] * 2), framed), plain) as envs:
        envs.action_space.seed(0)
        envs.reset(seed=0)
        for _ in range(150):
            envs.step(envs.action_space.sample())
    assert stacks(framed.get(framed.ids())) == stacks(plain.get(plain.ids()))
    shape = {"n_step": 3, "gamma": 0.9, "sequence_length": 8, "pad": True}
    assert stacks(framed.sample(40, **shape)) == stacks(plain.sample(40, **shape))


def test_eviction_by_size_goes_on_after_a_restart_as_in_a_twin(server, client):
    schema = {
        "text": Field("str"),
        "tokens": Field("int32", (None,)),
        "obs": Field("uint8", (2, 64)),
    }
    options = {"capacity": 50, "schema": schema, "frames": {"obs": 0}, "seed": 1, "max_bytes": 3000}
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (30, 64), np.uint8)

    def state(buffer):
        batch = buffer.get(buffer.ids())
        tokens = [row.tolist() for row in batch["tokens"]]
        return batch["text"], tokens, batch["obs"].tobytes(), buffer.info().stored_bytes

    with server.client() as own:
        twins = [
            host.create_buffer("b", kind="random_replace", durability="journal", **options)
            for host in (own, client)
        ]
        for interrupt in (twins[0].snapshot, server.crash, server.restart, server.crash):
            items = {
                "text": ["é" * n for n in rng.integers(0, 99, 20)],
                "tokens": [rng.integers(0, 9, n) for n in rng.integers(0, 30, 20)],
                "obs": frames[rng.integers(0, 30, (20, 2))],
            }
            for buffer in twins:
                buffer.extend(items)
                buffer.update(buffer.ids()[-1:], {"text": ["long" * 150]})
                buffer.delete(buffer.ids()[:1])
            interrupt()
            assert state(twins[0]) == state(twins[1])
        saved, snapshot = state(twins[0]), twins[0].snapshot()
        twins[0].clear()
        twins[0].restore(snapshot)
        assert state(twins[0]) == saved

"""SAC on Pendulum in Stable-Baselines3, with RemoteReplayBuffer and with SB3's own buffer."""

import statistics
import time
from typing import Any

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger

import replayhub
from machinery.common import report
from replayhub.integrations.sb3 import RemoteReplayBuffer

ENV = "Pendulum-v1"
SEEDS = (0, 1, 2)
STEPS = 5000
# The two take turns, because a shared machine's speed drifts from one second to the next.
SLICE = 50
EPISODES = 20
# With either buffer a trained policy now and then lapses for a while, so one look is a lottery.
LOOKS = range(4000, STEPS + 1, 250)


def sac(seed: int, **buffer: Any) -> SAC:
    # A smaller network than SB3's default, which would hide more of the buffer's cost.
    model = SAC(
        "MlpPolicy",
        ENV,
        gamma=0.98,
        learning_rate=3e-3,
        tau=0.03,
        policy_kwargs={"net_arch": [64, 64]},
        device="cpu",
        seed=seed,
        **buffer,
    )
    # Otherwise each learn() makes a folder for its log.
    model.set_logger(Logger(None, []))
    return model


def learn_slice(model: SAC) -> float:
    started = time.perf_counter()
    model.learn(SLICE, reset_num_timesteps=False)
    # This waits for the writer, whose work would otherwise fall into the other's slice.
    if model.replay_buffer.size() != model.num_timesteps:
        raise AssertionError("not every step was stored")
    return time.perf_counter() - started


def mean_return(model: SAC) -> float:
    return evaluate_policy(model, make_vec_env(ENV, EPISODES, seed=1000), EPISODES)[0]


def compare(client: replayhub.Client, seed: int) -> list[float]:
    """Our return, SB3's, our seconds, and SB3's."""
    where = {"url": client.url, "name": f"sac-{seed}"}
    models = [
        sac(seed, replay_buffer_class=RemoteReplayBuffer, replay_buffer_kwargs=where),
        sac(seed),
    ]
    seconds, returns = [0.0, 0.0], []
    for turn in range(STEPS // SLICE):
        for n in (turn % 2, 1 - turn % 2):
            seconds[n] += learn_slice(models[n])
        if models[0].num_timesteps in LOOKS:
            returns.append([mean_return(model) for model in models])
    return [*map(statistics.median, zip(*returns, strict=True)), *seconds]


def show(name: str, row: list[float]) -> None:
    print(f"  {name:<12}" + "".join(f"{value:>15.1f}" for value in row), flush=True)


def run() -> bool:
    torch.set_num_threads(1)
    # The first updates in a process pay for torch's lazy imports.
    sac(0).learn(110)
    heads = ("return, ours", "return, SB3's", "seconds, ours", "seconds, SB3's")
    print(f"  {f'{STEPS} steps':<12}" + "".join(f"{head:>15}" for head in heads))
    rows = []
    with replayhub.local() as client:
        for seed in SEEDS:
            rows.append(compare(client, seed))
            show(f"seed {seed}", rows[-1])
    means = [statistics.mean(column) for column in zip(*rows, strict=True)]
    show("mean", means)
    ours, theirs, our_seconds, their_seconds = means
    return all(
        [
            # An untrained policy gets less than -1,000.
            report("mean return with ours", ours, least=-250),
            report("mean return, ours less SB3's", ours - theirs, least=-50),
            report("wall time, ours / SB3's", our_seconds / their_seconds, most=1.1),
        ]
    )

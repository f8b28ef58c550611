"""Offline learning: an agent balances CartPole from a file of random play, and never explores.

    python examples/offline_cartpole.py

The first part stands in for a download. It writes random play to a file with D4RL's column names
and no next observations. The second imports that file, and the third runs DQN on the buffer alone.

The play in the file has a mean return of 22. With seeds 0 to 4 the agent reached 178 to 236, in
about 12 s each on two cores. The example exits with status 1 if it stays below 100.
"""

import argparse
import copy
import itertools
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import replayhub

EPISODES = 500  # in the file

UPDATES = 1_000
UPDATES_PER_TARGET = 40
BATCH_SIZE = 256
N_STEP = 3
GAMMA = 0.97
LEARNING_RATE = 2e-3

TEST_EPISODES = 10
ENOUGH = 100  # the mean return, of at most 500


def write_random_play(path: Path, seed: int) -> None:
    env = gymnasium.make("CartPole-v1")
    env.action_space.seed(seed)
    rows = []
    for episode in range(EPISODES):
        (obs, _), over = env.reset(seed=None if episode else seed), False
        while not over:
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, np.asarray(reward, np.float32), terminated, truncated))
            obs, over = next_obs, terminated or truncated
    obs, actions, rewards, terminals, timeouts = map(np.array, zip(*rows, strict=True))
    np.savez_compressed(
        path,
        observations=obs,
        actions=actions,
        rewards=rewards,
        terminals=terminals,
        timeouts=timeouts,
    )


def train(buffer: replayhub.Buffer) -> nn.Module:
    network = nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    # The import has linked each episode's steps, so n-step returns stop at its end.
    # Without prefetching, the seed repeats the draws exactly.
    with buffer.batches(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA, prefetch=0) as batches:
        for update, batch in enumerate(itertools.islice(batches, UPDATES)):
            if update % UPDATES_PER_TARGET == 0:
                target = copy.deepcopy(network).requires_grad_(False)
            batch = batch.torch()
            wanted = batch["reward"] + batch.discounts * target(batch["next_obs"]).amax(dim=1)
            value = network(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
            optimizer.zero_grad()
            nn.functional.mse_loss(value, wanted).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
    return network


@torch.no_grad()
def mean_return(network: nn.Module, seed: int) -> float:
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for episode in range(TEST_EPISODES):
        (obs, _), over = env.reset(seed=seed + 1 + episode), False
        while not over:
            action = int(network(torch.from_numpy(obs)).argmax())
            obs, reward, terminated, truncated, _ = env.step(action)
            total, over = total + float(reward), terminated or truncated
    return total / TEST_EPISODES


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    seed = parser.parse_args().seed
    if seed < 0:
        parser.error(f"--seed is {seed}, but must be at least 0")
    torch.set_num_threads(1)
    torch.manual_seed(seed)

    with tempfile.TemporaryDirectory() as folder, replayhub.local() as client:
        path = Path(folder, "random-play.npz")
        write_random_play(path, seed)

        buffer = client.create_buffer("random-play", capacity=100_000, seed=seed)
        summary = replayhub.datasets.load(path, buffer)
        print(f"imported {summary.steps:,} steps in {summary.episodes:,} episodes")
        rewards = buffer.get(buffer.ids())["reward"]
        print(f"mean return in the file: {rewards.sum() / summary.episodes:.0f}", flush=True)

        learned = mean_return(train(buffer), seed)
    print(f"mean return after offline training: {learned:.0f}")
    if learned < ENOUGH:
        sys.exit(f"expected at least {ENOUGH}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except replayhub.ReplayHubError as error:
        sys.exit(f"error: {error}")

"""Imitation with action chunks: a policy learns from a file of demonstrations to park a puck.

    python examples/chunked_policy.py

The first part stands in for a download. It records a scripted demonstrator in robomimic's HDF5
layout, which needs `pip install '.[torch,datasets]'`. The second imports that file. The third
trains a network that sees two observations and predicts 16 actions, as ACT and diffusion policy
predict theirs. The policy plays the first 4 of those before it looks again.

An episode returns 1 for parking, less 0.01 for each step. The example exits with status 1 if the
policy's mean return is more than 0.1 below the demonstrator's.
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import replayhub

DEMONSTRATIONS = 200
TIME_LIMIT = 100

CHUNK = 16  # actions that the policy predicts
PLAYED = 4  # of those
UPDATES = 500
BATCH_SIZE = 128
LEARNING_RATE = 3e-3

TEST_EPISODES = 50
MARGIN = 0.1

Array = NDArray[np.float32]
# From the previous and the present position, to the actions to play next.
Policy = Callable[[Array], Array]


def play(policy: Policy, rng: np.random.Generator) -> Iterator[tuple[Array, Array, float]]:
    """One episode: push a sliding puck until it rests at the origin. Its velocity is not seen."""
    position = rng.uniform(-1, 1, 2).astype(np.float32)
    # Before the first step, the history repeats the first observation, as it does in training.
    previous, velocity = position, np.zeros(2, np.float32)
    plan: list[Array] = []
    for _ in range(TIME_LIMIT):
        plan = plan or list(policy(np.stack([previous, position])))
        action = plan.pop(0).clip(-1, 1)
        velocity = velocity + 0.02 * action
        previous, position = position, position + velocity
        parked = np.linalg.norm(position) < 0.05 and np.linalg.norm(velocity) < 0.02
        yield previous, action, float(parked) - 0.01
        if parked:
            return


def demonstrator(history: Array) -> Array:
    previous, position = history
    return np.array([-2 * position - 16 * (position - previous)], np.float32)


def record(path: Path, rng: np.random.Generator) -> None:
    def unsteady(history: Array) -> Array:
        # A little noise shows the policy how to recover from its own mistakes.
        return demonstrator(history) + rng.normal(0, 0.1, 2).astype(np.float32)

    with h5py.File(path, "w") as file:
        for number in range(DEMONSTRATIONS):
            positions, actions, rewards = map(np.array, zip(*play(unsteady, rng), strict=True))
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/position"], demo["actions"] = positions, actions
            demo["rewards"], demo["dones"] = rewards, (rewards > 0).astype(np.int64)
            demo.attrs["num_samples"] = len(actions)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, CHUNK * 2)
        )

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        previous, position = history.unbind(dim=1)
        # The two positions are nearly equal, so their difference needs a scale of its own.
        actions: torch.Tensor = self.layers(torch.cat([position, 10 * (position - previous)], 1))
        return actions.view(-1, CHUNK, 2)

    @torch.no_grad()
    def act(self, history: Array) -> Array:
        return self.forward(torch.from_numpy(history)[None])[0, :PLAYED].numpy()


def train(network: Network, buffer: replayhub.Buffer) -> None:
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, UPDATES)
    offsets = {"obs": range(-1, 1), "action": range(CHUNK)}
    # Without prefetching, the seed repeats the draws exactly.
    with buffer.batches(BATCH_SIZE, offsets=offsets, prefetch=0) as batches:
        for batch in itertools.islice(batches, UPDATES):
            batch = batch.torch()
            error = (network(batch["obs.position"]) - batch["action"]).square()
            # A chunk that runs past its episode's end is padded, and padding teaches nothing.
            loss = error[batch.masks["action"]].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()


def mean_return(policy: Policy, seed: int) -> float:
    """From the same starts for every policy, none of which is in the file."""
    rng = np.random.default_rng([seed, 1])
    rewards = (reward for _ in range(TEST_EPISODES) for *_, reward in play(policy, rng))
    return sum(rewards) / TEST_EPISODES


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
    network = Network()
    shown = mean_return(demonstrator, seed)
    print(f"mean return of the demonstrator: {shown:.2f}")
    print(f"mean return of the untrained policy: {mean_return(network.act, seed):.2f}")

    with tempfile.TemporaryDirectory() as folder, replayhub.local() as client:
        path = Path(folder, "demonstrations.hdf5")
        record(path, np.random.default_rng(seed))

        buffer = client.create_buffer("demos", capacity=DEMONSTRATIONS * TIME_LIMIT, seed=seed)
        summary = replayhub.datasets.load(path, buffer)
        print(f"imported {summary.steps:,} steps in {summary.episodes:,} episodes", flush=True)

        train(network, buffer)
    learned = mean_return(network.act, seed)
    print(f"mean return of the trained policy: {learned:.2f}")
    if learned < shown - MARGIN:
        sys.exit(f"expected at least {shown - MARGIN:.2f}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except replayhub.ReplayHubError as error:
        sys.exit(f"error: {error}")

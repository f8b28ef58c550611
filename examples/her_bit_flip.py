"""Hindsight experience replay on bit flipping: a task that DQN fails without it.

    python examples/her_bit_flip.py

The agent flips one bit per step, and must turn a random row of bits into another. Every step
costs 1 until the rows match, which almost never happens by chance, so there is nothing to learn
from. Hindsight replays a failed episode as if a row that it did reach had been the goal.

The same DQN trains twice on a private server, and only `hindsight=` differs. The example prints
both success rates, and exits with status 1 unless hindsight alone solves the task.
"""

import argparse
import copy
import itertools
import sys
from typing import Any

import numpy as np
import torch
from torch import nn

import replayhub

BITS = 12  # and as many steps per episode, which is enough for any goal
ENVS = 32  # episodes played side by side

ROUNDS = 40  # each plays ENVS episodes, learns, and renews the target network
UPDATES_PER_ROUND = 20
BATCH_SIZE = 256
GAMMA = 0.9
LEARNING_RATE = 3e-3
EPSILON = 0.2

TEST_EPISODES = 1_000
SOLVED = 0.9  # success rates
FAILED = 0.1


def reached(achieved: np.ndarray, desired: np.ndarray, info: object = None) -> np.ndarray:
    return np.asarray((achieved == desired).all(axis=-1))


def reward(achieved: np.ndarray, desired: np.ndarray, info: object = None) -> np.ndarray:
    return reached(achieved, desired).astype(np.float32) - 1


class QNetwork(nn.Module):
    """The value of flipping each bit, given the row and the goal."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))

    def forward(self, obs: dict[str, Any]) -> torch.Tensor:
        rows = [torch.as_tensor(obs[key]) for key in ("achieved_goal", "desired_goal")]
        values: torch.Tensor = self.layers(torch.cat(rows, dim=-1).float() - 0.5)
        return values


@torch.no_grad()
def play(
    network: QNetwork,
    rng: np.random.Generator,
    episodes: int,
    epsilon: float = 0,
    writer: replayhub.Writer | None = None,
) -> float:
    """Play episodes side by side, and return the share that reached their goal."""
    bits, goal = rng.random((2, episodes, BITS)) < 0.5
    playing = ~reached(bits, goal)
    for step in range(1, BITS + 1):
        # Hindsight looks for these two names, in "obs" and "next_obs".
        obs = {"achieved_goal": bits, "desired_goal": goal}
        greedy = network(obs).argmax(1).numpy()
        action = np.where(rng.random(episodes) < epsilon, rng.integers(BITS, size=episodes), greedy)
        bits = bits ^ (np.arange(BITS) == action[:, None])
        terminated = reached(bits, goal)
        if writer is not None:
            transition = {
                "obs": obs,
                "action": action,
                "reward": reward(bits, goal),
                "next_obs": {"achieved_goal": bits, "desired_goal": goal},
                "terminated": terminated,
                "truncated": np.full(episodes, step == BITS),
            }
            writer.add(transition, mask=playing)
        playing &= ~terminated
    return float(1 - playing.mean())


def train(buffer: replayhub.Buffer, hindsight: replayhub.Hindsight | None, seed: int) -> float:
    """Learn from scratch, and return the greedy policy's success rate on fresh goals."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    network = QNetwork()
    optimizer = torch.optim.Adam(network.parameters(), lr=LEARNING_RATE, fused=True)

    # Without prefetching, and with a flush before each round's draws, a seed repeats its run.
    with (
        buffer.writer(num_envs=ENVS) as writer,
        buffer.batches(BATCH_SIZE, gamma=GAMMA, hindsight=hindsight, prefetch=0) as batches,
    ):
        for _ in range(ROUNDS):
            play(network, rng, ENVS, EPSILON, writer)
            writer.flush()
            target = copy.deepcopy(network)
            for batch in itertools.islice(batches, UPDATES_PER_ROUND):
                batch = batch.torch("cpu")
                td_error = td_errors(network, target, batch)
                optimizer.zero_grad()
                (batch.weights * td_error.square()).mean().backward()
                optimizer.step()
    return play(network, rng, TEST_EPISODES)


def td_errors(network: QNetwork, target: QNetwork, batch: replayhub.Batch) -> torch.Tensor:
    with torch.no_grad():
        # No reward is positive, so a value above 0 can only be an error.
        next_value = target(batch["next_obs"]).amax(1).clamp(max=0)
    # The discount is 0 where the step reached its goal, be that the real one or a relabelled one.
    wanted: torch.Tensor = batch["reward"] + batch.discounts * next_value
    value: torch.Tensor = network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
    return wanted - value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    seed = parser.parse_args().seed
    if seed < 0:
        parser.error(f"--seed is {seed}, but must be at least 0")
    torch.set_num_threads(1)

    runs = {"without": None, "with": replayhub.Hindsight(reward, compute_terminated=reached)}
    success = {}
    with replayhub.local() as client:
        for name, hindsight in runs.items():
            buffer = client.create_buffer(name, capacity=ROUNDS * ENVS * BITS, seed=seed)
            success[name] = train(buffer, hindsight, seed)
            print(f"success rate {name} hindsight: {success[name]:.1%}", flush=True)

    if success["with"] < SOLVED or success["without"] > FAILED:
        sys.exit(f"expected at least {SOLVED:.0%} with hindsight, and at most {FAILED:.0%} without")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except replayhub.ReplayHubError as error:
        sys.exit(f"error: {error}")

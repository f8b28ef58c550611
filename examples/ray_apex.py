"""Ape-X DQN on CartPole: Ray actors fill a buffer whose shards Ray runs too.

    pip install '.[ray,torch,gymnasium]'
    python examples/ray_apex.py

uses the cluster that RAY_ADDRESS names, or else starts Ray on this machine. It ends with the greedy
policy's mean return over 20 episodes, and exits with status 1 if that is under 195.
"""

import argparse
import copy
import itertools
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn

import replayhub
from replayhub.integrations.ray import launch

ENV = "CartPole-v1"
BUFFER = "ray-apex"
POLICY = "ray-apex-policy"

WARMUP = 1_000  # transitions stored before learning starts
BATCH_SIZE = 128
GAMMA = 0.99
N_STEP = 3
REWARD_SCALE = 0.1  # values then stay under 10, which a small network fits far more reliably
LEARNING_RATE = 1e-3
EPSILONS = (0.4, 0.2, 0.1, 0.02)
# Rounds keep the two sides in step, on fast and slow machines alike.
ROUND_STEPS = 25  # of the learner
ROUND_TRANSITIONS = 100  # of all actors together
CHECK_EVERY = 250

STOP_RETURN = 400  # far above the pass mark, so that a lucky check cannot end training too soon
PASS_RETURN = 195


class QNetwork(nn.Module):
    """A dueling network: the state's value, plus each action's advantage."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1 + 2)
        )
        # The pole's angle matters most, yet has the smallest range.
        self.scale = torch.tensor([1.0, 1.0, 10.0, 1.0])

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.layers(obs * self.scale)
        value, advantage = output[..., :1], output[..., 1:]
        return value + advantage - advantage.mean(-1, keepdim=True)

    def greedy(self, obs: np.ndarray) -> int:
        with torch.inference_mode():
            return int(self(torch.from_numpy(obs)).argmax())


class Actor:
    """Ray only tells it when to play. Weights and transitions go straight to and from shards."""

    def __init__(self, client: replayhub.Client, seed: list[int]) -> None:
        torch.set_num_threads(1)
        self.client = client
        self.writer = client.buffer(BUFFER).writer(batch_size=64)
        self.network = QNetwork()
        self.rng = np.random.default_rng(seed)
        self.env = gym.make(ENV)
        self.obs, _ = self.env.reset(seed=int(self.rng.integers(2**31)))
        self.epsilon = self.rng.choice(EPSILONS)

    def play(self, steps: int) -> None:
        self.network.load_state_dict(self.client.fetch(POLICY).value)
        for _ in range(steps):
            explore = self.rng.random() < self.epsilon
            action = int(self.rng.integers(2)) if explore else self.network.greedy(self.obs)
            next_obs, reward, terminated, truncated, _ = self.env.step(action)
            self.writer.add(
                {
                    "obs": self.obs,
                    "action": action,
                    "reward": reward,
                    "next_obs": next_obs,
                    "terminated": terminated,
                    "truncated": truncated,
                }
            )
            self.obs = next_obs
            if terminated or truncated:
                self.obs, _ = self.env.reset()
                self.epsilon = self.rng.choice(EPSILONS)

    def close(self) -> None:
        """Ray ends an actor without warning, so its writer must be flushed before that."""
        self.writer.close()


def train(
    client: replayhub.Client, buffer: replayhub.Buffer, actors: list[Any], steps: int
) -> QNetwork:
    """Learn until the greedy policy is good or the steps run out. Returns the best network."""
    network = QNetwork()
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=LEARNING_RATE, fused=True)
    best, best_return = network, 0.0

    def start_round(transitions: int) -> list[Any]:
        client.publish(POLICY, network.state_dict())
        return [actor.play.remote(transitions // len(actors) + 1) for actor in actors]

    ray.get(start_round(WARMUP))
    playing = start_round(ROUND_TRANSITIONS)
    started = time.monotonic()
    beta = replayhub.linear(0.4, 1.0, steps=steps)
    with buffer.batches(BATCH_SIZE, beta=beta, n_step=N_STEP, gamma=GAMMA) as batches:
        for step, batch in enumerate(itertools.islice(batches, steps), start=1):
            batch = batch.torch("cpu")
            td_error = td_errors(network, target, batch)
            optimizer.zero_grad()
            (batch.weights * td_error.square()).mean().backward()
            optimizer.step()
            batches.update_priorities(batch.ids, td_error.abs())

            if step % ROUND_STEPS == 0:
                target.load_state_dict(network.state_dict())
                ray.get(playing)
                playing = start_round(ROUND_TRANSITIONS)
            if step % CHECK_EVERY == 0:
                score = mean_return(network, seeds=range(10))
                print(
                    f"{time.monotonic() - started:5.1f} s  step {step:5}  "
                    f"transitions {len(buffer):6}  greedy return {score:5.1f}",
                    flush=True,
                )
                # DQN can forget what it has learned, so the last network may not be the best.
                if score > best_return:
                    best, best_return = copy.deepcopy(network), score
                if score >= STOP_RETURN:
                    break
    ray.get(playing)
    return best


def td_errors(network: QNetwork, target: QNetwork, batch: replayhub.Batch) -> torch.Tensor:
    """Double DQN: one network picks the next action, and the other values it."""
    with torch.no_grad():
        next_action = network(batch["next_obs"]).argmax(1, keepdim=True)
        next_value = target(batch["next_obs"]).gather(1, next_action).squeeze(1)
    wanted: torch.Tensor = REWARD_SCALE * batch["reward"] + batch.discounts * next_value
    value: torch.Tensor = network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
    return wanted - value


def mean_return(network: QNetwork, seeds: range) -> float:
    """Play one greedy episode from each seed."""
    env = gym.make(ENV)
    total = 0.0
    for seed in seeds:
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(network.greedy(obs))
            total += float(reward)
    return total / len(seeds)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--shards", type=int, default=2, help="(default: 2)")
    add("--actors", type=int, default=2, help="(default: 2)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--steps", type=int, default=20_000, help="most learner steps (default: 20000)")
    args = parser.parse_args()
    for name, least in {"shards": 1, "actors": 1, "seed": 0, "steps": 1}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name} is {getattr(args, name)}, but must be at least {least}")
    return args


def main() -> None:
    args = parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    ray.init()

    with launch(shards=args.shards) as client:
        print(f"shards at {client.url}", flush=True)
        # With the journal, a shard that dies comes back with all that it had acknowledged.
        buffer = client.create_buffer(
            BUFFER, kind="prioritized", capacity=20_000, durability="journal", seed=args.seed
        )
        actor_class: Any = ray.remote(Actor)
        # A client pickles as its shards' urls and their token.
        actors = [actor_class.remote(client, [args.seed, n]) for n in range(args.actors)]
        network = train(client, buffer, actors, args.steps)
        ray.get([actor.close.remote() for actor in actors])

    # Other episodes than those that chose this network, which would flatter it.
    score = mean_return(network, seeds=range(100, 120))
    print(f"mean return over 20 episodes: {score:.1f}", flush=True)
    if score < PASS_RETURN:
        sys.exit(f"that is under the pass mark of {PASS_RETURN}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except replayhub.ReplayHubError as error:
        sys.exit(f"error: {error}")

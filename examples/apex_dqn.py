"""Ape-X DQN on CartPole: actors and a learner that share nothing but a ReplayHub server.

    python examples/apex_dqn.py

starts a private server, two actors and a learner. It ends with the greedy policy's mean return
over 20 episodes, and exits with status 1 if that is under 195. To spread a run over terminals or
machines, start one learner and any number of actors, in any order:

    python examples/apex_dqn.py --url http://127.0.0.1:8000 --role learner
    python examples/apex_dqn.py --url http://127.0.0.1:8000 --role actor

A server holds one run at a time: each learner replaces the buffer "apex-cartpole".
"""

import argparse
import contextlib
import copy
import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import replayhub

ENV = "CartPole-v1"
BUFFER = "apex-cartpole"
POLICY = "apex-cartpole-policy"

WARMUP = 1_000  # transitions stored before learning starts
BATCH_SIZE = 128
SAMPLES_PER_INSERT = 32
GAMMA = 0.99
N_STEP = 3  # actors store single steps, and the server sums their rewards as it samples
REWARD_SCALE = 0.1  # values then stay under 10, which a small network fits far more reliably
LEARNING_RATE = 1e-3
EPSILONS = (0.4, 0.2, 0.1, 0.02)
FETCH_EVERY = 64  # actor steps
PUBLISH_EVERY = 20  # learner steps, like the next two
TARGET_EVERY = 20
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

    @torch.inference_mode()
    def greedy(self, obs: np.ndarray) -> int:
        return int(self(torch.from_numpy(obs)).argmax())


def act(client: replayhub.Client, seed: list[int] | None) -> None:
    """Play with the learner's newest weights and store every transition, until it is done."""
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    network = QNetwork()

    # What is on the server now may be left from an earlier run. Only a live learner adds to it.
    leftover = client.fetch(POLICY, timeout=0)
    policy = client.fetch(POLICY, newer_than=leftover.version if leftover else 0)

    env = gym.make(ENV)
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    epsilon = rng.choice(EPSILONS)

    # Small batches keep the backlog short, so that what arrives was played by recent weights.
    with client.buffer(BUFFER).writer(batch_size=32, timeout=None) as writer:
        while not policy.value["done"]:
            network.load_state_dict(policy.value["weights"])
            for _ in range(FETCH_EVERY):
                action = int(rng.integers(2)) if rng.random() < epsilon else network.greedy(obs)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                writer.add(
                    {
                        "obs": obs,
                        "action": action,
                        "reward": reward,
                        "next_obs": next_obs,
                        "terminated": terminated,
                        "truncated": truncated,
                    }
                )
                obs = next_obs
                if terminated or truncated:
                    obs, _ = env.reset()
                    # Ape-X gives each actor its own rate. Drawing it lets actors be identical.
                    epsilon = rng.choice(EPSILONS)
            policy = client.fetch(POLICY, newer_than=policy.version, timeout=0) or policy


def learn(client: replayhub.Client, seed: int, steps: int, timeout: float) -> QNetwork:
    """Start a run, train on what the actors store, and tell them when it is over."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    network = QNetwork()

    with contextlib.suppress(replayhub.BufferNotFoundError):
        client.delete_buffer(BUFFER)
    # The limiter holds back whichever side is ahead, so fast and slow machines learn alike.
    buffer = client.create_buffer(
        BUFFER,
        kind="prioritized",
        capacity=100_000,
        min_size=WARMUP,
        samples_per_insert=SAMPLES_PER_INSERT,
        seed=seed,
    )
    try:
        print(f"waiting for actors to store {WARMUP} transitions at {client.url}", flush=True)
        deadline = time.monotonic() + timeout
        while len(buffer) < WARMUP:
            if time.monotonic() > deadline:
                sys.exit(f"error: too few transitions after {timeout:g} s; is an actor running?")
            # Again and again, because an actor joins at the first version after it starts.
            publish(client, network)
            time.sleep(0.1)
        return train(client, buffer, network, steps)
    finally:
        # A short timeout, because a lost server may be the reason for leaving.
        with replayhub.Client(client.url, timeout=3) as brief:
            publish(brief, network, done=True)
            # Actors that the limiter holds back would never get to read that.
            brief.buffer(BUFFER).configure(samples_per_insert=None)


def publish(client: replayhub.Client, network: QNetwork, *, done: bool = False) -> None:
    client.publish(POLICY, {"weights": network.state_dict(), "done": done})


def train(
    client: replayhub.Client, buffer: replayhub.Buffer, network: QNetwork, steps: int
) -> QNetwork:
    """Learn until the greedy policy is good or the steps run out. Returns the best network."""
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=LEARNING_RATE, fused=True)
    best, best_return = network, 0.0
    started = time.monotonic()

    beta = replayhub.linear(0.4, 1.0, steps=steps)
    with buffer.batches(BATCH_SIZE, beta=beta, n_step=N_STEP, gamma=GAMMA, timeout=None) as batches:
        for step, batch in enumerate(itertools.islice(batches, steps), start=1):
            batch = batch.torch("cpu")
            td_error = td_errors(network, target, batch)
            optimizer.zero_grad()
            (batch.weights * td_error.square()).mean().backward()
            optimizer.step()
            batches.update_priorities(batch.ids, td_error.abs())

            if step % PUBLISH_EVERY == 0:
                publish(client, network)
            if step % TARGET_EVERY == 0:
                target.load_state_dict(network.state_dict())
            if step % CHECK_EVERY == 0:
                score = mean_return(network, seeds=range(10))
                print(
                    f"{time.monotonic() - started:5.1f} s  step {step:5}  "
                    f"transitions {buffer.info().inserted:6}  greedy return {score:5.1f}",
                    flush=True,
                )
                # DQN can forget what it has learned, so the last network may not be the best.
                if score > best_return:
                    best, best_return = copy.deepcopy(network), score
                if score >= STOP_RETURN:
                    break
    return best


def td_errors(network: QNetwork, target: QNetwork, batch: replayhub.Batch) -> torch.Tensor:
    """Double DQN: one network picks the next action, and the other values it."""
    with torch.no_grad():
        next_action = network(batch["next_obs"]).argmax(1, keepdim=True)
        next_value = target(batch["next_obs"]).gather(1, next_action).squeeze(1)
    # Only failure makes a discount 0. An episode that the time limit truncated would have gone on.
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


@contextlib.contextmanager
def actor_processes(client: replayhub.Client, count: int, seed: int) -> Iterator[None]:
    spawn = multiprocessing.get_context("spawn")
    # A client pickles as its address.
    actors = [spawn.Process(target=act, args=(client, [seed, n])) for n in range(count)]
    # Children inherit this, which leaves Ctrl-C to the parent alone.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    for actor in actors:
        actor.start()
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        for actor in actors:
            actor.terminate()
            actor.join()


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--url", help="the server (default: REPLAYHUB_URL, or else a private server)")
    add("--role", choices=["all", "actor", "learner"], default="all", help="(default: all)")
    add("--actors", type=int, default=2, help="actors that --role all starts (default: 2)")
    add("--seed", type=int, default=0, help="--role actor draws its own instead (default: 0)")
    add("--steps", type=int, default=20_000, help="most learner steps (default: 20000)")
    add("--timeout", type=float, default=60, help="seconds to wait for the others (default: 60)")
    args = parser.parse_args()
    args.url = args.url or os.environ.get("REPLAYHUB_URL")
    if args.role != "all" and not args.url:
        parser.error(f"--role {args.role} needs a server: give --url or set REPLAYHUB_URL")
    for name, least in {"actors": 1, "seed": 0, "steps": 1}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name} is {getattr(args, name)}, but must be at least {least}")
    return args


def main() -> None:
    args = parse_args()
    if args.url:
        client = replayhub.Client(args.url, timeout=args.timeout)
    else:
        print("starting a private server", flush=True)
        client = replayhub.local(timeout=args.timeout)

    with client:
        if args.role == "actor":
            print(f"acting for the learner at {client.url}", flush=True)
            # Replicas share a command line, so with --seed they would all play the same episodes.
            act(client, seed=None)
            print("the learner is done")
            return
        with actor_processes(client, args.actors if args.role == "all" else 0, args.seed):
            network = learn(client, args.seed, args.steps, args.timeout)

    # Other episodes than those that chose this network, which would flatter it.
    score = mean_return(network, seeds=range(100, 120))
    print(f"mean return over 20 episodes: {score:.1f}", flush=True)
    if score < PASS_RETURN:
        sys.exit(f"that is under the pass mark of {PASS_RETURN}")


if __name__ == "__main__":
    # `kill` and `docker stop` then end a run as tidily as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except replayhub.ReplayHubError as error:
        sys.exit(f"error: {error}")

"""Stable-Baselines3's SAC on Pendulum, fed by two collector processes.

    python examples/sb3_sac.py

The learner is an ordinary SAC model whose replay buffer is on a private server. It never steps an
environment: the collectors do, with its newest weights. The example ends with the mean return
over 20 episodes, and exits with status 1 if that is under -300.

With seeds 0, 1 and 2 on two shared cores, it reached -160, -164 and -193 in 51 to 66 s each.
"""

import argparse
import copy
import multiprocessing
import signal
import sys

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.sac.policies import Actor

import replayhub
from replayhub.integrations.gymnasium import Record
from replayhub.integrations.sb3 import RemoteReplayBuffer

ENV = "Pendulum-v1"
COLLECTORS = 2
WARMUP = 500  # transitions stored before learning starts
BATCH_SIZE = 256
PUBLISH_EVERY = 50  # gradient steps, like the next
REPORT_EVERY = 500
FETCH_EVERY = 25  # environment steps
PASS_RETURN = -300


def collect(client: replayhub.Client, buffer: replayhub.Buffer, actor: Actor, seed: int) -> None:
    """Play with the learner's newest weights and store every transition, until terminated."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the learner, which ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    actor = copy.deepcopy(actor)  # a tensor that is passed to a process may share its memory

    # Small batches keep the backlog short, so that what arrives was played by recent weights.
    with Record(gym.make(ENV), buffer, batch_size=FETCH_EVERY) as env:
        obs, _ = env.reset(seed=seed)
        while True:
            actor.load_state_dict(client.fetch("actor").value)
            for _ in range(FETCH_EVERY):
                obs, _, terminated, truncated, _ = env.step(actor.predict(obs)[0])
                if terminated or truncated:
                    obs, _ = env.reset()


def train(client: replayhub.Client, seed: int, steps: int) -> SAC:
    model = SAC(
        "MlpPolicy",
        ENV,
        buffer_size=100_000,
        replay_buffer_class=RemoteReplayBuffer,
        replay_buffer_kwargs={
            "url": client.url,
            "name": "pendulum",
            "n_steps": 3,
            "gamma": 0.98,
            "min_size": WARMUP,
            # One transition per gradient step: the limiter holds back whichever side is ahead.
            "samples_per_insert": BATCH_SIZE,
        },
        gamma=0.98,
        learning_rate=2e-3,
        tau=0.02,
        policy_kwargs={"net_arch": [64, 64]},
        device="cpu",
        seed=seed,
    )
    model.set_logger(Logger(None, []))  # train() needs one, and only learn() would make it
    assert isinstance(model.replay_buffer, RemoteReplayBuffer)
    buffer = model.replay_buffer.buffer

    client.publish("actor", model.actor.state_dict())
    collectors = [
        multiprocessing.Process(target=collect, args=(client, buffer, model.actor, 10 * seed + n))
        for n in range(COLLECTORS)
    ]
    for collector in collectors:
        collector.start()
    try:
        for start in range(0, steps, PUBLISH_EVERY):
            step = min(start + PUBLISH_EVERY, steps)
            model.train(gradient_steps=step - start, batch_size=BATCH_SIZE)
            client.publish("actor", model.actor.state_dict())
            if step % REPORT_EVERY == 0 or step == steps:
                info = buffer.info()
                recent = " ".join(f"{total:6.0f}" for total in info.recent_returns[-4:])
                print(f"step {step:5}  transitions {info.size:5}  returns {recent}", flush=True)
    finally:
        for collector in collectors:
            collector.terminate()
            collector.join()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--steps", type=int, default=4000, help="gradient steps (default: 4000)")
    args = parser.parse_args()

    torch.set_num_threads(1)
    with replayhub.local() as client:
        model = train(client, args.seed, args.steps)

    envs = make_vec_env(ENV, 20, seed=1000)
    score = np.mean(evaluate_policy(model, envs, 20, return_episode_rewards=True)[0])
    print(f"mean return over 20 episodes: {score:.1f}")
    if score < PASS_RETURN:
        sys.exit(f"that is under the pass mark of {PASS_RETURN}")


if __name__ == "__main__":
    # `kill` then ends the collectors too, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)

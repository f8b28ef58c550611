"""Real Atari play, as the stacked observations that an actor sees."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from machinery import ROOT

CACHE = ROOT / "build" / "atari"
# Of each timed batch, spread evenly over it.
CHECKED_STEPS = 4


def _play(game: str, steps: int) -> dict[str, Any]:
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
    env = gym.wrappers.FrameStackObservation(env, 4)
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    frames, stacks, ends, window = [obs[-1]], [], [], [0] * 4
    for _ in range(steps):
        next_obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        stacks.append([*window, len(frames)])
        frames.append(next_obs[-1].copy())
        window = stacks[-1][1:]
        if not np.array_equal([frames[n] for n in window], next_obs):
            raise AssertionError("the kept frames do not make the wrapper's stack")
        ends.append(terminated or truncated)
        if ends[-1]:
            window = [len(frames)] * 4
            frames.append(env.reset()[0][-1].copy())
    return {"frames": np.array(frames), "stacks": np.array(stacks), "ends": np.array(ends)}


class Play:
    """A random policy's steps. They are played once, and kept under build/."""

    def __init__(self, game: str, steps: int) -> None:
        path = CACHE / f"{game}-{steps}.npz"
        if not path.exists():
            print(f"  playing {steps:,} steps of {game}, once", flush=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez_compressed(path.with_suffix(".part.npz"), **_play(game, steps))
            path.with_suffix(".part.npz").rename(path)
        with np.load(path) as saved:
            self._frames, self._stacks, self._ends = saved["frames"], saved["stacks"], saved["ends"]
        self.steps = steps

    def columns(self, start: int, stop: int) -> dict[str, Any]:
        """The action holds the step's number, so that a batch can be checked."""
        stacks = self._stacks[start:stop]
        return {
            "obs": self._frames[stacks[:, :4]],
            "next_obs": self._frames[stacks[:, 1:]],
            "action": np.arange(start, start + len(stacks)),
            "reward": np.zeros(len(stacks), np.float32),
            "terminated": self._ends[start:stop],
        }

    def items(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        for first in range(start, stop, 500):
            columns = self.columns(first, min(first + 500, stop))
            for row in zip(*columns.values(), strict=True):
                yield dict(zip(columns, row, strict=True))

    def check(self, batch: Any, n: int, thorough: bool = False) -> None:
        """Compares a few steps, unless `thorough`: all of them take about as long as a fetch."""
        obs, next_obs, numbers = batch["obs"], batch["next_obs"], batch["action"]
        if not obs.shape == next_obs.shape == (n, 4, *self._frames.shape[1:]):
            raise AssertionError("a batch has the wrong size")
        for row in range(n - 1, -1, -1 if thorough else -max(n // CHECKED_STEPS, 1)):
            frames = self._frames.take(self._stacks[numbers[row]], axis=0)
            if (obs[row].tobytes(), next_obs[row].tobytes()) != (
                frames[:4].tobytes(),
                frames[1:].tobytes(),
            ):
                raise AssertionError("a batch has the wrong frames")


play = functools.lru_cache(maxsize=1)(Play)


def benchmark_play() -> Play:
    """The steps on which the contenders are compared."""
    return play("MsPacman", 100_000)

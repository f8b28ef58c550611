"""The discounted sums of one episode's rewards."""

import itertools

import numpy as np

from ..protocol.data.agents import agents_ended, by_agent
from ..protocol.data.dtypes import NDArrayAny


def episode_returns(rewards: NDArrayAny, gamma: float) -> NDArrayAny:
    backwards = rewards.reshape(-1).astype(np.float64)[::-1].tolist()
    sums = list(itertools.accumulate(backwards, lambda later, reward: reward + gamma * later))
    return np.array(sums[::-1])


def agents_returns(rewards: NDArrayAny, flags: list[NDArrayAny], gamma: float) -> NDArrayAny:
    """Each agent's sum stops at the first step that has a true flag for it."""
    sums = by_agent(rewards, 1).astype(np.float64)
    goes_on = ~agents_ended(flags) if flags else np.ones(sums.shape, np.bool_)
    for step in reversed(range(len(sums) - 1)):
        sums[step] += gamma * np.where(goes_on[step], sums[step + 1], 0)
    return sums

"""Uniform batches of 256 as tensors, from one million items, beside Stable-Baselines3's buffer."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer

import replayhub
from machinery.common import alternate, compare
from machinery.loops import Learner, step_rate
from machinery.work import Columns, chunks
from replayhub.integrations.sb3 import RemoteReplayBuffer

CAPACITY = 1_000_000
SPACES = Box(-np.inf, np.inf, (17,)), Box(-1, 1, (6,))
SB3 = "SB3's ReplayBuffer in the learner's process"
BATCHES, PLAIN = "ReplayHub, batches()", "ReplayHub, sample"
ADAPTER = "ReplayHub, SB3's RemoteReplayBuffer"
FIELDS = ("obs", "action", "next_obs", "terminated", "reward")


def own_buffer() -> ReplayBuffer:
    buffer = ReplayBuffer(CAPACITY, *SPACES, device="cpu")
    arrays = (
        buffer.observations,
        buffer.actions,
        buffer.next_observations,
        buffer.dones,
        buffer.rewards,
    )
    # Its `add` takes one step at a time.
    for columns in chunks(CAPACITY):
        rows = slice(buffer.pos, buffer.pos + len(columns["reward"]))
        for name, array in zip(FIELDS, arrays, strict=True):
            array[rows, 0] = columns[name]
        buffer.pos = rows.stop
    buffer.pos, buffer.full = 0, True
    return buffer


def adapter(client: replayhub.Client) -> RemoteReplayBuffer:
    remote = RemoteReplayBuffer(CAPACITY, *SPACES, device="cpu", name="adapter", url=client.url)
    for columns in chunks(CAPACITY):
        remote.buffer.extend(columns | {"truncated": np.zeros_like(columns["terminated"])})
    return remote


def learner(sample: Callable[[], Columns]) -> Learner:
    """Views as arrays let the check read each contender's tensors alike."""
    return Learner(lambda: ({k: v.numpy() for k, v in sample().items()}, None), None, None)


def through_sb3(buffer: ReplayBuffer, n: int) -> Any:
    return contextlib.nullcontext(
        learner(lambda: dict(zip(FIELDS, buffer.sample(n), strict=False)))
    )


def through_sample(buffer: replayhub.Buffer, n: int) -> Any:
    return contextlib.nullcontext(learner(lambda: buffer.sample(n).torch().data))


@contextlib.contextmanager
def through_batches(buffer: replayhub.Buffer, n: int) -> Iterator[Learner]:
    with buffer.batches(n) as batches:
        yield learner(lambda: next(batches).torch().data)


def run() -> bool:
    torch.set_num_threads(1)
    with replayhub.local() as client:
        buffer = client.create_buffer("uniform", capacity=CAPACITY)
        for columns in chunks(CAPACITY):
            buffer.extend(columns)
        openers = {
            BATCHES: partial(through_batches, buffer),
            SB3: partial(through_sb3, own_buffer()),
            ADAPTER: partial(through_sb3, adapter(client)),
            PLAIN: partial(through_sample, buffer),
        }
        rates = alternate(
            {name: partial(step_rate, opener) for name, opener in openers.items()},
            rounds=11,
            title="Uniform batches of 256 a second, as tensors",
        )
    return all(
        [
            compare("batches() / SB3's own buffer", rates[BATCHES], rates[SB3]),
            compare("sample / SB3's own buffer", rates[PLAIN], rates[SB3]),
            compare("RemoteReplayBuffer / SB3's own buffer", rates[ADAPTER], rates[SB3]),
        ]
    )

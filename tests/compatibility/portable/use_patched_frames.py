"""Writes and reads frames that today's server keeps as patches. Prints the compression ratio."""

import sys

import numpy as np

import replayhub

frames = np.tile(np.random.default_rng(0).integers(0, 256, 2001, np.uint8), (304, 1))
frames[np.arange(304), np.arange(304)] += 1
stacks = frames[np.arange(301)[:, None] + np.arange(4)]

with replayhub.Client(sys.argv[1]) as client:
    buffer = client.create_buffer("film", capacity=999, frames={"obs": 0, "next_obs": 0})
    ids = buffer.extend({"obs": stacks[:-1], "next_obs": stacks[1:], "x": np.arange(300)})
    with buffer.batches(32) as batches:
        for batch in (buffer.get(ids), buffer.sample(32), next(batches)):
            assert np.array_equal(batch["obs"], stacks[batch["x"]])
            assert np.array_equal(batch["next_obs"], stacks[batch["x"] + 1])
    print(buffer.info().compression_ratio)

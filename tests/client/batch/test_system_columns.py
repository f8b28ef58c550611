"""A column that only the server declares reads from a Batch as `times_sampled` does."""

import copy
import pickle

import numpy as np
import pytest
import torch

import replayhub

# It starts at 2.5, and falls by one for each row of a sample that has the item.
COUNTDOWN = """
    from replayhub_server.core.system_columns import SYSTEM_COLUMNS, SystemColumn
    SYSTEM_COLUMNS["countdown"] = SystemColumn("float64", 2.5, True, lambda old, n, _: old - n)
"""


def five_steps(buffer):
    for x in (np.arange(3), np.arange(3, 5)):
        buffer.add_episode({"x": x, "terminated": x == x[-1]})
    return buffer


@pytest.mark.parametrize("servers", [1, 2])
def test_a_new_column_survives_everything_that_is_done_to_a_batch(start_server, make, servers):
    with replayhub.Client([start_server(prelude=COUNTDOWN).url for _ in range(servers)]) as client:
        buffer = five_steps(client.create_buffer("b", capacity=10, sampler="oldest"))
        assert buffer.sample(2).countdown.tolist() == [1.5, 1.5]
        batch, episodes = buffer.get(buffer.ids()), list(buffer.episodes())
    expected = [1.5, 1.5, 2.5, 2.5, 2.5]
    for each in (batch, copy.copy(batch), pickle.loads(pickle.dumps(batch))):
        assert each.countdown.tolist() == expected
    assert sorted(episode.countdown.tolist() for episode in episodes) == [expected[:3], [2.5, 2.5]]
    assert torch.equal(batch.torch().countdown, torch.tensor(expected, dtype=torch.float64))
    for each in (batch, batch.torch()):
        assert replayhub.concat([each, each]).countdown.tolist() == expected * 2
    with pytest.raises(AttributeError, match="no attribute 'countup'"):
        _ = batch.countup

    without = five_steps(make()).sample(1)
    for parts in ([batch, without], [without, batch]):
        joined = replayhub.concat(parts)
        assert (len(joined), hasattr(joined, "countdown")) == (6, False)

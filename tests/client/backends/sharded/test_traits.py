"""The SDK follows what a server says of its sampler, and knows none by name."""

import numpy as np
import pytest

from harness import numbered
from replayhub import Client
from replayhub._backends.sharded.sampling.splitting import in_order
from replayhub.protocol.messages import DrawOrder

UNKNOWN_SAMPLER = """
from replayhub.protocol.messages import DrawOrder
from replayhub_server.core.policies import samplers

@samplers.register(samplers.SAMPLERS, "rarest_then_newest")
class RarestThenNewest(samplers.Ordered):
    order = DrawOrder("times_sampled", newest_first=True)
"""


def test_an_ordered_sampler_that_the_sdk_has_never_heard_of_works_on_shards(start_server):
    with Client([start_server(prelude=UNKNOWN_SAMPLER).url for _ in range(2)]) as client:
        buffer = client.create_buffer("b", capacity=10, sampler="rarest_then_newest", seed=0)
        ids = buffer.extend(numbered(0, 10))
        assert np.bincount(ids >> 53).tolist() == [5, 5]
        assert [buffer.sample(4)["x"].tolist() for _ in range(2)] == [[9, 8, 7, 6], [5, 4, 3, 2]]
        with buffer.batches(4) as batches:
            assert [next(batches)["x"].tolist() for _ in range(2)] == [[1, 0, 9, 8], [7, 6, 5, 4]]


@pytest.mark.parametrize(
    ("order", "positions"),
    [
        (DrawOrder(), [1, 2, 0, 3]),
        (DrawOrder(newest_first=True), [3, 0, 2, 1]),
        (DrawOrder("c"), [2, 1, 0, 3]),
        (DrawOrder("c", descending=True), [3, 1, 0, 2]),
        (DrawOrder("c", descending=True, newest_first=True), [3, 0, 1, 2]),
    ],
)
@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_rows_are_sorted_by_their_column_and_then_by_age_on_whichever_shard(
    order, positions, dtype
):
    ids = np.array([3, (1 << 53) + 1, 2, (1 << 53) + 4])
    assert in_order(order, ids, np.array([5, 5, -(2**63), 6], dtype)).tolist() == positions

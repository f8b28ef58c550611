"""A learner's step through batches(), on ten million items against one million."""

from functools import partial

from machinery import ours
from machinery.common import alternate, compare, private_server, say
from machinery.loops import step_rate
from machinery.work import chunks


def run() -> bool:
    with private_server() as (client, _):
        contenders = {}
        for size in (1_000_000, 10_000_000):
            say(f"storing {size:,} items")
            buffer = ours.filled(client, f"b{size}", size, chunks(size))
            opener = partial(ours.through_batches, buffer)
            contenders[f"ReplayHub, {size:,} items"] = partial(step_rate, opener)
        small, large = alternate(
            contenders, rounds=15, title="Learner steps a second, by the buffer's size"
        ).values()
    # No worse than 1.1, to one decimal.
    return compare("time a step at 10 million / at 1 million", small, large, most=1.15)

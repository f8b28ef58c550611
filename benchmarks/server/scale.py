"""A learner's step through batches(), on ten million items against one million."""

import contextlib
from collections.abc import Iterator
from functools import partial

from machinery import ours
from machinery.common import alternate, compare, private_server, say
from machinery.loops import step_rate
from machinery.work import chunks
from peers import release

SIZES = 1_000_000, 10_000_000


@contextlib.contextmanager
def set_up() -> Iterator[release.Measures]:
    with private_server() as (client, _):
        measures = {}
        for size in SIZES:
            say(f"storing {size:,} items")
            buffer = ours.filled(client, f"b{size}", size, chunks(size))
            measures[f"{size:,} items"] = partial(step_rate, partial(ours.through_batches, buffer))
        yield measures


def run() -> bool:
    with contextlib.ExitStack() as stack:
        sides = {
            "ReplayHub": stack.enter_context(set_up()),
            "The release": release.start(stack, set_up),
        }
        rates = alternate(
            {f"{side}, {name}": rate for side in sides for name, rate in sides[side].items()},
            rounds=15,
            title="Learner steps a second, by the buffer's size",
        )
    small, large, old_small, old_large = (
        rates.get(f"{side}, {size:,} items") for side in sides for size in SIZES
    )
    return all(
        [
            # No worse than 1.1, to one decimal.
            compare("time a step at 10 million / at 1 million", small, large, most=1.15),
            compare("  the release's", old_small, old_large),
            compare("rate at 10 million / the release's", large, old_large),
        ]
    )

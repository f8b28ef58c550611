"""What it costs a learner when someone turns a page of ten million items every second."""

import itertools
from functools import partial

from machinery import ours
from machinery.common import alternate, private_server, report, say
from machinery.loops import step_rate
from machinery.work import chunks
from server.watching import ALONE, ROUNDS, SECONDS, fetcher, lost, while_fetching

CAPACITY = 10_000_000
BROWSED = "ReplayHub, browsed"
INSIDE = "/watch/inside/browsed"


def run() -> bool:
    with private_server() as (client, _), fetcher(client.url) as orders:
        say(f"storing {CAPACITY:,} items")
        buffer = ours.filled(client, "browsed", CAPACITY, chunks(CAPACITY))
        learn = partial(step_rate, partial(ours.through_batches, buffer), seconds=SECONDS)
        middle = buffer.ids()[CAPACITY // 2]
        pages = itertools.cycle(
            [
                f"order=priority&after=1.0_{middle}",
                f"order=newest&after={middle}",
                f"order=most_sampled&before=0_{middle}",
                f"order=lowest_priority&after=1.0_{middle}",
                f"order=oldest&before={middle}",
                f"order=least_sampled&after=0_{middle}",
            ]
        )

        def browsing() -> float:
            looks = f"{INSIDE}/items?{next(pages)}&first=true", f"{INSIDE}/item?id={middle}"
            return while_fetching(orders, learn, "/watch/overview", *looks)

        rates = alternate(
            {BROWSED: browsing, ALONE: learn},
            rounds=ROUNDS,
            title="Learner steps a second, with a page of items turned every second",
        )
    return report("% lost to browsing", lost(rates, BROWSED), most=5)

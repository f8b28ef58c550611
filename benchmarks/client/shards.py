"""CPU time on the shards and on the client, as one million prioritized items are spread wider."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import replayhub
from machinery import ours
from machinery.common import compare, report, take_turns
from machinery.loops import learn
from machinery.servers import cpu_seconds, private_servers
from machinery.work import Columns, check, chunks, items
from peers import release

SHARDS = (1, 2, 4, 8)
CAPACITY = 1_000_000
BATCH = 256
SECONDS = 0.25
# Items in a store, and stores in a round. A writer sends at 1,024 items or after 0.1 s.
STORES = {1024: 50, 100: 100, 10: 100}
# CPU microseconds on the client, and on all of the shards together.
Cost = list[float]


def used(pids: list[int]) -> np.ndarray:
    return 1e6 * np.array([time.process_time(), cpu_seconds(pids)])


def item_cost(
    buffer: replayhub.Buffer, writer: replayhub.Writer, stores: list[Columns], pids: list[int]
) -> Cost:
    count, inserted = sum(len(store["reward"]) for store in stores), buffer.info().inserted
    before = used(pids)
    for store in stores:
        writer.extend(store)
        writer.flush()
    cost = (used(pids) - before) / count
    if buffer.info().inserted - inserted != count:
        raise AssertionError("not every item arrived")
    return cost.tolist()


def step_cost(buffer: replayhub.Buffer, pids: list[int]) -> Cost:
    opener = partial(ours.through_batches, buffer)
    waits, cost = learn(opener, BATCH, check, SECONDS, meter=partial(used, pids))
    return (cost / len(waits)).tolist()


@contextlib.contextmanager
def set_up(shards: list[int]) -> Iterator[release.Measures]:
    measures = {}
    with private_servers(max(shards)) as servers, contextlib.ExitStack() as stack:
        for count in shards:
            urls = list(servers)[:count]
            client = stack.enter_context(replayhub.Client(urls))
            # Full, so that every store also evicts.
            buffer = ours.filled(client, f"over{count}", CAPACITY, chunks(CAPACITY))
            pids, writer = [servers[url] for url in urls], buffer.writer()
            for size, number in STORES.items():
                stores = [items(n * size, (n + 1) * size) for n in range(number)]
                measures[f"{size} on {count}"] = partial(item_cost, buffer, writer, stores, pids)
            measures[f"step on {count}"] = partial(step_cost, buffer, pids)
        yield measures


def row(name: str, values: np.ndarray, form: str = ",.2f") -> None:
    print(f"  {name:<56}" + "".join(f"{value:>9{form}}" for value in values))


def run() -> bool:
    most = max(SHARDS)
    step = f"step on {most}"
    with contextlib.ExitStack() as stack:
        today, old = stack.enter_context(set_up(SHARDS)), release.start(stack, set_up, [most])
        rounds = take_turns(today | {"release": old.get(step)}, rounds=9)

    def medians(what: object) -> np.ndarray:
        return np.array([np.median(rounds[f"{what} on {count}"], axis=0) for count in SHARDS]).T

    row("microseconds, medians; shards:", np.array(SHARDS), "d")
    for size in STORES:
        client, shards = medians(size)
        row(f"an item in a store of {size:,}, on the client", client)
        row(f"an item in a store of {size:,}, on the shard that gets it", shards)
    client, shards = medians("step")
    row(f"a learner step of {BATCH}, on the client", client, ",.0f")
    row(f"a learner step of {BATCH}, on each shard", shards / SHARDS, ",.0f")

    now, then = ([client for client, _ in rounds.get(name, [])] for name in (step, "release"))
    report(f"learner's CPU a step over {most} shards, us", now)
    report("  the release's", then)
    return compare(f"learner's CPU over {most} shards / the release's", now, then, most=1 / 3)

"""CPU time on the shards and on the client, as a prioritized buffer is spread over more servers."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil

import replayhub
from machinery.common import check, items

SHARDS = (1, 2, 4, 8)
CAPACITY = 400_000
ROUNDS = 7
BATCH = 256
STEPS = 120
PRIORITIES = np.random.default_rng(0).random((STEPS, BATCH)) + 0.01
# Items in a parcel, and parcels in a round. A writer sends at 1,024 items or after 0.1 s.
PARCELS = {1024: 50, 100: 100, 10: 100}

ACTORS = 1000
# An actor's steps a second, and so its parcel.
PACES = {100: 10, 1000: 100}
LEARNER_PACE = 200


class Cost(NamedTuple):
    """CPU seconds for one item, or one step."""

    client: float
    all_shards: float


@contextlib.contextmanager
def private_servers(count: int) -> Iterator[dict[str, int]]:
    """Their process ids, by url."""
    before = set(psutil.Process().children())
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(2) as pool:
            clients = list(pool.map(lambda _: stack.enter_context(replayhub.local()), range(count)))
        pids = {
            f"http://127.0.0.1:{connection.laddr.port}": child.pid
            for child in set(psutil.Process().children()) - before
            for connection in child.net_connections()
        }
        yield {client.url: pids[client.url] for client in clients}


def cpu_seconds(pids: list[int]) -> float:
    # Linux's id for a process's CPU clock. psutil counts in ticks of 10 ms, too coarse for a round.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def cost(work: Callable[[], int], pids: list[int]) -> Cost:
    shards, client = cpu_seconds(pids), time.process_time()
    count = work()
    return Cost((time.process_time() - client) / count, (cpu_seconds(pids) - shards) / count)


def store(writer: replayhub.Writer, parcels: list[dict[str, np.ndarray]]) -> int:
    for parcel in parcels:
        writer.extend(parcel)
        writer.flush()
    return len(parcels) * len(parcels[0]["reward"])


def learn(buffer: replayhub.Buffer) -> int:
    with buffer.batches(BATCH, beta=0.4) as batches:
        for priorities, batch in zip(PRIORITIES, batches, strict=False):
            check(batch, BATCH)
            batches.update_priorities(batch.ids, priorities)
    return STEPS


def measure(servers: dict[str, int]) -> dict[tuple[int, int | str], Cost]:
    """Medians, by the number of shards and by the parcel's size or "step"."""
    parcels = {
        size: [items(n * size, (n + 1) * size) for n in range(count)]
        for size, count in PARCELS.items()
    }
    buffers, works = [], {}
    with contextlib.ExitStack() as stack:
        for count in SHARDS:
            urls = list(servers)[:count]
            client = stack.enter_context(replayhub.Client(urls))
            buffer = client.create_buffer(f"over{count}", kind="prioritized", capacity=CAPACITY)
            # Full, so that every store also evicts.
            for start in range(0, CAPACITY, 10_000):
                buffer.extend(items(start, start + 10_000))
            buffers.append(buffer)
            pids, writer = [servers[url] for url in urls], buffer.writer()
            for size in PARCELS:
                works[count, size] = functools.partial(store, writer, parcels[size]), pids
            works[count, "step"] = functools.partial(learn, buffer), pids
        rounds = [{key: cost(*work) for key, work in works.items()} for _ in range(ROUNDS + 1)]
        stored = CAPACITY + len(rounds) * sum(size * count for size, count in PARCELS.items())
        for info in (buffer.info() for buffer in buffers):
            if info.inserted != stored or info.priority_updates != len(rounds) * STEPS * BATCH:
                raise AssertionError("not every item or priority arrived")
    return {
        key: Cost(*map(statistics.median, zip(*(costs[key] for costs in rounds[1:]), strict=True)))
        for key in works
    }


def row(name: str, values: list[float], form: str = ",.2f") -> None:
    print(f"  {name:<56}" + "".join(f"{value:>9{form}}" for value in values))


def run() -> bool:
    with private_servers(max(SHARDS)) as servers:
        costs = measure(servers)
    row(f"measured: microseconds, median of {ROUNDS} rounds; shards:", list(SHARDS), "d")
    for size in PARCELS:
        stores, name = [costs[count, size] for count in SHARDS], f"an item in a parcel of {size:,}"
        row(f"{name}, on the client", [1e6 * cost.client for cost in stores])
        row(f"{name}, on the shard that gets it", [1e6 * cost.all_shards for cost in stores])
    steps = [costs[count, "step"] for count in SHARDS]
    on_each = [cost.all_shards / count for cost, count in zip(steps, SHARDS, strict=True)]
    row(f"a learner step of {BATCH}, on the client", [1e6 * cost.client for cost in steps], ",.0f")
    row(f"a learner step of {BATCH}, on each shard", [1e6 * cost for cost in on_each], ",.0f")
    row("an item of that step, on the client", [1e6 * cost.client / BATCH for cost in steps])
    row("an item of that step, on its shard", [1e6 * cost.all_shards / BATCH for cost in steps])

    print(
        f"\n  projection, not measured: {ACTORS:,} actors, and a learner at {LEARNER_PACE} steps a "
        "second.\n  It assumes a core for each shard, an even spread, and that many connections "
        "cost no more\n  than one. It leaves out the network, saving, and fetching weights."
    )
    for pace, size in PACES.items():
        loads = [
            ACTORS * pace * costs[count, size].all_shards / count + LEARNER_PACE * step
            for count, step in zip(SHARDS, on_each, strict=True)
        ]
        row(f"actors at {pace:,} steps a second: each shard's core is busy", loads, ".0%")
        sending = [pace * costs[count, size].client for count in SHARDS]
        row(f"actors at {pace:,} steps a second: each actor's core, sending", sending, ".1%")
    row("the learner's core, sampling", [LEARNER_PACE * cost.client for cost in steps], ".0%")
    return True

"""The server's CPU time for a writer's store of 10 items, into a full buffer of one million."""

import contextlib
from collections.abc import Iterator
from functools import partial

import replayhub
from machinery import ours
from machinery.common import alternate, compare, private_server
from machinery.servers import cpu_seconds
from machinery.work import chunks, items, rows
from peers import release

CAPACITY = 1_000_000
# What an actor at 100 steps a second has after the writer's default interval of 0.1 s.
SIZE = 10
STORES = 500
LEAD_IN = 10


def microseconds_a_store(buffer: replayhub.Buffer, pid: int) -> float:
    steps = rows(items(0, SIZE * (LEAD_IN + STORES)))
    with ours.writing(buffer, "add") as writer:
        for number in range(LEAD_IN + STORES):
            if number == LEAD_IN:
                before = cpu_seconds([pid])
            for step in steps[number * SIZE : (number + 1) * SIZE]:
                writer.put(step)
            writer.flush()
        used = cpu_seconds([pid]) - before
        writer.confirm(len(steps), steps[-1]["reward"])
    return 1e6 * used / STORES


@contextlib.contextmanager
def set_up() -> Iterator[release.Measures]:
    with private_server() as (client, server):
        buffer = ours.filled(client, "stores", CAPACITY, chunks(CAPACITY))
        yield {"store": partial(microseconds_a_store, buffer, server.pid)}


def run() -> bool:
    with contextlib.ExitStack() as stack:
        today, old = stack.enter_context(set_up()), release.start(stack, set_up)
        times = alternate(
            {"ReplayHub": today["store"], "The release": old.get("store")},
            rounds=15,
            title="Server CPU for a store of 10 items, microseconds (less is better)",
        )
    name = "server CPU for a store of 10 / the release's"
    return compare(name, times["ReplayHub"], times.get("The release"), most=0.25)

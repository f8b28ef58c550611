"""A learner's step (sample 256, update 256 priorities) on one million items."""

import contextlib
from collections.abc import Iterator
from functools import partial

from machinery import ours
from machinery.common import alternate, compare, private_server, report
from machinery.loops import microseconds_in_calls, step_rate
from machinery.work import ITEM_BYTES, chunks
from peers import cpprb, ray, release, reverb, starting, tcp

CAPACITY = 1_000_000
# Past the capacity, so that eviction's memory is counted too.
STORED = CAPACITY + 50_000
BATCH = 256
BATCHES, PLAIN = "ReplayHub, batches()", "ReplayHub, plain calls"
OLD_BATCHES, OLD_PLAIN = "The release, batches()", "The release, plain calls"
CPPRB, RAY, TCP = "cpprb in the learner's process", "cpprb in a Ray actor", "Bare TCP"


@contextlib.contextmanager
def set_up() -> Iterator[release.Measures]:
    with private_server() as (client, server):
        empty = server.memory_info().rss
        buffer = ours.filled(client, "learner", CAPACITY, chunks(STORED))
        batches = partial(ours.through_batches, buffer)
        plain = partial(ours.through_plain_calls, buffer)
        yield {
            "batches": partial(step_rate, batches, BATCH),
            "plain": partial(step_rate, plain, BATCH),
            "time in batches": partial(microseconds_in_calls, batches),
            "time in plain": partial(microseconds_in_calls, plain),
            "overhead": lambda: (server.memory_info().rss - empty) / CAPACITY - ITEM_BYTES,
        }


def run() -> bool:
    with contextlib.ExitStack() as stack:
        today, old = stack.enter_context(set_up()), release.start(stack, set_up)
        peers = {CPPRB: partial(cpprb.learning, cpprb.filled(CAPACITY))}
        layouts = reverb.LAYOUTS
        ask_reverb = starting.start(stack, "Reverb", reverb.filled(CAPACITY, *layouts.values()))
        if actor := starting.start(stack, "Ray", ray.actor(CAPACITY)):
            peers[RAY] = ray.learner(actor)
        address = stack.enter_context(tcp.server())

        # Those that are compared are neighbours, since the machine's speed drifts within a round.
        contenders = {
            OLD_BATCHES: old.get("batches"),
            BATCHES: today["batches"],
            CPPRB: partial(step_rate, peers[CPPRB], BATCH),
            PLAIN: today["plain"],
            OLD_PLAIN: old.get("plain"),
            RAY: actor and partial(step_rate, peers[RAY], BATCH),
            **{
                name: ask_reverb and reverb.learner(ask_reverb, layout, BATCH)
                for name, layout in layouts.items()
            },
            TCP: partial(tcp.step_rate, address, BATCH, ITEM_BYTES),
        }
        rates = alternate(contenders, rounds=13, title="Learner steps a second, batches of 256")
        batches = rates[BATCHES]
        met = [
            compare("batches() / cpprb", batches, rates[CPPRB], least=3),
            compare("batches() / the release", batches, rates.get(OLD_BATCHES), least=2.2),
            compare("batches() / cpprb in Ray", batches, rates.get(RAY)),
            compare("batches() / Reverb", batches, rates.get("Reverb"), least=20),
            compare("batches() / Reverb, packed", batches, rates.get(reverb.PACKED), least=20),
            compare("batches() / bare TCP", batches, rates[TCP]),
            compare("plain calls / cpprb", rates[PLAIN], rates[CPPRB], least=1.2),
            compare("plain calls / the release", rates[PLAIN], rates.get(OLD_PLAIN)),
        ]

        times = alternate(
            {
                OLD_BATCHES: old.get("time in batches"),
                BATCHES: today["time in batches"],
                CPPRB: partial(microseconds_in_calls, peers[CPPRB]),
                PLAIN: today["time in plain"],
                RAY: actor and partial(microseconds_in_calls, peers[RAY]),
            },
            rounds=7,
            title="Microseconds a step in calls, computing for 2 ms (less is better)",
        )
        inside = times[BATCHES]
        met += [
            compare("time in batches() / in cpprb, at 2 ms", inside, times[CPPRB], most=0.2),
            compare("time in batches() / in the release's", inside, times.get(OLD_BATCHES)),
            compare("time in plain calls / in cpprb", times[PLAIN], times[CPPRB]),
            # No worse than 46, to the nearest byte.
            report("server bytes per item beyond the payload", today["overhead"](), most=46.5),
            report("  the release's", old["overhead"]() if old else []),
        ]
    return all(met)

"""A learner's step (sample 256, update 256 priorities) on one million items."""

import contextlib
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


def run() -> bool:
    with contextlib.ExitStack() as stack:
        client, server = stack.enter_context(private_server())
        empty = server.memory_info().rss
        buffer = ours.filled(client, "learner", CAPACITY, chunks(STORED))
        learners = {
            BATCHES: partial(ours.through_batches, buffer),
            PLAIN: partial(ours.through_plain_calls, buffer),
            CPPRB: partial(cpprb.learning, cpprb.filled(CAPACITY)),
        }
        layouts = reverb.LAYOUTS
        ask_reverb = starting.start(stack, "Reverb", reverb.filled(CAPACITY, *layouts.values()))
        if actor := starting.start(stack, "Ray", ray.actor(CAPACITY)):
            learners[RAY] = ray.learner(actor)

        contenders = {name: partial(step_rate, opener, BATCH) for name, opener in learners.items()}
        if released := starting.start(stack, "release", release.filled(CAPACITY, STORED)):
            # Each goes next to today's, since the machine's speed drifts within a round.
            contenders = {
                OLD_BATCHES: partial(released, "through_batches", BATCH),
                BATCHES: contenders.pop(BATCHES),
                PLAIN: contenders.pop(PLAIN),
                OLD_PLAIN: partial(released, "through_plain_calls", BATCH),
                **contenders,
            }
        for name, layout in layouts.items() if ask_reverb else ():
            contenders[name] = reverb.learner(ask_reverb, layout, BATCH)
        address = stack.enter_context(tcp.server())
        contenders[TCP] = partial(tcp.step_rate, address, BATCH, ITEM_BYTES)
        rates = alternate(contenders, rounds=21, title="Learner steps a second, batches of 256")
        batches = rates[BATCHES]
        met = [
            compare("batches() / cpprb", batches, rates[CPPRB], least=1.25),
            compare("batches() / cpprb in Ray", batches, rates.get(RAY)),
            compare("batches() / Reverb", batches, rates.get("Reverb"), least=20),
            compare("batches() / Reverb, packed", batches, rates.get(reverb.PACKED), least=20),
            compare("batches() / bare TCP", batches, rates[TCP]),
            compare("plain calls / cpprb", rates[PLAIN], rates[CPPRB], least=0.45),
            compare("batches() / the release", batches, rates.get(OLD_BATCHES), least=0.95),
            compare("plain calls / the release", rates[PLAIN], rates.get(OLD_PLAIN), least=0.95),
        ]

        times = alternate(
            {name: partial(microseconds_in_calls, opener) for name, opener in learners.items()},
            rounds=11,
            title="Microseconds a step in calls, computing for 2 ms (less is better)",
        )
        overhead = (server.memory_info().rss - empty) / CAPACITY - ITEM_BYTES
        met += [
            compare("time in batches() / in cpprb, at 2 ms", times[BATCHES], times[CPPRB], most=1),
            report("server bytes per item beyond the payload", overhead, most=128),
        ]
    return all(met)

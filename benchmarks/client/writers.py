"""An actor's stores into a full buffer of one million items, counted once the buffer has them."""

import contextlib
from collections.abc import Iterator
from functools import partial

from machinery import ours
from machinery.common import alternate, compare, private_server
from machinery.loops import item_rate
from machinery.work import ITEM_BYTES, chunks, items, rows
from peers import cpprb, release, reverb, starting, tcp

CAPACITY = 1_000_000
# Much of a buffer of this size stays in the processor's cache.
SMALL = 100_000
BATCH = 1024
SINGLES = rows(items(0, 1000))
BLOCKS = [items(start, start + BATCH) for start in range(0, 16 * BATCH, BATCH)]
ADD, EXTEND = "ReplayHub, writer.add", "ReplayHub, writer.extend"
OLD, CPPRB, TCP = "The release", "cpprb in the actor's process", "Bare TCP"
EXTEND_SMALL, CPPRB_SMALL = "ReplayHub, into 100,000 items", "cpprb, into 100,000 items"


@contextlib.contextmanager
def set_up() -> Iterator[release.Measures]:
    with private_server() as (client, _):
        large, small = (ours.filled(client, f"b{n}", n, chunks(n)) for n in (CAPACITY, SMALL))
        yield {
            "add": partial(item_rate, partial(ours.writing, large, "add"), SINGLES),
            "extend": partial(item_rate, partial(ours.writing, large, "extend"), BLOCKS),
            "extend, small": partial(item_rate, partial(ours.writing, small, "extend"), BLOCKS),
        }


def run() -> bool:
    with contextlib.ExitStack() as stack:
        today, old = stack.enter_context(set_up()), release.start(stack, set_up)
        large, small = (partial(cpprb.writing, cpprb.filled(n)) for n in (CAPACITY, SMALL))
        layouts = reverb.LAYOUTS
        ask_reverb = starting.start(stack, "Reverb", reverb.filled(CAPACITY, *layouts.values()))

        contenders = {
            OLD: old.get("add"),
            ADD: today["add"],
            CPPRB: partial(item_rate, large, SINGLES),
            **{name: ask_reverb and reverb.actor(ask_reverb, way) for name, way in layouts.items()},
        }
        rates = alternate(contenders, rounds=9, title="Items stored a second, one a call")
        met = [
            compare("writer.add / cpprb", rates[ADD], rates[CPPRB], least=8),
            # Two processes of the same code differ by a few percent.
            compare("writer.add / the release", rates[ADD], rates.get(OLD), least=0.95),
            compare("writer.add / Reverb", rates[ADD], rates.get("Reverb"), least=20),
            compare("writer.add / Reverb, packed", rates[ADD], rates.get(reverb.PACKED), least=20),
        ]

        address = stack.enter_context(tcp.server())
        rates = alternate(
            {
                OLD: old.get("extend"),
                EXTEND: today["extend"],
                CPPRB: partial(item_rate, large, BLOCKS),
                EXTEND_SMALL: today["extend, small"],
                CPPRB_SMALL: partial(item_rate, small, BLOCKS),
                TCP: lambda: BATCH * tcp.rate(address, BATCH * ITEM_BYTES, 8),
            },
            rounds=9,
            title="Items stored a second, 1,024 a call",
        )
        met += [
            compare("writer.extend / cpprb", rates[EXTEND], rates[CPPRB], least=0.7),
            compare("  into 100,000 items", rates[EXTEND_SMALL], rates[CPPRB_SMALL], least=0.7),
            compare("writer.extend / the release", rates[EXTEND], rates.get(OLD)),
            compare("writer.extend / bare TCP", rates[EXTEND], rates[TCP]),
        ]
    return all(met)

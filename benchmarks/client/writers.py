"""An actor's stores into a full buffer of 100,000 items, counted once the buffer has them."""

import contextlib
from functools import partial

from machinery import ours
from machinery.common import alternate, compare, private_server
from machinery.loops import item_rate
from machinery.work import ITEM_BYTES, chunks, items, rows
from peers import cpprb, reverb, starting, tcp

CAPACITY = 100_000
BATCH = 1024
ADD, EXTEND = "ReplayHub, writer.add", "ReplayHub, writer.extend"
CPPRB, TCP = "cpprb in the actor's process", "Bare TCP"


def run() -> bool:
    with contextlib.ExitStack() as stack:
        client, _ = stack.enter_context(private_server())
        buffer = ours.filled(client, "writers", CAPACITY, chunks(CAPACITY))
        cpprb_writer = partial(cpprb.writing, cpprb.filled(CAPACITY))
        layouts = reverb.LAYOUTS
        ask_reverb = starting.start(stack, "Reverb", reverb.filled(CAPACITY, *layouts.values()))

        singles = rows(items(0, 1000))
        contenders = {
            ADD: partial(item_rate, partial(ours.writing, buffer, "add"), singles),
            CPPRB: partial(item_rate, cpprb_writer, singles),
        }
        for name, layout in layouts.items() if ask_reverb else ():
            contenders[name] = reverb.actor(ask_reverb, layout)
        rates = alternate(contenders, rounds=15, title="Items stored a second, one a call")
        met = [
            compare("writer.add / cpprb", rates[ADD], rates[CPPRB], least=5),
            compare("writer.add / Reverb", rates[ADD], rates.get("Reverb"), least=20),
            compare("writer.add / Reverb, packed", rates[ADD], rates.get(reverb.PACKED), least=20),
        ]

        blocks = [items(start, start + BATCH) for start in range(0, 16 * BATCH, BATCH)]
        address = stack.enter_context(tcp.server())
        rates = alternate(
            {
                EXTEND: partial(item_rate, partial(ours.writing, buffer, "extend"), blocks),
                CPPRB: partial(item_rate, cpprb_writer, blocks),
                TCP: lambda: BATCH * tcp.rate(address, BATCH * ITEM_BYTES, 8),
            },
            rounds=15,
            title="Items stored a second, 1,024 a call",
        )
        met += [
            compare("writer.extend / cpprb", rates[EXTEND], rates[CPPRB], least=0.5),
            compare("writer.extend / bare TCP", rates[EXTEND], rates[TCP]),
        ]
    return all(met)

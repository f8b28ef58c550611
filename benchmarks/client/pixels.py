"""A learner's step (sample 32, update 32 priorities) on 20,000 Atari steps of 56 kB."""

import contextlib
from functools import partial

from machinery import atari, ours
from machinery.common import alternate, compare, private_server
from machinery.loops import step_rate
from peers import reverb, starting, tcp

CAPACITY = 20_000
BATCH = 32
PLAIN, FRAMES, TCP = "ReplayHub, without frames", "ReplayHub, with frames, decoded", "Bare TCP"


def run() -> bool:
    steps = atari.benchmark_play()
    with contextlib.ExitStack() as stack:
        client, _ = stack.enter_context(private_server())
        contenders = {}
        for name, frames in ((PLAIN, None), (FRAMES, {"obs": 0, "next_obs": 0})):
            chunks = (steps.columns(start, start + 200) for start in range(0, CAPACITY, 200))
            buffer = ours.filled(client, f"b{len(contenders)}", CAPACITY, chunks, frames=frames)
            opener = partial(ours.through_batches, buffer)
            contenders[name] = partial(step_rate, opener, BATCH, steps.check)
        if ask_reverb := starting.start(stack, "Reverb", reverb.filled(CAPACITY, "atari")):
            contenders["Reverb"] = reverb.learner(ask_reverb, "atari", BATCH)
        address = stack.enter_context(tcp.server())
        step_bytes = sum(column.nbytes for column in steps.columns(0, 1).values())
        contenders[TCP] = partial(tcp.step_rate, address, BATCH, step_bytes)
        rates = alternate(contenders, rounds=15, title="Learner steps a second, 32 Atari steps")
        met = [
            compare("without frames / bare TCP", rates[PLAIN], rates[TCP], least=0.5),
            compare("with frames / Reverb", rates[FRAMES], rates.get("Reverb"), least=3),
        ]
    return all(met)

"""The CPU time that a limiter adds to calls on shards, while it makes nobody wait."""

from functools import partial

import numpy as np

import replayhub
from client.shards import BATCH, item_cost, step_cost
from machinery import ours
from machinery.common import report, take_turns
from machinery.servers import private_servers
from machinery.work import chunks, items

SHARDS = 4
CAPACITY = 100_000
STORE = 1024
OPTIONS = {"without": {}, "with": {"samples_per_insert": 1, "tolerance": 1e12}}


def run() -> bool:
    measures = {}
    stores = [items(n * STORE, (n + 1) * STORE) for n in range(30)]
    with private_servers(SHARDS) as servers, replayhub.Client(list(servers)) as client:
        pids = list(servers.values())
        for name, options in OPTIONS.items():
            buffer = ours.filled(client, name, CAPACITY, chunks(CAPACITY), **options)
            measures[f"store {name}"] = partial(item_cost, buffer, buffer.writer(), stores, pids)
            measures[f"step {name}"] = partial(step_cost, buffer, pids)
        rounds = take_turns(measures, rounds=9)
    for call, size, scale in (("store", STORE, STORE), ("step", BATCH, 1)):
        for name in OPTIONS:
            own, shards = scale * np.array(rounds[f"{call} {name}"]).T
            report(f"a {call} of {size:,} {name} a limiter, us on the client", own.tolist())
            report(f"  on all {SHARDS} shards", shards.tolist())
    return True

"""Acknowledged stores of 64 items, with and without the journal."""

import functools
import time
from tempfile import TemporaryDirectory

import replayhub
from machinery.common import alternate, items, private_server, ratio, report

STORES = 600
MODES = {
    "no journal": {"durability": "snapshot"},
    'durability="journal"': {"durability": "journal"},
    'journal_sync="always"': {"durability": "journal", "journal_sync": "always"},
}


def rate(buffer: replayhub.Buffer) -> float:
    columns, before = items(0, 64), buffer.info().inserted
    started = time.perf_counter()
    for _ in range(STORES):
        buffer.extend(columns)
    elapsed = time.perf_counter() - started
    if buffer.info().inserted - before != 64 * STORES:
        raise AssertionError("not every item arrived")
    return STORES / elapsed


def run() -> bool:
    with TemporaryDirectory() as data, private_server(data_dir=data) as (client, _):
        buffers = {
            mode: client.create_buffer(f"b{i}", kind="prioritized", capacity=100_000, **options)
            for i, (mode, options) in enumerate(MODES.items())
        }
        print("  stores a second: median (least to most)")
        without, journaled, always = alternate(
            {mode: functools.partial(rate, buffer) for mode, buffer in buffers.items()}, rounds=15
        ).values()
    return all(
        [
            report("journal / no journal", ratio(journaled, without), least=0.7),
            report("always / no journal", ratio(always, without)),
        ]
    )

"""What the command line chose, as each benchmark's own process sees it."""

import os

import msgspec

VARIABLE = "BENCHMARK_OPTIONS"
SLOW_PEERS = ("ray", "reverb", "transferqueue")


class Options(msgspec.Struct):
    rounds: int | None = None
    without: list[str] = []
    # The file that collects the figures.
    record: str | None = None
    small: bool = False


OPTIONS = msgspec.json.decode(os.environ.get(VARIABLE, "{}"), type=Options)

"""Run the benchmarks, on an otherwise idle machine. Exits non-zero if a target is missed."""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import msgspec

from machinery import BENCHMARKS, ROOT, chart, figures, isolation
from machinery.options import SLOW_PEERS, VARIABLE, Options
from peers import reverb_install, transfer_queue_install

SPEED = (
    "learner",
    "shapes",
    "uniform",
    "writers",
    "stores",
    "thousand",
    "shards",
    "scale",
    "pixels",
    "frames",
    "startup",
)
NAMES = (
    *SPEED,
    "rollouts",
    "chunks",
    "actors",
    "shard_limiter",
    "async_adds",
    "watching",
    "browsing",
    "journal",
    "snapshot",
    "copies",
    "stalls",
    "disk",
    "disk_engines",
    "shortcuts",
    "sb3",
    "datasets_memory",
    "datasets_growth",
)
# The peers that need an install of their own, and the benchmarks that use each.
INSTALLED = {
    "Reverb": (reverb_install, {"learner", "writers", "pixels"}),
    "TransferQueue": (transfer_queue_install, {"rollouts"}),
}
RESULTS = ROOT / "build" / "bench"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any of {', '.join(NAMES)}; all by default. `speed` is the first {len(SPEED)}",
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=(*SLOW_PEERS, "release"),
        help="leave out a peer",
    )
    parser.add_argument(
        "--quick", action="store_true", help="leave out Ray, Reverb and TransferQueue"
    )
    parser.add_argument("--rounds", type=int, help="instead of each benchmark's own number")
    parser.add_argument("--small", action="store_true", help="run `stalls` at a tenth of its sizes")
    arguments = parser.parse_intermixed_args()
    names = [one for name in arguments.names for one in (SPEED if name == "speed" else [name])]
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}; there are {', '.join(NAMES)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    arguments.names = list(dict.fromkeys(names or NAMES))
    if arguments.quick:
        arguments.without += SLOW_PEERS
    return arguments


def prepare(names: list[str], without: list[str]) -> tuple[list[str], list[str]]:
    """Returns the prefix that isolates a command, and the peers that must be left out."""
    try:
        prefix = isolation.prefix()
    except OSError as error:
        print(f"Leaving out Ray, Reverb and TransferQueue: there is no network namespace ({error})")
        return [], [*without, *SLOW_PEERS]
    for peer, (install, users) in INSTALLED.items():
        if peer.lower() not in without and users.intersection(names):
            try:
                install.ensure()
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"Leaving out {peer}, which could not be installed: {error}")
                without = [*without, peer.lower()]
    return prefix, without


def run(name: str, prefix: list[str], options: Options) -> bool:
    """In a process of its own, whose crash or leftover memory cannot touch the others."""
    started = time.monotonic()
    status = subprocess.call(
        [*prefix, sys.executable, "-u", str(BENCHMARKS / "part.py"), name],
        env=os.environ | {VARIABLE: msgspec.json.encode(options).decode()},
    )
    print(f"  {name} took {time.monotonic() - started:.0f} s")
    return status == 0


def processor() -> str:
    cpus = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpus.read_text()) if cpus.exists() else None
    return named[1] if named else platform.machine()


def main() -> int:
    arguments = parse()
    sys.stdout.reconfigure(line_buffering=True)
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "cpprb", "ray"))
    heading = (
        f"{os.cpu_count()} cores of {processor()}, Python {platform.python_version()}, "
        f"{versions}, reverb {reverb_install.VERSION}, "
        f"TransferQueue {transfer_queue_install.VERSION}"
    )
    print(heading)
    prefix, without = prepare(arguments.names, arguments.without)
    RESULTS.mkdir(parents=True, exist_ok=True)
    # A peer that could not run leaves targets unmeasured, which is no pass.
    compared = any(users.intersection(arguments.names) for _, users in INSTALLED.values())
    table, panels, passed = [heading], [], not compared or set(without) == set(arguments.without)
    for name in arguments.names:
        record = RESULTS / f"{name}.jsonl"
        record.write_bytes(b"")
        ran = run(name, prefix, Options(arguments.rounds, without, str(record), arguments.small))
        results = figures.read(record)
        rows = [result for result in results if isinstance(result, figures.Figure)]
        panels += [result for result in results if isinstance(result, figures.Panel)]
        missed = any(row.missed for row in rows)
        passed &= ran and not missed
        table += [name if ran else f"{name}: FAILED, see above", *(f"  {row}" for row in rows)]
        (RESULTS / "table.txt").write_text("\n".join(table) + "\n")
    if len(arguments.names) > 1:
        print("\nMedians (least to most)", *table[1:], sep="\n")
    if panels:
        chart.draw(panels, RESULTS / "chart.svg", RESULTS / "chart.png")
    print(f"\nThe table{' and the chart are' if panels else ' is'} in {os.path.relpath(RESULTS)}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

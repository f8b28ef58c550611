"""Run the benchmarks, on an otherwise idle machine: python benchmarks/run.py [NAME ...]

Exits non-zero if a target is missed.
"""

import importlib
import os
import platform
import sys
from importlib.metadata import version

NAMES = ("learner", "shapes", "journal", "snapshot", "frames", "sb3", "datasets_memory")


def main(names: list[str]) -> int:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"there is no benchmark {unknown.pop()!r}; there are {', '.join(NAMES)}")
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "cpprb"))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
    met = True
    for name in names or NAMES:
        benchmark = importlib.import_module(name)
        print(f"\n{benchmark.__doc__}")
        met &= benchmark.run()
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

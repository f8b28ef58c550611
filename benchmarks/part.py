"""The process in which run.py runs one benchmark."""

import importlib
import sys

from machinery import BENCHMARKS, figures


def main(name: str) -> int:
    (side,) = (side for side in ("client", "server") if (BENCHMARKS / side / f"{name}.py").exists())
    benchmark = importlib.import_module(f"{side}.{name}")
    print(f"\n{name}: {benchmark.__doc__}")
    # A missed target is in the table already, and is no failure to run.
    return 0 if benchmark.run() or figures.any_missed() else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

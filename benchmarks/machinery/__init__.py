"""What the benchmarks share: the items, the timed loops, the rounds and the report."""

from pathlib import Path

# Other processes need this folder on their PYTHONPATH, to import these modules.
BENCHMARKS = Path(__file__).resolve().parents[1]
ROOT = BENCHMARKS.parent

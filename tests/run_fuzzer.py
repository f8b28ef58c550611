"""Fuzz a reader with atheris: python tests/run_fuzzer.py {request,snapshot,journal} SECONDS."""

import sys
import tempfile
from pathlib import Path

import atheris

# Numba cannot compile instrumented bytecode, so the modules with kernels are left out.
CORE = Path(__file__).parents[1] / "server" / "replayhub_server" / "core"
KERNELS = [
    ".".join(path.relative_to(CORE).with_suffix("").parts)
    for path in CORE.rglob("*.py")
    if "@kernel" in path.read_text()
]

with atheris.instrument_imports(
    include=["replayhub", "replayhub_server"],
    exclude=[f"replayhub_server.core.{module}" for module in KERNELS],
):
    from fuzz_targets import TARGETS

if __name__ == "__main__":
    read, seeds = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, f"-max_total_time={int(sys.argv[2])}"], read)
        atheris.Fuzz()

"""Fuzz with atheris: python tests/run_fuzzer.py {request,store,snapshot,journal} SECONDS.

`request` sends HTTP to a server in this process, and the others call one reader each. A run fails
at the first wrong answer, hang or use of more than 1.5 GiB, and leaves that input in build/fuzz.
"""

import io
import logging
import queue
import random
import sys
import tempfile
import threading
from pathlib import Path

import atheris

ROOT = Path(__file__).parents[1]
MEMORY_MIB = 1536
# Numba cannot compile instrumented bytecode, so the modules with kernels are left out.
KERNELS = [
    ".".join(path.relative_to(ROOT / "server").with_suffix("").parts)
    for path in (ROOT / "server").rglob("*.py")
    if "@kernel" in path.read_text()
]

with atheris.instrument_imports(include=["replayhub", "replayhub_server"], exclude=KERNELS):
    import replayhub
    from fuzz_mutations import mutate_value
    from fuzz_requests import MAX_MEMORY, SEEDS, Requests
    from fuzz_targets import TARGETS
    from replayhub_server.api.server import serve
    from replayhub_server.api.stop import Stop
    from replayhub_server.service.settings import parse_settings


class ServerThread:
    """Only in this process does the fuzzer see which of the server's code an input reaches."""

    def __init__(self, folder):
        self._log, ready = io.StringIO(), queue.Queue()
        logging.basicConfig(stream=self._log, level=logging.ERROR)
        settings = parse_settings({"port": 0, "data_dir": folder, "max_memory": MAX_MEMORY})
        threading.Thread(target=serve, args=(settings, ready.put, Stop()), daemon=True).start()
        self._url = ready.get(timeout=120)
        self.port = int(self._url.rpartition(":")[2])

    def client(self):
        return replayhub.Client(self._url)

    @property
    def log(self):
        return self._log.getvalue()


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    changed = mutate_value(data, rng) if rng.random() < 0.7 else data
    return (
        changed if changed != data and len(changed) <= max_size else atheris.Mutate(data, max_size)
    )


def fuzz(target, seconds, folder):
    if target == "request":
        read, seeds = Requests(ServerThread(folder / "data"), patience=0.05), SEEDS
    else:
        read, seeds = TARGETS[target]
    corpus, findings = folder / "corpus", ROOT / "build/fuzz"
    corpus.mkdir()
    findings.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-rss_limit_mb={MEMORY_MIB}", "-timeout=60"]
    options += [f"-artifact_prefix={findings}/{target}-", "-max_len=8192", "-len_control=0"]
    atheris.Setup([sys.argv[0], str(corpus), *options], read, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        fuzz(sys.argv[1], int(sys.argv[2]), Path(temporary))

"""Fuzz a private server through its OpenAPI page: python tests/run_schemathesis.py SECONDS."""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import replayhub
from fuzz_requests import ROLLOUT, rollout_rows
from harness import Server, numbered

# A name that exists lets requests past the 404, and no request may wait.
CONFIG = '[parameters]\n"path.name" = "b"\n"query.timeout" = 0\n'
CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"
MEMORY_MIB = 1024


def restock(client, *, with_groups):
    """The fuzzer clears and deletes the buffer, and recreates it with any options."""
    with contextlib.suppress(replayhub.ReplayHubError):
        client.delete_buffer("b")
    with contextlib.suppress(replayhub.ReplayHubError):
        if not with_groups:
            buffer = client.create_buffer("b", kind="prioritized", capacity=20)
            buffer.extend(numbered(0, 10), timeout=0)
            return
        options = {"schema": ROLLOUT, "group_by": "key", "group_size": 2}
        queue = client.create_buffer("b", kind="queue", capacity=20, **options)
        ids = queue.extend(rollout_rows(15), timeout=0)
        queue.update(ids[:12], {"reward": [1.0] * 12})


def watch(server, client, fuzzer):
    """Returns the most memory that the server was seen to take."""
    peak, turns = 0, itertools.count()
    while fuzzer.poll() is None:
        if (turn := next(turns)) % 40 == 0:
            restock(client, with_groups=turn % 80 > 0)
        peak = max(peak, server.memory)
        assert peak >> 20 < MEMORY_MIB, f"the server takes {peak >> 20} MiB"
        time.sleep(0.05)
    return peak


def main(seconds, folder):
    (folder / "schemathesis.toml").write_text(CONFIG)
    server = Server(folder, "--max-memory", "256MiB").start()
    command = ["schemathesis", "run", f"{server.url}/openapi.json", "--checks", CHECKS]
    command += ["--max-time", seconds, "--continue-on-failure", "--suppress-health-check", "all"]
    with server.client() as client, subprocess.Popen(command, cwd=folder) as fuzzer:
        try:
            peak = watch(server, client, fuzzer)
        finally:
            fuzzer.kill()
            server.kill()
    print(f"the server took at most {peak >> 20} MiB")
    if "Traceback" in server.log:
        sys.exit(server.log[server.log.index("Traceback") :][:10_000])
    return fuzzer.returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(sys.argv[1], Path(temporary)))

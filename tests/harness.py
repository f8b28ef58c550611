"""Real server processes, and waiting for conditions."""

import contextlib
import gc
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil

import replayhub
from forking import Forked
from programs import source_environment

# A server's prelude. Buffers are then on disk by default, with even the narrowest values in files
# that soon need compaction.
ALL_ON_DISK = """
    from replayhub_server.core import config
    from replayhub_server.core.storage import layout
    from replayhub_server.persistence import value_files

    for presets in config.KINDS.values():
        presets["storage"] = "disk"
    layout.WIDE_BYTES, layout._TINY_BYTES = 1, 0
    value_files.MIN_FILE_BYTES = 4096
"""


def until(condition, timeout=30):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.005)
    return value


def numbered(start, stop):
    return {"x": np.arange(start, stop)}


def contents(buffer):
    """The field `x` of every item, oldest first."""
    ids = buffer.ids()
    return buffer.get(ids)["x"].tolist() if len(ids) else []


def steps(start, stop, *last_flags):
    """Consecutive steps. Each pays its own number, and the last has the flags named."""
    x = np.arange(start, stop)
    flags = {flag: (x == stop - 1) & (flag in last_flags) for flag in ("terminated", "truncated")}
    return {"x": x, "next_x": x + 1, "reward": x.astype(np.float32), **flags}


@contextlib.contextmanager
def no_collection():
    """Only reference counts free objects meanwhile, and no gc callback runs."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def chains(buffer, **options):
    """Every distinct window of `x` that a large sample holds."""
    return np.unique(buffer.sample(2000, timeout=0, **options)["x"], axis=0).tolist()


def waiting(buffer, count=1):
    """Wait until `count` requests wait in one of the buffer's lines."""
    until(lambda: any(f"for {count:,} request" in line for line in buffer.info().waiting))


def command(*arguments):
    return [sys.executable, "-m", "replayhub_server", *map(str, arguments)]


class Server:
    """`replayhub serve`. It keeps its port and its data folder across restarts.

    It is forked from a process that has imported the server. `fresh` starts a new interpreter
    instead, which takes seconds, and has its own hash seed and an RSS that counts its libraries.
    """

    def __init__(self, folder, *flags, prelude="", fresh=False, reimport=True):
        # Code to run in the server first, to lower a limit or to slow its disk.
        self.prelude = textwrap.dedent(prelude)
        self.data_dir = folder / "data"
        self.flags = list(flags)
        # A prelude may have to patch a name before other modules copy it by importing it.
        self._fresh, self._reimport = fresh, reimport and bool(prelude)
        self._output = folder / "server.out"
        self._log = folder / "server.log"
        self.port = 0
        self.process = None
        folder.mkdir(parents=True, exist_ok=True)

    def launch(self):
        """Start it, without waiting until it is ready."""
        self._output.write_text("")
        self._log.touch()
        self.process = self._launch()

    def start(self):
        self.launch()
        # Long enough to compile the kernels on a busy machine.
        until(lambda: "\n" in self._output.read_text() or self.process.poll() is not None, 150)
        line = self._output.read_text().partition("\n")[0]
        assert "is ready at" in line, self.log
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        return self

    def _launch(self):
        serve = command("serve", "--port", self.port, "--data-dir", self.data_dir, *self.flags)
        code = f"{self.prelude}\nimport replayhub_server.__main__"
        if not self._fresh:
            options = {"env": source_environment(), "reimport": self._reimport}
            return Forked(code, serve[3:], stdout=self._output, stderr=self._log, **options)
        if self.prelude:
            serve[1:3] = ["-c", code]
        with self._output.open("ab") as output, self._log.open("ab") as log:
            return subprocess.Popen(serve, stdout=output, stderr=log, env=source_environment())

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        assert self.stop() == 0, self.log
        self.start()

    def crash(self):
        self.kill()
        self.start()

    def client(self, **options):
        return replayhub.Client(self.url, **options)

    def files(self, name, pattern="*"):
        return sorted(self.data_dir.glob(f"buffers/{name}-????????/{pattern}"))

    @property
    def log(self):
        return self._log.read_text()

    @property
    def memory(self):
        return psutil.Process(self.process.pid).memory_info().rss


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0xFF
    path.write_bytes(data)

"""The process behind `replayhub.local()`.

Settings arrive as JSON on standard input. One line on standard output gives the URL or the error.
Its parent asks it to stop by writing a second line, which works on every platform.
"""

import contextlib
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time

import psutil

from replayhub._local import NOT_SAVED
from replayhub.protocol.errors import ReplayHubError, encode_error

from .loading import importing_the_server
from .logs import start_logging


def _watch_parent(pid: int) -> None:
    # The end of standard input would not do: the parent's forked children hold the pipe too.
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        while _lives(parent):
            time.sleep(0.2)
    signal.raise_signal(signal.SIGTERM)


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except OSError:
        # Asking opens a file, and connections may have used up the limit for now.
        return True


def _watch_input() -> None:
    if os.read(0, 1):
        signal.raise_signal(signal.SIGTERM)


def _report(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, line.encode() + b"\n")


def main() -> int:
    # Until uvicorn takes over, leave by an exception, so that a temporary folder is removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    start_logging(logging.WARNING, "replayhub server: %(message)s")
    request = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_watch_parent, args=(request["parent"],), daemon=True).start()
    with importing_the_server():
        from ..api.server import serve
        from ..service.settings import parse_settings

    def ready(url: str) -> None:
        threading.Thread(target=_watch_input, daemon=True).start()
        _report(url)

    values = {"port": 0, **request["settings"]}
    temporary = values.get("data_dir") is None
    if temporary:
        values["data_dir"] = tempfile.mkdtemp(prefix="replayhub-")
    try:
        saved = serve(parse_settings(values), ready, automatic_snapshots=not temporary)
        return 0 if saved else NOT_SAVED
    except ReplayHubError as error:
        _report(encode_error(error)[1].decode())
        return 1
    finally:
        if temporary:
            shutil.rmtree(values["data_dir"], ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())

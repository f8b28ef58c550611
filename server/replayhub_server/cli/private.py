"""The process behind `replayhub.local()`.

Settings arrive as JSON on standard input. One line on standard output gives the URL or the error.
Its parent asks it to stop by writing a second line, which works on every platform. No signal stops
it: one that is sent to a whole job is for the parent, whose handler may still need the server.
"""

import contextlib
import json
import logging
import os
import shutil
import threading
import time

import psutil

from replayhub._local import NOT_SAVED
from replayhub.protocol.errors import ReplayHubError, encode_error

from ..api.stop import Stop
from .loading import importing_the_server
from .logs import exit_with, start_logging
from .signals import ignore_signals


def _watch_parent(pid: int, stop: Stop) -> None:
    # The end of standard input would not do: the parent's forked children hold the pipe too.
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        while _lives(parent):
            time.sleep(0.2)
    stop.request()


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except OSError:
        # Asking opens a file, and connections may have used up the limit for now.
        return True


def _watch_input(stop: Stop) -> None:
    if os.read(0, 1):
        stop.request()


def _report(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, line.encode() + b"\n")


def main() -> int:
    ignore_signals()
    start_logging(logging.WARNING, "replayhub server: %(message)s")
    # Unbuffered, which leaves the second line in the pipe.
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        line = pipe.readline()
    if not line.endswith(b"\n"):
        # The parent has ended already.
        return 1
    request = json.loads(line)
    values = {"port": 0, **request["settings"]}
    temporary = request["temporary"]

    def clean_up() -> None:
        if temporary:
            shutil.rmtree(values["data_dir"], ignore_errors=True)

    stop = Stop(clean_up)
    threading.Thread(target=_watch_parent, args=(request["parent"], stop), daemon=True).start()
    with importing_the_server():
        from ..api.server import serve
        from ..service.settings import parse_settings

    def ready(url: str) -> None:
        threading.Thread(target=_watch_input, args=(stop,), daemon=True).start()
        _report(url)

    if temporary:
        # There is nothing to load, and the folder must not be removed while it is being filled.
        stop.defer()
    try:
        saved = serve(parse_settings(values), ready, stop, automatic_snapshots=not temporary)
        return 0 if saved else NOT_SAVED
    except ReplayHubError as error:
        _report(encode_error(error)[1].decode())
        return 1
    finally:
        clean_up()


if __name__ == "__main__":
    exit_with(main())

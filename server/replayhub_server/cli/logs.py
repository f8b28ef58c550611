"""The server's log: one line per event, on standard error."""

import contextlib
import logging
import sys
from typing import NoReturn


def start_logging(level: int, line: str = "%(asctime)s %(levelname)s %(message)s") -> None:
    logging.basicConfig(level=logging.WARNING, format=line, datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("replayhub").setLevel(level)


def exit_with(status: int) -> NoReturn:
    """For output that a closed terminal or pipe did not take, Python would exit with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError):
                stream.close()
    sys.exit(status)

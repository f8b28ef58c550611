"""The signals with which terminals, supervisors and schedulers end a program."""

import contextlib
import logging
import signal
from collections.abc import Iterator

from ..api.stop import Stop

log = logging.getLogger("replayhub")

_NAMES = ("SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_SIGNALS = [signal.Signals[name] for name in _NAMES if hasattr(signal, name)]
# A script's background jobs start with SIGINT ignored, and the script still stops them with it.
_ALWAYS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[Stop]:
    """A signal that is ignored already, as SIGHUP is under nohup, stays so."""
    stop = Stop()

    def handle(*_: object) -> None:
        if stop.requested:
            log.warning("still saving; kill -9 would lose what is not saved")
        stop.request()

    for number in _SIGNALS:
        if number in _ALWAYS or signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handle)
    try:
        yield stop
    finally:
        # Python drops its handlers as it exits, and a late signal would hide the exit status.
        if stop.requested:
            ignore_signals()


def ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)

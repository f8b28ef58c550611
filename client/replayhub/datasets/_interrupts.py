"""Recovers the interrupts that the file libraries lose.

h5py runs a weak reference's callback for each object that it frees, and Python drops whatever a
signal handler raises in such a callback. Other libraries raise an error of their own in its place.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..protocol.interrupts import is_interrupt

_dropped = threading.local()


def raise_dropped() -> None:
    """Long loops call this, so that a dropped interrupt arrives soon."""
    if (interrupt := vars(_dropped).pop("interrupt", None)) is not None:
        raise interrupt


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[None]:
    # Handlers run only in the main thread.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    report, earlier = sys.unraisablehook, sys.exception()

    def keep(unraisable: Any) -> None:
        if unraisable.exc_value is not None and is_interrupt(unraisable.exc_value):
            _dropped.interrupt = unraisable.exc_value
        else:
            report(unraisable)

    try:
        sys.unraisablehook = keep
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and cause is not earlier and not is_interrupt(cause):
            cause = cause.__context__
        if cause is None or cause is earlier or cause is error:
            raise
        raise cause from None
    finally:
        sys.unraisablehook = report
        raise_dropped()

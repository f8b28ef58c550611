"""Importing the server, which is most of the time that a start takes."""

import contextlib
import gc
import logging
import threading
from collections.abc import Iterator

_SLOW_SECONDS = 5


def _explain() -> None:
    # Unlike importing, compiling makes much garbage.
    gc.enable()
    message = "still starting; the first start after an install compiles kernels, once"
    logging.getLogger("replayhub").warning(message)


@contextlib.contextmanager
def importing_the_server() -> Iterator[None]:
    # Each collection would walk all that was imported so far, and free next to nothing.
    gc.disable()
    notice = threading.Timer(_SLOW_SECONDS, _explain)
    notice.daemon = True
    notice.start()
    try:
        yield
    finally:
        notice.cancel()
        if not gc.isenabled():
            gc.freeze()
        gc.enable()

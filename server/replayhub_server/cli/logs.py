"""The server's log: one line per event, on standard error."""

import contextlib
import logging
import threading
from collections.abc import Iterator


def start_logging(level: int, line: str = "%(asctime)s %(levelname)s %(message)s") -> None:
    logging.basicConfig(level=logging.WARNING, format=line, datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("replayhub").setLevel(level)
    # A reply that a paused learner has not read is no fault, and neither is ending it.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: "graceful shutdown exceeded" not in str(record.msg)
    )


@contextlib.contextmanager
def explaining_a_slow_import() -> Iterator[None]:
    """For importing the server, which compiles its kernels if they are not cached yet."""
    message = "still starting; the first start after an install compiles kernels, once"
    notice = threading.Timer(5, logging.getLogger("replayhub").warning, [message])
    notice.daemon = True
    notice.start()
    try:
        yield
    finally:
        notice.cancel()

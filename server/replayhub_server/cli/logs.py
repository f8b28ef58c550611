"""The server's log: one line per event, on standard error."""

import logging


def start_logging(level: int, line: str = "%(asctime)s %(levelname)s %(message)s") -> None:
    logging.basicConfig(level=logging.WARNING, format=line, datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("replayhub").setLevel(level)
    # A reply that a paused learner has not read is no fault, and neither is ending it.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: "graceful shutdown exceeded" not in str(record.msg)
    )

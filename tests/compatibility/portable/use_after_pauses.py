"""Goes on with a writer, a learner and plain calls, each time that the server has hung up."""

import logging.handlers
import sys
import time
import warnings

import psutil

import replayhub


def pause():
    """Until the server has closed every connection."""
    while any(one.status == "ESTABLISHED" for one in psutil.Process().net_connections()):
        time.sleep(0.02)


warnings.simplefilter("error")
logging.getLogger("replayhub").addHandler(logged := logging.handlers.BufferingHandler(100))
with replayhub.Client(sys.argv[1]) as client:
    buffer = client.create_buffer("b", kind="prioritized", capacity=100)
    with buffer.writer() as writer:
        for x in range(3):
            writer.add({"x": x})
            writer.flush()
            pause()
    with buffer.batches(2) as batches:
        for _ in range(3):
            buffer.update_priorities(next(batches).ids, [1, 2])
            pause()
    assert sorted(buffer.get(buffer.ids())["x"]) == [0, 1, 2]
assert [record.getMessage() for record in logged.buffer] == []

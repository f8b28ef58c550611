"""What the callers who wait on a writer hear when another thread's `close` gives up."""

import pytest

from harness import until, waiting
from replayhub import Field, InvalidRequestError, WaitTimeoutError


@pytest.mark.parametrize("options", [{}, {"group_by": "x", "group_size": 2}])
@pytest.mark.parametrize(("call", "message"), [("add", "is closed"), ("flush", "gave up 1 item$")])
def test_the_aborted_request_is_not_taken_for_an_outage(
    make, background, monkeypatch, options, call, message
):
    queue = make("queue", 2, schema={"x": Field("int64")}, **options)
    queue.extend({"x": [0, 0]})
    writer = queue.writer(max_backlog=1, flush_interval=0)
    writer.add({"x": 1})
    waiting(queue)
    loop = writer._pipeline.ready[1]._loop
    waited = background(writer.flush) if call == "flush" else background(writer.add, {"x": 2})
    until(lambda: loop.waiters)
    abort = loop._abort

    def abort_and_let_the_others_run():
        abort()
        until(waited.done)

    monkeypatch.setattr(loop, "_abort", abort_and_let_the_others_run)
    with pytest.raises(WaitTimeoutError, match="gave that one up"):
        writer.close(0)
    with pytest.raises(InvalidRequestError, match=message):
        waited.result()

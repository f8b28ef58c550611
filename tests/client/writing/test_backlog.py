import contextlib
import math
import sys

import numpy as np
import pytest

from harness import contents, numbered, until
from replayhub import InvalidRequestError, WaitTimeoutError


def test_a_limiter_reaches_the_actor_within_max_backlog(make):
    buffer = make(capacity=10_000, min_size=50, samples_per_insert=4)
    writer, steps = buffer.writer(max_backlog=16, flush_interval=math.inf, timeout=0), 0

    def is_held_back():
        nonlocal steps
        with contextlib.suppress(WaitTimeoutError):
            while True:
                writer.add({"x": steps})
                steps += 1
        return buffer.info().waiting and steps == len(buffer) + 16

    until(is_held_back)
    # The limiter lets in 5 items past min_size, and then one more request.
    assert 55 < len(buffer) <= 55 + 8
    buffer.configure(samples_per_insert=None)
    writer.close(timeout=20)
    assert contents(buffer) == list(range(steps))


@pytest.mark.parametrize(("most", "batch_size"), [(1, 1024), (7, 1024), (100, 2)])
def test_it_holds_exactly_max_backlog_items(make, most, batch_size):
    queue = make("queue", 3)
    queue.extend(numbered(0, 3))
    writer = queue.writer(max_backlog=most, batch_size=batch_size, timeout=0)
    for x in range(3, 3 + most):
        writer.add({"x": x})
    with pytest.raises(WaitTimeoutError, match=f"holds {most:,} item"):
        writer.add({"x": -1})
    assert [queue.sample(1)["x"][0] for _ in range(3 + most)] == list(range(3 + most))
    writer.close(timeout=20)


@pytest.mark.also_on_shards
def test_a_call_with_more_items_waits_until_the_writer_holds_none(make):
    buffer = make(capacity=300)
    with buffer.writer(num_envs=8, max_backlog=5, flush_interval=math.inf) as writer:
        for t in range(10):
            writer.add({"x": np.arange(8 * t, 8 * t + 8)})
            assert len(buffer) >= 8 * t
    assert sorted(contents(buffer)) == list(range(80))


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 7, "flush_interval": 0}, {"max_backlog": 20, "flush_interval": math.inf}],
)
def test_threads_that_compete_for_room_all_get_it(make, background, options):
    buffer, usual = make(capacity=4000), sys.getswitchinterval()

    def act(start):
        for x in range(start, start + 1000, 25):
            writer.extend(numbered(x, x + 22))
            for single in range(x + 22, x + 25):
                writer.add({"x": single})

    sys.setswitchinterval(1e-6)
    try:
        with buffer.writer(**options) as writer:
            for done in [background(act, start) for start in range(0, 4000, 1000)]:
                done.result()
    finally:
        sys.setswitchinterval(usual)
    assert sorted(contents(buffer)) == list(range(4000))


@pytest.mark.parametrize("most", [0, -1, 2.5, True, "8"])
def test_max_backlog_must_be_a_count(make, most):
    with pytest.raises(InvalidRequestError, match="max_backlog"):
        make().writer(max_backlog=most)

"""Queues, the limiter, and how requests wait."""

import math
import resource
import socket
from collections import Counter

import psutil
import pytest

from harness import contents, numbered, until, waiting
from replayhub import (
    BufferNotFoundError,
    ConflictError,
    InvalidRequestError,
    ServerUnavailableError,
    WaitTimeoutError,
)
from replayhub_server.service.requests import MAX_WAITERS


def test_a_queue_gives_each_item_once_in_order_and_writers_wait_for_room(make, background):
    queue = make("queue", 4)
    queue.extend(numbered(0, 3))
    with pytest.raises(WaitTimeoutError, match="holds 3 of 4 items and the store needs room for 2"):
        queue.extend(numbered(8, 10), timeout=0.01)
    with pytest.raises(InvalidRequestError, match="5 items can never fit"):
        queue.extend(numbered(0, 5), timeout=math.inf)
    pending = background(queue.extend, numbered(3, 5))
    waiting(queue)
    assert queue.sample(2)["x"].tolist() == [0, 1]
    pending.result()
    with pytest.raises(WaitTimeoutError, match="holds 3 items and the batch needs 4"):
        queue.sample(4, timeout=0.01)
    assert queue.sample(3)["x"].tolist() == [2, 3, 4]
    assert (queue.info().consumed, queue.info().sampled) == (5, 5)


def test_a_learner_that_leaves_a_queue_takes_only_what_it_used(make):
    queue = make("queue")
    queue.extend(numbered(0, 10))
    with queue.batches(2) as batches:
        assert next(batches)["x"].tolist() == [0, 1]
    assert queue.sample(2)["x"].tolist() == [2, 3]


def test_a_writer_splits_its_batches_so_that_a_queue_does_not_jam(make, background):
    queue = make("queue", 10)
    learner = background(lambda: [queue.sample(8)["x"].tolist() for _ in range(35)])
    with queue.writer(batch_size=7) as writer:
        writer.extend(numbered(0, 140))
    with queue.writer() as writer:
        writer.extend(numbered(140, 280))
    assert [x for batch in learner.result() for x in batch] == list(range(280))


@pytest.mark.parametrize("first", ["sample", "extend"])
def test_a_jam_is_reported_to_the_store_with_the_three_sizes(make, background, first):
    queue = make("queue", 10)
    queue.extend(numbered(0, 7))
    calls = {"sample": lambda: queue.sample(8), "extend": lambda: queue.extend(numbered(7, 14))}
    pending = {first: background(calls.pop(first))}
    waiting(queue)
    pending |= {name: background(call) for name, call in calls.items()}
    with pytest.raises(ConflictError, match=r"capacity of 10, a store of 7 .* a sample of 8"):
        pending["extend"].result()
    queue.add({"x": 7})
    assert pending["sample"].result()["x"].tolist() == list(range(8))


def test_waiters_are_served_in_turn_so_that_small_ones_cannot_starve_a_large_one(make, background):
    queue = make("queue")
    pending = []
    for count, n in enumerate([5, 1, 2], start=1):
        pending.append(background(queue.sample, n))
        waiting(queue, count)
    queue.extend(numbered(0, 4))
    with pytest.raises(WaitTimeoutError, match=r"3 earlier request.* the batch needs 5"):
        queue.sample(1, timeout=0)
    queue.extend(numbered(4, 8))
    assert [p.result()["x"].tolist() for p in pending] == [[0, 1, 2, 3, 4], [5], [6, 7]]


def test_a_waiter_holds_up_nobody_where_sampling_takes_nothing(make, background):
    buffer = make("fifo")
    buffer.add({"x": 0})
    pending = background(buffer.sample, 2)
    waiting(buffer)
    assert len(buffer.sample(1, timeout=0)) == 1
    buffer.add({"x": 1})
    assert len(pending.result()) == 2


def test_max_times_sampled_retires_items(make):
    buffer = make("prioritized", max_times_sampled=3)
    buffer.extend(numbered(0, 6), [1, 2, 3, 4, 5, 600])
    counts = Counter(buffer.sample(1, timeout=0)["x"][0] for _ in range(18))
    assert (counts, len(buffer)) == (dict.fromkeys(range(6), 3), 0)


def test_one_thread_with_a_tight_limiter_makes_progress_or_hears_why_not(make):
    buffer = make(samples_per_insert=1, tolerance=2)
    buffer.add({"x": 0})
    buffer.sample(32)
    message = "the limiter waits for inserts: sampling is 32 items ahead, past the tolerance"
    with pytest.raises(WaitTimeoutError, match=message):
        buffer.sample(32, timeout=0.01)
    for _ in range(10):
        buffer.extend(numbered(0, 32), timeout=0)
        buffer.sample(32, timeout=0)
    buffer.extend(numbered(0, 40), timeout=0)
    with pytest.raises(WaitTimeoutError, match="samples: sampling is 8 items behind, past"):
        buffer.add({"x": 0}, timeout=0.01)
    info = buffer.info()
    assert (info.inserted, info.sampled) == (361, 352)


def test_the_limiter_holds_its_ratio_between_free_running_sides(make, background):
    buffer = make(samples_per_insert=4, min_size=20)

    def act():
        with buffer.writer(batch_size=7) as writer:
            writer.extend(numbered(0, 1020))

    actor = background(act)
    # 4 * (1020 - 20) are earned, and the tolerance of 8 lets one more batch start.
    for _ in range(4000 // 16 + 1):
        buffer.sample(16)
        info = buffer.info()
        assert -8 - 16 <= 4 * (info.inserted - 20) - info.sampled <= 8 + 4 * 7
    actor.result()
    with pytest.raises(WaitTimeoutError, match="limiter"):
        buffer.sample(16, timeout=0)


def test_the_limiter_lets_stores_pass_while_a_sample_lacks_items(make, background):
    buffer = make("fifo", samples_per_insert=1, tolerance=0)
    buffer.extend(numbered(0, 2))
    actor = background(lambda: [buffer.add({"x": x}) for x in range(2, 10)])
    waiting(buffer)
    assert sorted(buffer.sample(10)["x"]) == list(range(10))
    actor.result()


def test_a_restored_buffer_with_a_spent_budget_names_the_limiter_and_can_be_freed(make, background):
    buffer = make(samples_per_insert=1, tolerance=1)
    buffer.add({"x": 0})
    buffer.sample(50)
    buffer.snapshot()
    buffer.restore()
    with pytest.raises(WaitTimeoutError, match="limiter"):
        buffer.sample(1, timeout=0.01)
    buffer.configure(samples_per_insert=2)
    buffer.sample(50, timeout=0)
    pending = background(buffer.sample, 1)
    waiting(buffer)
    buffer.configure(samples_per_insert=None)
    assert len(pending.result()) == 1


def raw_sample(server, name, key=""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    head = f"POST /v1/buffers/{name}/sample?timeout=inf HTTP/1.1\r\nhost: x\r\n{key}"
    connection.sendall(head.encode() + b'content-length: 7\r\n\r\n{"n":1}')
    return connection


def test_a_client_that_left_consumes_nothing(make, shared_server):
    queue = make("queue")
    with raw_sample(shared_server, queue.name):
        waiting(queue)
    until(lambda: not queue.info().waiting)
    queue.add({"x": 0})
    assert contents(queue) == [0]


def test_a_retry_replaces_its_waiting_original(make, shared_server):
    queue = make("queue")
    key = "replayhub-key: twice:1\r\n"
    with raw_sample(shared_server, queue.name, key) as original:
        waiting(queue)
        with raw_sample(shared_server, queue.name, key) as retry:
            assert b" 503 " in original.recv(100)
            queue.extend(numbered(0, 2))
            assert b" 200 " in retry.recv(100)
    assert contents(queue) == [1]


def test_waiters_hold_no_threads_and_are_limited(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, MAX_WAITERS + 1000), hard))
    buffer = server.client().create_buffer("b", capacity=1)
    threads = psutil.Process(server.process.pid).num_threads()
    crowd = [raw_sample(server, "b") for _ in range(MAX_WAITERS)]
    try:
        waiting(buffer, MAX_WAITERS)
        assert psutil.Process(server.process.pid).num_threads() <= threads + 2
        with raw_sample(server, "b") as extra:
            assert b" 429 " in extra.recv(100)
        buffer.extend(numbered(0, 100_000))
        assert all(b" 200 " in connection.recv(100) for connection in crowd)
    finally:
        for connection in crowd:
            connection.close()


def test_deleting_a_buffer_answers_its_waiters(client, make, background):
    queue = make("queue", 1)
    queue.add({"x": 0})
    pending = background(queue.add, {"x": 1}, timeout=math.inf)
    waiting(queue)
    client.delete_buffer(queue.name)
    with pytest.raises(BufferNotFoundError, match="was deleted"):
        pending.result()


def test_shutdown_answers_the_waiters(server, background):
    buffer = server.client(timeout=0.5).create_buffer("b", capacity=1)
    with raw_sample(server, "b") as raw:
        pending = background(buffer.sample, 1, timeout=math.inf)
        waiting(buffer, 2)
        assert server.stop() == 0
        assert b" 503 " in raw.recv(100)
    with pytest.raises(ServerUnavailableError):
        pending.result()

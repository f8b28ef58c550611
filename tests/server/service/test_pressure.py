"""Calls that are large for their server. Growth is that of its peak resident set."""

import contextlib
import re
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from harness import until
from replayhub import InvalidRequestError, MemoryLimitError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
MIB = 1 << 20
LIMIT = 64 * MIB


@pytest.fixture
def server(start_server):
    return start_server("--max-memory", LIMIT)


@contextlib.contextmanager
def growing_at_most(server, most):
    process = Path(f"/proc/{server.process.pid}")
    (process / "clear_refs").write_text("5")
    before = server.memory
    yield
    peak = int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) << 10
    assert peak - before <= most


def test_a_store_of_very_many_tiny_items_is_refused_before_it_takes_memory(server):
    buffer = server.client().create_buffer("b", capacity=100)
    with growing_at_most(server, LIMIT), pytest.raises(InvalidRequestError, match="-in-flight"):
        buffer.extend({"x": np.zeros(2**24, np.uint8)})
    assert buffer.info().inserted == 0


def test_the_flag_that_a_refusal_names_lets_the_call_through(start_server):
    server = start_server("--max-memory", LIMIT, "--max-in-flight", "256MiB")
    buffer = server.client().create_buffer("b", capacity=100)
    with growing_at_most(server, 256 * MIB):
        assert len(buffer.extend({"x": np.zeros(2**21, np.uint8)})) == 2**21


@pytest.mark.parametrize("count", [2**24, 2**17, 100])
def test_a_batch_of_large_values_is_refused_before_they_are_read(server, count):
    buffer = server.client().create_buffer("b", capacity=4)
    ids = buffer.extend({"x": [bytes(MIB)] * 4})
    with growing_at_most(server, LIMIT):
        for read in (lambda: buffer.sample(count), lambda: buffer.get(np.resize(ids, count))):
            with pytest.raises(InvalidRequestError, match=r"--max-in-flight|the limit is"):
                read()
    assert (buffer.info().sampled, len(buffer.sample(8))) == (0, 8)


def test_learners_that_never_close_leave_a_bounded_number_of_replies(server):
    queues = [server.client().create_buffer(f"q{n}", kind="queue", capacity=4) for n in range(4)]
    with growing_at_most(server, LIMIT), httpx.Client(base_url=server.url) as http:
        for learner in range(40):
            queue = queues[learner % 4]
            queue.extend({"x": np.ones((4, MIB), np.uint8)})
            headers = {"replayhub-key": f"c{learner}:1", "content-type": "application/msgpack"}
            url = f"/v1/buffers/{queue.name}/sample"
            assert http.post(url, content=b"\x81\xa1n\x04", headers=headers).status_code == 200
    assert sum(queue.snapshot().file_bytes for queue in queues) < LIMIT // 4 + MIB


def test_a_learner_that_closes_frees_its_reply(server):
    queue = server.client().create_buffer("q", kind="queue", capacity=4)
    queue.extend({"x": np.ones((4, MIB), np.uint8)})
    with server.client() as learner:
        learner.buffer("q").sample(4)
        assert queue.snapshot().file_bytes > 4 * MIB
    assert queue.snapshot().file_bytes < MIB


def test_trees_of_many_small_arrays_fill_max_memory_and_no_more(server):
    client, tree = server.client(), {f"w{n}": np.zeros(2) for n in range(4096)}
    with growing_at_most(server, LIMIT + 8 * MIB), pytest.raises(MemoryLimitError):  # noqa: PT012
        for number in range(288):
            client.publish(f"tree{number}", tree)
    assert len(client.fetch("tree9").value) == 4096


def test_buffers_of_many_small_fields_fill_max_memory_and_no_more(server):
    client, item = server.client(), {f"x{n}": np.float32(0) for n in range(4096)}
    with growing_at_most(server, LIMIT), pytest.raises(MemoryLimitError):  # noqa: PT012
        for number in range(64):
            client.create_buffer(f"b{number}", capacity=1, durability="none").add(item)
    assert len(client.buffer("b9")) == 1


def test_many_buffers_keep_a_bounded_number_of_arrays_for_their_replies(server):
    client = server.client()
    buffers = [client.create_buffer(f"b{n}", capacity=1, durability="none") for n in range(40)]
    with growing_at_most(server, LIMIT // 2):
        for value, buffer in enumerate(buffers):
            buffer.add({"x": np.full(1000, value, np.uint8)})
            for count in range(200, 212):
                assert (buffer.sample(count)["x"] == value).all()


def test_large_calls_in_many_threads_reuse_each_others_memory(start_server, background):
    server = start_server("--max-memory", LIMIT, fresh=True)
    buffers = [server.client().create_buffer(f"b{n}", capacity=1) for n in range(12)]
    for buffer in buffers:
        buffer.add({"x": np.ones(MIB, np.uint8)})

    def learn(buffer):
        return sum(len(buffer.sample(16 + step)) for step in range(8))

    with growing_at_most(server, 3 * LIMIT // 2):
        assert {one.result() for one in [background(learn, one) for one in buffers]} == {156}


def test_the_memory_of_large_calls_goes_back_to_the_system(start_server):
    server = start_server()
    buffer = server.client().create_buffer("b", capacity=9)
    buffer.add({f"x{n}": np.ones(1000, np.uint8) for n in range(40)})
    before = server.memory
    for _ in range(3):
        buffer.sample(1400)
    until(lambda: server.memory - before < 16 * MIB)

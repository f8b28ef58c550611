import collections
import concurrent.futures
import contextlib
import gc
import itertools
import math
import signal
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

from harness import contents, numbered, until, waiting
from replayhub import (
    BufferNotFoundError,
    Field,
    InvalidRequestError,
    SchemaError,
    WaitTimeoutError,
)

pytestmark = pytest.mark.also_on_shards


def test_overwriting_an_array_after_add_does_not_change_what_is_stored(make):
    buffer = make()
    obs, block = np.zeros(3, np.float32), np.zeros((2, 3), np.float32)
    with buffer.writer(flush_interval=math.inf) as writer:
        for step in range(3):
            obs[:] = step
            writer.add({"x": obs})
        writer.extend({"x": block})
        obs[:] = block[:] = 99
    assert [row[0] for row in contents(buffer)] == [0, 1, 2, 0, 0]


def test_a_bad_item_never_costs_good_ones(make):
    buffer = make("prioritized")
    with buffer.writer(flush_interval=math.inf) as writer:
        writer.add({"x": 0}, 2.0)
        for item, priority in [
            ({"x": 0.5}, None),
            ({"y": 1}, None),
            ({"x": 1}, math.nan),
            ({"x": 1}, -1.0),
            ({"x": 1}, 1e308),
            ({"x": 1}, [1, 2]),
        ]:
            with pytest.raises(InvalidRequestError):
                writer.add(item, priority)
        with pytest.raises(SchemaError):
            writer.extend({"x": [7, 7.5]})
        writer.add({"x": 1})
    assert contents(buffer) == [0, 1]


def test_items_keep_their_order_and_priorities_across_batches(make):
    buffer = make("prioritized", initial_priority=0.5)
    with buffer.writer(batch_size=4) as writer:
        writer.add({"x": 0}, 3)
        writer.add({"x": 1})
        writer.extend(numbered(2, 13), np.arange(2, 13))
        writer.extend(numbered(13, 13))
        writer.extend(numbered(13, 15))
        writer.add({"x": 15}, np.float32(0))
    batch = buffer.get(buffer.ids())
    assert batch["x"].tolist() == list(range(16))
    assert batch.priorities.tolist() == [3, 0.5, *range(2, 13), 0.5, 0.5, 0]


def test_it_sends_by_count_by_bytes_and_by_time(make):
    by_count, by_bytes, by_time = make(), make(), make()
    with (
        by_count.writer(batch_size=3, flush_interval=math.inf) as counting,
        by_bytes.writer(flush_interval=math.inf) as weighing,
        by_time.writer(flush_interval=0.01) as timing,
    ):
        counting.extend(numbered(0, 7))
        weighing.extend({"x": np.zeros((4, 3 << 20), np.uint8)})
        timing.add({"x": 0})
        until(lambda: (len(by_count), len(by_bytes), len(by_time)) == (6, 3, 1))
        counting.flush()
        assert len(by_count) == 7


def test_threads_can_share_a_writer(make, background):
    buffer = make(capacity=4000)
    with buffer.writer(batch_size=16) as writer:

        def act(start):
            for x in range(start, start + 1000):
                writer.add({"x": x, "twin": -x})

        for done in [background(act, start) for start in range(0, 4000, 1000)]:
            done.result()
    batch = buffer.get(buffer.ids())
    assert sorted(batch["x"]) == list(range(4000))
    assert (batch["twin"] == -batch["x"]).all()


def test_a_failed_send_is_raised_by_the_next_call_and_its_items_are_kept(client):
    buffer = client.create_buffer("b", capacity=10)
    with buffer.writer(flush_interval=math.inf) as writer:
        writer.extend(numbered(0, 3))
        client.delete_buffer("b")
        with pytest.raises(BufferNotFoundError, match="the writer holds 3 items"):
            writer.flush()
        client.create_buffer("b", capacity=10)
    assert contents(buffer) == [0, 1, 2]


def test_items_that_no_retry_could_store_are_dropped_and_counted(client):
    buffer = client.create_buffer("b", capacity=10)
    with buffer.writer(flush_interval=math.inf) as writer:
        writer.extend(numbered(0, 3))
        client.delete_buffer("b")
        client.create_buffer("b", capacity=10, schema={"y": Field("int8")})
        with pytest.raises(SchemaError, match="the writer dropped those 3 items"):
            writer.flush()


@pytest.mark.one_server("its messages count one server's items")
def test_with_a_full_queue_and_no_learner_the_backlog_is_bounded(make):
    buffer = make("queue", 10)
    writer = buffer.writer(batch_size=5, flush_interval=math.inf, timeout=0.2)
    writer.extend(numbered(0, 10))
    writer.flush(timeout=20)
    writer.extend(numbered(10, 50))
    gc.collect()
    files = psutil.Process().num_fds()
    for _ in range(5):
        with pytest.raises(WaitTimeoutError, match=r"holds 40 items: no room.*holds 10 of 10"):
            writer.add({"x": -1})
    assert psutil.Process().num_fds() <= files
    assert buffer.sample(10)["x"].tolist() == list(range(10))
    until(lambda: len(buffer) == 10)
    with pytest.raises(WaitTimeoutError, match="gave those 30 up"):
        writer.close()
    until(lambda: not buffer.info().waiting)
    assert contents(buffer) == list(range(10, 20))


def test_a_closed_writer_refuses_items(make):
    for used in (False, True):
        with make().writer() as writer:
            if used:
                writer.add({"x": 1})
        writer.close()
        with pytest.raises(InvalidRequestError, match="is closed"):
            writer.add({"x": 1})


def test_a_dropped_writer_sends_its_items_and_ends_its_thread(make):
    buffer = make()
    buffer.writer(flush_interval=math.inf).add({"x": 1})
    until(lambda: contents(buffer) == [1])
    until(lambda: not any(thread.name.endswith(buffer.name) for thread in threading.enumerate()))


def test_closing_the_client_flushes_its_writers(make, shared_server):
    buffer = make()
    with shared_server.client() as other:
        writer = other.buffer(buffer.name).writer(flush_interval=math.inf)
        writer.add({"x": 1})
    assert contents(buffer) == [1]


def test_an_error_in_the_body_still_flushes_and_is_not_masked(make):
    buffer = make()
    with pytest.raises(ZeroDivisionError), buffer.writer(flush_interval=math.inf) as writer:  # noqa: PT012
        writer.add({"x": 1})
        raise ZeroDivisionError
    assert contents(buffer) == [1]


@pytest.mark.one_server("its capacity is below the number of shards")
def test_an_actor_that_keeps_writing_to_a_full_queue_holds_no_more_memory(make):
    item = {"x": np.ones(1 << 20, np.uint8)}
    writer = make("queue", 1).writer(batch_size=1, timeout=0)
    tracemalloc.start()
    try:
        for _ in range(300):
            with contextlib.suppress(WaitTimeoutError):
                writer.add(item)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 << 20
    with pytest.raises(WaitTimeoutError, match="it closed, and gave"):
        writer.close()


def test_an_item_added_during_close_is_stored_or_refused_but_never_lost(make, background):
    buffer = make(capacity=10**6)
    writer, taken = buffer.writer(), []

    def act():
        with pytest.raises(InvalidRequestError, match="is closed"):  # noqa: PT012
            for x in itertools.count():
                writer.add({"x": x})
                taken.append(x)

    actor = background(act)
    until(lambda: len(taken) > 3000)
    writer.close()
    actor.result()
    assert contents(buffer) == taken


@pytest.mark.one_server("its capacity is below the number of shards")
def test_close_goes_on_past_a_refused_batch(make, background):
    queue = make("queue", 2)
    writer = queue.writer(batch_size=2)
    writer.extend(numbered(0, 8), [1, 1, 1, 1, 1e20, 1, 1, 1])
    waiting(queue)
    queue.configure(alpha=20)
    closing = background(writer.close)
    assert [queue.sample(2)["x"].tolist() for _ in range(3)] == [[0, 1], [2, 3], [6, 7]]
    with pytest.raises(InvalidRequestError, match="dropped those 2 items"):
        closing.result()


def test_a_huge_priority_is_checked_by_the_current_alpha_and_any_true_byte_is_true(make):
    buffer = make("prioritized")
    with buffer.writer() as writer:
        writer.add({"x": np.array([255, 0], np.uint8).view(bool)}, 1e200)
        writer.flush()
        buffer.update_priorities(buffer.ids(), [1])
        buffer.configure(alpha=2)
        with pytest.raises(InvalidRequestError, match="too large"):
            writer.add({"x": [True, True]}, 1e200)
    assert contents(buffer) == [[True, False]]


@pytest.mark.one_server("its capacity is below the number of shards")
def test_a_closing_client_waits_while_items_move_and_raises_when_they_stop(
    make, shared_server, background
):
    queue = make("queue", 1)
    hasty = shared_server.client(timeout=1)
    writer = hasty.buffer(queue.name).writer()
    writer.extend(numbered(0, 10))
    closing = background(hasty.close)
    for _ in range(5):
        # Longer than the client's timeout in all, but never at a stretch.
        assert not concurrent.futures.wait([closing], timeout=0.3).done
        queue.sample(1)
    with pytest.raises(WaitTimeoutError, match="gave those 4 up"):
        closing.result()


def test_a_long_backlog_keeps_order_priorities_and_ends_around_a_ring(make):
    buffer, count = make("prioritized", 200_001, initial_priority=0.5), 1024
    with buffer.writer() as writer:
        for call in range(300):
            x = np.arange(call * count, (call + 1) * count)
            items = {"x": x, "wide": np.repeat(x, 16).reshape(-1, 16), "truncated": x < 0}
            writer.extend(items, x if call % 7 == 0 else None)
            if call % 5 == 0:
                writer.end_episode()
    batch = buffer.get(buffer.ids()[-100_000:])
    x = batch["x"]
    assert np.array_equal(x, np.arange(300 * count)[-100_000:])
    assert (batch["wide"] == x[:, None]).all()
    assert np.array_equal(batch.priorities, np.where(x // count % 7 == 0, x, 0.5))
    assert np.array_equal(batch["truncated"], x % (5 * count) == count - 1)


@pytest.mark.one_server("it stops its server")
@pytest.mark.parametrize(
    ("kind", "item_bytes", "batches"),
    [("uniform", 8, 72), ("uniform", 1024, 12), ("uniform", 8000, 8), ("queue", 8, 8)],
)
def test_the_backlog_is_longer_for_small_items_only(server, kind, item_bytes, batches):
    items = {"x": np.zeros((1024, item_bytes), np.uint8)}
    with server.client() as client:
        buffer = client.create_buffer("b", kind=kind, capacity=10**5 if item_bytes == 8 else 10)
        writer = buffer.writer(timeout=0)
        writer.extend(items)
        writer.flush(timeout=20)
        server.process.send_signal(signal.SIGSTOP)
        try:
            for _ in range(batches):
                writer.extend(items)
            with pytest.raises(WaitTimeoutError, match=f"holds {batches * 1024:,} items"):
                writer.extend(items)
        finally:
            server.process.send_signal(signal.SIGCONT)
        writer.close(timeout=20)
        assert buffer.info().inserted == (batches + 1) * 1024


def test_keys_that_look_like_code_are_keys(make):
    buffer, keys = make(), ["']; raise SystemExit #", "{steps}", '"\\', "item", "c3"]
    with buffer.writer() as writer:
        for step in range(2):
            writer.add({key: ({key: step + n},) for n, key in enumerate(keys)})
    batch = buffer.get(buffer.ids())
    assert [batch[key][0][key].tolist() for key in keys] == [[n, n + 1] for n in range(5)]


def test_a_mapping_in_place_of_an_array_is_refused_and_not_read_as_its_keys(make):
    buffer = make(schema={"x": Field("float32", (2,))})
    with buffer.writer() as writer, pytest.raises(SchemaError, match="key 0 in field 'x'"):
        writer.add({"x": collections.UserDict({0: 5.5, 1: 6.5})})
    assert len(buffer) == 0


def block(start, stop, **other):
    x = np.arange(start, stop)
    return {"x": x, "obs": {"pair": (x % 2 == 0, np.outer(x, [1.0, 2.0]))}} | other


def test_later_blocks_are_copied_and_converted_as_the_first_is(make):
    buffer = make("prioritized", 300)
    strided = {"x": np.arange(20, 30).repeat(2)[::2]}
    strided["obs"] = {"pair": (strided["x"] % 2 == 0, np.outer([1.0, 2.0], strided["x"]).T)}
    blocks = [block(0, 10), block(10, 20), strided, block(30, 30)]
    blocks += [block(30, 40, x=np.arange(30, 40, dtype=np.int8)), block(40, 50, x=range(40, 50))]
    with buffer.writer(batch_size=7) as writer:
        for items in blocks:
            writer.extend(items, np.add(items["x"], 1.0))
            items["obs"]["pair"][1][:] = -1
    stored, expected = buffer.get(buffer.ids()), block(0, 50)
    assert stored["x"].tolist() == (stored.priorities - 1).tolist() == list(range(50))
    assert all(map(np.array_equal, stored["obs"]["pair"], expected["obs"]["pair"]))


@pytest.mark.parametrize(
    ("items", "priorities", "message"),
    [
        (block(0, 3, x=np.arange(2)), None, "has 3 rows, but field 'x' has 2"),
        (block(0, 3, x=np.zeros((3, 1, 2), np.int64)), None, "field 'x' has shape"),
        (block(0, 3, x=np.array(1)), None, "is a scalar"),
        (block(0, 3, x=np.full(3, 0.5)), None, r"value 0\.5"),
        (block(0, 3, x=np.ma.arange(3)), None, "mask would be lost"),
        (block(0, 3, y=np.arange(3)), None, "'y'"),
        ({"x": np.arange(3), "y": np.arange(3)}, None, "'y'"),
        (block(0, 3), np.ones(2), "one value per item"),
        (block(0, 3), np.array([1, math.nan, 1]), "priority 1 is nan"),
    ],
)
def test_a_later_block_is_checked_as_the_first_is(make, items, priorities, message):
    buffer = make()
    with buffer.writer() as writer:
        writer.extend(block(0, 3))
        with pytest.raises(InvalidRequestError, match=message):
            writer.extend(items, priorities)
    assert contents(buffer) == [0, 1, 2]

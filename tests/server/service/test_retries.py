"""Lost and late replies, through a proxy in front of a real server."""

import math

import pytest

import replayhub
from harness import contents, numbered, until, waiting
from replayhub import ServerUnavailableError


@pytest.fixture
def proxy(start_proxy, shared_server):
    return start_proxy(shared_server)


@pytest.fixture
def flaky(proxy, client):
    with replayhub.Client(proxy.url, timeout=4) as flaky:
        yield flaky


@pytest.mark.parametrize("fault", ["drop", "swallow", "delay"])
def test_a_store_whose_reply_is_lost_takes_effect_once(flaky, proxy, fault):
    buffer = flaky.create_buffer("b", capacity=100)
    getattr(proxy, fault)(b"/store")
    ids = buffer.extend(numbered(0, 10))
    assert (proxy.faults, len(buffer), buffer.ids().tolist()) == (1, 10, ids.tolist())
    proxy.release.set()
    assert buffer.add({"x": 10}) == buffer.ids()[-1] != ids[-1]


def test_a_queue_sample_whose_reply_is_lost_gets_the_same_batch(flaky, proxy):
    queue = flaky.create_buffer("q", kind="queue", capacity=100)
    queue.extend(numbered(0, 6))
    proxy.drop(b"/sample")
    assert queue.sample(2)["x"].tolist() == [0, 1]
    proxy.drop(b"/sample")
    with queue.batches(2) as batches:
        assert next(batches)["x"].tolist() == [2, 3]
    assert (proxy.faults, contents(queue)) == (2, [4, 5])


def test_a_retried_update_does_not_undo_a_later_one(flaky, proxy, client):
    buffer = flaky.create_buffer("b", capacity=100)
    ids = buffer.extend(numbered(0, 1))
    direct = client.buffer("b")
    proxy.drop(b"/update-priorities", then=lambda: direct.update_priorities(ids, [7]))
    assert buffer.update_priorities(ids, [2]).applied == 1
    proxy.drop(b"/update", then=lambda: direct.update(ids, {"x": [7]}))
    assert buffer.update(ids, {"x": [2]}).applied == 1
    assert (buffer.get(ids).priorities.tolist(), contents(buffer)) == ([7], [7])
    with buffer.batches(1, prefetch=0) as batches:
        batches.update_priorities(ids, [3])
        proxy.drop(b"/sample", then=lambda: direct.update_priorities(ids, [8]))
        assert next(batches).priorities.tolist() == [8]
    proxy.drop(b"/delete")
    assert buffer.delete(ids).applied == 1
    assert proxy.faults == 4


def test_retried_management_calls_take_effect_once(flaky, proxy, client):
    proxy.drop(b"PUT ")
    buffer = flaky.create_buffer("b", capacity=100)
    direct = client.buffer("b")
    proxy.drop(b"/snapshot")
    assert [buffer.snapshot()] == buffer.snapshots()
    proxy.drop(b"/restore", then=lambda: direct.add({"x": 1}))
    buffer.restore()
    assert contents(buffer) == [1]
    proxy.drop(b"/clear", then=lambda: direct.add({"x": 2}))
    buffer.clear()
    assert contents(buffer) == [2]
    proxy.drop(b"DELETE ", then=lambda: client.create_buffer("b", capacity=5))
    flaky.delete_buffer("b")
    assert direct.info().capacity == 5
    proxy.drop(b"/publish", then=lambda: client.publish("once", {"w": 2}))
    assert flaky.publish("once", {"w": 1}) < client.fetch("once").version
    assert proxy.faults == 6


def test_a_writer_loses_and_repeats_nothing_when_replies_are_lost(client, proxy, background):
    # One request may meet all the faults in a row, and its pauses then add up.
    patient = replayhub.Client(proxy.url, timeout=90)
    queue = patient.create_buffer("q", kind="queue", capacity=10)
    for _ in range(20):
        proxy.drop(b"/store")
        proxy.drop(b"/sample")
    learner = background(lambda: [x for _ in range(100) for x in queue.sample(3)["x"]])
    with queue.writer(batch_size=7) as writer:
        writer.extend(numbered(0, 300))
    assert (learner.result(), proxy.faults) == (list(range(300)), 40)


@pytest.mark.parametrize(("durability", "stop"), [("journal", "crash"), ("snapshot", "restart")])
def test_a_retry_takes_effect_once_across_a_restart(server, start_proxy, durability, stop):
    proxy = start_proxy(server)
    client = replayhub.Client(proxy.url)
    queue = client.create_buffer("q", kind="queue", capacity=100, durability=durability)
    proxy.drop(b"/store", then=getattr(server, stop))
    ids = queue.extend({**numbered(0, 10), "padding": [[0] * 100] * 10})
    assert queue.ids().tolist() == ids.tolist()
    proxy.drop(b"/sample", then=getattr(server, stop))
    assert queue.sample(4)["x"].tolist() == [0, 1, 2, 3]
    assert (proxy.faults, contents(queue)) == (2, [4, 5, 6, 7, 8, 9])


def test_a_restore_or_delete_retried_across_a_crash_spares_what_came_after(server, start_proxy):
    proxy, direct = start_proxy(server), server.client()
    client = replayhub.Client(proxy.url)
    buffer = client.create_buffer("b", capacity=10, durability="journal")
    buffer.add({"x": 0})
    buffer.snapshot()

    def store_and_crash():
        direct.create_buffer("b", capacity=10, durability="journal", exist_ok=True).add({"x": 1})
        server.crash()

    proxy.drop(b"/restore", then=store_and_crash)
    buffer.restore()
    assert contents(buffer) == [0, 1]
    proxy.drop(b"DELETE ", then=store_and_crash)
    client.delete_buffer("b")
    assert (contents(buffer), proxy.faults) == ([1], 2)


def test_writers_and_learners_ride_out_restarts(server, background, caplog):
    client = server.client()
    queue = client.create_buffer("q", kind="queue", capacity=50, durability="journal")
    seen = []

    def learn():
        with queue.batches(10) as batches:
            while len(seen) < 3000:
                seen.extend(next(batches)["x"])

    learner = background(learn)
    with queue.writer(batch_size=16) as writer:
        for start, stop in [(0, server.crash), (1000, server.restart), (2000, lambda: None)]:
            writer.extend(numbered(start, start + 1000))
            until(lambda: len(seen) > start + 100)  # noqa: B023
            stop()
    learner.result()
    assert seen == list(range(3000))
    assert "may have lost" not in caplog.text


def test_an_outage_beyond_the_timeout_is_raised_and_nothing_is_lost(server, background):
    client = server.client(timeout=0.3)
    queue = client.create_buffer("q", kind="queue", capacity=50)
    keeps, quits = queue.writer(flush_interval=math.inf), queue.writer(flush_interval=math.inf)
    keeps.extend(numbered(0, 5))
    quits.extend(numbered(5, 12))
    batches = queue.batches(5)
    pending = background(next, batches)
    waiting(queue)
    server.kill()
    with pytest.raises(ServerUnavailableError, match=server.url):
        pending.result()
    with pytest.raises(ServerUnavailableError, match="the writer holds 5 items"):
        keeps.flush()
    with pytest.raises(ServerUnavailableError, match="holds 7 items; it closed, and gave those 7"):
        quits.close()
    server.start()
    keeps.close()
    assert next(batches)["x"].tolist() == [0, 1, 2, 3, 4]
    assert len(queue) == 0


def test_the_sdk_warns_once_when_a_restart_lost_what_was_acknowledged(server, caplog):
    client = server.client()
    saved, unsaved = (client.create_buffer(name, capacity=10) for name in ("saved", "unsaved"))
    for buffer in (saved, unsaved):
        buffer.add({"x": 0})
        buffer.snapshot()
    unsaved.add({"x": 1})
    version = client.publish("w", 1)
    server.crash()
    for buffer in (saved, unsaved) * 2:
        assert contents(buffer) == [0]
    warnings = [message for message in caplog.messages if "may have lost" in message]
    assert ["'unsaved'" in message for message in warnings] == [True]
    assert client.publish("w", 2) > version

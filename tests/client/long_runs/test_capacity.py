"""`configure(capacity=)`."""

import threading

import numpy as np
import pytest

import replayhub
from crash_workloads import FRAMES, SCHEMA, as_sent, columns_of
from harness import chains, contents, numbered, steps, until, waiting
from replayhub import ConflictError, Field, InvalidRequestError, MemoryLimitError
from replayhub.protocol.limits import SERIAL_BITS

pytestmark = pytest.mark.also_on_shards
one_server = pytest.mark.one_server("each shard evicts, and fills up, by itself")
MODES = ["none", "snapshot", "journal"]


def test_a_full_buffer_grows_and_keeps_its_items(make):
    buffer = make("prioritized", 30)
    buffer.extend(numbered(0, 45), np.arange(45) + 1.0)
    buffer.sample(20)
    before = buffer.get(buffer.ids())
    buffer.configure(capacity=60)
    after, info = buffer.get(buffer.ids()), buffer.info()
    for name in ("ids", "priorities", "times_sampled"):
        assert getattr(after, name).tolist() == getattr(before, name).tolist()
    assert after["x"].tolist() == before["x"].tolist()
    assert (info.capacity, info.config["capacity"], info.problems) == (60, 60, [])
    batch = buffer.sample(50)
    assert batch.probabilities == pytest.approx((batch["x"] + 1) / before.priorities.sum())
    buffer.extend(numbered(45, 75))
    assert (len(buffer), buffer.info().evicted) == (60, 15)


def test_a_buffer_shrinks_to_the_new_capacity(make):
    buffer = make(capacity=30)
    buffer.extend(numbered(0, 30))
    buffer.configure(capacity=10, min_size=10)
    assert (len(buffer), buffer.info().evicted, buffer.info().capacity) == (10, 20, 10)
    assert set(buffer.sample(500)["x"].tolist()) == set(contents(buffer))


@one_server
@pytest.mark.parametrize(
    ("eviction", "left"), [("oldest", [11, 12, 13, 14]), ("lowest_priority", [8, 9, 10, 14])]
)
def test_shrinking_and_later_stores_evict_by_the_buffers_rule(make, eviction, left):
    buffer = make(capacity=10, eviction=eviction)
    buffer.extend(numbered(0, 14), [1] * 8 + [5, 6, 7, 2, 3, 4])
    buffer.configure(capacity=4)
    buffer.add({"x": 14}, 9)
    assert contents(buffer) == left


@one_server
@pytest.mark.parametrize("eviction", ["random", "reservoir"])
def test_a_random_rule_keeps_old_and_new_items_alike(make, eviction):
    buffer = make(capacity=4000, eviction=eviction)
    buffer.extend(numbered(0, 4000))
    buffer.configure(capacity=1000)
    assert np.bincount(np.array(contents(buffer)) // 1000) == pytest.approx([250] * 4, abs=50)


@one_server
def test_episodes_stay_linked_and_a_writer_goes_on_in_its_own(make):
    buffer = make(capacity=7)
    with buffer.writer() as writer:
        writer.extend(steps(0, 4, "terminated"))
        writer.extend(steps(4, 7, "terminated"))
        writer.extend(steps(7, 9))
        writer.flush()
        assert chains(buffer, sequence_length=2) == [[2, 3], [4, 5], [5, 6], [7, 8]]
        buffer.configure(capacity=20)
        writer.extend(steps(9, 10, "truncated"))
    assert chains(buffer, sequence_length=3) == [[4, 5, 6], [7, 8, 9]]
    assert buffer.info().recent_lengths == [4, 3, 3]
    buffer.configure(capacity=5)
    assert chains(buffer, sequence_length=2) == [[5, 6], [7, 8], [8, 9]]
    assert [episode["x"].tolist() for episode in buffer.episodes()] == [[7, 8, 9]]


def test_frames_and_text_stay_with_their_items(make):
    buffer = make(capacity=90, schema=SCHEMA, frames=FRAMES)
    buffer.extend(as_sent(columns_of(np.arange(150))))
    for capacity in (120, 30):
        stored = buffer.info().stored_bytes
        buffer.configure(capacity=capacity)
        rows = buffer.get(buffer.ids())
        for name, column in columns_of(rows["number"]).items():
            np.testing.assert_array_equal(rows[name], column)
    assert buffer.info().stored_bytes < stored


def test_a_queue_refuses_to_lose_items(make):
    queue = make("queue", 30)
    with queue.writer(batch_size=10) as writer:
        writer.extend(numbered(0, 30))
    with pytest.raises(ConflictError, match="evicts nothing, so it cannot shrink"):
        queue.configure(capacity=29, min_size=2)
    info = queue.info()
    assert (info.size, info.capacity, info.config["min_size"], info.problems) == (30, 30, 1, [])
    queue.sample(28)
    queue.configure(capacity=6)
    assert sorted(queue.sample(2)["x"].tolist()) == [28, 29]


@one_server
def test_growing_lets_a_waiting_store_in(make, background):
    queue = make("queue", 4)
    queue.extend(numbered(0, 4))
    store = background(queue.extend, numbered(4, 6))
    waiting(queue)
    queue.configure(capacity=6)
    store.result(10)
    assert queue.sample(6)["x"].tolist() == list(range(6))


@one_server
def test_groups_leases_and_steps_go_on(make):
    schema = {"key": Field("str"), "x": Field("int64"), "reward": Field("float32", late=True)}
    queue = make("queue", 20, group_by="key", group_size=2, schema=schema)
    queue.extend({"key": list("zzaabb"), "x": np.arange(6), "reward": np.ones(6)})
    queue.extend({"key": list("ccd"), "x": [6, 7, 8]})
    queue.sample(1)
    step, lease = queue.take_step(0, 1), queue.take(1)
    with pytest.raises(ConflictError, match="7 items, with 1 more slot reserved"):
        queue.configure(capacity=7)
    queue.configure(capacity=8)
    assert queue.take_step(0, 1).ids.tolist() == step.ids.tolist()
    lease.ack()
    queue.add({"key": "d", "x": 9})
    with queue.take(4, missing="reward") as batch:
        queue.update(batch.ids, {"reward": np.ones(4)})
    assert queue.sample(2)["x"].tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "'capacity' is 0"),
        ({"capacity": None}, "'capacity' is None"),
        ({"capacity": 2**31}, "'capacity' is 2147483648"),
        ({"capacity": 4}, "min_size=5 is above capacity=4"),
    ],
)
def test_a_bad_capacity_changes_nothing(make, options, message):
    buffer = make(capacity=9, min_size=5)
    buffer.extend(numbered(0, 9))
    with pytest.raises(InvalidRequestError, match=message):
        buffer.configure(**options)
    assert (len(buffer), buffer.info().capacity) == (9, 9)


def test_exist_ok_takes_the_first_capacity_and_the_current_one(make, client):
    buffer = make(capacity=9)
    buffer.configure(capacity=18)
    for capacity in (9, 18):
        opened = client.create_buffer(buffer.name, capacity=capacity, exist_ok=True)
        assert opened.info().capacity == 18
    with pytest.raises(ConflictError, match="capacity=9, not 10"):
        client.create_buffer(buffer.name, capacity=10, exist_ok=True)


def test_writers_and_learners_go_on_meanwhile(make, background):
    buffer, stop = make("prioritized", 600, min_size=30), threading.Event()

    def write(first):
        with buffer.writer(batch_size=16) as writer:
            while not stop.is_set():
                writer.extend(steps(first, first + 10, "terminated"))
                first += 10

    def learn():
        with buffer.batches(16, sequence_length=3) as batches:
            while not stop.is_set():
                batch = next(batches)
                assert (np.diff(batch["x"]) == 1).all()
                assert (batch["next_x"] == batch["x"] + 1).all()
                batches.update_priorities(batch.ids, np.ones(16))

    running = [background(write, 0), background(write, 10**9), background(learn)]
    try:
        for capacity in (2000, 300, 900, 150, 3000):
            sampled = buffer.info().sampled
            until(lambda: buffer.info().sampled > sampled + 200)  # noqa: B023
            buffer.configure(capacity=capacity)
            assert len(buffer) <= capacity
    finally:
        stop.set()
    for job in running:
        job.result(30)
    info = buffer.info()
    assert info.inserted == info.size + info.evicted


def test_a_snapshot_is_restored_into_the_capacity_that_the_buffer_has_now(make):
    buffer = make(capacity=30)
    buffer.extend(numbered(0, 30))
    buffer.snapshot("full")
    for capacity, size in ((60, 30), (12, 12), (30, 30)):
        buffer.configure(capacity=capacity)
        buffer.restore("full")
        assert (buffer.info().capacity, len(buffer)) == (capacity, size)
        buffer.extend(numbered(100, 300))
        assert len(buffer) == capacity


def test_a_queue_is_not_restored_into_too_little_room(make):
    queue = make("queue", 30)
    with queue.writer(batch_size=10) as writer:
        writer.extend(numbered(0, 30))
    queue.snapshot("full")
    queue.sample(29)
    queue.configure(capacity=6)
    with pytest.raises(ConflictError, match="has since shrunk"):
        queue.restore("full")
    assert len(queue) == 1


@pytest.mark.parametrize("durability", MODES)
def test_the_capacity_outlives_a_crash(server, durability):
    buffer = server.client().create_buffer("b", capacity=10, durability=durability)
    buffer.extend(numbered(0, 10))
    buffer.snapshot("ten")
    for capacity in (20, 4, 6):
        buffer.configure(capacity=capacity)
    buffer.extend(numbered(10, 12))
    for _ in range(2):
        server.crash()
        assert contents(buffer) == list(range(6, 12) if durability == "journal" else range(4, 10))
        assert (buffer.info().capacity, buffer.info().problems) == (6, [])
    buffer.restore("ten")
    buffer.add({"x": 20})
    server.crash()
    assert contents(buffer)[-2:] == ([9, 20] if durability == "journal" else [8, 9])


def test_a_journal_without_a_snapshot_starts_at_the_first_capacity(server):
    buffer = server.client().create_buffer("b", capacity=10, durability="journal")
    buffer.extend(numbered(0, 10))
    buffer.configure(capacity=3)
    server.crash()
    assert (contents(buffer), buffer.info().problems) == ([7, 8, 9], [])


def test_a_crash_takes_back_a_shrinking_that_would_lose_a_queues_items(server):
    queue = server.client().create_buffer("q", kind="queue", capacity=10)
    queue.extend(numbered(0, 10))
    queue.snapshot()
    queue.sample(9)
    queue.configure(capacity=2)
    server.crash()
    assert (len(queue), queue.info().capacity) == (10, 10)
    assert "its capacity is 10 again" in queue.info().problems[0]
    queue.configure(capacity=20)
    assert queue.info().problems == []


def test_a_queue_keeps_all_restored_items_where_only_loading_shows_that_they_do_not_fit(server):
    queue = server.client().create_buffer(
        "q", kind="queue", capacity=40, max_bytes=400, group_by="x", group_size=4
    )
    queue.extend(numbered(0, 3))
    queue.snapshot("three open groups")
    queue.clear()
    queue.configure(capacity=8)
    queue.add_field("wide", Field("uint8", (200,)), 1)
    queue.restore("three open groups")
    info = queue.info()
    assert (contents(queue), info.capacity, info.stored_bytes) == ([0, 1, 2], 40, 3 * 208)
    assert "its capacity is 40 again" in info.problems[0]


def test_a_client_that_knew_a_smaller_capacity_uses_all_of_the_new_room(make, client):
    buffer = make(capacity=30)
    buffer.extend(numbered(0, 30))
    with replayhub.Client(client.url) as other:
        other.buffer(buffer.name).configure(capacity=600)
    buffer.extend(numbered(30, 600))
    assert sorted(contents(buffer)) == list(range(600))


def test_a_running_writer_uses_the_new_room_before_it_evicts(make):
    buffer = make(capacity=30)
    with buffer.writer(batch_size=5) as writer:
        for start in range(0, 580, 5):
            if start == 30:
                buffer.configure(capacity=600)
            writer.extend(numbered(start, start + 5))
            writer.flush()
    assert sorted(contents(buffer)) == list(range(580))


def test_a_buffer_grows_and_shrinks_within_the_memory_limit(start_server):
    server = start_server("--max-memory", "300MiB")
    buffer = server.client().create_buffer("b", capacity=4000)
    for first in range(0, 5000, 100):
        x = np.arange(first, first + 100)
        buffer.extend({"x": x, "image": np.repeat(x.astype(np.uint16)[:, None], 1 << 15, 1)})
    with pytest.raises(MemoryLimitError, match="full with 5,000 items"):
        buffer.configure(capacity=5000)
    full, peak, done = server.memory, [0], threading.Event()

    def watch():
        while not done.wait(0.001):
            peak[0] = max(peak[0], server.memory)

    threading.Thread(target=watch).start()
    try:
        buffer.configure(capacity=4500)
        buffer.configure(capacity=1000)
    finally:
        done.set()
    assert peak[0] < full + (40 << 20)
    assert server.memory < full - (150 << 20)
    rows = buffer.get(buffer.ids()[::50])
    assert (rows["image"] == np.arange(4000, 5000, 50)[:, None]).all()
    server.client().create_buffer("c", capacity=3000, schema={"image": Field("uint16", 1 << 15)})


def test_a_shard_that_refuses_leaves_the_others_as_they_were(start_server):
    urls = [start_server("--max-memory", limit).url for limit in ("1GiB", "10MiB")]
    buffer = replayhub.Client(urls).create_buffer("b", capacity=10)
    buffer.extend(numbered(0, 10))
    with pytest.raises(MemoryLimitError, match=urls[1]):
        buffer.configure(capacity=10**6)
    assert (len(buffer), buffer.info().capacity, buffer.info().problems) == (10, 10, [])


def test_no_shard_evicts_if_another_refuses_an_option_that_came_with_the_capacity(shared_shards):
    client = replayhub.Client([shard.url for shard in shared_shards])
    buffer = client.create_buffer("refused-alpha", kind="prioritized", capacity=30, alpha=0.1)
    ids = buffer.extend(numbered(0, 30))
    buffer.update_priorities(ids[:1], [1e300])
    with pytest.raises(InvalidRequestError, match="alpha"):
        buffer.configure(capacity=6, alpha=1)
    assert (len(buffer), buffer.info().capacity, buffer.info().config["alpha"]) == (30, 30, 0.1)
    with pytest.raises(InvalidRequestError, match="capacity"):
        buffer.configure(capacity=-1, alpha=0.2)
    assert buffer.info().config["alpha"] == 0.1
    client.delete_buffer(buffer.name)


def test_no_shard_is_restored_if_another_has_too_little_room(shared_shards):
    client = replayhub.Client([shard.url for shard in shared_shards])
    queue = client.create_buffer("refused-restore", kind="queue", capacity=30)
    for x in range(30):
        queue.add({"x": x})
    # Now one shard fits two slots, and the others do not.
    ids = queue.ids()
    queue.delete(ids[ids >> SERIAL_BITS == ids[0] >> SERIAL_BITS][1:])
    queue.snapshot("uneven")
    queue.clear()
    queue.configure(capacity=6)
    for x in range(100, 106):
        queue.add({"x": x})
    with pytest.raises(ConflictError, match="has since shrunk"):
        queue.restore("uneven")
    assert sorted(contents(queue)) == list(range(100, 106))
    client.delete_buffer(queue.name)


def test_a_config_file_grows_a_buffer_and_never_shrinks_it(start_server, tmp_path):
    file = tmp_path / "buffers.toml"
    file.write_text("[buffers.b]\ncapacity = 5\ndurability = 'journal'\n[buffers.c]\ncapacity = 1")
    server = start_server("--config", file, "--max-memory", "1GiB")
    buffer = server.client().buffer("b")
    buffer.extend(numbered(0, 5))
    file.write_text("[buffers.b]\ncapacity = 8")
    server.restart()
    assert (buffer.info().capacity, len(buffer)) == (8, 5)
    assert server.stop() == 0
    file.write_text("[buffers.b]\ncapacity = 5")
    server.launch()
    assert server.process.wait(60) == 1
    assert "[buffers.b]: capacity is 5, but buffer 'b' has a capacity of 8" in server.log
    # A start that fails takes back the growth of the buffers that came before the mistake.
    file.write_text("[buffers.b]\ncapacity = 9\n[buffers.c]\ncapacity = 1e9")
    server.launch()
    assert server.process.wait(60) == 1
    assert "configured capacity=9" in server.log
    server.flags = []
    server.start()
    assert (buffer.info().capacity, len(buffer)) == (8, 5)

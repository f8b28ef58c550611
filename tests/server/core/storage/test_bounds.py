"""`max_bytes`, `--max-memory`, and the reuse of space."""

import numpy as np
import pytest
from scipy import stats

from harness import contents, numbered, waiting
from replayhub import ConflictError, Field, InvalidRequestError, MemoryLimitError, WaitTimeoutError

pytestmark = pytest.mark.also_on_shards

SCHEMA = {"blob": Field("bytes")}


def blobs(*sizes):
    return {"blob": [bytes(size) for size in sizes]}


def sizes(buffer):
    return list(map(len, buffer.get(buffer.ids())["blob"]))


@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_max_bytes_evicts_as_many_items_as_it_takes(make):
    buffer = make(max_bytes=100)
    buffer.extend(blobs(10, 20, 30, 40))
    assert sizes(buffer) == [10, 20, 30, 40]
    buffer.extend(blobs(25))
    assert sizes(buffer) == [30, 40, 25]
    buffer.extend(blobs(90, 60, 1, 2))
    assert sizes(buffer) == [60, 1, 2]
    info = buffer.info()
    assert (info.evicted, info.stored_bytes, info.raw_bytes) == (6, 63, 63)


@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_max_bytes_bounds_fixed_items_too_and_takes_a_unit(make):
    buffer = make(capacity=1000, max_bytes="1kB")
    buffer.extend(numbered(0, 200))
    assert contents(buffer) == list(range(75, 200))
    assert buffer.info().config["max_bytes"] == 1000
    with pytest.raises(WaitTimeoutError, match="evicts past max_bytes=1,000"):
        buffer.sample(126, replace=False, timeout=0)


@pytest.mark.parametrize("max_bytes", [0, -1, True, 1.5, "lots", "1,5GB", "1,000", "1GB 500MB"])
def test_max_bytes_must_be_a_size(make, max_bytes):
    with pytest.raises(InvalidRequestError, match="max_bytes"):
        make(max_bytes=max_bytes)


@pytest.mark.one_server("what must fit the buffer must fit one shard")
def test_an_item_above_max_bytes_is_refused_and_costs_no_other(make):
    buffer = make(max_bytes=100, schema=SCHEMA)
    with buffer.writer() as writer:
        writer.add({"blob": bytes(5)})
        for store in (
            lambda: writer.add({"blob": bytes(101)}),
            lambda: writer.extend(blobs(1, 101)),
            lambda: buffer.extend(blobs(1, 101)),
            lambda: writer.flush() or buffer.update(buffer.ids(), blobs(101)),
        ):
            with pytest.raises(InvalidRequestError, match="101 bytes can never fit"):
                store()
    with pytest.raises(InvalidRequestError, match="can never be whole"):
        buffer.add_episode(blobs(60, 60))
    with pytest.raises(InvalidRequestError, match="104 bytes can never fit"):
        make(max_bytes=100, schema={"x": Field("float64", (13,))})
    assert sizes(buffer) == [5]


@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_an_update_that_grows_items_evicts(make):
    buffer = make(max_bytes=100)
    ids = buffer.extend(blobs(30, 31, 32))
    assert buffer.update(ids[2:], blobs(60)).applied == 1
    assert sizes(buffer) == [31, 60]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_random_eviction_by_size_takes_any_item_alike(make, batch):
    buffer = make(kind="random_replace", max_bytes=4 * 8)
    ages = []
    for start in range(0, 12 * 160, 12):
        for first in range(start, start + 12, batch):
            buffer.extend(numbered(first, first + batch))
        ages += [start + 11 - x for x in contents(buffer)]
    # An item outlives each later one with a chance of 3/4, and the newest is always there.
    assert ages.count(0) == 160
    for age in (1, 2, 3, 6):
        assert stats.binomtest(ages.count(age), 160, 0.75**age).pvalue > 0.001


@pytest.mark.one_server("what must fit the buffer must fit one shard")
def test_a_queue_waits_for_bytes(make, background):
    queue = make(kind="queue", max_bytes=100)
    queue.extend(blobs(40, 50))
    with pytest.raises(WaitTimeoutError, match="items in 90 bytes of 100"):
        queue.extend(blobs(5, 6), timeout=0)
    with pytest.raises(InvalidRequestError, match="120 bytes can never fit"):
        queue.extend(blobs(60, 60))
    with queue.writer() as writer:
        writer.extend(blobs(5, 6, 100, 70))
        taken = [len(queue.sample(1)["blob"][0]) for _ in range(6)]
    assert taken == [40, 50, 5, 6, 100, 70]

    queue.extend(blobs(60))
    sample = background(queue.sample, 2)
    waiting(queue)
    with pytest.raises(ConflictError, match=r"jammed.*raise max_bytes"):
        queue.extend(blobs(60))
    queue.extend(blobs(1))
    assert len(sample.result()) == 2


@pytest.mark.parametrize("max_bytes", [None, 100_000])
@pytest.mark.parametrize("eviction", ["oldest", "random", "lowest_priority"])
@pytest.mark.in_memory("it measures the memory that values take")
def test_space_is_reused_under_every_eviction(make, eviction, max_bytes):
    buffer = make(capacity=400, eviction=eviction, max_bytes=max_bytes, frames={"obs": 0})
    rng, memory = np.random.default_rng(0), []
    for _ in range(20):
        frames = rng.integers(0, 256, (401, 300), np.uint8)
        frames *= np.arange(300) < rng.integers(0, 300, (401, 1))
        for part in np.split(np.stack([frames[:-1], frames[1:]], axis=1), 4):
            buffer.extend({"obs": part, **blobs(*rng.integers(0, 600, 100))}, rng.random(100))
        memory.append(buffer.info().memory_bytes)
    assert buffer.info().stored_bytes < memory[4] <= memory[-1] < 1.1 * memory[4]


@pytest.mark.in_memory("it measures the memory that values take")
def test_noise_costs_under_five_percent_more_than_its_raw_size(make):
    noise = np.random.default_rng(0).integers(0, 256, (100, 84, 84), np.uint8)
    framed, plain = make(frames={"obs": None}), make()
    for buffer in (framed, plain):
        buffer.extend({"obs": noise})
    assert plain.info().memory_bytes < framed.info().memory_bytes < 1.05 * noise.nbytes


def test_bookkeeping_beyond_max_bytes_is_charged_and_named(start_server):
    with start_server("--max-memory", "4MB").client() as client:
        buffer = client.create_buffer("b", capacity=20_000, max_bytes="100kB", schema=SCHEMA)
        with pytest.raises(MemoryLimitError, match="bookkeeping included, and max_bytes of"):
            buffer.extend(blobs(*[1] * 20_000))


def test_the_arena_counts_toward_max_memory(start_server):
    server = start_server("--max-memory", "10MB")
    with server.client() as client:
        buffer = client.create_buffer("b", capacity=9, durability="journal")
        buffer.extend(blobs(*[1_000_000] * 8))
        with pytest.raises(MemoryLimitError, match="max_bytes can bound"):
            buffer.extend(blobs(3_000_000))
        with pytest.raises(MemoryLimitError):
            client.create_buffer("other", capacity=1, max_bytes="3MB", schema=SCHEMA)
        # What a store evicts makes room for it.
        buffer.extend(blobs(*[1_000_000] * 9))
        assert sizes(buffer) == [1_000_000] * 9

        for prepare in (lambda: None, buffer.snapshot):
            prepare()
            server.flags[-1] = "5MB"
            server.crash()
            with pytest.raises(MemoryLimitError):
                len(buffer)
            server.flags[-1] = "10MB"
            server.crash()
            with pytest.raises(MemoryLimitError):
                client.create_buffer("other", capacity=1, max_bytes="3MB", schema=SCHEMA)

        buffer.clear()
        other = client.create_buffer("other", capacity=1, max_bytes="3MB", schema=SCHEMA)
        other.extend(blobs(7))
        with pytest.raises(MemoryLimitError):
            buffer.restore()
        assert (len(buffer), sizes(other)) == (0, [7])

import httpx
import numpy as np
import psutil
import pytest

from harness import contents, numbered, until, waiting
from replayhub import Field, InvalidRequestError, MemoryLimitError, SchemaError, WaitTimeoutError
from replayhub_server.service.memory import available_memory

ROW = {"x": np.zeros(1 << 20, np.uint8)}


def test_a_buffer_that_cannot_fit_is_refused_as_soon_as_its_size_is_known(start_server):
    server = start_server("--max-memory", "100MiB")
    client = server.client()
    schema = {"x": Field("uint8", 1 << 20)}
    message = "full with 200 items of 1 MiB each, needs 200 MiB, but the server's limit is 100 MiB"
    with pytest.raises(MemoryLimitError, match=message):
        client.create_buffer("given", capacity=200, schema=schema)
    with pytest.raises(MemoryLimitError, match="1,000,000,000 items"):
        client.create_buffer("long", capacity=10**9)
    inferred = client.create_buffer("inferred", capacity=200)
    for add in (inferred.add, inferred.writer().add):
        with pytest.raises(MemoryLimitError, match=message):
            add(ROW)
    assert (inferred.info().schema, len(client.buffers())) == (None, 1)

    client.create_buffer("first", capacity=60).add(ROW)
    with pytest.raises(MemoryLimitError, match=r"60\.0\d MiB of that is reserved already"):
        client.create_buffer("second", capacity=60, schema=schema)
    with pytest.raises(MemoryLimitError, match="published value 'w' needs 50 MiB"):
        client.publish("w", np.zeros(50 << 20, np.uint8))
    client.delete_buffer("first")
    client.create_buffer("second", capacity=60).add(ROW)
    inferred.add({"x": 1})

    server.flags = ["--max-memory", "10MiB"]
    server.restart()
    with pytest.raises(MemoryLimitError, match="'second', full with 60 items"):
        client.buffer("second").sample(1)
    assert contents(inferred) == [1]
    server.flags = []
    server.restart()
    assert len(client.buffer("second")) == 1


def test_memory_levels_off_under_many_short_lived_writers(server):
    server.client().create_buffer("b", kind="prioritized", capacity=1000)
    memory = []
    for turn in range(1000):
        with server.client() as client, client.buffer("b").writer() as writer:
            writer.extend(numbered(0, 200))
        if turn in (249, 999):
            memory.append(server.memory)
    assert server.client().buffer("b").info().inserted == 200_000
    assert memory[1] - memory[0] < 2 << 20


def test_the_number_of_buffers_is_limited(server):
    client = server.client()
    for number in range(1024):
        client.create_buffer(f"b{number}", capacity=1)
    with pytest.raises(InvalidRequestError, match="1024 buffers, which is the limit"):
        client.create_buffer("more", capacity=1)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "12345", "memory.max": "99999"}),
        ("0::/", {"memory.max": "12345"}),
        ("5:cpu:/x\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "12345"}),
    ],
)
def test_the_default_limit_sees_the_containers(tmp_path, membership, files):
    for name, content in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert available_memory(tmp_path / "cgroup", tmp_path) == 12345


def allow_growth(server, size):
    if not hasattr(psutil.Process, "rlimit"):
        pytest.skip("needs Linux's prlimit")
    process = psutil.Process(server.process.pid)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + size, -1))


def test_memory_that_the_machine_refuses_changes_nothing_and_leaves_the_journal_sound(server):
    buffer = server.client().create_buffer("b", capacity=2000, durability="journal")
    allow_growth(server, 1 << 30)
    with pytest.raises(MemoryLimitError, match="the machine refused"):
        buffer.add(ROW)
    buffer.extend(numbered(0, 50))
    server.crash()
    assert (contents(buffer), buffer.info().problems) == (list(range(50)), [])


@pytest.mark.parametrize("way", ["clear", "restore", "delete"])
def test_items_that_are_gone_take_no_memory(server, background, way):
    client = server.client()
    buffer = client.create_buffer("b", capacity=200, min_size=200)
    buffer.snapshot()
    empty = server.memory
    with pytest.raises(WaitTimeoutError):
        buffer.sample(1, timeout=0.01)
    sample = background(buffer.sample, 2)
    mistaken = background(lambda: buffer.sample(2, fields=["absent"]))
    waiting(buffer, 2)
    for _ in range(200):
        buffer.add(ROW)
    assert len(sample.result(timeout=20)) == 2
    with pytest.raises(SchemaError, match="absent"):
        mistaken.result(timeout=20)
    # The timers must have seen it full.
    until(lambda: 200 in httpx.get(f"{server.url}/watch/buffers/b").json()["history"]["size"])
    assert server.memory - empty > 190 << 20
    client.delete_buffer("b") if way == "delete" else getattr(buffer, way)()
    assert server.memory - empty < 80 << 20


def test_a_batch_that_the_machine_has_no_memory_for_is_refused(server):
    buffer = server.client().create_buffer("b", capacity=1)
    buffer.add(ROW)
    allow_growth(server, 100 << 20)
    with pytest.raises(MemoryLimitError, match="the machine refused"):
        buffer.sample(200)
    assert len(buffer.sample(2)) == 2

"""Many calls at once share few connections, and none starves another."""

import asyncio
import contextlib
import resource

import psutil
import pytest

import replayhub
from harness import numbered


@contextlib.contextmanager
def open_files(limit):
    """Beyond those that the test process has open already."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit + psutil.Process().num_fds(), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def few_files(client):
    with open_files(256):
        yield


async def stored(buffer):
    return sorted((await buffer.get(await buffer.ids()))["x"])


@pytest.mark.also_on_shards
async def test_a_thousand_adds_need_few_files(few_files, amake):
    buffer, before = await amake(capacity=3000), psutil.Process().num_fds()
    ids = await asyncio.gather(*(buffer.add({"x": x}) for x in range(1000)))
    assert (await buffer.get(ids))["x"].tolist() == [*range(1000)]
    assert psutil.Process().num_fds() - before < 128


async def test_a_thousand_adds_are_stored_once_through_a_crash(server):
    async with replayhub.AsyncClient(server.url) as client:
        buffer = await client.create_buffer("b", capacity=2000, durability="journal")
        adds = [asyncio.create_task(buffer.add({"x": x})) for x in range(1000)]
        await adds[300]
        server.kill()
        assert not all(add.done() for add in adds)
        await asyncio.gather(asyncio.to_thread(server.start), *adds)
        assert await stored(buffer) == [*range(1000)]


@pytest.mark.parametrize("clients", [1, 2])
async def test_a_thousand_adds_get_through_a_small_queue_of_groups(
    few_files, aclient, amake, clients
):
    """Each group's first member comes long before its last, so the first ones fill every pool."""
    queue = await amake("queue", capacity=200, group_by="p", group_size=8)
    async with replayhub.AsyncClient(aclient.url) as other:
        handles = [queue, await other.buffer(queue.name)][:clients]
        adds = asyncio.gather(
            *(handles[x // 125 % clients].add({"p": x % 125, "x": x}) for x in range(1000))
        )
        seen = []
        for _ in range(5):
            async with queue.take(25) as batch:
                await queue.update(batch.ids, {"x": batch["x"]})
                assert (batch["p"].reshape(-1, 8) == batch["p"][::8, None]).all()
                seen.extend(batch["x"])
        await adds
    assert sorted(seen) == [*range(1000)]


@pytest.mark.also_on_shards
async def test_waiting_draws_starve_neither_stores_nor_other_draws(few_files, amake):
    empty, other = await amake("queue", capacity=300), await amake("queue")
    draws = asyncio.gather(*(empty.sample(1) for _ in range(60)))
    drawing = asyncio.create_task(other.sample(1, fields=(name for name in ["x"])))
    await other.add({"x": 7})
    assert (await drawing)["x"].tolist() == [7]
    await empty.extend(numbered(0, 60))
    assert sorted(replayhub.concat(await draws)["x"]) == [*range(60)]


async def test_many_tasks_wait_for_a_buffer_and_for_a_value(few_files, aclient):
    async def work():
        return (await aclient.buffer("awaited")).name, (await aclient.fetch("awaited-value")).value

    workers = asyncio.gather(*(work() for _ in range(200)))
    with pytest.raises(replayhub.BufferNotFoundError):
        await aclient.buffer("awaited", 0.1)
    await aclient.create_buffer("awaited", capacity=1)
    with pytest.raises(replayhub.WaitTimeoutError, match=r"within 0\.1 s"):
        await aclient.fetch("awaited-value", timeout=0.1)
    await aclient.publish("awaited-value", 5)
    assert await workers == [("awaited", 5)] * 200


async def test_each_call_of_a_crowd_has_its_own_timeout_and_its_own_error(few_files, amake):
    queue = await amake("queue", capacity=1)
    await queue.add({"x": -1})
    patient = [asyncio.create_task(queue.add({"x": x})) for x in range(100)]
    hurried = (queue.add({"x": 100}, timeout=0.2) for _ in range(100))
    for error in await asyncio.gather(*hurried, return_exceptions=True):
        assert isinstance(error, replayhub.WaitTimeoutError)
        assert str(error).startswith(f"no room in {queue.name!r} within 0.2 s: ")
    with pytest.raises(replayhub.SchemaError):
        await queue.add({"y": 0})
    for add in patient[::2]:
        add.cancel()
    await asyncio.wait(patient[::2])
    drawn = [(await queue.sample(1))["x"][0] for _ in range(51)]
    assert sorted(drawn) == [-1, *range(1, 100, 2)]
    await asyncio.gather(*patient[1::2])


async def test_a_crowd_gives_up_on_a_lost_server_together(few_files, server, monkeypatch):
    async with replayhub.AsyncClient(server.url, timeout=1) as client:
        buffer, tried = await client.create_buffer("b", capacity=10), []
        server.kill()
        add = replayhub.Buffer.add
        monkeypatch.setattr(
            replayhub.Buffer, "add", lambda *a, **k: tried.append(1) or add(*a, **k)
        )
        adds = (buffer.add({"x": x}) for x in range(1000))
        errors = await asyncio.gather(*adds, return_exceptions=True)
    assert {type(error) for error in errors} == {replayhub.ServerUnavailableError}
    assert all(f"no answer from {server.url}" in str(error) for error in errors)
    # Each that is tried takes the client's timeout, and only some are tried at a time.
    assert len(tried) < 200

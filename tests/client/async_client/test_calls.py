"""Each call does what its blocking twin does."""

import asyncio
import inspect
import math

import numpy as np
import pytest

import replayhub
from awaiting import waits_at_server
from harness import numbered

pytestmark = pytest.mark.also_on_shards

# These give an object for `async with` or `async for`.
NOT_COROUTINES = {"writer", "batches", "epoch", "episodes", "take"}


def public(cls):
    return {name: member for name, member in vars(cls).items() if not name.startswith("_")}


@pytest.mark.parametrize("name", ["Client", "Buffer", "Writer", "Batches"])
def test_every_call_has_a_twin_with_the_same_arguments(name):
    blocking, twin = getattr(replayhub, name), getattr(replayhub, f"Async{name}")
    assert public(twin).keys() - {"size"} == public(blocking).keys()
    for key, member in public(blocking).items():
        own = getattr(twin, key)
        assert set(inspect.getdoc(member).splitlines()[:1]) <= set(own.__doc__.splitlines())
        if not isinstance(member, property):
            assert inspect.signature(own).parameters == inspect.signature(member).parameters, key
            assert inspect.iscoroutinefunction(own) == (key not in NOT_COROUTINES), key


def test_the_client_takes_the_same_arguments():
    assert inspect.signature(replayhub.AsyncClient) == inspect.signature(replayhub.Client)
    with pytest.raises(replayhub.InvalidRequestError, match="timeout is -1"):
        replayhub.AsyncClient(timeout=-1)


async def test_items_are_stored_changed_read_and_removed(aclient, amake):
    buffer = await amake("prioritized")
    first = await buffer.add({"x": 0}, 5.0)
    rest = await buffer.extend(numbered(1, 4), [1.0, 2.0, 3.0])
    assert await buffer.size() == 4
    assert sorted(await buffer.ids()) == sorted([first, *rest])
    assert (await buffer.update(rest[:1], {"x": [10]})).applied == 1
    assert (await buffer.update_priorities([first], [7.0])).applied == 1
    batch = await buffer.get([first, *rest])
    assert (batch["x"].tolist(), batch.priorities.tolist()) == ([0, 10, 2, 3], [7, 1, 2, 3])
    saved = await buffer.snapshot()
    assert (await buffer.delete(rest)).applied == 3
    assert (await buffer.sample(5))["x"].tolist() == [0] * 5
    await buffer.configure(min_size=2)
    await buffer.clear()
    assert [one.name for one in await buffer.snapshots()] == [(await buffer.restore(saved)).name]
    info = await (await aclient.buffer(buffer.name)).info()
    assert (info.size, info.config["min_size"]) == (4, 2)
    assert [one.name for one in await aclient.buffers()] == [buffer.name]
    await aclient.delete_buffer(buffer.name)
    with pytest.raises(replayhub.BufferNotFoundError):
        await buffer.size()


async def test_len_says_what_to_do_instead(amake):
    buffer = await amake()
    assert buffer
    with pytest.raises(TypeError, match=r"await buffer\.size\(\)"):
        len(buffer)


async def test_large_items_arrive_whole(amake):
    buffer = await amake(capacity=12)
    data = np.random.default_rng(0).integers(256, size=(3, 4 << 20), dtype=np.uint8)
    assert np.array_equal((await buffer.get(await buffer.extend({"x": data})))["x"], data)


async def test_one_task_serves_the_wait_of_another(aclient, amake):
    buffer = await amake()
    version = await aclient.publish(buffer.name, 1)
    assert await aclient.fetch(buffer.name, newer_than=version, timeout=0) is None
    sample = asyncio.create_task(buffer.sample(2))
    fetch = asyncio.create_task(aclient.fetch(buffer.name, newer_than=version))
    opening = asyncio.create_task(aclient.buffer("later"))
    await waits_at_server(buffer)
    await buffer.add({"x": 3})
    await aclient.publish(buffer.name, {"w": 2})
    await aclient.create_buffer("later", capacity=10)
    assert (await sample)["x"].tolist() == [3, 3]
    assert ((await fetch).value, (await opening).name) == ({"w": 2}, "later")


async def test_errors_are_the_blocking_clients(client, amake):
    buffer = await amake(min_size=5)
    await buffer.add({"x": 1})
    blocking = client.buffer(buffer.name)
    for call in (
        lambda one: one.sample(1, timeout=0.05),
        lambda one: one.sample(1, n_steps=2),
        lambda one: one.add({"y": 1}),
        lambda one: one.add({"x": 1}, timeout=-1),
        lambda one: one.get([1.5]),
    ):
        with pytest.raises(replayhub.ReplayHubError) as expected:
            call(blocking)
        with pytest.raises(expected.type) as raised:
            await call(buffer)
        assert str(raised.value).split(" (on the")[0] == str(expected.value).split(" (on the")[0]


async def test_a_writer_links_steps_and_the_passes_read_them(amake):
    buffer = await amake(capacity=300)
    async with buffer.writer() as writer:
        await asyncio.gather(*(writer.add({"x": x, "done": False}) for x in range(3)))
        await writer.end_episode()
        await writer.flush()
        assert await buffer.size() == 3
        await writer.extend({"x": [3, 4], "done": [False, True]})
    await buffer.add_episode({"x": [5], "done": [True]})
    episodes = [episode["x"].tolist() async for episode in buffer.episodes()]
    assert sorted(episodes) == [[0, 1, 2], [3, 4], [5]]
    assert (await buffer.sample_episodes(1))[0]["x"].tolist() in episodes
    epoch = await buffer.epoch(4, fields=(name for name in ["x"]))
    await buffer.add({"x": 6, "done": True})
    batches = [batch["x"].tolist() async for batch in epoch]
    assert (list(map(len, batches)), sorted(batches[0] + batches[1])) == ([4, 2], [*range(6)])


async def test_a_writer_that_waits_for_room_keeps_its_order_and_lets_the_loop_run(amake):
    queue = await amake("queue", capacity=6)

    async def write():
        async with queue.writer(batch_size=1, max_backlog=2) as writer:
            await asyncio.gather(*(writer.add({"x": x}) for x in range(20)))

    writing = asyncio.create_task(write())
    assert [(await queue.sample(1))["x"][0] for _ in range(20)] == [*range(20)]
    await writing


async def test_a_writers_flush_times_out_while_an_add_waits(amake):
    queue = await amake("queue", capacity=3)
    writer = queue.writer(batch_size=1, max_backlog=1)
    await writer.extend(numbered(0, 4))
    adding = asyncio.create_task(writer.add({"x": 4}))
    with pytest.raises(replayhub.WaitTimeoutError, match="holds"):
        await writer.flush(0.05)
    with pytest.raises(replayhub.WaitTimeoutError, match="it closed, and gave"):
        await writer.close(0)
    with pytest.raises(replayhub.ReplayHubError):
        await adding


@pytest.mark.parametrize("options", [{}, {"max_times_sampled": 1000}])
async def test_batches_follow_a_schedule_and_carry_updates(amake, options):
    buffer = await amake("prioritized", alpha=1, epsilon=0, **options)
    ids, asked = await buffer.extend(numbered(0, 3)), []
    async with buffer.batches(3, prefetch=0, beta=lambda step: asked.append(step) or 1) as batches:
        async for _ in batches:
            await batches.update_priorities(ids, [len(asked)] * 3)
            await batches.update(ids, {"x": [7, 7, 7]})
            if len(asked) == 2:
                break
        assert (await anext(batches))["x"].tolist() == [7, 7, 7]
        await batches.update_priorities(ids, [9, 9, 9])
    assert asked == [0, 1, 2]
    assert (await buffer.get(ids)).priorities.tolist() == [9, 9, 9]
    assert await anext(batches, "ended") == "ended"


@pytest.mark.parametrize("kind", ["uniform", "queue"])
@pytest.mark.parametrize("closing", ["batches", "client"])
async def test_closing_ends_the_wait_for_a_batch(aclient, amake, kind, closing):
    buffer = await amake(kind)
    batches = buffer.batches(1)
    waiting = asyncio.create_task(anext(batches, "ended"))
    await waits_at_server(buffer)
    await (batches if closing == "batches" else aclient).close()
    assert await waiting == "ended"


async def test_tasks_share_an_iterator(amake):
    queue = await amake("queue")
    await queue.extend(numbered(0, 12))
    async with queue.batches(2) as batches:
        drawn = await asyncio.gather(*(anext(batches) for _ in range(6)))
    assert replayhub.concat(drawn)["x"].tolist() == [*range(12)]


async def test_a_loop_that_never_has_to_wait_can_be_cancelled(amake):
    buffer = await amake()

    async def act():
        async with buffer.writer(flush_interval=math.inf, batch_size=1 << 20) as writer:
            await writer.add({"x": 0})
            started.set()
            while True:
                await writer.add({"x": 0})

    started = asyncio.Event()
    acting = asyncio.create_task(act())
    await started.wait()
    acting.cancel()
    await asyncio.wait([acting])
    assert acting.cancelled()


async def test_a_handle_of_a_queue_samples_the_other_kind_that_took_its_name(aclient, amake):
    old = await amake("queue")
    await aclient.delete_buffer(old.name)
    new = await aclient.create_buffer(old.name, capacity=9)
    await new.add({"x": 7})
    assert (await old.sample(2))["x"].tolist() == [7, 7]

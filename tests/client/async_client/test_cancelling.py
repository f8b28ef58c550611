"""A cancelled draw consumes nothing, and a cancelled store took effect whole or not at all."""

import asyncio
import itertools

import numpy as np
import pytest

import replayhub
from awaiting import cancelled_at, eventually, waits_at_server
from harness import numbered

pytestmark = pytest.mark.also_on_shards
either_moment = pytest.mark.parametrize("late", [False, True], ids=["waiting", "woken"])

DRAWS = {
    "sample": lambda queue: queue.sample(8),
    "batches": lambda queue: anext(queue.batches(8)),
    "take": lambda queue: queue.take(8),
}


async def left_in(queue):
    """What a later draw gets, which it gives back."""
    batch = await queue.take(100, partial=True, timeout=0)
    await batch.release()
    return batch["x"].tolist()


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
async def test_rows_that_arrive_after_a_wait_was_ended_stay(amake, draw):
    queue = await amake("queue")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(draw(queue), 0.05)
    await queue.extend(numbered(0, 8))
    assert await left_in(queue) == [*range(8)]


@either_moment
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
async def test_a_draw_that_is_cancelled_at_any_point_consumes_nothing(aclient, amake, draw, late):
    # So a cancelled draw that counted as a delivery would drop its items.
    queue = await amake("queue", max_deliveries=1)
    for first in range(0, 8, 2):
        await queue.extend(numbered(first, first + 2))
    for point in itertools.count():
        # So that each try has to connect, too.
        await aclient.close()
        cancelled, batch = await cancelled_at(draw(queue), point, late)
        if not cancelled:
            break
        assert await queue.size() == 8
    assert (batch["x"].tolist(), set(batch.times_sampled)) == ([*range(8)], {1})


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
async def test_rows_in_a_reply_that_is_held_up_return(shared_server, start_proxy, make, draw):
    blocking, proxy = make("queue"), start_proxy(shared_server)
    blocking.extend(numbered(0, 8))
    proxy.delay(b"/take")
    async with replayhub.AsyncClient(proxy.url) as client:
        drawing = asyncio.ensure_future(draw(await client.buffer(blocking.name)))
        await eventually(lambda: proxy.faults)
        drawing.cancel()
        await asyncio.wait([drawing])
        # With the loop blocked, and long before the lease runs out.
        assert blocking.sample(8, timeout=20)["x"].tolist() == [*range(8)]


async def test_an_ack_comes_before_later_calls_and_is_sent_again(shared_server, start_proxy, make):
    blocking, proxy = make("queue"), start_proxy(shared_server)
    blocking.extend(numbered(0, 8))
    async with replayhub.AsyncClient(proxy.url) as client:
        queue = await client.buffer(blocking.name)
        for left in range(7, 3, -1):
            await queue.sample(1)
            assert await queue.size() == left
        proxy.drop(b"/ack")
        proxy.delay(b"/ack")
        await queue.sample(1)
        closing = asyncio.create_task(client.close())
        await eventually(lambda: proxy.faults == 2)
        assert not closing.done()
        proxy.release.set()
        await closing
    assert len(blocking) == 3


async def test_a_task_that_is_cancelled_in_a_block_releases_the_batch(amake):
    queue, inside = await amake("queue"), asyncio.Event()
    await queue.extend(numbered(0, 8))

    async def work():
        async with queue.take(8):
            inside.set()
            await asyncio.Future()

    working = asyncio.create_task(work())
    await inside.wait()
    working.cancel()
    await asyncio.wait([working])
    assert await left_in(queue) == [*range(8)]


@either_moment
@pytest.mark.parametrize("ending", ["block", "release"])
async def test_the_end_of_a_lease_is_finished_if_it_is_cancelled(amake, ending, late, caplog):
    queue = await amake("queue")
    for point in itertools.count():
        await queue.extend(numbered(0, 8))
        batch = await queue.take(8)
        end = batch.__aexit__(None, None, None) if ending == "block" else batch.release()
        cancelled, _ = await cancelled_at(end, point, late)
        if ending == "release":
            await queue.sample(8, timeout=0)
        assert await queue.size() == 0
        if not cancelled:
            break
    assert not caplog.records


@either_moment
@pytest.mark.parametrize("kind", ["uniform", "queue"])
async def test_a_store_that_is_cancelled_at_any_point_is_whole_or_absent(
    aclient, amake, kind, late
):
    # Large, so that it is sent in pieces. The shards of a ring buffer each get a part of it.
    wide = np.zeros((12, 1 << 19), np.uint8)
    for point in itertools.count():
        buffer = await amake(kind, capacity=36 if kind == "queue" else 12)
        cancelled, _ = await cancelled_at(buffer.extend({"wide": wide}), point, late)
        assert await buffer.size() in ((0, 12) if cancelled else (12,))
        await aclient.delete_buffer(buffer.name)
        if not cancelled or point == 8:
            break


@pytest.mark.one_server("a store waits at one shard at a time")
async def test_a_store_that_is_cancelled_as_it_waits_for_room_stays_out(amake):
    queue = await amake("queue", capacity=2)
    await queue.extend(numbered(0, 2))
    adding = asyncio.create_task(queue.add({"x": 2}))
    await waits_at_server(queue)
    adding.cancel()
    await asyncio.wait([adding])
    await queue.sample(2)
    await queue.add({"x": 3})
    assert await left_in(queue) == [3]


@either_moment
async def test_a_pass_that_is_cancelled_skips_nothing(amake, late):
    buffer, seen = await amake(), []
    await buffer.extend(numbered(0, 12))
    epoch, point = buffer.epoch(3), 0
    while len(seen) < 12:
        cancelled, batch = await cancelled_at(anext(epoch), point, late)
        point, seen = (point + 1, seen) if cancelled else (0, [*seen, *batch["x"]])
    assert sorted(seen) == [*range(12)]


async def test_consumers_that_are_cancelled_at_random_get_each_item_once(amake):
    queue, seen, rng = await amake("queue", capacity=300), [], np.random.default_rng(0)
    await queue.extend(numbered(0, 60))

    async def consume():
        for _ in range(20):
            cancelled, point = True, int(rng.integers(3))
            while cancelled:
                cancelled, batch = await cancelled_at(queue.sample(1), point, rng.random() < 0.5)
                point += 1 + point
            seen.extend(batch["x"])

    await asyncio.gather(*(consume() for _ in range(3)))
    assert (sorted(seen), await queue.size()) == ([*range(60)], 0)

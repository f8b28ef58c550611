"""Leases and steps through the asynchronous client."""

import asyncio
import pickle
import time

import pytest

import replayhub
from awaiting import waits_at_server
from harness import numbered, until
from replayhub import Field
from replayhub._backends.claims import Claim

pytestmark = pytest.mark.also_on_shards


@pytest.fixture
def filled(amake):
    async def filled(**options):
        queue = await amake("queue", **options)
        await queue.extend(numbered(0, 4))
        return queue

    return filled


async def test_an_ack_consumes_and_a_release_returns(filled):
    queue = await filled()
    first, second = await queue.take(2), await asyncio.create_task(queue.take(2))
    await first.release()
    await second.ack()
    with pytest.raises(replayhub.ConflictError, match="released"):
        await first.ack()
    assert await queue.size() == 2
    assert (await queue.sample(2))["x"].tolist() == [0, 1]


async def test_a_block_acks_or_on_an_exception_releases(filled):
    queue = await filled()
    with pytest.raises(ZeroDivisionError):
        async with queue.take(2):
            1 / 0  # noqa: B018
    async with await queue.take(3) as batch:
        assert batch["x"].tolist() == [0, 1, 2]
    async with queue.take(5, partial=True) as batch:
        assert batch["x"].tolist() == [3]
        with pytest.raises(TypeError, match="async with"), batch:
            pass
    assert await queue.size() == 0


async def test_a_copy_of_the_batch_ends_the_lease_and_a_selection_cannot(filled):
    queue = await filled()
    batch = await queue.take(2)
    with pytest.raises(replayhub.InvalidRequestError, match="as a whole"):
        await batch.select([0]).ack()
    await pickle.loads(pickle.dumps(batch)).ack()
    assert await queue.size() == 2


async def test_closing_the_client_releases(aclient, client, filled):
    queue = await filled()
    batch = await queue.take(4)
    await aclient.close()
    assert client.buffer(queue.name).sample(4, timeout=0).ids.tolist() == batch.ids.tolist()


async def test_a_lease_is_renewed_while_the_loop_is_blocked(client, filled):
    queue = await filled()
    async with queue.take(4, lease=1):
        with pytest.raises(replayhub.WaitTimeoutError):
            client.buffer(queue.name).take(1, timeout=1.5)
    assert await queue.size() == 0


@pytest.mark.one_server("a take from shards does not wait at a server")
async def test_a_lease_that_ran_out_while_its_reply_was_unread_is_not_handed_out(client, amake):
    queue = await amake("queue")
    blocking = client.buffer(queue.name)
    taking = asyncio.create_task(queue.take(1, lease=0.5))
    await waits_at_server(queue)
    blocking.add({"x": 0})
    # The loop is blocked until the lease has run out, and another consumer has its item.
    assert blocking.sample(1)["x"].tolist() == [0]
    blocking.add({"x": 1})
    async with await taking as batch:
        assert batch["x"].tolist() == [1]


@pytest.mark.one_server("a take from shards does not wait at a server")
async def test_leases_that_keep_running_out_unread_end_in_an_error(client, filled, monkeypatch):
    queue, finish = await filled(), Claim.finish

    def finish_late(*arguments):
        rows = finish(*arguments)
        until(lambda: client.buffer(queue.name).info().leases == 0)
        return rows

    monkeypatch.setattr(Claim, "finish", finish_late)
    with pytest.raises(replayhub.ConflictError, match="give a longer lease"):
        await queue.take(1, lease=0.01)
    assert await queue.size() == 4


@pytest.mark.one_server("shards refuse groups")
async def test_a_writer_completes_groups_in_a_full_queue(amake):
    queue = await amake("queue", capacity=4, group_by="p", group_size=2)

    async def write():
        async with queue.writer(batch_size=1) as writer:
            for p in [0, 1, 2, 3] * 2:
                await writer.add({"p": p})

    writing = asyncio.create_task(write())
    assert sorted([(await queue.sample(1))["p"].tolist() for _ in range(4)]) == [
        [p, p] for p in range(4)
    ]
    await writing


async def test_a_sample_is_acked_while_the_loop_is_blocked(client, filled):
    queue = await filled()
    batch, deadline = await queue.sample(3), time.monotonic() + 20
    while len(client.buffer(queue.name)) != 1:
        assert time.monotonic() < deadline
    assert (type(batch), batch.times_sampled.tolist()) == (replayhub.Batch, [1, 1, 1])
    with pytest.raises(replayhub.InvalidRequestError, match="no lease"):
        batch.release()


@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
async def test_samples_count_as_the_blocking_clients_do(amake, kind):
    buffer = await amake(kind, max_times_sampled=2)
    await buffer.extend(numbered(0, 6))
    for times in (1, 2):
        batch = await buffer.sample(6, fields="x")
        assert (sorted(batch["x"]), set(batch.times_sampled)) == ([*range(6)], {times})
    info = await buffer.info()
    assert (info.size, info.sampled, info.consumed) == (0, 12, 6)


@pytest.mark.one_server("shards refuse groups and steps")
async def test_rollouts_are_scored_shared_out_and_committed(amake):
    schema = {"p": Field("int64"), "reward": Field("float32", late=True), "chat": Field("json")}
    queue = await amake("queue", schema=schema, group_by="p", group_size=2, drop_if_equal="reward")
    for p in (0, 1, 0, 1):
        await queue.add({"p": p, "chat": {"role": "user"}})
    step = asyncio.create_task(queue.take_step(0, 1))
    async with queue.take(4, missing="reward") as batch:
        await queue.update(batch.ids, {"reward": [1, 1, 1, 0]})
    share = await step
    assert (share["reward"].tolist(), share["chat"]) == ([1, 0], [{"role": "user"}] * 2)
    assert [(drop.key, drop.reason) for drop in await queue.dropped()] == [(0, "equal")]
    await queue.commit_step(0)
    assert await queue.size() == 0

"""Work in flight shares one allowance."""

import asyncio
import random

import numpy as np
import pytest

from in_process import in_process
from replayhub import ConflictError, InvalidRequestError
from replayhub.protocol import commands
from replayhub.protocol.data.leaves import pack_tree
from replayhub.protocol.messages import Sample, Store, Stored
from replayhub_server.core.idempotency import MAX_CHANNELS, CachedReply, IdempotencyLog, RequestKey
from replayhub_server.service import kept_replies, memory
from replayhub_server.service.allowance import Allowance
from replayhub_server.service.context import Context
from replayhub_server.service.errors import OverloadedError

MIB, GIB = 1 << 20, 1 << 30


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def megabytes(count):
    return Store(pack_tree({("x",): np.zeros((count, MIB), np.uint8)}))


async def send(server, request, name="b", **options):
    """As the gateway does: take room for the body, and then run the command."""
    context = Context(request_bytes=request.items[0].data.nbytes, **options)
    await server.hub.allowance.take(context, context.request_bytes, "the body")
    return await server.give(commands.STORE, request, context, name)


@pytest.mark.parametrize(
    ("max_memory", "expected"),
    [
        (256 * MIB, 256 * MIB),
        (12 * GIB, 4 * GIB - 256 * MIB),
        (MIB, 32 * MIB),
        (GIB << 9, GIB * 1.6),
    ],
)
def test_the_default_fits_the_machine_beside_max_memory(monkeypatch, max_memory, expected):
    monkeypatch.setattr(memory, "available_memory", lambda: 16 * GIB)
    assert memory.default_allowance(max_memory) == int(expected)


def test_large_requests_get_room_in_order_and_small_ones_pass_them():
    async def scenario():
        allowance, contexts = Allowance(800), [Context() for _ in range(4)]
        takes = [
            asyncio.create_task(allowance.take(context, size, "it"))
            for context, size in zip(contexts, [500, 600, 100, 25], strict=True)
        ]
        await settle()
        assert [take.done() for take in takes] == [True, False, False, True]
        assert allowance.crowded
        allowance.resize(contexts[0], 0)
        await settle()
        assert [context.held for context in contexts] == [0, 600, 100, 25]
        assert not allowance.crowded
        with pytest.raises(InvalidRequestError, match=r"701 bytes .* 700: .*--max-in-flight"):
            await allowance.take(Context(), 701, "it")

    asyncio.run(scenario())


def test_requests_of_any_sizes_all_end_and_never_hold_more_than_the_limit():
    async def request(allowance, rng):
        body, scratch = (int(rng.choice([9, 99, 350]) * rng.random()) for _ in range(2))
        while True:
            context = Context()
            try:
                await allowance.take(context, body, "the body")
                for _ in range(rng.randrange(9)):
                    await asyncio.sleep(0)
                await allowance.take(context, body + scratch, "the call")
                assert allowance.used <= allowance.limit
                return await asyncio.sleep(0)
            except OverloadedError:
                pass
            finally:
                allowance.resize(context, 0)

    async def scenario():
        allowance, rng = Allowance(800), random.Random(0)
        await asyncio.wait_for(asyncio.gather(*(request(allowance, rng) for _ in range(300))), 30)
        assert allowance.used == 0

    asyncio.run(scenario())


def test_a_call_waits_for_room_past_its_timeout(tmp_path):
    async def scenario():
        async with in_process(tmp_path, max_in_flight=32 * MIB) as server:
            await server.create("b", capacity=9)
            await send(server, megabytes(1))
            server.hub.allowance.resize(unread := Context(), 20 * MIB)
            context = Context(RequestKey("c", 1), timeout=0)
            large = asyncio.create_task(server.give(commands.SAMPLE, Sample(20), context))
            await settle()
            assert "--max-in-flight" in server.hub.requests.progress("c")
            await server.give(commands.SAMPLE, Sample(1), Context(timeout=0))
            server.hub.allowance.resize(unread, 0)
            assert (await large).ids.shape == (20,)

    asyncio.run(scenario())


def test_stores_that_wait_for_a_learner_give_way_to_its_sample(tmp_path):
    async def scenario():
        async with in_process(tmp_path, max_in_flight=32 * MIB) as server:
            await server.create("b", kind="queue", capacity=8)
            await send(server, megabytes(8))
            stores = [asyncio.create_task(send(server, megabytes(8))) for _ in range(3)]
            await settle()
            assert (await server.give(commands.SAMPLE, Sample(8))).ids.shape == (8,)
            first, *later = await asyncio.gather(*stores, return_exceptions=True)
            assert first.ids.shape == (8,)
            assert [type(error) for error in later] == [OverloadedError] * 2
            assert (await server.give(commands.SIZE)).size == 8

    asyncio.run(scenario())


def test_stores_in_line_give_way_to_the_first_if_it_waits_for_their_memory(tmp_path):
    async def scenario():
        async with in_process(tmp_path, max_in_flight=32 * MIB) as server:
            field = {"path": ["x"], "dtype": "float32", "shape": [MIB]}
            await server.create("b", capacity=9, schema=[field])
            # Its conversion needs room beside its body.
            request = Store(pack_tree({("x",): np.zeros((1, MIB))}))
            contexts = [Context(request_bytes=8 * MIB) for _ in range(3)]
            for context in contexts:
                await server.hub.allowance.take(context, 8 * MIB, "the body")
            stores = [server.give(commands.STORE, request, context) for context in contexts]
            ends = await asyncio.wait_for(asyncio.gather(*stores, return_exceptions=True), 30)
            assert [type(end) for end in ends] == [Stored, Stored, OverloadedError]
            assert (await server.give(commands.SIZE)).size == 2

    asyncio.run(scenario())


def test_all_buffers_together_remember_a_bounded_number_of_channels():
    logs = [IdempotencyLog() for _ in range(4)]
    for log, count in zip(logs, [MAX_CHANNELS] * 3 + [1000], strict=True):
        for number in range(count):
            log.remember(CachedReply(str(number), 1, "store", b"done"))
    Allowance(GIB).kept.bound_channels(logs)
    assert [log.channel_count for log in logs] == [MAX_CHANNELS] * 3 + [1000]
    Allowance(64 * MIB).kept.bound_channels(logs)
    assert 30_000 < sum(log.channel_count for log in logs) <= 2 * MAX_CHANNELS
    assert logs[0].has_seen(RequestKey(str(MAX_CHANNELS - 1), 1))
    assert logs[3].channel_count == 1000


def test_replies_that_all_queues_keep_share_one_bound(tmp_path):
    async def scenario():
        async with in_process(tmp_path, max_in_flight=32 * MIB) as server:
            for name in "abcdef":
                await server.create(name, kind="queue", capacity=3)
                await send(server, megabytes(3), name)
                await server.give(commands.SAMPLE, Sample(3), Context(RequestKey(name, 1)), name)
                assert server.hub.allowance.used <= 8 * MIB
            again = await server.give(commands.SAMPLE, Sample(3), Context(RequestKey("f", 1)), "f")
            assert again.ids.shape == (3,)
            with pytest.raises(ConflictError, match="took effect, but its reply was lost"):
                await server.give(commands.SAMPLE, Sample(3), Context(RequestKey("a", 1)), "a")
            await server.give(commands.SIZE, None, Context(RequestKey("f", 2)), "a")
            await server.hub.delete("e", Context())
            assert server.hub.allowance.used == 0

    asyncio.run(scenario())


def test_an_unsent_reply_outlasts_those_that_were_sent(monkeypatch):
    kept, log = Allowance(10_000).kept, IdempotencyLog()

    def outcomes():
        return [reply.channel for reply in log.save().replies if reply.outcome]

    kept.remember(log, CachedReply("small", 1, "store", b"done"))
    kept.remember(log, CachedReply("unsent", 1, "sample", bytes(1000)))
    kept.set_unsent(RequestKey("unsent", 1), True)
    for channel in "abc":
        kept.remember(log, CachedReply(channel, 1, "sample", bytes(1000)))
    kept.expire()
    assert outcomes() == ["small", "unsent", "b", "c"]
    kept.free(1)
    assert outcomes() == ["small", "unsent", "c"]
    monkeypatch.setattr(kept_replies, "KEPT_SECONDS", -1)
    kept.expire()
    kept.free(1)
    assert outcomes() == ["small", "unsent"]
    monkeypatch.setattr(kept_replies, "UNSENT_SECONDS", -1)
    kept.free(1)
    assert (outcomes(), kept.size) == (["small"], 0)

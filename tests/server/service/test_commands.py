"""Commands run without a socket, a header or an encoder."""

import asyncio
import contextlib

import numpy as np
import pytest

from replayhub import (
    BufferNotFoundError,
    InvalidRequestError,
    ServerUnavailableError,
    WaitTimeoutError,
)
from replayhub.protocol import commands, messages
from replayhub.protocol.data.arrays import unpack
from replayhub.protocol.data.leaves import pack_tree
from replayhub_server.core.idempotency import RequestKey
from replayhub_server.service.commands.dispatch import describe, run
from replayhub_server.service.context import Context
from replayhub_server.service.hub import Hub
from replayhub_server.service.settings import Settings


@contextlib.asynccontextmanager
async def running(folder, **options):
    """Yields a function that runs a command on a buffer with these options."""
    hub = Hub(Settings(data_dir=folder), automatic_snapshots=False)
    hub.load()
    await hub.create("b", {"capacity": 10, **options}, Context(), exist_ok=True)

    def give(command, request=None, context=None, name="b"):
        return run(hub, command, name, request or command.request(), context or Context())

    try:
        yield give
    finally:
        await hub.close()


def store(*numbers):
    return messages.Store(pack_tree({("x",): np.array(numbers)}))


def values(leaves):
    return unpack(leaves[0], "x").tolist()


def test_every_command_has_a_handler_that_says_what_it_does():
    for command in commands.COMMANDS.values():
        assert describe(command).endswith("."), command.verb


def test_items_are_stored_updated_sampled_and_restored(tmp_path):
    async def scenario():
        async with running(tmp_path, kind="prioritized", epsilon=0) as give:
            ids = unpack((await give(commands.STORE, store(7, 8, 9))).ids, "ids").tolist()
            update = messages.UpdatePriorities(ids, [0.0, 1.0, 0.0])
            assert await give(commands.UPDATE_PRIORITIES, update) == messages.Applied(3, 0)
            await give(commands.SNAPSHOT)
            await give(commands.CLEAR)
            assert (await give(commands.SIZE)).size == 0
            await give(commands.RESTORE)
            assert values((await give(commands.SAMPLE, messages.Sample(3))).items) == [8, 8, 8]
            with pytest.raises(BufferNotFoundError, match="no buffer 'c'"):
                await give(commands.SIZE, name="c")

    asyncio.run(scenario())


def test_a_waiting_sample_is_served_by_a_store_unless_its_caller_has_gone(tmp_path):
    async def scenario():
        async with running(tmp_path, kind="queue") as give:
            with pytest.raises(WaitTimeoutError, match="it is empty"):
                await give(commands.SAMPLE, messages.Sample(2), Context(timeout=0))
            gone = asyncio.Event()
            first = asyncio.create_task(
                give(commands.SAMPLE, messages.Sample(2), Context(disconnected=gone.wait))
            )
            second = asyncio.create_task(give(commands.SAMPLE, messages.Sample(2)))
            gone.set()
            with pytest.raises(ServerUnavailableError, match="the client left"):
                await first
            await give(commands.STORE, store(1, 2, 3))
            assert values((await second).items) == [1, 2]

    asyncio.run(scenario())


def test_a_repeated_key_takes_effect_once_and_a_lost_change_is_reported(tmp_path):
    async def scenario():
        async with running(tmp_path) as give:
            context = Context(key=RequestKey("actor", 1))
            stored = await give(commands.STORE, store(1, 2), context)
            retry = Context(key=RequestKey("actor", 1))
            assert await give(commands.STORE, store(1, 2), retry) == stored
            same_run = Context(seen=context.acknowledged)
            assert ((await give(commands.SIZE, None, same_run)).size, same_run.lost) == (2, False)
        async with running(tmp_path) as give:
            next_run = Context(seen=context.acknowledged)
            assert ((await give(commands.SIZE, None, next_run)).size, next_run.lost) == (0, True)

    asyncio.run(scenario())


def test_a_published_value_is_fetched(tmp_path):
    async def scenario():
        async with running(tmp_path) as give:
            fetching = asyncio.create_task(give(commands.FETCH, name="weights"))
            tree = messages.Publish(store(4, 5).items)
            version = (await give(commands.PUBLISH, tree, name="weights")).version
            fetched = await fetching
            assert (fetched.version, values(fetched.value)) == (version, [4, 5])

    asyncio.run(scenario())


def test_a_repeated_sample_follows_the_schema_the_config_and_the_reply_limit(tmp_path):
    async def scenario():
        hub = Hub(Settings(data_dir=tmp_path), automatic_snapshots=False)
        options = {"capacity": 2, "kind": "prioritized", "alpha": 1, "beta": 1, "epsilon": 0}
        lifecycle, _ = await hub.create("b", options, Context(), exist_ok=False)

        async def weights(**context):
            request = messages.Sample(2, replace=False)
            rows = await run(hub, commands.SAMPLE, "b", request, Context(timeout=0, **context))
            assert sorted(values(rows.items)) == [7, 8]
            return sorted(unpack(rows.weights, "weights").tolist())

        with pytest.raises(WaitTimeoutError):
            await weights()
        items = messages.Store(store(7, 8).items, [1.0, 4.0])
        await run(hub, commands.STORE, "b", items, Context())
        assert await weights() == [0.25, 1]
        await lifecycle.configure({"beta": 0.5})
        assert await weights() == [0.5, 1]
        with pytest.raises(InvalidRequestError, match="the limit is 10 bytes"):
            await weights(reply_limit=10)
        await hub.close()

    asyncio.run(scenario())

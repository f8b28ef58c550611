"""What a call asks of the allowance covers what it allocates, and is not far above that."""

import asyncio
import tracemalloc

import msgspec
import numpy as np
import pytest

from in_process import in_process
from replayhub.protocol import commands
from replayhub.protocol.data.arrays import pack, unpack
from replayhub.protocol.data.frames import Coder, Stacking, Stacks
from replayhub.protocol.data.leaves import pack_tree
from replayhub.protocol.data.ragged import Ragged
from replayhub.protocol.messages import (
    Delete,
    Get,
    GetEpisodes,
    Publish,
    Request,
    RowShape,
    Sample,
    Store,
    Update,
    UpdatePriorities,
)
from replayhub_server.core.idempotency import RequestKey
from replayhub_server.service.context import Context

N = 100_000
# What a call may take without being charged, and the interpreter's own bookkeeping.
SLACK = 512 << 10


def numbers(count=N, dtype=np.float32):
    columns = {"obs": np.ones((count, 8), dtype), "next_obs": np.ones((count, 8), dtype)}
    columns |= {"reward": np.ones(count, np.float32), "terminated": np.arange(count) == count - 1}
    return pack_tree({(name,): column for name, column in columns.items()})


def texts(count=N // 10):
    return pack_tree({("text",): Ragged.of_text(["é" * 500] * count, (count,), "str")})


def images(count=300, *, coded=True):
    rng = np.random.default_rng(0)
    frames = np.tile(rng.integers(0, 255, (100, 100), np.uint8), (count, 2, 1, 1))
    frames[:, :, :10] = rng.integers(0, 255, (count, 2, 10, 100), np.uint8)
    stacking = Stacking("uint8", frames.shape[1:], 0)
    stacks = Stacks.of(stacking, (count,), Coder().code(frames, stacking), {})
    return pack_tree({("obs",): stacks if coded else frames})


PRIORITIZED = {"kind": "prioritized"}, lambda: Store(numbers(), episode=True)
RANDOM = {"kind": "random_replace"}, lambda: Store(numbers())
JOURNALED = {"durability": "journal"}, lambda: Store(numbers())
QUEUE = {"kind": "queue", "durability": "journal"}, lambda: Store(numbers())
TEXTS = {"capacity": N // 10}, lambda: Store(texts())
FRAMES = {"capacity": 300, "frames": {"obs": 0}}, lambda: Store(images())
PLAIN_IMAGES = {"capacity": 300}, lambda: Store(images(coded=False))

CASES = {
    "store": (JOURNALED, commands.STORE, lambda ids: Store(numbers())),
    "store past the capacity": (PRIORITIZED, commands.STORE, lambda ids: Store(numbers(3 * N))),
    "store at random": (RANDOM, commands.STORE, lambda ids: Store(numbers())),
    "store an episode": (PRIORITIZED, commands.STORE, lambda ids: Store(numbers(), episode=True)),
    "store doubles": (JOURNALED, commands.STORE, lambda ids: Store(numbers(dtype=np.float64))),
    "store integers": (JOURNALED, commands.STORE, lambda ids: Store(numbers(dtype=np.int8))),
    "store text": (TEXTS, commands.STORE, lambda ids: Store(texts())),
    "store frames": (FRAMES, commands.STORE, lambda ids: Store(images(301))),
    "store raw frames": (FRAMES, commands.STORE, lambda ids: Store(images(301, coded=False))),
    "store frames as arrays": (PLAIN_IMAGES, commands.STORE, lambda ids: Store(images())),
    "sample": (PRIORITIZED, commands.SAMPLE, lambda ids: Sample(N)),
    "sample distinct": (PRIORITIZED, commands.SAMPLE, lambda ids: Sample(N - 9, replace=False)),
    "sample distinct at random": (RANDOM, commands.SAMPLE, lambda ids: Sample(N, replace=False)),
    "sample returns": (PRIORITIZED, commands.SAMPLE, lambda ids: Sample(N, n_step=9, gamma=0.9)),
    "sample windows": (PRIORITIZED, commands.SAMPLE, lambda ids: Sample(999, sequence_length=99)),
    "sample episodes": (PRIORITIZED, commands.SAMPLE, lambda ids: Sample(2, whole_episodes=True)),
    "sample a queue": (QUEUE, commands.SAMPLE, lambda ids: Sample(N)),
    "sample text": (TEXTS, commands.SAMPLE, lambda ids: Sample(N // 10)),
    "sample raw frames": (FRAMES, commands.SAMPLE, lambda ids: Sample(600)),
    "sample frames": (FRAMES, commands.SAMPLE, lambda ids: Sample(600, coded_frames=True)),
    "get": (PRIORITIZED, commands.GET, lambda ids: Get(ids)),
    "get episodes": (PRIORITIZED, commands.GET_EPISODES, lambda ids: GetEpisodes(ids)),
    "ids": (RANDOM, commands.IDS, lambda ids: Request()),
    "epoch": (RANDOM, commands.EPOCH, lambda ids: RowShape()),
    "epoch of windows": (PRIORITIZED, commands.EPOCH, lambda ids: RowShape(sequence_length=9)),
    "get windows": (
        PRIORITIZED,
        commands.GET,
        lambda ids: Get(ids, sequence_length=3, skip_invalid=True),
    ),
    "sample offsets": (
        PRIORITIZED,
        commands.SAMPLE,
        lambda ids: Sample(9999, offsets={"reward": [*range(-50, 50)]}),
    ),
    "sample windows with burn-in": (
        PRIORITIZED,
        commands.SAMPLE,
        lambda ids: Sample(999, sequence_length=2, burn_in=99),
    ),
    "priorities": (
        PRIORITIZED,
        commands.UPDATE_PRIORITIES,
        lambda ids: UpdatePriorities(ids, pack(np.ones(N))),
    ),
    "update": (JOURNALED, commands.UPDATE, lambda ids: Update(ids, numbers()[:2])),
    "delete": (PRIORITIZED, commands.DELETE, lambda ids: Delete(ids)),
    "delete text": (TEXTS, commands.DELETE, lambda ids: Delete(ids)),
}


async def traced(call):
    """The most memory that `call` takes at a time, and what it still holds at its end."""
    tracemalloc.start()
    try:
        await call
        return tracemalloc.get_traced_memory()[::-1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", CASES)
def test_a_call_is_charged_for_what_it_allocates(tmp_path, case):
    (options, fill), command, make_request = CASES[case]

    async def scenario():
        async with in_process(tmp_path) as server:
            await server.create("b", **{"capacity": N} | options)
            request = make_request((await server.give(commands.STORE, fill())).ids)
            if "windows" in case or "episodes" in case:
                # An index that lasts is part of the buffer's reservation.
                await server.give(command, request)
            size = len(msgspec.msgpack.encode(request))
            context = Context(RequestKey("c", 1), request_bytes=size)
            peak, _ = await traced(server.give(command, request, context))
            return peak, context.needed - size

    peak, charged = asyncio.run(scenario())
    assert peak - SLACK <= charged <= 4 * peak + SLACK


@pytest.mark.parametrize("key", ["w", "a_rather_long_name_of_a_layer_" * 4])
def test_a_published_tree_is_charged_for_its_objects_too(tmp_path, key):
    tree = {("model", f"{key}{number}", "bias"): np.zeros((2, 1)) for number in range(4096)}
    body = msgspec.msgpack.encode(Publish(pack_tree(tree)))

    async def scenario():
        async with in_process(tmp_path) as server:

            async def publish():
                request = msgspec.msgpack.decode(bytes(bytearray(body)), type=Publish)
                await server.give(commands.PUBLISH, request, Context(request_bytes=len(body)))

            _, held = await traced(publish())
            fetched = await server.give(commands.FETCH)
            assert unpack(fetched.value[-1], "bias").shape == (2, 1)
            return held, server.hub.budget.reserved

    held, charged = asyncio.run(scenario())
    assert held <= charged <= 2 * held

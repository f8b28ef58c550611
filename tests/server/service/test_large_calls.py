"""A large call runs in a thread. Its own buffer waits for it, and nobody else does."""

import asyncio
import threading
import weakref

import numpy as np
import pytest

from in_process import in_process
from replayhub import BufferNotFoundError, ServerUnavailableError, WaitTimeoutError
from replayhub.protocol import commands
from replayhub.protocol.data.arrays import unpack
from replayhub.protocol.data.leaves import pack_tree
from replayhub.protocol.messages import Delete, Ride, Rider, Sample, Store, UpdatePriorities
from replayhub_server.api.management import list_buffers
from replayhub_server.api.request import HttpRequest
from replayhub_server.core.episodes.index import Episodes
from replayhub_server.core.idempotency import RequestKey
from replayhub_server.persistence.serials import Serials
from replayhub_server.service.commands import dispatch
from replayhub_server.service.context import Context

LARGE = 100_000


def store(start, stop, **options):
    return Store(pack_tree({("x",): np.arange(start, stop)}), **options)


def values(rows):
    return unpack(rows.items[0], "x").tolist()


class Gate:
    """While it is closed, a change in a thread stops halfway."""

    def __init__(self):
        self._open, self.reached = threading.Event(), 0
        self._open.set()

    def pass_through(self):
        if threading.current_thread() is not threading.main_thread():
            self.reached += 1
            assert self._open.wait(30)

    async def stop(self, call):
        """Start a call, and return its task once it has stopped."""
        self._open.clear()
        before, task = self.reached, asyncio.create_task(call)
        while self.reached == before:
            assert not task.done(), "it did not run in a thread"
            await asyncio.sleep(0.001)
        return task

    def open(self):
        self._open.set()


@pytest.fixture
def gate(monkeypatch):
    gate, apply = Gate(), Episodes.apply
    monkeypatch.setattr(Episodes, "apply", lambda *given: (gate.pass_through(), apply(*given)))
    yield gate
    gate.open()


@pytest.fixture
def run(tmp_path):
    def run(scenario, **options):
        async def main():
            async with in_process(tmp_path) as server:
                await server.create("b", **{"capacity": 10 * LARGE} | options)
                await asyncio.wait_for(scenario(server), 60)
                assert server.hub.allowance.used == server.hub.allowance.kept.size

        asyncio.run(main())

    return run


async def started(call):
    task = asyncio.create_task(call)
    for _ in range(5):
        await asyncio.sleep(0)
    return task


def test_other_buffers_are_served_and_its_own_calls_see_all_of_it(run, gate):
    async def scenario(server):
        await server.create("other", capacity=10)
        context = Context(RequestKey("c", 1))
        large = await gate.stop(server.give(commands.STORE, store(0, LARGE), context))
        await server.give(commands.STORE, store(0, 3), name="other")
        assert (await server.give(commands.SIZE, name="other")).size == 3
        assert "working on it" in server.hub.requests.progress("c")
        size = await started(server.give(commands.SIZE))
        assert not size.done()
        gate.open()
        assert (await size).size == (await large).ids.shape[0] == LARGE

    run(scenario)


@pytest.mark.parametrize("count", [3, 2_000_000])
def test_a_store_that_outruns_the_reserved_ids_waits_for_the_disk_in_a_thread(
    run, monkeypatch, count
):
    threads, write = [], Serials._write

    def noting(serials, value):
        threads.append(threading.current_thread())
        write(serials, value)

    async def scenario(server):
        serials = server.hub.find("b").service.resources.serials
        serials.take(serials._reserved - serials._next - 2)
        last = serials.take(1)
        monkeypatch.setattr(Serials, "_write", noting)
        ids = unpack((await server.give(commands.STORE, store(0, count))).ids, "ids")
        assert len(ids) == count
        assert ids[0] > last
        assert threads
        assert threading.main_thread() not in threads

    run(scenario)


def test_a_writers_largest_store_of_plain_items_needs_no_thread(run, gate):
    async def scenario(server):
        await server.give(commands.STORE, store(0, 1))
        await server.give(commands.STORE, store(1, 25_000))
        assert ((await server.give(commands.SIZE)).size, gate.reached) == (25_000, 0)

    run(scenario)


@pytest.mark.parametrize("numbered", [False, True])
def test_a_small_update_waits_for_a_large_call_and_then_releases_a_sample(run, gate, numbered):
    async def scenario(server):
        first = unpack((await server.give(commands.STORE, store(0, 2, priorities=[0, 0]))).ids, "")

        def update(place, priority, sequence):
            request = UpdatePriorities([int(first[place])], [priority])
            if not numbered:
                return server.give(commands.UPDATE_PRIORITIES, request)
            return server.give(commands.APPLY_UPDATES, Ride((Rider("c", sequence, request),)))

        sample = await started(server.give(commands.SAMPLE, Sample(1)))
        await update(1, 2.0, 1)
        assert values(await sample) == [1]
        large = await gate.stop(server.give(commands.STORE, store(0, LARGE)))
        behind = await started(update(0, 3.0, 2))
        assert not behind.done()
        gate.open()
        await asyncio.gather(large, behind)

    run(scenario, kind="prioritized", epsilon=0)


def test_the_time_behind_a_large_call_is_not_part_of_a_timeout(run, gate):
    async def scenario(server):
        large = await gate.stop(server.give(commands.STORE, store(0, LARGE)))
        served = await started(server.give(commands.SAMPLE, Sample(2), Context(timeout=0)))
        lacking = await started(server.give(commands.SAMPLE, Sample(LARGE), Context(timeout=0)))
        gate.open()
        assert values(await served) == [0, 1]
        with pytest.raises(WaitTimeoutError, match=f"holds {LARGE - 2:,} items"):
            await lacking
        await large

    run(scenario, kind="queue")


@pytest.mark.parametrize("first_try_left", [False, True])
def test_a_call_that_is_sent_again_while_it_runs_takes_effect_once(run, gate, first_try_left):
    async def scenario(server):
        gone = asyncio.Event()
        for number, command, request in [
            (1, commands.STORE, store(0, 3 * LARGE)),
            (2, commands.SAMPLE, Sample(LARGE)),
        ]:
            key = RequestKey("c", number)
            first = await gate.stop(
                server.give(command, request, Context(key, disconnected=gone.wait))
            )
            if first_try_left:
                gone.set()
            second = await started(server.give(command, request, Context(key)))
            third = await started(server.give(command, request, Context(key)))
            gate.open()
            assert bytes((await first).ids.data) == bytes((await third).ids.data)
            await asyncio.gather(second, return_exceptions=True)
            gone.clear()
        assert (await server.give(commands.SIZE)).size == 2 * LARGE

    run(scenario, kind="queue")


def test_a_large_call_whose_client_left_before_its_turn_does_nothing(run, gate):
    async def scenario(server):
        gone = asyncio.Event()
        large = await gate.stop(server.give(commands.STORE, store(0, LARGE)))
        left = await started(
            server.give(commands.SAMPLE, Sample(LARGE), Context(disconnected=gone.wait))
        )
        gone.set()
        with pytest.raises(ServerUnavailableError, match="the client left"):
            await left
        gate.open()
        await large
        assert (await server.give(commands.SIZE)).size == LARGE

    run(scenario, kind="queue")


def test_a_call_that_waits_does_not_keep_the_reply_of_the_one_that_it_came_behind(run, gate):
    async def scenario(server):
        await server.give(commands.STORE, store(0, LARGE))
        large = await gate.stop(server.give(commands.SAMPLE, Sample(LARGE)))
        lacking = await started(server.give(commands.SAMPLE, Sample(1)))
        gate.open()
        arrays = weakref.ref((await large).items[0].data.obj)
        del large
        while arrays() is not None:
            await asyncio.sleep(0.001)
        await server.give(commands.STORE, store(7, 8))
        assert values(await lacking) == [7]

    run(scenario, kind="queue")


@pytest.mark.parametrize("call", ["delete", "restore"])
def test_discarded_contents_are_freed_in_a_thread_although_a_learner_waits(run, call):
    async def scenario(server):
        await server.give(commands.STORE, store(0, 10))
        await server.give(commands.SAMPLE, Sample(10))
        await server.give(commands.SNAPSHOT)
        learner = await started(server.give(commands.SAMPLE, Sample(10)))
        threads, service = [], server.hub.find("b").service
        weakref.finalize(
            service.buffer.contents.columns, lambda: threads.append(threading.current_thread())
        )
        await (
            server.hub.delete("b", Context()) if call == "delete" else server.give(commands.RESTORE)
        )
        assert [thread is threading.main_thread() for thread in threads] == [False]
        learner.cancel()
        await asyncio.gather(learner, return_exceptions=True)

    run(scenario, kind="queue")


def test_a_large_reply_that_is_asked_for_again_is_charged_like_the_first(run):
    async def scenario(server):
        await server.give(commands.STORE, store(0, LARGE))
        await server.give(commands.SAMPLE, Sample(LARGE), Context(RequestKey("c", 1)))
        retry = Context(RequestKey("c", 1))
        await dispatch.run(server.hub, commands.SAMPLE, "b", Sample(LARGE), retry)
        assert retry.held > 40 * LARGE
        server.hub.allowance.resize(retry, 0)

    run(scenario, kind="queue")


def test_listing_buffers_lets_other_calls_in_between(run):
    async def scenario(server):
        for name in "cdefghij":
            await server.create(name, capacity=1)
        http = HttpRequest({"method": "GET", "query_string": b"", "headers": []}, None)
        listing = await started(list_buffers(server.hub, "", http))
        await server.give(commands.STORE, store(0, 1), name="j")
        assert [info.size for info in (await listing).buffers] == [0] * 8 + [1]

    run(scenario)


@pytest.mark.parametrize("kind", ["uniform", "queue"])
def test_a_store_that_releases_a_crowd_lets_other_calls_in_between(run, kind):
    async def scenario(server):
        crowd = [await started(server.give(commands.SAMPLE, Sample(300))) for _ in range(100)]
        service = server.hub.find("b").service
        storing = asyncio.create_task(server.give(commands.STORE, store(0, 30_001)))
        while not (drawn := service.buffer.counters.sampled):
            await asyncio.sleep(0)
        assert drawn < 30_000
        last = await server.give(commands.SAMPLE, Sample(1), Context(timeout=0))
        await storing
        xs = [x for sample in crowd for x in values(await sample)] + values(last)
        assert xs == list(range(30_001)) if kind == "queue" else len(xs) == 30_001

    run(scenario, kind=kind)


def test_a_request_with_many_updates_lets_other_calls_in_between(run):
    async def scenario(server):
        ids = (await server.give(commands.STORE, store(0, 5000))).ids
        update = UpdatePriorities(ids, [2.0] * 5000)
        riders = [Rider("u", n, update_priorities=update) for n in range(1, 31)]
        context = Context(request_bytes=30 * ids.data.nbytes)
        ride = await started(server.give(commands.APPLY_UPDATES, Ride(riders), context))
        buffer = server.hub.find("b").service.buffer
        assert 0 < buffer.counters.priority_updates < 30 * 5000
        await ride
        assert buffer.counters.priority_updates == 30 * 5000

    run(scenario, kind="prioritized")


def test_large_and_small_calls_keep_their_order_in_a_queue(run):
    async def scenario(server):
        sizes = [LARGE, 3, LARGE + 1, 1, 2 * LARGE, 5]
        starts = np.cumsum([0, *sizes]).tolist()
        samples = [await started(server.give(commands.SAMPLE, Sample(n))) for n in sizes[::-1]]
        stores = map(store, starts, starts[1:])
        await asyncio.gather(*(server.give(commands.STORE, request) for request in stores))
        drawn = [x for sample in samples for x in values(await sample)]
        assert drawn == list(range(starts[-1]))

    run(scenario, kind="queue")


def test_learners_with_large_batches_let_a_large_store_and_a_snapshot_through(run):
    async def scenario(server):
        stop = asyncio.Event()

        async def learn():
            while not stop.is_set():
                await server.give(commands.SAMPLE, Sample(LARGE))

        await server.give(commands.STORE, store(0, 10))
        learners = [await started(learn()) for _ in range(3)]
        await server.give(commands.STORE, store(0, LARGE))
        assert (await server.give(commands.SNAPSHOT)).file_bytes > 8 * LARGE
        stop.set()
        await asyncio.gather(*learners)

    run(scenario)


def test_waiting_windows_of_more_shapes_than_are_kept_still_time_out(run):
    async def scenario(server):
        for start in range(0, LARGE, 1000):
            await server.give(commands.STORE, store(start, start + 1000, episode=True))
        waits = [
            server.give(commands.SAMPLE, Sample(1, sequence_length=n), Context(timeout=0.05))
            for n in range(1001, 1009)
        ]
        for error in await asyncio.gather(*waits, return_exceptions=True):
            assert isinstance(error, WaitTimeoutError)

    run(scenario)


def test_a_snapshot_a_restore_and_a_delete_wait_for_a_large_change(run, gate):
    async def scenario(server):
        ids = (await server.give(commands.STORE, store(0, LARGE))).ids
        for follow, size in [
            (lambda: server.give(commands.SNAPSHOT), 2 * LARGE),
            (lambda: server.give(commands.RESTORE), 2 * LARGE),
            (lambda: server.give(commands.CLEAR), 0),
        ]:
            large = await gate.stop(server.give(commands.STORE, store(0, LARGE)))
            following = await started(follow())
            gate.open()
            await asyncio.gather(large, following)
            assert (await server.give(commands.SIZE)).size == size
        large = await gate.stop(server.give(commands.DELETE, Delete(ids)))
        deleting = await started(server.hub.delete("b", Context()))
        gate.open()
        assert (await large).stale == LARGE
        await deleting
        with pytest.raises(BufferNotFoundError):
            await server.give(commands.SIZE)

    run(scenario, durability="journal")


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_large_draw_from_a_queue_is_answered_again_after_a_restart(tmp_path, snapshot):
    async def scenario():
        for first in (True, False):
            async with in_process(tmp_path) as server:
                if first:
                    await server.create("b", kind="queue", capacity=LARGE, durability="journal")
                    await server.give(commands.STORE, store(0, LARGE))
                context = Context(RequestKey("c", 1), timeout=0)
                rows = await server.give(commands.SAMPLE, Sample(LARGE), context)
                assert values(rows) == list(range(LARGE))
                assert server.hub.allowance.kept.size > 8 * LARGE
                if snapshot:
                    await server.give(commands.SNAPSHOT)

    asyncio.run(scenario())

"""`samples_per_insert` holds for the whole buffer, as it does on one server."""

import asyncio
import contextlib
import multiprocessing
import operator
import pickle
import random
import threading
import time

import httpx
import numpy as np
import pytest

import replayhub
from awaiting import waits_at_server
from harness import numbered, steps, until, waiting
from interrupting import Interrupter
from paced_clients import act, learn
from replayhub import SchemaError, WaitTimeoutError


def balance(buffer):
    info = buffer.info()
    ratio, min_size = info.config["samples_per_insert"], info.config["min_size"]
    return ratio * (info.inserted - min_size) - info.sampled


def passes(call, *arguments, **options):
    try:
        call(*arguments, timeout=0, **options)
    except WaitTimeoutError:
        return False
    return True


def drain(buffer, n=1):
    """How many items can be sampled before the limiter waits."""
    for count in range(0, 1000, n):
        if not passes(buffer.sample, n):
            return count
    raise AssertionError("the limiter does not hold")


@pytest.mark.parametrize("seed", range(6))
def test_random_calls_pass_and_wait_exactly_as_on_one_server(client, shared_server, seed):
    rng = random.Random(seed)
    options = {
        "kind": rng.choice(["uniform", "prioritized"]),
        "sampler": rng.choice([None, None, "newest"]),
        "capacity": 300,
        "min_size": rng.choice([1, 7, 20]),
        "samples_per_insert": rng.choice([0.5, 1, 3]),
        "tolerance": rng.choice([None, 0, 10]),
    }
    options = {name: value for name, value in options.items() if value is not None}
    with shared_server.client() as alone:
        pair = [one.create_buffer("twin", **options) for one in (alone, client)]
        # Each has a client of its own, which has to find out what the others did.
        handles = [pickle.loads(pickle.dumps(pair[1])) for _ in range(3)]
        seen = set()
        for _ in range(150):
            n, what = rng.choice([1, 3, 16, 40]), rng.random()
            change = rng.choice(
                [{"samples_per_insert": r, "tolerance": t} for r, t in ((2, 5), (None, None))]
                + [{"min_size": 11}, {"samples_per_insert": 0.25}]
            )
            outcomes = []
            for buffer in (pair[0], rng.choice(handles)):
                if what < 0.04:
                    outcomes.append(buffer.configure(**change))
                elif what < 0.5:
                    outcomes.append(passes(buffer.extend, numbered(0, n)))
                else:
                    outcomes.append(passes(buffer.sample, n))
            assert outcomes[0] == outcomes[1]
            seen.add(outcomes[0])
        assert seen >= {True, False}
        assert len({(info.inserted, info.sampled) for info in (b.info() for b in pair)}) == 1
        alone.delete_buffer("twin")


@pytest.mark.parametrize(("seed", "actors", "learners"), [(0, 6, 1), (1, 1, 4), (2, 4, 3)])
def test_the_balance_stays_within_one_batch_of_the_tolerance_with_many_processes(
    make, seed, actors, learners
):
    rng = random.Random(seed)
    ratio, tolerance, most, n = rng.choice([1, 2, 4]), rng.choice([0, 8, 50]), 12, 16
    buffer = make("prioritized", 600, min_size=24, samples_per_insert=ratio, tolerance=tolerance)
    buffer.extend(steps(0, 24, "terminated"))
    total = 576
    jobs = [(act, k, total // actors, most) for k in range(actors)]
    jobs += [(learn, k, total * ratio // n // learners, n) for k in range(learners)]
    start = multiprocessing.get_context("spawn").Process
    processes = [start(target=job, args=(buffer, *arguments)) for job, *arguments in jobs]
    for process in processes:
        process.start()
    try:
        deadline, before = time.monotonic() + 150, buffer.info()
        while any(process.is_alive() for process in processes):
            assert time.monotonic() < deadline, before.waiting
            # Shards are not read at one instant, so judge each side by the other's later count.
            after = buffer.info()
            assert ratio * (before.inserted - 24) - after.sampled <= tolerance + ratio * most
            assert ratio * (after.inserted - 24) - before.sampled >= -tolerance - n
            before = after
            time.sleep(0.01)
        assert [process.exitcode for process in processes] == [0] * len(jobs)
    finally:
        for process in processes:
            process.kill()
    assert (buffer.info().inserted, balance(buffer)) == (24 + total, 0)


def test_a_crowd_of_stores_passes_one_at_a_time_in_its_order(make, background):
    buffer = make(capacity=3000, samples_per_insert=1, tolerance=0)
    buffer.extend(numbered(0, 11))
    crowd = []
    for count in range(1, 9):
        crowd.append(background(buffer.extend, numbered(0, 10)))
        waiting(buffer, count)
    for count, store in enumerate(crowd, 1):
        buffer.sample(10)
        store.result(20)
        if count < len(crowd):
            waiting(buffer, len(crowd) - count)
        assert len(buffer) == 11 + 10 * count


def test_timeouts_info_and_the_dashboard_give_the_whole_buffers_reason(
    make, background, shared_shards
):
    buffer = make(samples_per_insert=2, tolerance=2)
    buffer.extend(numbered(0, 90))
    reason = (
        r"the limiter waits for samples: sampling is 178 items behind, past the tolerance of 2 "
        r"\(0 sampled, and the target is .* = 2 \* \(90 - 1\) = 178\)"
    )
    with pytest.raises(
        WaitTimeoutError, match=f"^no room in '{buffer.name}' within 0.1 s: {reason}$"
    ):
        buffer.add({"x": 0}, timeout=0.1)
    with pytest.raises(SchemaError):
        buffer.add({"y": 0})
    with buffer.writer() as writer:
        writer.add({"x": 0})
        with pytest.raises(WaitTimeoutError, match=reason):
            writer.flush(timeout=0.5)
        until(lambda: "178 items behind" in str(buffer.info().waiting))
        pages = [f"{server.url}/metrics" for server in shared_shards]
        line = f'replayhub_waiting_requests{{buffer="{buffer.name}",call="store"}} 1'
        until(lambda: any(line in httpx.get(page).text for page in pages))
        buffer.sample(200)
    reason = "the limiter waits for inserts: sampling is 20 items ahead, past"
    with pytest.raises(WaitTimeoutError, match=reason), buffer.batches(1, timeout=0.1) as batches:
        next(batches)
    learner = background(buffer.sample, 1)
    until(lambda: reason in str(buffer.info().waiting))
    buffer.configure(samples_per_insert=None)
    assert len(learner.result(20)) == 1


def test_running_clients_obey_a_limiter_that_another_sets(make):
    buffer = make(capacity=300)
    other = pickle.loads(pickle.dumps(buffer))
    buffer.extend(numbered(0, 300))
    with buffer.batches(30, prefetch=0, timeout=0.1) as batches:
        next(batches)
        other.configure(samples_per_insert=1, tolerance=70)
        for _ in range(3):
            next(batches)
        with pytest.raises(WaitTimeoutError, match="90 items ahead"):
            next(batches)
    assert buffer.info().sampled == 120


@pytest.mark.parametrize("timeout", [20, 0])
def test_a_learner_that_lacks_items_lets_stores_pass_also_before_it_knows_of_the_limiter(
    make, background, timeout
):
    buffer = make("fifo", samples_per_insert=None if timeout else 1)
    buffer.extend(numbered(0, 2))
    other = pickle.loads(pickle.dumps(buffer))

    def sample():
        return until(lambda: passes(buffer.sample, 10)) if not timeout else buffer.sample(10)

    learner = background(sample)
    if timeout:
        waiting(buffer)
    other.configure(samples_per_insert=1, tolerance=0)
    actor = background(lambda: [other.add({"x": x}) for x in range(2, 10)])
    assert learner.result(20)
    actor.result(20)


def test_windows_and_episodes_count_their_steps(make):
    buffer = make(samples_per_insert=2, tolerance=0)
    buffer.add_episode(steps(0, 10, "terminated"))
    assert passes(buffer.sample_episodes, 1)
    assert passes(buffer.sample, 2, sequence_length=3)
    assert drain(buffer) == 18 - 10 - 6 + 1


def test_draws_that_consume_are_held_back_also_as_an_async_clients_leases(make, client):
    fifo = make(sampler="oldest", max_times_sampled=1)
    other = pickle.loads(pickle.dumps(fifo))

    async def main():
        async with replayhub.AsyncClient(client.url) as own:
            buffer = await own.buffer(fifo.name)
            await buffer.size()
            other.configure(samples_per_insert=0.5, tolerance=0)
            fifo.extend(numbered(0, 20))
            assert (await buffer.sample(6))["x"].tolist() == list(range(6))
            assert fifo.sample(5)["x"].tolist() == list(range(6, 11))
            with pytest.raises(WaitTimeoutError, match="1 item ahead"):
                await buffer.sample(1, timeout=0)

    asyncio.run(main())
    assert (drain(fifo), len(fifo)) == (0, 9)


def test_a_buffer_on_disk_is_held_to_it_too(client):
    buffer = client.create_buffer(
        "b", capacity=300, storage="disk", samples_per_insert=1, tolerance=20
    )
    images = np.ones((30, 64, 64), np.uint8)
    buffer.extend({"image": images}, timeout=5)
    with pytest.raises(WaitTimeoutError, match="the limiter waits for samples"):
        buffer.add({"image": images[0]}, timeout=0)
    assert buffer.sample(30, timeout=5)["image"].all()
    with buffer.writer() as writer:
        writer.extend({"image": images})
    assert len(buffer) == 60


def test_a_restore_takes_the_balance_back(make):
    buffer = make(samples_per_insert=1, tolerance=0)
    buffer.extend(numbered(0, 60))
    name = buffer.snapshot().name
    assert drain(buffer, 10) == 60
    buffer.restore(name)
    assert drain(buffer, 10) == 60


def test_a_copy_onto_shards_starts_in_balance_and_a_resize_keeps_it(client, shared_server):
    with shared_server.client() as alone:
        source = alone.create_buffer("source", capacity=90, samples_per_insert=2, tolerance=0)
        source.extend(numbered(0, 90))
        copy = source.copy_to(client, "copy")
        alone.delete_buffer("source")
    assert drain(copy) == 1
    copy.configure(capacity=30)
    goes_on_exactly(copy)


def test_a_dead_clients_ticket_expires(start_server):
    prelude = "import replayhub.protocol.limiter as l; l.TICKET_SECONDS = 1.5"
    servers = [start_server(prelude=prelude, reimport=False) for _ in range(2)]
    with replayhub.Client([server.url for server in servers]) as client:
        buffer = client.create_buffer("b", capacity=10, samples_per_insert=1)
        buffer.add({"x": 0})
        for server in servers:
            ticket = {"side": "store", "name": "dead", "count": 100}
            httpx.post(f"{server.url}/v1/buffers/b/join-line", json=ticket).raise_for_status()
        with pytest.raises(WaitTimeoutError, match="first lets earlier stores pass"):
            buffer.add({"x": 1}, timeout=0)
        buffer.add({"x": 1}, timeout=20)


@pytest.fixture
def uneven(servers):
    """A buffer with a balance of 0, whose shards' own balances are far from that."""
    with replayhub.Client([server.url for server in servers], timeout=20) as client:
        buffer = client.create_buffer("b", capacity=300, samples_per_insert=2, tolerance=0)
        buffer.extend(numbered(0, 1))
        ids = buffer.extend(numbered(1, 300))
        buffer.delete(ids[100:])
        buffer.sample(598)
        assert drain(buffer) == 1
        yield buffer


def goes_on_exactly(buffer):
    """From a balance of -1."""
    assert passes(buffer.extend, numbered(0, 5))
    assert not passes(buffer.extend, numbered(0, 5))
    assert drain(buffer) == 10


def test_the_limiter_holds_while_each_shard_is_lost_and_when_it_is_back(uneven, servers):
    for server in servers:
        server.stop()
        goes_on_exactly(uneven)
        # A new client has never seen that shard.
        goes_on_exactly(pickle.loads(pickle.dumps(uneven)))
        with pytest.raises(WaitTimeoutError, match=f"1 item ahead.*no answer from {server.url}"):
            uneven.sample(1, timeout=0)
        server.start()
        until(lambda: not uneven.info().problems)
        goes_on_exactly(uneven)


def test_the_balance_outlasts_a_crash_that_takes_a_shards_counters_back(uneven, servers):
    for server in servers:
        server.crash()
        until(lambda: "lost" not in str(uneven.info().problems))
        goes_on_exactly(uneven)
        goes_on_exactly(pickle.loads(pickle.dumps(uneven)))
        # The line's shard may be the next to crash, and then only running clients know.
        goes_on_exactly(uneven)


def test_new_clients_agree_on_a_shard_that_nobody_has_seen(uneven, servers):
    saved = pickle.dumps(uneven)
    for server in servers:
        server.stop()
    for server in servers[:2]:
        server.start()
    actor, learner = pickle.loads(saved), pickle.loads(saved)
    actor.extend(numbered(0, 5), timeout=0)
    assert drain(learner) == 11
    goes_on_exactly(actor)
    servers[2].start()
    until(lambda: not learner.info().problems)
    assert balance(learner) == -2
    assert not passes(learner.sample, 1)


def test_waiting_calls_move_to_the_next_shards_line(uneven, servers, background):
    learner = background(uneven.sample, 1)
    waiting(uneven)
    (holder,) = [s for s in servers if s.url + ":" in uneven.info().waiting[0]]
    holder.kill()
    uneven.extend(numbered(0, 1))
    assert len(learner.result(20)) == 1


@pytest.mark.parametrize("seed", range(2))
def test_no_crash_of_a_shard_deadlocks_free_running_clients(servers, background, seed):
    rng, urls, ended = random.Random(seed), [server.url for server in servers], threading.Event()
    options = {"capacity": 600, "samples_per_insert": 2, "tolerance": 8, "exist_ok": True}
    options["durability"] = ("snapshot", "journal")[seed]
    clients = [replayhub.Client(urls) for _ in range(5)]
    buffers, calls = [client.create_buffer("b", **options) for client in clients], [0] * 5

    def repeat(number):
        buffer = buffers[number]
        with contextlib.closing(clients[number]):
            while not ended.is_set():
                buffer.extend(numbered(0, 6)) if number < 3 else buffer.sample(12)
                calls[number] += 1

    def all_go_on():
        goals = [count + 5 for count in calls]
        until(lambda: all(map(operator.ge, calls, goals)) or any(job.done() for job in jobs))

    jobs = [background(repeat, number) for number in range(5)]
    try:
        for server in rng.sample(servers, 3):
            all_go_on()
            server.crash()
        all_go_on()
    finally:
        ended.set()
        with replayhub.Client(urls) as client:
            client.buffer("b").configure(samples_per_insert=None)
    for job in jobs:
        job.result(30)
    # Each call of either side is worth 12 of the balance, and a crash may miscount those under way.
    assert abs(sum(calls[:3]) - sum(calls[3:])) <= 2 + 5 * 4


def test_waiting_async_stores_can_be_cancelled_and_hold_up_no_other_call(client):
    async def main():
        async with replayhub.AsyncClient(client.url) as own:
            buffer = await own.create_buffer("b", capacity=99, samples_per_insert=1, tolerance=0)
            await buffer.extend(numbered(0, 5))
            stores = [asyncio.create_task(buffer.extend(numbered(0, 4))) for _ in range(30)]
            await waits_at_server(buffer)
            await buffer.sample(4)
            await asyncio.wait(stores, return_when=asyncio.FIRST_COMPLETED)
            for store in stores:
                store.cancel()
            assert not (await asyncio.wait(stores, timeout=20))[1]
            assert await buffer.size() == 9
            # No ticket of theirs is left.
            await buffer.sample(4)
            await buffer.extend(numbered(0, 4), timeout=0)

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
def test_signals_lose_no_item_that_a_draw_under_the_limiter_consumed(make):
    options = {"sampler": "oldest", "max_times_sampled": 1, "samples_per_insert": 1}
    fifo, rows = make(capacity=9000, tolerance=10**9, **options), []
    interrupter = Interrupter(KeyboardInterrupt)
    fifo.extend(numbered(0, 2000))
    with interrupter.signals(0.01) as run:
        while interrupter.count < 100 and len(rows) < 400:
            run(lambda: rows.append(fifo.sample(4, timeout=0)))
    while len(rows) < 500:
        rows.append(fifo.sample(4, timeout=0))
    assert [x for batch in rows for x in batch["x"]] == list(range(2000))
    assert interrupter.count

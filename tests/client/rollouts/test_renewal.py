"""A lease lasts as long as its batch, its client and its process."""

import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading

import pytest
from torch.utils.data import DataLoader, IterableDataset

import replayhub
import replayhub.integrations.torch  # It changes how a loader's workers pickle batches.
from harness import contents, numbered, until, waiting
from interrupting import Interrupter
from programs import source_environment
from replayhub import ConflictError, ServerUnavailableError, WaitTimeoutError

pytestmark = pytest.mark.also_on_shards

SHORT = 1.0
# Items that come back within a test did not wait for this to run out.
LONG = 3600


@pytest.fixture
def queue(make):
    queue = make("queue", 12)
    for start in range(0, 12, 2):
        queue.extend(numbered(start, start + 2))
    return queue


def journaled(client):
    queue = client.create_buffer("q", kind="queue", capacity=12, durability="journal")
    queue.extend(numbered(0, 12))
    return queue


def leased(queue):
    return queue.info().leased_items


def outlast(queue, seconds):
    """Wait until a lease that was taken now, and that nobody renews, has run out."""
    held = leased(queue)
    queue.take(1, lease=seconds)
    until(lambda: leased(queue) <= held)


def test_a_lease_is_renewed_while_any_batch_refers_to_it(queue, caplog):
    held = [
        queue.take(2, lease=SHORT),
        queue.take(2, lease=SHORT).torch(),
        queue.take(2, lease=SHORT).select([0]).select([0]),
        replayhub.concat([queue.take(2, lease=SHORT)]),
        copy.deepcopy(queue.take(2, lease=SHORT)),
    ]
    outlast(queue, 1.5 * SHORT)
    assert leased(queue) == 10
    held[1].ack()
    del held
    assert queue.take(10)["x"].tolist() == [0, 1, *range(4, 12)]
    assert caplog.text.count("dropped without ack() or release()") == 1


@pytest.mark.one_server("it counts one server's requests")
def test_one_thread_renews_many_leases_in_one_request(make, monkeypatch):
    queue, threads, sizes = make("queue", 200), set(), []
    queue.extend(numbered(0, 200))
    call_once = queue._backend.call_once

    def spy(command, request):
        threads.add(threading.current_thread())
        sizes.append(len(getattr(request, "leases", ())))
        return call_once(command, request)

    monkeypatch.setattr(queue._backend, "call_once", spy)
    held = [queue.take(1, lease=2) for _ in range(200)]
    until(lambda: sum(sizes) >= 400)
    assert max(sizes) >= 20
    assert [thread.daemon for thread in threads] == [True]
    for batch in held:
        batch.ack()


@pytest.mark.parametrize("idle_seconds", [0.01, LONG])
def test_the_thread_ends_when_idle_or_closed_and_starts_again(
    client, queue, monkeypatch, idle_seconds
):
    monkeypatch.setattr("replayhub._leasing.thread._IDLE_SECONDS", idle_seconds)
    for _ in range(2):
        with queue.take(2):
            busy = [each for each in queue._renewer._threads.values() if each.renewals]
            thread = busy[0]._thread
            until(thread.is_alive)
        if idle_seconds == LONG:
            client.close()
        until(lambda thread=thread: not thread.is_alive())


def test_a_lease_survives_a_crash_of_the_server(server):
    with server.client() as client:
        queue = journaled(client)
        with queue.take(5, lease=2 * SHORT):
            server.crash()
            outlast(queue, 2.5 * SHORT)
        assert contents(queue) == list(range(5, 12))


def test_a_restore_of_one_buffer_does_not_hold_up_the_renewals_of_another(
    start_server, background, tmp_path
):
    gate = tmp_path / "gate"
    prelude = f"""
        import os, time
        from replayhub_server.persistence.folder import BufferFolder
        promote = BufferFolder.promote
        def slowly(*arguments):
            while not os.path.exists({str(gate)!r}):
                time.sleep(0.01)
            return promote(*arguments)
        BufferFolder.promote = slowly
    """
    with start_server(prelude=prelude, reimport=False).client() as client:
        queue, other = journaled(client), client.create_buffer("other", kind="queue", capacity=1)
        other.add({"x": 0})
        with other.take(1, lease=SHORT), queue.take(5, lease=SHORT):
            restored = background(other.restore, other.snapshot())
            try:
                until(lambda: "being restored" in str(other.info().problems))
                outlast(queue, 1.5 * SHORT)
            finally:
                gate.touch()
            restored.result()
        assert (len(queue), len(other)) == (7, 0)


def test_an_exception_is_not_hidden_by_an_outage_and_its_batch_is_released_later(server):
    with server.client() as client:
        queue = journaled(client)
        batch = queue.take(5, lease=LONG)
        server.kill()
        with pytest.raises(ZeroDivisionError), batch:
            _ = 1 / 0
        server.start()
        assert queue.take(12)["x"].tolist() == list(range(12))


def test_an_ack_that_got_no_answer_can_be_repeated(server, start_proxy):
    proxy = start_proxy(server)
    with replayhub.Client(proxy.url, timeout=0.3) as client:
        queue = journaled(client)
        batch = queue.take(5)
        proxy.drop(b"/ack", then=server.kill)
        with pytest.raises(ServerUnavailableError):
            batch.ack()
        server.start()
        batch.ack()
        assert contents(queue) == list(range(5, 12))


def test_a_take_that_got_no_answer_strands_nothing(server, start_proxy):
    proxy = start_proxy(server)
    with replayhub.Client(proxy.url, timeout=0.3) as client:
        queue = journaled(client)
        proxy.drop(b"/take", then=server.kill)
        with pytest.raises(ServerUnavailableError):
            queue.take(5, lease=LONG)
        server.start()
        assert queue.take(12, timeout=20)["x"].tolist() == list(range(12))


def test_closing_the_client_releases_its_batches(client, queue):
    with replayhub.Client(client.url) as other:
        batch = other.buffer(queue.name).take(8, lease=LONG)
    assert leased(queue) == 0
    with pytest.raises(ConflictError, match="has ended"):
        batch.ack()


@pytest.mark.parametrize("killed", [False, True])
def test_the_items_of_a_process_that_ends_come_back(client, queue, killed):
    code = (
        f"import replayhub; queue = replayhub.Client({client.url!r}).buffer({queue.name!r})\n"
        f"batch = queue.take(8, lease={SHORT if killed else LONG}); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=source_environment(), **pipes) as child:
        child.stdout.readline()
        assert leased(queue) == 8
        if killed:
            child.kill()
        assert child.communicate(b"\n", timeout=20)[1] == b""
    assert queue.take(12)["x"].tolist() == list(range(12))


def test_an_exit_releases_the_batch_of_a_client_that_was_dropped(client, queue):
    code = (
        "import gc, math, time, replayhub\n"
        f"batch = replayhub.Client({client.url!r}).buffer({queue.name!r}).take(8, lease={LONG})\n"
        # A thread that is awake would notice the drop, and leave the lease to run out.
        "threads = list(batch._lease._renewer._threads.values())\n"
        "while any(thread._wakes_at == math.inf for thread in threads): time.sleep(0.01)\n"
        "del batch, threads; gc.collect()"
    )
    subprocess.run([sys.executable, "-c", code], env=source_environment(), check=True, timeout=60)
    assert leased(queue) == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_renews_nor_releases_its_parents_leases(queue):
    context = multiprocessing.get_context("fork")
    done = context.Event()
    short, long = queue.take(4, lease=SHORT), queue.take(4, lease=LONG)

    def work():
        with queue.take(1, lease=SHORT):
            done.wait(60)

    child = context.Process(target=work)
    child.start()
    try:
        until(lambda: leased(queue) == 9)
        del short
        until(lambda: leased(queue) == 5)
    finally:
        done.set()
        child.join()
    assert child.exitcode == 0
    long.ack()
    assert contents(queue) == [0, 1, 2, 3, 9, 10, 11]


def test_a_pickled_batch_is_renewed_and_acked_by_whoever_loads_it(client, queue):
    with replayhub.Client(client.url) as other:
        loaded = pickle.loads(pickle.dumps(other.buffer(queue.name).take(8, lease=SHORT)))
    outlast(queue, 1.5 * SHORT)
    loaded.ack()
    assert contents(queue) == [8, 9, 10, 11]
    # Once the lease has ended, the pickle has only the rows.
    assert client.url.encode() not in pickle.dumps(loaded)
    assert pickle.loads(pickle.dumps(loaded))["x"].tolist() == list(range(8))


class Taken(IterableDataset):
    def __init__(self, queue):
        self.queue = queue

    def __iter__(self):
        for _ in range(2):
            yield self.queue.take(2, lease=LONG).torch()


@pytest.mark.filterwarnings("ignore")
def test_batches_from_a_loaders_workers_are_acked_after_those_have_ended(queue):
    batches = list(DataLoader(Taken(queue), batch_size=None, num_workers=2))
    assert leased(queue) == 8
    for batch in batches:
        batch.ack()
    assert sorted(contents(queue) + replayhub.concat(batches)["x"].tolist()) == list(range(12))


def stride(client):
    return 13 if "," in client.url else 1


def test_a_take_that_is_interrupted_anywhere_leaves_its_items_to_the_next(client, make):
    queue, got = make("queue", 3, max_deliveries=1), []

    def fill():
        if not len(queue):
            for x in range(3):
                queue.add({"x": x})

    def take_again():
        with queue.take(3, timeout=10) as batch:
            assert batch["x"].tolist() == [0, 1, 2]

    fill()
    take_again()
    Interrupter(KeyboardInterrupt).everywhere(
        lambda: got.append(queue.take(3, lease=LONG)), fill, take_again, stride(client)
    )
    assert (len(got), queue.dropped()) == (1, [])


def test_an_ack_that_is_interrupted_anywhere_can_be_repeated(client, make):
    queue, held = make("queue", 3), []

    def take():
        for x in range(3):
            queue.add({"x": x}, timeout=0)
        held[:] = [queue.take(3)]

    def ack():
        held[0].ack()

    Interrupter(TimeoutError).everywhere(ack, take, ack, stride(client))
    assert len(queue) == 0


def test_a_take_that_is_interrupted_as_it_waits_takes_nothing_later(make, background):
    queue = make("queue", 12)

    def interrupt():
        waiting(queue)
        os.kill(os.getpid(), signal.SIGINT)

    background(interrupt)
    with pytest.raises(KeyboardInterrupt):
        queue.take(2, lease=LONG)
    queue.extend(numbered(0, 2))
    batch = queue.take(2)
    assert batch["x"].tolist() == [0, 1]
    with pytest.raises(WaitTimeoutError):
        queue.take(1, timeout=0)

"""An exception from a signal handler always arrives, and nothing is lost or doubled."""

import ast
import contextlib
import functools
import itertools
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest

import replayhub
from harness import contents, numbered, until, waiting
from interrupting import Interrupter
from replayhub import ServerUnavailableError, WaitTimeoutError
from replayhub.protocol.interrupts import unless_interrupt

pytestmark = [
    pytest.mark.also_on_shards,
    # An interrupt can come between the making of a socket and the first statement that holds it.
    pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning"),
]


class Everything(
    TimeoutError, ConnectionError, BlockingIOError, ValueError, TypeError, IndexError, KeyError
):
    """Nearly any `except` of a built-in class would catch it."""


class Ours(ServerUnavailableError, WaitTimeoutError):
    """As from a handler that calls the SDK itself."""


KINDS = [Everything, Ours, KeyboardInterrupt]


def drain(take):
    rows = []
    with contextlib.suppress(WaitTimeoutError):
        while True:
            rows += take()["x"].tolist()
    return rows


@pytest.mark.parametrize("kind", KINDS)
def test_every_signal_in_a_loop_of_samples_arrives(make, kind):
    buffer, interrupter = make(), Interrupter(kind)
    buffer.extend(numbered(0, 100))
    known = dict(zip(buffer.ids().tolist(), contents(buffer), strict=True))

    def sample():
        batch = buffer.sample(32)
        assert batch["x"].tolist() == [known[one] for one in batch.ids.tolist()]

    with interrupter.signals() as run:
        while interrupter.count < 340:
            run(sample)


@pytest.mark.parametrize("how", ["iterator", "prefetch", "new iterators", "sample"])
def test_signals_lose_no_batch_of_a_queue(make, how):
    queue, interrupter, rows, stored = make("queue", 9000), Interrupter(KeyboardInterrupt), [], 0
    batches = queue.batches(4, prefetch=int(how == "prefetch"), timeout=0)

    def take():
        if how == "sample":
            rows.append(queue.sample(4, timeout=0))
            return
        for batch in queue.batches(4, timeout=0) if how == "new iterators" else batches:
            rows.append(batch)
            break

    with interrupter.signals() as run:
        while interrupter.count < 300:
            if stored < 4 * len(rows) + 100:
                queue.extend(numbered(stored, stored := stored + 400))
            run(take)
    rest = drain(batches.__next__)
    assert [x for batch in rows for x in batch["x"]] + rest == list(range(stored))


@pytest.mark.parametrize("kind", [Everything, Ours])
@pytest.mark.parametrize("how", ["iterator", "prefetch", "sample"])
def test_a_queue_loses_nothing_wherever_it_is_interrupted(make, how, kind):
    queue, rows = make("queue", 30_000), []
    queue.extend(numbered(0, 3000))
    stored = 3000
    batches = queue.batches(3, prefetch=int(how == "prefetch"), timeout=0)
    take = functools.partial(queue.sample, 3, timeout=0) if how == "sample" else batches.__next__

    def go_on():
        nonlocal stored
        rows.append(take())
        if stored < 3 * len(rows) + 30:
            queue.extend(numbered(stored, stored := stored + 300))

    go_on()
    Interrupter(kind).everywhere(lambda: rows.append(take()), after=go_on)
    got = [x for batch in rows for x in batch["x"]]
    assert got == list(range(len(got)))
    batches.close()
    assert stored - len(got) - len(queue) in ((0, 3) if how == "prefetch" else (0,))


@pytest.mark.parametrize("how", ["short", "merge", "drop", "episodes"])
def test_a_pass_goes_on_wherever_it_is_interrupted(make, how):
    buffer, interrupter = make(), Interrupter(TimeoutError)
    for start in range(0, 21, 7):
        buffer.add_episode(numbered(start, start + 7))
    sizes = {"short": [8, 8, 5], "merge": [8, 13], "drop": [8, 8], "episodes": [7, 7, 7]}[how]
    for place in itertools.count(0, 7):
        batches, got = buffer.episodes() if how == "episodes" else buffer.epoch(8, how), []
        if not interrupter.at_place(place, functools.partial(got.extend, batches)):
            break
        got.extend(batches)
        assert list(map(len, got)) == sizes
        assert len({x for batch in got for x in batch["x"].tolist()}) == sum(sizes)
    assert interrupter.count > 10


def test_a_pass_that_has_ended_or_was_closed_asks_the_server_nothing(make, client):
    buffer = make()
    buffer.add_episode(numbered(0, 21))
    ended, closed = buffer.epoch(8, "drop"), buffer.episodes()
    assert len(list(ended)) == 2
    closed.close()
    client.delete_buffer(buffer.name)
    assert (next(ended, None), next(closed, None)) == (None, None)


def test_an_interrupt_arrives_while_another_exception_is_being_handled(make):
    buffer = make()

    def call():
        try:
            raise LookupError
        except LookupError:
            buffer.info()

    Interrupter(KeyboardInterrupt).everywhere(call)


def test_an_interrupt_arrives_while_a_value_is_quoted_for_an_error(make):
    class Interrupted:
        def __repr__(self):
            time.sleep(60)

    buffer = make()
    with alarm(0.2):
        buffer.add({"x": Interrupted()})


def test_a_with_block_that_is_interrupted_leaves_the_batch_ahead_to_the_next(make):
    queue = make("queue")
    queue.extend(numbered(0, 8))
    with contextlib.suppress(KeyboardInterrupt), queue.batches(2, prefetch=1) as batches:
        next(batches)
        raise KeyboardInterrupt
    assert drain(lambda: queue.sample(2, timeout=0)) == list(range(2, 8))


@contextlib.contextmanager
def alarm(seconds, kind=TimeoutError, before=lambda: None):
    """The block must end in the handler's exception."""

    def handler(number, frame):
        before()
        raise kind("from the handler")

    usual = signal.signal(signal.SIGALRM, handler)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with pytest.raises(kind, match="from the handler"):
            yield
    finally:
        signal.signal(signal.SIGALRM, usual)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def test_an_interrupted_wait_takes_nothing_that_comes_later(make, client):
    queue = make("queue")
    queue.add({"x": 0})
    with alarm(0.2):
        queue.sample(2)
    until(lambda: not queue.info().waiting)
    queue.extend(numbered(1, 4))
    with replayhub.Client(client.url) as other:
        assert other.buffer(queue.name).sample(2)["x"].tolist() == [0, 1]
    assert queue.sample(2)["x"].tolist() == [2, 3]


def take_for_nobody(queue, writer):
    """Interrupt a sample that the server has answered."""
    queue.info()

    def answer():
        waiting(writer)
        writer.extend(numbered(0, 2))

    with alarm(0.2, before=answer):
        queue.sample(2)


@pytest.mark.one_server("it needs a request that waits at the server")
def test_clearing_a_queue_also_drops_the_batch_of_an_interrupted_call(make):
    queue = make("queue")
    take_for_nobody(queue, queue)
    assert queue.sample(2, timeout=0)["x"].tolist() == [0, 1]
    take_for_nobody(queue, queue)
    queue.clear()
    assert drain(lambda: queue.sample(2, timeout=0)) == []


@pytest.mark.parametrize("kind", ["uniform", "queue"])
def test_a_store_that_is_repeated_takes_effect_once(make, kind):
    buffer, starts, ids = make(kind, 30_000), itertools.count(0, 6), []
    items = {"x": np.zeros(6, np.int64)}

    def fill():
        items["x"][:] = np.arange(6) + next(starts)

    def store():
        ids.append(buffer.extend(items))

    fill()
    store()
    Interrupter(Everything).everywhere(store, before=fill, after=store)
    stored = list(range(next(starts)))
    assert sorted(contents(buffer)) == stored
    assert buffer.get(np.concatenate(ids))["x"].tolist() == stored


def test_a_store_that_is_not_repeated_stores_all_or_none(make):
    buffer, starts = make(capacity=3_000_000), itertools.count(0, 1500)
    interrupter = Interrupter(KeyboardInterrupt)
    buffer.extend(numbered(start := next(starts), start + 1500))
    with interrupter.signals(0.003) as run:
        while interrupter.count < 100:
            run(functools.partial(buffer.extend, numbered(start := next(starts), start + 1500)))
            if start > 2_000_000:
                break
    rows = np.array(contents(buffer))
    assert len(np.unique(rows)) == len(rows)
    assert set(np.bincount(rows // 1500)) <= {0, 1500}


@pytest.mark.one_server("it needs a request that waits at the server")
def test_the_same_items_are_stored_anew_after_another_call(make):
    queue = make("queue", 1)
    queue.add({"x": 0})

    def make_room():
        waiting(queue)
        queue.sample(1)

    with alarm(0.2, before=make_room):
        queue.add({"x": 1})
    assert queue.sample(1)["x"] == 1
    queue.add({"x": 1})
    assert contents(queue) == [1]


def test_no_update_is_lost_wherever_a_learner_is_interrupted(make):
    buffer, places = make("prioritized", 9000), itertools.count()
    ids = buffer.extend(numbered(0, 2000))
    batches, given = buffer.batches(8), []
    next(batches)

    def step():
        batches.update_priorities(ids[[place := next(places)]], [2.0])
        given.append(place)
        next(batches)

    Interrupter(Everything).everywhere(step)
    batches.close()
    assert (buffer.get(ids[given]).priorities == 2).all()
    assert buffer.info().priority_updates == (buffer.get(ids).priorities == 2).sum()


@pytest.mark.parametrize("how", ["close", "drop", "client"])
def test_an_interrupt_while_closing_arrives_and_closing_again_sends_the_rest(make, client, how):
    buffer, values, held = make("prioritized"), itertools.count(2), []
    ids = buffer.extend(numbered(0, 3))
    value = None

    def open_one():
        nonlocal value
        held[:] = [buffer.batches(2)]
        next(held[0])
        held[0].update_priorities(ids, [value := next(values)] * 3)

    def close():
        {"close": held[0].close, "client": client.close}[how]() if how != "drop" else held.clear()

    def check():
        client.close() if how == "drop" else close()
        assert (buffer.get(ids).priorities == value).all()

    Interrupter(Everything).everywhere(close, before=open_one, after=check)


@pytest.mark.one_server("shards use the same connections, at thousands of places")
def test_an_interrupt_arrives_while_a_client_connects_and_reads_an_error(make, client):
    name, clients = make().name, []

    def new_client():
        clients[:] = [replayhub.Client(client.url.replace("127.0.0.1", "localhost"))]

    def call():
        with contextlib.suppress(replayhub.ConflictError):
            clients[0].create_buffer(name, capacity=1)

    new_client()
    call()
    Interrupter(Everything).everywhere(call, before=new_client, after=call)


@pytest.mark.parametrize("kind", [TimeoutError, ConnectionError, SystemExit])
@pytest.mark.parametrize("state", ["refuses", "does not answer", "does not read"])
def test_an_interrupt_ends_a_call_to_a_server_that_is_down(state, kind):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if state != "refuses":
            listener.listen()
        client = replayhub.Client(f"127.0.0.1:{listener.getsockname()[1]}", timeout=100)
        value = np.zeros(32 << 20 if state == "does not read" else 1, np.uint8)
        started = time.monotonic()
        with alarm(0.2, kind):
            client.publish("x", value)
        client.close()
        assert time.monotonic() - started < 20


class _Handlers:
    def method(self, number, frame):
        del number, frame
        raise OSError("from the handler")

    __call__ = method


def _uninstalls_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    _fail()


def _fail():
    raise OSError("from the handler")


@pytest.mark.parametrize(
    "handler",
    [_Handlers(), _Handlers().method, functools.partial(_Handlers.method, 0), _uninstalls_itself],
)
def test_any_form_of_handler_is_told_from_ordinary_code(handler):
    def caught(call):
        try:
            call()
        except unless_interrupt(OSError):
            return True

    usual = signal.signal(signal.SIGUSR1, handler)
    try:
        assert caught(_fail)
        with pytest.raises(OSError, match="from the handler"):
            caught(lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_no_finalizer_of_the_sdk_would_drop_an_interrupt():
    for path in Path(replayhub.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            name = getattr(node, "name", None) or getattr(node, "attr", None)
            assert name not in ("__del__", "finalize", "WeakSet", "WeakKeyDictionary"), path


def test_an_interrupt_that_meets_a_dropped_iterator_of_a_lost_server_arrives(server):
    with server.client(timeout=100) as client:
        buffer = client.create_buffer("b", capacity=1)
        batches = buffer.batches(1)
        batches.update_priorities([buffer.add({"x": 0})], [2])
        server.kill()
        with alarm(0.2):
            del batches
            time.sleep(0)
        with pytest.raises(ServerUnavailableError):
            client.close()

"""A signal handler may raise, flush or close at any place in a writer's calls."""

import contextlib
import itertools
import math
import random
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest

from harness import contents, no_collection, numbered, waiting
from replayhub import (
    Field,
    InvalidRequestError,
    SchemaError,
    ServerUnavailableError,
    WaitTimeoutError,
)

# Among them, each class that the writer catches or raises itself.
CLASSES = (
    *(KeyboardInterrupt, SystemExit, KeyError, OverflowError, ValueError, TypeError, TimeoutError),
    *(InvalidRequestError, SchemaError, WaitTimeoutError, ServerUnavailableError),
)
SCHEMA = {
    "x": Field("int64"),
    "twin": Field("float32", (2,)),
    "truncated": Field("bool"),
}


def run_with_handler(call, position, action, *, lines=False):
    """Run `action` as a handler at that position of `call`. Returns whether it got so far.

    CPython runs handlers when a function starts, and after it has called C. With `lines`, the
    positions are those at which a debugger lets one run.
    """
    positions, reached = itertools.count(), []
    events = ("line",) if lines else ("call", "c_return")

    def handler(frame, event, argument):
        ours = frame.f_code is not run_with_handler.__code__
        if ours and event in events and next(positions) == position:
            reached.append(True)
            action()
        return handler

    install = sys.settrace if lines else sys.setprofile
    # Python drops what is raised in the finalizers of other tests' garbage.
    with no_collection():
        try:
            install(handler)
            call()
        finally:
            install(None)
    return bool(reached)


def is_interrupted(call, position, kind, **options):
    """False once the position lies past the call's end. The exception must arrive as it is."""
    error = kind("from the handler")

    def interrupt():
        raise error

    try:
        reached = run_with_handler(call, position, interrupt, **options)
    except BaseException as arrived:
        if arrived is not error:
            raise
        return True
    assert not reached, f"{kind.__name__} vanished at position {position}"
    return False


def block(x):
    x = np.asarray(x)
    return {"x": x, "twin": np.stack([x, -x], -1).astype(np.float32), "truncated": x < 0}


def converted(x):
    return {"x": x, "twin": [x, -x], "truncated": False}


# By name: the writer's options, how many items a call takes, and the call for items from x on.
CALLS = {
    "add": ({}, 1, lambda writer, x: partial(writer.add, block(x))),
    "add with conversions": ({}, 1, lambda writer, x: partial(writer.add, converted(x), 2)),
    "add with max_backlog": (
        {"max_backlog": 1},
        1,
        lambda writer, x: partial(writer.add, block(x)),
    ),
    "extend": ({}, 7, lambda writer, x: partial(writer.extend, block(range(x, x + 7)))),
    "vector": ({"num_envs": 2}, 2, lambda writer, x: partial(writer.add, block([x, x + 1]))),
}


def whole_rows(buffer):
    stored = buffer.get(buffer.ids())
    assert np.array_equal(stored["twin"], block(stored["x"])["twin"])
    return stored["x"].tolist()


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_interrupted_has_taken_nothing(make, name):
    options, count, prepare = CALLS[name]
    buffer, x = make(capacity=10**5, schema=SCHEMA), count
    with buffer.writer(batch_size=3, flush_interval=0.001, **options) as writer:
        prepare(writer, 0)()
        # Each round starts at another place in a batch.
        for kind in CLASSES:
            for position in itertools.count():
                if not is_interrupted(prepare(writer, x), position, kind):
                    break
            assert position > 3
            x += count
    assert whole_rows(buffer) == list(range(x))


@pytest.mark.parametrize("name", ["add", "add with max_backlog", "extend"])
def test_an_interrupted_call_takes_nothing_with_groups_and_late_fields(make, name):
    options, count, prepare = CALLS[name]
    schema = SCHEMA | {"score": Field("float32", late=True)}
    buffer = make("queue", 1000, schema=schema, group_by="x", group_size=2)
    with buffer.writer(batch_size=3, flush_interval=0.001, **options) as writer:
        prepare(writer, 0)()
        for position in itertools.count():
            if not is_interrupted(prepare(writer, count), position, KeyError):
                break
    assert whole_rows(buffer) == list(range(2 * count))


@pytest.mark.parametrize("name", CALLS)
def test_at_any_line_a_call_takes_all_of_its_items_or_none(make, name):
    options, count, prepare = CALLS[name]
    buffer, starts, taken = make(capacity=10**5, schema=SCHEMA), itertools.count(0, count), set()
    with buffer.writer(batch_size=3, **options) as writer:
        for position in itertools.count():
            prepare(writer, x := next(starts))()
            taken.add(x)
            if not is_interrupted(prepare(writer, next(starts)), position, SystemExit, lines=True):
                break
    stored = whole_rows(buffer)
    assert stored == sorted(set(stored))
    assert taken <= set(stored[::count])
    assert stored == [x for start in stored[::count] for x in range(start, start + count)]


def test_a_writers_first_call_can_be_interrupted(make):
    buffer = make(capacity=10**5, schema=SCHEMA)
    for position in itertools.count(0, 3):
        with buffer.writer() as writer:
            add = CALLS["add"][2](writer, position)
            if not is_interrupted(add, position, CLASSES[position % len(CLASSES)]):
                break
            add()
    assert whole_rows(buffer) == list(range(0, position + 1, 3))


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("method", ["end_episode", "flush", "close"])
def test_the_other_calls_can_be_repeated_after_an_interrupt(make, method, lines):
    buffer, x = make(capacity=10**5, schema=SCHEMA), 0
    for kind in (KeyboardInterrupt, InvalidRequestError, WaitTimeoutError):
        for position in itertools.count():
            with buffer.writer(flush_interval=math.inf) as writer:
                writer.extend(block([x, x + 1]))
                x += 2
                if not is_interrupted(getattr(writer, method), position, kind, lines=lines):
                    break
                getattr(writer, method)()
                assert method == "end_episode" or len(buffer) == x
    assert whole_rows(buffer) == list(range(x))
    ends = buffer.get(buffer.ids())["truncated"].tolist()
    assert ends == [False, method == "end_episode"] * (x // 2)


def test_an_interrupt_never_hides_that_items_were_dropped(client):
    for position in itertools.count():
        with client.create_buffer("b", capacity=10).writer(flush_interval=math.inf) as writer:
            writer.extend(numbered(0, 3))
            client.delete_buffer("b")
            client.create_buffer("b", capacity=10, schema={"y": Field("int8")})
            with pytest.raises(SchemaError, match="dropped those 3"):  # noqa: PT012
                interrupted = False
                interrupted = is_interrupted(writer.flush, position, KeyboardInterrupt)
                writer.flush()
        client.delete_buffer("b")
        if not interrupted:
            break


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_handler_can_flush_and_take_a_snapshot(make, name, lines):
    options, count, prepare = CALLS[name]
    buffer, x = make(capacity=10**5, schema=SCHEMA, durability="none"), count
    with buffer.writer(batch_size=3, flush_interval=math.inf, timeout=20, **options) as writer:
        prepare(writer, 0)()

        def save():
            writer.flush()
            assert len(buffer) in (x, x + count)
            if position % 50 == 0:
                buffer.snapshot()

        for position in itertools.count():
            reached = run_with_handler(prepare(writer, x), position, save, lines=lines)
            x += count
            if not reached:
                break
    assert whole_rows(buffer) == list(range(x))


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("name", ["add", "extend"])
def test_after_a_handler_has_closed_it_a_call_is_stored_or_refused(make, name, lines):
    _, count, prepare = CALLS[name]
    buffer, x = make(capacity=10**5, schema=SCHEMA), 0
    for position in itertools.count():
        writer, reached = buffer.writer(batch_size=3, timeout=20), True
        prepare(writer, x)()
        x += count
        with contextlib.suppress(InvalidRequestError):
            reached = run_with_handler(prepare(writer, x), position, writer.close, lines=lines)
            x += count
        writer.close()
        if not reached:
            break
    assert whole_rows(buffer) == list(range(x))


@pytest.mark.parametrize("outer", ["flush", "close"])
@pytest.mark.parametrize("inner", ["flush", "close"])
def test_a_handler_can_wait_inside_a_wait(make, outer, inner):
    buffer = make(capacity=1000)
    for x in itertools.count():
        with buffer.writer(flush_interval=math.inf, timeout=20) as writer:
            writer.add({"x": x})
            if not run_with_handler(getattr(writer, outer), x, getattr(writer, inner)):
                break
    assert contents(buffer) == list(range(x + 1))


@pytest.mark.also_on_shards
def test_a_handler_can_flush_inside_the_sdks_other_calls(make):
    buffer, other = make(capacity=10**4, durability="none"), make()
    other.extend(numbered(0, 9))
    added = itertools.count()
    with buffer.writer(flush_interval=math.inf, timeout=20) as writer, other.batches(4) as batches:

        def save():
            writer.flush()
            if position % 100 == 0:
                buffer.snapshot()

        for call in (lambda: buffer.sample(1), lambda: next(batches), buffer.info):
            writer.add({"x": next(added)})
            writer.flush()
            for position in itertools.count(0, 5):
                writer.add({"x": next(added)})
                if not run_with_handler(call, position, save):
                    break
    assert contents(buffer) == list(range(next(added)))


@contextlib.contextmanager
def handling(handler):
    """The timer counts CPU time, and leaves the alarm to pytest's timeout."""
    previous = signal.signal(signal.SIGPROF, handler)
    try:
        with no_collection():
            yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@pytest.mark.also_on_shards
def test_real_signals_lose_and_double_nothing(make):
    buffer, delays, x = make(capacity=10**6), random.Random(0), 0
    with buffer.writer(batch_size=128) as writer, handling(signal.default_int_handler) as after:
        for _ in range(50):
            with contextlib.suppress(KeyboardInterrupt):
                after(delays.uniform(1e-5, 1e-3))
                while True:
                    writer.add({"x": x})
                    x += 1
    assert contents(buffer) == list(range(x))


def test_an_interrupted_close_keeps_its_items(make, background):
    queue = make("queue", 2)
    writer = queue.writer()
    writer.extend(numbered(0, 6))
    waiting(queue)
    ctrl_c = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    ctrl_c.start()
    with pytest.raises(KeyboardInterrupt):
        writer.close()
    closing = background(writer.close)
    assert [queue.sample(2)["x"].tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    closing.result()

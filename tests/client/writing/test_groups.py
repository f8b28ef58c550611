"""A writer of a blocking buffer with groups, whose later items must pass those that wait."""

import contextlib
import logging
import math
import time

import numpy as np
import pytest

import replayhub
from harness import contents, until, waiting
from nginx import Nginx, plain_config
from replayhub import Field, InvalidRequestError, WaitTimeoutError
from replayhub._transport import retry

pytestmark = pytest.mark.also_on_disk

SCHEMA = {"key": Field("int64"), "x": Field("int64")}
# Room for one group of two.
OPTIONS = {"kind": "queue", "capacity": 2, "group_by": "key", "group_size": 2, "schema": SCHEMA}


def add(writer, *xs, **more):
    """The tens of x are its key."""
    for x in xs:
        writer.add({"key": x // 10, "x": x, **more})


def groups(queue, count):
    return [queue.sample(1)["x"].tolist() for _ in range(count)]


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"max_backlog": 202}])
def test_an_item_completes_its_group_from_far_behind_waiting_ones(make, options):
    queue, keys = make(**OPTIONS), range(1, 101)
    with queue.writer(timeout=20, **options) as writer:
        add(writer, 0, *(10 * key + member for key in keys for member in (0, 1)), 1)
        assert groups(queue, 101) == [[10 * key, 10 * key + 1] for key in (0, *keys)]


@pytest.mark.parametrize("key", [Field("int64"), Field("str")])
def test_an_item_that_is_added_after_the_waiting_request_passes_it(make, key):
    queue = make(**OPTIONS | {"schema": SCHEMA | {"key": key}})
    with queue.writer(timeout=20) as writer:

        def add(x):
            writer.add({"key": str(x // 10) if key.dtype == "str" else x // 10, "x": x})

        for x in (0, 10, 11):
            add(x)
        waiting(queue)
        add(1)
        assert groups(queue, 2) == [[0, 1], [10, 11]]


def test_a_refused_item_follows_when_another_writer_opens_its_group(
    make, shared_server, start_proxy, background
):
    queue, proxy = make(**OPTIONS), start_proxy(shared_server)
    queue.add({"key": 0, "x": 0})
    opening = background(queue.add, {"key": 2, "x": 20})
    waiting(queue)
    with replayhub.Client(proxy.url) as other, other.buffer(queue.name).writer() as writer:
        add(writer, 10, 11)
        waiting(queue, 2)
        proxy.delay(b"reserved_only")
        add(writer, 21)
        until(lambda: proxy.faults)
        queue.add({"key": 0, "x": 1})
        assert groups(queue, 1) == [[0, 1]]
        opening.result()
        proxy.release.set()
        assert groups(queue, 2) == [[20, 21], [10, 11]]


@pytest.mark.parametrize("seed", range(3))
def test_interleaved_groups_arrive_whole_and_in_order(make, background, seed):
    schema = SCHEMA | {"tokens": Field("int32", (None,)), "note": Field("str", late=True)}
    queue = make("queue", 12, group_by="key", group_size=4, schema=schema)
    # Each key forms several groups.
    keys = np.random.default_rng(seed).permutation(np.arange(240) % 20)
    members = [np.flatnonzero(keys == key).reshape(-1, 4).tolist() for key in range(20)]

    def act():
        with queue.writer(batch_size=7, timeout=20) as writer:
            for x, key in enumerate(keys):
                item = {"key": key, "x": x, "tokens": np.full(x % 5, x, np.int32)}
                writer.add(item | ({"note": str(x)} if x % 7 else {}))

    def fill():
        for _ in range(0, 240, 7):
            with queue.take(1, missing="note") as batch:
                queue.update(batch.ids, {"note": [str(batch["x"][0])]})

    others, seen = [background(act), background(fill)], []
    for _ in range(60):
        batch = queue.sample(1)
        seen.append(xs := batch["x"].tolist())
        assert batch["note"] == list(map(str, xs))
        assert [row.tolist() for row in batch["tokens"]] == [[x] * (x % 5) for x in xs]
    for other in others:
        other.result()
    assert sorted(seen) == sorted(group for of_key in members for group in of_key)


def test_flush_waits_for_the_items_that_were_passed_and_close_gives_them_up(make):
    queue = make(**OPTIONS)
    writer = queue.writer(flush_interval=math.inf)
    add(writer, 0, 10, 11)
    with pytest.raises(WaitTimeoutError):
        writer.flush(0)
    waiting(queue)
    add(writer, 1)

    def holds_two():
        with pytest.raises(WaitTimeoutError) as raised:
            writer.flush(0.1)
        return "holds 2 items" in str(raised.value)

    until(holds_two)
    assert contents(queue) == [0, 1]
    with pytest.raises(WaitTimeoutError, match="gave those 2 up"):
        writer.close(0)
    until(lambda: not queue.info().waiting)
    assert groups(queue, 1) == [[0, 1]]
    assert not len(queue)


def test_a_dropped_writer_still_delivers(make):
    queue = make(**OPTIONS)
    add(queue.writer(flush_interval=math.inf), 0, 10, 11, 1)
    assert groups(queue, 2) == [[0, 1], [10, 11]]


def test_items_that_pass_make_room_in_a_short_backlog(make):
    queue = make("queue", 50, group_by="key", group_size=50, schema=SCHEMA)
    writer = queue.writer(max_backlog=3, flush_interval=math.inf, timeout=20)
    for x, key in enumerate([0, 1, 1, *[0] * 49]):
        writer.add({"key": key, "x": x})
    with pytest.raises(WaitTimeoutError):
        writer.flush(0)
    assert groups(queue, 1) == [[0, *range(3, 52)]]
    writer.close()
    assert contents(queue) == [1, 2]


@pytest.mark.parametrize(("most", "advice"), [(4, "max_backlog"), (None, "batch_size")])
def test_a_backlog_full_of_waiting_items_is_named(make, monkeypatch, caplog, most, advice):
    monkeypatch.setattr(retry, "FIRST_NOTICE_SECONDS", 0)
    queue, count = make(**OPTIONS), most or 8 * 1024
    queue.add({"key": -1, "x": -1})
    writer = queue.writer(max_backlog=most, timeout=0.2)
    writer.extend({"key": np.arange(count), "x": np.arange(count)})
    cause = f"holds {count:,} items.*backlog is full.*complete open groups.*{advice}"
    with caplog.at_level(logging.WARNING), pytest.raises(WaitTimeoutError, match=cause):
        writer.add({"key": -1, "x": -2})
    assert "backlog is full" in caplog.text
    with pytest.raises(WaitTimeoutError):
        writer.close(0)


def test_waiting_items_are_not_sent_again_and_again(make, shared_server, start_proxy):
    queue = make(**OPTIONS | {"schema": SCHEMA | {"blob": Field("uint8", 1 << 18)}})
    proxy, blob = start_proxy(shared_server), np.zeros(1 << 18, np.uint8)
    queue.add({"key": 0, "x": 0, "blob": blob})
    with replayhub.Client(proxy.url) as other:
        writer, started = other.buffer(queue.name).writer(), time.monotonic()
        add(writer, 10, 11, blob=blob)
        waiting(queue)
        add(writer, *range(20, 60), blob=blob)
        # The request that waits, the first items of four keys, and those four again.
        until(lambda: proxy.sent_bytes >= (2 + 4 + 4) << 18)
        assert proxy.sent_bytes <= (7 << 18) + (time.monotonic() - started) * (1 << 20)
        with pytest.raises(WaitTimeoutError):
            writer.close(0)


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("lost", [b"reserved_only", b"any_order"])
def test_a_lost_reply_stores_nothing_twice(server, start_proxy, lost, crash):
    proxy = start_proxy(server)
    with server.client(timeout=20) as client, replayhub.Client(proxy.url, timeout=20) as other:
        queue = client.create_buffer("q", durability="journal", **OPTIONS)
        with other.buffer("q").writer(flush_interval=math.inf, batch_size=3) as writer:
            if lost == b"reserved_only":
                add(writer, 0, 10, 11)
                waiting(queue)
            proxy.drop(lost, server.crash if crash else lambda: None)
            # Either way, the items that the lost reply accepted are not its request's first.
            add(writer, *((20, 1, 21) if lost == b"reserved_only" else (0, 10, 1, 11, 20, 21)))
            until(lambda: proxy.faults)
            assert groups(queue, 3) == [[0, 1], [10, 11], [20, 21]]
        assert not len(queue)


def test_after_an_outage_is_raised_the_writer_goes_on(server):
    with server.client(timeout=0.3) as impatient, server.client(timeout=20) as client:
        queue = client.create_buffer("q", durability="journal", **OPTIONS)
        writer = impatient.buffer("q").writer()
        add(writer, 0, 10, 11)
        waiting(queue)
        server.kill()
        add(writer, 1)
        with pytest.raises(replayhub.ServerUnavailableError, match="holds 3 items"):
            writer.flush(20)
        server.start()

        def has_recovered():
            with contextlib.suppress(replayhub.ServerUnavailableError, WaitTimeoutError):
                writer.flush(0)
            return contents(queue) == [0, 1]

        until(has_recovered)
        assert groups(queue, 2) == [[0, 1], [10, 11]]
        writer.close(20)


def test_requests_that_a_proxy_finds_too_large_are_split(make, shared_server, tmp_path):
    queue = make(**OPTIONS | {"schema": SCHEMA | {"blob": Field("bytes")}})
    nginx = Nginx(tmp_path / "nginx", plain_config([shared_server.url]))
    with contextlib.ExitStack() as stack, replayhub.Client(f"{nginx.url}/0") as client:
        stack.callback(nginx.stop)
        writer = client.buffer(queue.name).writer(flush_interval=math.inf, batch_size=6, timeout=20)
        add(writer, 0, 10, 11, 20, 21, 1, blob=bytes(400_000))
        assert groups(queue, 3) == [[0, 1], [10, 11], [20, 21]]
        add(writer, 30, blob=bytes(2 << 20))
        with pytest.raises(InvalidRequestError, match="dropped that item"):
            writer.flush()
        writer.close()


def test_a_store_that_the_server_refuses_does_not_stop_later_ones(make, client):
    queue = make(**OPTIONS)
    with queue.writer() as writer:
        add(writer, 0)
        writer.flush()
        client.delete_buffer(queue.name)
        client.create_buffer(queue.name, **OPTIONS | {"schema": SCHEMA | {"x": Field("int8")}})
        add(writer, 1000)
        with pytest.raises(InvalidRequestError, match="dropped that item"):
            writer.flush()
        add(writer, 10, 11)
    assert contents(queue) == [10, 11]


def test_a_key_that_is_too_long_costs_no_other_item(make):
    queue = make(**OPTIONS | {"schema": SCHEMA | {"key": Field("str")}})
    with queue.writer() as writer:
        writer.add({"key": "a", "x": 0})
        with pytest.raises(InvalidRequestError, match="key"):
            writer.add({"key": "k" * 70_000, "x": -1})
        writer.add({"key": "a", "x": 1})
    assert contents(queue) == [0, 1]


@pytest.mark.parametrize("when", ["stored", "passed", "on its way", "held"])
def test_end_episode_truncates_the_step_that_was_added_last(make, when):
    queue = make(**OPTIONS | {"schema": SCHEMA | {"truncated": Field("bool")}})
    steps = {"stored": [0], "passed": [0, 10, 1], "on its way": [0, 10], "held": [0, 10, 20]}[when]
    with queue.writer(flush_interval=0, timeout=20) as writer:
        for x in steps:
            add(writer, x, truncated=False)
            if x == 10:
                waiting(queue)
            elif x < 10:
                until(lambda x=x: x in contents(queue))
        writer.end_episode()
        add(writer, *(x for x in (0, 1, 10, 11, 20, 21) if x not in steps), truncated=False)
        until(lambda: contents(queue) == [0, 1])
        if when == "passed":
            # The end is sent after the step, which a sample could consume in between.
            until(lambda: queue.get(queue.ids())["truncated"].any())
        batch = replayhub.concat(queue.sample(1) for _ in range(3))
    assert batch["x"][batch["truncated"]].tolist() == steps[-1:]

"""A connection remembers the heads that end as the SDK's do. A client cannot tell."""

import contextlib
import itertools
import json

import msgpack
import numpy as np
import pytest

from harness import contents, until, waiting
from wire import Wire

NUMBERS = itertools.count(1)


def request(verb, body, *lines, key=None, mark=None, name="b"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST /v1/buffers/{name}/{verb} HTTP/1.1", "host: here", *lines]
    lines.append(f"replayhub-key: {key or f'c{next(NUMBERS)}:1'}")
    lines += [f"replayhub-mark: {mark}"] if mark else []
    return "\r\n".join([*lines, f"content-length: {len(body)}", "", ""]).encode() + body


def store(x, *lines, **options):
    return request("store", {"items": {"x": [x]}}, *lines, **options)


@pytest.fixture
def wire(shared_server):
    with Wire(shared_server) as wire:
        yield wire


@pytest.fixture
def buffer(client):
    return client.create_buffer("b", kind="queue", capacity=100)


def test_each_request_has_its_own_key(buffer, wire):
    keys = ["a:1", "a:1", "a:2", "b:1", "a:1"]
    statuses = [wire.status(store(x, key=key)) for x, key in enumerate(keys)]
    assert (statuses, contents(buffer)) == ([200, 200, 200, 200, 409], [0, 2, 3])


def test_each_request_has_its_own_revision(buffer, wire):
    for mark, lost in [("1:1", "1:1"), (None, None), ("1:2", "1:2")]:
        assert wire.status(store(0, mark=mark)) == 200
        assert wire.headers["replayhub-lost"] == lost


def test_a_route_leads_to_whichever_buffer_has_the_name_now(client, wire):
    assert wire.status(store(1)) == 404
    for x in (2, 3):
        buffer = client.create_buffer("b", capacity=9)
        assert (wire.status(store(x)), contents(buffer)) == (200, [x])
        client.delete_buffer("b")


def test_more_heads_than_are_remembered_keep_their_meanings(client, wire):
    buffers = [client.create_buffer(f"b{number}", capacity=9) for number in range(40)]
    for number in [*range(40)] * 2:
        assert wire.status(store(number, name=f"b{number}")) == 200
    assert [contents(buffer) for buffer in buffers] == [[number] * 2 for number in range(40)]


def test_a_token_admits_only_the_request_that_carries_it(start_server):
    server = start_server("--token", "right", "--read-token", "reads")
    with server.client(token="right") as client, Wire(server) as wire:
        buffer = client.create_buffer("b", capacity=9)
        tokens = ["right", "wrong", "reads", None, "right"] * 2
        lines = [[f"authorization: Bearer {token}"] if token else [] for token in tokens]
        assert [wire.status(store(1, *line)) for line in lines] == [200, 401, 403, 401, 200] * 2
        assert len(buffer) == 4


@pytest.mark.parametrize("line", ["content-length: 0", "transfer-encoding: chunked", "x: y\nz"])
def test_an_ambiguous_head_is_refused_however_it_ends(buffer, wire, line):
    assert (wire.status(store(1, line)), wire.has_ended(), len(buffer)) == (400, True, 0)


def test_a_body_is_never_taken_for_the_end_of_a_head(buffer, wire):
    body = b"\r\nreplayhub-key: a:1\r\ncontent-length: 0\r\n\r\n"
    head = f"POST /v1/buffers/b/size HTTP/1.1\r\nhost: here\r\ncontent-length: {len(body)}\r\n\r\n"
    assert wire.status(head.encode() + body) == 400


@pytest.mark.parametrize("cut", [30, -22, -1])
def test_a_known_request_may_be_cut_or_pipelined(buffer, wire, cut):
    assert wire.status(store(0)) == 200
    data = store(1)
    wire.send(data[:cut])
    assert len(buffer) == 1
    assert wire.status(data[cut:]) == 200
    wire.send(store(2) + store(3))
    assert (wire.status(), wire.status(), contents(buffer)) == (200, 200, [0, 1, 2, 3])


def test_a_request_that_waits_keeps_its_body_and_the_connection_goes_on(client, wire):
    buffer = client.create_buffer("b", kind="queue", capacity=1)
    buffer.add({"x": 0})
    leaf = {"path": ["x"], "dtype": "int64", "shape": [1], "data": np.int64(7).tobytes()}
    wire.send(request("store", msgpack.packb({"items": [leaf]})))
    waiting(buffer)
    # These requests are read into the same space.
    assert [buffer.sample(1)["x"].item() for _ in range(2)] == [0, 7]
    assert (wire.status(), wire.status(store(8)), contents(buffer)) == (200, 200, [8])


def test_a_waiter_that_left_consumes_nothing(buffer, wire):
    wire.send(request("sample", {"n": 1}))
    waiting(buffer)
    wire.close()
    until(lambda: not buffer.info().waiting)
    buffer.add({"x": 1})
    assert contents(buffer) == [1]


def test_waiters_that_one_store_serves_get_a_batch_each(buffer, shared_server):
    buffer.add({"x": -1})
    with Wire(shared_server) as one, Wire(shared_server) as two, Wire(shared_server) as three:
        wires = one, two, three
        # From now on the buffer has arrays for this request's replies.
        assert one.status(request("sample", msgpack.packb({"n": 1}))) == 200
        for count, wire in enumerate(wires, 1):
            wire.send(request("sample", msgpack.packb({"n": 1})))
            until(lambda count=count: f"{count} request" in "".join(buffer.info().waiting))
        ids = buffer.extend({"x": np.arange(3)})
        replies = [msgpack.unpackb(wire.reply()[1]) for wire in wires]
    assert [reply["items"][0]["data"] for reply in replies] == [x.tobytes() for x in np.arange(3)]
    assert [reply["ids"]["data"] for reply in replies] == [one.tobytes() for one in ids]


def packed_store(values, *lines, **options):
    leaf = {"path": ["x"], "dtype": "int64", "shape": [1, len(values)], "data": values.tobytes()}
    body = msgpack.packb({"items": [leaf]})
    return request("store", body, "content-type: application/msgpack", *lines, **options)


def in_progress(server, channel):
    with Wire(server) as wire:
        wire.send(f"GET /v1/channels/{channel} HTTP/1.1\r\nhost: here\r\n\r\n".encode())
        return b"working on it" in wire.reply()[1]


def test_bodies_that_come_in_parts_do_not_mix(buffer, shared_server):
    rows = np.arange(80_000).reshape(4, -1)
    with Wire(shared_server) as one, Wire(shared_server) as two:
        first, second = packed_store(rows[0], key="one:1"), packed_store(rows[1], key="two:1")
        for wire, data, channel in (one, first, "one"), (two, second, "two"):
            wire.send(data[:70_000])
            until(lambda channel=channel: in_progress(shared_server, channel))
        assert one.status(first[70_000:]) == 200
        two.send(second[70_000:] + packed_store(rows[2]))
        assert (two.status(), two.status(), one.status(packed_store(rows[3]))) == (200, 200, 200)
    assert contents(buffer) == rows.tolist()


def test_many_long_requests_that_wait_keep_their_bodies(client, shared_server):
    buffer = client.create_buffer("b", kind="queue", capacity=1)
    rows = np.arange(25 * 20_000).reshape(25, -1)
    buffer.add({"x": rows[0]})
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(shared_server)) for _ in rows[1:]]
        for count, wire in enumerate(wires, 1):
            wire.send(packed_store(rows[count]))
            until(lambda count=count: f" {count} request" in "".join(buffer.info().waiting))
        assert np.array_equal([buffer.sample(1)["x"][0] for _ in rows], rows)
        assert {wire.status() for wire in wires} == {200}


def test_a_client_that_leaves_within_a_body_is_forgotten(buffer, wire, shared_server):
    wire.send(packed_store(np.arange(20_000), key="left:1")[:-1])
    until(lambda: in_progress(shared_server, "left"))
    wire.close()
    until(lambda: not in_progress(shared_server, "left"))
    assert len(buffer) == 0


def test_a_body_that_is_refused_unread_is_passed_over(start_server):
    server = start_server("--max-in-flight", "64MiB")
    with server.client() as client, Wire(server) as wire:
        buffer = client.create_buffer("b", capacity=9)
        assert wire.status(packed_store(np.zeros(8 << 20, np.int64))) == 413
        assert (wire.status(packed_store(np.arange(2))), contents(buffer)) == (200, [[0, 1]])


def test_a_known_head_still_gets_its_100_continue(buffer, wire):
    for _ in range(2):
        head, end, body = packed_store(np.arange(2), "expect: 100-continue").partition(b"\r\n\r\n")
        assert (wire.status(head + end), wire.status(body)) == (100, 200)

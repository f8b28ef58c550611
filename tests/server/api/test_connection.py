"""Plain requests take a short way, and all others uvicorn's. A client cannot tell."""

import json
import signal
import socket

import msgpack
import numpy as np
import pytest

from harness import contents, until, waiting
from wire import Wire

LARGE = np.random.default_rng(0).bytes(3 << 20)


def head(target="/v1/buffers/b/store", length=0, *lines, version="1.1"):
    lines = [f"POST {target} HTTP/{version}", "host: here", f"content-length: {length}", *lines]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def request(verb, body, *lines, **options):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(f"/v1/buffers/b/{verb}", len(body), *lines, **options) + body


def store(x, *lines, **options):
    return request("store", {"items": {"x": [x]}}, *lines, **options)


def large_store():
    leaf = {"path": ["x"], "dtype": "uint8", "shape": [1, len(LARGE)], "data": LARGE}
    return request("store", msgpack.packb({"items": [leaf]}))


@pytest.fixture
def connect(shared_server):
    wires = []

    def connect(server=shared_server):
        wires.append(Wire(server))
        return wires[-1]

    yield connect
    for wire in wires:
        wire.close()


@pytest.fixture
def buffer(client):
    return client.create_buffer("b", kind="queue", capacity=100)


def test_pipelined_requests_are_answered_in_order(buffer, connect):
    wire = connect()
    assert wire.status(store(0)) == 200
    wire.send(store(1) + request("nonsense", {}) + store(2))
    assert [wire.status() for _ in range(3)] == [200, 404, 200]
    assert contents(buffer) == [0, 1, 2]


def test_a_request_behind_one_that_waits_gets_its_turn(buffer, connect):
    wire = connect()
    wire.send(request("sample", {"n": 1}))
    waiting(buffer)
    wire.send(store(2))
    buffer.add({"x": 1})
    assert json.loads(wire.reply()[1])["items"][0]["data"] == [1]
    assert (wire.status(), wire.status(store(3))) == (200, 200)
    assert contents(buffer) == [2, 3]


@pytest.mark.parametrize("cut", [3, 40, -25, -24, -23, -22, -21, -20, -1])
def test_a_request_may_be_cut_anywhere(buffer, connect, cut):
    wire, data = connect(), store(7)
    wire.send(data[:cut])
    # The server has read the first part by the time it answers this.
    assert len(buffer) == 0
    assert (wire.status(data[cut:]), wire.status(store(8))) == (200, 200)
    assert contents(buffer) == [7, 8]


def test_a_client_may_ask_before_it_sends_its_body(buffer, connect):
    wire, body = connect(), b'{"items": {"x": [1]}}'
    assert wire.status(head("/v1/buffers/b/store", len(body), "Expect: 100-continue")) == 100
    assert wire.status(body) == 200


@pytest.mark.parametrize("last", [store(2, "Connection: close"), store(2, version="1.0")])
def test_a_client_may_ask_for_the_end(buffer, connect, last):
    wire = connect()
    assert (wire.status(store(1)), wire.status(last), wire.has_ended()) == (200, 200, True)
    assert contents(buffer) == [1, 2]


@pytest.mark.parametrize(
    "data",
    [
        store(1, "Content-Length: 0"),
        store(1, "transfer-encoding: chunked"),
        store(1, "x: y\nz"),
        head(length="+0"),
        head(length="9" * 5000),
        b"\x16\x03\x01 a TLS greeting",
    ],
    ids=range(6),
)
def test_an_ambiguous_request_ends_the_connection(buffer, connect, data):
    wire = connect()
    assert (wire.status(data), wire.has_ended(), len(buffer)) == (400, True, 0)


def test_the_body_of_a_refused_request_is_never_taken_for_requests(buffer, connect):
    wire, body = connect(), store(666) * 20_000
    assert wire.status(head("/v1/buffers/b/store", len(body), "replayhub-key: bad")) == 400
    assert wire.status(body + store(1)) == 200
    assert contents(buffer) == [1]


def test_half_a_body_stores_nothing_and_does_not_hold_up_a_shutdown(server, connect):
    with server.client() as client:
        client.create_buffer("b", capacity=2)
        gone, stalled = connect(server), connect(server)
        for wire in (gone, stalled):
            wire.send(large_store()[:-1])
        gone.close()
        server.restart()
        assert len(client.buffer("b")) == 0
    assert "Traceback" not in server.log


@pytest.mark.parametrize("lines", [(), ("connection: close",)])
def test_large_bodies_are_whole_either_way(buffer, connect, lines):
    wire = connect()
    assert wire.status(large_store()) == 200
    wire.send(request("sample", msgpack.packb({"n": 1}), *lines))
    assert msgpack.unpackb(wire.reply()[1])["items"][0]["data"] == LARGE


def test_a_client_that_reads_no_replies_is_not_served_without_end(client, connect):
    buffer, wire = client.create_buffer("b", capacity=1), connect()
    assert wire.status(large_store()) == 200
    wire.send(request("sample", msgpack.packb({"n": 8})))
    until(lambda: buffer.info().sampled == 8)
    for _ in range(6):
        wire.send(request("sample", msgpack.packb({"n": 1})))
        served = buffer.info().sampled
    assert served <= 9
    assert [wire.status() for _ in range(7)] == [200] * 7


def test_a_client_that_ends_its_half_still_gets_the_item_that_it_consumed(buffer, connect):
    buffer.extend({"x": np.arange(20)})
    for x in range(20):
        wire, data = connect(), request("sample", {"n": 1})
        wire.send(data[:-4])
        assert len(buffer) == 20 - x
        wire.send(data[-4:])
        wire.socket.shutdown(socket.SHUT_WR)
        assert json.loads(wire.reply()[1])["items"][0]["data"] == [x]
        assert wire.has_ended()


@pytest.mark.parametrize("lines", [(), ("connection: close",)])
def test_each_of_a_crowd_that_ends_its_half_hears_that_it_has_stored(server, connect, lines):
    with server.client() as client:
        buffer, wires = client.create_buffer("b", capacity=99), [connect(server) for _ in range(60)]
        assert [wire.status(request("size", {})) for wire in wires] == [200] * 60
        # So that the server finds all of the stores in one turn of its loop.
        server.process.send_signal(signal.SIGSTOP)
        try:
            for x, wire in enumerate(wires):
                wire.send(store(x, *lines))
                wire.socket.shutdown(socket.SHUT_WR)
        finally:
            server.process.send_signal(signal.SIGCONT)
        until(lambda: len(buffer) == 60)
        assert [wire.reply()[0] for wire in wires] == [200] * 60


@pytest.mark.parametrize("more", [b"\r\n", request("size", {})])
def test_a_waiter_that_sent_more_and_left_consumes_nothing(buffer, connect, more):
    wire = connect()
    wire.send(request("sample", {"n": 1}))
    waiting(buffer)
    wire.send(more)
    assert len(buffer) == 0
    wire.close()
    until(lambda: not buffer.info().waiting)
    buffer.add({"x": 1})
    assert contents(buffer) == [1]


def wide_items(start, count):
    x = np.arange(start, start + count)
    return {"x": x, "wide": np.arange(1024) + 1024 * x[:, None]}


def numbers_of(reply):
    """Of its rows, which must each be of one item."""
    status, body = reply
    x, wide = (np.frombuffer(leaf["data"], np.int64) for leaf in msgpack.unpackb(body)["items"])
    assert status == 200
    assert np.array_equal(wide.reshape(-1, 1024), np.arange(1024) + 1024 * x[:, None])
    return set(x.tolist())


@pytest.mark.parametrize("lines", [(), ("connection: close",)])
def test_a_store_does_not_reach_wide_rows_that_wait_to_be_read(client, connect, lines):
    buffer, wire = client.create_buffer("b", capacity=4), connect()
    buffer.extend(wide_items(0, 4))
    # More than the sockets hold, and few enough to go as row views.
    wire.send(request("sample", msgpack.packb({"n": 2000}), *lines))
    until(lambda: buffer.info().sampled)
    buffer.extend(wide_items(4, 4))
    assert numbers_of(wire.reply()) == {0, 1, 2, 3}


def test_wide_rows_come_as_json_too(client, connect):
    client.create_buffer("b", capacity=1).extend(wide_items(0, 1))
    wire = connect()
    wire.send(request("sample", {"n": 40}))
    assert json.loads(wire.reply()[1])["items"][1]["data"] == list(range(1024)) * 40


def test_a_client_may_leave_in_the_middle_of_wide_rows(client, connect):
    buffer = client.create_buffer("b", capacity=4)
    buffer.extend(wide_items(0, 4))
    for _ in range(5):
        wire = connect()
        wire.send(request("sample", msgpack.packb({"n": 2000})))
        wire.close()
    assert buffer.sample(64)["wide"].shape == (64, 1024)


@pytest.mark.parametrize("space", [" ", " \t"])
def test_white_space_after_a_header_is_no_part_of_it(client, connect, space):
    buffer = client.create_buffer("b", capacity=9)
    wire = connect()
    assert wire.status(store(1, f"replayhub-key: a:1{space}")) == 200
    assert wire.status(store(1, "replayhub-key: a:1")) == 200
    assert contents(buffer) == [1]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("PUT /v1/buffers/b?exist_ok=", 400),
        ("PUT /v1/buffers/b?exist_ok=maybe", 400),
        ("PUT /v1/buffers/b?exist_ok=1", 200),
        ("GET /v1/buffers/b?timeout=", 400),
        ("GET /v1/channels/", 404),
        ("GET /v1/channels/a/b", 404),
        ("DELETE /v1/buffers", 405),
    ],
)
def test_management_routes_check_their_paths_and_parameters(client, connect, line, status):
    client.create_buffer("b", capacity=9)
    body = '{"capacity": 9}'
    sent = f"{line} HTTP/1.1\r\nhost: here\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    assert connect().status(sent.encode()) == status

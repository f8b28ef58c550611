"""A connection serves requests of every form, one at a time."""

import json
import signal
import socket
import subprocess

import msgpack
import numpy as np
import pytest

from harness import contents, until, waiting
from programs import require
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


def chunked(verb, *chunks, end=b"0\r\n\r\n"):
    start = f"POST /v1/buffers/b/{verb} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n".encode()
    return start + b"".join(b"%x;note\r\n%b\r\n" % (len(one), one) for one in chunks) + end


def test_a_chunked_request_may_be_cut_anywhere_and_followed_by_others(buffer, connect):
    wire, data = (
        connect(),
        chunked("store", b'{"items": ', b'{"x": [7]}}', end=b"0\r\na: b\r\n\r\n"),
    )
    for cut in range(1, len(data)):
        wire.send(data[:cut])
        assert len(buffer) == 0
        wire.send(data[cut:] + b"\r\n" + request("clear", {}))
        assert (len(json.loads(wire.reply()[1])["ids"]["data"]), wire.status()) == (1, 200)


def test_a_large_chunked_body_is_whole(buffer, connect):
    body = large_store().partition(b"\r\n\r\n")[2]
    assert connect().status(chunked("store", body[:70_001], body[70_001:])) == 200
    assert buffer.sample(1)["x"].tobytes() == LARGE


@pytest.mark.parametrize("end", [b"-1\r\n", b"1\r\nab\r\n0\r\n\r\n", b"0x0\r\n\r\n", b"1" * 40_000])
def test_a_broken_chunk_ends_the_connection(buffer, connect, end):
    wire, data = connect(), chunked("store", b'{"items": {"x": [7]}}', end=end)
    assert (wire.status(data + store(1)), wire.has_ended(), len(buffer)) == (400, True, 0)


UPGRADE = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQ")


@pytest.mark.parametrize("more", [(), ("Expect: 100-continue",), ("replayhub-key: a:1",)])
def test_an_offer_to_upgrade_is_declined_and_its_body_is_read(buffer, connect, more):
    wire, data = connect(), store(1, *UPGRADE, *more)
    wire.send(data[:-5])
    assert len(buffer) == 0
    if "Expect" in "".join(more):
        assert wire.status() == 100
    assert (wire.status(data[-5:]), wire.status(store(2, *UPGRADE))) == (200, 200)
    assert contents(buffer) == [1, 2]


def test_curl_may_ask_for_http2(client):
    buffer = client.create_buffer("b", kind="prioritized", capacity=2)
    curl = [require("curl"), "-fsS", "--noproxy", "*", "--http2", "-X", "PATCH"]
    subprocess.run([*curl, "-d", '{"alpha": 0.1}', f"{client.url}/v1/buffers/b"], check=True)
    assert buffer.info().config["alpha"] == 0.1


@pytest.mark.parametrize(
    "data",
    [
        head("/v1/buffers/b/clear", 2),
        head("/v1/buffers/b/clear", 9, *UPGRADE) + b"{}",
        head("/v1/buffers/b/clear", 9, version="1.0") + b"{}",
        chunked("clear", b"{}", end=b""),
    ],
    ids=range(4),
)
def test_a_body_that_is_cut_short_is_never_acted_on(buffer, connect, data):
    buffer.add({"x": 1})
    wire = connect()
    wire.send(data)
    wire.socket.shutdown(socket.SHUT_WR)
    assert (wire.reply()[0], wire.has_ended(), len(buffer)) == (503, True, 1)


def test_a_client_that_asks_first_is_refused_without_being_invited(buffer, connect):
    wire = connect()
    assert wire.status(head("/v1/buffers/b/smaple", 9, "Expect: 100-continue")) == 404
    assert wire.has_ended()


def test_a_client_that_ends_its_half_gets_a_reply_that_takes_a_while(buffer, connect):
    wire = connect()
    wire.send(request("snapshot", {}))
    wire.socket.shutdown(socket.SHUT_WR)
    assert (wire.reply()[0], wire.has_ended()) == (200, True)


@pytest.mark.parametrize(
    "path",
    ["/healthz", "/v1/buffers", "/v1/buffers/b", "/metrics", "/docs", "/", "/watch/overview"],
)
def test_head_works_wherever_get_does(buffer, connect, path):
    wire = connect()
    wire.send(f"HEAD {path} HTTP/1.1\r\n\r\nGET /healthz HTTP/1.1\r\n\r\n".encode())
    assert wire.reply(has_body=False)[0] == 200
    assert int(wire.headers["content-length"]) > 0
    assert json.loads(wire.reply()[1])["status"] == "ok"


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["x: " + "y" * (1 << 20)], b"limit of 32,768 bytes"),
        ([f"x{number}: y" for number in range(127)], b"more than 128 headers"),
    ],
    ids=["long", "many"],
)
def test_a_head_has_limits(buffer, connect, lines, words):
    wire = connect()
    assert wire.status(store(1, *lines[1:])) == 200
    wire.send(store(2, *lines))
    status, body = wire.reply()
    assert (status, words in body, wire.has_ended(), contents(buffer)) == (431, True, True, [1])

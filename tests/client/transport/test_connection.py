"""Replies as a proxy or another server may send them, from a socket of the test's own."""

import socket

import pytest

from replayhub._transport.address import Address
from replayhub._transport.connection import ClientConnection
from replayhub.protocol.bodies import Pieces

USUAL = b"HTTP/1.1 200 OK\r\ncontent-type: application/msgpack\r\ncontent-length: %d\r\n"
LONG = bytes(range(256)) * 1000


@pytest.fixture
def ends():
    """A connection, and the server's end of it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = Address(f"127.0.0.1:{listener.getsockname()[1]}", None, True)
        connection = ClientConnection(address, silence=0.01)
        connection.open()
        with listener.accept()[0] as far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield connection, far
        connection.close()


def receive(ends, *pieces):
    """Each piece is sent once the connection has read those before it."""
    (connection, far), left = ends, list(pieces)

    def send_more():
        if left:
            far.sendall(left.pop(0))
        return True

    send_more()
    return connection.receive(send_more)


@pytest.mark.parametrize(
    ("reply", "status", "headers"),
    [
        (USUAL % 5 + b"\r\nhello", 200, {}),
        (USUAL % 5 + b"replayhub-mark: 1:2\r\n\r\nhello", 200, {b"replayhub-mark": b"1:2"}),
        (
            USUAL % 5 + b"replayhub-mark: 1:2\r\nReplayHub-Lost: 3:4\r\n\r\nhello",
            200,
            {b"replayhub-mark": b"1:2", b"replayhub-lost": b"3:4"},
        ),
        (USUAL.replace(b"200 OK", b"409 Conflict") % 5 + b"\r\nhello", 409, {}),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n", 200, {}),
    ],
)
def test_a_reply_is_the_same_wherever_it_is_cut(ends, reply, status, headers):
    for cut in (1, 20, reply.index(b"\r\n\r\n") + 3, reply.index(b"hello"), -2, len(reply)):
        got, all_headers, body = receive(ends, reply[:cut], reply[cut:])
        ours = {name: value for name, value in all_headers.items() if b"replayhub" in name}
        assert (got, ours, body) == (status, headers, b"hello")


def test_no_body_is_overwritten_by_a_later_one(ends):
    sent = [b"first", LONG, b"other", LONG[::-1], b""]
    bodies = []
    for body in sent:
        reply = USUAL % len(body) + b"\r\n" + body
        pieces = (reply[start : start + 50_000] for start in range(0, len(reply), 50_000))
        bodies.append(receive(ends, *pieces)[2])
    assert bodies == sent


def test_more_bytes_than_the_length_are_refused(ends):
    with pytest.raises(ConnectionError, match="not HTTP"):
        receive(ends, USUAL % 3 + b"\r\nhello")


def test_a_body_that_ends_early_is_refused(ends):
    connection, far = ends
    far.sendall(USUAL % 6 + b"\r\nhello")
    far.shutdown(socket.SHUT_WR)
    with pytest.raises(ConnectionError, match="closed"):
        connection.receive(lambda: True)


def test_the_server_may_end_the_connection_with_its_reply(ends):
    assert receive(ends, USUAL % 5 + b"connection: close\r\n\r\nhello")[2] == b"hello"
    assert ends[1].recv(1) == b""


@pytest.mark.parametrize("body", [LONG * 40, Pieces([LONG] * 40)], ids=["bytes", "pieces"])
def test_a_request_that_the_socket_takes_in_parts_arrives_whole(ends, background, body):
    connection, far = ends
    connection.open().settimeout(20)
    sending = background(connection.send, b"head", body)
    assert far.recv(4 + len(body), socket.MSG_WAITALL) == b"head" + LONG * 40
    sending.result()

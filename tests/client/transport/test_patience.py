"""What the SDK does about a slow or busy server, and a proxy, played by a scripted server."""

import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import until
from programs import source_environment
from replayhub import InvalidRequestError, ServerUnavailableError
from replayhub._transport.address import Address
from replayhub._transport.requests import PreparedRequest
from replayhub._transport.retry import RetryPolicy
from replayhub._transport.transport import Transport
from replayhub.protocol.errors import encode_error
from replayhub.protocol.messages import Empty

LARGE = bytes(32 << 20)
BUSY = encode_error(ServerUnavailableError("too many requests are waiting"))[1]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.server.keys.append(self.headers["replayhub-key"])
        with contextlib.suppress(OSError):
            self.server.on_call(self)

    def do_GET(self):
        self.server.probes += 1
        with contextlib.suppress(OSError):
            self.server.on_probe(self)

    def do_DELETE(self):
        self.server.freed.append(self.path.removeprefix("/v1/channels/"))
        with contextlib.suppress(OSError):
            self.server.on_free(self)

    def read(self):
        self.rfile.read(int(self.headers["content-length"]))
        return self

    def answer(self, status=200, body=b"done", **headers):
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def progress(self, reason):
        self.answer(body=json.dumps({"reason": reason}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def fake():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.freed, server.probes, server.over = [], [], 0, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.on_call = lambda call: call.read().answer()
        server.on_probe = lambda probe: probe.progress(None)
        server.on_free = lambda call: call.answer(405, b"an older server")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def connect(fake, timeout=0.3):
    return Transport(Address(fake.url, None, True), RetryPolicy(fake.url, timeout, max_silence=0.3))


def call(transport, body=b"", wait=None, retry_timeout=None):
    return transport.exchange(PreparedRequest("/x", Empty, body, wait), retry_timeout)


@pytest.mark.parametrize("body", [b"", LARGE], ids=["working", "not reading yet"])
def test_a_call_is_sent_once_however_long_the_server_says_that_it_is_at_it(fake, caplog, body):
    fake.on_probe = lambda probe: probe.progress("it waits for memory")
    fake.on_call = lambda call: until(lambda: fake.probes >= 4) and call.read().answer()
    assert call(connect(fake), body) == b"done"
    assert (len(fake.keys), caplog.messages) == (1, [])


def test_a_call_is_not_sent_again_to_a_server_that_is_stalled(fake):
    fake.on_probe = lambda probe: fake.over.wait()
    fake.on_call = lambda call: until(lambda: fake.probes >= 2) and call.read().answer()
    assert call(connect(fake, timeout=30)) == b"done"
    assert len(fake.keys) == 1


def test_a_server_that_stays_stalled_is_given_up(fake):
    fake.on_call = fake.on_probe = lambda call: fake.over.wait()
    with pytest.raises(ServerUnavailableError, match="no reply came"):
        call(connect(fake, timeout=1))


def test_a_reply_that_overtakes_the_question_about_it_is_taken(fake):
    answered = threading.Event()
    fake.on_call = lambda call: (until(lambda: fake.probes), call.read().answer(), answered.set())
    fake.on_probe = lambda probe: answered.wait() and probe.progress(None)
    assert call(connect(fake, timeout=30)) == b"done"
    assert len(fake.keys) == 1


def test_a_refusal_is_read_although_the_body_was_not(fake):
    refusal = encode_error(InvalidRequestError("it is too large"))[1]
    fake.on_call = lambda call: call.answer(413, refusal, connection="close")
    transport = connect(fake)
    with pytest.raises(InvalidRequestError, match="too large"):
        call(transport, LARGE)
    fake.on_call = lambda call: call.read().answer()
    assert (call(transport), len(fake.keys)) == (b"done", 2)


def test_a_busy_server_is_asked_again_for_as_long_as_the_call_may_wait(fake, caplog):
    fake.on_call = lambda call: call.read().answer(*([429, BUSY] if len(fake.keys) < 8 else []))
    assert call(connect(fake, timeout=0.1), wait=60, retry_timeout=0) == b"done"
    assert (len(set(fake.keys)), caplog.messages) == (1, [])
    fake.on_call = lambda call: call.read().answer(429, BUSY)
    with pytest.raises(ServerUnavailableError, match="is busy: too many requests"):
        call(connect(fake, timeout=0.1))


def cutting(fake, status, times):
    def on_call(call):
        call.read()
        if len(fake.keys) > times:
            return call.answer()
        time.sleep(0.22)
        return call.answer(status, b"<html>")

    return on_call


@pytest.mark.parametrize(("status", "wait", "reason"), [(504, 60, None), (502, None, "it works")])
def test_a_proxy_that_cuts_a_healthy_call_short_is_no_outage(fake, caplog, status, wait, reason):
    fake.on_call, fake.on_probe = cutting(fake, status, 4), lambda probe: probe.progress(reason)
    assert call(connect(fake), wait=wait, retry_timeout=0) == b"done"
    assert (len(fake.keys), len(set(fake.keys)), caplog.messages) == (5, 1, [])


@pytest.mark.parametrize("server", ["gone", "up, but never gets the call"])
def test_other_failures_behind_a_proxy_are_given_up(fake, server):
    fake.on_call = cutting(fake, 504, 1000)
    if server == "gone":
        fake.on_probe = lambda probe: probe.answer(502, b"<html>")
    with pytest.raises(ServerUnavailableError, match="HTTP 504"):
        call(connect(fake), wait=60 if server == "gone" else None)


def test_a_connection_that_was_closed_while_idle_is_no_failure(fake, caplog):
    closed = []

    def on_call(call):
        call.read().answer()
        call.connection.shutdown(socket.SHUT_RDWR)
        closed.append(call)

    fake.on_call, transport = on_call, connect(fake, timeout=0)
    for count in range(1, 5):
        assert call(transport, LARGE if count == 3 else b"") == b"done"
        until(lambda count=count: len(closed) == count)
    assert (len(fake.keys), caplog.messages) == (4, [])


def keeping(call):
    call.read().answer(body=bytes(1000), replayhub_mark="1:1")


def channel_of(key):
    return key.partition(":")[0]


def test_closing_frees_only_the_channels_that_may_have_a_kept_reply(fake):
    transport = connect(fake)
    call(transport)
    transport.close()
    assert fake.freed == []
    fake.on_call = keeping
    call(transport)
    transport.close()
    transport.close()
    assert fake.freed == [channel_of(fake.keys[-1])]
    call(transport)
    del transport
    gc.collect()
    assert len(fake.freed) == 2


def test_a_channel_in_use_is_not_freed(fake):
    fake.on_call, transport = keeping, connect(fake)
    call(transport)
    channel = transport.acquire()
    transport.close()
    assert fake.freed == []
    transport.release(channel)
    transport.close()
    assert len(fake.freed) == 1


def test_freeing_waits_once_for_a_server_that_does_not_answer(fake):
    fake.on_call, fake.on_free, transport = keeping, lambda call: fake.over.wait(), connect(fake)
    channels = [transport.prepare(PreparedRequest("/x", Empty)) for _ in range(5)]
    for channel in channels:
        channel.finish()
        transport.release(channel)
    transport.close()
    assert len(until(lambda: fake.freed)) == 1


PROGRAM = """
import multiprocessing, sys
import replayhub
from replayhub._transport.requests import PreparedRequest

client = replayhub.Client(sys.argv[1])

def call():
    client._backend._transport.exchange(PreparedRequest("/x", None))

call()
for work in (client.close, call):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_each_process_frees_its_own_at_exit(fake):
    fake.on_call = keeping
    subprocess.run([sys.executable, "-c", PROGRAM, fake.url], env=source_environment(), check=True)
    parent, child = map(channel_of, fake.keys)
    assert fake.freed == [child, parent]

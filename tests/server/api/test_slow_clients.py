"""Clients that stall, stay idle or come in crowds take neither all memory nor all descriptors."""

import contextlib
import json
import select
import socket
import ssl
import time

import msgpack
import numpy as np
import pytest
import trustme

from harness import Server, contents, until, waiting
from replayhub import InvalidRequestError
from wire import Wire

MIB = 1 << 20
# The health check also tells what the allowance holds.
PRELUDE = """
    import gc

    from replayhub_server.api import listener, management

    # A reply or a body must be freed at once, not whenever cycles are next collected.
    gc.disable()

    listener.SWEEP_SECONDS, listener.STALLED_WHEN_CROWDED_SECONDS = 0.05, 0.3

    async def health(hub, name, http):
        kept = hub.allowance.kept
        unsent = [one.unsent for one in kept._kept.values()]
        return {"held": hub.allowance.used - kept.size, "unsent": unsent}

    management.ROUTES["/healthz"]["GET"] = management.Route(health)
"""
IMPATIENT = PRELUDE + "    listener.IDLE_SECONDS = listener.STALLED_SECONDS = 1"
FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
HEALTH = b"GET /healthz HTTP/1.1\r\n\r\n"


class Site(Server):
    """A server with 64 MiB for work in flight, and the connections that a test has opened to it."""

    def __init__(self, folder, prelude, tls):
        super().__init__(folder, "--max-in-flight", "64MiB", prelude=prelude)
        self.tls, self.wires = None, []
        if tls:
            authority, pem = trustme.CA(), folder / "tls.pem"
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
            self.flags += ["--tls-cert", pem, "--tls-key", pem]
            self.tls = ssl.create_default_context()
            authority.configure_trust(self.tls)

    def connect(self, data=b""):
        self.wires.append(wire := Wire(self, self.tls))
        wire.send(data)
        return wire

    def health(self):
        with Wire(self, self.tls) as wire:
            wire.send(HEALTH)
            return json.loads(wire.reply()[1])

    def hang_up(self):
        while self.wires:
            self.wires.pop().close()

    def client(self):
        return super().client(verify=False, timeout=30)


@contextlib.contextmanager
def running(folder, prelude, tls=False):
    site = Site(folder, prelude, tls).start()
    try:
        yield site
    finally:
        site.hang_up()
        site.kill()
    assert "Traceback" not in site.log


@pytest.fixture(scope="module", params=["plain", "tls"])
def patient_site(request, tmp_path_factory):
    with running(tmp_path_factory.mktemp("site"), PRELUDE, request.param == "tls") as site:
        yield site


@pytest.fixture(scope="module")
def impatient_site(tmp_path_factory):
    with running(tmp_path_factory.mktemp("site"), IMPATIENT) as site:
        yield site


def used_once(site):
    """Whatever a test did, nothing is held once its clients have gone."""
    with site.client() as site.sdk:
        yield site
        site.hang_up()
        until(lambda: site.health()["held"] == 0)
        for info in site.sdk.buffers():
            site.sdk.delete_buffer(info.name)


@pytest.fixture
def site(patient_site):
    yield from used_once(patient_site)


@pytest.fixture
def impatient(impatient_site):
    yield from used_once(impatient_site)


def head(verb, length, *lines, version="1.1"):
    target = verb if verb.startswith("/") else f"/v1/buffers/b/{verb}"
    start = [f"POST {target} HTTP/{version}", "content-type: application/msgpack", *lines]
    return "\r\n".join([*start, f"content-length: {length}", "", ""]).encode()


def request(verb, body, *lines, **options):
    body = msgpack.packb(body)
    return head(verb, len(body), *lines, **options) + body


def wide_buffer(site, count=1, **options):
    buffer = site.sdk.create_buffer("b", capacity=100, **options)
    for x in range(count):
        buffer.add({"x": np.full(MIB, x, np.uint8)})
    return buffer


def is_readable(wire):
    """Seen without reading, which would be progress."""
    poll = select.poll()
    poll.register(wire.socket, select.POLLIN)
    return bool(poll.poll(0))


@pytest.mark.parametrize("form", ["known", "1.1", "1.0"])
def test_replies_that_nobody_reads_stay_within_the_allowance(site, form):
    buffer = wide_buffer(site)
    before = site.memory
    for number in range(12):
        lines = [f"replayhub-key: {form[-1]}c{number}:1"] if form == "known" else []
        site.connect(request("sample", {"n": 20}, *lines, version=form.replace("known", "1.1")))

    def all_served():
        assert site.health()["held"] <= 64 * MIB
        assert site.memory - before < 128 * MIB
        return buffer.info().sampled == 12 * 20

    until(all_served)
    assert buffer.sample(20)["x"].shape == (20, MIB)


def test_an_unread_reply_of_many_fields_is_held_once(tmp_path):
    with running(tmp_path, PRELUDE) as site, site.client() as client:
        buffer = client.create_buffer("b", capacity=1)
        buffer.add({f"x{n}": np.ones(1000, np.uint8) for n in range(200)})
        before = site.memory
        wire = site.connect(request("sample", {"n": 250}))
        until(lambda: is_readable(wire))
        assert site.memory - before < 64 * MIB
        assert len(wire.reply()[1]) > 50_000_000


@pytest.mark.parametrize("form", ["length", "chunked"])
def test_bodies_that_stop_halfway_give_way_to_a_healthy_one(site, background, form):
    buffer, before = wide_buffer(site), site.memory
    start = head("store", 20 * MIB)
    if form == "chunked":
        start = start.replace(b"content-length: 20971520", b"transfer-encoding: chunked")
        start += b"%x\r\n" % (20 * MIB)
    sends = [background(site.connect(start).send, bytes(15 * MIB)) for _ in range(10)]
    until(lambda: site.health()["held"] >= 30 * MIB)
    buffer.extend({"x": np.ones((16, MIB), np.uint8)})

    def all_sent():
        assert site.health()["held"] <= 64 * MIB
        # The allowance, the stored items and what the heap may keep. Unbounded, it is over 166.
        assert site.memory - before < (64 + 16 + 64) * MIB
        return all(send.done() for send in sends)

    until(all_sent)
    assert len(buffer) == 17


def test_a_body_that_waits_for_room_says_so_and_is_not_stalled(site, background):
    buffer = wide_buffer(site)
    steady = site.connect(head("store", 50 * MIB))
    until(lambda: site.health()["held"] == 50 * MIB)
    leaf = {"path": ["x"], "dtype": "uint8", "shape": [9, MIB], "data": bytes(9 * MIB)}
    waiter, asker = site.connect(), site.connect()
    stored = background(waiter.status, request("store", {"items": [leaf]}, "replayhub-key: w:1"))

    def reason():
        steady.send(bytes(128 << 10))
        time.sleep(0.02)
        asker.send(b"GET /v1/channels/w HTTP/1.1\r\n\r\n")
        return json.loads(asker.reply()[1])["reason"]

    until(reason)
    # For longer than a stalled client would get.
    assert all("--max-in-flight" in reason() for _ in range(30))
    steady.close()
    assert (stored.result(20), len(buffer)) == (200, 10)


def test_what_can_never_fit_is_refused_by_the_name_of_the_flag(site):
    buffer = site.sdk.create_buffer("b", capacity=100)
    with pytest.raises(InvalidRequestError, match="--max-in-flight"):
        buffer.extend({"x": np.zeros((57, MIB), np.uint8)})
    lists = {"ids": [-9] * MIB, "priorities": [1] * MIB}
    nested = b'{"items": {"x": [' + b"[0]," * 500_000 + b"[]]}}"
    as_json = head("store", len(nested)).replace(b"msgpack", b"json") + nested
    for small_but_costly in (request("update-priorities", lists), as_json):
        status, body = site.connect(small_but_costly).reply()
        assert (status, b"--max-in-flight" in body) == (413, True)
    assert len(buffer) == 0


def test_readers_of_one_published_value_share_its_charge(site):
    value = np.random.default_rng(0).bytes(20 * MIB)
    site.sdk.publish("p", {"x": np.frombuffer(value, np.uint8)})
    wires = [site.connect(request("/v1/published/p/fetch", {})) for _ in range(8)]
    until(lambda: 20 * MIB < site.health()["held"] < 21 * MIB and all(map(is_readable, wires)))
    assert all(msgpack.unpackb(wire.reply()[1])["value"][0]["data"] == value for wire in wires)


@pytest.mark.parametrize("count", [1, 12], ids=["in the socket", "in the server"])
def test_a_queues_batch_outlives_the_connection_that_did_not_read_it(impatient, count):
    queue = wide_buffer(impatient, count, kind="queue")
    sample = request("sample", {"n": count}, f"replayhub-key: q{count}:1")
    first = impatient.connect(sample)
    until(lambda: impatient.health()["unsent"] == [True])
    # It has been silent for less long than the first.
    assert impatient.connect().has_ended()
    until(lambda: impatient.health()["held"] == 0)
    first.close()
    assert (impatient.health()["unsent"], len(queue)) == ([True], 0)
    rows = msgpack.unpackb(impatient.connect(sample).reply()[1])
    assert rows["items"][0]["data"][::MIB] == bytes(range(count))
    until(lambda: True not in impatient.health()["unsent"])


@pytest.mark.parametrize("count", [2, 6], ids=["in the socket", "in the server"])
def test_batches_that_are_drawn_together_are_all_kept_until_they_are_read(impatient, count):
    """Together they pass the share of the replies that have been sent."""
    learners = 18 // count
    queue = wide_buffer(impatient, 0, kind="queue")
    keys = [f"replayhub-key: t{count}-{number}:1" for number in range(learners)]
    samples = [request("sample", {"n": count}, key) for key in keys]
    for number, sample in enumerate(samples):
        impatient.connect(sample)
        waiting(queue, number + 1)
    queue.extend({"x": np.arange(18, dtype=np.uint8).repeat(MIB).reshape(18, MIB)})
    until(lambda: len(queue) == 0 and impatient.health()["held"] == 0)
    replies = [msgpack.unpackb(impatient.connect(sample).reply()[1]) for sample in samples]
    assert b"".join(rows["items"][0]["data"][::MIB] for rows in replies) == bytes(range(18))


def test_a_reply_whose_client_left_counts_as_sent(site):
    wide_buffer(site, 12, kind="queue")
    wire = site.connect(request("sample", {"n": 12}, "replayhub-key: left:1"))
    until(lambda: site.health()["unsent"] == [True])
    wire.close()
    until(lambda: site.health()["unsent"] == [False])


def test_an_idle_connection_is_readable_without_a_word_and_the_sdk_does_not_notice(
    impatient, caplog
):
    buffer = impatient.sdk.create_buffer("b", kind="queue", capacity=9)
    with buffer.writer() as writer:
        for x in range(2):
            writer.add({"x": x})
            writer.flush()
            wire = impatient.connect(HEALTH)
            assert (wire.status(), wire.has_ended()) == (200, True)
    assert (contents(buffer), caplog.records) == ([0, 1], [])


@pytest.mark.parametrize(
    "start", [b"GET /healthz HTTP/1.1\r\nx: ", head("store", MIB)], ids=range(2)
)
def test_a_trickle_is_a_stall(impatient, start):
    wire = impatient.connect(start)

    def is_dropped():
        with contextlib.suppress(ConnectionError):
            wire.send(b"y")
        return is_readable(wire)

    until(is_dropped, 15)


def test_neither_a_waiter_nor_a_slow_reader_is_stalled(impatient):
    wide_buffer(impatient)
    queue = impatient.sdk.create_buffer("q", kind="queue", capacity=1)
    waiter = impatient.connect(request("/v1/buffers/q/sample", {"n": 1}))
    reader, received = impatient.connect(request("sample", {"n": 20}, version="1.0")), 0
    while piece := reader.socket.recv(256 << 10):
        received += len(piece)
        time.sleep(len(piece) / (8 * MIB))
    queue.add({"x": 1})
    assert (received > 20 * MIB, waiter.status()) == (True, 200)


@pytest.mark.parametrize("tls", [False, True])
def test_idle_connections_leave_descriptors_for_files_and_for_others(tmp_path, tls):
    with running(tmp_path, FEW_FILES, tls) as site, contextlib.ExitStack() as stack:
        address = "127.0.0.1", site.port
        idle = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(300)]
        assert site.connect(HEALTH).status() == 200
        with site.client() as client:
            for number in range(60):
                buffer = client.create_buffer(f"b{number}", capacity=9, durability="journal")
                buffer.add({"x": number})
            assert (buffer.snapshot().reason, buffer.info().problems) == ("manual", [])
        assert idle[0].recv(1) == b""
        assert not select.select(idle[-1:], [], [], 0)[0]
        assert site.log.count("limit of 256 open files") == 1


def test_snapshots_of_many_buffers_at_once_fit_the_descriptors_that_are_kept(tmp_path):
    slow_disk = "; import os, time; os.fsync = lambda file: time.sleep(0.01)"
    with running(tmp_path, FEW_FILES + slow_disk) as site, site.client() as client:
        paths = [f"/v1/buffers/b{number}/snapshot" for number in range(100)]
        for number in range(100):
            client.create_buffer(f"b{number}", capacity=1).add({"x": number})
        wires = [site.connect(HEALTH) for _ in range(190)]
        assert {wire.status() for wire in wires} == {200}
        for wire, path in zip(wires, paths, strict=False):
            wire.send(request(path, {}))
        assert {wire.status() for wire in wires[:100]} == {200}


def test_when_all_connections_are_busy_the_others_are_told_why(tmp_path):
    with running(tmp_path, FEW_FILES) as site, site.client() as client:
        queue = client.create_buffer("b", kind="queue", capacity=999)
        for _ in range(191):
            site.connect(request("sample", {"n": 1}))
        waiting(queue, 191)
        site.connect(request("sample", {"n": 1}))
        last = site.connect(request("sample", {"n": 1}))
        for wire in (last, *(site.connect(request("size", {})) for _ in range(30))):
            status, body = wire.reply()
            assert (status, b"limit of 256 open files" in body) == (503, True)
        assert site.connect(HEALTH).status() == 200
        assert site.log.count("turning clients away") == 1
        site.wires[0].close()
        assert len(queue) == 0

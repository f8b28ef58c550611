"""Who waits, why and for how long: in the status line, in `info()` and in timeouts."""

import asyncio
import contextlib
import math
import os
import re
import threading
import time

import httpx
import pytest

import replayhub
from harness import numbered, steps, until, waiting
from replayhub import Field, WaitTimeoutError

on_both = pytest.mark.parametrize("client", ["one", "shards"], indirect=True)


def status(url, name):
    """The status lines of a buffer's servers."""
    replies = (httpx.get(f"{one}/watch/buffers/{name}", trust_env=False) for one in url.split(","))
    return " ".join(reply.json()["summary"]["sentence"] for reply in replies)


def status_with(part, url, name):
    return until(lambda: part in (sentence := status(url, name)) and sentence)


def seconds_waited(url, name):
    found = re.findall(r"waited (?:up to )?(\d+) s", status(url, name))
    return max(map(int, found), default=0)


def reason(call, *arguments, **options):
    with pytest.raises(WaitTimeoutError) as raised:
        call(*arguments, timeout=0, **options)
    return str(raised.value).partition(" s: ")[2]


def sample_as(sender, url, name, n, **headers):
    target = f"{url}/v1/buffers/{name}/sample"
    headers = {f"replayhub-{key}": value for key, value in {"sender": sender, **headers}.items()}
    return httpx.post(target, json={"n": n}, headers=headers, trust_env=False, timeout=60)


@on_both
@pytest.mark.parametrize(
    ("options", "size", "n", "expected"),
    [
        ({"kind": "queue"}, 0, 8, "it is empty"),
        ({"kind": "queue", "min_size": 8}, 0, 8, "it is empty"),
        ({"kind": "queue", "min_size": 4}, 1, 8, "it holds 1 item and the batch needs 8"),
        ({"kind": "queue", "min_size": 9}, 8, 8, "it holds 8 items and min_size is 9"),
        ({}, 0, 8, "it is empty"),
        ({"min_size": 2}, 1, 8, "it holds 1 item and min_size is 2"),
        ({"min_size": 1500}, 0, 8, "it holds 0 items and min_size is 1,500"),
    ],
)
def test_min_size_is_named_only_where_it_is_the_cause(make, options, size, n, expected):
    buffer = make(capacity=3000, **options)
    if size:
        buffer.extend(numbered(0, size))
    assert reason(buffer.sample, n).removesuffix(" distinct ones") == expected


def test_one_of_a_thing_is_singular(make):
    buffer = make("prioritized")
    buffer.add_episode(steps(0, 1, "terminated"))
    assert reason(buffer.sample, 1, sequence_length=2).startswith("it holds 1 item, but no windows")
    assert reason(buffer.sample_episodes, 2, replace=False) == (
        "it holds 1 whole episode and the batch needs 2 distinct ones"
    )
    buffer.update_priorities(buffer.ids(), [0.0])
    assert reason(buffer.sample, 1) == "it holds 1 item with a priority of 0, so none can be drawn"
    queue = make("queue", capacity=1)
    queue.add({"x": 0})
    assert reason(queue.add, {"x": 1}) == "it holds 1 of 1 item and the store needs room for 1"


_LIMITER = re.compile(
    r"sampling is (?P<off>\S+) items? (?P<side>ahead|behind), past the tolerance of "
    r"(?P<tolerance>\S+) \((?P<sampled>\S+) sampled, and the target is .* = (?P<ratio>\S+) \* "
    r"\((?P<inserted>\S+) - (?P<min_size>\S+)\)(?: = (?P<earned>\S+), (?P<sign>minus|plus) "
    r"(?P<earlier>\S+) from before [^=]*)? = (?P<target>\S+)\)$"
)


def check_figures(sentence, buffer):
    """Returns the part of the balance that the sentence leaves out."""
    found = _LIMITER.search(sentence)
    assert found, sentence
    said = {
        name: float((text or "0").replace(",", ""))
        for name, text in found.groupdict().items()
        if name not in ("side", "sign")
    }
    info, earlier = buffer.info(), said["earlier"] * (1 if found["sign"] == "minus" else -1)
    assert (said["inserted"], said["sampled"]) == (info.inserted, info.sampled)
    assert said["ratio"] == info.config["samples_per_insert"]
    assert said["min_size"] == info.config["min_size"]
    earned = said["ratio"] * (said["inserted"] - said["min_size"])
    assert said["earned"] == (earned if earlier else 0)
    assert said["target"] == earned - earlier
    assert said["sampled"] - said["target"] == said["off"] * (1 if found["side"] == "ahead" else -1)
    assert said["off"] > said["tolerance"]
    return earlier


@on_both
def test_the_limiters_figures_add_up(make):
    buffer = make(capacity=9000, min_size=1000, samples_per_insert=2.5)
    buffer.extend(numbered(0, 1201))
    assert reason(buffer.add, {"x": 0}) == (
        "the limiter waits for samples: sampling is 502.5 items behind, past the tolerance of 250 "
        "(0 sampled, and the target is samples_per_insert * (inserted - min_size) = "
        "2.5 * (1,201 - 1,000) = 502.5)"
    )
    saved = buffer.snapshot()
    buffer.sample(2000)
    assert check_figures(reason(buffer.sample, 1), buffer) == 0

    buffer.configure(samples_per_insert=4, tolerance=0)
    buffer.sample(1)
    assert check_figures(reason(buffer.sample, 1), buffer) == 4 * 201 - 2000
    buffer.configure(min_size=500)
    assert check_figures(reason(buffer.add, {"x": 0}), buffer) == 4 * 201 - 2000

    buffer.restore(saved.name)
    buffer.sample(7)
    assert check_figures(reason(buffer.sample, 1), buffer) > 0


def test_each_process_is_named_with_its_own_reason(client, make, background):
    buffer = make(replace=False)
    buffer.extend(numbered(0, 2))
    asked = [("a", 3), ("b", 4), ("c", 4), *((name, 5) for name in "defgh")]
    calls = []
    for name, n in asked:
        calls.append(background(sample_as, name, client.url, buffer.name, n))
        waiting(buffer, len(calls))
    reasons = [f"holds 2 items and the batch needs {n} distinct ones" for n in (3, 4, 5)]
    sentence = status_with("and 2 more", client.url, buffer.name)
    assert re.sub(r"(under )?\d+ s", "T", sentence) == (
        f"The learner at a has waited T for a batch, as the buffer {reasons[0]}; "
        f"2 learners (b and c) have waited up to T for a batch, as the buffer {reasons[1]}; "
        f"5 learners (d, e, f and 2 more) have waited up to T for a batch, "
        f"as the buffer {reasons[2]}."
    )
    (line,) = buffer.info().waiting
    assert re.sub(r"(under )?\d+ s", "T", line) == (
        f"no sample from {buffer.name!r} for 8 requests (of a, b, c and 5 more) after up to T: "
        f"for 1 of them, it {reasons[0]}; for 2 of them, it {reasons[1]}; "
        f"for 5 of them, it {reasons[2]}"
    )
    buffer.extend(numbered(0, 3))
    assert [call.result().status_code for call in calls] == [200] * 8


def test_those_in_line_are_told_the_reason_of_the_first(client, make, background):
    queue = make("queue")
    queue.extend(numbered(0, 2))
    first = background(sample_as, "a", client.url, queue.name, 3)
    waiting(queue)
    lack = "holds 2 items and the batch needs 3 distinct ones"
    assert reason(queue.sample, 1) == (
        f"the call is behind 1 earlier request, and the first in line waits as the buffer {lack}"
    )
    second = background(sample_as, "b", client.url, queue.name, 1)
    assert status_with("2 learners (a and b)", client.url, queue.name).endswith(
        f" for a batch, and the first in line waits as the buffer {lack}."
    )
    queue.extend(numbered(0, 2))
    assert first.result().status_code == second.result().status_code == 200


@on_both
def test_a_scorer_is_no_learner(client, make, background):
    buffer = make("queue", schema={"x": Field("int64"), "reward": Field("float32", late=True)})
    scorer = background(buffer.take, 1, missing="reward")
    assert "The worker at " in status_with("for items to fill in", client.url, buffer.name)
    buffer.add({"x": 0})
    scorer.result().release()


def test_a_learner_that_is_busy_is_not_said_to_wait_for_what_it_prefetches(
    client, make, background
):
    buffer = make(samples_per_insert=1, tolerance=0)
    buffer.extend(numbered(0, 2))
    with buffer.batches(1, prefetch=1, timeout=30) as batches:
        next(batches)
        until(lambda: buffer.info().sampled == 2)
        next(batches)
        sentence = status_with("the limiter waits", client.url, buffer.name)
        assert f"/{os.getpid()} has been trying for " in sentence
        assert "to prefetch a batch" in sentence
        assert "has waited" not in sentence
        learner = background(next, batches)
        assert "prefetch" not in status_with("has waited", client.url, buffer.name)
        buffer.add({"x": 2})
        learner.result()


@pytest.mark.parametrize("fault", ["cut", "restart"])
@pytest.mark.parametrize("who", ["sample", "batches", "async", "writer"])
def test_the_wait_goes_on_through_a_retry(server, start_proxy, background, who, fault):
    proxy, full = start_proxy(server), who == "writer"
    direct = server.client().create_buffer("q", kind="queue", capacity=1)
    queue = replayhub.Client(proxy.url, timeout=120).buffer("q")

    async def sample_in_loop():
        async with replayhub.AsyncClient(proxy.url, timeout=120) as client:
            return await (await client.buffer("q")).sample(1)

    def take_batch():
        with queue.batches(1) as batches:
            return next(batches)

    def write():
        with queue.writer() as writer:
            writer.extend(numbered(0, 2))

    calls = {"sample": lambda: queue.sample(1), "batches": take_batch, "writer": write}
    call = background(calls.get(who, lambda: asyncio.run(sample_in_loop())))
    before = until(lambda: (now := seconds_waited(server.url, "q")) >= 2 and now)
    sent = proxy.sent_bytes
    proxy.hang_up() if fault == "cut" else server.restart()
    until(lambda: proxy.sent_bytes > sent)
    status_with("has waited", server.url, "q")
    assert seconds_waited(server.url, "q") >= before
    direct.sample(1) if full else direct.add({"x": 0})
    call.result()


@pytest.mark.parametrize(
    ("client", "side"),
    [("one", "learner"), ("one", "writer"), ("shards", "writer")],
    indirect=["client"],
)
def test_calls_that_time_out_and_are_repeated_make_one_wait(client, make, background, side):
    queue, stop = make("queue", capacity=3), threading.Event()
    if side == "writer":
        for x in range(3):
            queue.add({"x": x})

    def repeat():
        while not stop.is_set():
            with contextlib.suppress(WaitTimeoutError):
                if side == "writer":
                    return queue.add({"x": 3}, timeout=0.3)
                return queue.sample(1, timeout=0.3)
        return None

    call = background(repeat)
    try:
        until(lambda: seconds_waited(client.url, queue.name) >= 2, 15)
        queue.sample(1) if side == "writer" else queue.add({"x": 0})
        call.result(30)
    finally:
        stop.set()
    # That wait is over, and the next is a new one.
    until(lambda: "waited" not in status(client.url, queue.name))
    stop.clear()
    began, call = time.monotonic(), background(repeat)
    try:
        status_with("waited", client.url, queue.name)
        assert seconds_waited(client.url, queue.name) <= time.monotonic() - began + 0.5
    finally:
        stop.set()
        call.result()


@pytest.mark.parametrize("client", ["shards"], indirect=True)
def test_a_shard_says_whether_a_reason_is_its_own_or_the_whole_buffers(client, make, background):
    buffer, queue = make(min_size=50), make("queue", capacity=3)
    buffer.extend(numbered(0, 30))
    learner = background(buffer.sample, 1)
    status_with("as the whole buffer holds 30 items and min_size is 50", client.url, buffer.name)
    buffer.extend(numbered(0, 30))
    learner.result()
    with queue.writer() as writer:
        writer.extend(numbered(0, 4))
        flush = background(writer.flush, math.inf)
        status_with("to store, as this shard holds 1 of 1 item", client.url, queue.name)
        until(lambda: seconds_waited(client.url, queue.name) >= 2)
        queue.sample(1)
        flush.result()


@pytest.mark.parametrize("header", ["waited", "ahead"])
@pytest.mark.parametrize("value", ["soon", "-1", "nan", "1" * 30])
def test_a_header_about_the_wait_must_be_a_number(client, make, header, value):
    reply = sample_as("a", client.url, make().name, 1, **{header: value})
    assert reply.status_code == 400
    assert f"header replayhub-{header} is b'{value}'" in reply.json()["error"]["message"]

"""Another process, which keeps asking a server for small things and notes how long each takes."""

import contextlib
import http.client
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

import replayhub

PAUSE = 0.005
# When each request was sent and answered, by `time.monotonic`, which all processes share.
Spans = list[tuple[float, float]]


def _repeat(ask: Callable[[], None], stop: threading.Event) -> Spans:
    spans, stopped = [], False
    while not stopped:
        # One more follows the stop, so that every call has a request after it.
        stopped = stop.wait(PAUSE)
        sent = time.monotonic()
        ask()
        spans.append((sent, time.monotonic()))
    return spans


def _probe(url: str, pipe: Connection) -> None:
    health, stop = http.client.HTTPConnection(urlsplit(url).netloc), threading.Event()

    def ask_health() -> None:
        health.request("GET", "/healthz")
        with health.getresponse() as response:
            response.read()
            if response.status != 200:
                raise AssertionError(f"/healthz answered {response.status}")

    with replayhub.Client(url) as client, contextlib.closing(health), ThreadPoolExecutor(2) as pool:
        other = client.create_buffer("other", capacity=1000, durability="journal")
        asks = {"/healthz": ask_health, "another buffer": lambda: other.add({"x": 1.0})}
        for ask in asks.values():
            ask()
        running = {name: pool.submit(_repeat, ask, stop) for name, ask in asks.items()}
        try:
            pipe.send(None)
            pipe.recv()
        finally:
            stop.set()
        pipe.send({name: spans.result() for name, spans in running.items()})


@contextlib.contextmanager
def probing(url: str) -> Iterator[dict[str, Spans]]:
    """The spans of each kind of request are there once the block has ended."""
    spawn, spans = multiprocessing.get_context("spawn"), {}
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_probe, args=(url, theirs))
    with ours:
        with theirs:
            process.start()
        try:
            ours.recv()
            yield spans
            ours.send(None)
            spans.update(ours.recv())
        finally:
            process.kill()
            process.join()


def longest_wait(spans: Spans, start: float, end: float) -> float:
    """Among the requests that were under way in that time, and the first one after it."""
    waits = []
    for sent, answered in spans:
        if answered >= start:
            waits.append(answered - sent)
        if sent > end:
            return max(waits)
    raise AssertionError("the probe stopped too early")

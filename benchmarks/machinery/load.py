"""Many writers in one light process, which replays a recorded store, and the check of what came."""

import contextlib
import multiprocessing
import os
import resource
import select
import socket
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

import replayhub
from machinery.recording import StoreTemplate, position_after, split
from machinery.work import Columns, items

# The generator sleeps this long between looks, since waking for each reply would cost it more.
_TICK = 0.001
_SILENCE = 30
_CHECKED_AT_ONCE = 50_000


class Load(NamedTuple):
    writers: int
    # Each writer's stores, the items in each, and the seconds between them.
    stores: int
    size: int
    interval: float
    # The number of the first item. Each writer's items have consecutive numbers.
    first: int

    @property
    def count(self) -> int:
        return self.writers * self.stores * self.size

    def columns(self) -> Columns:
        columns = items(self.first, self.first + self.count)
        # So that every step is in a whole episode, through which its link can be checked.
        columns["terminated"].reshape(self.writers, -1)[:, -1] = True
        return columns

    def due(self) -> np.ndarray:
        """By writer and store, in seconds. As real actors do, writers start at random moments."""
        starts = np.random.default_rng(self.first).random((self.writers, 1))
        return self.interval * (starts + np.arange(self.stores))


class Outcome(NamedTuple):
    # By writer and store: the seconds from when it was due until its reply was read.
    delays: np.ndarray
    # Of one core.
    generator_share: float


class _Writer:
    """As the SDK's does, it has one store in flight. Unlike that, it never joins late stores."""

    def __init__(self, url: str, template: StoreTemplate, number: int, bodies: np.ndarray) -> None:
        address = urlsplit(url)
        self.socket = socket.create_connection((address.hostname, address.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._template, self._bodies, self._position = template, bodies, template.start
        self._sender, self._channel = b"actor/%d" % number, os.urandom(12).hex().encode()
        self._received, self._due = b"", 0
        self.answered_at: list[float] = []

    def store(self) -> None:
        self._due += 1
        if self._due == len(self.answered_at) + 1:
            self._send()

    def _send(self) -> None:
        done = len(self.answered_at)
        body = self._bodies[done].data
        self.socket.sendall(
            self._template.request(self._sender, self._channel, done + 1, self._position, body)
        )

    def receive(self) -> bool:
        """Returns whether a reply is complete."""
        if not (data := self.socket.recv(4096)):
            raise ConnectionError("the server closed a writer's connection")
        self._received += data
        if (reply := split(self._received)) is None:
            return False
        self._position, self._received = position_after(*reply), b""
        self.answered_at.append(time.perf_counter())
        if self._due > len(self.answered_at):
            self._send()
        return True


def _replay(writers: list[_Writer], due: np.ndarray) -> Outcome:
    by_descriptor = {writer.socket.fileno(): writer for writer in writers}
    order = np.argsort(due, axis=None)
    turns = [writers[number] for number in order // due.shape[1]]
    with select.epoll() as poller:
        for descriptor in by_descriptor:
            poller.register(descriptor, select.EPOLLIN)
        times, offered, answered = due.ravel()[order], 0, 0
        cpu = time.process_time()
        started = heard = time.perf_counter()
        while answered < len(turns):
            time.sleep(_TICK)
            now = time.perf_counter()
            for descriptor, _ in poller.poll(0):
                answered += by_descriptor[descriptor].receive()
                heard = now
            if now > heard + _SILENCE:
                raise TimeoutError(f"the server has answered no store for {_SILENCE} s")
            stop = times.searchsorted(now - started)
            for writer in turns[offered:stop]:
                writer.store()
            offered = stop
        share = (time.process_time() - cpu) / (time.perf_counter() - started)
    return Outcome(np.array([writer.answered_at for writer in writers]) - started - due, share)


def _generate(url: str, template: StoreTemplate, load: Load, orders: Connection) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    bodies = template.bodies(load.columns()).reshape(load.writers, load.stores, -1)
    writers = [_Writer(url, template, number, rows) for number, rows in enumerate(bodies)]
    orders.send("ready")
    orders.recv()
    orders.send(_replay(writers, load.due()))


@contextlib.contextmanager
def running(url: str, template: StoreTemplate, load: Load) -> Iterator[Callable[[], Outcome]]:
    """The load begins as this is entered. It yields a function that waits for the outcome."""
    pipe, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_generate, args=(url, template, load, theirs))
    process.start()
    theirs.close()

    def answer() -> Outcome:
        try:
            return pipe.recv()
        except EOFError:
            raise RuntimeError("the load generator ended; its error is above") from None

    try:
        answer()
        pipe.send("go")
        yield answer
    finally:
        process.terminate()
        process.join()
        pipe.close()


def backlog_growth(load: Load, delays: np.ndarray) -> float:
    """The seconds by which stores are later with each second, from the first quarter to the last.

    Medians, so that a stall from which the server recovers does not count.
    """
    quarter = max(load.stores // 4, 1)
    later = np.median(delays[:, -quarter:]) - np.median(delays[:, :quarter])
    return later / ((load.stores - quarter) * load.interval)


def confirm(buffer: replayhub.Buffer, load: Load, inserted_before: int) -> None:
    """Raises unless the newest items are the load's: each once, whole, in order and linked."""
    if (count := buffer.info().inserted - inserted_before) != load.count:
        raise AssertionError(f"{count:,} items arrived, of {load.count:,}")
    sent, ids, places = load.columns(), buffer.ids()[-count:], []
    for start in range(0, count, _CHECKED_AT_ONCE):
        held = buffer.get(ids[start : start + _CHECKED_AT_ONCE])
        places.append(np.clip(held["reward"].astype(np.int64) - load.first, 0, count - 1))
        if not all(np.array_equal(held[name], sent[name][places[-1]]) for name in sent):
            raise AssertionError("an item is not as it was sent")
    arrived = np.concatenate(places)
    by_writer = arrived[np.argsort(arrived // (count // load.writers), kind="stable")]
    if not np.array_equal(by_writer, np.arange(count)):
        raise AssertionError("an item is lost, or came twice, or came out of its stream's order")

    episodes = [one["reward"] for one in buffer.episodes(fields="reward") if one.ids[0] >= ids[0]]
    episodes.sort(key=lambda numbers: numbers[0])
    expected = np.split(sent["reward"], np.flatnonzero(sent["terminated"])[:-1] + 1)
    if len(episodes) != len(expected) or not all(map(np.array_equal, episodes, expected)):
        raise AssertionError("a step is not linked to the one before it in its stream")

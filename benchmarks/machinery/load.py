"""Many writers in one light process, which replays a recorded store, and the check of what came."""

import contextlib
import heapq
import multiprocessing
import os
import resource
import select
import socket
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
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
    # Each writer's groups of steps, the steps in each, and the seconds that a group takes.
    groups: int
    size: int
    interval: float
    # The number of the first item. Each writer's items have consecutive numbers.
    first: int
    # The most steps in a store: a default writer's batch. It joins even those, if it has several.
    most: int = 1024

    @property
    def count(self) -> int:
        return self.writers * self.groups * self.size

    def columns(self) -> Columns:
        columns = items(self.first, self.first + self.count)
        # So that every step is in a whole episode, through which its link can be checked.
        columns["terminated"].reshape(self.writers, -1)[:, -1] = True
        return columns

    def due(self) -> np.ndarray:
        """By writer and group, in seconds. As real actors do, writers start at random moments."""
        starts = np.random.default_rng(self.first).random((self.writers, 1))
        return self.interval * (starts + np.arange(self.groups))

    def store_size(self, late: float, left: int) -> int:
        """The steps in a store that leaves `late` seconds after it was due: all made by then."""
        return min(self.size + int(late / self.interval * self.size), self.most, left)


class Outcome(NamedTuple):
    # By writer and group: the seconds from when it was due until its steps' reply was read.
    delays: np.ndarray
    stores: int
    seconds: float
    # Of one core.
    generator_share: float


class _Writer:
    """Sends as the SDK's does, for an actor that makes steps at an even pace.

    A store is due one interval after its first step. It leaves then, or else when the store before
    it is answered, and it takes every step that has been made by that time.
    """

    def __init__(
        self, url: str, template: StoreTemplate, load: Load, columns: Columns, number: int
    ) -> None:
        address = urlsplit(url)
        self.socket = socket.create_connection((address.hostname, address.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._template, self._load, self._columns = template, load, columns
        self._sender, self._channel = b"actor/%d" % number, os.urandom(12).hex().encode()
        self._position, self._received = template.start, b""
        self.left = load.groups * load.size
        self._stop = (number + 1) * self.left
        self.sizes: list[int] = []
        self.answered_at: list[float] = []

    def send(self, due: float, now: float) -> float:
        """Returns when the next store is due."""
        load, start = self._load, self._stop - self.left
        size = load.store_size(now - due, self.left)
        self.sizes.append(size)
        self.left -= size
        request = self._template.request(
            self._sender,
            self._channel,
            len(self.sizes),
            self._position,
            self._columns,
            slice(start, start + size),
        )
        self.socket.sendall(request)
        return due + load.interval * size / load.size

    def receive(self) -> bool:
        """Returns whether a reply is complete."""
        if not (data := self.socket.recv(4096)):
            raise ConnectionError("the server closed a writer's connection")
        self._received += data
        if (reply := split(self._received)) is None:
            return False
        self._position, self._received = position_after(*reply), b""
        self.answered_at.append(time.perf_counter())
        return True


def _replay(writers: list[_Writer], load: Load) -> Outcome:
    by_descriptor = {writer.socket.fileno(): writer for writer in writers}
    with select.epoll() as poller:
        for descriptor in by_descriptor:
            poller.register(descriptor, select.EPOLLIN)
        cpu = time.process_time()
        started = heard = time.perf_counter()
        due = started + load.due()
        # When each writer's next store is due: in a heap, unless it still waits for a reply.
        idle, waiting = sorted(zip(due[:, 0].tolist(), by_descriptor, strict=True)), {}
        while idle or waiting:
            time.sleep(_TICK)
            now = time.perf_counter()
            for descriptor, _ in poller.poll(0):
                heard, writer = now, by_descriptor[descriptor]
                if writer.receive():
                    next_due = waiting.pop(descriptor)
                    if writer.left:
                        heapq.heappush(idle, (next_due, descriptor))
            if now > heard + _SILENCE:
                raise TimeoutError(f"the server has answered no store for {_SILENCE} s")
            while idle and idle[0][0] <= now:
                next_due, descriptor = heapq.heappop(idle)
                waiting[descriptor] = by_descriptor[descriptor].send(next_due, now)
        seconds = time.perf_counter() - started
        share = (time.process_time() - cpu) / seconds
    by_step = np.array([np.repeat(writer.answered_at, writer.sizes) for writer in writers])
    # After a late store, later ones straddle the groups, which does not change a group's mean.
    delays = by_step.reshape(*due.shape, load.size).mean(axis=2) - due
    return Outcome(delays, sum(len(writer.sizes) for writer in writers), seconds, share)


def _generate(url: str, template: StoreTemplate, load: Load, orders: Connection) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    columns = load.columns()
    writers = [_Writer(url, template, load, columns, number) for number in range(load.writers)]
    orders.send("ready")
    orders.recv()
    orders.send(_replay(writers, load))


class Generator:
    """The process that makes a load, with its writers connected."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self.started = pipe, False
        self._receive()

    def start(self) -> None:
        self._pipe.send("go")
        self.started = True

    def outcome(self) -> Outcome:
        """Waits until every store is answered."""
        return self._receive()

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except EOFError:
            raise RuntimeError("the load generator ended; its error is above") from None


@contextlib.contextmanager
def prepared(url: str, template: StoreTemplate, load: Load) -> Iterator[Generator]:
    pipe, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_generate, args=(url, template, load, theirs))
    process.start()
    theirs.close()
    try:
        yield Generator(pipe)
    finally:
        process.terminate()
        process.join()
        pipe.close()


def backlog_growth(load: Load, delays: np.ndarray) -> float:
    """The seconds by which steps are later with each second, from the first quarter to the last.

    Medians, so that a stall from which the server recovers does not count.
    """
    quarter = max(load.groups // 4, 1)
    later = np.median(delays[:, -quarter:]) - np.median(delays[:, :quarter])
    return later / ((load.groups - quarter) * load.interval)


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

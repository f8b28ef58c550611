"""Rollouts of a language model, and the timed loop that moves them through any store."""

import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Protocol

import numpy as np

from machinery.work import Columns

GROUP_SIZE = 8
SHORTEST, LONGEST = 256, 4096
DTYPES = {"tokens": "int32", "logprobs": "float32", "mask": "uint8"}
# So many different rows are sent again and again.
ROWS = 1024
# How many batches a store may hold. TransferQueue raises an error when it is full. It also frees
# indexes in the order of a set, which with a longer backlog makes it mix later groups.
BACKLOG = 2
PATIENCE_SECONDS = 60
SECONDS = 1.0

# In the worker: counts the groups that it may still put.
_room: Any = None


class Store(Protocol):
    """A contender. It is pickled for the worker, and each process makes its own connection."""

    def putting(self, rows: Columns) -> Callable[[], object]:
        """Converts the rows, untimed. The result stores them."""

    def taking(self, n: int) -> contextlib.AbstractContextManager[Columns]:
        """Waits for n rows in whole groups, and removes them from the store at the end."""


@functools.cache
def rows() -> Columns:
    """A row's first token is its number."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(SHORTEST, LONGEST + 1, ROWS)
    tokens = [rng.integers(0, 150_000, length, np.int32) for length in lengths]
    for number, row in enumerate(tokens):
        row[0] = number
    return {
        "prompt_id": np.arange(ROWS) // GROUP_SIZE,
        "tokens": tokens,
        "logprobs": [-rng.random(length, np.float32) for length in lengths],
        "mask": [rng.integers(0, 2, length, np.uint8) for length in lengths],
    }


@functools.cache
def _lengths() -> Any:
    return np.array([len(row) for row in rows()["tokens"]])


def check(batch: Columns, n: int, thorough: bool) -> Any:
    """Returns the rows' numbers. Only a thorough check compares every value."""
    numbers = np.array([row[0] for row in batch["tokens"]])
    prompts = np.asarray(batch["prompt_id"]).reshape(-1, GROUP_SIZE)
    if len(numbers) != n or (prompts != prompts[:, :1]).any():
        raise AssertionError("a batch has the wrong size, or mixes groups")
    lengths = _lengths()[numbers].tolist()
    sound = np.array_equal(prompts.ravel(), rows()["prompt_id"][numbers])
    for name, dtype in DTYPES.items():
        sound &= list(map(len, batch[name])) == lengths
        if sound and thorough:
            sound = all(
                row.dtype == dtype and np.array_equal(row, rows()[name][number])
                for row, number in zip(batch[name], numbers, strict=True)
            )
    if not sound:
        raise AssertionError("a row is not as it was sent")
    return numbers


def confirm(numbers: Any, count: int) -> None:
    if not np.array_equal(np.sort(numbers), np.sort(np.arange(count) % ROWS)):
        raise AssertionError("a row was lost, or came twice")


def _set_room(room: Any) -> None:
    global _room
    _room = room


@functools.cache
def _puts(store: Store, size: int) -> list[Callable[[], object]]:
    return [
        store.putting({name: column[start : start + size] for name, column in rows().items()})
        for start in range(0, ROWS, size)
    ]


def _work(store: Store, size: int, count: int) -> None:
    puts = _puts(store, size)
    for number in range(count // size):
        for _ in range(size // GROUP_SIZE):
            if not _room.acquire(timeout=PATIENCE_SECONDS):
                raise TimeoutError("the trainer has stopped")
        puts[number % len(puts)]()


class Pipeline:
    """A worker process puts rows, while this process takes them as a trainer would."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._room = context.Semaphore(0)
        self.worker = ProcessPoolExecutor(1, context, _set_room, (self._room,))

    def _allow(self, count: int) -> None:
        for _ in range(count // GROUP_SIZE):
            self._room.release()

    def seconds(self, store: Store, put: int, get: int, count: int, thorough: bool) -> float:
        """From the first put until the last of `count` rows has been checked and removed."""
        self.worker.submit(_work, store, put, 0).result()
        self._allow(BACKLOG * get)
        numbers, started = [], time.perf_counter()
        working = self.worker.submit(_work, store, put, count)
        try:
            for _ in range(count // get):
                with store.taking(get) as batch:
                    numbers.append(check(batch, get, thorough))
                self._allow(get)
            took = time.perf_counter() - started
        finally:
            # The worker's error is the reason for a trainer's timeout.
            if working.done():
                working.result()
        working.result()
        while self._room.acquire(block=False):
            pass
        confirm(np.concatenate(numbers), count)
        return took

    def rate(self, store: Store, put: int, get: int) -> Callable[[], float]:
        """A round, which gives rows a second. Each sizes the next one to last about `SECONDS`."""
        unit = max(put, get)
        self.seconds(store, put, get, 256, thorough=True)
        count = ROWS

        def measure() -> float:
            nonlocal count
            rate = count / self.seconds(store, put, get, count, thorough=False)
            count = unit * max(4, round(rate * SECONDS / unit))
            return rate

        return measure


@contextlib.contextmanager
def pipeline() -> Iterator[Pipeline]:
    with (opened := Pipeline()).worker:
        yield opened

"""Stores steps that come in any arrangement, and links those that follow one another."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from .. import Buffer
from .._lifecycle import on_fork
from ..protocol import commands, messages
from ..protocol.data.arrays import pack, unpack_owned
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.tree import Path
from ..protocol.data.values import Value
from ..protocol.messages import CUT_STEPS

Ints = NDArray[np.int64]

# A trajectory's newest step: the state that it led to, and the server's cursor.
_TAIL = np.dtype(
    [("key", "i8"), ("after", "u8"), ("previous", "i8"), ("steps", "i8"), ("returns", "f8")]
)
_CURSOR = ("previous", "steps", "returns")
# Nobody says when a trajectory is abandoned, so the oldest are forgotten: past this many, or
# past so many times the number in one store.
_MIN_TAILS = 4096
_MIN_STORES = 16


class Steps(NamedTuple):
    """For each row: its trajectory, fingerprints of its two states, and whether it ends it."""

    key: Ints
    before: NDArray[np.uint64]
    after: NDArray[np.uint64]
    ended: NDArray[np.bool_]


def fingerprints(columns: Iterable[NDArrayAny], count: int) -> NDArray[np.uint64]:
    """A hash of each row's bytes, so that a NaN equals itself and a tail keeps no pixels."""
    hashes = np.zeros(count, np.uint64)
    for column in columns:
        rows: Any = np.ascontiguousarray(column).reshape(-1).view(np.uint8).reshape(count, -1)
        hashes = hashes * np.uint64(31) + np.fromiter(map(xxh3_64_intdigest, rows), np.uint64)
    return hashes


class Trajectories:
    """A step follows the last one of its key, if it starts in the state that that one led to.

    Unlike a writer, this waits for the ids, and its streams come and go.
    """

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._tails = np.zeros(0, _TAIL)
        self._limit = _MIN_TAILS
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Trajectories"], tuple[Buffer]]:
        return Trajectories, (self._buffer,)

    def store(
        self,
        values: Mapping[Path, Value],
        priorities: NDArrayAny | None,
        steps: Steps,
        timeout: float | None,
    ) -> tuple[Ints, bool]:
        """Returns the ids, and whether any step failed to follow on from its trajectory's last."""
        backend = self._buffer._backend
        request = messages.Store(backend.pack(values, 1))
        request.priorities = None if priorities is None else pack(priorities)
        # Sorted, a trajectory's steps are neighbours. Each linked run of them is one stream.
        order = np.argsort(steps.key, kind="stable")
        key, before, after, ended = (column[order] for column in steps)
        opens = np.r_[True, key[1:] != key[:-1]]
        continues = ~opens & ~np.roll(ended, 1)
        broken = continues & (before != np.roll(after, 1))
        starts = ~continues | broken
        run_of = starts.cumsum() - 1
        stream_of = np.empty_like(run_of)
        stream_of[order] = run_of
        runs = np.zeros(run_of[-1] + 1, _TAIL)

        with self._lock:
            _, resumed, held = np.intersect1d(
                key[opens], self._tails["key"], assume_unique=True, return_indices=True
            )
            rows, tails = np.flatnonzero(opens)[resumed], self._tails[held]
            broken[rows] = before[rows] != tails["after"]
            runs[run_of[rows]] = tails
            runs[run_of[broken]] = (0, 0, 0, CUT_STEPS, 0)

            cursors = messages.Cursors(*(pack(runs[name]) for name in _CURSOR))
            request.streams = messages.Streams(cursors, pack(stream_of))
            reply = backend.call(commands.STORE, request, backend.context.resolve_timeout(timeout))

            for name in _CURSOR:
                runs[name] = unpack_owned(getattr(reply.cursors, name))
            unfinished = np.roll(opens, -1) & ~ended
            newest = runs[run_of[unfinished]]
            newest["key"], newest["after"] = key[unfinished], after[unfinished]
            self._limit = max(self._limit, _MIN_STORES * len(newest))
            self._tails = np.concatenate([np.delete(self._tails, held), newest])[-self._limit :]
        return unpack_owned(reply.ids), bool(broken.any())

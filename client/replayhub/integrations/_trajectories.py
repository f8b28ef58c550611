"""Stores steps that come in any arrangement, and links those that follow one another."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from .. import Buffer
from .._cursors import StreamCursors
from .._lifecycle import on_fork
from ..protocol import commands, messages
from ..protocol.data.arrays import pack, unpack_owned
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.tree import Path
from ..protocol.data.values import Value

Ints = NDArray[np.int64]

# A trajectory's newest step: its key, and the state that it led to.
_TAIL = np.dtype([("key", "i8"), ("after", "u8")])
# Nobody says when a trajectory is abandoned, so the oldest are forgotten: past this many, or
# past so many times the number in one store.
_MIN_TAILS = 4096
_MIN_STORES = 16


class StepKeys(NamedTuple):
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
        # Each tail has the cursor at its position.
        self._tails, self._cursors = np.zeros(0, _TAIL), StreamCursors.new(0)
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
        steps: StepKeys,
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

        with self._lock:
            tails, cursors = self._tails, self._cursors
            _, resumed, held = np.intersect1d(
                key[opens], tails["key"], assume_unique=True, return_indices=True
            )
            rows = np.flatnonzero(opens)[resumed]
            broken[rows] = before[rows] != tails["after"][held]
            runs = StreamCursors.new(run_of[-1] + 1).put(run_of[rows], cursors.take(held))
            request.streams = messages.Streams(runs.cut(run_of[broken]).message, pack(stream_of))
            reply = backend.call(commands.STORE, request, backend.context.resolve_timeout(timeout))
            assert reply.cursors is not None

            unfinished = np.roll(opens, -1) & ~ended
            newest = np.zeros(np.count_nonzero(unfinished), _TAIL)
            newest["key"], newest["after"] = key[unfinished], after[unfinished]
            moved = StreamCursors(reply.cursors).take(run_of[unfinished])
            self._limit = max(self._limit, _MIN_STORES * len(newest))
            others, recent = np.delete(np.arange(len(tails)), held), slice(-self._limit, None)
            self._tails, self._cursors = (
                np.concatenate([tails[others], newest])[recent],
                cursors.take(others).followed_by(moved).take(recent),
            )
        return unpack_owned(reply.ids), bool(broken.any())

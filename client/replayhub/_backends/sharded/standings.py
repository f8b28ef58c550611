"""What each shard last said of its mass, and what consuming samples have left over."""

import contextlib
import logging
import math
import os
import time
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from ..._lifecycle import on_fork
from ..._transport.channel import Channel
from ...protocol import messages
from ...protocol.errors import InvalidRequestError
from .layout import Layout, Shard
from .rows import join

log = logging.getLogger("replayhub")
_Item = TypeVar("_Item")

FRESH_SECONDS = 1.0
_MAX_KINDS = 64


class Part(NamedTuple):
    """A request to one shard. `share` was that shard's chance at each draw."""

    shard: Shard
    channel: Channel
    share: float
    # The number of the last update that it carries.
    carries: int


class Leftovers:
    """Rows that shards have given up but no batch has taken, and requests that may hold more."""

    def __init__(self, name: str) -> None:
        # Threads share these, so each is taken from only by `_each_of`.
        self.rows: deque[messages.Rows] = deque()
        self.pinned: deque[Part] = deque()
        weakref.finalize(self, _warn_of_loss, name, self.rows, os.getpid())

    def take_rows(self, most: int) -> list[messages.Rows]:
        taken = []
        for rows in _each_of(self.rows):
            if (count := rows.ids.shape[0]) > most:
                self.rows.appendleft(join([rows], np.arange(most, count)))
            taken.append(join([rows], np.arange(most)) if count > most else rows)
            if (most := most - count) <= 0:
                break
        return taken

    def take_pinned(self) -> deque[Part]:
        return deque(_each_of(self.pinned))

    def pin(self, parts: Iterable[Part]) -> None:
        """Their numbers of updates mean nothing to the iterator that may take them next."""
        self.pinned.extend([part._replace(carries=0) for part in parts])


def _each_of(shared: deque[_Item]) -> Iterator[_Item]:
    with contextlib.suppress(IndexError):
        while True:
            yield shared.popleft()


def _warn_of_loss(name: str, rows: deque[messages.Rows], owner: int) -> None:
    if rows and os.getpid() == owner:
        count = sum(part.ids.shape[0] for part in rows)
        log.warning("%d items that were taken from %r filled no batch, and are lost", count, name)


class Standings:
    """One client's knowledge of one buffer. Threads share it, and a race costs only a request."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self._known: dict[Hashable, dict[Shard, tuple[messages.ShardStats, float]]] = {}
        self._changed_at: dict[Shard, float] = {}
        self._sizes: dict[Shard, int] = {}
        self._leftovers: dict[str, Leftovers] = {}
        self._rng: np.random.Generator | None = None

    def changed(self, shard: Shard) -> None:
        """This client has changed the shard, so its next sample must not use the old mass."""
        self._changed_at[shard] = time.monotonic()

    def _of(self, r: messages.Sample) -> dict[Shard, tuple[messages.ShardStats, float]]:
        shape = (r.sequence_length, r.pad, r.cross_episodes, r.stride, r.whole_episodes)
        options = (r.n_step, r.hindsight is None, r.replace, r.normalize, r.beta is None)
        if len(self._known) > _MAX_KINDS:
            self._known = {}
        return self._known.setdefault((shape, options), {})

    def note(
        self, request: messages.Sample, shard: Shard, standing: messages.ShardStats, asked_at: float
    ) -> None:
        known = self._of(request)
        if asked_at >= known.get(shard, (None, -math.inf))[1]:
            known[shard], self._sizes[shard] = (standing, asked_at), standing.size

    def current(
        self, request: messages.Sample, *, afresh: bool
    ) -> dict[Shard, messages.ShardStats]:
        """Those of the shards that answer: one or more."""
        layout, known = self._layout, self._of(request)
        while True:
            now, live = time.monotonic(), layout.live()
            since = {s: max(now - FRESH_SECONDS, self._changed_at.get(s, -math.inf)) for s in live}
            due = [s for s in live if afresh or s not in known or known[s][1] <= since[s]]
            replies: dict[Shard, messages.ShardStats] = {}
            if due:
                asked = dict.fromkeys(due, replace(request, riders=()))
                replies = layout.ask("standing", asked, messages.ShardStats, every=False)
            for shard, standing in replies.items():
                self.note(request, shard, standing, now)
            if current := {
                shard: replies.get(shard) or known[shard][0]
                for shard in live
                if shard in replies or shard not in due
            }:
                return current

    def lack(self, standings: dict[Shard, messages.ShardStats], n: int) -> str | None:
        """Why `n` cannot be drawn. A lost shard still counts toward min_size."""
        some, size = next(iter(standings.values())), sum(self._sizes.values())
        unlinked = [standing.unlinked for standing in standings.values() if standing.size]
        if unlinked and all(unlinked) and len(standings) == len(self._layout.shards):
            raise InvalidRequestError(unlinked[0])
        drawable = sum(standing.drawable for standing in standings.values())
        if size >= some.min_size and drawable >= (1 if some.replace else n):
            return None
        if size < some.min_size:
            reason = f"it holds {size} items and min_size is {some.min_size}"
        elif drawable:
            plain = all(own.drawable == own.size for own in standings.values())
            things = "items" if plain else "that can be drawn"
            reason = f"it holds {drawable} {things} and the batch needs {n} distinct ones"
        else:
            lacks = [f"on {s.member.url}, {own.lack}" for s, own in standings.items() if own.lack]
            reason = "; ".join(lacks) or "the shards that answer are empty"
        lost = [str(member.lost) for member in self._layout.members if member.lost]
        return "; ".join([reason, *lost])

    def leftovers(self, request: messages.Sample) -> Leftovers:
        """Rows suit any request that gives them the same fields and shape."""
        key = repr(replace(request, n=1, beta=None, normalize="batch", replace=None))
        return self._leftovers.get(key) or self._leftovers.setdefault(
            key, Leftovers(self._layout.name)
        )

    def rng(self) -> np.random.Generator:
        self._rng = self._rng or self._layout.new_generator()
        return self._rng

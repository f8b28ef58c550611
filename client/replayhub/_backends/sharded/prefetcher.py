"""Batches fetched ahead from several shards, with each shard's updates riding on its requests."""

import contextlib
import time
from collections import deque
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...protocol import messages
from ...protocol.errors import ReplayHubError, ServerUnavailableError
from ..pending_updates import Riders, Update
from ..prefetcher import Feed, Pacing
from . import by_id
from .drawing import Drawer, Flight
from .layout import Shard
from .opened import Opened
from .standings import FRESH_SECONDS

if TYPE_CHECKING:
    from .remote import ShardedRemote


class ShardedFeed(Feed):
    def __init__(self, remote: "ShardedRemote", request: messages.Sample, pacing: Pacing) -> None:
        self._shared = remote.shared
        super().__init__(remote, request, pacing)

    def after_fork(self) -> None:
        super().after_fork()
        self._flights: deque[Flight] = deque()
        self._state: tuple[Opened, Drawer] | None = None
        self._riders: dict[Shard, Riders] = {}
        # When each shard was last sent a request that could carry updates.
        self._asked_at: dict[Shard, float] = {}
        self._betas: dict[int, float | None] = {}

    def _open(self) -> tuple[Opened, Drawer]:
        opened = self._shared.opened()
        with self._closing_lock:
            if self._state is None or self._state[0] is not opened:
                self._drop_flights()
                self._riders = {shard: Riders(shard.remote) for shard in opened.layout.shards}
                self._state = opened, Drawer(opened.layout, opened.standings, self._riders)
            return self._state

    def _message(self, step: int) -> messages.Sample:
        """A schedule is asked once for each step, however often that is drawn."""
        if step not in self._betas:
            self._betas[step] = self._pacing.beta(step)
        return replace(self._request, beta=self._betas[step])

    def _next(self) -> messages.Rows:
        _, drawer = self._open()
        now, ahead = time.monotonic(), drawer.can_prefetch(self._request)
        for shard, riders in self._riders.items():
            # An ordered sampler's next items depend on the updates so far.
            idle = now - self._asked_at.setdefault(shard, now) > FRESH_SECONDS
            if riders and (idle or not ahead):
                self._flush(shard)
        while ahead and len(self._flights) <= self._pacing.ahead:
            flight = drawer.launch(self._message(self._step + len(self._flights)))
            if isinstance(flight, str):
                break
            self._flights.append(flight)
            self._asked_at.update((part.shard, now) for part in flight.parts)
        rows = drawer.land(self._flights.popleft()) if self._flights else None
        if rows is None:
            # They may be what gives the items a mass again.
            self.flush()
            rows = drawer.draw(self._message(self._step), self._pacing.timeout, self._check_open)
        del self._betas[self._step]
        self._step += 1
        return rows

    def _check_open(self) -> None:
        if self._closed:
            raise StopIteration

    def _board(self, update: Update, size: int) -> bool:
        opened, _ = self._open()
        if isinstance(update, messages.UpdatePriorities):
            opened.check_priorities(update.priorities)
        parts = by_id.split(opened.layout, update)
        for shard, part in parts.items():
            if not shard.member.lost and not isinstance(part, messages.Delete):
                self._riders[shard].add(part, size // len(parts))
        return any(self._riders[shard].crowded for shard in parts)

    def flush(self, patience: float | None = None) -> None:
        with contextlib.ExitStack() as each:
            for shard in list(self._riders):
                each.callback(self._flush, shard)

    def _flush(self, shard: Shard) -> None:
        assert self._state is not None
        opened, riders = self._state[0], self._riders[shard]
        changes = bool(riders)
        try:
            if not shard.member.lost:
                riders.flush(patience=0)
        except ServerUnavailableError as error:
            shard.member.lose(error)
        except ReplayHubError as error:
            raise opened.layout.blame(shard, error) from None
        if shard.member.lost:
            riders.drop_all()
        if changes:
            opened.standings.changed(shard)
            self._asked_at[shard] = time.monotonic()

    def _drop_flights(self) -> None:
        while self._flights and self._state:
            self._state[1].drop(self._flights.popleft())

    def _interrupt(self) -> None:
        """No request waits at a server, and `_check_open` ends the waiting here."""

"""One instant of a buffer, as one sequence of rows from all of its shards."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np

from .._backends.base import BufferBackend
from ..protocol import commands, copying
from ..protocol.data.schema import Schema
from ..protocol.errors import ConflictError
from ..protocol.limits import MAX_SHARDS
from ..protocol.marks import OPENS
from .calls import Servers
from .rows import Rows, join, rows_of

_LEAST_PAGE_BYTES = 256 << 10


@contextlib.contextmanager
def open_instant(backend: BufferBackend, *, by_episode: bool) -> Iterator["Instant"]:
    """Oldest first, or by the age of each stretch of an episode, whose steps then come together."""
    servers = Servers(backend.endpoints(), os.urandom(8).hex())
    unread = set(range(len(servers)))
    # The client holds a page of each shard.
    page_bytes = max(
        min(4 * copying.PAGE_BYTES // len(servers), copying.PAGE_BYTES), _LEAST_PAGE_BYTES
    )
    request = copying.OpenInstant(servers.key, by_episode, page_bytes)
    try:
        shards = servers.call(commands.OPEN_INSTANT, dict.fromkeys(sorted(unread), request))
        yield Instant(servers, list(shards.values()), unread, by_episode=by_episode)
    finally:
        servers.give_up(commands.CLOSE_INSTANT, unread)


class Instant:
    def __init__(
        self, servers: Servers, shards: list[copying.Instant], unread: set[int], *, by_episode: bool
    ) -> None:
        self._servers, self._shards, self._by_episode = servers, shards, by_episode
        # The shards whose instants are still open.
        self._unread = unread
        self._next_page, self._last_key = [0] * len(shards), [-1] * len(shards)
        self.sizes = [shard.size for shard in shards]
        self.size, self.seen = sum(self.sizes), sum(shard.seen for shard in shards)
        self.config = shards[0].config
        typed = [shard for shard in shards if shard.schema]
        if len({len(shard.added) for shard in typed}) > 1:
            raise ConflictError("a field is being added to it, which only some shards have yet")
        specs, self.added = (typed[0].schema, typed[0].added) if typed else (None, ())
        self.schema = Schema.from_specs(specs) if specs else None

    def rows(self) -> Iterator[Rows]:
        """It can be read once. The rows' entries also have each one's `shard`."""
        held: dict[int, Rows] = {}
        while True:
            finished = [n for n in self._unread if self._next_page[n] == self._shards[n].pages]
            self._unread.difference_update(finished)
            self._servers.give_up(commands.CLOSE_INSTANT, finished)
            self._servers.renew(commands.RENEW_INSTANT, self._unread)
            held |= self._read(sorted(self._unread - held.keys()))
            if not held:
                return
            # No row that is still on a server comes before these.
            more = [n for n in held if self._next_page[n] < self._shards[n].pages]
            bound = min((self._last_key[n] for n in more), default=max(self._last_key))
            ready = []
            for number, rows in list(held.items()):
                if count := int(rows.entries["key"].searchsorted(bound, "right")):
                    ready.append(rows.take(slice(count)))
                    held[number] = rows.take(slice(count, None))
                if count == rows.size:
                    del held[number]
            rows = join(ready)
            yield rows.take(rows.entries["key"].argsort(kind="stable")) if ready[1:] else rows

    def _read(self, numbers: list[int]) -> dict[int, Rows]:
        asked = {n: copying.ReadInstant(self._servers.key, self._next_page[n]) for n in numbers}
        pages = self._servers.call(commands.READ_INSTANT, asked)
        read = {number: rows_of(page) for number, page in pages.items()}
        for number, rows in read.items():
            keys = rows.entries["ids"] * MAX_SHARDS + number
            if self._by_episode:
                opening = np.where(rows.entries["marks"] & OPENS, keys, self._last_key[number])
                keys = np.maximum.accumulate(opening)
            rows.entries.update(key=keys, shard=np.full(len(keys), number))
            self._next_page[number] += 1
            self._last_key[number] = int(keys[-1])
        return read

"""What a writer sends in one go, and how much of that it may hold."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ..protocol import messages
from ..protocol.data.tree import Path
from .codec import Cells, RowCodec

BATCH_BYTES = 8 << 20
_LEAST_BACKLOG, _MOST_BACKLOG = 8, 72
_JOINED_FROM, _JOINED_BYTES = 1024, 4 << 20
# A long backlog is this many requests: one on its way, one being made, and one filling.
_STAGES = 3
# Frames that compress well must not make a batch too large for the server to decode.
_RAW_BATCH_BYTES = 256 << 20


@dataclass(slots=True, eq=False)
class EpisodeEnd:
    """One call of end_episode."""

    streams: list[int]


@dataclass(slots=True)
class WriteBatch:
    cells: Cells = field(default_factory=list)
    count: int = 0
    # In bytes.
    size: int = 0
    # The streams that have lost steps before this batch.
    cuts: set[int] = field(default_factory=set)
    # How many rows came before each end.
    ends: dict[EpisodeEnd, int] = field(default_factory=dict)
    # While it is open: when to send it, and up to how many items it takes without further checks.
    due: float = math.inf
    unchecked: int = 0
    # It is sealed once another follows.
    next: "WriteBatch | None" = None
    # How many batches came before it, once the sending thread has counted them.
    number: float = math.inf
    # How many rows the server has, or has refused one by one.
    stored: int = 0
    # How many batches it is made of. With 0, it is the rest of the one before.
    batches: int = 1
    # The sender has its cells.
    sending: bool = False

    def absorb(self, later: "WriteBatch") -> None:
        self.ends.update((end, self.count + position) for end, position in later.ends.items())
        self.cells += later.cells
        self.count += later.count
        self.size += later.size
        self.batches += later.batches


class BatchLimits(NamedTuple):
    batch_items: int
    request_items: int
    # In batches: how many may wait, and how many of those one request may take.
    backlog: int
    request_batches: int
    # In items. It takes the place of `backlog`.
    max_backlog: int | None
    interval: float
    timeout: float
    # The key's field, if items may pass each other to complete their groups.
    group_by: Path | None

    @classmethod
    def of(
        cls,
        codec: RowCodec,
        info: messages.Info,
        batch_size: int,
        interval: float,
        timeout: float,
        max_backlog: int | None,
    ) -> "BatchLimits":
        most = max(_RAW_BATCH_BYTES // (codec.schema.item_bytes + 32), 1)
        # A limiter lets a request pass whole, and a small batch_size was chosen for a reason.
        joins = not info.config["samples_per_insert"] and batch_size >= _JOINED_FROM
        backlog = _LEAST_BACKLOG
        # What waits for a queue only grows stale.
        if joins and codec.item_bytes and not info.traits().blocks:
            fitting = _STAGES * (_JOINED_BYTES // (batch_size * codec.item_bytes))
            backlog = min(max(fitting, _LEAST_BACKLOG), _MOST_BACKLOG)
        if max_backlog is not None:
            # One half can fill while the other is on its way.
            batch_size = min(batch_size, (max_backlog + 1) // 2)
        key = info.config.get("group_by")
        return cls(
            batch_items=min(batch_size, most),
            request_items=most,
            backlog=backlog,
            request_batches=max(backlog // _STAGES, _LEAST_BACKLOG // 2) if joins else 1,
            max_backlog=max_backlog,
            interval=interval,
            timeout=timeout,
            group_by=codec.schema.leaf(key) if key and info.traits().blocks else None,
        )

    def may_join(self, first: WriteBatch, later: WriteBatch) -> bool:
        """A request costs as much as thousands of small items, so a backlog goes in few."""
        return (
            not first.sending
            and not later.cuts
            and first.batches < self.request_batches
            and first.size + later.size <= _JOINED_BYTES
            and first.count + later.count <= self.request_items
        )

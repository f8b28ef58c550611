"""A buffer as the server runs it: with its journal, its idempotency log and its wait queues."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
from msgspec import Struct

from replayhub.protocol.bodies import LARGE_BYTES, Pieces, encode_large_body
from replayhub.protocol.commands import Command
from replayhub.protocol.errors import (
    MemoryLimitError,
    ReplayHubError,
    StorageError,
    counted,
    show_bytes,
)
from replayhub.protocol.messages import Fill

from ...core import scratch
from ...core.buffer import Buffer
from ...core.change import Change, Counters
from ...core.config import Config
from ...core.contents import MemoryNeeds, footprint
from ...core.idempotency import CachedReply, IdempotencyLog, RequestKey, Revision
from ...monitoring.activity import Activity
from ...monitoring.problems import ProblemLog
from ...persistence.journal import Journal
from ...persistence.serials import Serials
from ...persistence.value_files import UnreadableValueError
from ..context import Context
from ..memory import MemoryBudget
from ..requests import ActiveRequests
from ..waiting import Blocked, WaitQueue, WaitQueues
from .shard.arrivals import Arrivals
from .shard.shard_limiter import LimiterLines, OwnBalance
from .upkeep import Upkeep
from .values.disk_values import DiskValues

_Outcome = TypeVar("_Outcome", bound=Struct)
_Result = TypeVar("_Result")

MAX_UNWRITTEN_BYTES = 128 << 20
# Each holds an open file, and rows that wait for the disk.
MAX_SNAPSHOTS_AT_ONCE = 8
# How many restores writers are told of.
_MAX_UNDONE = 8
# Encoding a large reply copies no array of this size or more, since it may have thousands.
VIEW_BYTES = 4096


@dataclass(frozen=True)
class Resources:
    """What all buffers of one run of the server have in common."""

    boot: int
    serials: Serials
    budget: MemoryBudget
    requests: ActiveRequests
    snapshot_turns: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(MAX_SNAPSHOTS_AT_ONCE)
    )


class BufferService:
    def __init__(self, name: str, resources: Resources) -> None:
        self.name = name
        self.resources = resources
        self.idempotency_log = IdempotencyLog()
        self.kept = resources.requests.allowance.kept
        self.journal = Journal(name)
        # With `storage="disk"`.
        self.values: DiskValues | None = None
        self.activity = Activity()
        self.problem_log = ProblemLog()
        # Without a buffer, `fault` says why.
        self.loaded: Buffer | None = None
        self.fault: ReplayHubError = StorageError(f"buffer {name!r} is not loaded")
        # Set while the contents are being replaced. Every request waits for that.
        self.pause: Blocked | None = None
        # Counts every change, also those that get no `Revision`.
        self.change_count = 0
        # As in `messages.History`.
        self.created_at = 0.0
        self.undone: list[tuple[int, int]] = []
        # For a shard: how many it has given out.
        self.seed_offsets = 0
        self.arrivals = Arrivals()
        self._most_unwritten = min(MAX_UNWRITTEN_BYTES, resources.requests.allowance.limit // 8)
        self._syncing = asyncio.Lock()
        self.samples = WaitQueue(f"no sample from {name!r}", self._samples_compete)
        # Neither is ordered: a step that is fixed, or another late field, must not wait its turn.
        self.steps = WaitQueue(f"no step from {name!r}")
        self.late = WaitQueue(f"nothing to fill in {name!r}")
        self.stores = WaitQueue(f"no room in {name!r}", self._stores_keep_order)
        self._others = WaitQueue(f"no answer from {name!r}")
        # For a shard: learners who wait for the whole buffer. They hold up no other.
        self.shard_waits = WaitQueue(self.samples.lacking)
        # And stores that wait for the whole buffer's limiter.
        self.shard_stores = WaitQueue(self.stores.lacking)
        self.limiter_lines, self.own_balance = LimiterLines(), OwnBalance(resources.boot)
        queues = (
            *(self._others, self.steps, self.samples, self.late),
            *(self.shard_waits, self.shard_stores, self.stores),
        )
        self.queues = WaitQueues(resources.requests, *queues, before_job=self._detach_views)
        self.on_loop = self.queues.worker.on_loop
        self.upkeep = Upkeep(self.queues, self._unless_paused, self.commit)

    @property
    def buffer(self) -> Buffer:
        if self.loaded is None:
            raise type(self.fault)(str(self.fault))
        return self.loaded

    def shard_fill(self) -> Fill | None:
        """None unless it is a shard. The last of these that a client has tells what was lost."""
        if (buffer := self.loaded) is None or buffer.config.shard is None:
            return None
        fill = buffer.storer.fill()
        fill.at, fill.inserted = time.time(), buffer.counters.inserted
        return fill

    async def idle(self) -> None:
        """Wait until no thread works on the buffer. That holds until the caller next yields."""
        await self.queues.worker.idle()

    def _detach_views(self) -> None:
        """The loop sends row views, so a thread must not find any."""
        if self.loaded is not None:
            self.loaded.contents.columns.detach_views()

    def adopt_log(self, log: IdempotencyLog) -> None:
        """Replace the idempotency log with one that was loaded, or copied from it."""
        self.kept.move(self.idempotency_log, log)
        self.idempotency_log = log

    def _samples_compete(self) -> bool:
        # The limiter holds all samples alike, so under it they keep their order without this.
        return bool(self.loaded and self.loaded.contents.delivery.traits.consumes)

    def _stores_keep_order(self) -> bool:
        """Where groups reserve slots, a store into those passes the others."""
        tracker = self.loaded and self.loaded.contents.tracker
        return not (tracker and tracker.reserves_slots)

    def _unless_paused(self) -> Buffer | None:
        return None if self.pause else self.loaded

    def reservation(self, config: Config, needs: MemoryNeeds) -> tuple[object, int, str, str]:
        """The arguments with which to ask the budget for a buffer of this size."""
        config = config.with_capacity(needs.capacity or config.capacity)
        schema = needs.schema
        what = f"buffer {self.name!r}, full with {counted(config.capacity, 'item')}"
        if config.storage == "disk":
            what += " whose narrow fields and indexes stay in memory"
            return self, footprint(self.name, config, needs), f"{what},", ""
        if needs.arena_bytes:
            what = (
                f"buffer {self.name!r}, with {show_bytes(needs.arena_bytes)} of frames and values "
                "of variable length"
            )
            what += (
                ", bookkeeping included," if config.max_bytes else " (which max_bytes can bound)"
            )
        elif schema and not (schema.variable or config.frames):
            what += f" of {show_bytes(schema.item_bytes)} each"
        if config.max_bytes:
            what += f" and max_bytes of {show_bytes(config.max_bytes)}"
        other_way = '. A buffer with storage="disk" keeps its wide fields in files instead'
        return self, footprint(self.name, config, needs), f"{what},", other_way

    def unload(self, fault: ReplayHubError) -> None:
        """Free the buffer. From now on requests get `fault`, the waiting ones too."""
        self.loaded, self.fault, self.pause = None, fault.with_traceback(None), None
        self.journal.rotate(None)
        self.resources.budget.release(self)
        # Without a loop, as at start, nobody waits.
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop().call_soon(self.queues.wake)

    def set_aside(self) -> Callable[[], None]:
        """Stop serving the buffer. Returns what frees it, which can take too long for the loop."""
        if self.loaded is not None:
            self.loaded.contents.prepared.clear()
        aside, self.loaded = [self.loaded], None
        return aside.clear

    def commit(self, change: Change, reply: CachedReply | None = None) -> None:
        """The one way in which a request changes the buffer. No other request runs meanwhile."""
        if self.values is not None:
            self.values.write_rest(self.buffer.contents, change)
        scratch.no_way_back()
        buffer, budget = self.buffer, self.resources.budget
        if change.schema is not None:
            # Before its columns are made, which the machine might refuse in worse words.
            self.on_loop(budget.check, *self.reservation(buffer.config, MemoryNeeds(change.schema)))
        revision = self.next_revision() if change.persistent else None
        before, recorded, reserved_before = buffer.contents.counters, False, None

        def record(needs: MemoryNeeds | None) -> None:
            nonlocal recorded, reserved_before
            if needs is not None:
                reservation = self.reservation(buffer.config, needs)
                reserved_before = self.on_loop(budget.reserve, *reservation)
            if revision:
                self.journal.append(revision, change, reply)
            recorded = True

        try:
            buffer.apply(change, record)
        except Exception as error:
            if recorded:
                # Half of a change is neither served nor saved.
                message = f"buffer {self.name!r} failed in the middle of a change ({error!r})"
                fault = StorageError(f"{message}; restore it, or restart the server")
                self.on_loop(self.unload, fault)
            elif reserved_before is not None:
                self.on_loop(budget.take_back, self, reserved_before)
            raise
        if self.queues.worker.busy:
            self.on_loop(self._note, before, change, revision, reply)
        else:
            self._note(before, change, revision, reply)
        if buffer.contents.tracker or (change.rows is not None and change.ids is None):
            self._follow_up(buffer)

    def _follow_up(self, buffer: Buffer) -> None:
        if change := buffer.plan_follow_up():
            # The request itself has taken effect. The next change or the upkeep tries again.
            with contextlib.suppress(StorageError):
                self.commit(change)

    def configure(self, config: Config) -> None:
        """As a job. Items that are stale under the new config are dropped before it ends."""
        buffer = self.buffer
        tracked = buffer.contents.tracker
        buffer.configure(config)
        if buffer.contents.tracker is not tracked:
            # It was checked before the config was saved.
            with contextlib.suppress(MemoryLimitError):
                reservation = self.reservation(config, buffer.contents.needs)
                self.on_loop(self.resources.budget.reserve, *reservation)
        self._follow_up(buffer)
        self.on_loop(self.upkeep.schedule)

    def _note(
        self, before: Counters, change: Change, revision: Revision | None, reply: CachedReply | None
    ) -> None:
        self.change_count += 1
        self.activity.note(before, change)
        if revision:
            self.idempotency_log.advance(revision)
            if self.loaded and self.loaded.contents.tracker:
                self.upkeep.schedule()
        if reply is not None:
            self.kept.remember(self.idempotency_log, reply)

    def next_revision(self) -> Revision:
        return Revision(self.resources.boot, self.idempotency_log.latest.number + 1)

    def commit_for(
        self, context: Context, operation: str, change: Change, outcome: _Outcome
    ) -> _Outcome:
        """Commit on behalf of a request, keeping its outcome for a retry if the change lasts."""
        key = context.key if change.persistent else None
        self.commit(change, cached_reply(key, operation, outcome, large=self.queues.worker.busy))
        context.changed |= change.persistent
        return outcome

    def recall(self, context: Context, operation: str, kind: type[_Outcome]) -> _Outcome | None:
        """The outcome of this request, if it is a retry of one that took effect."""
        outcome = self.idempotency_log.recall(context.key, operation)
        if outcome is None:
            return None
        context.changed = True
        if len(outcome) > max(context.held, LARGE_BYTES):
            # Its reply keeps these bytes alive, and is encoded as that of a large call.
            self.resources.requests.allowance.resize(context, len(outcome))
        return msgspec.msgpack.decode(outcome, type=kind)

    def blocks_writes(self) -> Blocked | None:
        """Rows that are overwritten during a snapshot wait in memory for the disk."""
        snapshot_cursor = None if self.pause else self.buffer.contents.snapshot_cursor
        if snapshot_cursor and snapshot_cursor.unwritten_bytes > self._most_unwritten:
            behind = show_bytes(snapshot_cursor.unwritten_bytes)
            return Blocked(f"a snapshot is {behind} behind, waiting for the disk")
        if self.values and not self.pause and self.values.outruns_compaction(self.buffer.contents):
            return Blocked("the disk space of removed items is being freed", busy=True)
        return self.pause

    def deferring(self, context: Context, act: Callable[[], _Result]) -> Callable[[], _Result]:
        """For a call that does not look at its rows. It reads from the disk after its turn."""
        if self.values is None:
            return act
        return self.values.deferring(lambda: self.buffer.contents, context, act)

    async def explain(self, error: UnreadableValueError) -> ReplayHubError:
        """Adds which items it concerns, and lists it among the buffer's problems."""

        def find_items() -> ReplayHubError:
            if self.values is None or self.loaded is None:
                return error if self.pause else type(self.fault)(str(self.fault))
            return self.values.faults.note(self.loaded.contents, error)

        return await self.queues.exclusively(find_items)

    def when_ready(
        self, context: Context, act: Callable[[], _Result], *, writes_rows: bool = False
    ) -> Awaitable[_Result]:
        """Run `act` now, or after the restore that is under way."""
        check = self.blocks_writes if writes_rows else lambda: self.pause
        return self.queues.serve(self._others, context, check, act, math.inf)

    async def change_once(
        self,
        context: Context,
        command: Command[Any, _Outcome],
        plan: Callable[[Buffer], tuple[Change, _Outcome]],
        *,
        writes_rows: bool = False,
    ) -> _Outcome:
        """Make a change that needs neither data nor room."""
        return self.recall(context, command.verb, command.reply) or await self.when_ready(
            context,
            lambda: self.commit_for(context, command.verb, *plan(self.buffer)),
            writes_rows=writes_rows,
        )

    def note_restore(self, saved: Iterable[Revision]) -> None:
        """The latest revision is a restore, of a snapshot that has the revisions `saved`."""
        kept = max((revision.number for revision in saved), default=0)
        earlier = [(start, end) for start, end in self.undone if end <= kept]
        self.undone = [*earlier, (kept, self.idempotency_log.latest.number)][-_MAX_UNDONE:]

    def note_lost_changes(self, context: Context) -> None:
        """Tell a client if a restart took back the last change that it saw acknowledged."""
        seen = context.seen
        if seen and seen.boot != self.resources.boot and not self.idempotency_log.includes(seen):
            context.lost = True

    async def acknowledge(self, context: Context) -> None:
        """Keep the buffer's promise of durability before a change is reported as done."""
        if not context.changed:
            return
        context.acknowledged = self.idempotency_log.latest
        if self.journal.active and self.loaded and self.loaded.config.journal_sync == "always":
            await self.sync_journal(self.journal.appended)
            self.journal.check()

    async def sync_journal(self, through: float = math.inf) -> None:
        # Those who queue up behind one sync share the next.
        async with self._syncing:
            if self.journal.needs_sync and self.journal.synced < through:
                await asyncio.to_thread(self.journal.sync)


def cached_reply(
    key: RequestKey | None, operation: str, outcome: Struct, *, large: bool = False
) -> CachedReply | None:
    if key is None:
        return None
    body = encode_large_body(outcome, VIEW_BYTES) if large else msgspec.msgpack.encode(outcome)
    if isinstance(body, Pieces):
        # Unlike the encoder and `bytes.join`, NumPy copies without the GIL.
        joined = np.concatenate([np.frombuffer(part, np.uint8) for part in body.parts])
        body = cast(bytes, joined.data)
    return CachedReply(*key, operation, body)

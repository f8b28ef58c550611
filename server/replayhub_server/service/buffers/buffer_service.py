"""A buffer as the server holds it: with its ledger, its journal and its waiters."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from msgspec import Struct

from replayhub.protocol.errors import ReplayHubError, StorageError, show_bytes
from replayhub.protocol.messages import LOST_HEADER, MARK_HEADER

from ...core.buffer import Buffer
from ...core.change import Change
from ...core.config import Config
from ...core.contents import Demand, footprint
from ...core.idempotency import CachedReply, IdempotencyLog, Key, Mark
from ...monitoring.activity import Activity
from ...persistence.journal import Journal
from ...persistence.serials import Serials
from ..context import Call, Calls
from ..memory import Budget
from ..waiting import Blocked, WaitingRoom, WaitQueue

_Outcome = TypeVar("_Outcome", bound=Struct)
_Result = TypeVar("_Result")

MAX_UNWRITTEN_BYTES = 128 << 20


@dataclass(frozen=True)
class Shared:
    """What all buffers of one run of the server have in common."""

    boot: int
    serials: Serials
    budget: Budget
    calls: Calls


class BufferService:
    def __init__(self, name: str, shared: Shared) -> None:
        self.name = name
        self.shared = shared
        self.ledger = IdempotencyLog()
        self.journal = Journal(name)
        self.activity = Activity()
        # Without a buffer, `fault` says why.
        self.loaded: Buffer | None = None
        self.fault: ReplayHubError = StorageError(f"buffer {name!r} is not loaded")
        # Set while the contents are being replaced. Every request waits for that.
        self.pause: Blocked | None = None
        # Counts every change, also those that the ledger's revision leaves out.
        self.touches = 0
        # For a shard: how many it has given out.
        self.tickets = 0
        self._syncing = asyncio.Lock()
        self.samples = WaitQueue(f"no sample from {name!r}", self._samples_compete)
        self.stores = WaitQueue(f"no room in {name!r}", lambda: True)
        self._others = WaitQueue(f"no answer from {name!r}")
        # For a shard: learners who wait for the whole buffer. They hold up no other.
        self.awaiting = WaitQueue(self.samples.lacking)
        lines = self._others, self.samples, self.awaiting, self.stores
        self.room = WaitingRoom(shared.calls, *lines)

    @property
    def buffer(self) -> Buffer:
        if self.loaded is None:
            raise type(self.fault)(str(self.fault))
        return self.loaded

    def _samples_compete(self) -> bool:
        # The limiter holds all samples alike, so under it they keep their order without this.
        return bool(self.loaded and self.loaded.config.max_times_sampled)

    def claim(self, config: Config, demand: Demand) -> tuple[object, int, str]:
        """The arguments with which to ask the budget for a buffer of this size."""
        schema, what = demand.schema, f"buffer {self.name!r}, full with {config.capacity:,} items"
        if demand.arena_bytes:
            what = (
                f"buffer {self.name!r}, with {show_bytes(demand.arena_bytes)} of frames and values "
                "of variable length"
            )
            what += (
                ", bookkeeping included," if config.max_bytes else " (which max_bytes can bound)"
            )
        elif schema and not (schema.variable or config.frames):
            what += f" of {show_bytes(schema.item_bytes)} each"
        if config.max_bytes:
            what += f" and max_bytes of {show_bytes(config.max_bytes)}"
        return self, footprint(self.name, config, demand), f"{what},"

    def unload(self, fault: ReplayHubError) -> None:
        """Free the buffer. From now on requests get `fault`, the waiting ones too."""
        self.loaded, self.fault, self.pause = None, fault.with_traceback(None), None
        self.journal.rotate(None)
        self.shared.budget.release(self)
        # Without a loop, as at start, nobody waits.
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop().call_soon(self.room.wake)

    def commit(self, change: Change, receipt: CachedReply | None = None) -> None:
        """The one way in which a request changes the buffer. It never yields."""
        buffer = self.buffer
        if change.schema is not None:
            # Before its columns are made, which the machine might refuse in worse words.
            self.shared.budget.check(*self.claim(buffer.config, Demand(change.schema)))
        mark, before, recorded, claim = self.next_mark(), buffer.counters, False, None

        def record(demand: Demand | None) -> None:
            nonlocal recorded, claim
            if demand is not None:
                claim = self.claim(buffer.config, demand)
                self.shared.budget.check(*claim)
            if change.lasting:
                self.journal.append(mark, change, receipt)
            recorded = True

        try:
            buffer.apply(change, record)
        except Exception as error:
            if recorded:
                # Half of a change is neither served nor saved.
                message = f"buffer {self.name!r} failed in the middle of a change ({error!r})"
                self.unload(StorageError(f"{message}; restore it, or restart the server"))
            raise
        self.touches += 1
        self.activity.note(before, change)
        if change.lasting:
            self.ledger.advance(mark)
        if receipt is not None:
            self.ledger.remember(receipt)
        if claim is not None:
            self.shared.budget.reserve(*claim)
        if change.rows is not None and change.ids is None and (trim := buffer.storer.plan_trim()):
            # The update itself has taken effect, and the next store would evict these too.
            with contextlib.suppress(StorageError):
                self.commit(trim)

    def next_mark(self) -> Mark:
        return Mark(self.shared.boot, self.ledger.latest.revision + 1)

    def commit_for(self, call: Call, operation: str, change: Change, outcome: _Outcome) -> _Outcome:
        """Commit on behalf of `call`, keeping its outcome for a retry if the change lasts."""
        self.commit(change, receipt(call.key, operation, outcome) if change.lasting else None)
        call.changed |= change.lasting
        return outcome

    def recall(self, call: Call, operation: str, kind: type[_Outcome]) -> _Outcome | None:
        outcome = self.ledger.recall(call.key, operation)
        if outcome is None:
            return None
        call.changed = True
        return msgspec.msgpack.decode(outcome, type=kind)

    def holds_writes(self) -> Blocked | None:
        """Rows that are overwritten during a snapshot wait in memory for the disk."""
        capture = None if self.pause else self.buffer.contents.capture
        if capture and capture.unwritten_bytes > MAX_UNWRITTEN_BYTES:
            behind = show_bytes(capture.unwritten_bytes)
            return Blocked(f"a snapshot is {behind} behind, waiting for the disk")
        return self.pause

    async def when_ready(
        self, call: Call, act: Callable[[], _Result], *, writes_rows: bool = False
    ) -> _Result:
        """Run `act` now, or after the restore that is under way."""
        check = self.holds_writes if writes_rows else lambda: self.pause
        return await self.room.serve(self._others, call, check, act, math.inf)

    async def change_once(
        self,
        call: Call,
        operation: str,
        kind: type[_Outcome],
        plan: Callable[[Buffer], tuple[Change, _Outcome]],
        *,
        writes_rows: bool = False,
    ) -> _Outcome:
        """Make a change that needs neither data nor room."""
        return self.recall(call, operation, kind) or await self.when_ready(
            call,
            lambda: self.commit_for(call, operation, *plan(self.buffer)),
            writes_rows=writes_rows,
        )

    def greet(self, call: Call) -> None:
        """Tell a client if a restart took back the last change that it saw acknowledged."""
        mark = call.mark
        if mark and mark.boot != self.shared.boot and not self.ledger.includes(mark):
            call.reply_headers.append((LOST_HEADER.encode(), b"%d:%d" % mark))

    async def acknowledge(self, call: Call) -> None:
        """Keep the buffer's promise of durability before a change is reported as done."""
        if not call.changed:
            return
        call.reply_headers.append((MARK_HEADER.encode(), b"%d:%d" % self.ledger.latest))
        if self.journal.active and self.loaded and self.loaded.config.journal_sync == "always":
            await self.sync_journal(self.journal.appended)
            self.journal.check()

    async def sync_journal(self, through: float = math.inf) -> None:
        # Those who queue up behind one sync share the next.
        async with self._syncing:
            if self.journal.needs_sync and self.journal.synced < through:
                await asyncio.to_thread(self.journal.sync)


def receipt(key: Key | None, operation: str, outcome: Struct) -> CachedReply | None:
    return None if key is None else CachedReply(*key, operation, msgspec.msgpack.encode(outcome))

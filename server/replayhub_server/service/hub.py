"""All of a server's buffers: finding, creating and deleting them, and their timers."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from replayhub.protocol.data.schema import Schema
from replayhub.protocol.errors import (
    BufferNotFoundError,
    ConflictError,
    InvalidRequestError,
    ReplayHubError,
    StorageError,
    WaitTimeoutError,
    show,
    suggest,
)
from replayhub.protocol.limits import check_name

from ..core.buffer import Buffer
from ..core.config import Config, parse_options, resolve
from ..core.contents import Demand
from ..core.idempotency import Key
from ..monitoring.activity import clock
from ..monitoring.traffic import Traffic
from ..persistence.data_dir import DataDir
from ..persistence.meta import BufferMeta
from .buffers.buffer_service import BufferService, Shared
from .buffers.lifecycle import BufferLifecycle
from .context import Call, Calls
from .memory import Budget
from .published import PublishedValues
from .settings import Settings
from .waiting import Blocked, WaitingRoom, WaitQueue

log = logging.getLogger("replayhub")

MAX_BUFFERS = 1024


class Hub:
    def __init__(self, settings: Settings, *, automatic_snapshots: bool = True) -> None:
        self._settings = settings
        self._automatic = automatic_snapshots
        self._data = DataDir(settings.data_dir)
        self.calls, self.traffic, self.started_at = Calls(), Traffic(), clock()
        self.budget = budget = Budget(settings.max_memory)
        self.snapshot_interval = settings.snapshot_interval if automatic_snapshots else 0
        self._shared = Shared(secrets.randbits(62), self._data.serials, budget, self.calls)
        self.boot, self.board = f"{self._shared.boot:016x}", PublishedValues(self._shared)
        self.keepers: dict[str, BufferLifecycle] = {}
        self._creating = asyncio.Lock()
        self._arrivals = WaitQueue("no such buffer")
        self._room = WaitingRoom(self.calls, self._arrivals)
        self._chores: dict[object, asyncio.Task[None]] = {}

    def load(self) -> None:
        for folder in self._data.folders():
            if twin := self.keepers.get(folder.name):
                raise StorageError(
                    f"{twin.folder.path} and {folder.path} both hold buffer {folder.name!r}: "
                    "move one of them away"
                )
            hosted = BufferService(folder.name, self._shared)
            self.keepers[folder.name] = BufferLifecycle(
                hosted, folder, self._settings.keep_snapshots
            )
            self.keepers[folder.name].load()
        # On a full disk, sampling must still work. A store will report the failure.
        with contextlib.suppress(StorageError):
            self._data.serials.renew()

    def find(self, name: str) -> BufferLifecycle:
        keeper = self.keepers.get(name)
        if keeper is None:
            raise BufferNotFoundError(
                f"there is no buffer {check_name(name)!r}{suggest(name, self.keepers)}"
            )
        return keeper

    async def wait_for(self, name: str, call: Call) -> BufferLifecycle:
        def check() -> Blocked | None:
            return None if name in self.keepers else Blocked(f"{name!r} has not been created")

        check_name(name)
        with contextlib.suppress(WaitTimeoutError):
            await self._room.serve(self._arrivals, call, check, lambda: None, call.timeout(0))
        return self.find(name)

    async def create(
        self, name: str, options: Mapping[str, Any], call: Call, *, exist_ok: bool
    ) -> tuple[BufferLifecycle, bool]:
        """Returns the buffer, and whether this request made it."""
        check_name(name)
        given, schema = parse_options(options)
        async with self._creating:
            if (keeper := self.keepers.get(name)) is None:
                return await self.add(name, resolve(given), schema, call.key), True
        if call.key is not None and keeper.meta and keeper.meta.created_by == call.key:
            return keeper, True
        if not exist_ok:
            raise ConflictError(f"buffer {name!r} exists already; pass exist_ok=True to open it")
        check_same(keeper, given.model_dump(exclude_unset=True), schema)
        return keeper, False

    async def add(
        self, name: str, config: Config, schema: Schema | None, key: Key | None = None
    ) -> BufferLifecycle:
        if len(self.keepers) >= MAX_BUFFERS:
            raise InvalidRequestError(
                f"the server holds {MAX_BUFFERS} buffers, which is the limit: delete one"
            )
        seed = secrets.randbits(63) if config.seed is None else config.seed
        # Shards of one size would otherwise draw the same slots.
        seed = (seed + (config.shard.number if config.shard else 0)) % 2**64
        meta = BufferMeta(config, config, schema, seed, time.time(), key)
        hosted = BufferService(name, self._shared)
        self._shared.budget.reserve(*hosted.claim(config, Demand(schema)))
        try:
            buffer = Buffer(name, config, seed, schema)
            folder = await asyncio.to_thread(self._data.create, name, meta)
        except BaseException:
            self._shared.budget.release(hosted)
            raise
        self.keepers[name] = keeper = BufferLifecycle(hosted, folder, self._settings.keep_snapshots)
        keeper.start(meta, buffer)
        self._room.wake()
        log.info("buffer %r: created (%s, capacity %d)", name, config.kind, config.capacity)
        return keeper

    async def delete(self, name: str, call: Call) -> None:
        if self._data.withdrawn_by(call.key):
            return
        keeper = self.find(name)
        async with keeper.turn(call):
            if self._data.withdrawn_by(call.key):
                return
            if self.keepers.get(name) is not keeper:
                raise BufferNotFoundError(f"buffer {name!r} was deleted")
            await self.remove(keeper, call.key)

    async def remove(self, keeper: BufferLifecycle, key: Key | None = None) -> None:
        name = keeper.hosted.name
        await asyncio.to_thread(self._data.withdraw, keeper.folder, key)
        del self.keepers[name]
        keeper.hosted.unload(BufferNotFoundError(f"buffer {name!r} was deleted"))
        await keeper.hosted.sync_journal()
        await asyncio.to_thread(self._data.purge, keeper.folder)
        log.info("buffer %r: deleted", name)

    async def run_timers(self) -> None:
        """Sync journals each second, take timed snapshots, and lease serials ahead of need."""
        interval = self._settings.snapshot_interval
        while True:
            await asyncio.sleep(min(max(interval, 0.05), 1) if interval else 1)
            if self._data.serials.running_low:
                self._start_chore("serials", asyncio.to_thread(self._data.serials.renew))
            self._for_each(self._tend)
            # One at a time, which bounds the memory that they take.
            if self._automatic and "snapshots" not in self._chores:
                self._start_chore("snapshots", self._take_due_snapshots(interval))

    async def record_history(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._for_each(_tick)

    def _for_each(self, visit: Callable[[BufferService], None]) -> None:
        """A timer's own loop variables would keep a deleted buffer's memory while it sleeps."""
        for keeper in self.keepers.values():
            visit(keeper.hosted)

    def _tend(self, hosted: BufferService) -> None:
        hosted.ledger.expire()
        if hosted.journal.needs_sync:
            self._start_chore(hosted, hosted.sync_journal())

    async def _take_due_snapshots(self, interval: float) -> None:
        for keeper in list(self.keepers.values()):
            if not keeper.lock.locked() and keeper.snapshotter.due(interval):
                async with keeper.lock:
                    with contextlib.suppress(ReplayHubError):  # It is in the log and in info().
                        await keeper.snapshotter.snapshot("timer")

    def _start_chore(self, name: object, work: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                # The request that needs it will report it.
                with contextlib.suppress(StorageError):
                    await work
            finally:
                del self._chores[name]

        if name in self._chores:
            work.close()
        else:
            self._chores[name] = asyncio.create_task(run())

    async def close(self) -> bool:
        """Save what has changed. Returns whether all of it was saved."""
        await asyncio.gather(*self._chores.values(), return_exceptions=True)
        saved = True
        for keeper in list(self.keepers.values()):
            async with keeper.lock:
                try:
                    if self._automatic and keeper.snapshotter.unsaved():
                        await keeper.snapshotter.snapshot("shutdown")
                except StorageError:
                    saved = False
                keeper.hosted.journal.rotate(None)
                await keeper.hosted.sync_journal()
        with contextlib.suppress(StorageError):
            self._data.serials.release()
        self._data.close()
        return saved


def _tick(hosted: BufferService) -> None:
    buffer = hosted.loaded
    hosted.activity.tick(*((buffer.size, buffer.contents.memory_bytes) if buffer else (0, 0)))


def check_same(keeper: BufferLifecycle, given: Mapping[str, object], schema: Schema | None) -> None:
    hosted, meta = keeper.hosted, keeper.meta
    if meta is None:
        raise StorageError(str(hosted.fault))
    wanted = {option: value for option, value in given.items() if option != "shard"}
    actual: dict[str, object] = meta.created_config.shown()
    if schema is not None:
        wanted["schema"] = schema
        actual["schema"] = hosted.loaded.schema if hosted.loaded else meta.schema
    for option, value in wanted.items():
        if value != actual[option]:
            was, now = (repr(v) if option == "schema" else show(v) for v in (actual[option], value))
            raise ConflictError(
                f"buffer {hosted.name!r} was created with {option}={was}, not {now}; "
                "use another name, or delete the buffer first"
            )

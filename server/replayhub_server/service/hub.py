"""All of a server's buffers: finding, creating and deleting them, and their timers."""

import asyncio
import contextlib
import dataclasses
import functools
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
from ..core.contents import MemoryNeeds
from ..core.idempotency import RequestKey
from ..core.storage.defaults import AddedField, inherited
from ..monitoring.activity import catch_up_clock, clock
from ..persistence.data_dir import DataDir
from ..persistence.drafts import is_sealed
from ..persistence.meta import BufferMeta
from .allowance import Allowance
from .buffers.buffer_service import BufferService, Resources
from .buffers.lifecycle import BufferLifecycle
from .buffers.shard.membership import Inheritance, split_inheritance
from .context import Context
from .copies.drafts import Drafts
from .copies.instants import Instants
from .memory import MemoryBudget, default_allowance, return_freed_memory
from .published import PublishedValues
from .requests import ActiveRequests
from .settings import Settings
from .waiting import Blocked, WaitQueue, WaitQueues

log = logging.getLogger("replayhub")

MAX_BUFFERS = 1024
_WORTH_RETURNING = 32 << 20


class Hub:
    def __init__(self, settings: Settings, *, automatic_snapshots: bool = True) -> None:
        self._settings = settings
        self._automatic = automatic_snapshots
        self._data = DataDir(settings.data_dir)
        self.budget = budget = MemoryBudget(settings.max_memory)
        self.allowance = Allowance(settings.max_in_flight or default_allowance(budget.limit))
        self.requests, self.started_at = ActiveRequests(self.allowance), clock()
        self.snapshot_interval = settings.snapshot_interval if automatic_snapshots else 0
        self._resources = Resources(secrets.randbits(62), self._data.serials, budget, self.requests)
        self.boot, self.published = f"{self._resources.boot:016x}", PublishedValues(self._resources)
        self.lifecycles: dict[str, BufferLifecycle] = {}
        self._creating = asyncio.Lock()
        self._creations = WaitQueue("no such buffer")
        self._queues = WaitQueues(self.requests, self._creations)
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self.instants = Instants(self.allowance, self._start_task)
        make_draft = functools.partial(self._make, draft=True)
        self.drafts = Drafts(
            self.lifecycles, self._creating, self._data.serials, make_draft, self._show, self.remove
        )

    def load(self) -> None:
        for folder in self._data.folders():
            service = BufferService(folder.name, self._resources)
            lifecycle = BufferLifecycle(service, folder, self._settings.keep_snapshots)
            if is_sealed(folder):
                self.drafts.adopt(lifecycle)
                continue
            if twin := self.lifecycles.get(folder.name):
                raise StorageError(
                    f"{twin.folder.path} and {folder.path} both hold buffer {folder.name!r}: "
                    "move one of them away"
                )
            self.lifecycles[folder.name] = lifecycle
            lifecycle.service.activity.origin = "restart"
            lifecycle.load()
        # On a full disk, sampling must still work. A store will report the failure.
        with contextlib.suppress(StorageError):
            self._data.serials.renew()

    def find(self, name: str) -> BufferLifecycle:
        lifecycle = self.lifecycles.get(name)
        if lifecycle is None:
            raise BufferNotFoundError(
                f"there is no buffer {check_name(name)!r}{suggest(name, self.lifecycles)}"
            )
        return lifecycle

    async def wait_for(self, name: str, context: Context) -> BufferLifecycle:
        def check() -> Blocked | None:
            return None if name in self.lifecycles else Blocked(f"{name!r} has not been created")

        check_name(name)
        with contextlib.suppress(WaitTimeoutError):
            await self._queues.serve(self._creations, context, check, lambda: None)
        return self.find(name)

    async def create(
        self, name: str, options: Mapping[str, Any], context: Context, *, exist_ok: bool
    ) -> tuple[BufferLifecycle, bool]:
        """Returns the buffer, and whether this request made it."""
        check_name(name)
        options, inheritance = split_inheritance(options)
        given, schema = parse_options(options)
        async with self._creating:
            if (lifecycle := self.lifecycles.get(name)) is None:
                return await self.add(name, resolve(given), schema, context.key, inheritance), True
        if context.key is not None and lifecycle.meta and lifecycle.meta.created_by == context.key:
            return lifecycle, True
        if not exist_ok:
            raise ConflictError(f"buffer {name!r} exists already; pass exist_ok=True to open it")
        check_same(lifecycle, given.model_dump(exclude_unset=True), schema)
        return lifecycle, False

    async def add(
        self,
        name: str,
        config: Config,
        schema: Schema | None,
        key: RequestKey | None = None,
        inheritance: Inheritance | None = None,
    ) -> BufferLifecycle:
        created, requests = inheritance or (None, ())
        added = inherited(name, config, schema, requests)
        await self.drafts.give_way(name, config)
        if name not in self.lifecycles:
            self._show(await self._make(name, config, schema, key, added, created))
            log.info("buffer %r: created (%s, capacity %d)", name, config.kind, config.capacity)
        return self.lifecycles[name]

    def _show(self, lifecycle: BufferLifecycle) -> None:
        self.lifecycles[lifecycle.service.name] = lifecycle
        self._queues.wake()

    async def _make(
        self,
        name: str,
        config: Config,
        schema: Schema | None,
        key: RequestKey | None,
        added: tuple[AddedField, ...] = (),
        created_config: Config | None = None,
        *,
        draft: bool = False,
    ) -> BufferLifecycle:
        if len(self.lifecycles) + len(self.drafts) >= MAX_BUFFERS:
            raise InvalidRequestError(
                f"the server holds {MAX_BUFFERS} buffers, which is the limit: delete one"
            )
        seed = secrets.randbits(63) if config.seed is None else config.seed
        # Shards of one size would otherwise draw the same slots.
        seed = (seed + (config.shard.number if config.shard else 0)) % 2**64
        meta = BufferMeta(config, created_config or config, schema, seed, time.time(), key)
        if schema and added:
            first_schema = Schema(dict([*schema.fields.items()][: -len(added)]))
            meta = dataclasses.replace(meta, added=added, first_schema=first_schema)
        service = BufferService(name, self._resources)
        self._resources.budget.reserve(*service.reservation(config, MemoryNeeds(schema)))
        try:
            buffer = Buffer(name, config, seed, schema)
            buffer.contents.added = added
            folder = await asyncio.to_thread(self._data.create, name, meta, draft=draft)
        except BaseException:
            self._resources.budget.release(service)
            raise
        lifecycle = BufferLifecycle(service, folder, self._settings.keep_snapshots)
        lifecycle.start(meta, buffer)
        return lifecycle

    async def delete(self, name: str, context: Context) -> None:
        if self._data.removed_by(context.key):
            return
        lifecycle = self.find(name)
        async with lifecycle.locks.held_for(context):
            if self._data.removed_by(context.key):
                return
            if self.lifecycles.get(name) is not lifecycle:
                raise BufferNotFoundError(f"buffer {name!r} was deleted")
            await self.remove(lifecycle, context.key)

    async def remove(self, lifecycle: BufferLifecycle, key: RequestKey | None = None) -> None:
        service, name = lifecycle.service, lifecycle.service.name
        await service.idle()
        # A change would open the journal again.
        service.pause = Blocked("it is being deleted")
        try:
            await lifecycle.snapshotter.close_journal()
            await asyncio.to_thread(self._data.remove, lifecycle.folder, key)
        except BaseException:
            service.pause = None
            service.queues.wake()
            raise
        self.lifecycles.pop(name, None)  # A draft is not among them.
        service.upkeep.stop()
        self.allowance.kept.forget_log(service.idempotency_log)
        free = service.set_aside()
        service.unload(BufferNotFoundError(f"buffer {name!r} was deleted"))
        await asyncio.to_thread(free)
        if service.values:
            await asyncio.to_thread(service.values.close)
        await asyncio.to_thread(self._data.purge, lifecycle.folder)
        log.info("buffer %r: deleted", name)

    async def run_timers(self) -> None:
        """Sync journals each second, take timed snapshots, and lease serials ahead of need."""
        interval = self._settings.snapshot_interval
        while True:
            self._for_each(lambda service: service.upkeep.check())
            await asyncio.sleep(min(max(interval, 0.05), 1) if interval else 1)
            if self._data.serials.running_low:
                self._start_task("serials", asyncio.to_thread(self._data.serials.renew))
            self._sync_journals()
            self._tidy_allowance()
            self.instants.expire()
            if self.drafts:
                self._start_task("drafts", self.drafts.expire())
            # One at a time, which bounds the memory that they take.
            if self._automatic and "snapshots" not in self._tasks:
                self._start_task("snapshots", self._take_due_snapshots(interval))
            self._compact()

    async def record_history(self) -> None:
        while True:
            await asyncio.sleep(1)
            catch_up_clock()
            self._for_each(_tick)

    def _for_each(self, visit: Callable[[BufferService], None]) -> None:
        """A timer's own loop variables would keep a deleted buffer's memory while it sleeps."""
        for lifecycle in self.lifecycles.values():
            visit(lifecycle.service)

    def _tidy_allowance(self) -> None:
        allowance = self.allowance
        allowance.kept.expire()
        logs = [lifecycle.service.idempotency_log for lifecycle in self.lifecycles.values()]
        allowance.kept.bound_channels(logs)
        allowance.advance()
        if allowance.peak - allowance.used > max(allowance.peak // 2, _WORTH_RETURNING):
            allowance.peak = 0
            self._start_task("memory", asyncio.to_thread(return_freed_memory))

    def _sync_journals(self) -> None:
        snapshotters = [lifecycle.snapshotter for lifecycle in self.lifecycles.values()]
        busy = any(snapshotter.progress for snapshotter in snapshotters)
        for snapshotter in snapshotters:
            if snapshotter.service.journal.needs_sync:
                self._start_task(snapshotter.service, snapshotter.sync_journal(disk_busy=busy))
            elif snapshotter.folder.values.needs_sync:
                self._start_task(snapshotter.service, snapshotter.sync_values())

    def _compact(self) -> None:
        for lifecycle in self.lifecycles.values():
            if lifecycle.compactor:
                lifecycle.compactor.start()

    async def _take_due_snapshots(self, interval: float) -> None:
        for lifecycle in list(self.lifecycles.values()):
            # Compaction may hold the lock most of the time, so there the snapshot waits for it.
            free = lifecycle.compactor or not lifecycle.locks.contents.locked()
            if free and lifecycle.snapshotter.due(interval):
                async with lifecycle.locks.contents:
                    with contextlib.suppress(ReplayHubError):  # It is in the log and in info().
                        if lifecycle.snapshotter.due(interval):
                            await lifecycle.snapshotter.snapshot("timer")

    def _start_task(self, name: object, work: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                # The request that needs it will report it.
                with contextlib.suppress(StorageError):
                    await work
            finally:
                del self._tasks[name]

        if name in self._tasks:
            work.close()
        else:
            self._tasks[name] = asyncio.create_task(run())

    async def close(self) -> bool:
        """Save what has changed. Returns whether all of it was saved."""
        self._for_each(lambda service: service.upkeep.stop())
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        saved = True
        for lifecycle in list(self.lifecycles.values()):
            if lifecycle.compactor:
                await lifecycle.compactor.stop()
            async with lifecycle.locks.contents, lifecycle.locks.options:
                await lifecycle.service.idle()
                try:
                    if self._automatic and lifecycle.snapshotter.unsaved():
                        await lifecycle.snapshotter.snapshot("shutdown")
                except StorageError:
                    saved = False
                lifecycle.service.journal.rotate(None)
                await lifecycle.service.sync_journal()
        with contextlib.suppress(StorageError):
            self._data.serials.release()
        self._data.close()
        return saved


def _tick(service: BufferService) -> None:
    buffer = service.loaded
    service.activity.tick(*((buffer.size, buffer.contents.memory_bytes) if buffer else (0, 0)))
    if buffer:
        service.problem_log.drop_run.check(buffer)


def check_same(
    lifecycle: BufferLifecycle, given: Mapping[str, object], schema: Schema | None
) -> None:
    service, meta = lifecycle.service, lifecycle.meta
    if meta is None:
        raise StorageError(str(service.fault))
    wanted = {option: value for option, value in given.items() if option != "shard"}
    actual: dict[str, object] = meta.created_config.shown()
    if schema is not None:
        wanted["schema"] = schema
        actual["schema"] = service.loaded.schema if service.loaded else meta.schema
        # A program may know the buffer as it was before any of the fields that were added.
        later = {one.path: one.field for one in meta.added}
        current = actual["schema"]
        if isinstance(current, Schema) and later | schema.fields == current.fields:
            del wanted["schema"]
    if wanted.get("capacity") == meta.config.whole_capacity:
        del wanted["capacity"]
    for option, value in wanted.items():
        if value != actual[option]:
            was, now = (repr(v) if option == "schema" else show(v) for v in (actual[option], value))
            raise ConflictError(
                f"buffer {service.name!r} was created with {option}={was}, not {now}; "
                "use another name, or delete the buffer first"
            )

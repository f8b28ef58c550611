"""A buffer's lifecycle: loading it, restoring it, clearing it and changing its config."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct

from replayhub.protocol.errors import (
    BufferNotFoundError,
    ConflictError,
    InvalidRequestError,
    MemoryLimitError,
    ReplayHubError,
    StorageError,
    show,
    suggest,
)
from replayhub.protocol.messages import AddField, Empty, SnapshotEntry, TellMembers

from ...core.buffer import Buffer
from ...core.config import Config, amend
from ...core.contents import MemoryNeeds
from ...core.idempotency import IdempotencyLog, RequestKey
from ...monitoring.problems import ProblemLog
from ...persistence import snapshots
from ...persistence.disk import storage_errors
from ...persistence.folder import MANUAL, META_FILE, BufferFolder, SnapshotFile
from ...persistence.meta import BufferMeta
from ...persistence.recovery import Recovery, reading
from ..context import Context
from ..errors import ClientLeftError, SnapshotNotFoundError, explain
from ..waiting import Blocked
from .buffer_service import BufferService, cached_reply
from .compactor import Compactor
from .disk_values import DiskValues
from .membership import Membership
from .reshaper import Reshaper
from .snapshotter import Snapshotter

log = logging.getLogger("replayhub")
_Outcome = TypeVar("_Outcome", bound=Struct)


class BufferLifecycle:
    """Its jobs run one at a time, while stores and samples go on.

    A snapshot needs only `lock`, and most changes of options only `options_lock`, so that a trainer
    can set `min_version` during a snapshot. Every other job takes both, in that order.
    """

    def __init__(self, service: BufferService, folder: BufferFolder, keep_snapshots: int) -> None:
        self.service = service
        self.folder = folder
        self.lock, self.options_lock = asyncio.Lock(), asyncio.Lock()
        self.meta: BufferMeta | None = None
        self.problems: list[str] = []
        self.snapshotter = Snapshotter(service, folder, keep_snapshots)
        # With `storage="disk"`.
        self.compactor: Compactor | None = None
        self.reshaper = Reshaper(service, folder)
        self.loaded_saved_at: float | None = None
        self._doing = "busy"
        self._membership: Membership | None = None

    def start(self, meta: BufferMeta, buffer: Buffer, pause: Blocked | None = None) -> None:
        """With `pause`, the contents were loaded, and serve nobody until they have caught up."""
        self.service.problem_log = ProblemLog(new=self.meta is None)
        self.meta, self.service.created_at = meta, meta.created_at
        self.service.loaded, self.service.pause = buffer, pause
        if meta.config.storage == "disk":
            self._use_disk(buffer)
        journaled = meta.config.durability == "journal"
        path = self.folder.segment_path(self.folder.next_number()) if journaled else None
        self.service.journal.rotate(path)
        self.snapshotter.mark_saved()
        buffer.contents.restart_clocks()
        self.service.queues.wake()

    def _use_disk(self, buffer: Buffer) -> None:
        service, files = self.service, self.folder.values
        if service.values is None:
            service.values = values = DiskValues(files, service.resources.requests.allowance)
            service.journal.sync_values = files.sync
            self.compactor = compactor = Compactor(service, values, self.folder, self.lock)
            values.compact_soon = lambda: service.on_loop(compactor.start)
        service.values.adopt(buffer.contents)

    def _catch_up(self) -> None:
        self.meta = self.reshaper.catch_up(self._meta())

    def _resume(self) -> None:
        self.service.buffer.contents.restart_clocks()
        self.service.pause = None
        self.service.queues.wake()

    def load(self) -> None:
        """At start. A buffer that cannot be loaded says why to every request, and is left alone."""
        service = self.service
        try:
            with reading(self.folder.path / META_FILE, service.name):
                self.folder.open()
                self.snapshotter.measure()
                self.meta = self.folder.read_meta()
            recovery = Recovery(
                self.folder, self.meta, self._reserve, self.problems, remember=service.kept.remember
            )
            with storage_errors(f"load buffer {service.name!r}"):
                buffer, idempotency_log = recovery.run()
        except (StorageError, MemoryLimitError, MemoryError) as error:
            self._give_up(explain(error))
            return
        service.adopt_log(idempotency_log)
        service.resources.serials.skip_past(buffer.newest_id())
        self.snapshotter.newest, self.loaded_saved_at = recovery.base, recovery.saved_at
        self.start(self.meta, buffer, Blocked("it is being loaded"))
        if recovery.replayed:
            self.snapshotter.mark_unsaved()
            if self.compactor and not service.journal.active:
                self.compactor.note_end_of_journal()
        try:
            self._catch_up()
        except (ReplayHubError, MemoryError) as error:
            self._give_up(explain(error))
            return
        self._resume()
        log.info("buffer %r: loaded %d items", service.name, buffer.size)

    def faults(self) -> list[str]:
        """What is wrong with the buffer's files now."""
        service, compactor = self.service, self.compactor
        found = [service.journal.failure, self.snapshotter.problem, compactor and compactor.problem]
        if service.values and service.loaded:
            found += service.values.faults.sentences()
        return [fault for fault in found if fault]

    def _give_up(self, error: ReplayHubError) -> None:
        remedy = "restored, cleared or deleted" if self.meta else "deleted"
        if isinstance(error, StorageError):
            error = StorageError(f"{error}; it cannot be used until it is {remedy}")
        log.error("%s", error)
        self.service.unload(error)

    def _reserve(self, needs: MemoryNeeds) -> None:
        config = self._meta().loading_config()
        self.service.resources.budget.reserve(*self.service.reservation(config, needs))

    def _meta(self) -> BufferMeta:
        fault = self.service.fault
        if self.meta is None or isinstance(fault, BufferNotFoundError):
            raise type(fault)(str(fault))
        return self.meta

    def check_is_shard(self, wanted: bytes) -> None:
        """A client that knew an earlier buffer of this name would send ids to the wrong shards."""
        if self.meta is None:
            return
        if (membership := self.membership) is None or not membership.is_called(wanted):
            raise BufferNotFoundError(
                f"buffer {self.service.name!r} was deleted, and another has its name now"
            )
        membership.check_in_use()

    @property
    def membership(self) -> Membership | None:
        """None unless it is a shard."""
        if self._membership is None and self.meta and (shard := self.meta.config.shard):
            self._membership = Membership(self.service.name, shard, self.meta.members)
        return self._membership

    def as_shard(self) -> tuple[BufferMeta, Membership]:
        meta = self._meta()
        if (membership := self.membership) is None:
            raise InvalidRequestError(f"buffer {self.service.name!r} is not a shard")
        return meta, membership

    async def tell_members(self, context: Context, request: TellMembers) -> None:
        """A change counts once it is saved. Repeating one does nothing."""

        async def save() -> None:
            async with self.locked_for(context, self.options_lock):
                known = membership.merged(request.members, request.proposal)
                meta = dataclasses.replace(self._meta(), members=known.lasting())
                with storage_errors(f"save the shards of buffer {self.service.name!r}"):
                    await asyncio.to_thread(self.folder.write_meta, meta)
                self.meta = meta
                membership.adopt(membership.merged(known, None))

        meta, membership = self.as_shard()
        if (
            known := membership.merged(request.members, request.proposal)
        ).lasting() == meta.members:
            membership.adopt(known)
        else:
            await asyncio.shield(save())

    @contextlib.asynccontextmanager
    async def locked_for(
        self, context: Context, only: asyncio.Lock | None = None
    ) -> AsyncIterator[None]:
        """Hold the locks for a request, unless its client left while it waited for them."""
        context.progress = lambda: (
            f"buffer {self.service.name!r} is {self.snapshotter.progress or self._doing}"
        )
        requests, left = self.service.resources.requests, None
        async with contextlib.AsyncExitStack() as held:
            requests.start_waiting(context)
            try:
                for lock in (only,) if only else (self.lock, self.options_lock):
                    if lock.locked() and left is None:
                        left = asyncio.ensure_future(context.disconnected())
                    await held.enter_async_context(lock)
            finally:
                requests.stop_waiting(context)
                still_there = left is None or left.cancel()
            if not still_there:
                raise ClientLeftError("the client left")
            yield

    async def run_once(
        self,
        context: Context,
        operation: str,
        kind: type[_Outcome],
        job: Callable[[], Awaitable[_Outcome]],
        only: asyncio.Lock | None = None,
    ) -> _Outcome:
        """Run a job for a request. A retry waits for the first attempt and shares its outcome."""

        async def run() -> _Outcome:
            async with self.locked_for(context, only):
                if (recalled := self.service.recall(context, operation, kind)) is not None:
                    return recalled
                self._doing = f"in a {operation}"
                outcome = await job()
                if (kept := cached_reply(context.key, operation, outcome)) is not None:
                    self.service.kept.remember(self.service.idempotency_log, kept)
                return outcome

        # Shutdown cancels slow handlers, and a job must not stop halfway.
        return await asyncio.shield(run())

    async def list_snapshots(self) -> list[SnapshotFile]:
        with storage_errors(f"list the snapshots of buffer {self.service.name!r}"):
            try:
                return await asyncio.to_thread(self.folder.snapshots)
            except FileNotFoundError:
                raise BufferNotFoundError(f"buffer {self.service.name!r} was deleted") from None

    async def delete_snapshot(self, name: str, *, missing_ok: bool) -> Empty:
        buffer, saved = self.service.name, await self.list_snapshots()
        doomed = [snapshot for snapshot in saved if snapshot.answers_to(name)]
        if not doomed and missing_ok:
            return Empty()
        needed = _choose(saved, name, buffer) is saved[-1]
        needed &= self._meta().config.durability != "none"
        if needed and saved[-1].entry.reason != MANUAL:
            raise ConflictError(
                f"snapshot {show(name)} cannot be deleted, because buffer {buffer!r} would load it "
                "at the next start: take another snapshot first"
            )
        try:
            with storage_errors(f"delete a snapshot of buffer {buffer!r}"):
                await asyncio.to_thread(self.folder.delete, doomed, keep_newest=needed)
        finally:
            left = await self.list_snapshots()
            self.snapshotter.newest = left[-1].entry if left else None
            await asyncio.to_thread(self.snapshotter.measure)
        log.info("buffer %r: deleted snapshot %s", buffer, doomed[-1].entry.name)
        return Empty()

    async def restore(self, name: str | None, key: RequestKey | None) -> SnapshotEntry:
        service, meta = self.service, self._meta()
        source = _choose(await self.list_snapshots(), name, service.name)

        def verify() -> snapshots.SnapshotManifest:
            with reading(source.path, service.name), source.path.open("rb") as file:
                manifest = snapshots.verify(file, meta.known_capacities())
                for fault in self.folder.values.faults(manifest.value_files):
                    raise StorageError(f"cannot restore snapshot {source.entry.name}: {fault}")
            return manifest

        def load() -> tuple[Buffer, int]:
            with reading(source.path, service.name), source.path.open("rb") as file:
                buffer, _ = snapshots.load(file, meta.known_capacities(), empty)
            buffer.configure(meta.loading_config())
            return buffer, buffer.newest_id()

        def empty(needs: MemoryNeeds) -> Buffer:
            return Buffer(service.name, meta.loading_config(needs.capacity), meta.seed, schema)

        manifest = await asyncio.to_thread(verify)
        needs = manifest.needs()
        schema = needs.schema or meta.schema
        reservation = service.reservation(meta.loading_config(), needs._replace(schema=schema))
        await service.idle()
        self.reshaper.check_restore(meta, manifest)
        service.resources.budget.check(*reservation)
        service.pause = Blocked(f"snapshot {source.entry.name} is being restored")
        idempotency_log = IdempotencyLog(service.idempotency_log.save())
        idempotency_log.advance(service.next_revision())
        if (kept := cached_reply(key, "restore", source.entry)) is not None:
            idempotency_log.remember(kept)
        try:
            with storage_errors(f"restore buffer {service.name!r}"):
                await asyncio.to_thread(self.folder.promote, source, idempotency_log.save())
        except StorageError:
            service.pause = None
            service.queues.wake()
            raise
        # The old contents go first, so that a restore needs no memory for two copies.
        await service.idle()
        last_drop = service.loaded.contents.drop_log.now() if service.loaded else 0
        free = service.set_aside()
        service.adopt_log(idempotency_log)
        service.note_restore(manifest.idempotency_log.revisions)
        try:
            service.resources.budget.reserve(*reservation)
            await asyncio.to_thread(free)
            buffer, newest_id = await asyncio.to_thread(load)
        except Exception as error:  # Whatever it was, requests must not stay paused.
            self._give_up(explain(error))
            raise
        service.resources.serials.skip_past(newest_id)
        buffer.contents.drop_log.skip_past(last_drop)
        service.journal.failure = self.loaded_saved_at = None
        await self._start_loaded(meta, buffer)
        await service.upkeep.run()
        await self.snapshotter.prune()
        log.info("buffer %r: restored %s", service.name, source.entry.name)
        return source.entry

    async def _start_loaded(self, meta: BufferMeta, buffer: Buffer) -> None:
        self.start(meta, buffer, self.service.pause)
        try:
            await self.service.queues.exclusively(self._catch_up)
        except Exception as error:  # As in `restore`.
            self._give_up(explain(error))
            raise
        self._resume()

    async def add_field(self, request: AddField) -> Empty:
        before = self._meta()
        self.meta = await self.service.queues.exclusively(
            lambda: self.reshaper.add_field(before, request)
        )
        if self.meta is not before:
            log.info("buffer %r: added field %s", self.service.name, show(request.name))
        return Empty()

    async def clear(self, context: Context) -> Empty:
        service = self.service
        if service.loaded is not None:
            await service.queues.exclusively(
                lambda: service.commit_for(context, "clear", service.buffer.plan_clear(), Empty())
            )
        else:
            await self._start_over()
        service.problem_log = ProblemLog(new=False)
        self.loaded_saved_at = None
        service.queues.wake()
        log.info("buffer %r: cleared", service.name)
        return Empty()

    async def _start_over(self) -> None:
        """Bring a buffer that could not be loaded back into use, empty."""
        service, meta, fault = self.service, self._meta(), self.service.fault
        service.loaded = Recovery(self.folder, meta, self._reserve).make_buffer(MemoryNeeds(None))
        service.pause = Blocked("it is being cleared")
        try:
            await self.snapshotter.snapshot("clear")
        except StorageError:
            service.unload(fault)
            raise
        await self._start_loaded(meta, service.buffer)

    async def configure_once(self, context: Context, options: Mapping[str, Any]) -> None:
        # A change of durability starts or stops the journal, which a snapshot divides. One of
        # capacity moves the items that a snapshot reads.
        only = None if options.keys() & {"durability", "capacity"} else self.options_lock
        await self.run_once(context, "configure", Empty, lambda: self.configure(options), only)

    async def configure(self, options: Mapping[str, Any], *, as_created: bool = False) -> Empty:
        """With `as_created`, `exist_ok` compares with the new values from now on."""
        service, buffer = self.service, self.service.buffer
        config = amend(buffer.config, options)
        await service.queues.exclusively(lambda: buffer.check_config(config))
        if config.min_version is not None and buffer.contents.tracker is None:
            await service.idle()
            needs = buffer.contents.needs._replace(capacity=config.capacity)
            service.resources.budget.check(*service.reservation(config, needs))
        meta = (before := self._meta()).with_config(config)
        if as_created:
            created = meta.created_config.model_dump() | {
                key: getattr(config, key) for key in (*options, "shard")
            }
            meta = dataclasses.replace(meta, created_config=Config.model_validate(created))
        try:
            if config.durability == "journal" and not service.journal.active:
                await self.snapshotter.snapshot("journal", journal=True)
            if config.capacity != buffer.config.capacity:
                await service.queues.exclusively(lambda: self.reshaper.resize(before, meta))
            elif meta != before:
                with storage_errors(f"save the config of buffer {service.name!r}"):
                    await asyncio.to_thread(self.folder.write_meta, meta)
            self.meta = meta
            await service.queues.exclusively(lambda: service.configure(config))
            service.change_count += 1
        finally:
            await service.idle()
            if buffer.config.durability != "journal":
                if self.compactor and service.journal.active and service.loaded:
                    self.compactor.note_end_of_journal()
                service.journal.rotate(None)
        service.queues.wake()
        changed = ", ".join(f"{option}={config.shown()[option]!r}" for option in options)
        # Each rank of a trainer sets it at every step.
        level = logging.DEBUG if options.keys() == {"min_version"} else logging.INFO
        log.log(level, "buffer %r: configured %s", service.name, changed or "nothing")
        return Empty()


def _choose(saved: list[SnapshotFile], name: str | None, buffer: str) -> SnapshotFile:
    for snapshot in reversed(saved):
        if name is None or snapshot.answers_to(name):
            return snapshot
    names = [snapshot.entry.name for snapshot in saved]
    which = "to restore" if name is None else f"named {show(name)}{suggest(name, names)}"
    raise SnapshotNotFoundError(f"buffer {buffer!r} has no snapshot {which}")

"""A buffer's lifecycle: loading it, restoring it, clearing it and changing its config."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from replayhub.protocol.errors import (
    BufferNotFoundError,
    InvalidRequestError,
    MemoryLimitError,
    ReplayHubError,
    StorageError,
    counted,
    show,
)
from replayhub.protocol.messages import AddField, Empty, Restore, SnapshotEntry, TellMembers

from ...core.buffer import Buffer
from ...core.config import Config, amend
from ...core.contents import MemoryNeeds
from ...core.idempotency import IdempotencyLog, RequestKey
from ...monitoring.problems import ProblemLog
from ...persistence.disk import storage_errors
from ...persistence.folder import META_FILE, BufferFolder
from ...persistence.meta import BufferMeta
from ...persistence.recovery import Recovery, reading
from ..context import Context
from ..errors import explain
from ..waiting import Blocked
from .buffer_service import BufferService, cached_reply
from .jobs.compactor import Compactor
from .jobs.locks import JobLocks
from .jobs.reshaper import Reshaper
from .jobs.saved_snapshots import SavedSnapshots
from .jobs.snapshotter import Snapshotter
from .shard.membership import Membership
from .values.disk_values import DiskValues

log = logging.getLogger("replayhub")


class BufferLifecycle:
    """Its jobs run one at a time, while stores and samples go on."""

    def __init__(self, service: BufferService, folder: BufferFolder, keep_snapshots: int) -> None:
        self.service = service
        self.folder = folder
        self.meta: BufferMeta | None = None
        self.problems: list[str] = []
        self.snapshotter = Snapshotter(service, folder, keep_snapshots)
        self.saved = SavedSnapshots(service.name, folder, self.snapshotter)
        self.locks = JobLocks(service, self.snapshotter)
        # With `storage="disk"`.
        self.compactor: Compactor | None = None
        self.reshaper = Reshaper(service, folder)
        self.loaded_saved_at: float | None = None
        self._membership: Membership | None = None

    def start(self, meta: BufferMeta, buffer: Buffer, pause: Blocked | None = None) -> None:
        """With `pause`, the contents were loaded, and serve nobody until they have caught up."""
        self.service.problem_log = ProblemLog(new=self.meta is None)
        self.service.activity.note_new_contents()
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
            self.compactor = compactor = Compactor(
                service, values, self.folder, self.locks.contents
            )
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
        self.start(self.meta, buffer, Blocked("the buffer is being loaded"))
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
        log.info("buffer %r: loaded %s", service.name, counted(buffer.size, "item"))

    def faults(self) -> list[str]:
        """What is wrong with the buffer's files now."""
        service, compactor = self.service, self.compactor
        found = [service.journal.failure, self.snapshotter.problem, compactor and compactor.problem]
        if service.values and service.loaded:
            found += service.values.faults.sentences()
            found += [
                f"{name} is damaged, so the values that it may need are kept: put back a good "
                "copy, or delete that snapshot"
                for name in self.folder.unreadable
            ]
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
            async with self.locks.held_for(context, self.locks.options):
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

    async def delete_snapshot(self, name: str, *, missing_ok: bool) -> Empty:
        return await self.saved.delete(name, self._meta(), missing_ok=missing_ok)

    async def restore(self, request: Restore, key: RequestKey | None) -> SnapshotEntry:
        service, meta = self.service, self._meta()
        source = await self.saved.find(request.name)
        manifest = await asyncio.to_thread(self.saved.verify, source, meta)
        needs = manifest.needs()
        schema = needs.schema or meta.schema
        reservation = service.reservation(meta.loading_config(), needs._replace(schema=schema))
        await service.idle()
        self.reshaper.check_restore(meta, manifest)
        service.resources.budget.check(*reservation)
        if request.check_only:
            return source.entry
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
            buffer, newest_id = await asyncio.to_thread(self.saved.load, source, meta, schema)
        except Exception as error:  # Whatever it was, requests must not stay paused.
            self._give_up(explain(error))
            raise
        service.resources.serials.skip_past(newest_id)
        buffer.contents.drop_log.skip_past(last_drop)
        service.journal.failure = self.loaded_saved_at = None
        service.activity.restart_smoothing()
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
        try:
            self.meta = await self.service.queues.exclusively(
                lambda: self.reshaper.add_field(before, request)
            )
        finally:
            self.reshaper.pending = None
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
        service.activity.note_new_contents()
        self.loaded_saved_at = None
        service.queues.wake()
        log.info("buffer %r: cleared", service.name)
        return Empty()

    async def _start_over(self) -> None:
        """Bring a buffer that could not be loaded back into use, empty."""
        service, meta, fault = self.service, self._meta(), self.service.fault
        service.loaded = Recovery(self.folder, meta, self._reserve).make_buffer(MemoryNeeds(None))
        service.pause = Blocked("the buffer is being cleared")
        try:
            await self.snapshotter.snapshot("clear")
        except StorageError:
            service.unload(fault)
            raise
        await self._start_loaded(meta, service.buffer)

    async def configure_once(self, context: Context, options: Mapping[str, Any]) -> None:
        # A change of durability starts or stops the journal, which a snapshot divides. One of
        # capacity moves the items that a snapshot reads.
        only = None if options.keys() & {"durability", "capacity"} else self.locks.options
        await self.locks.run_once(
            context, "configure", Empty, lambda: self.configure(options), only
        )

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

"""Drafts: buffers that a copy is still filling, and that no other call can see.

A draft is filled, sealed and published. Sealing saves it whole, and publishing removes one file.
A copy to shards is decided when its shard 0 is published, so a sealed shard stays on disk even if
its client or server dies: the next client that looks for the buffer publishes it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from replayhub.protocol import copying
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.errors import (
    ConflictError,
    InvalidRequestError,
    ReplayHubError,
    StorageError,
    counted,
)
from replayhub.protocol.limits import check_name

from ...core import scratch
from ...core.config import Config, parse_options, resolve
from ...core.copying.filling import check_all_fit, plan_fill, plan_seal
from ...core.idempotency import RequestKey
from ...core.storage.defaults import AddedField, inherited
from ...persistence import drafts as files
from ...persistence.folder import META_FILE
from ...persistence.recovery import reading
from ...persistence.serials import MAX_SKEW, Serials
from ..buffers.lifecycle import BufferLifecycle
from ..context import Context
from ..waiting import Blocked

log = logging.getLogger("replayhub")

# How long a sealed shard waits on disk for a client to publish it.
SEALED_SECONDS = 7 * 86400

Make = Callable[
    [str, Config, Schema | None, RequestKey, tuple[AddedField, ...]], Awaitable[BufferLifecycle]
]


def _creator(key: str) -> RequestKey:
    """No request has this key, since a channel's name has no space."""
    return RequestKey(f"copy {key}", 0)


def _is_from(lifecycle: BufferLifecycle, key: str) -> bool:
    return lifecycle.meta is not None and lifecycle.meta.created_by == _creator(key)


class _Draft:
    def __init__(self, lifecycle: BufferLifecycle, size: int, serials: range) -> None:
        self.lifecycle, self.service, self.size = lifecycle, lifecycle.service, size
        # Those that its items may have, and the lowest that the next one may.
        self.serials, self.next_serial = serials, serials.start
        self.rows = 0
        # Why it takes no more rows.
        self.closed: str | None = None
        self.sealed = False
        self.deadline = time.monotonic() + copying.IDLE_SECONDS

    def renew(self) -> None:
        self.deadline = max(self.deadline, time.monotonic() + copying.IDLE_SECONDS)

    @property
    def outlasts_its_client(self) -> bool:
        return self.sealed and bool(self.lifecycle.meta and self.lifecycle.meta.config.shard)


class Drafts:
    """At most one for each name, and none for a name that a buffer has.

    `names` is the lock for giving names away. `make` builds a buffer in a draft's folder, `show`
    adds one to `buffers`, and `remove` deletes one.
    """

    def __init__(
        self,
        buffers: dict[str, BufferLifecycle],
        names: asyncio.Lock,
        serials: Serials,
        make: Make,
        show: Callable[[BufferLifecycle], None],
        remove: Callable[[BufferLifecycle], Awaitable[None]],
    ) -> None:
        self._buffers, self._names, self._serials = buffers, names, serials
        self._make, self._show, self._remove = make, show, remove
        self._drafts: dict[str, _Draft] = {}

    def __len__(self) -> int:
        return len(self._drafts)

    def adopt(self, lifecycle: BufferLifecycle) -> None:
        """At start, a sealed shard. It is loaded only if it is published."""
        folder = lifecycle.folder
        with contextlib.suppress(StorageError), reading(folder.path / META_FILE, folder.name):
            lifecycle.meta = folder.read_meta()
        self._drafts[folder.name] = draft = _Draft(lifecycle, 0, range(0))
        draft.closed, draft.sealed = "it is sealed", True
        draft.deadline = time.monotonic() + SEALED_SECONDS - files.seconds_sealed(folder)

    def _find(self, name: str, key: str) -> _Draft:
        draft = self._drafts.get(name)
        if draft and _is_from(draft.lifecycle, key):
            draft.renew()
            return draft
        if draft or name in self._buffers:
            raise ConflictError(f"another copy or a new buffer has taken the name {name!r}")
        raise ConflictError(
            f"the unfinished copy {check_name(name)!r} is gone: its server restarted, or got no "
            f"more of it within {copying.IDLE_SECONDS} s"
        )

    async def open(self, name: str, request: copying.OpenDraft) -> copying.Draft:
        """It takes the place of an earlier draft, whose client has probably died."""
        given, given_schema = parse_options(_options(request.options))
        config, size = resolve(given), request.size
        schema = given_schema or (Schema.from_specs(request.schema) if request.schema else None)
        if size > config.whole_capacity:
            raise ConflictError(
                f"its {size:,} items do not fit capacity={config.whole_capacity:,}: "
                "give a larger capacity"
            )
        added = inherited(name, config, schema, request.added)
        if config.shard and config.shard.group != request.key:
            raise InvalidRequestError("the key of a shard's draft must be its group")
        async with self._names:
            if check_name(name) in self._buffers:
                raise ConflictError(f"buffer {name!r} exists already: use another name")
            draft = self._drafts.get(name)
            if draft is None or not _is_from(draft.lifecycle, request.key):
                await self._discard(name)
                serials = await self._reserve_serials(config, size)
                lifecycle = await self._make(name, config, schema, _creator(request.key), added)
                # Its snapshot will have everything, and no group may time out until it is shown.
                lifecycle.service.journal.rotate(None)
                lifecycle.service.pause = Blocked("the buffer is being copied")
                self._drafts[name] = draft = _Draft(lifecycle, size, serials)
                log.info("buffer %r: a copy of %s has begun", name, counted(size, "item"))
        return copying.Draft(draft.serials.start, config.capacity)

    async def _reserve_serials(self, config: Config, size: int) -> range:
        if config.shard:
            # All shards count from the same serial, so that their items keep one order.
            self._serials.follow(0)
        count = 0 if config.shard else size
        if self._serials.lacks(count):
            await asyncio.to_thread(self._serials.renew, count)
        first = self._serials.take(count)
        return range(first, first + size + (MAX_SKEW if config.shard else 0))

    def renew(self, name: str, key: str) -> None:
        self._find(name, key)

    async def fill(self, name: str, request: copying.FillDraft, context: Context) -> None:
        draft = self._find(name, request.key)
        service = draft.service

        def store() -> None:
            if draft.closed:
                raise ConflictError(f"the copy {name!r} takes no more rows: {draft.closed}")
            if request.offset + request.entries.ids.data.nbytes // 8 == draft.rows > request.offset:
                return  # A retry.
            if request.offset != draft.rows:
                raise ConflictError(f"offset is {request.offset}, but must be {draft.rows}")
            scratch.need_thread()
            buffer, allowed = service.buffer, range(draft.next_serial, draft.serials.stop)
            change, serials = plan_fill(
                buffer.contents, buffer.storer, request, allowed, context.request_bytes
            )
            service.commit(change)
            draft.rows, draft.next_serial = draft.rows + len(serials), int(serials[-1]) + 1
            service.on_loop(self._serials.skip_past, int(serials[-1]))

        def store_all() -> None:
            store()
            check_all_fit(service.buffer.contents)

        try:
            await service.queues.serve(service.stores, context, lambda: None, store_all)
        finally:
            draft.renew()

    async def seal(self, name: str, request: copying.SealDraft) -> None:
        draft = self._find(name, request.key)
        service, lifecycle = draft.service, draft.lifecycle

        def close() -> None:
            contents = service.buffer.contents
            if request.rows != draft.rows:
                raise ConflictError(f"rows is {request.rows}, but the copy has got {draft.rows}")
            if draft.closed is None:
                check_all_fit(contents)
                service.commit(plan_seal(contents, draft.size, request.seen))
                draft.closed = "it is sealed"

        async with lifecycle.locks.contents:
            if draft.sealed:
                return
            self._find(name, request.key)
            await service.queues.exclusively(close)
            await asyncio.to_thread(self._serials.renew)
            # Whatever its durability: a restart must not leave an empty buffer under this name.
            await lifecycle.snapshotter.snapshot("copy")
            if service.buffer.config.shard:
                await asyncio.to_thread(files.seal, lifecycle.folder)
            draft.sealed = True
            draft.renew()

    async def publish(self, name: str, key: str) -> None:
        async with self._names:
            if not ((lifecycle := self._buffers.get(name)) and _is_from(lifecycle, key)):
                await self._publish(self._find(name, key))

    async def _publish(self, draft: _Draft) -> None:
        lifecycle, service = draft.lifecycle, draft.service
        if not draft.sealed:
            raise ConflictError(f"the copy {service.name!r} is not sealed")
        await asyncio.to_thread(files.publish, lifecycle.folder)
        del self._drafts[service.name]
        if service.loaded and lifecycle.meta:
            lifecycle.start(lifecycle.meta, service.loaded)
        else:
            # As at start, and so with the loop waiting. Only an interrupted copy gets here.
            lifecycle.load()
        service.activity.origin = "copy"
        self._show(lifecycle)
        log.info("buffer %r: copied here", service.name)

    async def give_way(self, name: str, config: Config) -> None:
        """With the lock held, before a buffer is created. That may be this very shard."""
        draft, shard = self._drafts.get(name), config.shard
        own = draft.lifecycle.meta.config.shard if draft and draft.lifecycle.meta else None
        if draft and shard and own and (own.group, own.number) == (shard.group, shard.number):
            await self._publish(draft)
        else:
            await self._discard(name)

    async def discard(self, name: str, key: str) -> None:
        async with self._names:
            if (draft := self._drafts.get(name)) and _is_from(draft.lifecycle, key):
                await self._discard(name)

    async def _discard(self, name: str) -> None:
        if (draft := self._drafts.get(name)) is not None:
            async with draft.lifecycle.locks.contents:
                draft.closed, draft.sealed = "it was given up", False
                await self._remove(draft.lifecycle)
                del self._drafts[name]

    def _overdue(self) -> list[str]:
        now, drafts = time.monotonic(), self._drafts.items()
        return [
            name
            for name, d in drafts
            if d.deadline < now and not d.lifecycle.locks.contents.locked()
        ]

    async def expire(self) -> None:
        if not self._overdue():
            return
        async with self._names:
            for name in self._overdue():
                draft = self._drafts[name]
                if draft.outlasts_its_client and draft.service.loaded:
                    await draft.service.idle()
                    free = draft.service.set_aside()
                    draft.service.unload(ConflictError(f"the copy {name!r} is sealed"))
                    draft.deadline = time.monotonic() + SEALED_SECONDS
                    await asyncio.to_thread(free)
                else:
                    log.warning("buffer %r: its copy was abandoned, and is removed", name)
                    draft.renew()
                    with contextlib.suppress(ReplayHubError):  # It is tried again later.
                        await self._discard(name)


def _options(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidRequestError(f"options must be a JSON object: {error}") from None

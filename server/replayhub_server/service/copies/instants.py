"""The instants that are open: their share of the allowance, their files, and their end."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from replayhub.protocol import copying
from replayhub.protocol.errors import (
    ConflictError,
    MemoryLimitError,
    ReplayHubError,
    counted,
    show_bytes,
)

from ...core.copying.instant import Instant, memory_of_instant, need_to_open
from ...persistence.spill import SpillFile
from ...persistence.value_files import UnreadableValueError
from ..allowance import Allowance
from ..buffers.lifecycle import BufferLifecycle
from ..context import Context

# Each makes every store into its buffer a little slower.
MAX_INSTANTS = 32
_PAGES_IN_ALLOWANCE = 256

StartTask = Callable[[object, Coroutine[Any, Any, None]], None]


class _Open:
    def __init__(self, lifecycle: BufferLifecycle, instant: Instant, file: SpillFile) -> None:
        self.service, self.instant, self.file = lifecycle.service, instant, file
        # It holds the instant's part of the allowance.
        self.holder = Context(blocked=lambda: True)
        self.renew()

    def renew(self) -> None:
        self.deadline = asyncio.get_running_loop().time() + copying.IDLE_SECONDS


class Instants:
    def __init__(self, allowance: Allowance, start_task: StartTask) -> None:
        self._allowance, self._start_task = allowance, start_task
        self._open: dict[tuple[str, str], _Open] = {}

    async def open(
        self, lifecycle: BufferLifecycle, request: copying.OpenInstant, context: Context
    ) -> copying.Instant:
        service, loop = lifecycle.service, asyncio.get_running_loop()
        key = service.name, request.key
        most = min(self._allowance.limit // _PAGES_IN_ALLOWANCE, context.reply_limit // 4)
        request = replace(request, page_bytes=min(request.page_bytes, most))

        def spill_soon() -> None:
            loop.call_soon_threadsafe(self._spill, key)

        def start() -> copying.Instant:
            if earlier := self._open.get(key):
                return earlier.instant.summary
            contents = service.buffer.contents
            size = memory_of_instant(contents, request.page_bytes)
            service.on_loop(self._check_room, size)
            need_to_open(contents, request.page_bytes)
            file = SpillFile(lifecycle.folder.path.parent, request.page_bytes, service.name)
            with contextlib.ExitStack() as undo:
                undo.callback(file.close)
                instant = Instant(contents, request, file, spill_soon)
                undo.pop_all()
            service.on_loop(lambda: self._add(key, _Open(lifecycle, instant, file), size, context))
            return instant.summary

        return await service.when_ready(context, start)

    def _check_room(self, size: int) -> None:
        holders = [one.holder for one in self._open.values() if one.holder.held]
        held, most = sum(holder.held for holder in holders), self._allowance.limit // 2
        if len(holders) >= MAX_INSTANTS or held + size > most:
            who = counted(
                len(holders), "other copy or export holds", "other copies or exports hold"
            )
            others = (
                f"; {who} {show_bytes(held)}, and one that "
                f"was abandoned ends within {copying.IDLE_SECONDS} s"
            )
            raise MemoryLimitError(
                f"an instant of this buffer needs {show_bytes(size)}, but the server allows "
                f"{MAX_INSTANTS} instants and {show_bytes(most)} for all, which is half of "
                f"--max-in-flight{others if holders else ''}"
            )

    def _add(self, key: tuple[str, str], one: _Open, size: int, context: Context) -> None:
        def give_way(error: ReplayHubError) -> None:
            # Otherwise that call and the reads behind it would wait for each other.
            reason = "a large call needed the memory that the instant held: raise --max-in-flight"
            self._end(one, MemoryLimitError(reason))

        self._open[key], one.holder.cancel = one, give_way
        self._allowance.resize(one.holder, size)
        self._allowance.resize(context, max(context.held - size, 0))

    def _find(self, name: str, key: str) -> _Open:
        if (one := self._open.get((name, key))) is None:
            raise ConflictError(
                f"the instant of buffer {name!r} is gone: its server restarted, or was not asked "
                f"for more within {copying.IDLE_SECONDS} s"
            )
        one.renew()
        return one

    def renew(self, name: str, key: str) -> None:
        self._find(name, key)

    async def read(
        self, lifecycle: BufferLifecycle, request: copying.ReadInstant, context: Context
    ) -> copying.Page:
        service = lifecycle.service
        one = self._find(service.name, request.key)
        read = service.deferring(
            context, lambda: one.instant.read(service.buffer.contents, request.page)
        )
        try:
            page = await service.when_ready(context, read)
            if context.reads and service.values:
                await service.values.read(context)
            return page
        except UnreadableValueError as error:
            raise await service.explain(error) from None
        finally:
            one.renew()

    def _spill(self, key: tuple[str, str]) -> None:
        if one := self._open.get(key):
            self._start_task(("spill", one), one.service.queues.exclusively(one.instant.spill))

    def close(self, name: str, key: str) -> None:
        if one := self._open.pop((name, key), None):
            self._end(one, ConflictError(f"the instant of buffer {name!r} was closed"))

    def expire(self) -> None:
        """One that has failed is freed at once, and stays listed to tell its reader why."""
        now = asyncio.get_running_loop().time()
        for key, one in list(self._open.items()):
            if one.deadline < now:
                self.close(*key)
            elif one.instant.ended:
                self._end(one, one.instant.ended)

    def _end(self, one: _Open, why: ReplayHubError) -> None:
        async def free() -> None:
            await one.service.idle()
            one.instant.free()
            self._allowance.resize(one.holder, 0)
            await asyncio.to_thread(one.file.close)

        one.instant.end(why)
        if one.holder.cancel:
            one.holder.cancel = None
            self._start_task(one, free())

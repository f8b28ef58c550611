"""The asynchronous iterators: a learner's batches, and one pass over a buffer."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, Generic, Self, TypeVar

from .._batch.batch import Batch
from .._sampling.batches import Batches
from .greenlets import run
from .loop_client import LoopClient
from .twins import documented_as, exit_arguments, twin
from .waiting import LoopLock

_Result = TypeVar("_Result")
_Blocking = TypeVar("_Blocking", bound=Iterator[Batch])


class _Iterator(Generic[_Blocking]):
    """Making the blocking iterator may need the server, so it is made on first use."""

    def __init__(self, make: Callable[[], _Blocking], client: LoopClient) -> None:
        self._make, self._client = make, client
        self._made: _Blocking | None = None
        # For tasks that share the iterator. A thread's lock would block the loop.
        self._lock = LoopLock()

    @property
    def _blocking(self) -> _Blocking:
        if self._made is None:
            made = self._make()
            # Another task may have made one meanwhile.
            self._made = self._made or made
        return self._made

    async def _run(self, call: Callable[[], _Result]) -> _Result:
        return await self._client.admission.direct(self._client.in_order(call))

    async def _start(self) -> Self:
        await self._run(lambda: self._blocking)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        async with self._lock():
            batch = await self._next()
        if batch is None:
            raise StopAsyncIteration
        return batch

    async def _next(self) -> Batch | None:
        return await self._run(lambda: next(self._blocking, None))


class AsyncPass(_Iterator[Iterator[Batch]]):
    """One pass over a buffer's items or episodes. A cancelled step skips nothing."""

    async def _run(self, call: Callable[[], _Result]) -> _Result:
        return await self._client.admission.plain(self._client.in_order(call))


class _Draws:
    """Ends a task's wait for a leased batch when the iterator or its client closes."""

    def __init__(self) -> None:
        self._closed = False
        self._waiting: tuple[asyncio.AbstractEventLoop, asyncio.Timeout] | None = None

    async def until_closed(self, draw: Callable[[], Awaitable[Batch]]) -> Batch | None:
        try:
            async with asyncio.timeout(None) as scope:
                self._waiting = asyncio.get_running_loop(), scope
                return None if self._closed else await draw()
        except TimeoutError:
            if scope.expired():
                return None
            raise
        finally:
            self._waiting = None

    def finish(self, timeout: float | None = None) -> None:
        self._closed = True
        if (waiting := self._waiting) is not None:
            # At exit, the loop may be closed.
            with contextlib.suppress(RuntimeError):
                waiting[0].call_soon_threadsafe(self._end_wait)

    def _end_wait(self) -> None:
        if self._waiting is not None and not self._waiting[1].expired():
            self._waiting[1].reschedule(0)


class AsyncBatches(_Iterator[Batches]):
    """`Batches` as an asynchronous iterator. Get one from `AsyncBuffer.batches`.

    ```python
    async with buffer.batches(256) as batches:
        async for batch in batches:
            await batches.update_priorities(batch.ids, train(batch))
    ```

    Its calls are coroutines, and treat updates as those of `Batches` do. If sampling removes items,
    as in a queue, each batch is drawn as by `AsyncBuffer.sample` and none is fetched ahead. So
    neither a cancellation nor `close` loses any items.
    """

    def __init__(
        self,
        make: Callable[[], Batches],
        client: LoopClient,
        leases_draws: Callable[[], bool],
        draw: Callable[[int], Awaitable[Batch]],
    ) -> None:
        super().__init__(make, client)
        self._leases_draws, self._draw, self._step = leases_draws, draw, 0
        self._draws = _Draws()
        client._context.flushables.add(self._draws)

    async def _next(self) -> Batch | None:
        if self._made is None:
            await self._start()
        if not self._leases_draws():
            return await super()._next()
        return await self._draws.until_closed(self._next_leased)

    async def _next_leased(self) -> Batch:
        await self.flush()
        batch = await self._draw(self._step)
        self._step += 1
        return batch

    update_priorities = twin(Batches.update_priorities)
    update = twin(Batches.update)
    flush = twin(Batches.flush)

    @documented_as(Batches.close)
    async def close(self) -> None:
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return await self._start()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._draws.finish()
        await run(lambda: self._blocking.__exit__(*exit_arguments(error)))

    def __reduce__(self) -> Any:
        raise TypeError("AsyncBatches cannot be pickled: pass its buffer, and call batches() there")

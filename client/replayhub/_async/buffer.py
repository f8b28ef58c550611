"""A named buffer on a server, for asyncio programs."""

import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Mapping
from typing import Any, Literal, NoReturn, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from .._batch.batch import Batch
from .._buffer import Buffer
from .._leasing.requests import take_request
from .._options import CopyOptions
from .._sampling.options import FieldNames, SampleOptions, ShapeOptions, check_beta
from ..protocol.data.tree import Path, dotted
from ..protocol.errors import InvalidRequestError, ReplayHubError, show
from .admission import Kind, WaitingCall
from .batches import AsyncBatches, AsyncPass
from .leases import AsyncBatch, Taking, draw, leases_draws, take_live
from .loop_client import LoopClient
from .twins import documented_as, twin
from .writer import AsyncWriter

_Result = TypeVar("_Result")
_Options = TypeVar("_Options", SampleOptions, ShapeOptions)


class AsyncBuffer:
    """A `Buffer` whose calls are coroutines. Get one from an `AsyncClient`.

    `writer`, `batches`, `epoch` and `episodes` need no `await`, and give objects for `async with`
    and `async for`. In place of `len(buffer)`, await `size`. Leave a call's arguments unchanged
    until it returns. Calls that run at the same time take effect in any order.

    Timeouts and errors are those that `Buffer` describes.
    """

    def __init__(self, blocking: Buffer) -> None:
        self._blocking, self._backend = blocking, blocking._backend
        self._client = cast(LoopClient, blocking._client)

    @property
    @documented_as(Buffer.name)
    def name(self) -> str:
        return self._blocking.name

    def __repr__(self) -> str:
        return f"<AsyncBuffer {self.name!r} at {self._client.url}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncBuffer, (self._blocking,)

    def __len__(self) -> NoReturn:
        raise TypeError("len() would block the event loop: use `await buffer.size()`")

    def __bool__(self) -> bool:
        return True

    async def _run(self, call: Callable[[], _Result]) -> _Result:
        return await self._client.admission.plain(self._client.in_order(call))

    async def size(self) -> int:
        """Ask the server for the number of items, as `len` does for a `Buffer`.

        Returns:
            The number of items.

        Raises:
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        return await self._run(self._blocking.__len__)

    async def _wait(
        self,
        kind: Kind,
        attempt: Callable[[float], _Result],
        need: Callable[[], Hashable],
        timeout: float | None,
        shielded: bool = False,
    ) -> _Result:
        attempt = self._client.in_order(attempt)
        call = WaitingCall(kind, attempt, lambda: (self.name, need()), shielded=shielded)
        wait = self._backend.context.resolve_timeout(timeout)
        return await self._client.admission.waiting(call, wait)

    async def _store(
        self, store: Callable[[float], _Result], items: object, axes: int, timeout: float | None
    ) -> _Result:
        if self._backend.config is None:
            await self.info()
        config = self._backend.config or {}
        if axes and len(self._backend.context.urls) > 1 and config.get("eviction") != "block":
            # It may go to the shards in parts, and waits only before the first, for the limiter.
            return await self._wait("store", store, lambda: None, timeout, shielded=True)
        keys = functools.partial(self._group_keys, config.get("group_by"), items, axes)
        return await self._wait("store", store, keys, timeout)

    def _group_keys(self, group_by: str | None, items: object, axes: int) -> Hashable:
        """A full buffer may have room for the members of some groups, and for no others."""
        if group_by is None:
            return None
        try:
            values = self._backend.values(items, axes)
        except ReplayHubError:
            return None
        columns: list[Any] = [
            value[0] for path, value in values.items() if dotted(path) == group_by
        ]
        return repr([np.ravel(column.tolist()).tolist() for column in columns])

    @documented_as(Buffer.add)
    async def add(
        self, item: Mapping[str, Any], priority: Any = None, *, timeout: float | None = None
    ) -> int:
        add = functools.partial(self._blocking.add, item, priority)
        return await self._store(lambda wait: add(timeout=wait), item, 0, timeout)

    @documented_as(Buffer.extend)
    async def extend(
        self, items: Mapping[str, Any], priorities: Any = None, *, timeout: float | None = None
    ) -> NDArray[np.int64]:
        extend = functools.partial(self._blocking.extend, items, priorities)
        return await self._store(lambda wait: extend(timeout=wait), items, 1, timeout)

    @documented_as(Buffer.add_episode)
    async def add_episode(
        self, items: Mapping[str, Any], priorities: Any = None, *, timeout: float | None = None
    ) -> NDArray[np.int64]:
        add = functools.partial(self._blocking.add_episode, items, priorities)
        return await self._store(lambda wait: add(timeout=wait), items, 1, timeout)

    @documented_as(Buffer.writer)
    def writer(
        self,
        *,
        num_envs: int | None = None,
        batch_size: int = 1024,
        flush_interval: float = 0.1,
        timeout: float | None = math.inf,
        max_backlog: int | None = None,
    ) -> AsyncWriter:
        writer = self._blocking.writer(
            num_envs=num_envs,
            batch_size=batch_size,
            flush_interval=flush_interval,
            timeout=timeout,
            max_backlog=max_backlog,
        )
        return AsyncWriter(writer, self._client)

    @documented_as(Buffer.sample)
    async def sample(
        self,
        n: int,
        *,
        beta: float | None = None,
        timeout: float | None = None,
        **options: Unpack[SampleOptions],
    ) -> Batch:
        """If sampling removes items, as in a queue, the rows are leased, and are acked in the
        background once you have them. So a cancelled call consumes nothing.
        """
        buffer, options = self._blocking, _each_reusable(options)

        def attempt(wait: float) -> Batch:
            return draw(buffer, buffer._sampling(n, beta, options), wait)

        return await self._wait("draw", attempt, lambda: repr((n, options)), timeout)

    @documented_as(Buffer.batches)
    def batches(
        self,
        n: int,
        *,
        prefetch: int | None = None,
        beta: float | Callable[[int], float] | None = None,
        timeout: float | None = math.inf,
        **options: Unpack[SampleOptions],
    ) -> AsyncBatches:
        """It gives an `AsyncBatches`, which checks the options on first use. If sampling removes
        items, it ignores `prefetch`.
        """
        buffer, options = self._blocking, _each_reusable(options)

        def sample(step: int) -> Awaitable[Batch]:
            own = check_beta(beta(step)) if callable(beta) else beta
            return self.sample(n, beta=own, timeout=timeout, **options)

        return AsyncBatches(
            lambda: buffer.batches(n, prefetch=prefetch, beta=beta, timeout=timeout, **options),
            self._client,
            functools.partial(leases_draws, self._backend),
            sample,
        )

    @documented_as(Buffer.sample_episodes)
    async def sample_episodes(
        self,
        n: int,
        *,
        beta: float | None = None,
        replace: bool | None = None,
        normalize: Literal["batch", "buffer", "none"] = "batch",
        fields: FieldNames | None = None,
        timeout: float | None = None,
    ) -> list[Batch]:
        fields = _reusable(fields)

        def attempt(wait: float) -> list[Batch]:
            return self._blocking.sample_episodes(
                n, beta=beta, replace=replace, normalize=normalize, fields=fields, timeout=wait
            )

        return await self._wait("draw", attempt, lambda: ("episodes", n, replace), timeout)

    @documented_as(Buffer.episodes)
    def episodes(self, *, fields: FieldNames | None = None) -> AsyncIterator[Batch]:
        """The pass starts with its first episode, or when you await the iterator itself."""
        fields = _reusable(fields)
        return AsyncPass(lambda: self._blocking.episodes(fields=fields), self._client)

    @documented_as(Buffer.epoch)
    def epoch(
        self,
        n: int,
        last: Literal["short", "merge", "drop"] = "short",
        *,
        fields: FieldNames | None = None,
        **options: Unpack[ShapeOptions],
    ) -> AsyncIterator[Batch]:
        """The pass starts with its first batch, or when you await the iterator itself."""
        buffer, fields, shape = self._blocking, _reusable(fields), _each_reusable(options)
        return AsyncPass(lambda: buffer.epoch(n, last, fields=fields, **shape), self._client)

    @documented_as(Buffer.take)
    def take(
        self,
        n: int,
        *,
        lease: float = 60,
        missing: str | Path | None = None,
        partial: bool = False,
        fields: FieldNames | None = None,
        timeout: float | None = None,
    ) -> Taking:
        """Await it for an `AsyncBatch`, or write `async with queue.take(32) as batch:`."""
        buffer, fields = self._blocking, _reusable(fields)

        def attempt(wait: float) -> AsyncBatch:
            names, coding = buffer._field_names(fields), self._backend.frame_coding()
            request = take_request(n, lease, missing, partial, names, coding)
            batch = take_live(buffer, request, wait)
            batch.__class__ = AsyncBatch
            return cast(AsyncBatch, batch)

        return Taking(self._wait("draw", attempt, lambda: repr((n, missing, partial)), timeout))

    @documented_as(Buffer.take_step)
    async def take_step(
        self,
        step: int,
        n: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        balance: str | Path | None = None,
        max_tokens: int | None = None,
        fields: FieldNames | None = None,
        timeout: float | None = None,
    ) -> Batch:
        take = functools.partial(
            self._blocking.take_step,
            *(step, n),
            rank=rank,
            world_size=world_size,
            balance=balance,
            max_tokens=max_tokens,
            fields=_reusable(fields),
        )
        return await self._wait("draw", lambda wait: take(timeout=wait), lambda: step, timeout)

    @documented_as(Buffer.copy_to)
    async def copy_to(
        self, client: Any, name: str | None = None, **options: Unpack[CopyOptions]
    ) -> "AsyncBuffer":
        """Here `client` is an `AsyncClient`."""
        if not isinstance(target := getattr(client, "_blocking", None), LoopClient):
            raise InvalidRequestError(
                f"copy_to(client) got {show(client)}, but needs an AsyncClient"
            )
        return AsyncBuffer(await self._run(lambda: self._blocking.copy_to(target, name, **options)))

    commit_step = twin(Buffer.commit_step)
    dropped = twin(Buffer.dropped)
    update_priorities = twin(Buffer.update_priorities)
    ids = twin(Buffer.ids)
    get = twin(Buffer.get)
    update = twin(Buffer.update)
    delete = twin(Buffer.delete)
    clear = twin(Buffer.clear)
    replace_shard = twin(Buffer.replace_shard)
    info = twin(Buffer.info)
    configure = twin(Buffer.configure)
    add_field = twin(Buffer.add_field)
    snapshot = twin(Buffer.snapshot)
    delete_snapshot = twin(Buffer.delete_snapshot)
    snapshots = twin(Buffer.snapshots)
    restore = twin(Buffer.restore)


def _reusable(names: Any) -> Any:
    """A call may be attempted more than once, and a generator would then give no names."""
    return list(names) if isinstance(names, Iterator) else names


def _each_reusable(options: _Options) -> _Options:
    return cast(_Options, {name: _reusable(value) for name, value in options.items()})

"""Leased batches, and draws that lease their rows so that a cancellation can give them back."""

import os
import time
from asyncio import CancelledError
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn, Self, cast

from msgspec.structs import asdict, replace

from .._backends.base import BufferBackend
from .._batch.batch import Batch, _own_lease, batch_of
from .._buffer import Buffer
from .._leasing.lease import Lease, take
from .._sampling.options import Sampling
from ..protocol import commands, messages, rollouts
from ..protocol.errors import ConflictError, InvalidRequestError
from .greenlets import run
from .loop_client import LoopClient
from .twins import documented_as

# How often a call takes again, if its leases keep running out.
_TAKES = 3


class AsyncBatch(Batch):
    """A `Batch` from `AsyncBuffer.take`, whose `ack` and `release` are coroutines.

    An `async with` block acks at its end, or releases if an exception or a cancellation ends it. A
    thread renews the lease, so it lasts even while the event loop is blocked.
    """

    __slots__ = ()

    def _parts(self) -> tuple[Lease, LoopClient]:
        lease = cast(Lease, _own_lease(self))
        return lease, cast(LoopClient, cast(Buffer, lease._buffer)._client)

    @documented_as(Batch.ack)
    async def ack(self) -> None:  # type: ignore[override]
        lease, client = self._parts()
        await client.admission.plain(lease.ack)

    @documented_as(Batch.release)
    async def release(self) -> None:  # type: ignore[override]
        lease, client = self._parts()
        try:
            await client.admission.plain(lease.release)
        except CancelledError:
            lease.release_later()
            raise

    def __enter__(self) -> NoReturn:
        raise TypeError("a batch from an AsyncClient needs `async with`, not `with`")

    async def __aenter__(self) -> Self:
        _own_lease(self)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        lease, client = self._parts()
        if error is not None:
            await run(lambda: lease.leave(error))
            return
        try:
            await client.admission.plain(lambda: lease.leave(None))
        except CancelledError:
            # The block has run to its end, so its work must not be done again.
            client.ack_later(lease)
            raise


class Taking(Coroutine[Any, Any, AsyncBatch]):
    """The coroutine of a take, which can also open an `async with` block without an `await`."""

    def __init__(self, taking: Coroutine[Any, Any, AsyncBatch]) -> None:
        self._taking = taking

    def send(self, value: Any) -> Any:
        return self._taking.send(value)

    def throw(self, *error: Any) -> Any:
        return self._taking.throw(*error)

    def close(self) -> None:
        self._taking.close()

    def __await__(self) -> Generator[Any, None, AsyncBatch]:
        return self._taking.__await__()

    async def __aenter__(self) -> AsyncBatch:
        self._batch = await self._taking
        return self._batch

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._batch.__aexit__(kind, error, traceback)


class _ExpiredError(Exception):
    """The lease ran out before its reply was read."""


def take_live(
    buffer: Buffer,
    request: rollouts.Take,
    wait: float,
    to_batch: Callable[[messages.Rows], Batch] = batch_of,
) -> Batch:
    """A reply may lie unread while the loop is blocked, and until it is read nothing renews it."""
    started = time.monotonic()

    def checked(rows: messages.Rows) -> Batch:
        if time.monotonic() - started > request.lease / 2:
            assert rows.lease is not None
            if buffer._backend.call(commands.RENEW, rollouts.Renew([rows.lease])).ended:
                raise _ExpiredError
        return to_batch(rows)

    left = wait
    for _ in range(_TAKES):
        try:
            return take(buffer, replace(request, name=os.urandom(12).hex()), left, checked)
        except _ExpiredError:
            left = max(started + wait - time.monotonic(), 0)
    raise ConflictError(
        f"{_TAKES} leases of {request.lease:g} s from {buffer.name!r} ran out before the event "
        "loop could read their rows: give a longer lease, or block the loop for less time"
    )


def leases_draws(backend: BufferBackend) -> bool:
    """Whether samples remove items, on a server that is recent enough to lease them first."""
    return backend.consumes and "max_deliveries" in (backend.config or ())


def draw(buffer: Buffer, sampling: Sampling, wait: float) -> Batch:
    """A sample. Nothing may be awaited between this and giving the batch to the caller."""
    client = cast(LoopClient, buffer._client)
    if not leases_draws(buffer._backend):
        return _draw_directly(sampling, wait)
    request = rollouts.Take(**asdict(sampling.request), as_sample=True)
    try:
        batch = take_live(buffer, request, wait, sampling.batch)
    except InvalidRequestError:
        # The name may belong to a buffer of another kind by now.
        buffer._backend.info()
        if leases_draws(buffer._backend):
            raise
        return _draw_directly(sampling, wait)
    lease, batch._lease = cast(Lease, batch._lease), None
    client.ack_later(lease)
    return batch


def _draw_directly(sampling: Sampling, wait: float) -> Batch:
    try:
        return sampling.draw(wait)
    except CancelledError:
        if (backend := sampling.backend).consumes:
            backend.context.warn_once(
                f"a sample from {backend.name!r} was cancelled, but its server is too old to take "
                "rows back: any that it sent go to this client's next sample of the same kind, "
                "and are lost if none follows; upgrade the server"
            )
        raise

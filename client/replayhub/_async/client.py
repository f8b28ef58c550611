"""The asynchronous connection to a server."""

import functools
from collections.abc import Callable, Sequence
from typing import Self, TypeVar, Unpack, overload

from .._client import Client
from .._options import BufferOptions
from .._pickled_names import pickle_by_name
from .._results import Published
from .._transport.origin import Verify
from ..protocol.errors import BufferNotFoundError, ServerUnavailableError, WaitTimeoutError
from ..protocol.options import Kind
from .admission import WaitingCall
from .buffer import AsyncBuffer
from .greenlets import run
from .leases import AsyncBatch
from .loop_client import LoopClient
from .twins import documented_as, exit_arguments, twin, with_arguments_of

_Result = TypeVar("_Result")


@with_arguments_of(Client)
class AsyncClient:
    """A `Client` for asyncio programs. Its calls, and those of its buffers, are coroutines.

    ```python
    async with replayhub.AsyncClient(url) as client:
        queue = await client.buffer("rollouts")
        await asyncio.gather(*(queue.add(item) for item in items))
    ```

    Any number of tasks may share one client. A cancelled draw consumes nothing, and a cancelled
    store took effect whole or not at all. The client can be pickled, and used in any event loop. At
    the end of an `async with` block, it calls `close`. Its errors are those that `Client` lists.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        timeout: float = 60,
        verify: Verify = True,
    ) -> None:
        self._blocking = LoopClient(url, token=token, timeout=timeout, verify=verify)

    @property
    @documented_as(Client.url)
    def url(self) -> str:
        return self._blocking.url

    def __repr__(self) -> str:
        return f"<AsyncClient of {self.url}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await run(lambda: self._blocking.__exit__(*exit_arguments(error)))

    @documented_as(Client.close)
    async def close(self) -> None:
        await run(self._blocking.close)

    async def _run(self, call: Callable[[], _Result]) -> _Result:
        return await self._blocking.admission.plain(self._blocking.in_order(call))

    buffers = twin(Client.buffers)
    delete_buffer = twin(Client.delete_buffer)
    publish = twin(Client.publish)

    @documented_as(Client.create_buffer)
    async def create_buffer(
        self,
        name: str,
        *,
        kind: Kind | None = None,
        capacity: int,
        exist_ok: bool = False,
        **options: Unpack[BufferOptions],
    ) -> AsyncBuffer:
        create = functools.partial(self._blocking.create_buffer, name, kind=kind, **options)
        return AsyncBuffer(await self._run(lambda: create(capacity=capacity, exist_ok=exist_ok)))

    @documented_as(Client.buffer)
    async def buffer(self, name: str, timeout: float | None = None) -> AsyncBuffer:
        client = self._blocking
        find = functools.partial(client.buffer, name)
        call = WaitingCall(
            "other", find, lambda: name, not_yet=(BufferNotFoundError, ServerUnavailableError)
        )
        wait = client._context.resolve_timeout(timeout)
        return AsyncBuffer(await client.admission.waiting(call, wait))

    @overload
    async def fetch(self, name: str, *, newer_than: int = 0, timeout: None = None) -> Published: ...

    @overload
    async def fetch(
        self, name: str, *, newer_than: int = 0, timeout: float
    ) -> Published | None: ...

    @documented_as(Client.fetch)
    async def fetch(
        self, name: str, *, newer_than: int = 0, timeout: float | None = None
    ) -> Published | None:
        client = self._blocking
        fetch = functools.partial(client._fetch, name, newer_than)
        wait = client._context.resolve_timeout(timeout)
        try:
            call = WaitingCall("other", fetch, lambda: (name, newer_than))
            return await client.admission.waiting(call, wait)
        except WaitTimeoutError:
            if wait == 0:
                return None
            raise


for _class in (AsyncClient, AsyncBuffer, AsyncBatch, LoopClient):
    pickle_by_name(_class)

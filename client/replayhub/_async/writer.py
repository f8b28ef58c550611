"""The background writer, for asyncio programs."""

from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar

from .._writing.writer import Writer
from .greenlets import run
from .loop_client import LoopClient
from .twins import exit_arguments, twin
from .waiting import LoopLock

_Result = TypeVar("_Result")


class AsyncWriter:
    """A `Writer` whose calls are coroutines. Get one from `AsyncBuffer.writer`.

    ```python
    async with buffer.writer() as writer:
        await writer.add({"obs": obs, "action": action, "reward": reward, "done": done})
    ```

    A thread sends the steps, so they leave even while the event loop is blocked. Steps are taken in
    the order in which their calls start. A cancelled `add` or `extend` has not taken its steps. If
    a task is cancelled in an `async with` block, the writer gets one second to send what it holds.
    """

    def __init__(self, blocking: Writer, client: LoopClient) -> None:
        self._blocking, self._client = blocking, client
        self._lock = LoopLock()

    async def _run(self, call: Callable[[], _Result]) -> _Result:
        """One call at a time, or a step could pass one that waits, and be linked before it."""
        async with self._lock():
            return await self._client.admission.direct(call)

    async def _run_at_once(self, call: Callable[[], _Result]) -> _Result:
        """These have a timeout of their own, which must hold while an `add` waits for room."""
        return await self._client.admission.direct(self._client.in_order(call))

    add = twin(Writer.add)
    extend = twin(Writer.extend)
    end_episode = twin(Writer.end_episode)
    flush = twin(Writer.flush, "_run_at_once")
    close = twin(Writer.close, "_run_at_once")

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await run(lambda: self._blocking.__exit__(*exit_arguments(error)))

    def __reduce__(self) -> Any:
        raise TypeError("AsyncWriter cannot be pickled: pass its buffer, and call writer() there")

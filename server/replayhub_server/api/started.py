"""Lets a task take over a coroutine that has begun to run. From Python 3.12 on, asyncio can."""

from collections.abc import Coroutine, Generator
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


class Started(Generic[_Result]):
    """Await it to get the result of `coroutine`, whose first `send` has returned `awaited`."""

    def __init__(self, coroutine: Coroutine[Any, None, _Result], awaited: object) -> None:
        self._coroutine, self._awaited = coroutine, [awaited]

    def __await__(self) -> Generator[Any, None, _Result]:
        return self  # type: ignore[return-value]

    def __next__(self) -> object:
        return self._awaited.pop() if self._awaited else self._coroutine.send(None)

    def throw(self, *error: Any) -> object:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

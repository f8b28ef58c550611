"""Gives an asynchronous call the signature and the documentation of its blocking twin."""

import inspect
import re
from asyncio import CancelledError
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

# They show the blocking call.
_EXAMPLES = re.compile(r"```.*?```\n+", re.DOTALL)


def documented_as(blocking: object) -> Callable[[_Function], _Function]:
    """The function's own docstring, if it has one, says what differs. It follows the summary."""

    def decorate(function: _Function) -> _Function:
        summary, _, rest = _EXAMPLES.sub("", inspect.getdoc(blocking) or "").partition("\n\n")
        function.__doc__ = "\n\n".join(filter(None, [summary, inspect.getdoc(function), rest]))
        return function

    return decorate


def with_arguments_of(blocking: type) -> Callable[[_Function], _Function]:
    """For a class: its docstring goes on with that of `blocking`, from the arguments on."""

    def decorate(cls: _Function) -> _Function:
        _, *rest = (inspect.getdoc(blocking) or "").partition("\n\nArgs:")
        cls.__doc__ = "".join([inspect.getdoc(cls) or "", *rest])
        return cls

    return decorate


def twin(
    blocking: Callable[Concatenate[Any, _Arguments], _Result], runner: str = "_run"
) -> Callable[Concatenate[Any, _Arguments], Coroutine[Any, Any, _Result]]:
    """A method that gives the call of its object's `_blocking` to the method `runner`."""

    async def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
        return await getattr(self, runner)(lambda: blocking(self._blocking, *arguments, **options))

    method.__name__, method.__qualname__ = blocking.__name__, f"Async{blocking.__qualname__}"
    method.__annotations__ = blocking.__annotations__
    vars(method)["__signature__"] = inspect.signature(blocking)
    return documented_as(blocking)(method)


def exit_arguments(error: BaseException | None) -> tuple[Any, BaseException | None, Any]:
    """For a blocking `__exit__`. As after Ctrl-C, it must not hold up a cancelled task for long."""
    return None, KeyboardInterrupt() if isinstance(error, CancelledError) else error, None

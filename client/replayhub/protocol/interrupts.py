"""Tells an interrupt, which is an exception from a signal handler, from the errors that we catch.

Python runs a handler wherever the main thread happens to be, and the handler may raise any class.
A `TimeoutError` from an alarm must not pass for a socket's, so only the traceback can tell.
"""

import signal
import sys
from inspect import CO_VARARGS
from types import FrameType
from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


def unless_interrupt(*classes: type[_Error]) -> tuple[type[_Error], ...]:
    """For `except unless_interrupt(OSError):`, which lets a handler's `OSError` pass.

    Python evaluates that only once something has been raised, so it costs nothing until then.
    """
    error = sys.exception()
    return classes if isinstance(error, classes) and not is_interrupt(error) else ()


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal handler raised it, somewhere below the function that has caught it."""
    # Ctrl-C's usual handler is written in C, and leaves no frame.
    if isinstance(error, KeyboardInterrupt):
        return True
    entry = error.__traceback__
    while entry is not None and (entry := entry.tb_next) is not None:
        ours = str(entry.tb_frame.f_globals.get("__name__")).startswith("replayhub.")
        if not ours and _is_handler(entry.tb_frame):
            return True
    # A codec raises a copy of what was raised in it.
    cause = error.__cause__
    return (
        cause is not None
        and cause is not error
        and type(cause) is type(error)
        and is_interrupt(cause)
    )


def _is_handler(frame: FrameType) -> bool:
    """A handler may uninstall itself, or delete its arguments, so there are two signs of one."""
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & CO_VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if isinstance(rest, tuple) else ()
    return FrameType in map(type, arguments) or any(
        code is _code_of(signal.getsignal(number)) for number in range(1, signal.NSIG)
    )


def _code_of(handler: object) -> object:
    """That of a function, a method, a `partial` or a callable object."""
    function = getattr(handler, "func", handler)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)

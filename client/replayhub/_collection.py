"""Acting on an object's garbage collection, without losing an interrupt.

Python prints and drops whatever is raised in `__del__` or in a weak reference's callback, and so
in `weakref.finalize` and `WeakSet`. The callbacks here are written in C, where no handler runs.
"""

import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any, Generic, NoReturn, TypeVar

from .protocol.interrupts import is_interrupt

_Member = TypeVar("_Member")


class WeakMembers(Generic[_Member]):
    """A set that keeps no member alive. Any thread may change it while another iterates."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[_Member]] = set()

    def add(self, member: _Member) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def discard(self, member: _Member) -> None:
        self._references.discard(weakref.ref(member))

    def __iter__(self) -> Iterator[_Member]:
        members = [reference() for reference in self._references.copy()]
        return iter([member for member in members if member is not None])


_waiting: dict[weakref.ref[Any], Generator[None, None, None]] = {}


def when_collected(owner: object, action: Callable[[], object]) -> None:
    """Run `action`, which must not refer to `owner`, once that is collected, but not at exit.

    An owner can have one action.
    """
    waiting = _when_closed(action, sys.is_finalizing)
    next(waiting)
    _waiting[weakref.ref(owner, _waiting.pop)] = waiting


def _when_closed(
    action: Callable[[], object], is_exiting: Callable[[], bool]
) -> Generator[None, None, None]:
    """A generator, since closing one resumes inside its `try`. A function would start outside."""
    try:
        try:
            yield
        except GeneratorExit:
            if not is_exiting():
                action()
    except BaseException as error:
        if not is_interrupt(error) or (caller := sys._getframe().f_back) is None:
            raise
        _raise_in(caller, error)


def _raise_in(frame: FrameType, error: BaseException) -> None:
    """At the frame's next line. Only a trace function can do that, and raising uninstalls it."""

    def trace(frame: FrameType, event: str, argument: object) -> NoReturn:
        raise error

    frame.f_trace = trace
    sys.settrace(lambda frame, event, argument: None)

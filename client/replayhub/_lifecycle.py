"""Hooks for the two moments that a library does not control: fork and exit."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from ._collection import WeakMembers
from .protocol.errors import ReplayHubError, ServerUnavailableError, WaitTimeoutError
from .protocol.interrupts import is_interrupt, unless_interrupt

log = logging.getLogger("replayhub")

QUICK_CLOSE_SECONDS = 1.0


class _ForkAware(Protocol):
    def after_fork(self) -> None: ...


class Flushable(Protocol):
    """The part of a writer or an iterator that holds what is not sent yet."""

    def finish(self, timeout: float | None = None) -> None:
        """Send what is held, and close. A `timeout` of None is the client's."""


class _Closable(Protocol):
    def close(self) -> None: ...


def closing_timeout(error: BaseException | None) -> float | None:
    """How long to go on sending on the way out. None is the client's timeout."""
    quick = isinstance(error, KeyboardInterrupt | ServerUnavailableError | WaitTimeoutError)
    return QUICK_CLOSE_SECONDS if quick else None


def finish_quietly(flushable: Flushable, timeout: float | None = None) -> None:
    """For where nobody could catch an error, or where another is on its way out."""
    try:
        flushable.finish(timeout)
    except unless_interrupt(ReplayHubError) as error:
        log.error("%s", error)


def run_each(steps: Iterable[Callable[[], object]]) -> None:
    """Run every step, whatever the others raise. An interrupt wins over the first error."""
    failure: BaseException | None = None
    try:
        for step in steps:
            try:
                step()
            except BaseException as error:
                if failure is None or is_interrupt(error):
                    failure = error
        if failure is not None:
            raise failure
    finally:
        # It would make a cycle with this frame.
        del failure


_fork_aware: WeakMembers[_ForkAware] = WeakMembers()


def on_fork(state: _ForkAware) -> None:
    """Call `state.after_fork()` in every forked child, for as long as `state` lives."""
    _fork_aware.add(state)


def _after_fork() -> None:
    for state in list(_fork_aware):
        state.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Exit:
    """Flushes writers and iterators once every thread that could still use them has ended."""

    def __init__(self) -> None:
        self.after_fork()
        on_fork(self)
        atexit.register(self._flush)

    def after_fork(self) -> None:
        # By their server's URL.
        self._flushables: dict[str, WeakMembers[Flushable]] = {}
        self._closables: WeakMembers[_Closable] = WeakMembers()
        self._lock = threading.Lock()
        self._hooked = self._flushed = False
        self._watcher: threading.Thread | None = None
        self._afterwards: list[Callable[[], None]] = []

    def flushables_of(self, url: str) -> list[Flushable]:
        return list(self._flushables.get(url, ()))

    def add(self, flushable: Flushable, url: str) -> None:
        self._flushables.setdefault(url, WeakMembers()).add(flushable)
        if self._flushed:
            log.warning("this process is exiting: what it writes now is sent only by close()")
        self._hook()

    def close_later(self, closable: _Closable) -> None:
        """Close it after the flush, if it still lives."""
        self._closables.add(closable)
        self._hook()

    def _hook(self) -> None:
        multiprocessing = sys.modules.get("multiprocessing")
        if not self._hooked and multiprocessing and multiprocessing.parent_process():
            from multiprocessing import util

            self._hooked = True
            util.Finalize(None, self._child_exits, exitpriority=10)
            if util.is_exiting():
                self._child_exits()

    def _child_exits(self) -> None:
        """multiprocessing's children skip atexit, and run its finalizers before threads end."""
        busy = _other_threads() or threading.current_thread() is not threading.main_thread()
        with self._lock:
            if self._watcher is None and busy:
                self._watcher = threading.Thread(
                    target=self._watch, name="replayhub exit", daemon=False
                )
                self._watcher.start()
        if self._watcher is None:
            self._flush()

    def _watch(self) -> None:
        while others := _other_threads():
            others[0].join()
        self._flush()
        for action in self._afterwards:
            action()

    def _flush(self) -> None:
        # Set when an exception ends the program, and by any error at an interactive prompt.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        for url in list(self._flushables):
            for flushable in self._flushables[url]:
                finish_quietly(flushable, closing_timeout(uncaught))
        for closable in self._closables:
            closable.close()
        self._flushed = True

    def after_flush(self, action: Callable[[], None]) -> None:
        if self._watcher is not None and self._watcher.is_alive():
            self._afterwards.append(action)
        else:
            self._flush()
            action()


def _other_threads() -> list[threading.Thread]:
    others = (
        thread for thread in threading.enumerate() if thread is not threading.current_thread()
    )
    return [thread for thread in others if thread.is_alive() and not thread.daemon]


_exit = _Exit()
flush_at_exit = _exit.add
close_at_exit = _exit.close_later
flushables_of = _exit.flushables_of
after_flush = _exit.after_flush


def last_at_exit(action: Callable[[], None]) -> Callable[[], object]:
    """Run `action` after the flush, once child processes are joined. Returns how to cancel it."""
    from multiprocessing.util import Finalize

    return Finalize(None, _exit.after_flush, (action,), exitpriority=-1).cancel

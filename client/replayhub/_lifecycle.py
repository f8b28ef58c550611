"""Hooks for the two moments that a library does not control: fork and exit."""

import os
import weakref
from collections.abc import Callable
from typing import Protocol

# Higher goes first. Negative ones run once the process's children have been joined.
FLUSH, STOP_SERVER = 20, -20


class _ForkAware(Protocol):
    def after_fork(self) -> None: ...


class ExitHook(Protocol):
    def cancel(self) -> None: ...


_fork_aware: "weakref.WeakSet[_ForkAware]" = weakref.WeakSet()


def on_fork(state: _ForkAware) -> None:
    """Call `state.after_fork()` in every forked child, for as long as `state` lives."""
    _fork_aware.add(state)


def _after_fork() -> None:
    for state in list(_fork_aware):
        state.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def at_exit(action: Callable[[], object], order: int, *, or_with: object = None) -> ExitHook:
    """Run `action` once when this process exits, or earlier if `or_with` is collected.

    Not `atexit`, which multiprocessing's children skip.
    """
    from multiprocessing.util import Finalize

    return Finalize(or_with, action, exitpriority=order)

"""Starts the peers that run in processes of their own, unless they are left out."""

import contextlib
import traceback
from typing import TypeVar

from common import say
from options import OPTIONS

T = TypeVar("T")


def start(
    stack: contextlib.ExitStack, name: str, peer: contextlib.AbstractContextManager[T]
) -> T | None:
    """If it cannot start, the others are measured first, and leaving `stack` then raises."""
    if name.lower() in OPTIONS.without:
        return None
    say(f"starting {name}")
    try:
        return stack.enter_context(peer)
    except Exception:
        traceback.print_exc()
        say(f"leaving out {name}, which did not start")

    def fail() -> None:
        raise RuntimeError(f"{name} did not start")

    stack.callback(fail)
    return None

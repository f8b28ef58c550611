"""Starts the peers that run in processes of their own, and finds their best settings."""

import contextlib
import statistics
import traceback
from collections.abc import Callable
from typing import TypeVar

from machinery.common import say
from machinery.options import OPTIONS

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


def best(name: str, rate: Callable[[T], float], settings: dict[str, T]) -> T:
    """A short trial of settings that are so close that the winner depends on the machine."""
    trials = [{words: rate(one) for words, one in settings.items()} for _ in range(3)]
    medians = {words: statistics.median(trial[words] for trial in trials) for words in settings}
    ranked = sorted(medians, key=medians.get, reverse=True)
    say(f"{name}, best first: " + "; ".join(f"{words} ({medians[words]:,.0f})" for words in ranked))
    return settings[ranked[0]]

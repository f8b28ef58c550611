"""Values that change with the learner's step."""

import functools
from collections.abc import Callable

from .protocol.errors import InvalidRequestError, show


def linear(start: float, end: float, steps: float) -> Callable[[int], float]:
    """A function of the step that goes from `start` at 0 to `end` at `steps`, and stays there."""
    if not steps > 0:
        raise InvalidRequestError(f"steps is {show(steps)}, but must be above 0")
    # A partial, unlike a closure, can be pickled for another process.
    return functools.partial(_interpolate, float(start), float(end), float(steps))


def _interpolate(start: float, end: float, steps: float, step: int) -> float:
    return end if step >= steps else start + (end - start) * max(step, 0) / steps

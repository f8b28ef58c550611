"""Values that change with the learner's step."""

from collections.abc import Callable
from dataclasses import astuple, dataclass

from ..protocol.errors import InvalidRequestError, show


def linear(start: float, end: float, steps: float) -> Callable[[int], float]:
    """A function of the step that goes from `start` at 0 to `end` at `steps`, and stays there."""
    if not steps > 0:
        raise InvalidRequestError(f"steps is {show(steps)}, but must be above 0")
    return _Linear(float(start), float(end), float(steps))


@dataclass(frozen=True)
class _Linear:
    start: float
    end: float
    steps: float

    def __call__(self, step: int) -> float:
        if step >= self.steps:
            return self.end
        return self.start + (self.end - self.start) * max(step, 0) / self.steps

    def __reduce__(self) -> tuple[object, ...]:
        # By its public name, since a checkpoint may keep it.
        return linear, astuple(self)

"""Values that change with the learner's step."""

from collections.abc import Callable
from dataclasses import astuple, dataclass

from ..protocol.errors import InvalidRequestError, show


def linear(start: float, end: float, steps: float) -> Callable[[int], float]:
    """Make a schedule that changes at a steady rate, for the `beta` of `Buffer.batches`.

    Args:
        start: The value at step 0.
        end: The value at step `steps`, and at every later step.
        steps: How many steps the change takes.

    Returns:
        A function from the step's number to the value. It can be pickled.

    Raises:
        InvalidRequestError: `steps` is not above 0.
    """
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

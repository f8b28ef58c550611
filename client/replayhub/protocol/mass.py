"""How a priority becomes a mass. Writers check by the same rule as the server."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .errors import InvalidRequestError
from .interrupts import unless_interrupt

# Low enough that the masses of the largest buffer still have a finite sum.
MAX_MASS = 1e290
# Up to this, a priority has a legal mass under any alpha below 9.
USUAL_PRIORITY = 1e30
# The logarithm of the largest weight, which is about the largest float32.
LOG_MAX_WEIGHT = 88.72


@dataclass(frozen=True)
class MassRule:
    alpha: float
    epsilon: float
    max_priority: float | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "MassRule":
        return cls(config["alpha"], config["epsilon"], config["max_priority"])

    def check(self, priority: float) -> None:
        capped = priority if self.max_priority is None else min(priority, self.max_priority)
        try:
            fits = (capped + self.epsilon) ** self.alpha <= MAX_MASS
        except unless_interrupt(OverflowError):
            fits = False
        if not fits:
            raise InvalidRequestError(
                f"priority {priority:g} is too large: with alpha={self.alpha:g} and "
                f"epsilon={self.epsilon:g} its mass is above {MAX_MASS:g}; "
                "scale the priorities down or set max_priority"
            )

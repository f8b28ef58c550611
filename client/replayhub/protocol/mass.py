"""How a priority becomes a mass. Writers check by the same rule as the server."""

from dataclasses import dataclass

from .errors import InvalidRequestError

# Low enough that the masses of the largest buffer still have a finite sum.
MAX_MASS = 1e290


@dataclass(frozen=True)
class MassRule:
    alpha: float
    epsilon: float
    max_priority: float | None

    def check(self, priority: float) -> None:
        capped = priority if self.max_priority is None else min(priority, self.max_priority)
        try:
            fits = (capped + self.epsilon) ** self.alpha <= MAX_MASS
        except OverflowError:
            fits = False
        if not fits:
            raise InvalidRequestError(
                f"priority {priority:g} is too large: with alpha={self.alpha:g} and "
                f"epsilon={self.epsilon:g} its mass is above {MAX_MASS:g}; "
                "scale the priorities down or set max_priority"
            )

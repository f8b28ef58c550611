"""The leases and the steps that hold a buffer's items."""

import math

from ..change import Lease, RolloutChange, Step
from . import clock


class Holds:
    """They name items by id, so they outlast an item that is evicted or deleted meanwhile."""

    def __init__(self) -> None:
        self.leases: dict[str, Lease] = {}
        self.steps: dict[int, Step] = {}
        self.committed: int | None = None
        self.leased_items = self.step_items = 0
        # No lease runs out before this.
        self.next_deadline = math.inf

    def apply(self, change: RolloutChange) -> list[Lease | Step]:
        """Returns those that it ends."""
        ended: list[Lease | Step] = []
        for name in change.ended:
            ended.append(lease := self.leases.pop(name))
            self.leased_items -= len(lease.rows.ids)
        if change.committed is not None:
            self.committed = change.committed
            for number in [number for number in self.steps if number <= change.committed]:
                ended.append(step := self.steps.pop(number))
                self.step_items -= len(step.rows.ids)
        for lease in change.leases:
            self.leases[lease.name] = lease
            self.leased_items += len(lease.rows.ids)
            self.renew(lease.name)
            self.next_deadline = min(self.next_deadline, lease.deadline)
        for step in change.steps:
            self.steps[step.number] = step
            self.step_items += len(step.rows.ids)
        return ended

    def all(self) -> list[Lease | Step]:
        return [*self.leases.values(), *self.steps.values()]

    def renew(self, name: str) -> bool:
        """Whether the lease lasts. This may be called while a thread works on the buffer."""
        if (lease := self.leases.get(name)) is not None:
            lease.deadline = clock.now() + lease.seconds
        return lease is not None

    def expired(self) -> list[Lease]:
        self.next_deadline = min((one.deadline for one in self.leases.values()), default=math.inf)
        now = clock.now()
        return [lease for lease in self.leases.values() if lease.deadline <= now]

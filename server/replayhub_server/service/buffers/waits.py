"""Who waits at a buffer, why and for how long."""

import re

from ...monitoring.activity import clock
from ...monitoring.words import duration
from ..waiting import WaitQueue
from .buffer_service import BufferService


def who_waits(service: BufferService) -> list[str]:
    """One lower-case clause for each kind of waiter."""
    return [
        _who_waits(queue, *words)
        for queue, *words in (
            (service.samples, "learner", "a batch"),
            (service.shard_waits, "learner", "a batch"),
            (service.steps, "learner", "a step"),
            (service.late, "worker", "items to fill in"),
            (service.stores, "writer", "room"),
            (service.shard_stores, "writer", "room"),
        )
        if queue.waiters
    ]


def _who_waits(queue: WaitQueue, role: str, what: str) -> str:
    first = queue.waiters[0]
    waited = clock() - first.since + (first.blocked.waited_before if first.blocked else 0)
    reason = re.sub(r"^it\b", "the buffer", queue.reason(first))
    senders = {waiter.sender for waiter in queue.waiters}
    who = (
        f"the {role} at {first.sender} has" if len(senders) == 1 else f"{len(senders)} {role}s have"
    )
    most = "" if len(senders) == 1 else "up to "
    return f"{who} waited {most}{duration(waited)} for {what}, as {reason}"

"""The waits that have ended lately, since one wait of a caller may take many requests."""

import math
from typing import NamedTuple

from .context import Context

# A request that comes this soon after its sender's last one ended unserved goes on with that wait.
_RETRY_SECONDS = 2.0
# Waits shorter than the first add up to a share of the time, which fades over the second.
_SHORT_SECONDS, _FADING_SECONDS = 1.0, 2.0


class EndedWait(NamedTuple):
    sender: str
    since: float
    ended_at: float
    reason: str
    # As in `Context`.
    stored_after: int | None


class EndedWaits:
    """Those of one queue."""

    def __init__(self) -> None:
        # By sender, oldest first: the waits that a timeout or a lost connection has ended.
        self.unserved: dict[str, EndedWait] = {}
        self.last_short: EndedWait | None = None
        # How much of the time before that one's end had a short wait, from 0 to 1.
        self.short_share = 0.0

    def waited_before(self, context: Context, now: float) -> float:
        """The seconds since the start of the wait that this request goes on with, or 0."""
        earlier = self.unserved.get(context.sender)
        if earlier is None or now - earlier.ended_at > _RETRY_SECONDS:
            return 0
        # Another shard may have served it meanwhile, which only a store shows.
        if context.shard and (
            context.stored_after is None or context.stored_after != earlier.stored_after
        ):
            return 0
        return now - earlier.since

    def note(
        self, context: Context, since: float, now: float, reason: str, *, served: bool
    ) -> None:
        ended = EndedWait(context.sender, since, now, reason, context.stored_after)
        if not served:
            earliest = min(since, now - self.waited_before(context, now))
            self._note_unserved(ended._replace(since=earliest))
        if now - since < _SHORT_SECONDS:
            self._note_short(ended)

    def _note_unserved(self, ended: EndedWait) -> None:
        unserved = self.unserved
        unserved.pop(ended.sender, None)
        unserved[ended.sender] = ended
        while ended.ended_at - (oldest := next(iter(unserved.values()))).ended_at > _RETRY_SECONDS:
            del unserved[oldest.sender]

    def _note_short(self, ended: EndedWait) -> None:
        elapsed = ended.ended_at - (self.last_short.ended_at if self.last_short else -math.inf)
        # Time in which several waited counts once.
        waited = min(ended.ended_at - ended.since, elapsed)
        self.short_share *= math.exp(-elapsed / _FADING_SECONDS)
        self.short_share += 1 - math.exp(-waited / _FADING_SECONDS)
        self.last_short = ended

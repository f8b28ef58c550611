"""A shard's part in the limiter of the whole buffer, which `protocol/limiter.py` describes.

None of this is saved. Clients take their tickets again, and tell what they know.
"""

import time
from dataclasses import dataclass

from replayhub.protocol import limiter
from replayhub.protocol.limiter import ShardBalance, Side

from ....core.buffer import Buffer


@dataclass(slots=True)
class _Ticket:
    count: int
    ahead: int
    expires: float = 0
    # When its client was last answered: `ahead`, and the items done on its side and on the other.
    told: tuple[int, int, int] = (0, 0, 0)
    told_under: object = None


class _Line:
    def __init__(self) -> None:
        self.tickets: dict[str, _Ticket] = {}
        # The items of the calls that went ahead.
        self.done = 0

    def renew(self, name: str, count: int, now: float) -> _Ticket:
        for other in [key for key, ticket in self.tickets.items() if ticket.expires < now]:
            self.remove(other, used=False)
        if (ticket := self.tickets.get(name)) is None:
            ahead = sum(earlier.count for earlier in self.tickets.values())
            ticket = self.tickets[name] = _Ticket(count, ahead)
        ticket.expires = now + limiter.TICKET_SECONDS
        return ticket

    def remove(self, name: str, *, used: bool) -> None:
        if (gone := self.tickets.pop(name, None)) is not None:
            self.done += gone.count * used
            ahead = 0
            for ticket in self.tickets.values():
                ticket.ahead, ahead = ahead, ahead + ticket.count


class LimiterLines:
    """Only those of the first shard that answers are in use."""

    def __init__(self) -> None:
        self.stores, self.samples = _Line(), _Line()
        self._known: dict[int, ShardBalance] = {}
        self._used_at = 0.0

    def _sides(self, side: Side) -> tuple[_Line, _Line]:
        return (self.stores, self.samples) if side == "store" else (self.samples, self.stores)

    def join(self, request: limiter.JoinLine, buffer: Buffer, own: ShardBalance) -> limiter.Place:
        now, (line, other) = time.monotonic(), self._sides(request.side)
        ticket = line.renew(request.name, request.count, now)
        ticket.told, ticket.told_under = (ticket.ahead, line.done, other.done), buffer.config
        earlier = self._known.values() if now - self._used_at < limiter.KNOWN_SECONDS else ()
        known: dict[int, ShardBalance] = {}
        # Of several guesses the first stays, so that all clients reckon with the same.
        for one in (*earlier, *request.known):
            if one.is_like(own) and (one.number not in known or one.at > known[one.number].at):
                known[one.number] = one
        self._known, self._used_at = known, now
        return limiter.Place(ticket.ahead, own, list(known.values()))

    def leave(self, ticket: limiter.Ticket, *, used: bool) -> None:
        self._sides(ticket.side)[0].remove(ticket.name, used=used)

    def is_first(self, ticket: limiter.Ticket) -> bool:
        return next(iter(self._sides(ticket.side)[0].tickets), None) == ticket.name

    def may_have_changed(self, request: limiter.JoinLine, buffer: Buffer) -> bool:
        """Whether the client should read the balances again. Only they tell for sure."""
        line, other = self._sides(request.side)
        ticket = line.tickets.get(request.name)
        if ticket is None or ticket.told_under is not buffer.config:
            return True
        ahead, done, done_by_other = ticket.told
        # The calls that were ahead may have counted twice: in the line, and in a balance.
        if ahead and not ticket.ahead:
            return True
        withdrawn, gained = ahead + done - ticket.ahead - line.done, other.done - done_by_other
        stores, samples = (withdrawn, gained) if line is self.stores else (gained, withdrawn)
        return (buffer.config.samples_per_insert or 0) * stores + samples >= request.excess


class OwnBalance:
    """A crash takes this shard's balance back, but not the others'. Clients know where it was."""

    def __init__(self, boot: int) -> None:
        self._boot = boot
        self._loaded: ShardBalance | None = None
        # The time of the last run's balance that was taken over, and by how much it moved ours.
        self._corrected = 0.0, 0.0

    def read(self, buffer: Buffer, number: int) -> ShardBalance:
        rule, counters = buffer.limiter, buffer.counters
        return ShardBalance(
            *(number, self._boot, time.time(), rule.ratio, rule.tolerance, buffer.config.min_size),
            *(rule.balance(counters), buffer.size, counters.inserted, counters.sampled),
        )

    def correction(self, own: ShardBalance, last: ShardBalance | None) -> float:
        """What to add to the balance, given a client's last word of it."""
        loaded = self._loaded = self._loaded or own
        at, before = self._corrected
        if last is None or last.boot == own.boot or last.at <= at:
            return 0.0
        if not (last.is_like(loaded) and last.is_like(own)):
            return 0.0
        # With equal counters, it can have lost only a correction, such as a replaced shard's.
        taken_back = last.inserted + last.sampled >= loaded.inserted + loaded.sampled
        self._corrected = last.at, (total := last.balance - loaded.balance if taken_back else 0.0)
        return total - before

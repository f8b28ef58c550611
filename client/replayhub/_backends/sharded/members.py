"""The servers of a group: which of them answer, and how to ask several at once."""

import logging
import threading
import time
import weakref
from collections.abc import Iterable
from typing import TypeVar

from msgspec import Struct

from ..._lifecycle import on_fork
from ..._transport.channel import Channel, Request
from ..._transport.transport import Transport, decode
from ...protocol import messages
from ...protocol.errors import ReplayHubError, ServerUnavailableError, gave_up, reason_of

log = logging.getLogger("replayhub")
_Reply = TypeVar("_Reply", bound=Struct)

# The others can take over, so a member that says nothing is given up sooner than a lone server.
_SILENCE_SECONDS = 2.5
_PROBE_SECONDS = 0.2
_PROBE = Request("/healthz", method="GET", content_type=messages.JSON)


class Member:
    def __init__(self, transport: Transport) -> None:
        self.transport, self.url = transport, transport.link.address.url
        transport.link.longest_silence = _SILENCE_SECONDS
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        # While it is lost: why. A dict, whose setdefault is atomic, so that one thread warns.
        self._loss: dict[str, tuple[str]] = {}

    @property
    def lost(self) -> str | None:
        loss = self._loss.get("why")
        return loss[0] if loss else None

    def lose(self, error: ServerUnavailableError) -> None:
        """Nothing is sent to it until a thread has seen it answer again."""
        loss = (reason_of(error),)
        if self._loss.setdefault("why", loss) is loss and not self.transport.link.hopeless():
            log.warning(
                "lost a shard: %s; going on with the others until it is back, "
                "and dropping learners' updates of its items",
                *loss,
            )
            name = f"replayhub probe of {self.url}"
            threading.Thread(
                target=_probe, args=[weakref.ref(self)], name=name, daemon=True
            ).start()

    def answers(self) -> bool:
        try:
            self.transport.call(_PROBE, messages.Empty, patience=0)
        except ReplayHubError:
            return False
        if self._loss.pop("why", None):
            log.info("the shard at %s is back", self.url)
        return True

    def start(self, request: Request, *, once: bool = False) -> Channel:
        """With `once`, its fate matters: it must not be sent to another member unless known."""
        channel = self.transport.acquire()
        if once:
            channel.freshen()
        channel.start(request)
        return channel

    def finish(self, channel: Channel, kind: type[_Reply], patience: float | None = 0) -> _Reply:
        try:
            return decode(channel.finish(patience), kind, as_json=channel.speaks_json)
        except ServerUnavailableError as error:
            if not channel.aborted:
                self.lose(error)
            raise


def _probe(reference: "weakref.ref[Member]") -> None:
    while (member := reference()) is not None and member.lost and not member.answers():
        del member
        time.sleep(_PROBE_SECONDS)


def ask(
    calls: Iterable[tuple[Member, Request]], kind: type[_Reply], patience: float | None = 0
) -> list[_Reply | ReplayHubError]:
    """Send every request, then collect each one's reply or error."""
    started: list[tuple[Member, Channel]] = []
    try:
        started.extend((member, member.start(request)) for member, request in calls)
        outcomes: list[_Reply | ReplayHubError] = []
        for member, channel in started:
            try:
                outcomes.append(member.finish(channel, kind, patience))
            except ReplayHubError as error:
                # Through either it would refer to this frame, and keep the replies alive.
                error.__context__ = None
                outcomes.append(error.with_traceback(None))
        return outcomes
    finally:
        for member, channel in started:
            member.transport.release(channel)


def await_some(members: list[Member], patience: float | None = None) -> None:
    """Wait until one of them is not lost, by default for the client's timeout."""
    started = time.monotonic()
    while all(m.lost for m in members) and not any(m.answers() for m in members):
        if reason := members[0].transport.link.hopeless():
            raise ServerUnavailableError(reason)
        if (waited := time.monotonic() - started) >= members[0].transport.wait(patience):
            reasons = "; ".join(str(member.lost) for member in members)
            raise gave_up(reasons, waited)
        time.sleep(_PROBE_SECONDS)

"""The servers that hold shards: which of them answer, and how to call several at once."""

import logging
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from ..._lifecycle import on_fork
from ..._transport.address import Address
from ..._transport.channel import Channel
from ..._transport.requests import PreparedRequest, ReplyT, get_request
from ..._transport.retry import RetryPolicy
from ..._transport.transport import Transport
from ...protocol import messages
from ...protocol.errors import (
    AuthError,
    ReplayHubError,
    ServerUnavailableError,
    gave_up,
    reason_of,
    show,
)
from ...protocol.interrupts import unless_interrupt
from ..context import ClientContext

log = logging.getLogger("replayhub")

# The others can take over, so a silent server is given up sooner than a lone one would be.
_SILENCE_SECONDS = 2.5
_PROBE_SECONDS, _SLOW_PROBE_SECONDS = 0.2, 2.0
_PROBE = get_request("/healthz", messages.Empty)


class Server(ABC):
    """A server that holds shards."""

    context: ClientContext
    transport: Transport

    @property
    def url(self) -> str:
        return self.transport.url

    @property
    @abstractmethod
    def lost(self) -> str | None:
        """Why nothing is sent to it for now, if that is so."""

    @abstractmethod
    def answers(self) -> bool:
        """Ask it now. If so, it is no longer lost."""

    @abstractmethod
    def finish(self, channel: Channel, retry_timeout: float | None = 0) -> memoryview:
        """The reply's body. If none comes, the server is lost."""

    def prepare(self, request: PreparedRequest[Any], *, once: bool = False) -> Channel:
        """Set `once` for a request that must not run twice, here and on another server."""
        channel = self.transport.acquire()
        channel.prepare(request)
        if once:
            channel.close_if_ended()
        return channel

    def start(self, request: PreparedRequest[Any], *, once: bool = False) -> Channel:
        channel = self.prepare(request, once=once)
        channel.send()
        return channel


class ShardServer(Server):
    """One of a client's several servers. It is lost from when it fails until it answers again."""

    def __init__(self, context: ClientContext, address: Address) -> None:
        policy = RetryPolicy(address.url, context.timeout, context.why_gone, _SILENCE_SECONDS)
        self.context, self.transport = context, Transport(address, policy)
        self.probe_seconds = _PROBE_SECONDS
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
        if self._loss.setdefault("why", loss) is loss and not self.context.why_gone():
            try:
                name = f"replayhub probe of {self.url}"
                threading.Thread(
                    target=_probe, args=[weakref.ref(self)], name=name, daemon=True
                ).start()
            except BaseException:
                # Without that thread, it would stay lost for good.
                self._loss = {}
                raise
            log.warning(
                "lost a shard: %s; going on with the others until it is back, "
                "and dropping learners' updates of its items",
                *loss,
            )

    def answers(self) -> bool:
        try:
            self.transport.call(_PROBE, retry_timeout=0)
        except unless_interrupt(ReplayHubError):
            return False
        if self._loss.pop("why", None):
            log.info("the shard at %s is back", self.url)
        return True

    def finish(self, channel: Channel, retry_timeout: float | None = 0) -> memoryview:
        try:
            return channel.finish(retry_timeout)
        except unless_interrupt(ServerUnavailableError) as error:
            if not channel.aborted:
                self.lose(error)
            raise


def _probe(reference: "weakref.ref[ShardServer]") -> None:
    while (server := reference()) is not None and server.lost and not server.answers():
        pause = server.probe_seconds
        del server
        time.sleep(pause)


class ServerList:
    """A client's servers: those that it was given, and those that their shards have named."""

    def __init__(self, context: ClientContext, addresses: list[Address]) -> None:
        self.context, self._first = context, addresses[0]
        self._only_https = all(address.url.startswith("https:") for address in addresses)
        self.given = [ShardServer(context, address) for address in addresses]
        # For new buffers and published values. Others hold this list, so it changes in place.
        self.current = list(self.given)
        self._named: list[ShardServer] = []

    def all(self) -> list[ShardServer]:
        return [*self.given, *self._named]

    def normalize(self, url: object) -> str:
        return self._first.at(url).url

    def at(self, url: str, *, probe: bool = False) -> ShardServer:
        """It gets the token, so the url must come from the user or from the buffer's own shards.

        With `probe`, a server that counts as lost is asked at once whether it is back.
        """
        # If two threads add one at once, both go on with the first.
        while (server := next((s for s in self.all() if s.url == url), None)) is None:
            self._check_scheme(url := self.normalize(url))
            self._named.append(ShardServer(self.context, self._first.at(url)))
        if probe and server.lost:
            server.answers()
        return server

    def may_follow(self, url: str) -> bool:
        """A url file can come to name a plain HTTP server at any time."""
        return not self._only_https or url.startswith("https:")

    def _check_scheme(self, url: str) -> None:
        if not self.may_follow(url):
            raise AuthError(
                f"this client uses HTTPS, and will not send its token and items to a shard at "
                f"{show(url)}: give that server an https url, or list its url in Client"
            )

    def succeed(self, old: ShardServer | None, new: ShardServer) -> None:
        """`new` has taken over a shard from `old`."""
        if old is not None and old in self.current and all(s.url != new.url for s in self.current):
            place = self.current.index(old)
            self.current[place], self.context.urls[place] = new, new.url
            # Another buffer may still wait for it.
            old.probe_seconds, new.probe_seconds = _SLOW_PROBE_SECONDS, _PROBE_SECONDS

    def move(self, server: ShardServer, url: str) -> None:
        """Its data folder, and so each of its shards, is now served at `url`."""
        if server.url != url:
            self._check_scheme(url)
            server.transport.move_to(url)
            if server in self.current:
                self.context.urls[self.current.index(server)] = url
            server.answers()


def call_each(
    calls: Iterable[tuple[Server, PreparedRequest[ReplyT]]], retry_timeout: float | None = 0
) -> list[ReplyT | ReplayHubError]:
    """Send every request, then collect each one's reply or error."""
    started: list[tuple[Server, PreparedRequest[ReplyT], Channel]] = []
    try:
        started.extend((server, request, server.start(request)) for server, request in calls)
        outcomes: list[ReplyT | ReplayHubError] = []
        for server, request, channel in started:
            try:
                outcomes.append(request.decode_reply(server.finish(channel, retry_timeout)))
            except unless_interrupt(ReplayHubError) as error:
                # Through either it would refer to this frame, and keep the replies alive.
                error.__context__ = None
                outcomes.append(error.with_traceback(None))
        return outcomes
    finally:
        for server, _, channel in started:
            server.transport.release(channel)


def wait_for_any(servers: Sequence[Server], timeout: float | None = None) -> None:
    """Wait until one of them is not lost, by default for the client's timeout."""
    started, context = time.monotonic(), servers[0].context
    while all(s.lost for s in servers) and not any(s.answers() for s in servers):
        if reason := context.why_gone():
            raise ServerUnavailableError(reason)
        if (waited := time.monotonic() - started) >= context.resolve_timeout(timeout):
            raise gave_up("; ".join(str(server.lost) for server in servers), waited)
        context.waiting.sleep(_PROBE_SECONDS)

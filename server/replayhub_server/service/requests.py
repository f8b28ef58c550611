"""The requests in progress, by channel, and the bounds on those that wait."""

from replayhub.protocol.errors import ConflictError, ServerUnavailableError

from .allowance import Allowance
from .context import Context
from .errors import OverloadedError

MAX_WAITERS = 4096


def superseded() -> ServerUnavailableError:
    return ServerUnavailableError("a retry took this request's place")


class ActiveRequests:
    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self._by_channel: dict[str, Context] = {}
        allowance.kept.in_progress = self._by_channel
        self._waiting: set[Context] = set()
        self._closed = False

    def enter(self, context: Context) -> None:
        """A request may enter before its body is read, and again when it is run."""
        self._check_open()
        if (key := context.key) is None:
            return
        if context.superseded:
            raise superseded()
        earlier = self._by_channel.get(key.channel)
        if earlier is not None and earlier is not context and earlier.key is not None:
            if earlier.key.sequence > key.sequence:
                raise ConflictError(f"channel {key.channel!r} has gone on to a later request")
            earlier.superseded = True
            if earlier.cancel is not None:
                earlier.cancel(superseded())
        self._by_channel[key.channel] = context
        if self.allowance.kept.size:
            self.allowance.kept.acknowledge(key)

    def leave(self, context: Context) -> None:
        if context.key is not None and self._by_channel.get(context.key.channel) is context:
            del self._by_channel[context.key.channel]

    def progress(self, channel: str) -> str | None:
        context = self._by_channel.get(channel)
        return None if context is None else context.progress()

    def start_waiting(self, context: Context, *, for_job: bool = False) -> None:
        """A call that only needs a job is never refused for the crowd, which may wait for it."""
        self._check_open()
        if len(self._waiting) >= MAX_WAITERS and not for_job:
            raise OverloadedError(f"{MAX_WAITERS} requests are waiting already, which is the limit")
        allowance = self.allowance
        if context.held < context.request_bytes:
            if allowance.used - context.held + context.request_bytes > allowance.limit:
                raise OverloadedError("work in flight holds all that --max-in-flight allows")
            allowance.resize(context, context.request_bytes)
        self._waiting.add(context)
        allowance.advance()

    def stop_waiting(self, context: Context) -> None:
        self._waiting.discard(context)
        self.allowance.withdraw(context)

    def close(self) -> None:
        self._closed = True
        for context in {*self._waiting, *self._by_channel.values()}:
            if context.cancel is not None:
                context.cancel(ServerUnavailableError("the server is shutting down"))

    def _check_open(self) -> None:
        if self._closed:
            raise ServerUnavailableError("the server is shutting down")

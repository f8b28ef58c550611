"""Batches fetched ahead from one server."""

import time
from collections import deque

from msgspec import Struct
from msgspec.structs import replace

from ..._transport.channel import Channel
from ...protocol import commands, messages
from ...protocol.errors import ReplayHubError, ServerUnavailableError, WaitTimeoutError
from ..base import BufferBackend
from ..endpoint import BufferEndpoint
from ..pending_updates import AnyUpdate, PendingUpdates
from ..prefetcher import Drawn, Prefetcher, PrefetchOptions
from ..skeletons import KnownSkeletons


class _PendingRequest(Struct):
    channel: Channel
    # The number of the last update that it carries.
    last_update: int
    sent_at: float


class SinglePrefetcher(Prefetcher):
    def __init__(
        self,
        backend: BufferBackend,
        endpoint: BufferEndpoint,
        skeletons: KnownSkeletons,
        request: messages.Sample,
        options: PrefetchOptions,
    ) -> None:
        self._backend, self._endpoint, self._skeletons = backend, endpoint, skeletons
        self._consuming: bool | None = None
        super().__init__(backend.context, request, options)

    def after_fork(self) -> None:
        super().after_fork()
        self._pending: deque[_PendingRequest] = deque()
        self._updates = PendingUpdates(self._context, self._endpoint)

    def _next(self) -> Drawn:
        if self._consuming is None:
            self._consuming = self._backend.usable_info().traits().consumes
        # Consuming requests go one at a time, or a later one could take an earlier one's items.
        asked_at = time.monotonic()
        while len(self._pending) <= (0 if self._consuming else self._ahead):
            self._pending.append(self._send(self._step + len(self._pending)))
        while (body := self._receive(asked_at)) is None:
            self._pending.appendleft(self._send(self._step, time.monotonic() - asked_at))
        self._step += 1
        # Only when asked for: a consumed batch that is never used is lost for good.
        if self._consuming and self._options.prefetch:
            self._pending.append(self._send(self._step))
        if (batch := self._skeletons.read(body)) is not None:
            return batch
        rows = self._skeletons.decode(body)
        self._updates.note_reply(rows)
        return rows

    def _send(self, step: int, waited: float = 0) -> _PendingRequest:
        updates, last = self._updates.unacknowledged()
        message = replace(self._request, riders=updates)
        if self._options.schedule is not None:
            message.beta = self._options.schedule(step)
        request = self._endpoint.request(commands.SAMPLE, message, self._options.timeout)
        channel = self._endpoint.transport.acquire()
        channel.start(request, waited)
        return _PendingRequest(channel, last, time.monotonic())

    def _receive(self, asked_at: float) -> memoryview | None:
        """The oldest request's reply, or None if it failed for a reason that no longer holds."""
        oldest = self._pending[0]
        if self._closed:
            raise StopIteration
        try:
            body = oldest.channel.finish()
        except ServerUnavailableError:
            # It may have consumed items. It stays first, to be retried under the same number.
            raise
        except WaitTimeoutError:
            self._complete(oldest)
            if oldest.sent_at < asked_at:
                return None
            raise
        except ReplayHubError as error:
            self._drop_pending()
            if self._updates.note_error(error):
                raise
            return None
        self._complete(oldest)
        return body

    def _complete(self, oldest: _PendingRequest) -> None:
        self._pending.popleft()
        self._endpoint.transport.release(oldest.channel)
        self._updates.acknowledge(oldest.last_update)

    def _drop_pending(self) -> None:
        while self._pending:
            self._endpoint.transport.release(self._pending.popleft().channel)

    def _interrupt(self) -> None:
        for request in list(self._pending):
            request.channel.abort()

    def _add_update(self, update: AnyUpdate) -> bool:
        return self._updates.add(update)

    def flush(self, retry_timeout: float | None = None) -> None:
        self._updates.flush(retry_timeout)

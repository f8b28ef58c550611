"""Batches fetched ahead from one server."""

import time
from collections import deque

from msgspec import Struct
from msgspec.structs import replace

from ..._transport.channel import Channel
from ..._transport.requests import PreparedRequest
from ...protocol import commands, messages
from ...protocol.errors import ReplayHubError, ServerUnavailableError, WaitTimeoutError
from ...protocol.interrupts import unless_interrupt
from ..base import BufferBackend
from ..endpoint import BufferEndpoint
from ..pending_updates import AnyUpdate, PendingUpdates
from ..prefetcher import Drawn, Prefetcher, PrefetchOptions
from ..skeletons import KnownSkeletons
from ..unfinished import CallState


class _PendingRequest(Struct):
    channel: Channel
    # The number of the last update that it carries.
    last_update: int
    # When the learner asked for the batch during whose fetching this was sent.
    asked_at: float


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
        super().__init__(backend.context, request, options)

    def after_fork(self) -> None:
        super().after_fork()
        self._pending: deque[_PendingRequest] = deque()
        # If it consumes: the call that is under way, or was last.
        self._call = CallState()
        self._updates = PendingUpdates(self._context, self._endpoint)

    def _find_consumes(self) -> bool:
        return self._backend.usable_info().traits().consumes

    def _next(self) -> Drawn:
        asked_at = time.monotonic()
        while len(self._pending) <= self._ahead:
            pending = self._prepare(self._step + len(self._pending), asked_at)
            self._pending.append(pending)
            pending.channel.send()
        while (body := self._receive(asked_at)) is None:
            waited = time.monotonic() - asked_at
            self._pending.appendleft(self._prepare(self._step, asked_at, waited))
        self._step += 1
        batch = self._skeletons.read(body)
        return self._decode(body) if batch is None else batch

    def _decode(self, body: memoryview) -> messages.Rows:
        rows = self._skeletons.decode(body)
        self._updates.note_reply(rows)
        return rows

    def _encode(self, step: int) -> tuple[PreparedRequest[messages.Rows], int]:
        """A request, and the number of the last update that it carries."""
        updates, last = self._updates.unacknowledged()
        request = self._upcoming[step - self._step] if self._upcoming else self._request
        message = replace(request, riders=updates)
        if self._options.schedule is not None:
            message.beta = self._options.schedule(step)
        return self._endpoint.request(commands.SAMPLE, message, self._options.timeout), last

    def _prepare(self, step: int, asked_at: float, waited: float = 0) -> _PendingRequest:
        request, last = self._encode(step)
        request.ahead = step - self._step
        channel = self._endpoint.transport.acquire()
        channel.prepare(request, waited)
        return _PendingRequest(channel, last, asked_at)

    def _consume(self, call: CallState) -> Drawn:
        """Requests go one at a time, or a later one could take an earlier one's items."""
        self._call, asked_at, waited = call, time.monotonic(), 0.0
        while call.result is None:
            request = self._request_for(call, asked_at, waited)
            if self._closed:
                raise StopIteration
            try:
                body = request.channel.finish()
            except unless_interrupt(ServerUnavailableError):
                # It may have consumed items, so the next call retries it under the same number.
                raise
            except unless_interrupt(WaitTimeoutError):
                call.release()
                self._updates.acknowledge(request.last_update)
                if request.asked_at == asked_at:
                    raise
            except unless_interrupt(ReplayHubError) as error:
                call.release()
                if self._updates.note_error(error, request.last_update):
                    raise
            else:
                self._updates.acknowledge(request.last_update)
                batch = self._skeletons.read(body)
                call.result = self._decode(body) if batch is None else batch
            waited = time.monotonic() - asked_at
        # Only when asked for: a consumed batch that is never used is lost for good.
        if self._options.prefetch and not self._pending:
            self._pending.append(pending := self._prepare(self._step + 1, asked_at))
            pending.channel.send()
        self._step += 1
        drawn: Drawn = call.result
        return drawn

    def _request_for(self, call: CallState, asked_at: float, waited: float) -> _PendingRequest:
        """The one that the call has already, the one that was sent ahead, or a new one."""
        if call.channel is not None:
            call.channel.renew(self._encode(self._step)[0])
            # The reply may be an earlier attempt's, which acknowledges none of today's updates.
            return _PendingRequest(call.channel, 0, asked_at)
        call.transport = self._endpoint.transport
        if self._pending:
            request = self._pending[0]
            call.channel, self._pending = request.channel, deque()
        else:
            request = self._prepare(self._step, asked_at, waited)
            call.channel = request.channel
        return request

    def _receive(self, asked_at: float) -> memoryview | None:
        """The oldest request's reply, or None if it failed for a reason that no longer holds."""
        oldest = self._pending[0]
        if self._closed:
            raise StopIteration
        try:
            body = oldest.channel.finish()
        except unless_interrupt(ServerUnavailableError):
            # It stays first, to be retried by the next call.
            raise
        except unless_interrupt(WaitTimeoutError):
            self._complete(oldest)
            if oldest.asked_at < asked_at:
                return None
            raise
        except unless_interrupt(ReplayHubError) as error:
            self._drop_pending()
            if self._updates.note_error(error, oldest.last_update):
                raise
            return None
        self._complete(oldest)
        return body

    def _complete(self, oldest: _PendingRequest) -> None:
        self._pending.popleft()
        self._endpoint.transport.release(oldest.channel)
        self._updates.acknowledge(oldest.last_update)

    def _drop_pending(self) -> None:
        transport = self._endpoint.transport
        while self._pending:
            channel = self._pending.popleft().channel
            if self.consumes and self.interrupted:
                self._backend.unfinished.keep(self._request, transport, channel)
            else:
                transport.release(channel)

    def _interrupt(self) -> None:
        for channel in [self._call.channel, *(request.channel for request in list(self._pending))]:
            if channel is not None:
                channel.abort()

    def _free_replies(self) -> None:
        self._endpoint.transport.free_replies()

    def _add_update(self, update: AnyUpdate) -> bool:
        return self._updates.add(update)

    def flush(self, retry_timeout: float | None = None) -> None:
        self._updates.flush(retry_timeout)

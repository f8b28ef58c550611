"""A buffer on one server, where each call is one request."""

from collections.abc import Hashable, Mapping
from typing import Any, NoReturn

from ..._transport.requests import ReplyT, RequestT, configure_request, decode, info_request
from ..._transport.transport import Transport
from ...protocol import commands, messages, rollouts
from ...protocol.commands import Command
from ...protocol.errors import InvalidRequestError
from ..base import BufferBackend, StoreDispatcher
from ..claims import Claim
from ..context import ClientContext
from ..endpoint import BufferEndpoint
from ..prefetcher import Drawn, Prefetcher, PrefetchOptions
from ..skeletons import KnownSkeletons
from ..unfinished import CallState, UnfinishedCalls
from .dispatcher import SingleDispatcher
from .prefetcher import SinglePrefetcher


class SingleBufferBackend(BufferBackend):
    def __init__(
        self, context: ClientContext, transport: Transport, name: str, unfinished: UnfinishedCalls
    ) -> None:
        super().__init__(context, name, unfinished)
        self._transport, self._endpoint = transport, BufferEndpoint(transport, name)
        self._skeletons = KnownSkeletons()

    def _call(
        self, command: Command[RequestT, ReplyT], request: RequestT, wait: float | None
    ) -> ReplyT:
        return self._transport.call(self._endpoint.request(command, request, wait))

    def _store(self, request: messages.Store, wait: float, call: CallState) -> None:
        body = call.exchange(self._transport, self._endpoint.request(commands.STORE, request, wait))
        call.result = decode(body, messages.Stored)

    def consume(self, request: messages.Sample, wait: float, call: CallState) -> None:
        if call.result is None:
            prepared = self._endpoint.request(commands.SAMPLE, request, wait)
            body = call.exchange(self._transport, prepared)
            batch = self._skeletons.read(body)
            call.result = self._skeletons.decode(body) if batch is None else batch

    def sample(self, request: messages.Sample, wait: float) -> Drawn:
        body = self._transport.exchange(self._endpoint.request(commands.SAMPLE, request, wait))
        batch = self._skeletons.read(body)
        return self._skeletons.decode(body) if batch is None else batch

    def call_once(self, command: Command[RequestT, ReplyT], request: RequestT) -> ReplyT:
        return self._transport.call(self._endpoint.request(command, request), retry_timeout=0)

    def lease_parts(self, lease: str) -> dict[Hashable, str]:
        return {self._transport.url: lease}

    def take(self, request: rollouts.Take, wait: float, claims: list[Claim]) -> messages.Rows:
        return Claim.prepare(self._endpoint, request, wait, claims).finish(claims)

    def ack(self, request: rollouts.Ack, call: CallState) -> None:
        call.exchange(self._transport, self._endpoint.request(commands.ACK, request))

    def _fetch_info(self) -> messages.Info:
        return self._transport.call(info_request(self.name))

    def configure(self, options: Mapping[str, Any]) -> None:
        self._transport.call(configure_request(self.name, options))

    def endpoints(self) -> list[BufferEndpoint]:
        return [self._endpoint]

    def replace_shard(self, old_url: object, new_url: object) -> NoReturn:
        raise InvalidRequestError(
            f"this client has one server, {self._transport.url}, so buffer {self.name!r} has no "
            "shard to replace: give Client the url of each shard"
        )

    def dispatcher(self) -> StoreDispatcher:
        return SingleDispatcher(self._endpoint)

    def prefetcher(self, request: messages.Sample, options: PrefetchOptions) -> Prefetcher:
        return SinglePrefetcher(self, self._endpoint, self._skeletons, request, options)

    def expect_episodes(self, longest: int) -> None:
        """One server can use every free slot for any episode."""

    def largest_item(self, max_bytes: int | None) -> int | None:
        return max_bytes

"""The calls to one server that concern no open buffer."""

from collections.abc import Mapping
from typing import Any

from ..._transport.address import Address
from ..._transport.requests import (
    ReplyT,
    RequestT,
    create_request,
    info_request,
    list_request,
    published_request,
)
from ..._transport.retry import RetryPolicy
from ..._transport.transport import Transport
from ...protocol import messages
from ...protocol.commands import Command
from ..base import Backend, BufferBackend, refuse_lone_shard
from ..context import ClientContext
from ..endpoint import BufferEndpoint
from .buffer import SingleBufferBackend


class SingleBackend(Backend):
    def __init__(self, context: ClientContext, address: Address) -> None:
        policy = RetryPolicy(address.url, context.timeout, context.why_gone)
        self._transport = Transport(address, policy)
        super().__init__(context)

    def _transports(self) -> list[Transport]:
        return [self._transport]

    def buffer(self, name: str) -> BufferBackend:
        return SingleBufferBackend(self.context, self._transport, name, self.unfinished(name))

    def create(self, name: str, options: Mapping[str, Any], *, exist_ok: bool) -> messages.Info:
        request = create_request(name, options, exist_ok=exist_ok)
        return refuse_lone_shard(self._transport.call(request))

    def places_for(self, name: str) -> list[tuple[BufferEndpoint, messages.Shard | None]]:
        return [(BufferEndpoint(self._transport, name), None)]

    def find(self, name: str, wait: float) -> messages.Info:
        return refuse_lone_shard(self._transport.call(info_request(name, wait), retry_timeout=wait))

    def infos(self) -> list[messages.Info]:
        return self._transport.call(list_request()).buffers

    def delete(self, name: str) -> None:
        self._transport.delete_buffer(name)

    def call(
        self,
        command: Command[RequestT, ReplyT],
        name: str,
        request: RequestT,
        wait: float | None = None,
    ) -> ReplyT:
        return self._transport.call(published_request(command, name, request, wait))

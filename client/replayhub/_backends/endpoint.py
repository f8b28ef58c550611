"""One buffer's address on one server: the whole buffer, or one of its shards."""

from msgspec import Struct

from .._transport.requests import PreparedRequest, ReplyT, RequestT, encode
from .._transport.transport import Transport
from ..protocol.bodies import encode_body
from ..protocol.commands import Command


class BufferEndpoint(Struct, eq=False):
    transport: Transport
    name: str
    # Header lines for each request.
    headers: str = ""

    def request(
        self,
        command: Command[RequestT, ReplyT],
        message: RequestT,
        wait: float | None = None,
        *,
        owned: bool = False,
    ) -> PreparedRequest[ReplyT]:
        """An `owned` message has arrays that nobody changes, so they need no copy."""
        body = encode(message, encode_body) if owned else encode(message)
        target = f"/v1/buffers/{self.name}/{command.verb}"
        return PreparedRequest(target, command.reply, body, wait, self.name, self.headers)

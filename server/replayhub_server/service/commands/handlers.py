"""Registers the function that handles each command. mypy checks it against the command's types."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from replayhub.protocol import messages
from replayhub.protocol.commands import Command

from ..buffers.buffer_service import BufferService
from ..buffers.lifecycle import BufferLifecycle
from ..context import Context
from ..hub import Hub
from ..published import PublishedValue

_Target = TypeVar("_Target")
_Request = TypeVar("_Request", bound=messages.Request)
_Reply = TypeVar("_Reply", bound=Struct)
_Handler = Callable[[_Target, _Request, Context], Awaitable[_Reply]]


class Handlers(Generic[_Target]):
    """The handlers that take one kind of object first. A docstring goes on the OpenAPI page."""

    def __init__(self) -> None:
        self.of: dict[Command[Any, Any], _Handler[_Target, Any, Any]] = {}

    def __call__(
        self, command: Command[_Request, _Reply]
    ) -> Callable[[_Handler[_Target, _Request, _Reply]], _Handler[_Target, _Request, _Reply]]:
        return lambda handler: self.of.setdefault(command, handler)


class Named(NamedTuple):
    """A name that a buffer may or may not have."""

    hub: Hub
    name: str

    def find(self, context: Context) -> BufferLifecycle:
        lifecycle = self.hub.find(self.name)
        if context.shard is not None:
            lifecycle.check_is_shard(context.shard)
        return lifecycle


# For the commands that read or change a buffer's items.
on_buffer = Handlers[BufferService]()
# For those that save or replace its contents as a whole.
on_lifecycle = Handlers[BufferLifecycle]()
# For those that concern what the hub keeps beside its buffers.
on_name = Handlers[Named]()
on_published = Handlers[PublishedValue]()

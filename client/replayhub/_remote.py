"""One buffer on one server: what `Buffer`, `Writer` and `Batches` send their requests through."""

import weakref
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct

from ._lifecycle import Flushable, flush_at_exit
from ._net.channel import Request
from ._net.transport import Transport, encode, management
from .protocol import messages

_Reply = TypeVar("_Reply", bound=Struct)


@dataclass(frozen=True)
class Remote:
    transport: Transport
    name: str
    # The client's writers and iterators, which it flushes when it closes.
    open_streams: "weakref.WeakSet[Flushable]"

    def track(self, stream: Flushable) -> None:
        self.open_streams.add(stream)
        flush_at_exit(stream)

    def request(self, verb: str, message: Struct, wait: float | None = None) -> Request:
        return Request(f"/v1/buffers/{self.name}/{verb}", encode(message), wait, self.name)

    def call(
        self, verb: str, message: Struct, kind: type[_Reply], wait: float | None = None
    ) -> _Reply:
        return self.transport.call(self.request(verb, message, wait), kind)

    def info(self) -> messages.Info:
        return self.transport.call(management("GET", self.name), messages.Info)

    def usable_info(self) -> messages.Info:
        """Like `info`, but a buffer that could not be loaded raises its error."""
        info = self.info()
        if info.problems:
            self.call("size", messages.Request(), messages.Size)
        return info

"""One buffer on one server: what `Buffer`, `Writer` and `Batches` send their requests through."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from ..._lifecycle import Flushable, flush_at_exit
from ..._transport.channel import Request
from ..._transport.transport import Transport, encode, management
from ...protocol import messages
from ...protocol.bodies import encode_body
from ...protocol.data.arrays import Leaf
from ...protocol.data.dtypes import name_of
from ...protocol.data.frames import Coder, Stacking, Stacks
from ...protocol.data.leaves import pack_values
from ...protocol.data.tree import Path, dotted
from ...protocol.data.values import Value
from ..prefetcher import DirectFeed, Feed, Pacing
from .dispatch import DirectDispatcher, Dispatcher

_Reply = TypeVar("_Reply", bound=Struct)


@dataclass(eq=False)
class Remote:
    transport: Transport
    name: str
    # The client's writers and iterators, which it flushes when it closes.
    open_streams: "weakref.WeakSet[Flushable]"
    # The buffer's `frames` as last heard. It only saves work: the server codes what comes plain.
    frames: Mapping[str, int | None] | None = None
    # Header lines for each request.
    headers: str = ""

    def track(self, stream: Flushable) -> None:
        self.open_streams.add(stream)
        flush_at_exit(stream, self.transport.link.address.url)

    def request(
        self, verb: str, message: Struct, wait: float | None = None, *, owned: bool = False
    ) -> Request:
        """An `owned` message has arrays that nobody changes, so they need no copy."""
        body = encode(message, encode_body) if owned else encode(message)
        target = f"/v1/buffers/{self.name}/{verb}"
        return Request(target, body, wait, self.name, headers=self.headers)

    def call(
        self, verb: str, message: Struct, kind: type[_Reply], wait: float | None = None
    ) -> _Reply:
        return self.transport.call(self.request(verb, message, wait), kind)

    def info(self) -> messages.Info:
        info = self.transport.call(management("GET", self.name), messages.Info)
        self.frames = info.config.get("frames")
        return info

    def configure(self, options: Mapping[str, Any]) -> None:
        self.transport.call(management("PATCH", self.name, options), messages.Info)

    def expect_episodes(self, longest: int) -> None:
        """Stores are to come that must evict nothing. Only shards need to prepare."""

    def largest_item(self, max_bytes: int | None) -> int | None:
        """In bytes, in a buffer that has this option."""
        return max_bytes

    def dispatcher(self) -> Dispatcher:
        """What sends one writer's stores."""
        return DirectDispatcher(self)

    def feed(self, request: messages.Sample, pacing: Pacing) -> Feed:
        """What fetches one iterator's batches."""
        return DirectFeed(self, request, pacing)

    def snapshot(self) -> messages.SnapshotEntry:
        return self.call("snapshot", messages.Request(), messages.SnapshotEntry)

    def snapshots(self) -> list[messages.SnapshotEntry]:
        return self.call("snapshots", messages.Request(), messages.SnapshotList).snapshots

    def pack(self, values: Mapping[Path, Value], batch_axes: int) -> list[Leaf]:
        """Items or some of their fields, with the frames coded."""
        if self.frames:
            values = {**values, **_coded(values, batch_axes, self.frames)}
        return pack_values(values)

    def usable_info(self) -> messages.Info:
        """Like `info`, but a buffer that could not be loaded raises its error."""
        info = self.info()
        if info.problems:
            self.call("size", messages.Request(), messages.Size)
        return info


def _coded(
    values: Mapping[Path, Value], batch_axes: int, frames: Mapping[str, int | None]
) -> dict[Path, Value]:
    """What does not look like frames is left for the server to name in its error."""
    coded, coder = {}, Coder()
    tables: dict[int, dict[bytes, int]] = {}
    for path, (array, origin) in values.items():
        if dotted(path) not in frames or not isinstance(array, np.ndarray) or not array.size:
            continue
        lead, shape, axis = array.shape[:batch_axes], array.shape[batch_axes:], frames[dotted(path)]
        if -len(shape) <= (axis or 0) < len(shape):
            stacking = Stacking(name_of(array.dtype), shape, axis and axis % len(shape))
            stacks = Stacks.of(stacking, lead, coder.code(array, stacking), tables)
            coded[path] = Value(stacks, origin)
    return coded

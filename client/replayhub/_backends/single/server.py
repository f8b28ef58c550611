"""The calls to a server that concern no open buffer. `_shards` has the same for several."""

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

from msgspec import Struct

from ..._lifecycle import Flushable
from ..._transport.channel import Request
from ..._transport.transport import Transport, encode, management
from ...protocol import messages
from ...protocol.errors import ConflictError, show
from .remote import Remote

Streams = weakref.WeakSet[Flushable]


class Servers(Protocol):
    transports: list[Transport]

    def remote(self, name: str, streams: Streams) -> Remote: ...

    def create(self, name: str, options: Mapping[str, Any], *, exist_ok: bool) -> messages.Info: ...

    def find(self, name: str, wait: float) -> messages.Info: ...

    def infos(self) -> list[messages.Info]: ...

    def delete(self, name: str) -> None: ...

    def publish(self, name: str, message: messages.Publish) -> int: ...

    def fetch(self, name: str, message: messages.Fetch, wait: float) -> messages.Fetched: ...


class Server:
    def __init__(self, transport: Transport) -> None:
        self._transport, self.transports = transport, [transport]

    def remote(self, name: str, streams: Streams) -> Remote:
        return Remote(self._transport, name, streams)

    def create(self, name: str, options: Mapping[str, Any], *, exist_ok: bool) -> messages.Info:
        request = creation(name, options, exist_ok=exist_ok)
        return _whole(self._transport.call(request, messages.Info))

    def find(self, name: str, wait: float) -> messages.Info:
        request = management("GET", name)
        request.wait = wait
        return _whole(self._transport.call(request, messages.Info, patience=wait))

    def infos(self) -> list[messages.Info]:
        return self._transport.call(management("GET"), messages.InfoList).buffers

    def delete(self, name: str) -> None:
        self._transport.call(management("DELETE", name), messages.Empty)
        self._transport.link.marks.forget(name)

    def publish(self, name: str, message: messages.Publish) -> int:
        return self._transport.call(published(name, "publish", message), messages.Version).version

    def fetch(self, name: str, message: messages.Fetch, wait: float) -> messages.Fetched:
        return self._transport.call(published(name, "fetch", message, wait), messages.Fetched)


def creation(name: str, options: Mapping[str, Any], *, exist_ok: bool) -> Request:
    return management("PUT", name, options, "?exist_ok=true" if exist_ok else "")


def published(name: str, verb: str, message: Struct, wait: float | None = None) -> Request:
    return Request(f"/v1/published/{name}/{verb}", encode(message), wait)


def _whole(info: messages.Info) -> messages.Info:
    """Training on one shard as if it were the buffer would raise no error."""
    if info.shard is not None:
        raise missing_shards(info.name, info.shard, {info.shard.number})
    return info


def missing_shards(name: str, shard: messages.Shard, present: set[int]) -> ConflictError:
    absent = [f"{n} at {show(url)}" for n, url in enumerate(shard.urls) if n not in present]
    return ConflictError(
        f"buffer {name!r} has {len(shard.urls)} shards, and the client's urls lack shard "
        f"{' and shard '.join(absent)}: give Client the url of each"
    )

"""uvicorn's connection, but a reply's head leaves together with its body.

Sent alone, the head costs a system call and wakes the client, which can only wait again.
"""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SUCCESS = b"HTTP/1.1 200 "


class Pieces:
    """A body for one write. In several messages, it would wait until its learner reads."""

    def __init__(self, parts: list[bytes | memoryview]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(len, self.parts))


class _Joining:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes | Pieces) -> None:
        head, self._head = self._head, b""
        if isinstance(data, Pieces):
            self._transport.writelines([head, *data.parts])
        elif head:
            self._transport.writelines((head, data))
        elif data[: len(_SUCCESS)] == _SUCCESS:
            self._head = data
            # For a reply whose body is slow, or that has none.
            asyncio.get_running_loop().call_soon(self._flush)
        else:
            self._transport.write(data)

    def _flush(self) -> None:
        head, self._head = self._head, b""
        if head and not self.is_closing():
            self._transport.write(head)

    def close(self) -> None:
        self._flush()
        self._transport.close()


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Joining(transport)))

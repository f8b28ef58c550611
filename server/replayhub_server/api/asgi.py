"""Asks an ASGI app for a whole reply."""

import contextlib

from starlette.types import ASGIApp, Message

from replayhub.protocol.bodies import Pieces

from .replies import Reply
from .request import HttpRequest


async def reply_of(app: ASGIApp, http: HttpRequest) -> Reply:
    """No page takes a body."""
    to_receive: list[Message] = [{"type": "http.request"}]
    sent: list[Message] = []

    async def receive() -> Message:
        if to_receive:
            return to_receive.pop()
        await http.context.disconnected()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        sent.append(message)

    # FastAPI answers a failure, which logs it, and then raises it again.
    with contextlib.suppress(Exception):
        await app({**http.scope, "method": http.method, "http": http}, receive, send)
    start, *rest = sent
    body, headers = Pieces([message.get("body", b"") for message in rest]), dict(start["headers"])
    if start["status"] != 304:
        headers[b"content-length"] = b"%d" % len(body)
    lines = b"".join(b"%b: %b\r\n" % header for header in headers.items())
    return Reply(start["status"], lines, body, http.error_code)

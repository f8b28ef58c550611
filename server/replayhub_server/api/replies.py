"""A reply as HTTP has it: a status, header lines and an encoded body."""

import msgspec

from replayhub.protocol.bodies import Pieces
from replayhub.protocol.errors import WaitTimeoutError
from replayhub.protocol.messages import JSON, LOST_HEADER, MSGPACK, REVISION_HEADER

from ..service.context import Context
from ..service.errors import ClientLeftError, explain
from .statuses import error_headers, error_reply

JSON_TYPE, MSGPACK_TYPE = JSON.encode(), MSGPACK.encode()
_LOST_LINE = f"{LOST_HEADER}: %d:%d\r\n".encode()
_REVISION_LINE = f"{REVISION_HEADER}: %d:%d\r\n".encode()


class Reply(msgspec.Struct):
    status: int
    # Whole lines.
    headers: bytes
    body: bytes | Pieces
    # For the metrics.
    error_code: str | None = None
    # Equal for replies whose bodies are views of the same memory.
    shared: object = None


def reply_headers(context: Context, content_type: bytes, length: int) -> bytes:
    """As lines."""
    lines = b"content-type: %b\r\ncontent-length: %d\r\n" % (content_type, length)
    if context.lost and context.seen:
        lines += _LOST_LINE % context.seen
    return lines + _REVISION_LINE % context.acknowledged if context.acknowledged else lines


def refusal(error: BaseException, context: Context) -> Reply:
    explained = explain(error)
    status, body = error_reply(explained)
    headers = error_headers(status, explained) + reply_headers(context, JSON_TYPE, len(body))
    # A learner that closes its iterator leaves requests behind, and the clients of shards wait in
    # short turns. Neither is a fault.
    expected = isinstance(error, ClientLeftError) or (
        context.shard is not None and isinstance(error, WaitTimeoutError)
    )
    return Reply(status, headers, body, None if expected else explained.code)

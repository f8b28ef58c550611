"""msgpack bodies, in pieces, so that large arrays go to the socket without being copied first."""

import os
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from . import messages
from .limits import MAX_BODY_BYTES, too_large

# Below this, a copy costs less than taking the message apart.
LARGE_BYTES = 256 << 10
# Systems refuse more than about a thousand in one call.
MOST_PARTS = 256
_WITH_ITEMS = (messages.Rows, messages.Store)
_NO_ARRAYS = frozenset((type(None), str, int, float, bool))
_BIN32 = struct.Struct(">BI")


class Pieces:
    """The arrays must not change until it is sent."""

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(len, self.parts))


def check_body_size(kind: type[Struct], size: int) -> None:
    """`kind` is the request's class."""
    if size > MAX_BODY_BYTES:
        advice = "send fewer items at a time"
        if kind is messages.Publish:
            advice = "publish the value in parts, under several names, or in a narrower dtype"
        raise too_large("the request", size, MAX_BODY_BYTES, advice)


def drop_sent(parts: list[bytes | memoryview], sent: int) -> None:
    """Take from the front what a socket has accepted."""
    while parts and sent >= len(parts[0]):
        sent -= len(parts.pop(0))
    if sent:
        parts[0] = memoryview(parts[0])[sent:]


def encode_body(message: Struct) -> bytes | Pieces:
    encode = msgspec.msgpack.encode
    if not isinstance(message, _WITH_ITEMS):
        return encode(message)
    large = [leaf.data for leaf in message.items if leaf.data.nbytes >= LARGE_BYTES]
    if not large:
        return encode(message)
    # New each time, so that no stored value can be made to look like it.
    stand_in = memoryview(os.urandom(16))
    items = [
        replace(leaf, data=stand_in) if leaf.data.nbytes >= LARGE_BYTES else leaf
        for leaf in message.items
    ]
    return _around(replace(message, items=items), stand_in, large)


def encode_large_body(message: Struct, least: int) -> bytes | Pieces:
    """Slower than `encode_body`, but it copies no array at all of `least` bytes or more."""
    stand_in = memoryview(os.urandom(16))
    large: list[memoryview] = []
    return _around(_without_large(message, least, stand_in, large), stand_in, large)


# Not a closure, which would refer to itself and keep the arrays until the next GC.
def _without_large(node: Any, least: int, stand_in: memoryview, large: list[memoryview]) -> Any:
    more = least, stand_in, large
    if isinstance(node, Struct):
        return replace(node, **_without_large(asdict(node), *more))
    if isinstance(node, dict):
        return {
            name: entry if type(entry) in _NO_ARRAYS else _without_large(entry, *more)
            for name, entry in node.items()
        }
    if isinstance(node, list | tuple) and node and isinstance(node[0], Struct):
        return type(node)(_without_large(entry, *more) for entry in node)
    data = memoryview(node) if isinstance(node, bytes) else node
    if getattr(data, "nbytes", 0) < least:
        return node
    large.append(data)
    return stand_in


def _around(message: Struct, stand_in: memoryview, large: list[memoryview]) -> bytes | Pieces:
    encode = msgspec.msgpack.encode
    *befores, last = encode(message).split(encode(stand_in))
    pieces: list[bytes | memoryview] = []
    for before, data in zip(befores, large, strict=True):
        pieces += [before + _BIN32.pack(0xC6, data.nbytes), data]
    return Pieces([*pieces, last]) if pieces else last

"""msgpack replies, in pieces, so that large arrays go to the socket without being copied first."""

import os
import struct

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol import messages

from .connection import Pieces

# Below this, a copy costs less than taking the reply apart.
_LARGE_BYTES = 256 << 10
_BIN32 = struct.Struct(">BI")
_encode = msgspec.msgpack.Encoder().encode


def encode(reply: Struct) -> bytes | Pieces:
    if not isinstance(reply, messages.Rows):
        return _encode(reply)
    large = [leaf.data for leaf in reply.items if leaf.data.nbytes >= _LARGE_BYTES]
    if not large:
        return _encode(reply)
    # New each time, so that no stored value can be made to look like it.
    stand_in = memoryview(os.urandom(16))
    items = [
        replace(leaf, data=stand_in) if leaf.data.nbytes >= _LARGE_BYTES else leaf
        for leaf in reply.items
    ]
    *befores, last = _encode(replace(reply, items=items)).split(_encode(stand_in))
    pieces: list[bytes | memoryview] = []
    for before, data in zip(befores, large, strict=True):
        pieces += [before + _BIN32.pack(0xC6, data.nbytes), data]
    return Pieces([*pieces, last])

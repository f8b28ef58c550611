"""Large arrays stay where they are when a message is encoded."""

import msgspec
import numpy as np
import pytest

from replayhub.protocol import messages
from replayhub.protocol.bodies import encode_large_body
from replayhub.protocol.data.arrays import Frames, FrameTable, pack
from replayhub.protocol.data.leaves import pack_leaf, unpack_values
from replayhub.protocol.data.ragged import Ragged
from replayhub.protocol.errors import InvalidRequestError


def numbers(start):
    return np.arange(start, start + 10_000)


def rows():
    frames = pack_leaf(("frames",), numbers(1))
    frames.frames = Frames("uint8", (2,), None, FrameTable(pack(numbers(2)), pack(numbers(3)).data))
    text = pack_leaf(("text",), Ragged.of_text(["a" * 9] * 10_000, (10_000,), "str"))
    arrays = [pack(numbers(start)) for start in range(4, 9)]
    more = {"age": pack(numbers(9))}
    return messages.Rows([frames, text], *arrays, 0, warnings=("a",), system_columns=more)


@pytest.mark.parametrize(
    "message",
    [
        rows(),
        messages.IdsReply(pack(numbers(0))),
        messages.Fetched(1, [pack_leaf((n,), numbers(n)[: n * 5000]) for n in range(3)]),
    ],
    ids=["rows", "ids", "fetched"],
)
def test_a_large_body_is_plain_msgpack_and_copies_no_large_array(message):
    parts = encode_large_body(message, 4096).parts
    assert msgspec.msgpack.decode(b"".join(parts), type=type(message)) == message
    assert sum(len(part) for part in parts if isinstance(part, bytes)) < 1000


def test_long_text_is_checked_to_its_end_and_across_its_pieces():
    leaf = pack_leaf(("x",), Ragged.of_text(["€" * (1 << 20)], (1,), "str"))
    assert unpack_values([leaf])["x",].column.tolist() == ["€" * (1 << 20)]
    leaf.data = memoryview(bytes(leaf.data[:-3]) + b"a" + "€".encode()[:2])
    with pytest.raises(InvalidRequestError, match="not valid str"):
        unpack_values([leaf])

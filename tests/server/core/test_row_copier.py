"""Rows go into records and come out as NumPy's indexing would have them."""

import gc
import weakref

import numpy as np
import pytest

from replayhub.protocol import messages
from replayhub.protocol.data.fields import Field
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.values import to_values
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.config import Config
from replayhub_server.core.row_copier import RowCopier
from replayhub_server.core.storage.records import allocate

FIELDS = {
    ("flag",): Field("bool", ()),
    ("unaligned",): Field("float64", (3, 2)),
    ("empty",): Field("int32", (0, 4)),
    ("half",): Field("bfloat16", (3,)),
    ("widest_narrow",): Field("uint8", (256,)),
    ("wide",): Field("uint8", (257,)),
    ("one",): Field("float32", ()),
}


@pytest.mark.parametrize("count", [0, 1, 9, 40])
def test_rows_come_back_as_they_were_written_and_padding_as_zeros(count):
    rng = np.random.default_rng(count)
    columns = list(allocate(FIELDS, 40).values())
    model = [np.zeros(column.shape, column.dtype) for column in columns]
    slots = rng.permutation(40)[:count]
    # Strided, as a slice of a request can be.
    values = [rng.integers(0, 9, (2 * count, *c.shape[1:])).astype(c.dtype)[::2] for c in columns]
    RowCopier(columns).write(slots, values)
    for column, expected, rows in zip(columns, model, values, strict=True):
        expected[slots] = rows
        assert column.tobytes() == expected.tobytes()

    wanted = rng.integers(-1, 40, (count, 3))
    for chosen in ([0, 1, 2, 3, 4, 5, 6], [6, 1], []):
        copier = RowCopier([columns[index] for index in chosen])
        copier.read(wanted, out := np.full(wanted.size * copier.width, 255, np.uint8))
        padded = [np.concatenate([model[i], np.zeros_like(model[i][:1])]) for i in chosen]
        assert out.tobytes() == b"".join(column[wanted].tobytes() for column in padded)


def test_a_prepared_reply_does_not_keep_cleared_columns_alive():
    buffer = Buffer("b", Config(capacity=4), 0, Schema({("x",): Field("int64", ())}))
    new_items = buffer.storer.prepare(to_values({("x",): np.arange(4)}), (4,))
    buffer.apply(buffer.storer.plan(new_items, 1, 4)[0])
    buffer.reader.plan_sample(buffer.reader.query(messages.Sample(2))).release()
    assert buffer.contents.prepared
    gc.disable()
    try:
        columns = weakref.ref(buffer.contents.columns)
        buffer.apply(buffer.plan_clear())
        assert columns() is None
    finally:
        gc.enable()

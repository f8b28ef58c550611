"""Rows come out as NumPy's indexing would have them."""

import weakref

import numpy as np
import pytest

from harness import no_collection
from replayhub.protocol import messages
from replayhub.protocol.data.fields import Field
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.values import to_values
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.config import Config
from replayhub_server.core.gather import Gather

SHAPES = [(), (4,), (8,), (0, 4), (3, 2), (257,)]


@pytest.mark.parametrize("count", [0, 1, 9, 40])
@pytest.mark.parametrize("shapes", [SHAPES, SHAPES[::-1], []])
def test_rows_come_out_field_by_field_and_padding_as_zeros(count, shapes):
    rng = np.random.default_rng(count)
    columns = [rng.integers(1, 256, (40, *shape), np.uint8) for shape in shapes]
    # Strided, as the first steps of windows are.
    slots = rng.integers(-1, 40, (count, 6))[:, ::2]
    gather = Gather(columns)
    gather.read(slots, out := np.full(slots.size * gather.row_bytes, 255, np.uint8))
    padded = [np.concatenate([column, np.zeros_like(column[:1])]) for column in columns]
    assert out.tobytes() == b"".join(column[slots].tobytes() for column in padded)


def test_a_prepared_reply_does_not_keep_cleared_columns_alive():
    buffer = Buffer("b", Config(capacity=4), 0, Schema({("x",): Field("int64", ())}))
    new_items = buffer.storer.prepare(to_values({("x",): np.arange(4)}), (4,))
    buffer.apply(buffer.storer.plan(new_items, 1, 4)[0])
    buffer.reader.plan_sample(buffer.reader.query(messages.Sample(2))).release()
    assert buffer.contents.prepared
    with no_collection():
        columns = weakref.ref(buffer.contents.columns)
        buffer.apply(buffer.plan_clear())
        assert columns() is None


def test_ever_new_choices_of_fields_keep_a_bounded_number_of_gathers():
    schema = Schema({(f"x{number}",): Field("uint8", ()) for number in range(300)})
    columns = Buffer("b", Config(capacity=1), 0, schema).contents.columns
    paths = tuple(schema.fields)
    gathers = [weakref.ref(columns.gather(paths[start:])) for start in range(100)]
    assert 0 < sum(gather() is not None for gather in gathers) < 12

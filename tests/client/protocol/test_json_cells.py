"""The values of json fields, as the SDK encodes them and as the server checks any client's."""

import collections
import enum
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replayhub import Field, InvalidRequestError, SchemaError
from replayhub.protocol.data import json_cells
from replayhub.protocol.data.leaves import pack_leaf, unpack_values
from replayhub.protocol.data.ragged import Ragged
from replayhub.protocol.data.schema import Schema, item_values
from replayhub.protocol.limits import MAX_JSON_DEPTH, MAX_JSON_DIGITS, MAX_JSON_VALUE_BYTES

SCHEMA = Schema.from_tree({"chat": {"turns": Field("json"), "id": Field("int64")}})
TURNS = ("chat", "turns")

TEXT = st.text() | st.text('"\\[]{}e09 ')
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=12,
)


def received(*cells):
    """What a reader gets for these bytes, if the server accepts them."""
    column = Ragged.of_text(cells, (len(cells),), "bytes")
    leaf = pack_leaf(TURNS, Ragged(column.values, column.lengths, "json"))
    return unpack_values([leaf])[TURNS].column.tolist()


def sent(value):
    column = item_values({"chat": {"turns": value}}, SCHEMA, 0)[TURNS].column
    return received(column.values.tobytes())[0]


def nested(depth, inner=1):
    for _ in range(depth):
        inner = [inner]
    return inner


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(VALUES, max_size=4))
def test_values_come_back_exactly_whoever_encodes_them(values):
    # Unlike ==, repr tells 1 from 1.0 and True, and 0.0 from -0.0.
    assert repr([sent(value) for value in values]) == repr(values)
    assert repr(received(*(json.dumps(v, indent=1).encode() for v in values))) == repr(values)


def test_other_types_become_the_json_types_that_they_resemble():
    level = enum.IntEnum("Level", ["LOW"])
    value = collections.OrderedDict(
        a=(1, level.LOW),
        b=np.float32(0.5),
        c=np.bool_(True),
        d=np.eye(2, dtype=int),
        e=np.str_("x"),
    )
    plain = {"a": [1, 1], "b": 0.5, "c": True, "d": [[1, 0], [0, 1]], "e": "x"}
    assert repr(sent(value)) == repr(plain)


def test_values_at_the_limits_are_kept():
    deepest = nested(MAX_JSON_DEPTH, '\\"' + "[" * 200 + "\\")
    for value in (deepest, 1 - 10**MAX_JSON_DIGITS, 1.7976931348623157e308, "9" * 999 + "e999"):
        assert sent(value) == value


def cycle():
    value = []
    value += [value, value]
    return value


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("make_value", "cause"),
    [
        (lambda: [{"score": float("nan")}], r"nan at \[0\]\['score'\]"),
        (lambda: np.float32("inf"), "inf: JSON has only finite"),
        (lambda: {"a": {1: 2}}, r"the key 1 at \['a'\]"),
        (lambda: {1, 2}, "type set"),
        (lambda: [b"x"], "type bytes"),
        (lambda: np.datetime64(1, "ns"), "type datetime64"),
        (lambda: 10**MAX_JSON_DIGITS, "more than 200 digits"),
        (lambda: ["a\ud800"], "lone surrogate"),
        (lambda: {"\udc00": 1}, "lone surrogate"),
        (lambda: nested(MAX_JSON_DEPTH + 1), "more than 64 deep"),
        (cycle, "contains itself"),
        (lambda: doubled("x" * 9999, 60), "larger than 16 MiB"),
        (lambda: "é" * (MAX_JSON_VALUE_BYTES // 2), "larger than 16 MiB"),
        (lambda: np.broadcast_to(0, 10**12), "larger than 16 MiB"),
    ],
)
def test_the_sdk_refuses_what_would_not_come_back(make_value, cause):
    with pytest.raises(SchemaError, match=f"'chat.turns'.*{cause}"):
        item_values({"chat": {"turns": make_value()}}, SCHEMA, 0)


@pytest.mark.parametrize(
    "cells",
    [
        *([text] for text in (b" ", b"NaN", b"[1,]", b"{1:2}", b"1 2", b'"\\ud800"', b'"\xff"')),
        *([text] for text in (b"1e999", b"[0, -2.5E+0308]", b"9" * (MAX_JSON_DIGITS + 1))),
        [b"[1", b"]"],
        [b'"\xc3', b'\xa9"'],
        [b'["\\\\",' + b"[" * MAX_JSON_DEPTH + b"]" * MAX_JSON_DEPTH + b"]"],
        [b'{"a":' * 300 + b"1" + b"}" * 300],
        [b"[" * 100_000],
    ],
    ids=lambda cells: repr(cells)[:30],
)
@pytest.mark.parametrize("group_bytes", [1, 1 << 20])
def test_the_server_refuses_cells_that_would_break_a_reader(cells, group_bytes, monkeypatch):
    monkeypatch.setattr(json_cells, "_GROUP_BYTES", group_bytes)
    with pytest.raises(InvalidRequestError, match=r"'chat\.turns' is not valid json"):
        received(b"{}", *cells, b"")


def test_the_server_refuses_a_cell_past_the_size_limit():
    with pytest.raises(InvalidRequestError, match="larger than 16 MiB"):
        received(b"1" + b" " * MAX_JSON_VALUE_BYTES)


def test_an_empty_cell_is_none_and_neighbours_do_not_run_together():
    assert received(b"", b"9" * 150, b"9" * 150, b"") == [None, *[10**150 - 1] * 2, None]


def test_batch_axes_are_lists_and_all_below_them_is_one_value():
    values = [[{"a": 1}, []], [None, [1, 2]]]
    for item in ({"chat": {"turns": values}}, {"chat.turns": values}):
        for axes, shape in enumerate([(), (2,), (2, 2)]):
            column = SCHEMA.conform_some(item_values(item, SCHEMA, axes), shape, "b")[TURNS]
            assert column.tolist() == values
    for column in ({"a": [1, 2]}, "ab", None):
        with pytest.raises(SchemaError, match="a list with one JSON value for each item"):
            item_values({"chat": {"turns": column}}, SCHEMA, 1)


@pytest.mark.parametrize("value", ["text", 1, [1, 2.5], [], {"a": 1}])
def test_a_value_that_was_converted_without_the_schema_is_refused(value):
    values = item_values({"chat": {"turns": value, "id": 1}}, None, 0)
    with pytest.raises(SchemaError, match=r"chat\.turns"):
        SCHEMA.conform(values, (), "b")

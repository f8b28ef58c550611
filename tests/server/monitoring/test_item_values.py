"""What is written out for a value reads back as that value."""

import ast
import json

import ml_dtypes
import numpy as np
import pytest

from replayhub import Field

from .looking import shown

pytestmark = pytest.mark.also_on_disk


def read_back(literal):
    for python, in_json in ("nan", "NaN"), ("inf", "Infinity"), ("True", "1"), ("False", "0"):
        literal = literal.replace(python, in_json)
    return json.loads(literal)


def test_numbers_keep_every_digit(make, inspect):
    rng = np.random.default_rng(0)
    odd = [np.nan, np.inf, -np.inf, -0.0, 1 / 3]
    floats = np.concatenate([odd, rng.normal(size=55) * 100]).reshape(3, 4, 5)
    kinds = np.float16, np.float32, np.float64, ml_dtypes.bfloat16
    item = {np.dtype(kind).name: floats.astype(kind) for kind in kinds} | {
        "int64": np.array([2**63 - 1, -(2**63), 2**53 + 1]),
        "uint64": np.array(2**64 - 1, np.uint64),
        "bool": np.eye(2, dtype=bool),
        "tokens": rng.integers(0, 50_000, (16, 64), np.int32),
        "photo": rng.integers(0, 256, (30, 40, 3), np.uint8),
        "stack": rng.integers(0, 256, (4, 8, 9), np.uint8),
    }
    buffer = make(frames={"stack": 0})
    item_id = buffer.add(item)
    fields = shown(inspect(buffer, "item", id=item_id))
    for number, name in enumerate(fields):
        value = inspect(buffer, "value", id=item_id, field=number)
        back = np.array(read_back(value["cells"][0]["text"]), item[name].dtype)
        assert (back.shape, back.tobytes()) == (item[name].shape, item[name].tobytes()), name
        assert fields[name]["value"] == (None if name in ("photo", "stack") else value)
    assert [name for name in fields if fields[name]["picture"]] == ["tokens", "photo", "stack"]


@pytest.mark.parametrize(
    ("field", "value", "indexes", "size"),
    [
        (Field("str", (None,)), ["a\nb", "", '", "\\\0😀'], [[0], [1], [2]], "3 strings"),
        (Field("str", (None,)), [], [[]], "0 strings"),
        (Field("str", (2, None)), [[], ["a"]], [[0], [1, 0]], "1 string"),
        (Field("bytes", (2,)), [b"\xff'\n", b""], [[0], [1]], "2 blobs"),
        (Field("int64", (2, None)), [[], [2**53 + 1, 2]], [[0], [1]], "2 numbers"),
    ],
)
def test_the_members_of_a_list_stay_apart(make, inspect, field, value, indexes, size):
    buffer = make(schema={"v": field})
    written = shown(inspect(buffer, "item", id=buffer.add({"v": value})))["v"]["value"]
    assert ([cell["index"] for cell in written["cells"]], written["size"]) == (indexes, size)
    assert ast.literal_eval(written["literal"]) == value


@pytest.mark.parametrize(
    ("field", "of_length", "limit"),
    [
        (Field("str"), lambda n: "é" * n, 1_000_000),
        (Field("int32", (None,)), np.arange, 250_000),
        (Field("str", (None,)), lambda n: [""] * n, 10_000),
    ],
)
def test_a_value_is_whole_up_to_the_limit_and_says_so_beyond(
    make, inspect, field, of_length, limit
):
    buffer = make(schema={"v": field})
    ids = [buffer.add({"v": of_length(length)}) for length in (limit, limit + 1)]
    assert not shown(inspect(buffer, "item", id=ids[0]))["v"]["value"]["whole"]
    at, beyond = (inspect(buffer, "value", id=one, field=0) for one in ids)
    assert (at["whole"], beyond["whole"], beyond["literal"]) == (True, False, None)
    assert beyond["size"].startswith(f"{limit + 1:,} ")
    assert len(beyond["cells"]) == len(at["cells"])
    assert beyond["cells"][0]["text"] == at["cells"][0]["text"].rstrip("]")


def test_a_list_of_items_carries_only_the_start_of_one_field(make, inspect):
    buffer = make()
    buffer.add({"x": 1, "next_say": "later", "say": "two\nlines " * 5000})
    (listed,) = inspect(buffer, "items")["items"]
    assert (listed["field"], listed["preview"]) == ("say", ("two lines " * 12).strip() + "…")

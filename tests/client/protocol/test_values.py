"""Each way of storing an item must apply the same rules."""

import collections

import numpy as np
import pytest
import torch

from replayhub import Field, SchemaError
from replayhub.protocol.data.dtypes import DTYPE_NAMES, dtype_named
from replayhub.protocol.data.tree import flatten, unflatten

pytestmark = pytest.mark.also_on_shards


def as_columns(item):
    def column(value):
        return value[None] if isinstance(value, np.ndarray | np.generic | torch.Tensor) else [value]

    return unflatten({path: column(value) for path, value in flatten(item).items()})


def through_writer(buffer, method, content):
    with buffer.writer() as writer:
        getattr(writer, method)(content)


WAYS = {
    "add": lambda buffer, item: buffer.add(item),
    "extend": lambda buffer, item: buffer.extend(as_columns(item)),
    "writer.add": lambda buffer, item: through_writer(buffer, "add", item),
    "writer.extend": lambda buffer, item: through_writer(buffer, "extend", as_columns(item)),
}


@pytest.fixture(params=WAYS)
def store(request):
    return WAYS[request.param]


def test_dtypes_and_bits_survive_store_snapshot_restore_and_sample(make, store):
    rng = np.random.default_rng(0)
    item = {
        name: rng.integers(0, 2 if name == "bool" else 256, 64, np.uint8).view(dtype_named(name))
        for name in DTYPE_NAMES
    }
    item |= {f"one {name}": dtype_named(name).type(1) for name in DTYPE_NAMES}
    item["big"] = np.int64(2**53 + 1)
    buffer = make()
    store(buffer, item)
    buffer.snapshot()
    buffer.clear()
    buffer.restore()
    batch = buffer.sample(1)
    for name, value in item.items():
        assert (batch[name].dtype, batch[name].tobytes()) == (value.dtype, value.tobytes()), name


def test_python_values_set_the_schema(make, store):
    buffer = make()
    store(buffer, {"f": 0.1, "i": 2**53 + 1, "b": True, "l": [1.5, 2], "d": np.float64(0.1)})
    assert buffer.info().schema == {
        "f": Field("float32"),
        "i": Field("int64"),
        "b": Field("bool"),
        "l": Field("float32", (2,)),
        "d": Field("float64"),
    }
    assert buffer.sample(1)["i"].tolist() == [2**53 + 1]


def test_a_first_reward_of_zero_does_not_make_rewards_integers(make, store):
    buffer = make()
    store(buffer, {"reward": 0, "bonus": 0})
    store(buffer, {"reward": 0.5, "bonus": 1.0})
    with pytest.raises(SchemaError, match=r"'bonus' has the value 0.5.*Field\('float32', \(\)\)"):
        store(buffer, {"reward": 1, "bonus": 0.5})
    batch = buffer.get(buffer.ids())
    assert (batch["reward"].tolist(), batch["bonus"].tolist()) == ([0, 0.5], [0, 1])


@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        ("float64", 0.1, 0.1),
        ("float32", np.float64(0.1), float(np.float32(0.1))),
        ("float32", np.inf, np.inf),
        ("float16", 3, 3),
        ("uint8", 255, 255),
        ("uint64", 2**64 - 1, 2**64 - 1),
        ("int8", np.float32(-3), -3),
        ("bool", 1, True),
        ("int64", True, 1),
        ("int32", torch.tensor(7), 7),
    ],
)
def test_values_that_survive_are_converted(make, store, dtype, value, stored):
    buffer = make(schema={"v": Field(dtype)})
    store(buffer, {"v": value})
    column = buffer.sample(1)["v"]
    assert (column.dtype.name, column.tolist()) == (dtype, [stored])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", 1e39),
        ("float16", 70000.0),
        ("bfloat16", 1e300),
        ("float32", 2**24 + 1),
        ("float64", 2**53 + 1),
        ("uint8", 256),
        ("uint8", np.int64(-1)),
        ("uint64", -1),
        ("int64", 2**63),
        ("int64", 2**70),
        ("int32", np.nan),
        ("bool", 2),
        ("bool", 0.5),
        ("float32", None),
        ("float32", "1.5"),
        ("float32", np.complex64(1)),
    ],
)
def test_values_that_would_change_are_refused(make, store, dtype, value):
    buffer = make(schema={"v": Field(dtype)})
    with pytest.raises(SchemaError, match="field 'v'"):
        store(buffer, {"v": value})
    assert len(buffer) == 0


GOOD = {"obs": {"camera": np.zeros((4, 4, 3), np.uint8)}, "action": 1}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (
            {**GOOD, "obs": {"camera": np.zeros((3, 4, 4), np.uint8)}},
            r"'obs.camera' has shape \((1, )?3, 4, 4\), but buffer '\w+' stores \(4, 4, 3\)",
        ),
        ({"obs": GOOD["obs"]}, "'action' is missing"),
        ({**GOOD, "extra": 1}, "'extra' is not a field"),
        ({"obs": GOOD["obs"], "actoin": 1}, "'actoin' is not a field.*did you mean 'action'"),
        ({**GOOD, "obs": GOOD["obs"]["camera"]}, "'obs' is not a field"),
        ({**GOOD, "action": (1,)}, "'action.0' is not a field"),
        ({**GOOD, "action": [1]}, "'action' has shape"),
        ({**GOOD, "action": [[1], [1, 2]]}, r"'action' has shape \((1, )?2, None\)"),
    ],
)
def test_another_structure_is_refused_by_name(make, store, item, message):
    buffer = make()
    store(buffer, GOOD)
    with pytest.raises(SchemaError, match=message):
        store(buffer, item)
    assert len(buffer) == 1


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([1, 2], "must be a dict of fields, but came as list"),
        ({}, "empty dict"),
        ({"a": [1], "info": {}}, "'info' is an empty dict"),
        ({1: [1]}, "key 1 is not allowed"),
        ({"a\x1b[2J": [1]}, r"key 'a\\x1b\[2J' is not allowed"),
        ({"a": [1, 2], "b": [1]}, "'b' has 1 row, but field 'a' has 2"),
        ({"a": 1}, "'a' is a scalar"),
        ({"a": [2**63, -1]}, "'a'"),
        ({"a": [2**53 + 1, 0.5]}, "no dtype holds all of its numbers exactly"),
        ({"a": np.ma.masked_array([1, 2], [0, 1])}, "its mask would be lost"),
        ({"a": [1e300]}, "'a' has the value 1e"),
    ],
)
def test_a_refused_first_write_sets_no_schema(make, items, message):
    buffer = make()
    with buffer.writer() as writer:
        for extend in (buffer.extend, writer.extend):
            with pytest.raises(SchemaError, match=message):
                extend(items)
    assert buffer.info().schema is None


def test_nesting_survives_and_key_order_does_not_matter(make, store):
    pair = collections.namedtuple("pair", "left right")
    buffer = make()
    store(buffer, {"obs": ({"a": 1, "b": 2}, 3), "dotted.key": 4})
    store(buffer, collections.OrderedDict({"dotted.key": 8, "obs": pair({"b": 6, "a": 5}, 7)}))
    batch = buffer.get(buffer.ids())
    np.testing.assert_equal(
        batch.data, {"obs": ({"a": [1, 5], "b": [2, 6]}, [3, 7]), "dotted.key": [4, 8]}
    )
    assert isinstance(batch["obs"], tuple)
    assert batch["obs.0.b"].tolist() == batch["obs", 0, "b"].tolist() == [2, 6]
    some = buffer.get(buffer.ids(), fields=[("obs", 1), "dotted.key"])
    np.testing.assert_equal(some.data, {"obs": (None, [3, 7]), "dotted.key": [4, 8]})


def test_odd_memory_layouts_keep_their_values(make, store):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    item = {
        "transposed": grid.T,
        "strided": grid[::-1, ::2],
        "big_endian": grid.astype(">f4"),
        "broadcast": np.broadcast_to(np.float32(2), (2, 2)),
        "empty": np.zeros((0, 2)),
        "tensor": torch.tensor(grid, requires_grad=True).T,
    }
    buffer = make()
    store(buffer, item)
    batch = buffer.sample(1)
    for name, value in item.items():
        assert batch[name][0].tolist() == value.tolist(), name


def test_an_empty_batch_stores_nothing_and_decides_nothing(make):
    buffer = make()
    assert buffer.extend({"x": []}).tolist() == []
    buffer.add({"x": np.ones(3, np.int8)})
    assert buffer.extend({"x": []}, []).dtype == np.int64
    assert (len(buffer), buffer.info().schema) == (1, {"x": Field("int8", 3)})


def test_fields_take_numpy_and_torch_dtypes_and_refuse_others():
    assert Field(np.float32, [2]) == Field(torch.float32, 2) == Field("float32", (2,))
    for dtype, shape in [("float128", ()), (object, ()), ("int8", (-1,)), ("int8", (1.5,))]:
        with pytest.raises(SchemaError, match="a Field has"):
            Field(dtype, shape)

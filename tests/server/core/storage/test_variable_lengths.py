"""Rows of tokens, strings and blobs."""

import re

import httpx
import msgpack
import numpy as np
import pytest
import torch

import replayhub
from harness import until
from replayhub import Field, InvalidRequestError, SchemaError

pytestmark = pytest.mark.also_on_shards

SCHEMA = {"tokens": Field("int32", (None,)), "text": Field("str"), "blob": Field("bytes")}
ITEMS = {
    "tokens": [[], [7, 8, 9], list(range(500))],
    "text": ["", "a", "café"],
    "blob": [b"\0\0", b"", bytes(range(256)) * 5],
}


def plain(value):
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value


def everything(buffer):
    return plain(buffer.get(buffer.ids()).data)


def rows(items):
    return [dict(zip(items, row, strict=True)) for row in zip(*items.values(), strict=True)]


def by_add(buffer, items):
    for row in rows(items):
        buffer.add(row)


def by_batches_of_one(buffer, items):
    for row in rows(items):
        buffer.extend({name: [value] for name, value in row.items()})


def by_writer_add(buffer, items):
    with buffer.writer(batch_size=2) as writer:
        for row in rows(items):
            writer.add(row)


def by_writer_extend(buffer, items):
    with buffer.writer(batch_size=2) as writer:
        writer.extend(items)


def by_vector_writer(buffer, items):
    count = len(next(iter(items.values())))
    with buffer.writer(num_envs=count) as writer:
        writer.add(items, mask=np.arange(count) == 0)
        writer.extend(
            {name: [column] for name, column in items.items()}, mask=[np.arange(count) > 0]
        )


WAYS = [
    replayhub.Buffer.extend,
    replayhub.Buffer.add_episode,
    by_add,
    by_batches_of_one,
    by_writer_add,
    by_writer_extend,
    by_vector_writer,
]


@pytest.mark.parametrize("store", WAYS)
def test_rows_of_any_length_come_back_exactly(make, store):
    buffer = make(schema=SCHEMA)
    store(buffer, ITEMS)
    assert everything(buffer) == ITEMS
    for id_, row in zip(buffer.ids(), rows(ITEMS), strict=True):
        batch = buffer.get([id_])
        assert plain(batch.data) == {name: [value] for name, value in row.items()}
        assert type(batch["tokens"]) is list
        assert batch["tokens"][0].dtype == np.int32
        assert batch["tokens"][0].flags.writeable


@pytest.mark.parametrize("store", WAYS)
@pytest.mark.parametrize(
    ("field", "column"),
    [
        (Field("int32", (2, None)), [[[1], [2, 3]], [[], []], [[4], [5]]]),
        (Field("float16", (None, 2)), [[[1, 2]], [], [[3, 4], [5, 6]]]),
        (Field("bfloat16", (2, None, 1)), [[[[1]], []], [[[2], [3]], [[4]]]]),
        (Field("bool", (None,)), [[True], [False, True]]),
        (Field("uint64", (None,)), [[2**64 - 1], [1, 2]]),
        (Field("int8", (None,)), [[], []]),
        (Field("str", (2,)), [["a", "\0"], ["", "🙂"]]),
        (Field("str", (None,)), [[], ["hi", ""], ["yo"]]),
        (Field("str", (None,)), [["a"], ["NaN"]]),
        (Field("bytes", (2, None)), [[[b"a"], []], [[b"b", b""], [b"c"]]]),
    ],
)
def test_groups_inner_axes_and_lists_of_text(make, store, field, column):
    buffer = make(schema={"x": field})
    store(buffer, {"x": column})
    assert everything(buffer) == {"x": column}
    assert buffer.info().schema == {"x": field}


def test_rows_may_be_arrays_tensors_or_bytearrays(make):
    buffer = make(schema=SCHEMA)
    tokens = np.array([None, None])
    tokens[:] = np.arange(2), torch.arange(3)
    buffer.extend(
        {"tokens": tokens, "text": np.array(["a", "bc"]), "blob": [bytearray(2), bytearray()]}
    )
    buffer.add({"tokens": torch.ones(1), "text": np.str_("d"), "blob": bytearray(b"e")})
    buffer.extend({"tokens": [], "text": [], "blob": []})
    assert everything(buffer) == {
        "tokens": [[0, 1], [0, 1, 2], [1]],
        "text": ["a", "bc", "d"],
        "blob": [b"\0\0", b"", b"e"],
    }


@pytest.mark.parametrize(
    ("field", "column", "stored"),
    [
        (Field("bfloat16", (None,)), [torch.zeros(0, dtype=torch.bfloat16)], [[]]),
        (Field("float32", (None,)), [torch.zeros(0, requires_grad=True)], [[]]),
        (Field("float32", (None, 3)), [[], np.zeros((0, 3))], [[], []]),
        (Field("bytes", (None,)), [[bytearray(b"a"), bytearray(b"b")]], [[b"a", b"b"]]),
        (
            Field("int64", (None,)),
            [torch.tensor([2**53 + 1]), torch.ones(1, dtype=torch.uint64)],
            [[2**53 + 1], [1]],
        ),
    ],
)
def test_rows_that_happen_to_have_one_length_are_taken_like_others(make, field, column, stored):
    buffer = make(schema={"x": field})
    buffer.extend({"x": column})
    assert everything(buffer) == {"x": stored}


@pytest.mark.parametrize(
    ("column", "complaint"),
    [
        ([torch.tensor([2**53 + 1]), torch.ones(1)], "no dtype holds"),
        ([np.ma.array([1, 2], mask=[0, 1])] * 2, "mask would be lost"),
    ],
)
def test_rows_that_happen_to_have_one_length_lose_nothing(make, column, complaint):
    with pytest.raises(SchemaError, match=complaint):
        make(schema={"x": Field("int64", (None,))}).extend({"x": column})


def test_a_first_write_sets_text_and_uneven_fields(make):
    buffer = make()
    buffer.extend({**ITEMS, "scores": [[0.5], [], [1, 2]], "reward": ["good", "bad", "good"]})
    assert buffer.info().schema == {
        **SCHEMA,
        "tokens": Field("int64", (None,)),
        "scores": Field("float32", (None,)),
        "reward": Field("str"),
    }


@pytest.mark.parametrize("store", WAYS)
@pytest.mark.parametrize(
    ("first", "other", "cure"),
    [
        (np.zeros(3, np.int32), [1], "Field('int32', (None,))"),
        (np.zeros((2, 3), np.int32), [[1], [2, 3]], "Field('int32', (2, None))"),
        (np.zeros((2, 3), np.int32), [[1, 2, 3]], "Field('int32', (None, 3))"),
        (["a", "b"], ["c"], "Field('str', (None,))"),
    ],
)
def test_a_new_length_in_a_fixed_field_shows_the_field_that_takes_it(
    make, store, first, other, cure
):
    buffer = make()
    buffer.add({"x": first})
    with pytest.raises(SchemaError, match=f"field 'x' .*{re.escape(cure)}"):
        store(buffer, {"x": [other, other]})
    assert len(buffer) == 1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"tokens": [0.5]}, "'tokens' has the value 0.5"),
        ({"tokens": [2**31]}, "'tokens' has the value 2147483648"),
        ({"tokens": 3}, r"'tokens' has shape \(\)"),
        ({"tokens": [[1], [2, 3]]}, r"'tokens' has shape \(2, None\)"),
        ({"tokens": "123"}, "'tokens' holds str"),
        ({"tokens": [1, "2"]}, "'tokens' is"),
        ({"text": 1}, "'text' holds int64"),
        ({"text": None}, "'text' is None, but must be text"),
        ({"tokens": [[[1], [2, 3]], [[4]]]}, "'tokens' is .* only one axis may vary"),
        ({"text": []}, r"'text' has shape \(0,\)"),
        ({"text": b"a"}, "'text' holds bytes"),
        ({"text": ["a", 1]}, "'text' is not str"),
        ({"text": ["a"]}, r"'text' has shape \(1,\)"),
        ({"text": "\ud800"}, "'text' is not str"),
        ({"blob": "a"}, "'blob' holds str"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(make, change, complaint):
    buffer, good = make(schema=SCHEMA), rows(ITEMS)[1]
    with buffer.writer() as writer:
        writer.add(good)
        for add in (buffer.add, writer.add):
            with pytest.raises(SchemaError, match=complaint):
                add({**good, **change})
    assert len(buffer) == 1


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("int8", (None, None)), ("str", (None, 2)), ("int8", (0, None)), ("int8", None)],
)
def test_impossible_fields_are_refused(dtype, shape):
    with pytest.raises(SchemaError):
        Field(dtype, shape)


def test_reusing_an_array_after_a_write_changes_nothing(make):
    buffer, tokens = make(schema={"tokens": Field("int32", (None,))}), np.arange(3, dtype=np.int32)
    with buffer.writer() as writer:
        writer.add({"tokens": tokens})
        writer.extend({"tokens": [tokens]})
        tokens[:] = 9
    with buffer.batches(1) as batches:
        batches.update(buffer.ids()[:1], {"tokens": tokens[None]})
        tokens[:] = 5
    assert everything(buffer) == {"tokens": [[9, 9, 9], [0, 1, 2]]}


def test_update_changes_lengths(make):
    buffer = make(schema=SCHEMA)
    ids = buffer.extend(ITEMS)
    buffer.update([ids[[2, 0]]], {"tokens": [[[1], [2, 3]]], "text": [["long" * 200, "b"]]})
    assert everything(buffer) == {
        **ITEMS,
        "tokens": [[2, 3], [7, 8, 9], [1]],
        "text": ["b", "a", "long" * 200],
    }


@pytest.mark.parametrize("convert", [lambda batch: batch, replayhub.Batch.torch])
def test_padded(make, convert):
    buffer = make(
        schema={"a": {"rows": Field("int32", (None,))}, "groups": Field("uint8", (2, None))}
    )
    ids = buffer.extend(
        {"a": {"rows": [[1, 2], [], [3]]}, "groups": [[[1], []], [[], []], [[2], [3, 4]]]}
    )
    batch = convert(buffer.get(ids))
    values, mask = batch.padded("a.rows")
    assert type(values) is type(mask) is type(batch.weights)
    assert str(values.dtype).endswith("int32")
    assert plain((values, mask)) == ([[1, 2], [0, 0], [3, 0]], [[1, 1], [0, 0], [1, 0]])
    left = batch.padded(("a", "rows"), value=-100, side="left")
    assert plain(left) == ([[1, 2], [-100, -100], [-100, 3]], [[1, 1], [0, 0], [0, 1]])
    assert plain(batch.padded("groups", 9)[0]) == [
        [[1, 9], [9, 9]],
        [[9, 9], [9, 9]],
        [[2, 9], [3, 4]],
    ]
    assert convert(buffer.get([])).padded("groups")[0].shape == (0, 2, 0)
    assert convert(buffer.get(ids[1:2])).padded("a.rows")[1].shape == (1, 0)
    for name, options in [("groups", {"value": -1}), ("groups", {"side": "top"}), ("a", {})]:
        with pytest.raises(InvalidRequestError):
            batch.padded(name, **options)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_padded_tensors_of_wide_unsigned_tokens(make, dtype):
    buffer, most = make(schema={"x": Field(dtype, (None,))}), int(np.iinfo(dtype).max)
    values, _ = buffer.get(buffer.extend({"x": [[most], [1, 2]]})).torch().padded("x", most - 1)
    assert (values.dtype, values.tolist()) == (getattr(torch, dtype), [[most, most - 1], [1, 2]])


def test_torch_leaves_text_as_text(make):
    buffer = make(schema=SCHEMA)
    batch = buffer.get(buffer.extend(ITEMS)).torch()
    assert plain(batch.data) == ITEMS
    assert batch["tokens"][1].dtype == torch.int32
    assert batch.torch("meta")["tokens"][1].is_meta
    assert "tokens: int32[None], text: str[]" in repr(batch)
    with pytest.raises(InvalidRequestError, match="'text' is str"):
        batch.padded("text")


def test_concat_and_epochs_join_lists(make):
    buffer = make(schema=SCHEMA)
    batch = buffer.get(buffer.extend(ITEMS))
    joined = replayhub.concat([batch, buffer.get([]), batch])
    assert plain(joined.data) == {name: column * 2 for name, column in ITEMS.items()}
    assert joined.padded("tokens")[0].shape == (6, 500)
    joined["tokens"][1][0] = 0
    assert batch["tokens"][1][0] == 7
    (merged,) = buffer.epoch(2, "merge")
    assert sorted(merged["text"]) == ITEMS["text"]


def test_n_step_windows_and_episodes(make):
    schema = {"obs": Field("str"), "next_obs": Field("str"), "reward": Field("float32")}
    buffer = make(schema={**schema, "tokens": Field("int16", (None,))})
    steps = {"obs": ["a", "bb", "c"], "next_obs": ["bb", "c", "end"], "reward": [1, 2, 4]}
    buffer.add_episode({**steps, "tokens": [[1], [2, 2], [3]]})

    batch = buffer.sample(3, replace=False, n_step=2, gamma=0.5)
    found = zip(batch["obs"], batch["next_obs"], batch["reward"].tolist(), strict=True)
    assert sorted(found) == [("a", "c", 2), ("bb", "end", 4), ("c", "end", 4)]

    batch = buffer.sample(3, replace=False, sequence_length=2, pad=True, first_only=["next_obs"])
    assert sorted(zip(batch["obs"], plain(batch["tokens"]), batch["next_obs"], strict=True)) == [
        (["a", "bb"], [[1], [2, 2]], "bb"),
        (["bb", "c"], [[2, 2], [3]], "c"),
        (["c", ""], [[3], []], "end"),
    ]
    assert batch.padded("tokens")[0].shape == (3, 2, 2)

    for (episode,) in (buffer.sample_episodes(1), buffer.episodes()):
        assert episode["obs"] == steps["obs"]
        assert episode.padded("tokens")[1].sum() == 4


def test_hindsight_passes_text_in_info(make):
    buffer, seen = make(), []
    goal = {"achieved_goal": [[1.0], [2.0]], "desired_goal": [[0.0], [0.0]]}
    buffer.add_episode(
        {"obs": goal, "next_obs": goal, "reward": [0, 0], "info": {"why": ["a", "b"]}}
    )

    def reward(achieved, desired, info):
        seen.extend(zip(achieved[:, 0].tolist(), info["why"], strict=True))
        return np.zeros(len(achieved))

    buffer.sample(50, hindsight=replayhub.Hindsight(reward))
    assert set(seen) == {(1, "a"), (2, "b")}


def test_published_trees_may_hold_text(client):
    tree = {"name": "café", "tags": ["a", "b"], "rows": [[1], [2, 3]], "raw": b"\0"}
    client.publish("with-text", tree)
    assert client.fetch("with-text").value == tree


def test_a_writer_sends_by_bytes_when_items_are_large(make):
    buffer = make(schema={"blob": Field("bytes")})
    with buffer.writer(flush_interval=1000) as writer:
        for _ in range(3):
            writer.add({"blob": bytes(3 << 20)})
        until(lambda: len(buffer) == 3)
        writer.extend({"blob": [bytes(5 << 20)] * 3})
        until(lambda: len(buffer) == 5)


def test_a_reply_that_would_be_too_large_is_refused_and_counts_nothing(make):
    buffer = make(schema={"blob": Field("bytes")})
    buffer.add({"blob": bytes(2 << 20)})
    with pytest.raises(InvalidRequestError, match="the limit is 1 GiB"):
        buffer.sample(1000)
    assert buffer.info().sampled == 0


@pytest.mark.one_server("it speaks HTTP itself")
def test_json_carries_text_and_uneven_rows_both_ways(client, make):
    source, copy = make(schema=SCHEMA), make()
    ids = source.extend(ITEMS).tolist()

    def post(buffer, verb, **body):
        url = f"{client.url}/v1/buffers/{buffer.name}/{verb}"
        return httpx.post(url, json=body, trust_env=False).raise_for_status().json()

    leaves = post(source, "get", ids=ids)["items"]
    assert leaves[0]["lengths"]["data"] == [0, 3, 500]
    assert leaves[1] == {"path": ["text"], "dtype": "str", "shape": [3], "data": ITEMS["text"]}
    post(copy, "store", items=leaves)
    assert everything(copy) == ITEMS
    post(source, "update", ids=ids[:2], fields={"tokens": [[1], []], "text": ["NaN", "<b>"]})
    assert everything(source)["text"] == ["NaN", "<b>", "café"]


@pytest.mark.parametrize(
    ("dtype", "data", "lengths", "complaint"),
    [
        ("str", "é".encode(), [1, 1], "middle of a character"),
        ("str", b"\xff", [1], "not valid str"),
        ("str[]", b"\x91\x01", [2], r"not valid str\[\]"),
        ("bytes", b"abc", [1, 1], "add up to 3"),
        ("uint8", b"abc", [4, -1], "add up to 3"),
        ("str", b"abc", None, "needs lengths"),
    ],
)
@pytest.mark.one_server("it speaks HTTP itself")
def test_malformed_cells_are_refused(client, make, dtype, data, lengths, complaint):
    buffer = make()
    leaf = {"path": ["x"], "dtype": dtype, "shape": [len(data)], "data": data}
    if lengths is not None:
        packed = np.array(lengths, "<i8").tobytes()
        leaf["lengths"] = {"dtype": "int64", "shape": [len(lengths)], "data": packed}
    url = f"{client.url}/v1/buffers/{buffer.name}/store"
    reply = httpx.post(url, content=msgpack.packb({"items": [leaf]}), trust_env=False)
    assert reply.status_code == 400
    assert re.search(complaint, reply.json()["error"]["message"])
    assert buffer.info().schema is None


def ragged_leaf(name, values, lengths, /, **changes):
    packed = {"dtype": "int64", "shape": [len(lengths)], "data": np.array(lengths, "<i8").tobytes()}
    array = {"dtype": values.dtype.name, "shape": values.shape, "data": values.tobytes()}
    return {"path": [name], **array, "lengths": packed, **changes}


@pytest.mark.parametrize(
    ("lengths", "changes", "complaint"),
    [
        ([1, 1], {}, "add up to 3"),
        ([4, -1], {}, "add up to 3"),
        ([2**61 + 1, 2], {}, "add up to 3"),
        ([1, 1, 1], {}, "has 3 rows"),
        ([1, 2], {"shape": [4, 2]}, "takes 32"),
        ([2, 4], {"shape": [6, 1]}, "has shape"),
        ([1, 2], {"lengths": {"dtype": "int64", "shape": [2], "data": bytes(8)}}, "takes 16"),
    ],
)
@pytest.mark.one_server("it speaks HTTP itself")
def test_rows_with_the_schemas_dtypes_are_checked_too(client, make, lengths, changes, complaint):
    buffer = make(schema={"mask": Field("bool", (None,)), "pairs": Field("int32", (None, 2))})
    mask, pairs = np.array([True, False]), np.arange(6, dtype=np.int32).reshape(3, 2)

    def send(*leaves):
        url = f"{client.url}/v1/buffers/{buffer.name}/store"
        return httpx.post(url, content=msgpack.packb({"items": leaves}), trust_env=False)

    sound = ragged_leaf("mask", mask, [2, 0]), ragged_leaf("pairs", pairs, [1, 2])
    assert complaint in send(sound[0], ragged_leaf("pairs", pairs, lengths, **changes)).text
    assert "0 or 1" in send(sound[0] | {"data": b"\0\2"}, sound[1]).text
    assert send(*sound).status_code == 200
    assert everything(buffer) == {
        "mask": [[True, False], []],
        "pairs": [[[0, 1]], [[2, 3], [4, 5]]],
    }

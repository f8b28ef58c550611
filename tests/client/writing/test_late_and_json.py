import math

import numpy as np
import pytest

from replayhub import Field, SchemaError
from replayhub._transport.retry import RetryState

pytestmark = pytest.mark.also_on_shards

LATE = {
    "x": Field("int64"),
    "reward": Field("float32", late=True),
    "judge": {"notes": Field("str", late=True), "marks": Field("int32", (None,), late=True)},
}
JSON = {"x": Field("int64"), "chat": Field("json"), "meta": {"tools": Field("json", late=True)}}
VALUES = [{"role": "user", "n": [1, 2.5]}, [{"a": None}, {}], {}, [], "text", 7, None, [[1], [2]]]


def by_x(buffer):
    batch = buffer.get(buffer.ids())
    return batch.select(np.argsort(batch["x"]))


def late_item(x):
    """The bits of x say which late fields it has."""
    judge = {"notes": f"n{x}"} if x & 2 else {}
    judge |= {"marks": np.full(x % 3, x, np.int32)} if x & 4 else {}
    return {"x": x} | ({"reward": x + 0.5} if x & 1 else {}) | ({"judge": judge} if judge else {})


@pytest.mark.parametrize("batch_size", [1, 5, 1024])
def test_each_item_may_lack_other_late_fields(make, batch_size):
    buffer = make(capacity=60, schema=LATE)
    with buffer.writer(batch_size=batch_size, flush_interval=math.inf) as writer:
        for x in range(48):
            writer.add(late_item(x))
    batch, xs = by_x(buffer), range(48)
    assert batch["x"].tolist() == list(xs)
    for name, bit in (("reward", 1), ("judge.notes", 2), ("judge.marks", 4)):
        assert batch.missing[name].tolist() == [not x & bit for x in xs]
    assert batch["reward"].tolist() == [x + 0.5 if x & 1 else 0 for x in xs]
    assert batch["judge.notes"] == [f"n{x}" if x & 2 else "" for x in xs]
    marks = [[x] * (x % 3) if x & 4 else [] for x in xs]
    assert [row.tolist() for row in batch["judge.marks"]] == marks


@pytest.mark.parametrize("frames", [None, {"picture": None}])
def test_blocks_with_and_without_a_late_field_share_a_request(make, frames):
    schema = {"x": Field("int64"), "picture": Field("uint8", (4, 4), late=True)}
    buffer = make(capacity=60, schema=schema, frames=frames)
    with buffer.writer(batch_size=7, flush_interval=math.inf) as writer:
        for start in range(0, 20, 5):
            x = np.arange(start, start + 5)
            pictures = {"picture": np.full((5, 4, 4), start + 1, np.uint8)} if start % 2 else {}
            writer.extend({"x": x} | pictures, priorities=x + 1)
    batch = by_x(buffer)
    assert batch.missing["picture"].tolist() == ([True] * 5 + [False] * 5) * 2
    assert batch["picture"][:, 0, 0].tolist() == [0] * 5 + [6] * 5 + [0] * 5 + [16] * 5
    assert batch.priorities.tolist() == list(range(1, 21))


def test_a_vector_writer_may_leave_late_fields_out(make):
    buffer = make(schema=LATE)
    with buffer.writer(num_envs=2) as writer:
        writer.add({"x": [0, 1]})
        writer.add({"x": [2, 3], "reward": [2, 3]}, mask=[False, True])
    batch = by_x(buffer)
    assert batch["x"].tolist() == [0, 1, 3]
    assert batch.missing["reward"].tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"reward": 1.0}, "'x' is missing"),
        ({"x": 1, "rewrd": 1.0}, "'rewrd' is not a field"),
        ({"x": 1, "judge": {"note": "a"}}, "'judge.note' is not a field"),
        ({"x": 1, "reward": [1.0, 2.0]}, "'reward' has shape"),
        ({"x": 1, "reward": None}, "'reward' is None"),
    ],
)
def test_a_wrong_late_field_is_not_taken_for_a_missing_one(make, item, message):
    buffer = make(schema=LATE)
    with buffer.writer() as writer:
        writer.add({"x": 0})
        with pytest.raises(SchemaError, match=message):
            writer.add({"judge": {"notes": "a"}} | item)
    assert len(buffer) == 1


def test_json_values_come_back_as_they_were_added(make):
    buffer = make(schema=JSON)
    with buffer.writer() as writer:
        for x, value in enumerate(VALUES):
            writer.add({"x": x, "chat": value} | ({"meta": {"tools": value}} if x % 2 else {}))
        with pytest.raises(SchemaError, match="'chat' has nan"):
            writer.add({"x": -1, "chat": {"a": math.nan}})
    batch = by_x(buffer)
    assert batch["chat"] == VALUES
    assert batch["meta.tools"] == [value if x % 2 else None for x, value in enumerate(VALUES)]
    assert batch.missing["meta.tools"].tolist() == [True, False] * 4


@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_writers_first_call_may_be_a_block_of_json(make, num_envs):
    buffer, x = make(schema=JSON), np.arange(8)
    block = {"x": x, "chat": VALUES}
    if num_envs:
        block = {"x": x.reshape(4, 2), "chat": [VALUES[n : n + 2] for n in range(0, 8, 2)]}
    with buffer.writer(num_envs=num_envs) as writer:
        writer.extend(block)
    assert by_x(buffer)["chat"] == VALUES


def test_a_handle_forgets_the_json_fields_of_a_buffer_that_is_made_anew(client, make):
    old = make(schema={"chat": Field("json")})
    client.delete_buffer(old.name)
    new = client.create_buffer(old.name, capacity=9)
    old.add({"chat": {"turns": 2}})
    assert new.info().schema == {"chat": {"turns": Field("int64")}}


def test_todays_sdk_is_not_taken_for_the_first_without_its_user_agent(make, monkeypatch):
    buffer, head = make(schema=LATE), RetryState.head

    def as_a_proxy_might_pass_it_on(*arguments):
        return head(*arguments).replace(b"user-agent:", b"x-removed:")

    monkeypatch.setattr(RetryState, "head", as_a_proxy_might_pass_it_on)
    buffer.add({"x": 1})
    assert buffer.info().schema == LATE

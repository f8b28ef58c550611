"""Groups, versions and the log of drops, as the SDK shows them."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

from harness import contents, numbered, until
from replayhub import Field, InvalidRequestError, SchemaError

NO_DROPS = {"stale": 0, "timeout": 0, "equal": 0, "undeliverable": 0}
SCORED = {"prompt": Field("str"), "reward": Field("float32", late=True)}


def test_two_writers_never_mix_their_groups(make, background):
    queue = make("queue", 100, group_by="prompt", group_size=8)

    def write(first):
        with queue.writer(batch_size=5) as writer:
            for prompt in range(first, 100, 2):
                writer.extend({"prompt": np.full(8, prompt)})

    writers = [background(write, first) for first in (0, 1)]
    groups = sorted(queue.sample(1)["prompt"].tolist() for _ in range(100))
    assert groups == [[prompt] * 8 for prompt in range(100)]
    for writer in writers:
        writer.result()


def test_info_and_the_log_say_where_each_group_stands(make):
    queue = make(
        "queue", 20, schema=SCORED, group_by=("prompt",), group_size=2, drop_if_equal="reward"
    )
    queue.extend({"prompt": ["ready", "equal", "equal", "ready"], "reward": [0, 1, 1, 1]})
    queue.extend({"prompt": ["open", "unscored", "unscored"]})
    info = queue.info()
    assert (info.open_groups, info.unscored_groups, info.ready_groups) == (1, 1, 1)
    assert (info.missing, info.reserved_slots) == ({"reward": 3}, 1)
    assert (info.dropped, info.dropped_items) == (NO_DROPS | {"equal": 1}, 2)
    (equal,) = queue.dropped()
    assert (equal.key, equal.reason) == ("equal", "equal")
    with pytest.raises(dataclasses.FrozenInstanceError):
        equal.key = "other"

    queue.configure(group_timeout=0.01)
    until(lambda: len(queue) == 2)
    later = queue.dropped(after=equal.number)
    assert [(drop.key, drop.reason) for drop in later] == [
        ("open", "timeout"),
        ("unscored", "timeout"),
    ]
    assert queue.take(1)["prompt"] == ["ready", "ready"]


@pytest.mark.parametrize(
    ("last", "sizes"), [("short", [6, 6, 2]), ("merge", [6, 8]), ("drop", [6, 6])]
)
def test_an_epoch_counts_whole_groups(make, last, sizes):
    buffer = make(group_by="prompt", group_size=2)
    buffer.extend({"prompt": [*range(8), *range(7)]})
    batches = list(buffer.epoch(3, last))
    assert list(map(len, batches)) == sizes
    pairs = np.concatenate([batch["prompt"] for batch in batches]).reshape(-1, 2)
    assert (pairs[:, 0] == pairs[:, 1]).all()
    assert len(set(pairs[:, 0]) - {7}) == len(pairs)


def test_a_group_larger_than_the_capacity_is_refused(client):
    with pytest.raises(InvalidRequestError, match="capacity"):
        client.create_buffer("b", capacity=7, group_by="prompt", group_size=8)
    assert client.buffers() == []


@pytest.mark.also_on_shards
def test_stale_items_are_dropped_now_and_as_they_arrive(make):
    buffer = make(capacity=12, roles={"version": "x"})
    assert (buffer.info().dropped, buffer.dropped()) == (NO_DROPS, [])
    ids = buffer.extend(numbered(-2, 10))
    buffer.configure(min_version=7)
    first = buffer.dropped()
    assert sorted(drop.key for drop in first) == sorted(ids[:9])
    stale = buffer.add({"x": 6})
    (drop,) = buffer.dropped(after=first[-1].number)
    assert (drop.key, drop.reason) == (stale, "stale")
    info = buffer.info()
    assert (info.dropped, info.dropped_items) == (NO_DROPS | {"stale": 10}, 10)
    assert (info.version_range, info.version_counts) == ((7, 9), {7: 1, 8: 1, 9: 1})
    buffer.configure(min_version=None)
    buffer.add({"x": 0})
    assert contents(buffer) == [7, 8, 9, 0]


@pytest.mark.also_on_shards
def test_following_the_log_gives_each_drop_once_while_more_come(make, background):
    buffer, seen = make(capacity=300, min_version=1), []
    stores = [
        background(lambda: [buffer.extend({"version": [0] * 50}) for _ in range(15)])
        for _ in range(3)
    ]
    finished = False
    while not finished:
        finished = all(store.done() for store in stores)
        seen += buffer.dropped(seen[-1].number if seen else 0)
    ids = np.concatenate([part for store in stores for part in store.result()])
    assert sorted(drop.key for drop in seen) == sorted(ids)
    assert (np.diff([drop.number for drop in seen]) > 0).all()
    assert buffer.dropped() == seen
    assert buffer.dropped(seen[999].number) == seen[1000:]
    with pytest.raises(InvalidRequestError, match="after is -1"):
        buffer.dropped(-1)


@pytest.mark.also_on_shards
def test_the_end_flag_of_a_stand_alone_item_can_be_updated(make):
    buffer = make()
    ids = buffer.extend({"done": [False]})
    buffer.update(ids, {"done": [True]})
    assert buffer.get(ids)["done"].tolist() == [True]


@pytest.mark.also_on_shards
def test_json_goes_through_every_call_that_takes_fields(client, make):
    buffer = make(schema={"x": Field("int64"), "meta": {"chat": Field("json")}})
    chats = [[{"role": "user", "content": "é"}], {"a": {"b": 1}}, None, [1, 2], "text"]
    # A handle that was unpickled has not seen the schema.
    first = pickle.loads(pickle.dumps(buffer)).add({"x": 0, "meta": {"chat": chats[0]}})
    ids = [first, *copy.copy(buffer).extend({"x": [1, 2, 3, 4], "meta": {"chat": chats[1:]}})]
    assert buffer.get(ids)["meta.chat"] == chats
    copy.copy(buffer).update(ids[:2], {"meta": {"chat": [{"k": 1}, {"k": 2}]}})
    with buffer.batches(1) as batches:
        batches.update(ids[2:4], {"meta": {"chat": [[3], [4]]}})
    expected = [{"k": 1}, {"k": 2}, [3], [4], "text"]
    assert buffer.get(ids)["meta.chat"] == expected

    deep = []
    for _ in range(1000):
        deep = [deep]
    for bad in (deep, {1, 2}):
        with pytest.raises(SchemaError, match=r"meta\.chat"):
            buffer.add({"x": 5, "meta": {"chat": bad}})
    assert buffer.get(buffer.ids())["meta.chat"] == expected

    client.delete_buffer(buffer.name)
    schema = {"x": Field("int64"), "meta": {"chat": {"k": Field("int64")}}}
    client.create_buffer(buffer.name, capacity=3, schema=schema)
    nested = buffer.add({"x": 0, "meta": {"chat": {"k": 1}}})
    assert buffer.get([nested])["meta.chat.k"].tolist() == [1]


@pytest.mark.parametrize("kind", ["queue", "uniform"])
def test_a_group_larger_than_max_bytes_is_refused_and_evicts_nothing(make, kind):
    schema = {"k": Field("int64"), "text": Field("str"), "note": Field("str", late=True)}
    buffer = make(kind, 100, max_bytes=4000, group_by="k", group_size=2, schema=schema)
    ids = buffer.extend({"k": [1, 1, 2], "text": ["a", "b", "c" * 2500]}).tolist()
    for call in (
        lambda: buffer.extend({"k": [3, 3], "text": ["d" * 2500] * 2}, timeout=0),
        lambda: buffer.add({"k": 2, "text": "d" * 1600}, timeout=0),
        lambda: buffer.update(ids[:2], {"note": ["d" * 2500] * 2}),
    ):
        with pytest.raises(InvalidRequestError, match=r"a group of .* max_bytes is 4,000"):
            call()
    assert (buffer.ids().tolist(), buffer.info().missing) == (ids, {"note": 3})
    # A value that is replaced does not count, and nor does an earlier group with the same key.
    buffer.update(ids[2:], {"text": ["c" * 2600]})
    if kind == "uniform":
        buffer.extend({"k": [2, 2], "text": ["d", "e" * 2500]})

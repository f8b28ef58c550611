"""`add_field`."""

import asyncio
import threading

import httpx
import numpy as np
import pytest

import replayhub
from harness import chains, contents, numbered, steps, until
from replayhub import ConflictError, Field, InvalidRequestError, MemoryLimitError, SchemaError
from replayhub._options import add_field_request
from replayhub.protocol import commands

pytestmark = pytest.mark.also_on_shards

# A field, its default, that as it is read back, and another value.
KINDS = {
    "number": (Field("float32"), 0.5, 0.5, 2.0),
    "zero": (Field("int8", (2,)), 0, [0, 0], [1, 2]),
    "broadcast": (Field("uint8", (2, 3)), [1, 2, 3], [[1, 2, 3]] * 2, [[7] * 3] * 2),
    "wide": (Field("uint8", (5000,)), 9, [9] * 5000, [1] * 5000),
    "bool": (Field("bool"), True, True, False),
    "row": (Field("int32", (None,)), [4, 5], [4, 5], [6]),
    "empty row": (Field("int32", (None,)), [], [], [6]),
    "text": (Field("str"), "é" * 40, "é" * 40, ""),
    "texts": (Field("str", (None,)), ["a", ""], ["a", ""], ["b"]),
    "bytes": (Field("bytes"), b"\0\xff", b"\0\xff", b"x"),
    "json": (Field("json"), {"a": [None]}, {"a": [None]}, {}),
    "null": (Field("json"), None, None, {"b": 1}),
}


def column(buffer, name="new"):
    """In the order of the field `x`."""
    rows = buffer.get(buffer.ids())
    values = [v.tolist() if isinstance(v, np.ndarray | np.generic) else v for v in rows[name]]
    return [values[row] for row in np.argsort(rows["x"])]


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_store_may_leave_the_field_out_or_give_it(make, client, kind):
    field, default, read, other = KINDS[kind]
    buffer = make(capacity=60)
    ids = buffer.extend(numbered(0, 3))
    running = buffer.writer()
    running.add({"x": 3})
    client.buffer(buffer.name).add_field("new", field, default)
    assert buffer.info().schema == {"x": Field("int64"), "new": field}
    buffer.add({"x": 4})
    buffer.add({"x": 5, "new": other})
    with running:
        running.add({"x": 6})
        running.flush()
        running.add({"x": 7, "new": other})
        running.add({"x": 8})
    with buffer.writer() as later:
        later.extend(numbered(9, 11))
        later.extend({"x": [11], "new": [other]})
    buffer.update(ids[1:2], {"new": [other]})
    assert column(buffer) == [other if x in (1, 5, 7, 11) else read for x in range(12)]


def test_a_shared_default_lasts_until_its_last_item_goes(make):
    buffer = make(capacity=30)
    ids = buffer.extend(numbered(0, 30))
    buffer.add_field("new", Field("str"), "d" * 1000)
    assert buffer.info().stored_bytes < 4000
    buffer.delete(ids[:28])
    buffer.extend({"x": np.arange(30, 40), "new": ["o" * 1000] * 10})
    assert column(buffer) == ["d" * 1000] * 2 + ["o" * 1000] * 10
    buffer.delete(buffer.ids())
    assert buffer.info().stored_bytes == 0


@pytest.mark.parametrize(
    ("item", "name", "after"),
    [
        ({"obs": {"a": 1}}, "obs.b", {"obs": {"a": 1, "b": 7}}),
        ({"x": 1}, "info.task.id", {"x": 1, "info": {"task": {"id": 7}}}),
        ({"x": 1}, ("a.b",), {"x": 1, "a.b": 7}),
        ({"obs.a": 1}, "obs.b", {"obs.a": 1, "obs.b": 7}),
        ({"obs": (1, 2)}, "obs.2", {"obs": (1, 2, 7)}),
    ],
    ids=str,
)
def test_a_name_may_be_nested(make, item, name, after):
    buffer = make()
    buffer.add(item)
    for _ in range(2):
        buffer.add_field(name, Field("int64"), 7)
    with buffer.writer() as writer:
        writer.add(item)
        writer.add(after)
    assert [dict(buffer.get(one)) for one in buffer.ids()[:, None]] == [after] * 3


@pytest.mark.parametrize(
    ("name", "field", "default", "error", "message"),
    [
        ("x", Field("int64"), 0, ConflictError, "has field 'x' already"),
        ("had", Field("int8"), 1, ConflictError, "already, as Field"),
        ("had", Field("int64"), 2, ConflictError, "with another default"),
        ("x.y", Field("int64"), 0, SchemaError, "both an array and the parent"),
        ("a..b", Field("int64"), 0, SchemaError, "key '' in field 'a' is not allowed"),
        ("a\n", Field("int64"), 0, SchemaError, "is not allowed"),
        ("a." * 40, Field("int64"), 0, SchemaError, "1 to 16 keys"),
        (3, Field("int64"), 0, SchemaError, "must be a string"),
        ("new", "int64", 0, SchemaError, "must be a replayhub.Field"),
        ("new", Field("int64", late=True), 0, SchemaError, "late field waits"),
        ("truncated", Field("bool"), False, SchemaError, "is an end flag"),
        ("new", Field("int8"), 300, SchemaError, "default does not fit"),
        ("new", Field("int8"), "a", SchemaError, "default does not fit"),
        ("new", Field("int8", (3,)), [1, 2], SchemaError, "default does not fit"),
        ("new", Field("int8"), None, SchemaError, "the default"),
        ("new", Field("bytes"), bytes(2 << 20), InvalidRequestError, "the limit is 1 MiB"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_field_changes_nothing(make, name, field, default, error, message):
    buffer = make(capacity=300)
    buffer.extend(numbered(0, 3))
    buffer.add_field("had", Field("int64"), 1)
    with pytest.raises(error, match=message):
        buffer.add_field(name, field, default)
    assert (list(buffer.info().schema), column(buffer, "had")) == (["x", "had"], [1] * 3)


@pytest.mark.in_memory("on disk, it would fit")
def test_a_field_that_passes_the_memory_limit_is_refused(make):
    buffer = make(capacity=300, schema={"x": Field("int64")})
    with pytest.raises(MemoryLimitError, match="--max-memory"):
        buffer.add_field("new", Field("uint8", (2**27,)), 0)
    assert list(buffer.info().schema) == ["x"]


def test_a_buffer_needs_a_schema_and_has_a_limit(make):
    with pytest.raises(SchemaError, match="has no fields yet"):
        make().add_field("new", Field("int64"), 0)
    buffer = make(schema={"x": Field("int64"), "late": Field("int8", late=True)})
    for number in range(31):
        buffer.add_field(f"f{number}", Field("int8"), number)
    with pytest.raises(SchemaError, match="32 fields that are late or were added"):
        buffer.add_field("new", Field("int8"), 0)
    with buffer.writer() as writer:
        writer.add({"x": 0, "f30": -1})
        writer.add({"x": 1, "late": 1})
    assert (column(buffer, "f30"), buffer.info().missing) == ([-1, 30], {"late": 1})
    with pytest.raises(SchemaError, match="'x' is missing"):
        buffer.add({"f0": 1})


@pytest.mark.parametrize("num_envs", [None, 1])
def test_a_writer_that_starts_to_give_the_field_stays_in_its_episode(make, num_envs):
    buffer = make(capacity=300)

    def extend(columns):
        writer.extend({k: v[:, None] for k, v in columns.items()} if num_envs else columns)

    with buffer.writer(num_envs=num_envs) as writer:
        extend(steps(0, 2))
        buffer.add_field("new", Field("int64"), -1)
        with pytest.raises(SchemaError, match="'other' is not a field"):
            extend(steps(2, 3) | {"other": np.array([1])})
        extend(steps(2, 4, "terminated") | {"new": np.array([2, 3])})
    assert chains(buffer, sequence_length=4) == [[0, 1, 2, 3]]
    assert column(buffer) == [-1, -1, 2, 3]


@pytest.mark.one_server("shards have no groups")
def test_a_writer_of_groups_starts_to_give_the_field(make):
    queue = make("queue", group_by="x", group_size=2)
    with queue.writer() as writer:
        writer.add({"x": 1})
        queue.add_field("new", Field("str"), "old")
        writer.add({"x": 1, "new": "new"})
    with queue.take(1) as batch:
        queue.add_field("version", Field("int64"), 3)
        assert list(batch["new"]) == ["old", "new"]
        assert queue.info().version_range == (3, 3)


def test_writers_and_prefetching_learners_go_on_meanwhile(make, client, background):
    buffer, stop = make(capacity=600, min_size=30), threading.Event()

    def write():
        with buffer.writer(batch_size=16) as writer:
            while not stop.is_set():
                writer.extend(steps(0, 10, "terminated"))

    def learn():
        with buffer.batches(32, prefetch=4) as batches:
            while "f7" not in (batch := next(batches)):
                batches.update(batch.ids, {"reward": batch["reward"]})
                for name, values in batch.items():
                    assert name[0] != "f" or (values == int(name[1])).all()
            batches.update(batch.ids, {"f7": np.full(32, 7)})

    running = [background(write), background(learn)]
    try:
        with replayhub.Client(client._backend.context.urls) as other:
            for number in range(8):
                sampled = buffer.info().sampled
                until(lambda: buffer.info().sampled > sampled + 200)  # noqa: B023
                other.buffer(buffer.name).add_field(f"f{number}", Field("int64"), number)
        running[1].result(30)
    finally:
        stop.set()
    running[0].result(30)
    assert set(column(buffer, "f3")) == {3}


def test_a_copy_keeps_the_defaults(make, client):
    source = make()
    source.extend(numbered(0, 2))
    source.add_field("image", Field("uint8", (8, 8)), 1)
    source.add_field("new", Field("str"), "d")
    copy = source.copy_to(client, "copy")
    copy.restore(copy.snapshot())
    with copy.writer() as writer:
        writer.add({"x": 2})
    assert column(copy) == ["d"] * 3
    framed = source.copy_to(client, "framed", frames={"image": None})
    framed.add({"x": 2, "image": np.zeros((8, 8), np.uint8)})
    assert column(framed) == ["d"] * 3
    with pytest.raises(SchemaError, match="'image' is missing"):
        framed.add({"x": 3})


def test_a_mixture_has_the_field_once_all_of_its_sources_do(make):
    sources = [make(), make()]
    for source in sources:
        source.extend(numbered(0, 9))
    with replayhub.mix(sources, [0.5, 0.5]).batches(8) as batches:
        next(batches)
        sources[0].add_field("new", Field("int8"), 1)
        assert all(list(next(batches).keys()) == ["x"] for _ in range(10))
        sources[1].add_field("new", Field("int8"), 2)
        batch = [next(batches) for _ in range(10)][-1]
    assert batch["new"].tolist() == (batch.source + 1).tolist()


@pytest.mark.in_memory("on disk, the items share the default")
def test_items_are_evicted_to_fit_max_bytes(make):
    buffer = make(capacity=900, max_bytes=2400)
    buffer.extend(numbered(0, 300))
    buffer.add_field("new", Field("int64", (3,)), 1)
    info = buffer.info()
    assert (info.size, info.evicted, info.stored_bytes) == (75, 225, 2400)
    with pytest.raises(InvalidRequestError, match="can never fit"):
        buffer.add_field("text", Field("str"), "x" * 2400)


def test_a_queue_refuses_a_field_that_would_pass_max_bytes(make):
    queue = make("queue", 900, max_bytes=2400)
    with queue.writer(batch_size=10) as writer:
        writer.extend(numbered(0, 300))
    with pytest.raises(ConflictError, match="would pass max_bytes"):
        queue.add_field("new", Field("int8"), 1)
    assert (len(queue), list(queue.info().schema)) == (300, ["x"])


def test_exist_ok_takes_the_schema_from_before_and_after(make, client):
    first = {"x": Field("int64")}
    buffer = make(schema=first)
    buffer.add_field("new", Field("int8"), 1)
    for schema in (first, first | {"new": Field("int8")}):
        client.create_buffer(buffer.name, capacity=100, schema=schema, exist_ok=True)
    for schema in ({"new": Field("int8")}, first | {"new": Field("int16")}):
        with pytest.raises(ConflictError, match="schema="):
            client.create_buffer(buffer.name, capacity=100, schema=schema, exist_ok=True)


def test_earlier_snapshots_gain_the_field(make):
    buffer = make(capacity=30)
    buffer.snapshot("no schema")
    buffer.extend(numbered(0, 3))
    buffer.snapshot("before")
    buffer.add_field("new", Field("str"), "d")
    buffer.add({"x": 3, "new": "o"})
    buffer.snapshot("after")
    buffer.configure(capacity=60)
    for name, values in (("before", "ddd"), ("no schema", ""), ("after", "dddo")):
        buffer.restore(name)
        buffer.add({"x": 9})
        assert column(buffer) == [*values, "d"]
    buffer.clear()
    buffer.add({"x": 9})
    assert column(buffer) == ["d"]


@pytest.mark.parametrize("durability", ["none", "snapshot", "journal"])
@pytest.mark.parametrize(
    ("saved", "storage"), [(False, "memory"), (True, "memory"), (True, "disk")]
)
def test_the_field_outlives_a_crash(server, durability, saved, storage):
    buffer = server.client().create_buffer("b", capacity=10, durability=durability, storage=storage)
    buffer.extend(numbered(0, 2))
    if saved:
        buffer.snapshot()
    buffer.add_field("new", Field("json"), {"a": 1})
    buffer.add_field("wide", Field("uint8", (5000,)), 9)
    buffer.add_field("version", Field("int64"), 5)
    buffer.configure(min_version=4)
    buffer.add({"x": 2, "new": 7})
    kept = [{"a": 1}, {"a": 1}, 7][: 3 if durability == "journal" else 2 * saved]
    for _ in range(2):
        server.crash()
        assert (len(buffer), buffer.info().problems) == (len(kept), [])
    buffer.extend({"x": [3, 4], "version": [4, 3]})
    assert column(buffer) == [*kept, {"a": 1}]
    assert column(buffer, "wide") == [[9] * 5000] * (len(kept) + 1)


DIES = """
import os
from replayhub_server.service.buffers.jobs import reshaper

save = reshaper.Reshaper._save
reshaper.Reshaper._save = lambda *arguments: (save(*arguments), os._exit(1))
"""


@pytest.mark.parametrize("change", ["field", "capacity"])
def test_a_change_that_the_journal_lacks_is_finished_at_the_start(start_server, background, change):
    server = start_server(prelude=DIES)
    buffer = server.client().create_buffer("b", capacity=10, durability="journal")
    buffer.extend(numbered(0, 5))
    if change == "field":
        call = background(buffer.add_field, "new", Field("int8"), 1)
    else:
        call = background(buffer.configure, capacity=3)
    assert server.process.wait(30) == 1
    server.start()
    call.result(30)
    buffer.add({"x": 5})
    server.crash()
    if change == "field":
        assert column(buffer) == [1] * 6
    else:
        assert (contents(buffer), buffer.info().evicted) == ([3, 4, 5], 3)
    assert buffer.info().problems == []


def test_shards_add_a_field_only_if_all_can(start_server):
    urls = [start_server("--max-memory", limit).url for limit in ("1GiB", "10MiB")]
    buffer = replayhub.Client(urls).create_buffer("b", capacity=1000)
    buffer.extend(numbered(0, 1000))
    with pytest.raises(MemoryLimitError, match=urls[1]):
        buffer.add_field("new", Field("uint8", (10**5,)), 0)
    assert buffer.info().problems == []

    # What a client leaves that dies during the call.
    shard_map = buffer._backend._cache.current().shard_map
    part = {shard_map.shards[0]: add_field_request("new", Field("int8"), 1)}
    shard_map.ask(commands.ADD_FIELD, part, every=True)
    assert "add_field() has reached only some shards" in buffer.info().problems[0]
    assert list(buffer.sample(100).keys()) == list(buffer.info().schema) == ["x"]
    buffer.add_field("new", Field("int8"), 1)
    assert (column(buffer), buffer.info().problems) == ([1] * 1000, [])


def test_a_client_that_sends_only_json_makes_the_same_calls(shared_server, make):
    buffer = make(capacity=3)
    buffer.extend(numbered(0, 2))
    with httpx.Client(base_url=f"{shared_server.url}/v1/buffers/", trust_env=False) as web:

        def call(verb, **body):
            return web.post(f"{buffer.name}/{verb}", json=body).raise_for_status().json()

        assert call("snapshot", name="a b")["name"] == "a b"
        assert web.patch(buffer.name, json={"capacity": 5}).json()["capacity"] == 5
        call("add-field", name="obs.new", dtype="float32", shape=[2], default="Infinity")
        call("add-field", name="text", dtype="str", default="NaN")
        call("add-field", name="meta", dtype="json", default={"data": 1})
        call("add-field", name="row", dtype="int8", shape=[None], default=[])
        call(
            "add-field",
            name="raw",
            dtype="bytes",
            default={"dtype": "bytes", "data": ["AQI="], "shape": []},
        )
        listed = call("added-fields")["fields"]
        assert [one["name"] for one in listed][:2] == [["obs", "new"], ["text"]]
        call("restore", name="a b")
        call("store", items={"x": [2, 3], "text": ["", "b"]}, missing={"text": [True, False]})
        call("delete-snapshot", name="a b")
        call("delete-snapshot", name="a b", missing_ok=True)
        assert web.post(f"{buffer.name}/delete-snapshot", json={"name": "a b"}).status_code == 404
    assert column(buffer, "text") == ["NaN"] * 3 + ["b"]
    names = ("obs.new", "meta", "row", "raw")
    assert [column(buffer, name)[3] for name in names] == [[np.inf] * 2, {"data": 1}, [], b"\1\2"]


def test_the_async_client_makes_the_same_calls(client, make):
    async def change(name):
        async with replayhub.AsyncClient(client._backend.context.urls) as other:
            buffer = await other.buffer(name)
            async with buffer.writer() as writer:
                await writer.add({"x": 0})
                await buffer.snapshot("a")
                await buffer.configure(capacity=200)
                await buffer.add_field("new", Field("int8"), 1)
                await writer.add({"x": 1, "new": 2})
            await buffer.delete_snapshot("a")

    asyncio.run(change((buffer := make()).name))
    assert (column(buffer), buffer.info().capacity) == ([1, 2], 200)


REFUSES = """
from replayhub import StorageError
from replayhub_server.persistence import journal

def append(self, revision, change, reply, append=journal.Journal.append):
    if change.capacity or change.adds_field:
        raise StorageError("no space left")
    append(self, revision, change, reply)

journal.Journal.append = append
"""


def test_a_change_that_the_journal_refuses_is_not_done_after_a_restart_either(start_server):
    server = start_server(prelude=REFUSES)
    buffer = server.client().create_buffer("b", capacity=10, durability="journal")
    buffer.extend(numbered(0, 5))
    with pytest.raises(replayhub.StorageError, match="no space"):
        buffer.add_field("new", Field("str"), "d")
    with pytest.raises(replayhub.StorageError, match="no space"):
        buffer.configure(capacity=2, alpha=0.1)
    for _ in range(2):
        info = buffer.info()
        assert (info.size, info.capacity, info.config["alpha"]) == (5, 10, 0.6)
        assert (list(info.schema), info.problems) == (["x"], [])
        server.crash()

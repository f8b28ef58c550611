"""A copy's options and name, and the calls that are refused."""

import asyncio
import json

import numpy as np
import pytest

import replayhub
from copies import FRAMES, SCHEMA, Actors, before_call, values
from harness import contents, numbered
from replayhub import ConflictError, Field, InvalidRequestError, SchemaError
from replayhub_server.cli import main


@pytest.fixture
def source(on):
    buffer = on(1).create_buffer("a", kind="prioritized", capacity=600, alpha=0.3)
    buffer.extend(numbered(0, 500), np.arange(500))
    return buffer


def names(client):
    return [info.name for info in client.buffers()]


def test_it_has_the_sources_options_as_they_are_now_except_those_given(on, source):
    source.configure(beta=0.9, samples_per_insert=4, tolerance=1e6)
    copy = source.copy_to(on(3), samples_per_insert=None, capacity=np.int64(501))
    changed = {"samples_per_insert": None, "tolerance": None, "capacity": 501}
    assert (copy.name, copy.info().config) == ("a", source.info().config | changed)
    assert on(3).create_buffer("a", capacity=501, beta=0.9, exist_ok=True).info().size == 500


def test_a_kind_brings_its_presets_and_a_sampler_what_it_needs(on, source):
    queue = source.copy_to(on(1), "b", kind="queue")
    assert (queue.sample(3)["x"].tolist(), len(queue)) == ([0, 1, 2], 497)
    assert queue.info().config["alpha"] == 0.3
    assert source.copy_to(on(1), "c", sampler="newest").sample(2)["x"].tolist() == [499, 498]


def test_frames_storage_and_dtypes_may_change(on):
    plain = on(1).create_buffer("a", capacity=99, schema=SCHEMA)
    Actors(plain).run(90)
    coded = plain.copy_to(on(1), "b", frames=FRAMES, storage="disk")
    assert coded.info().stored_bytes < plain.info().stored_bytes / 2
    schema = SCHEMA | {"x": Field("int16")}
    again = coded.copy_to(on(1), "c", frames=None, storage="memory", schema=schema)
    assert values(plain) == values(coded) == values(again)
    assert again.sample(1)["x"].dtype == np.int16


def test_min_version_drops_what_it_says(on):
    source = on(1).create_buffer("a", capacity=600)
    source.extend({"x": np.arange(500), "version": np.arange(500) % 2}, np.arange(500))
    copy = source.copy_to(on(1), "b", min_version=1)
    assert contents(copy) == values(copy)["priorities"] == list(range(1, 500, 2))


@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 499}, ConflictError, "its 500 items do not fit capacity=499"),
        ({"max_bytes": 3000}, ConflictError, "max_bytes=3,000: give a larger max_bytes"),
        ({"max_bytes": 3000, "kind": "queue"}, ConflictError, "give a larger max_bytes"),
        ({"capcity": 5}, InvalidRequestError, "no option 'capcity'"),
        ({"exist_ok": True}, InvalidRequestError, "no option 'exist_ok'"),
        ({"shard": {}}, InvalidRequestError, "no option 'shard'"),
        ({"alpha": object()}, InvalidRequestError, "option 'alpha'"),
        ({"schema": {"y": Field("int64")}}, SchemaError, "'y'"),
        ({"schema": {"x": Field("int8")}}, SchemaError, "int8"),
    ],
)
def test_a_refused_copy_leaves_nothing(
    on, source, shared_server, shared_shards, targets, options, error, message
):
    with pytest.raises(error, match=message):
        source.copy_to(on(targets), "b", **options)
    assert "b" not in names(on(targets))
    assert not [server for server in (shared_server, *shared_shards) if server.files("b")]


def test_open_groups_need_their_reserved_slots(on):
    queue = on(1).create_buffer("a", kind="queue", capacity=12, group_by="x", group_size=4)
    queue.extend({"x": [1, 2, 3]})
    with pytest.raises(ConflictError, match="do not fit capacity=11"):
        queue.copy_to(on(1), "b", capacity=11)
    with pytest.raises(InvalidRequestError, match="group_by cannot work across shards"):
        queue.copy_to(on(3))
    assert contents(queue.copy_to(on(3), group_by=None)) == [1, 2, 3]


@pytest.mark.parametrize("targets", [1, 2, 3])
def test_a_buffer_is_never_replaced(on, source, targets):
    on(3).create_buffer("a", capacity=9)
    with pytest.raises(ConflictError, match="cannot copy 'a' to 'a': buffer 'a' exists already"):
        source.copy_to(on(targets))
    assert (len(source), len(on(3).buffer("a"))) == (500, 0)


def test_the_client_and_the_name_are_checked(on, source):
    with pytest.raises(InvalidRequestError, match="needs the Client"):
        source.copy_to(on(3).url)
    with pytest.raises(InvalidRequestError, match="is not allowed"):
        source.copy_to(on(3), "../b")


@pytest.mark.parametrize("targets", [1, 3])
def test_a_buffer_that_is_created_meanwhile_keeps_the_name(on, source, monkeypatch, targets):
    create = on(targets).create_buffer
    before_call(monkeypatch, "publish-draft", lambda: create("b", capacity=9).add({"x": 7}))
    with pytest.raises(ConflictError, match="a new buffer has taken the name 'b'"):
        source.copy_to(on(targets), "b")
    assert contents(on(targets).buffer("b")) == [7]


@pytest.mark.parametrize("change", ["clear", "restore"])
def test_replacing_the_sources_contents_ends_the_copy(on, source, monkeypatch, change):
    source.snapshot()
    before_call(monkeypatch, "read-instant", getattr(source, change), skipping=1)
    with pytest.raises(ConflictError, match="'a' was cleared, restored, resized"):
        source.copy_to(on(3))
    assert names(on(3)) == []


def test_the_asynchronous_twin_copies_and_a_cancelled_one_leaves_nothing(
    on, source, shared_shards, monkeypatch
):
    async def main():
        async with (
            replayhub.AsyncClient(on(1).url) as here,
            replayhub.AsyncClient(on(3).url) as there,
        ):
            buffer = await here.buffer("a")
            copy = await buffer.copy_to(there, "b", capacity=1000)
            assert (await copy.size(), (await copy.info()).capacity) == (500, 1000)
            with pytest.raises(InvalidRequestError, match="needs an AsyncClient"):
                await buffer.copy_to(on(3))
            task = asyncio.create_task(buffer.copy_to(there, "c"))
            before_call(monkeypatch, "fill-draft", task.cancel, skipping=2)
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(main())
    assert names(on(3)) == ["b"]
    assert not any(server.files("c") for server in shared_shards)


def test_the_command(on, source, capsys):
    def run(*arguments):
        status = main.run(["copy", *arguments, "--url", on(1).url])
        return status, "".join(capsys.readouterr())

    to = on(3).url
    assert run("a", "--to", to) == (0, f"Copied 500 items of buffer 'a' to 'a' at {to}.\n")
    assert values(on(3).buffer("a")) == values(source)
    status, out = run("a", "--name", "b", "--capacity", "1e3", "--kind", "queue", "--json")
    info = json.loads(out)
    assert (status, info["size"], info["capacity"], info["config"]["kind"]) == (
        0,
        500,
        1000,
        "queue",
    )
    assert run("a", "--to", to)[0] == 1
    assert "there is no buffer 'aa'" in run("aa", "--to", to)[1]
    assert "--to URL, --name NAME or both" in run("a")[1]
    assert run("a", "b", "--to", to)[0] == 2

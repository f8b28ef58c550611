"""Groups, late fields and JSON in exports and imports."""

import json

import h5py
import numpy as np
import pytest

from replayhub import ConflictError, Field, InvalidRequestError, ReplayHubError, SchemaError
from replayhub.datasets import load, save

SCHEMA = {
    "x": Field("int64"),
    "chat": Field("json"),
    "reward": Field("float32", late=True),
    "judge": {"marks": Field("int32", (None,), late=True), "why": Field("json", late=True)},
}
VALUES = [{"role": "user", "n": [1, 2.0, "é"]}, [[1], [2]], {}, [], "text", 2**70, None, True]
GROUPS = {"group_by": "key", "group_size": 2, "schema": {"key": Field("str"), "x": Field("int64")}}


def fill(buffer):
    with buffer.writer() as writer:
        for x, value in enumerate(VALUES):
            judge = {"judge": {"marks": [x] * (x % 3), "why": value}} if x % 3 != 1 else {}
            writer.add({"x": x, "chat": value} | ({"reward": x} if x % 2 == 0 else {}) | judge)
        writer.end_episode()
    return buffer


def everything(buffer):
    batch = buffer.get(buffer.ids())
    batch = batch.select(np.argsort(batch["x"]))
    missing = {
        name: batch.missing[name].tolist() for name in ("reward", "judge.marks", "judge.why")
    }
    marks = [row.tolist() for row in batch["judge.marks"]]
    return batch["chat"], batch["judge.why"], batch["reward"].tolist(), marks, missing


def fill_groups(queue):
    """Two writers' streams cross, the key "a" forms two groups, and "c" stays open."""
    with queue.writer() as one, queue.writer() as other:
        for x, key in enumerate("abaabac"):
            (writer := (one, other, other)[x % 3]).add({"key": key, "x": x})
            writer.flush()
    return queue


@pytest.mark.also_on_shards
@pytest.mark.parametrize("format", ["npz", "flat", "episodes"])
def test_json_and_missing_values_come_back(make, tmp_path, chunk_rows, format):
    chunk_rows(3)
    source, target = fill(make(schema=SCHEMA)), make(schema=SCHEMA)
    save(source, tmp_path / "file", format=format)
    load(tmp_path / "file", target)
    assert everything(target) == everything(source)
    assert everything(target)[0] == VALUES
    assert everything(target)[4]["reward"] == [False, True] * 4


@pytest.mark.also_on_shards
def test_a_buffer_without_a_schema_gets_the_files_late_fields(make, tmp_path):
    source, target = fill(make(schema=SCHEMA)), make()
    save(source, tmp_path / "a.npz")
    load(tmp_path / "a.npz", target)
    assert target.info().schema == SCHEMA
    assert everything(target) == everything(source)


def test_other_tools_see_no_zero_for_a_missing_reward(make, tmp_path):
    save(fill(make(schema=SCHEMA)), tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as file:
        np.testing.assert_array_equal(file["reward"], [0, np.nan, 2, np.nan, 4, np.nan, 6, np.nan])
        assert file["metadata/replayhub_missing/reward"].tolist() == [False, True] * 4


def test_a_missing_value_needs_a_late_field_under_any_name_and_dtype(make, tmp_path, stored):
    save(fill(make(schema=SCHEMA)), path := tmp_path / "a.npz")
    fields = {"x": "x", "score": "reward"}
    strict = make(schema={"x": Field("int64"), "score": Field("float32")})
    with pytest.raises(SchemaError, match=r"rows lack field 'score'.*late=True"):
        load(path, strict, fields=fields)
    assert not len(strict)
    late = make(schema={"x": Field("int64"), "score": Field("int8", late=True)})
    load(path, late, fields=fields)
    assert stored(late).missing["score"].tolist() == [False, True] * 4
    assert stored(late)["score"].tolist() == [0, 0, 2, 0, 4, 0, 6, 0]


def test_a_file_may_leave_late_fields_out(make, write, stored):
    buffer = make(schema={"x": Field("int64"), "reward": Field("float32", late=True)})
    load(write({"x": np.arange(3)}), buffer)
    assert stored(buffer).missing["reward"].all()


@pytest.mark.parametrize("damage", ["mask", "json"])
def test_a_damaged_file_is_refused_before_anything_is_stored(make, tmp_path, damage):
    save(fill(make(schema=SCHEMA)), path := tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        if damage == "mask":
            del file["metadata/replayhub_missing/rewards"]
        else:
            file["chat/values"][-1] = ord("{")
    buffer = make(schema=SCHEMA)
    with pytest.raises(ReplayHubError, match="which rows lack" if damage == "mask" else "'chat'"):
        load(path, buffer)
    assert not buffer.info().inserted


def test_minari_takes_late_fields_only_once_they_are_filled(make, tmp_path, stored):
    schema = {name: Field("int64") for name in ("obs", "action", "next_obs")}
    schema |= {"reward": Field("float32", late=True), "chat": Field("json")}
    source, target = make(schema=schema), make()
    with source.writer() as writer:
        writer.extend({"obs": [0, 1], "action": [0, 0], "next_obs": [1, 2], "chat": VALUES[:2]})
    with pytest.raises(SchemaError, match="lack the late field 'reward'"):
        save(source, tmp_path / "set", format="minari")
    source.update(source.ids(), {"reward": [3, 4]})
    save(source, tmp_path / "set", format="minari")
    load(tmp_path / "set", target)
    assert target.info().schema == schema
    assert (stored(target)["reward"].tolist(), stored(target)["chat"]) == ([3, 4], VALUES[:2])


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
def test_items_come_back_in_their_groups_also_if_leased(make, tmp_path, chunk_rows, name):
    chunk_rows(2)
    source, target = fill_groups(make("queue", 8, **GROUPS)), make("queue", 8, **GROUPS)
    with source.take(1):
        assert save(source, tmp_path / name).steps == 7
    load(tmp_path / name, target)
    target.add({"key": "c", "x": 7})
    assert target.sample(4)["x"].tolist() == [0, 2, 1, 4, 3, 5, 6, 7]


def test_groups_that_could_not_be_kept_are_refused_or_warned_of(make, tmp_path, caplog):
    source, path = fill_groups(make("queue", 20, **GROUPS)), tmp_path / "a.npz"
    with pytest.raises(InvalidRequestError, match="cannot keep the groups"):
        save(source, tmp_path / "a.h5", format="episodes")
    save(source, path)
    with pytest.raises(ConflictError, match="1 open groups"):
        load(path, source, append=True)
    with pytest.raises(ConflictError, match="reserve 1 more slot,"):
        load(path, make("queue", 7, **GROUPS))
    load(path, make())
    assert "will not form the same groups" in caplog.text


def test_an_import_says_what_the_buffer_dropped(make, write, caplog):
    schema = {"key": Field("int64"), "reward": Field("float32")}
    queue = make("queue", 4, group_by="key", group_size=2, drop_if_equal="reward", schema=schema)
    load(write({"key": [0, 0, 1, 1], "reward": [1.0, 1.0, 0.0, 1.0]}), queue)
    assert len(queue) == 2
    assert "dropped 2 items during the import, as 'equal'" in caplog.text


@pytest.mark.parametrize(
    ("options", "version"),
    [
        ({"schema": GROUPS["schema"]}, 1),
        (GROUPS, 2),
        ({"schema": {"key": Field("json"), "x": Field("int64")}}, 2),
        ({"schema": {"key": Field("str"), "x": Field("int64", late=True)}}, 2),
    ],
)
def test_only_a_file_that_needs_it_has_the_newer_version(make, tmp_path, options, version):
    buffer = make(**options)
    buffer.add({"key": "a", "x": 1})
    save(buffer, tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as file:
        manifest = json.loads(str(file["metadata/replayhub"]))
    assert manifest["version"] == version
    if version == 1:
        assert manifest["columns"][1] == {"name": "x", "path": ["x"], "dtype": "int64", "shape": []}
        assert manifest["options"] == {}

import numpy as np
import pytest

import replayhub
from harness import contents, numbered
from replayhub import (
    BufferNotFoundError,
    ConflictError,
    Field,
    InvalidRequestError,
    SchemaError,
    WaitTimeoutError,
)

pytestmark = pytest.mark.also_on_shards


def test_exist_ok_compares_only_the_options_given_with_their_values_at_creation(client):
    buffer = client.create_buffer("b", kind="prioritized", capacity=1e3, min_size=np.int64(5))
    buffer.add({"x": 1})
    buffer.configure(min_size=7)
    with pytest.raises(ConflictError, match="exists already"):
        client.create_buffer("b", capacity=1000)
    same = {"min_size": 5, "alpha": 0.6, "sampler": "prioritized", "schema": {"x": Field("int64")}}
    for options in ({}, same):
        assert len(client.create_buffer("b", capacity=1000, exist_ok=True, **options)) == 1
    for options, message in [
        ({"min_size": 7}, "min_size=5, not 7"),
        ({"kind": "uniform"}, "kind='prioritized', not 'uniform'"),
        ({"capacity": 10}, "capacity=1000, not 10"),
        ({"schema": {"x": Field("int8")}}, r"Field\('int64', \(\)\)}, not .*int8"),
    ]:
        with pytest.raises(ConflictError, match=message):
            client.create_buffer("b", exist_ok=True, **{"capacity": 1000, **options})


def test_racing_creators_all_get_the_one_buffer(client, background):
    def join(x):
        client.create_buffer("raced", capacity=50, exist_ok=True).add({"x": x})

    for done in [background(join, x) for x in range(12)]:
        done.result()
    assert sorted(contents(client.buffer("raced"))) == list(range(12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alhpa": 1}, "no option 'alhpa'; did you mean 'alpha'"),
        ({"kind": "per"}, "'kind' is 'per', but it must be one of 'uniform'"),
        ({"capacity": 0}, "'capacity' is 0, but it must be greater than or equal to 1"),
        ({"capacity": 2.5}, "'capacity' is 2.5"),
        ({"capacity": True}, "'capacity' is True"),
        ({"capacity": "10"}, "'capacity' is '10', but it must be a number"),
        ({"alpha": float("nan")}, "'alpha' is nan"),
        ({"beta": replayhub.linear(0, 1, 5)}, "option 'beta' is .*must be a number"),
        ({"initial_priority": "min"}, "'initial_priority' is 'min', but it must be 'max' or"),
        ({"initial_priority": 1e300, "alpha": 1}, "too large"),
        ({"replace": 1}, "'replace' is 1"),
        ({"min_size": 11}, "min_size=11 is above capacity=10"),
        ({"sampler": "newest", "replace": True}, "replace=True cannot work with sampler='newest'"),
        ({"kind": "queue", "samples_per_insert": 1}, "cannot work with eviction='block'"),
        ({"max_times_sampled": 2, "samples_per_insert": 3}, "3 is above max_times_sampled=2"),
        ({"tolerance": 5}, "needs samples_per_insert"),
        ({"schema": {"x": "float32"}}, r"'x' of the schema .* replayhub.Field"),
    ],
)
def test_a_bad_option_is_named_with_its_value_and_rule(client, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        client.create_buffer("b", **{"capacity": 10, **options})
    assert client.buffers() == []


def test_priority_options_on_a_sampler_that_ignores_them_are_pointed_out(client, caplog):
    client.create_buffer("plain", capacity=10, alpha=0.7)
    assert "buffer 'plain' ignores alpha" in caplog.text


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", ".a", "a b", "é", "a\n", "x" * 129, 7])
def test_bad_names_are_refused(client, name):
    with pytest.raises(InvalidRequestError, match="is not allowed: use 1 to 128"):
        client.create_buffer(name, capacity=1)


def test_names_that_look_like_routes_or_files_are_ordinary(client):
    names = sorted(["sample", "Sample", "con", "a.partial", "a-00000000", "x" * 128])
    for x, name in enumerate(names):
        client.create_buffer(name, capacity=3).add({"x": x})
    assert [info.name for info in client.buffers()] == names
    assert [contents(client.buffer(name)) for name in names] == [[x] for x in range(6)]


def test_opening_waits_for_the_buffer_and_then_suggests_a_name(client, background):
    pending = background(client.buffer, "cartpole")
    client.create_buffer("cartpole", capacity=3)
    assert pending.result().name == "cartpole"
    with pytest.raises(BufferNotFoundError, match="'cartpol'; did you mean 'cartpole'"):
        client.buffer("cartpol", timeout=0.01)


def test_deleting_a_buffer_removes_its_files(client, make, shared_server):
    buffer = make(durability="journal")
    buffer.add({"x": 1})
    buffer.snapshot()
    assert shared_server.files(buffer.name)
    client.delete_buffer(buffer.name)
    assert not list(shared_server.data_dir.glob(f"buffers/{buffer.name}-*"))
    for call in (buffer.info, buffer.ids, lambda: client.delete_buffer(buffer.name)):
        with pytest.raises(BufferNotFoundError):
            call()


def test_info_counts_and_clear_keeps_the_schema(make):
    buffer = make("fifo", 5)
    assert buffer
    ids = buffer.extend(numbered(0, 8))
    buffer.sample(2)
    buffer.delete(ids[-1:])
    buffer.get(ids)
    list(buffer.epoch(2))
    info = buffer.info()
    assert (info.size, info.inserted, info.sampled, info.evicted, info.deleted) == (4, 8, 2, 3, 1)
    assert (info.capacity, info.config["replace"]) == (5, False)
    assert info.memory_bytes >= 5 * 8
    buffer.clear()
    assert (len(buffer), buffer.info().schema) == (0, {"x": Field("int64")})
    with pytest.raises(WaitTimeoutError, match="it is empty"):
        buffer.sample(1, timeout=0)


def test_configure_changes_only_what_may_change(make):
    buffer = make(min_size=50)
    buffer.add({"x": 1})
    with pytest.raises(InvalidRequestError, match="'seed' is fixed"):
        buffer.configure(min_size=1, seed=5)
    assert buffer.info().config["min_size"] == 50
    buffer.configure(min_size=1)
    assert len(buffer.sample(3, timeout=0)) == 3


def test_get_update_and_delete_skip_and_count_what_is_gone(make):
    buffer = make(capacity=3)
    gone, a, b, c = buffer.extend({**numbered(0, 4), "s": {"h": np.zeros((4, 2))}})
    batch = buffer.get([c, gone, a, a])
    assert (batch["x"].tolist(), batch.stale) == ([3, 1, 1], 1)
    result = buffer.update([[a, gone], [b, a]], {"s.h": np.arange(8).reshape(2, 2, 2)})
    assert (result.applied, result.stale) == (3, 1)
    with pytest.raises(SchemaError, match=r"'s\.h' has shape"):
        buffer.update([a], {"x": [9], "s": {"h": [[1, 2, 3]]}})
    with pytest.raises(SchemaError, match="'s' is a group"):
        buffer.update([a], {"s": [[1, 2]]})
    result = buffer.delete([c, c, gone])
    assert (result.applied, result.stale) == (1, 2)
    batch = buffer.get(buffer.ids())
    assert (batch["x"].tolist(), batch["s.h"].tolist()) == ([1, 2], [[6, 7], [4, 5]])


@pytest.mark.parametrize(
    ("count", "last", "sizes"),
    [
        (10, "short", [4, 4, 2]),
        (10, "merge", [4, 6]),
        (10, "drop", [4, 4]),
        (8, "merge", [4, 4]),
        (3, "merge", [3]),
        (3, "drop", []),
        (0, "merge", []),
    ],
)
def test_an_epoch_passes_over_each_item_once(make, count, last, sizes):
    buffer = make()
    buffer.extend(numbered(0, count))
    batches = [batch["x"].tolist() for batch in buffer.epoch(4, last)]
    assert [len(batch) for batch in batches] == sizes
    assert len({x for batch in batches for x in batch}) == sum(sizes)


def test_an_epoch_leaves_out_what_came_or_went_and_keeps_its_batches_full(make):
    buffer = make()
    ids = buffer.extend(numbered(0, 40))
    epoch = buffer.epoch(8)
    buffer.extend(numbered(40, 50))
    buffer.delete(ids[::2])
    batches = [batch["x"].tolist() for batch in epoch]
    assert [len(batch) for batch in batches] == [8, 8, 4]
    order = [x for batch in batches for x in batch]
    assert sorted(order) == list(range(1, 40, 2)) != order
    assert next(buffer.epoch(30)).ids.tolist() != next(buffer.epoch(30)).ids.tolist()

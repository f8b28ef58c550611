"""A new sampler, eviction rule or system column needs its own definition, and nothing else."""

from typing import ClassVar, get_args

import msgspec
import numpy as np
import pytest
from msgspec.structs import astuple

from replayhub import Client, InvalidRequestError
from replayhub.protocol import messages, options
from replayhub.protocol.data.arrays import pack, unpack
from replayhub.protocol.data.values import Value
from replayhub.protocol.limits import SERIAL_BITS
from replayhub.protocol.messages import DeliveryTraits, DrawOrder
from replayhub_server.api import json_form
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.config import KINDS, parse_options, resolve
from replayhub_server.core.contents import MemoryNeeds, footprint
from replayhub_server.core.policies.eviction import DROP, EVICTIONS, Eviction
from replayhub_server.core.policies.samplers import SAMPLERS, Ordered
from replayhub_server.core.system_columns import SYSTEM_COLUMNS, SystemColumn
from replayhub_server.persistence import changes
from replayhub_server.persistence.records import DamagedError

SHARD = {"group": "a", "number": 0, "urls": ["one", "two"], "boots": ["1", "2"]}


def make(**given):
    return Buffer("b", resolve(parse_options({"capacity": 40} | given)[0]), seed=0)


def encode(change):
    return msgspec.msgpack.encode(changes.to_stored(change))


def load(buffer, records):
    for record in records:
        stored = msgspec.msgpack.decode(record, type=changes.StoredChange)
        buffer.apply(changes.from_stored(stored, buffer))
    return buffer


def commit(buffer, change):
    """Returns the change as a journal would have it."""
    record = encode(change)
    buffer.apply(change)
    return record


def store(buffer, count):
    """Each item's `x` is its id."""
    first = buffer.counters.inserted + 1
    values = {("x",): Value(np.arange(first, first + count), "array")}
    return commit(
        buffer, buffer.storer.plan(buffer.storer.prepare(values, (count,)), first, count)[0]
    )


def sample(buffer, n):
    change, rows, _ = astuple(buffer.reader.plan_sample(buffer.reader.query(messages.Sample(n))))
    return commit(buffer, change), columns(rows)


def columns(rows):
    return {name: unpack(array, name).tolist() for name, array in rows.arrays().items()}


def snapshot(buffer):
    cursor = buffer.contents.start_snapshot()
    records = [encode(block) for blocks in iter(cursor.take, None) for block in blocks]
    buffer.contents.snapshot_cursor = None
    return records


@pytest.fixture
def ordered_by(monkeypatch):
    def add(order):
        monkeypatch.setitem(SAMPLERS, "new", type("New", (Ordered,), {"order": order}))

    return add


@pytest.fixture
def countdown(monkeypatch):
    """Declares a column that starts at 2.5, and falls by one for each row that has the item."""

    def declare(*, in_replies=True):
        column = SystemColumn("float64", 2.5, in_replies, lambda old, draws, counters: old - draws)
        monkeypatch.setitem(SYSTEM_COLUMNS, "countdown", column)

    return declare


@pytest.fixture
def every_third(monkeypatch):
    class EveryThird(Eviction):
        """Once the buffer is full, only each third item since the last clear gets in, at slot 0."""

        unsupported: ClassVar = {"shards": "each would count alone", "windows": "it leaves gaps"}

        def victims(self, overflow):
            return np.where(overflow.seen() % 3 == 0, 0, DROP)

    monkeypatch.setitem(EVICTIONS, "every_third", EveryThird)


def test_the_protocol_names_exactly_the_rules_that_the_server_has():
    assert set(get_args(options.Kind)) == set(KINDS)
    assert set(get_args(options.SamplerName)) == set(SAMPLERS)
    assert set(get_args(options.EvictionName)) == set(EVICTIONS)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"kind": "uniform"}, DeliveryTraits(False, False, False, None)),
        ({"kind": "prioritized", "max_times_sampled": 3}, DeliveryTraits(True, False, True, None)),
        ({"kind": "queue"}, DeliveryTraits(True, True, False, DrawOrder())),
        ({"sampler": "newest"}, DeliveryTraits(False, False, False, DrawOrder(None, False, True))),
        (
            {"sampler": "highest_priority"},
            DeliveryTraits(False, False, False, DrawOrder("priorities", True)),
        ),
    ],
)
def test_traits_are_the_same_from_this_server_and_from_an_older_ones_config(given, expected):
    config = make(**given).config
    assert config.delivery().traits == expected
    required = {field.name: None for field in msgspec.structs.fields(messages.Info)}
    assert messages.Info(**required | {"config": config.shown()}).traits() == expected


@pytest.mark.parametrize("name", ["times_sampled", "countdown"])
@pytest.mark.parametrize("descending", [False, True])
def test_an_order_by_a_system_column_follows_draws_stores_and_deletes(
    ordered_by, countdown, name, descending
):
    countdown()
    ordered_by(DrawOrder(name, descending))
    buffer, rng = make(sampler="new", capacity=300), np.random.default_rng(0)
    draws = {}
    # The countdown falls as the count rises.
    sign = -1 if descending == (name == "times_sampled") else 1
    for _ in range(100):
        store(buffer, int(rng.integers(10, 30)))
        buffer.apply(buffer.plan_delete(rng.choice(buffer.ids(), 3))[0])
        n = int(rng.integers(1, buffer.size + 1))
        expected = sorted(buffer.ids().tolist(), key=lambda i: (sign * draws.get(i, 0), i))[:n]
        assert sample(buffer, n)[1]["ids"] == expected
        draws |= {i: draws.get(i, 0) + 1 for i in expected}


def test_a_shard_gives_the_keys_of_a_new_order_only_to_a_client_that_follows_its_traits(ordered_by):
    ordered_by(DrawOrder("times_sampled"))
    buffer = make(sampler="new", shard=SHARD)
    store(buffer, 3)
    sample(buffer, 2)
    assert buffer.contents.delivery.traits.must_confirm
    with pytest.raises(InvalidRequestError, match="does not know sampler='new'; upgrade"):
        buffer.reader.shard_stats(buffer.reader.query(messages.Sample(3)), upcoming=True)
    query = buffer.reader.query(messages.Sample(3, follows_traits=True))
    ids, keys = buffer.reader.shard_stats(query, upcoming=True).upcoming
    assert (unpack(ids, "ids").tolist(), unpack(keys, "keys").tolist()) == ([3, 1, 2], [0, 1, 1])


def test_the_sdk_merges_shards_in_an_order_that_it_has_never_heard_of(start_server):
    prelude = """
        from replayhub.protocol.messages import DrawOrder
        from replayhub_server.core.policies.samplers import SAMPLERS, Ordered
        SAMPLERS["new"] = type("New", (Ordered,), {"order": DrawOrder("times_sampled")})
    """
    with Client([start_server(prelude=prelude).url for _ in range(2)]) as client:
        # It is filled, so that both shards must hold items wherever the first stores go.
        buffer = client.create_buffer("b", capacity=20, sampler="new", seed=0)
        for first in range(0, 20, 4):
            buffer.extend({"x": np.arange(first, first + 4)})
        draws = dict.fromkeys(buffer.ids().tolist(), 0)
        assert len({item_id >> SERIAL_BITS for item_id in draws}) == 2
        for _ in range(12):
            expected = sorted(draws, key=draws.get)[:7]
            assert buffer.sample(7).ids.tolist() == expected
            draws |= {item_id: draws[item_id] + 1 for item_id in expected}


def test_shards_refuse_an_order_by_a_column_that_replies_lack(ordered_by, countdown):
    countdown(in_replies=False)
    ordered_by(DrawOrder("countdown"))
    with pytest.raises(InvalidRequestError, match="sampler='new': replies lack countdown"):
        make(sampler="new", shard=SHARD)
    buffer = make(sampler="new")
    store(buffer, 1)
    assert "countdown" not in sample(buffer, 1)[1]


def test_a_rule_can_drop_new_items_and_counts_from_the_last_clear_across_restarts(every_third):
    buffer = make(eviction="every_third", capacity=2)
    journal = [store(buffer, 4)]
    assert buffer.ids().tolist() == [2, 3]
    journal += [commit(buffer, buffer.plan_clear()), store(buffer, 2), store(buffer, 1)]
    assert buffer.ids().tolist() == [6, 7]
    saved = load(Buffer("b", buffer.config, 0, buffer.schema), snapshot(buffer))
    for each in (buffer, saved, load(make(eviction="every_third", capacity=2), journal)):
        store(each, 1)
        store(each, 1)
        assert each.ids().tolist() == [6, 7]
        store(each, 3)
        rows = each.reader.get(each.ids())
        assert unpack(rows.items[0], "x").tolist() == columns(rows)["ids"] == [6, 10]
        assert (each.counters.inserted, each.counters.evicted, each.size) == (12, 8, 2)


def test_a_store_whose_items_are_all_dropped_can_be_replayed(every_third):
    buffer = make(eviction="every_third", capacity=3)
    journal = [store(buffer, 3), store(buffer, 2)]
    replayed = load(make(eviction="every_third", capacity=3), journal)
    assert (replayed.ids().tolist(), replayed.counters.evicted) == ([1, 2, 3], 2)


def test_what_a_rule_cannot_work_with_is_refused_by_name(every_third):
    rule = "cannot work with eviction='every_third'"
    with pytest.raises(InvalidRequestError, match=f"2 shards {rule}: each would count alone"):
        make(eviction="every_third", shard=SHARD)
    with pytest.raises(InvalidRequestError, match=f"max_bytes {rule}: it evicts exactly one"):
        make(eviction="every_third", max_bytes=1000)
    with pytest.raises(InvalidRequestError, match=f"length {rule} of buffer 'b': it leaves gaps"):
        make(eviction="every_third").reader.query(messages.Sample(1, sequence_length=2))


def test_a_system_column_is_in_replies_snapshots_and_the_journal(countdown):
    countdown()
    buffer = make(sampler="oldest", max_times_sampled=5)
    journal = [store(buffer, 3), sample(buffer, 2)[0]]
    record, drawn = sample(buffer, 1)
    assert drawn["countdown"] == [0.5]
    saved = load(Buffer("b", buffer.config, 0, buffer.schema), snapshot(buffer))
    for each in (buffer, saved, load(Buffer("b", buffer.config, 0), [*journal, record])):
        rows = each.reader.get(each.ids())
        assert columns(rows)["countdown"] == [0.5, 1.5, 2.5]
    as_json = msgspec.json.decode(json_form.encode(rows))
    assert as_json["system_columns"]["countdown"]["data"] == [0.5, 1.5, 2.5]


def test_one_value_of_another_type_serves_every_row_of_a_draw(monkeypatch):
    column = SystemColumn("float64", -1, True, lambda old, draws, counters: counters.sampled)
    monkeypatch.setitem(SYSTEM_COLUMNS, "sampled_at", column)
    buffer = make(sampler="oldest")
    journal = [store(buffer, 4), sample(buffer, 3)[0], sample(buffer, 2)[0]]
    replayed = load(make(sampler="oldest"), journal)
    assert columns(replayed.reader.get(replayed.ids()))["sampled_at"] == [3, 3, 0, -1]


def test_a_file_from_before_a_column_loads_with_its_default_and_the_bound_grows(countdown):
    old = make(sampler="oldest")
    store(old, 2)
    sample(old, 1)
    records, before = snapshot(old), footprint("b", old.config, MemoryNeeds(None))
    countdown()
    buffer = load(Buffer("b", old.config, 0, old.schema), records)
    got = columns(buffer.reader.get(buffer.ids()))
    assert (got["times_sampled"], got["countdown"]) == ([1, 0], [2.5, 2.5])
    assert footprint("b", old.config, MemoryNeeds(None)) == before + 40 * 8


@pytest.mark.parametrize(
    ("name", "values", "fault"),
    [
        ("other", [1.0], "an unknown column 'other'"),
        ("times_sampled", [1], "a column out of its place"),
        ("countdown", [1], "a misshapen column"),
        ("countdown", [1.0, 2.0], "a misshapen column"),
        ("countdown", [np.nan], "a value of countdown that is not finite"),
    ],
)
def test_a_stored_column_that_does_not_fit_its_declaration_is_damage(
    countdown, name, values, fault
):
    countdown()
    buffer = make()
    store(buffer, 1)
    stored = changes.StoredChange(
        buffer.counters, pack(np.zeros(1, np.int64)), system_columns={name: pack(np.array(values))}
    )
    with pytest.raises(DamagedError, match=fault):
        changes.from_stored(stored, buffer)

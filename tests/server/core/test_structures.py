import numpy as np
import pytest

from replayhub_server.core import idempotency
from replayhub_server.core.idempotency import CachedReply, IdempotencyLog
from replayhub_server.core.index.id_table import IdTable
from replayhub_server.core.index.max_priority import MaxPriority
from replayhub_server.core.index.order_tree import OrderTree
from replayhub_server.core.index.sum_tree import SumTree


def sum_tree(masses):
    masses = np.array(masses, np.float64)
    tree = SumTree(len(masses), lambda slots: masses[slots])
    tree.refresh(np.arange(len(masses)))
    return tree


@pytest.mark.parametrize("padding", [0, 11, 300, 5000])
def test_draws_at_zero_and_at_the_total_avoid_massless_slots(padding):
    tree = sum_tree([0, 1, 0, 1, 0] + [0] * padding)
    targets = np.array([0.0, np.nextafter(1, 0), 1.0, 2.0, np.nextafter(2, 3)])
    assert tree.locate(targets).tolist() == [1, 1, 3, 3, 3]


@pytest.mark.parametrize("capacity", [1, 16, 17, 256, 4097, 70_000])
def test_sum_tree_agrees_with_a_cumulative_sum(capacity):
    rng = np.random.default_rng(capacity)
    masses = rng.integers(0, 3, capacity).astype(float)
    masses[-1] = 1
    tree = sum_tree(masses)
    targets = np.floor(rng.random(500) * masses.sum() * 2) / 2
    expected = np.searchsorted(masses.cumsum(), targets, side="right")
    assert tree.locate(targets).tolist() == expected.tolist()
    assert tree.positive == np.count_nonzero(masses)


def test_distinct_draws_reach_tiny_masses_and_leave_the_tree_as_it_was():
    tree = sum_tree([1e280, 0, 1e-300, 1] + [0] * 40 + [5e-324])
    assert tree.locate_distinct(np.full(4, 0.5)).tolist() == [0, 3, 2, 44]
    assert (tree.total, tree.positive) == (1e280, 4)


def test_order_tree_agrees_with_sorting_after_scattered_changes():
    rng = np.random.default_rng(0)
    ids, keys = np.zeros(5000, np.int64), np.zeros(5000)
    tree = OrderTree(ids, keys, -1)
    for turn in range(30):
        slots = rng.choice(5000, 400, replace=False)
        ids[slots] = (turn * 400 + np.arange(1, 401)) * (rng.random(400) < 0.8)
        keys[slots] = rng.integers(0, 50, 400)
        tree.refresh(slots)
        expected = sorted(np.flatnonzero(ids), key=lambda slot: (-keys[slot], ids[slot]))
        assert tree.first(300).tolist() == expected[:300]


@pytest.mark.parametrize("sign", [1, -1])
def test_order_tree_agrees_with_sorting_after_new_keys_alone(sign):
    rng = np.random.default_rng(0)
    ids, keys = rng.permutation(700) * (rng.random(700) < 0.9), np.zeros(700)
    tree = OrderTree(ids, keys, sign, floor=0)
    tree.refresh(np.arange(700))
    for _ in range(200):
        slots = rng.choice(700, 60, replace=False)
        keys[slots] = rng.integers(0, 9, 60)
        tree.refresh(slots, same_items=True)
        ranked = sorted(np.flatnonzero(ids * keys), key=lambda slot: (sign * keys[slot], ids[slot]))
        assert tree.first(700).tolist() == ranked


@pytest.mark.parametrize("newest_first", [False, True])
def test_order_tree_by_age_follows_runs_of_ids_across_wraps_and_holes(newest_first):
    rng = np.random.default_rng(0)
    ids, serial = np.zeros(1000, np.int64), 1
    tree = OrderTree(ids, np.zeros(1000), 0, newest_first=newest_first)
    for _ in range(200):
        slots = (rng.integers(1000) + np.arange(rng.integers(1, 200))) % 1000
        ids[slots] = (serial + np.arange(len(slots))) * (rng.random(len(slots)) < 0.98)
        serial += len(slots) + rng.integers(2)
        tree.refresh(slots)
        ranked = sorted(np.flatnonzero(ids), key=ids.__getitem__, reverse=newest_first)
        count = int(rng.integers(1100))
        assert tree.first(count).tolist() == ranked[:count]


def test_id_table_finds_exactly_the_live_ids_after_heavy_turnover():
    rng = np.random.default_rng(0)
    table, live = IdTable(64), {}
    for turn in range(2000):
        slots = rng.choice(64, 9, replace=False)
        ids = rng.integers(1, 2**53, 9)
        table.vacate(slots)
        gone = [live.pop(slot) for slot in slots.tolist() if slot in live]
        if turn % 5:
            table.occupy(slots, ids)
            live.update(zip(slots.tolist(), ids.tolist(), strict=True))
        found = table.find(np.array([*live.values(), *gone, 0, -1], np.int64))
        assert found.tolist() == [*live, *[-1] * (len(gone) + 2)]


def test_id_table_follows_runs_of_ids_as_they_come_break_and_go():
    rng = np.random.default_rng(0)
    table, ids, serial = IdTable(200), np.zeros(200, np.int64), 1
    for turn in range(2000):
        slots = (rng.integers(200) + np.arange(rng.integers(1, 90))) % 200
        if turn % 7 == 0:
            slots = rng.permutation(slots)[: rng.integers(1, 40)]
        assert table.vacate(slots) == np.count_nonzero(ids[slots])
        ids[slots] = 0
        if turn % 5:
            ids[slots] = serial + np.arange(len(slots))
            table.occupy(slots, ids[slots])
            serial += len(slots) + rng.integers(2)
        assert np.array_equal(table.ids, ids)
        wanted = np.concatenate([np.arange(serial - 600, serial + 20), ids])
        wanted = rng.permutation(wanted) if turn % 2 else wanted
        live = {item: slot for slot, item in enumerate(ids.tolist()) if item}
        assert table.find(wanted).tolist() == [live.get(item, -1) for item in wanted.tolist()]


@pytest.mark.parametrize("capacity", [1, 256, 257, 140_000])
def test_max_priority_is_the_largest_live_priority_as_they_rise_fall_and_leave(capacity):
    rng = np.random.default_rng(capacity)
    ids, priorities = np.zeros(capacity, np.int64), np.zeros(capacity)
    priority_max = MaxPriority(ids, priorities)
    for turn in range(200):
        slots = np.append(rng.integers(capacity, size=20), (priorities * ids).argmax())
        if turn % 3:
            ids[slots] = 1
            priority_max.assign(slots, rng.integers(0, 300 - turn, 21) * float(turn > 5))
        else:
            ids[slots] = 0
        if turn % 4 != 1:
            assert priority_max.largest(default=-7) == priorities[ids != 0].max(initial=-7)


def test_the_idempotency_log_forgets_the_channels_that_were_silent_longest(monkeypatch):
    monkeypatch.setattr(idempotency, "MAX_CHANNELS", 3)
    log = IdempotencyLog()
    for sequence, channel in enumerate("abcad"):
        log.remember(CachedReply(channel, sequence, "store", b"done"))
    assert [reply.channel for reply in log.save().replies] == ["c", "a", "d"]

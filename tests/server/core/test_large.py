"""Long episodes and large draws, which take other paths than small ones do."""

import numpy as np
import pytest

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack, unpack
from replayhub.protocol.data.values import Value
from replayhub_server.core import kernels, scratch
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.change import ENDED
from replayhub_server.core.config import parse_options, resolve
from replayhub_server.core.episodes import skips
from replayhub_server.core.episodes.streams import CheckedStreams
from replayhub_server.core.index.max_priority import MaxPriority
from replayhub_server.core.index.order_tree import OrderTree
from replayhub_server.core.index.slots import Slots
from replayhub_server.core.index.sum_tree import SumTree
from replayhub_server.core.storing.costs import need_to_delete, need_to_write


class Rig:
    """A buffer of the core, and the cursors of its streams."""

    def __init__(self, capacity, streams=1, seed=0, **options):
        self.config = resolve(parse_options({"capacity": capacity} | options)[0])
        self.buffer, self.next_id, self.seed = Buffer("b", self.config, seed), 1, seed
        zeros = pack(np.zeros(streams, np.int64))
        self.cursors = messages.Cursors(zeros, zeros, pack(np.zeros(streams)))

    @property
    def contents(self):
        return self.buffer.contents

    def store(self, count, stream_of=None, ended=False, priorities=None):
        stream_of = np.zeros(count, np.int64) if stream_of is None else stream_of
        streams = CheckedStreams.read(messages.Streams(self.cursors, pack(stream_of)), count)
        values = {("terminated",): Value(np.zeros(count, bool) | ended, "array")}
        storer = self.buffer.storer
        new_items = storer.prepare(values, (count,), priorities, streams=streams)
        change, self.cursors = storer.plan(new_items, self.next_id, count)
        self.buffer.apply(change)
        self.next_id += count

    def delete(self, ids):
        self.buffer.apply(self.buffer.plan_delete(np.array(ids, np.int64))[0])

    def query(self, n, **options):
        return self.buffer.reader.query(messages.Sample(n, **options))

    def sample(self, n, **options):
        planned = self.buffer.reader.plan_sample(self.query(n, **options))
        self.buffer.apply(planned.change)
        return planned.rows

    def reload(self, first=()):
        """From a snapshot that has the ids `first` before the others."""
        cursor = self.contents.start_snapshot()
        copy = Buffer("b", self.config, self.seed, self.buffer.schema)
        cursor.preserve(self.buffer.plan_delete(np.array(first, np.int64))[0])
        while (blocks := cursor.take()) is not None:
            for block in blocks:
                copy.apply(block)
        copy.contents.episodes.finish_loading()
        self.buffer = copy


def stretches(contents):
    """The slots of each unbroken part of an episode, found one link at a time."""
    links = contents.episodes.links
    before, after = (links.before - 1).tolist(), (links.after - 1).tolist()
    ended = (links.flags & ENDED).tolist()
    for slot in np.flatnonzero(contents.slots.ids).tolist():
        if before[slot] < 0 or ended[before[slot]]:
            stretch = [slot]
            while after[stretch[-1]] >= 0 and not ended[stretch[-1]]:
                stretch.append(after[stretch[-1]])
            yield np.array(stretch)


def check_walks(contents, rng):
    links, whole = contents.episodes.links, []
    expected = np.zeros_like(links.skips)
    for stretch in stretches(contents):
        left, fractions = np.arange(len(stretch), 0, -1), rng.random(len(stretch))
        assert np.array_equal(links.remaining(stretch), left)
        assert (links.earliest(stretch) == stretch[0]).all()
        assert (links.later(stretch) == stretch[-1]).all()
        places = np.arange(len(stretch)) + (fractions * left).astype(int)
        assert np.array_equal(links.later(stretch, fractions), stretch[places])
        if links.numbers[stretch[0]] == 1 and links.flags[stretch[-1]] & ENDED:
            whole.append(stretch[0])
            assert contents.episodes.whole.longest >= len(stretch)
        numbers = stretch + contents.config.capacity
        heights = np.array([skips.height.py_func(number) for number in numbers.tolist()])
        for level in range(1, heights.max() + 1):
            nodes, slots = numbers[heights >= level] >> 4 * level, stretch[heights >= level]
            expected[nodes[:-1], skips.FORWARD] = slots[1:] + 1
            expected[nodes[1:], skips.BACK] = slots[:-1] + 1
    assert np.flatnonzero(contents.episodes.whole.members).tolist() == whole
    # A missing skip would give the same answers, only slowly.
    assert np.array_equal(links.skips[:, :2], expected[:, :2])


@pytest.mark.parametrize(
    ("streams", "eviction"), [(1, "oldest"), (3, "oldest"), (2, "lowest_priority")]
)
def test_skips_agree_with_single_steps_as_long_episodes_grow_end_and_are_cut(streams, eviction):
    rng, rig = np.random.default_rng(streams), Rig(20_001, streams, eviction=eviction)
    for turn in range(24):
        count = int(rng.integers(1, 7000))
        priorities = rig.next_id + np.arange(count) - 15_000.0 * (rng.random(count) < 0.001)
        stream_of, ended = rng.integers(streams, size=count), rng.random(count) < 0.0003
        rig.store(count, stream_of, ended, priorities.clip(0))
        if turn % 3 == 0:
            rig.delete(rng.choice(rig.buffer.ids(), 2))
        if turn % 8 == 5:
            rig.delete(rig.buffer.ids()[-2000:-1000][::-1])
        if turn % 7 == 6:
            rig.reload(first=rng.choice(rig.buffer.ids(), 300))
        check_walks(rig.contents, rng)


@pytest.mark.parametrize("stride", [1, 2, 16, 64, 256, 1000])
def test_every_stream_of_a_vector_environment_gets_its_share_of_skips(stride):
    heights = np.array([skips.height.py_func(10**7 + stride * step) for step in range(40_000)])
    assert (heights >= 1).mean() == pytest.approx(1 / 16, rel=0.1)
    assert (heights >= 2).mean() == pytest.approx(1 / 256, rel=0.3)


def sum_tree(masses):
    tree = SumTree(len(masses), lambda slots: masses[slots])
    tree.refresh(np.arange(len(masses)))
    return tree


@pytest.mark.parametrize("count", [5000, 20_000, 29_500])
def test_a_large_subset_has_the_odds_of_successive_draws(count):
    rng, masses = np.random.default_rng(0), np.tile([0, 0.1, 1, 5], 10_000)
    tree = sum_tree(masses)

    def shares(draw):
        drawn = [draw(rng.random(count)) for _ in range(5)]
        assert all(len(set(slots.tolist())) == count for slots in drawn)
        return np.bincount(np.concatenate(drawn) % 4) / (5 * 10_000)

    large = shares(tree.subset)
    assert large[0] == 0
    assert large == pytest.approx(shares(tree.locate_distinct), abs=0.01)


def test_a_large_subset_reaches_tiny_masses_only_after_the_others():
    masses = np.tile([1e280, 0, 5e-324, 1], 3000)
    slots = sum_tree(masses).subset(np.full(7000, 0.5))
    assert np.bincount(slots % 4).tolist() == [3000, 0, 1000, 3000]


def test_the_keys_of_a_large_draw_can_race_those_of_a_small_one():
    rng, masses = np.random.default_rng(0), np.tile([1.0, 3.0], 20_000)
    tree = sum_tree(masses)
    (_, few), (slots, many) = tree.locate_with_keys(4000, rng), tree.locate_with_keys(30_000, rng)
    assert (np.diff(many) >= 0).all()
    assert many[3999] == pytest.approx(few[-1], abs=0.1)
    assert (slots[:2000] % 2).mean() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_a_large_draw_is_shuffled_states_its_odds_and_repeats_after_a_load(sampler):
    def draws(seed, reloads):
        rig = Rig(12_000, seed=seed, sampler=sampler, alpha=1, epsilon=0)
        rig.store(12_000, priorities=np.tile([1.0, 3.0], 6000))
        rig.delete(range(10_001, 12_001))
        if reloads:
            rig.reload()
        return [rig.sample(9000, replace=False) for _ in range(2)]

    first, second = (unpack(rows.ids, "") for rows in draws(1, False))
    assert len(set(first.tolist())) == 9000
    assert set(first.tolist()) != set(second.tolist())
    assert abs(np.corrcoef(first, np.arange(9000))[0, 1]) < 0.05
    again = draws(1, True)[0]
    assert np.array_equal(unpack(again.ids, ""), first)
    assert not np.array_equal(unpack(draws(2, False)[0].ids, ""), first)
    odds = 1 / 10_000 if sampler == "uniform" else np.where(first % 2, 1, 3) / 20_000
    assert np.allclose(unpack(again.probabilities, ""), odds)


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize(("sign", "dtype"), [(0, "f8"), (1, "f8"), (-1, "f8"), (1, "i8")])
def test_many_items_come_in_the_same_order_as_few(sign, dtype, newest_first):
    rng = np.random.default_rng(0)
    ids = rng.permutation(20_000) * (rng.random(20_000) < 0.9)
    keys = rng.integers(0, 9, 20_000).astype(dtype)
    tree = OrderTree(ids, keys, sign, newest_first=newest_first, floor=0)
    tree.refresh(np.arange(20_000))
    ranked = sorted(
        np.flatnonzero(ids * keys if sign else ids),
        key=lambda slot: (sign * keys[slot], -ids[slot] if newest_first else ids[slot]),
    )
    for count in (100, 4096, 4097, 11_111, 20_000):
        assert tree.first(count).tolist() == ranked[:count]


@pytest.mark.parametrize("reloads", [False, True])
def test_the_first_store_after_a_removal_does_not_look_at_every_slot(monkeypatch, reloads):
    rig = Rig(1000)
    rig.store(1000)
    with monkeypatch.context() as patch:
        patch.setattr(Slots, "_fill", None)
        rig.delete([700, 5])
    if reloads:
        rig.reload()
    monkeypatch.setattr(Slots, "_fill", None)
    rig.store(2)
    assert rig.contents.slots.find(np.array([1001, 1002])).tolist() == [4, 699]


def test_the_pages_of_a_walk_share_one_pass_and_notice_a_removal(monkeypatch):
    rig, passes, newest_id = Rig(1000, 2), [], Slots.newest_id
    rig.store(900, np.arange(900) % 2, np.arange(900) % 301 == 300)
    monkeypatch.setattr(Slots, "newest_id", lambda slots: passes.append(1) or newest_id(slots))
    ids = unpack(rig.buffer.walk_page(messages.Walk(70)).ids, "").tolist()
    rig.store(10)
    while len(ids) < 900:
        page = rig.buffer.walk_page(messages.Walk(70, ids[-1], 900))
        assert page.size == 900
        ids += unpack(page.ids, "").tolist()
    assert sorted(ids) == list(range(1, 901))
    assert len(passes) == 1
    assert rig.contents.episodes.listing is None
    first = rig.buffer.walk_page(messages.Walk(70))
    rig.delete([800])
    assert rig.buffer.walk_page(messages.Walk(70, ids[69], first.newest)).size == first.size - 1


def work_of(call, *arguments, **options):
    """The rows that a call says it will work through."""
    said = []
    token = scratch.provider.set(lambda size, rows: said.append(rows))
    try:
        call(*arguments, **options)
    finally:
        scratch.provider.reset(token)
    return sum(said)


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_a_sample_counts_as_much_work_only_while_it_has_an_index_to_build(sampler):
    rig = Rig(50_000, sampler=sampler)
    rig.store(50_000, ended=np.arange(50_000) % 10 == 9)
    shapes = [{"sequence_length": 4}, {"whole_episodes": True}]
    shapes += [{"normalize": "buffer"}] * (sampler == "prioritized")
    for shape in shapes:
        assert work_of(rig.sample, 8, **shape) > 50_000
        assert work_of(rig.sample, 8, **shape) < 500
    for length in (2, 3, 5, 6):
        rig.sample(8, sequence_length=length)
    assert work_of(rig.sample, 8, sequence_length=4) > 50_000
    assert work_of(rig.sample, 256, normalize="batch") == 256


def test_long_episodes_and_long_windows_count_as_much_work():
    rig = Rig(50_000)
    rig.store(50_000, ended=np.arange(50_000) == 49_999)
    rig.sample(1, whole_episodes=True)
    assert work_of(rig.sample, 1, whole_episodes=True) >= 50_000
    assert work_of(rig.buffer.reader.get_episodes, np.array([1]), None) >= 50_000
    assert work_of(need_to_write, 10, 100, rig.contents) == 10
    assert work_of(need_to_delete, 10, rig.contents) == 10
    rig.sample(1, sequence_length=30_000)
    assert work_of(need_to_write, 10, 100, rig.contents) > 10_000
    assert work_of(need_to_delete, 10, rig.contents) > 10_000


def test_a_large_item_that_evicts_many_small_ones_counts_as_much_work():
    rig = Rig(50_000, max_bytes=50_000)
    rig.store(25_000)
    assert work_of(need_to_write, 1, 20_000, rig.contents) < 100
    rig.store(25_000)
    assert work_of(need_to_write, 1, 20_000, rig.contents) > 20_000


@pytest.mark.parametrize(("low", "high"), [(-1, 50_000), (-5, 50_000), (0, 2**17), (0, 2**63)])
def test_repeats_are_found_among_many_values(low, high):
    values = np.random.default_rng(0).integers(low, high, 70_000)
    values[-3:] = low, high - 1, values[0]
    unique, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    assert np.array_equal(kernels.tally(values), counts[which])
    assert np.array_equal(np.sort(values[kernels.is_last(values)]), unique)
    assert kernels.is_last(values)[-1]
    assert np.array_equal(kernels.distinct(values.reshape(2, -1)), unique)


def test_one_large_change_leaves_the_same_indexes_as_many_small_ones():
    rng, count = np.random.default_rng(0), 200_000
    ended, priorities, ids = rng.random(count) < 0.2, rng.random(count), rng.permutation(count) + 1
    shapes = [{"normalize": "buffer"}, {"sequence_length": 3}, {"whole_episodes": True}]

    def draws(step):
        rig = Rig(count + 100, sampler="prioritized", eviction="lowest_priority")
        rig.store(100, ended=np.arange(100) % 5 == 4, priorities=np.ones(100))
        for shape in shapes:
            rig.sample(1, **shape)
        parts = [slice(start, start + step) for start in range(0, count, step)]
        for part in parts:
            rig.store(step, ended=ended[part], priorities=priorities[part])
        for part in parts:
            rig.buffer.apply(rig.buffer.plan_priorities(ids[part], priorities[part])[0])
        for part in parts:
            rig.delete(ids[part][ids[part] % 5 < 2 * (ids[part] % 100 < 90)])
        rig.store(90_000, priorities=np.ones(90_000))
        rows = [rig.sample(500, **shape) for shape in shapes]
        return [(bytes(one.ids.data), bytes(one.weights.data)) for one in rows]

    assert draws(count) == draws(20_000)


@pytest.fixture
def announced():
    """The rows of each `scratch.need`."""
    rows = []
    token = scratch.provider.set(lambda size, count: rows.append(count))
    yield rows
    scratch.provider.reset(token)


def test_finding_the_largest_priority_after_all_have_fallen_is_announced_once(announced):
    ids, slots = np.ones(600_000, np.int64), np.arange(600_000)
    priority_max = MaxPriority(ids, np.zeros(600_000))
    priority_max.assign(slots, np.ones(600_000))
    assert (priority_max.largest(0), announced) == (1, [])
    priority_max.assign(slots, slots / 2**20)
    assert [priority_max.largest(0) for _ in range(2)] == [599_999 / 2**20] * 2
    assert announced == [600_000]


def test_a_search_that_gives_way_to_a_sort_is_announced(announced):
    ring, scattered = np.roll(np.arange(1, 50_001), 7), np.arange(50_000) * 7 % 50_000 + 1
    for ids, rows in ((ring, []), (scattered, [50_000])):
        tree = OrderTree(ids, np.zeros(50_000), 0)
        tree.refresh(np.arange(50_000))
        assert ids[tree.first(10_000)].tolist() == list(range(1, 10_001))
        assert announced == rows

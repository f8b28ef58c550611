"""What a copy holds."""

import itertools

import numpy as np
import pytest

from copies import FRAMES, SCHEMA, Actors, before_calls, episodes, links, step, values
from harness import contents, numbered, steps
from replayhub import Field, WaitTimeoutError


@pytest.mark.parametrize(
    "options", [{}, {"eviction": "random"}, {"eviction": "random", "storage": "disk"}], ids=str
)
@pytest.mark.parametrize(("sources", "targets"), [(1, 1), (1, 3), (3, 1), (3, 2), (3, 3)])
def test_a_copy_is_the_instant_at_which_it_began(on, monkeypatch, sources, targets, options):
    source = on(sources).create_buffer(
        "a", kind="prioritized", capacity=150, schema=SCHEMA, frames=FRAMES, **options
    )
    actors = Actors(source)
    for _ in range(4):
        actors.run(60)
    # Between other numbers of shards, a stream's next episode may go to another.
    cross = {"cross_episodes": targets in (1, sources)}
    old_ids, expected = source.ids(), (values(source), links(source, **cross), episodes(source))
    assert len(expected[2]) > 2 or options

    before_calls(monkeypatch, lambda verb: verb == "read-instant" and actors.run(24))
    more = {} if cross["cross_episodes"] else {"capacity": 240}
    copy = source.copy_to(on(targets), "b", **more)

    assert copy.info().problems == []
    assert np.isin(source.ids(), old_ids).mean() < 0.5, "it was being overwritten"
    assert (values(copy), links(copy, **cross), episodes(copy)) == expected
    assert copy.info().config == source.info().config | more
    assert not np.isin(copy.ids(), old_ids).any()
    assert copy.add(step(7)) == copy.ids()[-1]


def test_rows_that_have_only_plain_fields_are_kept_while_a_queue_is_consumed_and_filled(
    on, monkeypatch
):
    queue, later = on(1).create_buffer("a", kind="queue", capacity=3000), itertools.count(3000, 700)
    queue.extend(numbered(0, 3000))

    def meanwhile(verb):
        if verb == "read-instant":
            queue.sample(700)
            queue.extend(numbered(start := next(later), start + 700))

    before_calls(monkeypatch, meanwhile)
    copy = queue.copy_to(on(3))
    assert contents(queue)[0] > 3000
    assert copy.sample(3000)["x"].tolist() == list(range(3000))


def test_a_delete_of_everything_takes_nothing_from_the_copy(on, monkeypatch):
    source = on(1).create_buffer("a", capacity=500)
    source.extend({"text": [str(x) * x for x in range(500)]})
    expected = values(source)
    before_calls(monkeypatch, lambda verb: verb == "fill-draft" and source.delete(source.ids()))
    assert values(source.copy_to(on(1), "b")) == expected
    assert len(source) == 0


def test_an_episode_that_its_writer_ends_meanwhile_is_still_open_in_the_copy(on, monkeypatch):
    source = on(1).create_buffer("a", capacity=500)
    with source.writer() as writer:
        writer.extend(steps(0, 400))
        writer.flush()
        before_calls(
            monkeypatch,
            lambda verb: verb == "open-draft" and (writer.end_episode(), writer.flush()),
        )
        copy = source.copy_to(on(1), "b")
    assert [b.get(b.ids())["truncated"].sum() for b in (source, copy)] == [1, 0]
    assert (source.info().episodes, copy.info().episodes) == (1, 0)


def test_a_full_buffer_fits_shards_of_the_same_capacity_and_its_few_cuts_are_told(on, caplog):
    source = on(1).create_buffer("a", capacity=1000)
    for start in range(0, 1000, 40):
        source.add_episode(steps(start, start + 40, "terminated"))
    copy = source.copy_to(on(3))
    assert contents(copy) == list(range(1000))
    assert "has 2 more cuts in its episodes" in caplog.text
    # One episode is in three parts, and no step follows any but its own.
    assert (copy.info().episodes, sum(n == -1 for n, *_ in links(copy).values())) == (24, 27)
    assert all(after in (x + 1, -1) for x, (after, *_) in links(copy).items())

    caplog.clear()
    assert episodes(source.copy_to(on(3), "b", capacity=1120)) == episodes(source)
    assert not caplog.text


def test_each_shard_gets_old_and_new_items_alike(on):
    source = on(1).create_buffer("a", capacity=3000)
    source.extend(numbered(0, 3000))
    copy = source.copy_to(on(3))
    for start in range(3000, 3900, 30):
        copy.extend(numbered(start, start + 30))
    assert min(contents(copy)) > 300


ROLLOUTS = {
    "x": Field("int64"),
    "key": Field("str"),
    "chat": Field("json"),
    "reward": Field("float32", late=True),
    "verdict": Field("json", late=True),
}


def test_groups_and_missing_fields_come_along_and_leases_do_not(on, monkeypatch):
    source = on(1).create_buffer(
        "a", kind="queue", capacity=400, group_by="key", group_size=3, schema=ROLLOUTS
    )
    x = np.arange(200)
    ids = source.extend({"x": x, "key": [f"k{n % 7}" for n in x], "chat": [{"n": 1}] * 200})
    source.update(ids[:150], {"reward": x[:150], "verdict": [["good"]] * 150})
    source.update(ids[150:160], {"reward": x[150:160]})
    expected, before = values(source), source.info()
    lease = source.take(2)

    def score(verb):
        if verb == "read-instant":
            source.update(ids, {"reward": -x, "verdict": [None] * 200})

    before_calls(monkeypatch, score)
    copy = source.copy_to(on(1), "b")
    assert values(copy) == expected
    for name in "open_groups", "unscored_groups", "ready_groups", "missing", "leases":
        assert getattr(copy.info(), name) == getattr(before, name)
    assert copy.sample(2)["x"].tolist() == lease["x"].tolist() == [0, 7, 14, 1, 8, 15]
    lease.release()


def test_late_fields_stay_missing_on_shards(on):
    source = on(3).create_buffer("a", capacity=300, schema=ROLLOUTS)
    ids = source.extend({"x": np.arange(300), "key": ["k"] * 300, "chat": [[]] * 300})
    source.update(ids[::3], {"reward": np.ones(100)})
    assert values(source.copy_to(on(2), "b")) == values(source)


def test_an_item_is_drawn_as_often_as_it_had_left(on):
    source = on(1).create_buffer("a", kind="queue", capacity=9, max_times_sampled=3)
    source.extend(numbered(0, 2))
    source.sample(1), source.sample(1)
    copy = source.copy_to(on(1), "b")
    assert [copy.sample(1)["x"][0] for _ in range(4)] == [0, 1, 1, 1]
    once = source.copy_to(on(1), "c", max_times_sampled=1)
    assert (once.sample(2).times_sampled.tolist(), len(once)) == ([1, 1], 0)


def test_a_reservoir_goes_on_as_a_sample_of_all_that_its_source_saw(on):
    source = on(1).create_buffer("a", capacity=200, eviction="reservoir", seed=0)
    source.extend(numbered(0, 20_000))
    copy = source.copy_to(on(1), "b")
    copy.extend(numbered(20_000, 22_000))
    assert 5 < sum(x >= 20_000 for x in contents(copy)) < 40


@pytest.mark.parametrize("targets", [1, 3])
def test_the_limiter_does_not_hold_writers_until_the_copy_is_sampled_anew(on, targets):
    source = on(1).create_buffer("a", capacity=2000)
    source.extend(numbered(0, 1000))
    copy = source.copy_to(on(targets), "b", samples_per_insert=2, tolerance=10, min_size=500)
    copy.extend(numbered(0, 10), timeout=0)
    with pytest.raises(WaitTimeoutError, match="sampling is 20 items behind"):
        copy.extend(numbered(0, 10), timeout=0)


@pytest.mark.parametrize("targets", [1, 3])
def test_an_empty_buffer_is_copied_with_its_schema_if_it_has_one(on, targets):
    bare = on(1).create_buffer("a", capacity=9).copy_to(on(targets), "b")
    assert (len(bare), bare.info().schema) == (0, None)
    typed = on(1).create_buffer("c", capacity=9, schema=SCHEMA).copy_to(on(targets), "d")
    assert (len(typed), typed.info().schema) == (0, SCHEMA)

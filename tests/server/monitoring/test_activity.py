"""Rates, history, waits, writers, ages and priorities, as the dashboard is told them."""

import math
import os
import time
import types

import httpx
import numpy as np
import pytest

from harness import numbered, steps, until
from replayhub import Field
from replayhub.protocol.data.arrays import bytes_of
from replayhub_server.core.change import Change, Counters, EpisodeSummary
from replayhub_server.monitoring import activity, ages, time_series, writers


@pytest.fixture
def detail(shared_server):
    with httpx.Client(base_url=shared_server.url, trust_env=False) as web:
        yield lambda buffer, **query: web.get(f"/watch/buffers/{buffer.name}", params=query).json()


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(activity, "clock", lambda: now[0])
    return now


def test_history_is_kept_before_anyone_asks_and_a_restore_does_not_turn_it_back(make, detail):
    buffer = make()
    buffer.snapshot()
    buffer.extend(numbered(0, 30))
    buffer.sample(60)
    buffer.restore()
    buffer.extend(numbered(0, 10))
    seen = until(lambda: (d := detail(buffer))["history"]["size"][-1:] == [10] and d)
    assert min(seen["history"]["store_rate"]) >= 0 < max(seen["history"]["store_rate"])


def play(clock, seconds, stores, samples=lambda tenth: 0):
    """`stores` gives each writer's items for a tenth of a second. Returns each second's rates."""
    seen, rates = activity.Activity(), []
    for tenth in range(10 * seconds):
        clock[0] += 0.1
        for name, count in enumerate(stores(tenth)):
            if count:
                seen.note(Counters(), Change(Counters(inserted=count)))
                seen.writers.note_request(str(name), "", 0, clock[0]).stored(count, clock[0])
        if count := samples(tenth):
            seen.note(Counters(), Change(Counters(sampled=count)))
        if tenth % 10 == 9:
            seen.tick(0, 0)
            rates.append(seen.rates())
    return seen, rates


def every(seconds, count, start=0, parts=1):
    return lambda tenth: count // parts * ((tenth - 10 * start) % (10 * seconds) < parts)


def test_steady_rates_are_items_a_second_and_fall_to_0_within_five_seconds(clock):
    seen, rates = play(clock, 30, lambda tenth: [10 * (tenth < 200)], lambda tenth: 40)
    assert rates[6:20] == [pytest.approx((100, 400, 4))] * 14
    falling = [rate.stores for rate in rates[20:25]]
    assert falling == sorted(falling, reverse=True)
    assert rates[25:] == [(0, pytest.approx(400), None)] * 5
    history = seen.history("recent")
    assert history.store_rate == pytest.approx([rate.stores for rate in rates], abs=0.001)
    assert history.replay_ratio[6:20] == [4] * 14


@pytest.mark.parametrize(
    ("writers", "expected"),
    [
        ([every(15, 1500)], 100),
        ([every(15, 1500, parts=5)], 100),
        ([every(1.5, 150)], 100),
        ([every(4, 400)], 100),
        ([every(30, 3000)], 100),
        ([every(15, 1500, start) for start in (0, 1, 3)], 300),
        ([every(15, 1500), every(0.1, 1)], 110),
    ],
)
def test_bursts_give_an_even_rate(clock, writers, expected):
    stores = lambda tenth: [one(tenth) for one in writers]  # noqa: E731
    seen, rates = play(clock, 200, stores, every(10, 4000))
    assert rates[31:] == [pytest.approx((expected, 400, 400 / expected), rel=0.05)] * 169
    assert seen.history("recent").store_rate[31:] == pytest.approx([expected] * 169, rel=0.05)
    assert seen.writers.active(clock[0]) == len(writers)


def test_bursts_that_stop_give_0_after_two_periods_and_a_lone_store_after_five_seconds(clock):
    _, rates = play(clock, 100, lambda tenth: [every(15, 1500)(tenth) * (tenth <= 600)])
    stores = [rate.stores for rate in rates]
    assert stores[:15] == [300] * 5 + [0] * 10
    assert stores[15:75] == pytest.approx([100] * 60, rel=0.01)
    assert stores[90:] == [0] * 10


def test_a_rate_is_right_again_soon_after_a_pause(clock):
    _, rates = play(clock, 100, lambda tenth: [10 * (not 200 <= tenth < 800)])
    assert [rate.stores for rate in rates[86:]] == pytest.approx([100] * 14)


@pytest.mark.parametrize("period", [4, 10])
def test_slow_bursts_owe_nothing_to_the_steady_rate_before_them(clock, period):
    slow = every(period, period, start=20)
    _, rates = play(clock, 80, lambda tenth: [1000 if tenth < 200 else slow(tenth)])
    assert max(rate.stores for rate in rates[25:]) <= 2
    assert [rate.stores for rate in rates[41:]] == pytest.approx([1] * 39, rel=0.05)


def test_the_rates_of_shards_add_up_while_a_writer_changes_between_them(clock):
    def shard(number):
        _, rates = play(clock, 100, lambda tenth: [10 * (tenth // 200 % 2 == number)])
        return np.array([rate.stores for rate in rates])

    assert (shard(0) + shard(1))[5:] == pytest.approx(100, rel=0.2)


def test_a_lone_burst_of_some_seconds_is_counted_once_in_the_rates(clock):
    _, rates = play(clock, 20, lambda tenth: [10 * (tenth < 45)])
    assert sum(rate.stores for rate in rates) == pytest.approx(450, rel=0.05)


def test_the_history_keeps_what_was_stored_before_the_server_stood_still(clock):
    seen = activity.Activity()
    seen.note(Counters(), Change(Counters(inserted=1)))
    clock[0] += 10_000
    seen.tick(1, 0)
    assert seen.history("run").store_rate == [0.0001]


def test_the_clock_catches_up_after_the_machine_slept_and_never_goes_back(monkeypatch):
    monkeypatch.setattr(activity, "_clock_offset", activity._clock_offset - 3600)
    activity.catch_up_clock()
    assert activity.clock() == pytest.approx(time.time(), abs=5)
    monkeypatch.setattr(activity, "_clock_offset", activity._clock_offset + 3600)
    activity.catch_up_clock()
    assert activity.clock() == pytest.approx(time.time() + 3600, abs=5)


def test_a_trail_keeps_the_latest_rows_and_the_whole_run_in_bounded_memory():
    rows = time_series.TimeSeries(1)
    for n in range(100_000):
        rows.append(n)
    assert rows.columns("recent")[0].tolist() == list(range(99_400, 100_000))
    assert rows.columns("run")[0].tolist() == [*range(0, 100_000, 256), 99_999]


def test_returns_come_raw_and_smoothed(make, detail, clock):
    buffer = make()
    with buffer.writer() as writer:
        for start, stop in ((0, 3), (3, 5), (10, 12)):
            writer.extend(steps(start, stop, "terminated"))
    returns = detail(buffer)["returns"]
    assert returns["raw"] == [3, 7, 21]
    assert returns["smoothed"] == pytest.approx([3, 5, 31 / 3])
    buffer.add_episode(steps(0, 1, "terminated") | {"reward": [math.nan]})
    now = detail(buffer)
    assert now["returns"]["raw"] == [3, 7, 21, None]
    buffer.add_episode(steps(0, 1, "terminated"))
    summary = detail(buffer)["summary"]
    assert summary["state"] == "problem"
    assert summary["sentence"].endswith(
        "But the return of 1 of the last 5 episodes is NaN or infinite."
    )
    buffer.clear()
    now = detail(buffer)
    assert (now["summary"]["warnings"], now["returns"]["faulty"]) == ([], 0)

    seen = activity.Activity()
    ended = [EpisodeSummary(total, 1) for total in [0] * 50 + [math.nan, None] + [1] * 50]
    seen.note(Counters(), Change(Counters(), finished=ended))
    assert seen.smoothed_return == pytest.approx(1 - 0.98**50)


@pytest.mark.parametrize("by_flag", [True, False])
def test_faulty_returns_count_however_many_episodes_end_together(make, detail, by_flag):
    buffer, rewards = make(capacity=200), np.ones(128)
    rewards[[0, 3, 127]] = math.nan, math.inf, math.nan
    with buffer.writer(num_envs=128) as writer:
        writer.add({"reward": rewards, "truncated": np.full(128, by_flag)})
        writer.flush()
        writer.end_episode()
    assert detail(buffer)["returns"]["faulty"] == 3


def test_the_smoothed_return_follows_a_restore_and_outlasts_a_clear(make, detail):
    buffer = make()
    buffer.snapshot()
    buffer.add_episode(steps(100, 101, "terminated"))
    buffer.restore()
    assert detail(buffer)["summary"]["smoothed_return"] is None
    buffer.add_episode(steps(3, 4, "terminated"))
    buffer.clear()
    assert detail(buffer)["summary"]["smoothed_return"] == 3


def test_one_sentence_says_who_waits_for_what(make, detail, background):
    def said(buffer):
        summary = detail(buffer)["summary"]
        return f"{summary['state']}: {summary['sentence']}"

    buffer = make(min_size=5)
    assert said(buffer) == (
        "idle: Nobody is waiting: no item has arrived yet, and no batch has been drawn yet."
    )
    buffer.extend(numbered(0, 2))
    assert said(buffer).startswith("active: Nobody is waiting: items are arriving, and no batch")
    with buffer.batches(3) as batches:
        learner = background(next, batches)
        until(lambda: "has waited" in said(buffer))
        assert said(buffer).startswith("waiting: The learner at ")
        assert f"/{os.getpid()} has waited " in said(buffer)
        assert said(buffer).endswith("for a batch, as the buffer holds 2 items and min_size is 5.")
        buffer.extend(numbered(2, 5))
        learner.result()

    queue = make("queue", capacity=2)
    with queue.writer(batch_size=1) as writer:
        writer.extend(numbered(0, 3))
        until(lambda: "to store, as the buffer holds 2 of 2 items" in said(queue))
        until(lambda: [w["state"] for w in detail(queue)["writers"]] == ["waiting"])
        queue.sample(1)


def test_writers_are_listed_apart_with_the_latest_first(make, detail, shared_server):
    buffer = make()
    with buffer.writer() as one, buffer.writer(num_envs=3) as many:
        one.extend(numbered(0, 4))
        one.flush()
        many.add(numbered(0, 3))
    buffer.add({"x": 0})
    buffer.extend(numbered(0, 5))
    url = f"{shared_server.url}/v1/buffers/{buffer.name}/store"
    for headers in ({}, {"replayhub-sender": b"<b>\xc2\x9b2J"}):
        httpx.post(url, json={"items": {"x": [1]}}, headers=headers, trust_env=False)
    seen = detail(buffer)
    listed = seen["writers"]
    assert [(w["streams"], w["items"]) for w in listed] == [(0, 1), (0, 1), (0, 6), (3, 3), (1, 4)]
    assert [w["name"] for w in listed[:2]] == ["<b>?2J", "127.0.0.1"]
    assert listed[3]["name"].endswith(f"/{os.getpid()} #2")
    assert all(w["rate"] > 0 and w["heard_at"] <= seen["now"] for w in listed)


def test_a_writers_rate_follows_it_and_writers_are_forgotten():
    known = writers.Writers()
    for tenth in range(600):
        now = tenth / 10
        known.note_request("a", "c", 1, now).stored(5 if now < 30 else 1, now)
    assert known.report(60, 9)[0].rate == pytest.approx(10, rel=0.02)
    assert (known.report(65, 9)[0].rate, known.active(65)) == (0, 0)
    for n in range(5000):
        known.note_request("a", str(n), 1, n)
    assert len(known) == writers.MAX_WRITERS
    known.forget_silent(4990 + writers.FORGET_SECONDS)
    assert len(known) == 9


def test_a_writer_that_waits_stores_nothing_unless_it_always_waits():
    known = writers.Writers()
    for second in range(0, 60, 10):
        known.note_request("a", "", 0, second).stored(1000, second + 10)
    known.note_request("b", "", 0, 60).stored(1000, 60)
    with known.note_request("a", "", 0, 60), known.note_request("b", "", 0, 60):
        assert [(w.name, w.rate, w.waited) for w in known.report(62, 9)] == [
            ("b", 0, 2),
            ("a", 100, 2),
        ]
        assert (known.uneven_rate(62), known.uneven_rate(82)) == (100, 0)


def test_a_writer_that_waits_for_each_step_of_a_learner_keeps_its_rate():
    known, rates = writers.Writers(), []
    for step in range(0, 40, 4):
        for _ in range(9):
            known.note_request("a", "c", 1, step).stored(100, step)
        with known.note_request("a", "c", 1, step) as writer:
            rates += [writer.per_second(step + second) for second in range(4)]
            writer.stored(100, step + 4)
    assert rates[12:] == pytest.approx([250] * 28, rel=0.05)
    with known.note_request("a", "c", 1, 40) as writer:
        assert writer.per_second(50) == 0


def test_the_waits_of_threads_in_one_process_are_not_added_up():
    known = writers.Writers()
    with known.note_request("a", "", 0, 0), known.note_request("a", "", 0, 30) as writer:
        writer.request = types.SimpleNamespace(waited=30)
        assert writer.waited(31) == 31
        writer.stored(1, 32)
        assert writer.waited(33) == 1


def test_quiet_writers_come_first_but_leave_room_and_those_replaced_come_last():
    known = writers.Writers()
    for n in range(300):
        known.note_request("episodes", str(n), 1, n).stored(1, n)
    for n in range(300):
        known.note_request(f"stopped {n}", "", 0, 300 + n).stored(1, 300 + n)
    for n in range(300):
        known.note_request(f"running {n}", "", 0, 1000).stored(1, 1000)
    listed = known.report(1000, 200)
    assert [w.state for w in listed] == ["quiet"] * 100 + ["active"] * 100
    assert listed[0].name == "stopped 299"
    states = [w.state for w in known.report(1000, 1000)]
    assert states == ["quiet"] * 306 + ["active"] * 300 + ["replaced"] * 294


def test_a_learner_that_reads_epochs_is_not_idle(make, detail):
    buffer = make()
    buffer.extend(numbered(0, 4))
    list(buffer.epoch(2))
    assert detail(buffer)["summary"]["sentence"].endswith("items are being read by id.")


def test_a_copy_does_not_say_that_no_batch_was_ever_drawn(make, detail, client):
    buffer = make()
    buffer.extend(numbered(0, 4))
    copy = buffer.copy_to(client, "copied")
    assert "no batch has been drawn since the copy " in detail(copy)["summary"]["sentence"]


@pytest.mark.parametrize("size", [5, 1000, 50_000])
def test_a_collapse_is_named_for_as_long_as_it_lasts(make, detail, size):
    buffer = make("prioritized", capacity=size)
    ids = buffer.extend(numbered(0, size), np.ones(size))
    assert detail(buffer)["summary"]["warnings"] == []
    buffer.update_priorities(ids[3:4], [1e12])
    for _ in range(3):
        buffer.sample(10)
        seen = detail(buffer)
        assert (seen["summary"]["state"], seen["summary"]["item"]) == ("problem", str(ids[3]))
        assert seen["priorities"]["collapsed"]
    assert seen["summary"]["warnings"] == [
        f"the priorities have collapsed: item {ids[3]} has over 99% of the probability, "
        f"and the effective sample size is 1 of {size:,} items"
    ]
    buffer.update_priorities(ids[3:4], [2])
    summary = detail(buffer)["summary"]
    assert (summary["warnings"], summary["item"]) == ([], None)


def test_items_that_cannot_be_drawn_yet_are_no_part_of_a_collapse(client, detail):
    schema = {"x": Field("int64"), "reward": Field("float32", late=True)}
    buffer = client.create_buffer("late", kind="prioritized", capacity=100, schema=schema)
    ids = buffer.extend(numbered(0, 100), [1, 1] + [1e9] * 98)
    buffer.update(ids[:2], {"reward": [0, 1]})
    seen = detail(buffer)
    assert seen["summary"]["warnings"] == []
    assert (seen["priorities"]["effective_size"], seen["priorities"]["drawable"]) == (2, 2)


def test_ages_stay_within_a_few_percent_over_a_long_run():
    age_tracker = ages.AgeTracker()
    for n in range(100_000):
        age_tracker.stored(1000 + n, n / 10)
    ids = np.arange(1000, 101_000, 7)
    true = 10_000 - (ids - 1000) / 10
    assert np.allclose(10_000 - age_tracker.stored_at(ids), true, rtol=0.1)
    age_tracker.sampled(bytes_of(np.array([5, 1000, 100_900, 100_990, 100_990])), 10_000)
    report = age_tracker.report()
    assert (report.unknown, sum(report.counts), report.counts[-2]) == (1, 4, 1)
    assert report.median == pytest.approx(10, rel=0.1)


def test_items_from_before_a_restart_have_no_age_and_unsaved_changes_show(server):
    def seen():
        return httpx.get(f"{server.url}/watch/buffers/b", trust_env=False).json()

    buffer = server.client().create_buffer("b", capacity=10)
    buffer.extend(numbered(0, 3))
    assert seen()["saving"] == {"unsaved": True, "progress": None, "interval": 600}
    server.restart()
    assert not seen()["saving"]["unsaved"]
    assert "no item has arrived since the restart " in seen()["summary"]["sentence"]
    buffer.extend(numbered(3, 5))
    buffer.sample(5, replace=False)
    assert (seen()["ages"]["unknown"], sum(seen()["ages"]["counts"])) == (3, 2)


def test_priorities_and_effective_size_of_a_small_buffer_are_exact(make, detail):
    buffer = make("prioritized")
    assert detail(buffer)["priorities"] is None
    buffer.extend(numbered(0, 4), [0, 2, 2, 60])
    seen = detail(buffer)["priorities"]
    assert seen["effective_size"] == pytest.approx(64**2 / (4 + 4 + 3600))
    assert (seen["zero"], seen["highest"], seen["edges"][::24]) == (0.25, 60, [1, 100])
    assert [share for share in seen["items"] if share] == [0.5, 0.25]
    assert [share for share in seen["draws"] if share] == [4 / 64, 60 / 64]
    buffer.update_priorities(buffer.ids(), [1, 1, 1, 1e20])
    seen = detail(buffer)["priorities"]
    assert (seen["edges"][0], seen["items"][0]) == (0, 0.75)
    for extreme in (0, 5e-324, 1e290):
        buffer.update_priorities(buffer.ids(), [0, 0, 0, extreme])
        seen = detail(buffer)["priorities"]
        assert seen["effective_size"] == (extreme > 0) == 4 * sum(seen["items"])


def test_effective_size_finds_a_collapse_that_a_uniform_sample_would_miss(make, detail):
    buffer = make("prioritized", capacity=200_000)
    priorities = np.random.default_rng(0).lognormal(size=200_000)
    ids = buffer.extend(numbered(0, 200_000), priorities)
    for spike in (1, 1e4, 1e6):
        priorities[777] = spike
        buffer.update_priorities(ids[777:778], [spike])
        exact = priorities.sum() ** 2 / (priorities**2).sum()
        assert detail(buffer)["priorities"]["effective_size"] == pytest.approx(exact, rel=0.1)

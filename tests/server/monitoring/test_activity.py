"""Rates, history, waits, writers, ages and priorities, as the dashboard is told them."""

import math
import os

import httpx
import numpy as np
import pytest

from harness import numbered, steps, until, waiting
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
    assert seen["summary"]["replay_ratio"] == 60 / 40
    assert min(seen["history"]["store_rate"]) >= 0 < max(seen["history"]["store_rate"])


def test_rates_are_items_a_second(clock):
    seen, counters = activity.Activity(), Counters()
    for second in range(1, 21):
        clock[0] += 1
        after = Counters(inserted=counters.inserted + (100 if second <= 10 else 0))
        seen.note(counters, Change(after))
        seen.note(Counters(), Change(Counters(sampled=400)))
        seen.tick(after.inserted, 0)
        counters = after
        if second == 10:
            assert seen.rates() == (100, 400, 4)
    history = seen.history("recent")
    assert history.store_rate == [100] * 10 + [0] * 10
    assert history.sample_rate == [400] * 20
    assert history.replay_ratio[:11] == [4] * 10 + [round(4000 / 900, 3)]
    assert seen.rates() == (0, 400, None)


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
    assert now["summary"]["sentence"].endswith(", but the last episode's return is nan.")
    buffer.add_episode(steps(0, 1, "terminated"))
    assert detail(buffer)["summary"]["state"] == "active"

    seen = activity.Activity()
    ended = [EpisodeSummary(total, 1) for total in [0] * 50 + [math.nan, None] + [1] * 50]
    seen.note(Counters(), Change(Counters(), finished=ended))
    assert seen.smoothed_return == pytest.approx(1 - 0.98**50)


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
        waiting(buffer, 3)
        assert said(buffer).startswith("waiting: The learner at ")
        assert f"/{os.getpid()} has waited " in said(buffer)
        assert said(buffer).endswith("for a batch, as the buffer holds 2 items and min_size is 5.")
        buffer.extend(numbered(2, 5))
        learner.result()

    queue = make("queue", capacity=2)
    with queue.writer(batch_size=1) as writer:
        writer.extend(numbered(0, 3))
        waiting(queue)
        assert "for room, as the buffer holds 2 of 2 items" in said(queue)
        assert [w["waiting"] for w in detail(queue)["writers"]] == [True]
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
    assert (known.report(71, 9)[0].rate, known.active(71)) == (0, 0)
    for n in range(5000):
        known.note_request("a", str(n), 1, n)
    assert len(known) == writers.MAX_WRITERS
    known.forget_silent(4990 + writers.FORGET_SECONDS)
    assert len(known) == 9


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
    assert "no item has arrived since the server started" in seen()["summary"]["sentence"]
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

"""The benchmarks' checks pass for sound work, and fail for each fault that they are there for."""

import contextlib
import importlib
import logging
from functools import partial

import numpy as np
import pytest

import replayhub
from programs import ROOT

SIZE = 10


@pytest.fixture
def benchmarks(monkeypatch):
    """Imports one of their modules."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    # They hide a warning that other tests expect.
    monkeypatch.setattr(logging.getLogger("replayhub"), "filters", [])
    return importlib.import_module


@pytest.fixture(params=["through_batches", "through_plain_calls", "cpprb"])
def opener(request, benchmarks, client):
    if request.param == "cpprb":
        pytest.importorskip("cpprb")
        cpprb = benchmarks("peers.cpprb")
        return partial(cpprb.learning, cpprb.filled(5000))
    ours, work = benchmarks("machinery.ours"), benchmarks("machinery.work")
    return partial(getattr(ours, request.param), ours.filled(client, "b", 5000, work.chunks(5000)))


def test_a_learner_is_timed_only_if_its_updates_are_applied(benchmarks, opener):
    step_rate = partial(benchmarks("machinery.loops").step_rate, seconds=0.01)

    @contextlib.contextmanager
    def spoiling(spoil, n):
        with opener(n) as learner:
            yield learner._replace(give=lambda *update: learner.give(*spoil(*update)))

    assert step_rate(opener) > 0
    for spoil in (lambda ids, new: (ids[1:], new[1:]), lambda ids, new: (ids, new[::-1].copy())):
        with pytest.raises(AssertionError, match="priority"):
            step_rate(partial(spoiling, spoil))


@pytest.mark.parametrize("most", [SIZE, 1024])
def test_replayed_stores_arrive_as_a_writers_would(benchmarks, make, client, most):
    load, buffer = benchmarks("machinery.load"), make("prioritized", 10_000)
    buffer.extend(benchmarks("machinery.work").items(0, 1))
    template = benchmarks("machinery.recording").record(buffer.name, client.url)
    # Every step is made before the first store can leave.
    offered, before = load.Load(20, 8, SIZE, 1e-6, 10_000, most), buffer.info().inserted
    with load.prepared(client.url, template, offered) as generator:
        generator.start()
        delays, stores, *_ = generator.outcome()
    assert stores == (20 * 8 if most == SIZE else 20)
    assert delays.shape == (20, 8)
    assert (delays > 0).all()
    load.confirm(buffer, offered, before)


@pytest.mark.parametrize(
    ("late", "left", "size"),
    [(0, 800, 10), (0.009, 800, 10), (0.055, 800, 15), (0.275, 20, 20), (20, 5000, 1024)],
)
def test_a_late_store_takes_only_the_steps_that_have_been_made(benchmarks, late, left, size):
    offered = benchmarks("machinery.load").Load(1, 500, SIZE, 0.1, 0)
    assert offered.store_size(late, left) == size


@pytest.mark.parametrize(
    ("fault", "order", "message"),
    [
        (None, [0, 1, 2], None),
        (None, [0, 2], "40 items arrived, of 60"),
        (None, [0, 0, 2], "lost, or came twice"),
        (None, [1, 0, 2], "out of its stream's order"),
        ("changed", [0, 1, 2], "not as it was sent"),
        ("unlinked", [0, 1, 2], "not linked"),
    ],
)
def test_the_check_of_a_load_finds_each_fault(benchmarks, make, fault, order, message):
    load, buffer = benchmarks("machinery.load"), make()
    offered = load.Load(2, 3, SIZE, 0.1, 1000)
    columns = offered.columns()
    columns["obs"][7, 3] += fault == "changed"
    with buffer.writer() as first, buffer.writer() as second:
        writers = [first, second]
        for store in order:
            for number, writer in enumerate(writers):
                start = SIZE * (3 * number + store)
                writer.extend({name: rows[start : start + SIZE] for name, rows in columns.items()})
                writer.flush()
            if fault == "unlinked":
                writers.reverse()
    with pytest.raises(AssertionError, match=message) if message else contextlib.nullcontext():
        load.confirm(buffer, offered, 0)


def test_a_backlog_grows_if_the_server_falls_behind_but_not_if_it_stalls_once(benchmarks):
    load = benchmarks("machinery.load")
    offered = load.Load(100, 80, SIZE, 0.1, 0)
    due = offered.due()
    assert load.backlog_growth(offered, 0.02 * due) == pytest.approx(0.02)
    assert load.backlog_growth(offered, np.where(due > 7.5, 0.3, 0.001)) == 0


def test_the_largest_calls_are_each_checked_and_probed(benchmarks):
    costs = benchmarks("server.stalls").measure(1000)
    assert {"delete of half", "snapshot in journal mode", "restore", "export"} <= costs.keys()
    for cost in costs.values():
        assert cost.waits.keys() == {"/healthz", "another buffer"}
        assert min(cost.seconds, *cost.waits.values()) > 0


def test_a_wait_counts_for_each_call_that_it_overlaps(benchmarks):
    longest_wait = benchmarks("machinery.probe").longest_wait
    spans = [(0, 9), (10, 15), (16, 17), (20, 22), (23, 40)]
    assert longest_wait(spans, 14, 18) == 5
    assert longest_wait(spans, 18, 19) == 2
    with pytest.raises(AssertionError, match="too early"):
        longest_wait(spans, 30, 50)


@pytest.mark.parametrize("way", ["Leases", "Steps", "Written"])
def test_rollouts_are_timed_from_a_worker_process_until_they_are_removed(benchmarks, client, way):
    ours = benchmarks("client.rollouts")
    store = getattr(ours, way)(*ours.create(client, "b"))
    with benchmarks("machinery.rollouts").pipeline() as pipeline:
        assert pipeline.seconds(store, 8, 64, 256, thorough=True) > 0
    info = client.buffer("b").info()
    assert (info.size, info.consumed) == (0, 256)


def test_the_check_of_rollouts_finds_each_fault(benchmarks):
    rollouts = benchmarks("machinery.rollouts")

    def batch(numbers):
        return {name: [rows[n] for n in numbers] for name, rows in rollouts.rows().items()}

    sound = batch(range(8, 24))
    assert rollouts.check(sound, 16, thorough=True).tolist() == list(range(8, 24))
    for faulty, message in [
        (batch(range(8)), "wrong size"),
        (batch(range(4, 20)), "mixes groups"),
        (sound | {"mask": sound["mask"][::-1]}, "not as it was sent"),
        (sound | {"logprobs": [row[::-1] for row in sound["logprobs"]]}, "not as it was sent"),
    ]:
        with pytest.raises(AssertionError, match=message):
            rollouts.check(faulty, 16, thorough=True)
    rollouts.confirm(np.array([2, 0, 1]), 3)
    with pytest.raises(AssertionError, match="lost, or came twice"):
        rollouts.confirm(np.array([2, 0, 0]), 3)


def test_chunks_are_alike_from_videos_and_from_an_import(benchmarks, make, tmp_path):
    chunks, lerobot = benchmarks("client.chunks"), benchmarks("peers.lerobot")
    columns, buffer = lerobot.write(tmp_path, 2, 9), make()
    arrays = chunks.Steps(9, lerobot.decode_all(tmp_path, 2), **columns)
    with contextlib.closing(lerobot.Videos(tmp_path, 9)) as videos:
        sound = chunks.Steps(9, videos, **columns).at(np.arange(18)[::-1])
    arrays.check(sound, 18, thorough=True)
    for name, values in sound.items():
        spoilt = np.roll(values, 1, axis=1)
        spoilt[:, 0] = values[:, 0] if name == "action" else spoilt[:, 0]
        with pytest.raises(AssertionError, match=f"wrong {name}"):
            arrays.check(sound | {name: spoilt}, 18, thorough=True)

    replayhub.datasets.load(tmp_path, buffer)
    with chunks.through_batches(buffer, 64) as learner:
        arrays.check(learner.take()[0], 64, thorough=True)

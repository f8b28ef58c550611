"""`take`, `ack` and `release`."""

import math

import numpy as np
import pytest

import replayhub
from harness import contents, numbered, until, waiting
from replayhub import ConflictError, Field, InvalidRequestError, SchemaError, WaitTimeoutError

pytestmark = pytest.mark.also_on_shards

SCORED = {"x": Field("int64"), "reward": Field("float32", late=True)}


def filled(buffer, count):
    """Two at a time, so that on shards every batch has rows from several."""
    for start in range(0, count, 2):
        buffer.extend(numbered(start, start + 2))
    return buffer


@pytest.fixture
def queue(make):
    return filled(make("queue", 12), 12)


def test_leased_items_are_hidden_and_take_room_until_the_ack(queue):
    batch = queue.take(8)
    assert batch["x"].tolist() == list(range(8))
    assert (len(queue), queue.info().leased_items, queue.info().ready_groups) == (12, 8, 4)
    with pytest.raises(WaitTimeoutError):
        queue.add({"x": 12}, timeout=0)
    with pytest.raises(WaitTimeoutError):
        queue.take(5, timeout=0)
    assert queue.sample(2)["x"].tolist() == [8, 9]
    batch.ack()
    info = queue.info()
    assert (contents(queue), info.leases, info.consumed) == ([10, 11], 0, 10)


def test_released_items_return_to_the_front_with_their_ids(queue):
    first, second = queue.take(5), queue.take(2)
    first.release()
    again = queue.take(6)
    assert again["x"].tolist() == [0, 1, 2, 3, 4, 7]
    assert again.ids[:5].tolist() == first.ids.tolist()
    assert second["x"].tolist() == [5, 6]


def test_with_acks_or_releases_without_hiding_the_exception(queue):
    with pytest.raises(ZeroDivisionError), queue.take(6):
        _ = 1 / 0
    with queue.take(6, timeout=0) as batch:
        assert batch["x"].tolist() == list(range(6))
    assert contents(queue) == list(range(6, 12))


def test_ending_a_lease_twice_is_harmless_but_a_released_one_cannot_be_acked(queue):
    with queue.take(5) as batch:
        batch.ack()
    batch.ack()
    batch.release()
    with queue.take(5) as batch:
        batch.release()
    other = queue.take(5)
    batch.release()
    with pytest.raises(ConflictError, match="was released"):
        batch.ack()
    assert (contents(queue), queue.info().leased_items) == (list(range(5, 12)), len(other))


def test_an_ack_after_the_lease_ran_out_is_refused_and_changes_nothing(queue, monkeypatch):
    monkeypatch.setattr(queue._renewer, "start", lambda renewal: None)
    late = queue.take(8, lease=0.05)
    until(lambda: queue.info().leased_items == 0)
    other = queue.take(8)
    assert other.ids.tolist() == late.ids.tolist()
    with late, pytest.raises(ConflictError, match="has ended"):
        late.ack()
    assert (len(queue), queue.info().leased_items) == (12, 8)


def test_only_the_whole_batch_ends_a_lease(queue):
    batch = queue.take(6)
    for part in (batch.select([0]), replayhub.concat([batch])):
        for end in (part.ack, part.release, part.__enter__):
            with pytest.raises(InvalidRequestError, match="a lease ends as a whole"):
                end()
    with pytest.raises(InvalidRequestError, match="only a batch from take"):
        queue.sample(1).ack()
    with batch.torch() as tensors:
        assert tensors["x"].tolist() == list(range(6))
    batch.ack()
    assert contents(queue) == list(range(7, 12))


def test_a_partial_take_waits_for_one_item_and_takes_what_there_is(make, background):
    queue = make("queue", 12)
    taken = background(queue.take, 100, partial=True)
    waiting(queue)
    queue.add({"x": 0})
    assert taken.result()["x"].tolist() == [0]
    filled(queue, 10)
    assert queue.take(7, partial=True)["x"].tolist() == list(range(7))
    assert queue.take(7, partial=True)["x"].tolist() == [7, 8, 9]


def test_what_keeps_coming_back_is_dropped(make):
    queue = make("queue", 12, max_deliveries=2)
    ids = queue.extend({"x": [0, 1]})
    for _ in range(2):
        assert queue.dropped() == []
        queue.take(1).release()
    assert [(drop.key, drop.reason) for drop in queue.dropped()] == [(ids[0], "undeliverable")]
    assert contents(queue) == [1]


@pytest.mark.parametrize("sampler", ["uniform", "prioritized", "newest", "least_sampled"])
def test_competing_takers_get_each_item_once_with_any_sampler(make, background, sampler):
    queue = make("queue", 60, sampler=sampler, max_deliveries=1)
    filled(queue, 60)

    def work():
        seen = []
        while len(queue):
            try:
                with queue.take(6, timeout=0) as batch:
                    assert len(batch) == 6
                    seen += batch["x"].tolist()
            except WaitTimeoutError:
                continue
        return seen

    workers = [background(work) for _ in range(4)]
    assert sorted(x for worker in workers for x in worker.result()) == list(range(60))


@pytest.mark.parametrize("kind", ["queue", "uniform", "prioritized"])
def test_a_reward_worker_fills_items_oldest_first_in_any_kind_of_buffer(make, kind):
    buffer = filled(make(kind, 12, schema=SCORED, min_size=12), 10)
    first = buffer.take(7, missing="reward")
    assert (first["x"].tolist(), first.missing["reward"].all()) == (list(range(7)), True)
    assert first.weights.tolist() == first.probabilities.tolist() == [1] * 7
    with pytest.raises(WaitTimeoutError, match="'reward'"):
        buffer.take(4, missing="reward", timeout=0)
    with buffer.take(100, missing=("reward",), partial=True, fields="x") as rest:
        assert rest["x"].tolist() == [7, 8, 9]
        buffer.update(rest.ids[1:], {"reward": [8, 9]})
    first.release()
    info = buffer.info()
    assert (info.size, info.missing, info.sampled) == (10, {"reward": 8}, 0)
    assert (info.unscored_groups, info.ready_groups) == (8, 2)

    buffer.configure(min_size=1)
    batch = buffer.sample(2, replace=False)
    assert sorted(batch["reward"].tolist()) == sorted(batch["x"].tolist()) == [8, 9]
    assert buffer.take(8, missing="reward")["x"].tolist() == list(range(8))


@pytest.mark.parametrize("ready", [0, 10])
def test_a_timeout_says_what_the_other_items_wait_for(make, ready):
    queue = filled(make("queue", 12, schema=SCORED), 12)
    queue.update(queue.ids()[: ready + 1], {"reward": np.ones(ready + 1)})
    with queue.take(1):
        for draw in (queue.sample, queue.take):
            with pytest.raises(WaitTimeoutError, match="unscored, waiting for 'reward'") as caught:
                draw(12, timeout=0)
            assert "1 item leased, waiting for ack()" in str(caught.value)


def test_filled_items_are_drawn_at_once(make):
    buffer = filled(make("uniform", 12, schema=SCORED), 12)
    ids = buffer.ids()
    for count in (1, 12):
        buffer.update(ids[:count], {"reward": np.ones(count)})
        assert set(buffer.sample(500)["x"].tolist()) == set(range(count))


def test_a_batch_that_was_requested_ahead_gets_the_items_that_its_learner_fills(make):
    buffer = filled(make("queue", 12, schema=SCORED), 2)
    first, second = buffer.ids()
    buffer.update([first], {"reward": [1]})
    with buffer.batches(1, prefetch=1) as batches:
        assert next(batches)["x"].tolist() == [0]
        batches.update([second], {"reward": [2]})
        assert buffer.info().missing == {"reward": 0}
        assert next(batches)["reward"].tolist() == [2]


def test_a_late_field_of_the_wrong_shape_changes_nothing(make):
    buffer = filled(make("queue", 12, schema=SCORED), 12)
    with buffer.take(12, missing="reward") as batch, pytest.raises(SchemaError, match="'reward'"):
        buffer.update(batch.ids, {"reward": np.ones((12, 2))})
    assert buffer.info().missing == {"reward": 12}


def test_a_bad_take_is_refused_and_leases_nothing(make):
    queue = make("queue", 12, schema=SCORED)
    queue.extend({"x": [0, 1], "reward": [0, 1]})
    cases = [
        *(({"lease": lease}, "lease is") for lease in (0, -1, math.inf, math.nan, None, "1", True)),
        *(({"n": 0}, "batch size is 0"), ({"n": 1.0}, "integer"), ({"n": 13}, "capacity")),
        *(({"missing": "x"}, "not a late field"), ({"missing": "rewad"}, "'reward'")),
        *(({"missing": ["reward"]}, "must name one field"), ({"partial": 1}, "True or False")),
        *(({"fields": "y"}, "no field 'y'"), ({"timeout": -1}, "timeout is -1")),
    ]
    for arguments, message in cases:
        with pytest.raises(InvalidRequestError, match=message):
            queue.take(**{"n": 1, **arguments})
    with pytest.raises(InvalidRequestError, match="kind='queue'"):
        filled(make(), 2).take(1)
    assert queue.take(2, timeout=0)["x"].tolist() == [0, 1]

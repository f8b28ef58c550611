import itertools
import math
import pickle

import numpy as np
import pytest

import replayhub
from harness import contents, numbered, until, waiting
from replayhub import BufferNotFoundError, InvalidRequestError, SchemaError, WaitTimeoutError

pytestmark = pytest.mark.also_on_shards


@pytest.mark.parametrize(("prefetch", "ahead"), [(None, 2), (0, 0), (5, 5)])
def test_batches_are_drawn_ahead(make, prefetch, ahead):
    buffer = make()
    buffer.add({"x": 1})
    with buffer.batches(10, prefetch=prefetch) as batches:
        for taken in (1, 2, 3):
            assert len(next(batches)) == 10
            until(lambda: buffer.info().sampled == 10 * (taken + ahead))  # noqa: B023
    assert list(batches) == []


def test_beta_follows_the_step_of_the_batch(make):
    buffer = make("prioritized")
    buffer.extend(numbered(0, 2), [1, 4])
    schedule = pickle.loads(pickle.dumps(replayhub.linear(0, 1, steps=2)))
    with buffer.batches(2, beta=schedule, replace=False) as batches:
        weights = [batch.weights.min() for batch in itertools.islice(batches, 4)]
    assert weights == pytest.approx([1, 0.5, 0.25, 0.25])


@pytest.mark.parametrize("prefetch", [0, 2, 8])
def test_updates_apply_once_each_in_order_and_are_flushed_on_exit(make, prefetch):
    buffer = make("prioritized")
    ids = buffer.extend(numbered(0, 2))
    seen = []
    with buffer.batches(1, prefetch=prefetch) as batches:
        for step, batch in zip(range(1, 301), batches, strict=False):
            seen.append(batch.priorities[0])
            priorities, values = np.full(2, float(step)), np.full(2, -step)
            batches.update_priorities(ids, priorities)
            batches.update(ids, {"x": values})
            priorities[:] = values[:] = 0
    assert all(priority >= step - prefetch for step, priority in enumerate(seen))
    assert buffer.get(ids).priorities.tolist() == [300, 300]
    assert contents(buffer) == [-300, -300]
    assert buffer.info().priority_updates == 600


def test_updates_are_flushed_when_the_iterator_is_dropped(make):
    buffer = make("prioritized")
    ids = buffer.extend(numbered(0, 1))
    batches = buffer.batches(1)
    batches.update_priorities(next(batches).ids, [9])
    del batches
    assert buffer.get(ids).priorities.tolist() == [9]


def test_updates_do_not_pile_up_without_a_next_batch(make):
    buffer = make("prioritized")
    ids = buffer.extend(numbered(0, 1))
    with buffer.batches(1) as batches:
        for step in range(1000):
            batches.update_priorities(ids, [step])
        assert buffer.info().priority_updates > 900


def test_an_update_can_free_the_batches_that_wait_for_it(make):
    buffer = make("prioritized")
    ids = buffer.extend(numbered(0, 2), [0, 0])
    with buffer.batches(1, timeout=0.2) as batches:
        with pytest.raises(WaitTimeoutError, match="priority of 0"):
            next(batches)
        batches.update_priorities(ids, [0, 1])
        assert next(batches)["x"].tolist() == [1]


@pytest.mark.one_server("across shards, the client refuses such an update at once")
def test_a_bad_update_is_refused_and_costs_no_other(make):
    buffer = make("prioritized")
    a, b, c = buffer.extend(numbered(0, 3))
    with buffer.batches(1, prefetch=0) as batches:
        with pytest.raises(InvalidRequestError, match="priority 0 is nan"):
            batches.update_priorities([a], [math.nan])
        with pytest.raises(SchemaError, match=r"value 0\.5"):
            batches.update([a], {"x": [0.5]})
        for item_id, priority in [(a, 5), (b, 1e308), (c, 7)]:
            batches.update_priorities([item_id], [priority])
        with pytest.raises(InvalidRequestError, match="too large"):
            next(batches)
        next(batches)
        assert buffer.get([a, b, c]).priorities.tolist() == [5, 1, 7]


def test_a_request_that_expired_while_the_learner_was_busy_is_no_error(make):
    buffer = make()
    buffer.add({"x": 1})
    with buffer.batches(1, timeout=0.5) as batches:
        next(batches)
        until(lambda: buffer.info().sampled == 3)
        buffer.clear()
        next(batches), next(batches)
        until(lambda: not buffer.info().waiting)
        buffer.add({"x": 2})
        assert [next(batches)["x"][0] for _ in range(4)] == [2] * 4
        buffer.clear()
        with pytest.raises(WaitTimeoutError, match=r"within 0\.5 s: it is empty"):
            list(itertools.islice(batches, 3))


@pytest.mark.one_server("it counts one server's waiting requests")
def test_batches_wait_beyond_the_clients_timeout_and_log_why(
    make, shared_server, background, caplog, monkeypatch
):
    monkeypatch.setattr("replayhub._transport.retry.FIRST_NOTICE_SECONDS", 0.05)
    monkeypatch.setattr("replayhub._transport.retry.NOTICE_SECONDS", 0.2)
    buffer = make(min_size=3)
    buffer.add({"x": 1})
    with shared_server.client(timeout=0.3) as hasty:
        pending = background(next, hasty.buffer(buffer.name).batches(2))
        until(lambda: caplog.text.count("it holds 1 item and min_size is 3") >= 3)
        buffer.extend(numbered(0, 2))
        assert len(pending.result()) == 2


@pytest.mark.one_server("it counts one server's waiting requests")
def test_deleting_the_buffer_answers_waiting_batches(client, make, background):
    buffer = make()
    with buffer.batches(1) as batches:
        pending = background(next, batches)
        waiting(buffer, 3)
        client.delete_buffer(buffer.name)
        with pytest.raises(BufferNotFoundError, match="was deleted"):
            pending.result()


@pytest.mark.one_server("what must fit the buffer must fit one shard")
def test_a_queue_keeps_its_order_when_prefetching_is_asked_for(make):
    queue = make("queue", 600)
    queue.extend(numbered(0, 600))
    with queue.batches(2, prefetch=4) as batches:
        assert next(batches)["x"].tolist() == [0, 1]
        until(lambda: len(queue) == 596)
        rest = [x for batch in itertools.islice(batches, 299) for x in batch["x"]]
    assert rest == list(range(2, 600))


@pytest.mark.one_server("it counts one server's waiting requests")
def test_closing_from_another_thread_ends_the_loop(make, background):
    buffer = make()
    batches = buffer.batches(1)
    consumer = background(list, batches)
    waiting(buffer, 3)
    batches.close()
    assert consumer.result() == []
    until(lambda: not buffer.info().waiting)


@pytest.mark.one_server("across shards, the client refuses such an update at once")
def test_a_refused_update_is_raised_once(make):
    buffer = make("prioritized")
    ids = buffer.extend(numbered(0, 1))
    with buffer.batches(1) as batches:
        next(batches)
        batches.update_priorities(ids, [1e308])
        next(batches)
        with pytest.raises(InvalidRequestError, match="too large"):
            batches.flush()
        assert len(list(itertools.islice(batches, 5))) == 5

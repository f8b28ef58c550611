import math

import numpy as np
import pytest
import torch

from harness import contents, numbered
from replayhub import InvalidRequestError, WaitTimeoutError

pytestmark = pytest.mark.also_on_shards


def by_item(batch, column):
    return dict(sorted(zip(batch["x"].tolist(), getattr(batch, column).tolist(), strict=True)))


def test_huge_and_tiny_priorities_leave_no_rounding_error_behind(make):
    buffer = make("prioritized", 1000)
    ids = buffer.extend(numbered(0, 3))
    rng = np.random.default_rng(0)
    for _ in range(300):
        buffer.update_priorities(ids, rng.choice([1e12, 1e-6], 3) * rng.uniform(1, 2, 3))
    buffer.update_priorities(ids, [1, 1, 2])
    batch = buffer.sample(5000)
    assert by_item(batch, "probabilities") == {0: 0.25, 1: 0.25, 2: 0.5}
    assert set(batch.ids) == set(ids)


@pytest.mark.one_server("its messages count one server's items")
def test_items_of_mass_zero_are_never_drawn(make):
    buffer = make("prioritized")
    ids = buffer.extend(numbered(0, 5), [0, 1, 0, 1, 0])
    assert set(buffer.sample(1000)["x"]) == {1, 3}
    with pytest.raises(WaitTimeoutError, match="5 items, 2 of them with a priority above 0"):
        buffer.sample(3, replace=False, timeout=0)
    buffer.update_priorities(ids, np.zeros(5))
    with pytest.raises(WaitTimeoutError, match="holds 5 items, all with a priority of 0"):
        buffer.sample(1, timeout=0.01)


@pytest.mark.parametrize("kind", ["uniform", "fifo", "random_replace", "prioritized"])
@pytest.mark.parametrize("capacity", [1, 3, 4096, 4097])
def test_samples_hold_live_items_only(client, make, kind, capacity):
    capacity = max(capacity, len(client.url.split(",")))
    buffer = make(kind, capacity)
    x_of = {}
    for start, stop in [(0, 1), (1, capacity), (capacity, capacity + 1)]:
        x_of.update(zip(buffer.extend(numbered(start, stop)), range(start, stop), strict=True))
        live = buffer.ids()
        assert len(live) == len(buffer) == min(stop, capacity)
        batch = buffer.sample(len(live) if kind == "fifo" else 20_000)
        assert set(batch.ids) <= set(live)
        assert batch["x"].tolist() == [x_of[item_id] for item_id in batch.ids]


@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_late_priority_update_does_not_touch_the_slots_new_item(make):
    buffer = make("prioritized", 2)
    first = buffer.extend(numbered(0, 2))[:1]
    buffer.extend(numbered(2, 4))
    result = buffer.update_priorities(first, [1000])
    assert (result.applied, result.stale) == (0, 1)
    assert by_item(buffer.sample(100), "probabilities") == {2: 0.5, 3: 0.5}
    assert buffer.info().stale_updates == 1


@pytest.mark.parametrize(
    ("priorities", "message"),
    [
        ([5, math.nan], "priority 1 is nan"),
        ([5, math.inf], "priority 1 is inf"),
        ([5, -1], "priority 1 is -1"),
        ([1e308, 1e308], r"1e\+308 is too large"),
        ([1, 2, 3], r"shape \(3,\), but must have one value per item: \(2,\)"),
        (["high", "low"], "must be a number"),
    ],
)
def test_one_bad_priority_refuses_the_whole_call(make, priorities, message):
    buffer = make("prioritized")
    ids = buffer.extend(numbered(0, 2), [1, 3])
    with pytest.raises(InvalidRequestError, match=message):
        buffer.update_priorities(ids, priorities)
    with pytest.raises(InvalidRequestError, match=message):
        buffer.extend(numbered(2, 4), priorities)
    assert by_item(buffer.sample(100), "probabilities") == {0: 0.25, 1: 0.75}


def test_five_items_with_three_priorities_store_nothing(make):
    buffer = make("prioritized")
    with pytest.raises(InvalidRequestError, match=r"\(3,\).*\(5,\)"):
        buffer.extend(numbered(0, 5), [1, 2, 3])
    assert (len(buffer), buffer.info().schema) == (0, None)


def test_weights_follow_each_normalization(make):
    buffer = make("prioritized", beta=0.5)
    buffer.extend(numbered(0, 4), [1, 2, 3, 4])
    whole = by_item(buffer.sample(100, normalize="buffer"), "weights")
    assert whole == pytest.approx({0: 1, 1: 0.7071, 2: 0.5774, 3: 0.5}, abs=1e-4)
    raw = by_item(buffer.sample(100, normalize="none", beta=1), "weights")
    assert raw == pytest.approx({0: 2.5, 1: 1.25, 2: 2.5 / 3, 3: 0.625})
    pairs = (by_item(buffer.sample(2), "weights") for _ in range(1000))
    pair = next(pair for pair in pairs if list(pair) == [1, 3])
    assert pair == pytest.approx({1: 1, 3: 0.7071}, abs=1e-4)


@pytest.mark.parametrize("normalize", ["batch", "buffer", "none"])
def test_weights_stay_finite_when_masses_are_far_apart(make, normalize):
    buffer = make("prioritized")
    buffer.extend(numbered(0, 2), [1e-300, 1e280])
    batch = buffer.sample(2, replace=False, beta=1, normalize=normalize)
    assert np.isfinite(batch.weights).all()


def test_mass_is_capped_shifted_and_raised_also_for_items_already_there(make):
    buffer = make("prioritized", alpha=0.5, epsilon=1, max_priority=8)
    buffer.extend(numbered(0, 3), [0, 3, 100])
    batch = buffer.sample(100)
    assert by_item(batch, "probabilities") == pytest.approx({0: 1 / 6, 1: 2 / 6, 2: 3 / 6})
    assert by_item(batch, "priorities") == {0: 0, 1: 3, 2: 100}
    buffer.sample(1, normalize="buffer")
    buffer.configure(alpha=1, epsilon=0, max_priority=9)
    batch = buffer.sample(100, beta=1, normalize="buffer")
    assert by_item(batch, "probabilities") == {1: 0.25, 2: 0.75}
    assert by_item(batch, "weights") == pytest.approx({1: 1, 2: 1 / 3})


def test_configure_refuses_an_alpha_that_overflows_a_stored_priority(make):
    buffer = make("prioritized")
    buffer.add({"x": 0}, 1e200)
    with pytest.raises(InvalidRequestError, match=r"1e\+200 is too large"):
        buffer.configure(alpha=2)
    assert buffer.info().config["alpha"] == 1


def test_new_items_get_the_largest_priority_that_is_in_the_buffer_now(make):
    buffer = make("prioritized")
    first = buffer.add({"x": 0})
    buffer.update_priorities(buffer.add({"x": 1}, 50), 7)
    buffer.add({"x": 2})
    buffer.configure(initial_priority=0.25)
    buffer.add({"x": 3})
    assert buffer.get(buffer.ids()).priorities.tolist() == [1, 7, 7, 0.25]
    assert buffer.ids()[0] == first


def test_of_duplicate_ids_the_last_wins_and_padding_is_ignored(make):
    buffer = make("prioritized")
    a, b = buffer.extend(numbered(0, 2))
    result = buffer.update_priorities([a, b, a, -1, 12345], [5, 6, 7, math.nan, 9])
    assert (result.applied, result.stale) == (3, 1)
    assert buffer.get([a, b]).priorities.tolist() == [7, 6]


def test_priorities_may_be_tensors_with_grad_and_ids_may_have_any_shape(make):
    buffer = make("prioritized")
    ids = buffer.extend(numbered(0, 4))
    buffer.update_priorities(ids.reshape(2, 2), torch.ones(2, 2, 1, requires_grad=True) * 3)
    buffer.update_priorities(torch.from_numpy(ids[:1]), torch.tensor([2], dtype=torch.bfloat16))
    assert buffer.get(ids).priorities.tolist() == [2, 3, 3, 3]


@pytest.mark.parametrize("dtype", [np.int32, np.float64, np.float32])
def test_ids_that_have_lost_bits_are_refused(make, dtype):
    buffer = make()
    ids = buffer.extend(numbered(0, 2)).astype(dtype)
    for call in (buffer.get, buffer.delete, lambda ids: buffer.update_priorities(ids, [1, 1])):
        with pytest.raises(InvalidRequestError, match="must be int64"):
            call(ids)
    assert contents(buffer) == [0, 1]


def test_ids_are_not_reused_after_clear_restore_or_recreation(client):
    buffer = client.create_buffer("ids", capacity=3)
    given = list(buffer.extend(numbered(0, 3)))
    buffer.snapshot()
    for reset in (buffer.clear, buffer.restore):
        given += list(buffer.extend(numbered(0, 3)))
        reset()
    given += list(buffer.extend(numbered(0, 3)))
    client.delete_buffer("ids")
    given += list(client.create_buffer("ids", capacity=3).extend(numbered(0, 3)))
    assert len(set(given)) == 15
    assert min(given) >= 0


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", ">f8", "int64"])
@pytest.mark.parametrize("through_batches", [False, True])
def test_priorities_are_copied_from_arrays_of_any_dtype_and_stride(make, dtype, through_batches):
    buffer = make("prioritized")
    ids = buffer.extend(numbered(0, 6))
    wanted, priorities = np.append(ids, -1), np.append(np.arange(1, 7), -1).astype(dtype)
    with buffer.batches(1) as batches:
        (batches if through_batches else buffer).update_priorities(wanted[::-2], priorities[::-2])
        assert (wanted[-1], priorities[-1]) == (-1, -1)
        wanted[:], priorities[:] = ids[1], 9
    assert buffer.get(ids).priorities.tolist() == [1, 1, 3, 1, 5, 1]

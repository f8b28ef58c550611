"""The server sends wide rows from where they are stored, so nothing may change them on the way."""

import ml_dtypes
import numpy as np
import pytest

from harness import waiting

pytestmark = pytest.mark.also_on_shards


def wide(x):
    return np.arange(1024) + 1024 * np.asarray(x)[..., None]


def steps(start, stop):
    x = np.arange(start, stop)
    return {"x": x, "obs": wide(x), "next_obs": wide(x + 1), "reward": x * 1.0, "done": x % 10 == 9}


@pytest.fixture
def buffer(make):
    buffer = make("prioritized", capacity=300)
    with buffer.writer() as writer:
        writer.extend(steps(0, 100))
    return buffer


@pytest.mark.parametrize("n", [31, 32, 300, 1500])
def test_each_row_is_its_items(buffer, n):
    with buffer.batches(n) as batches:
        for batch in (buffer.sample(n), next(batches), next(batches)):
            assert np.array_equal(batch["obs"], wide(batch["x"]))
            assert np.array_equal(batch["next_obs"], wide(batch["x"] + 1))


def test_n_step_takes_the_last_steps_next_state(buffer):
    batch = buffer.sample(200, n_step=3, gamma=0.9)
    x = batch["x"]
    assert np.array_equal(batch["obs"], wide(x))
    assert np.array_equal(batch["next_obs"], wide(np.minimum(x + 3, x // 10 * 10 + 10)))


@pytest.mark.parametrize("pad", [False, True])
def test_windows_keep_their_shape_and_their_padding(buffer, pad):
    batch = buffer.sample(200, sequence_length=4, pad=pad, first_only=["next_obs"])
    assert batch.mask.all() != pad
    assert np.array_equal(batch["obs"], wide(batch["x"]) * batch.mask[..., None])
    assert np.array_equal(batch["next_obs"], wide(batch["x"][:, 0] + 1))


def test_whole_episodes(buffer):
    for episode in buffer.sample_episodes(30):
        assert np.array_equal(episode["obs"], wide(episode["x"][0] + np.arange(10)))


@pytest.mark.parametrize("dtype", [bool, np.float16, ml_dtypes.bfloat16])
def test_any_dtype_beside_frames_and_text(make, dtype):
    rng = np.random.default_rng(0)
    items = {
        "x": np.arange(6),
        "plain": (rng.integers(0, 3, (6, 64, 80))).astype(dtype),
        # So deep that even its references make a wide row.
        "stack": rng.integers(0, 256, (6, 1024, 2), np.uint8),
        "text": list("abcdef"),
    }
    buffer = make(frames={"stack": 0})
    buffer.extend(items)
    batch = buffer.sample(300)
    assert batch["text"] == [items["text"][x] for x in batch["x"]]
    for name in ("plain", "stack"):
        assert batch[name].dtype == items[name].dtype
        assert np.array_equal(batch[name], items[name][batch["x"]])


def test_a_queue_gives_them_once(make):
    buffer = make("queue", capacity=600)
    buffer.extend(steps(0, 200))
    batch = buffer.sample(200)
    assert np.array_equal(batch["obs"], wide(np.arange(200)))
    assert len(buffer) == 0


def test_a_store_that_the_sample_lets_in_does_not_change_it(make, background):
    buffer = make(capacity=64, samples_per_insert=1, tolerance=1)
    buffer.extend(steps(0, 64))
    store = background(buffer.extend, steps(64, 128))
    waiting(buffer)
    batch = buffer.sample(64)
    store.result(timeout=20)
    assert batch["x"].max() < 64
    assert np.array_equal(batch["obs"], wide(batch["x"]))

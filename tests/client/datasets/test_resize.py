import numpy as np
import pytest

from replayhub import InvalidRequestError, datasets


def test_images_of_every_form_are_scaled_and_other_columns_are_not(write, make, stored):
    rng = np.random.default_rng(0)
    # One value for each step and channel, which scaling must keep.
    colours = rng.integers(0, 256, (3, 1, 1, 4), np.uint8)
    stack = np.broadcast_to(colours, (3, 16, 32, 4))
    stripes = np.broadcast_to(np.arange(32) % 2 * 200, (3, 16, 32))
    arrays = {
        "rgb": stack[..., :3],
        "stack": stack,
        "channels_first": stack.transpose(0, 3, 1, 2),
        "floats": stack[..., :3] / np.float32(255),
        "cameras": np.stack([stack, stack], 1),
        "grey": stripes.astype(np.uint8),
        "labels": stripes[..., None].astype(np.int32),
        "actions": rng.random((3, 3, 16, 14)),
        "points": rng.random((3, 64, 3)),
    }
    datasets.load(write(arrays), buffer := make(capacity=3), resize=(4, 8))
    rows, small = stored(buffer), stack[:, :4, :8]
    assert np.array_equal(rows["rgb"], small[..., :3])
    assert np.array_equal(rows["stack"], small)
    assert np.array_equal(rows["channels_first"], small.transpose(0, 3, 1, 2))
    assert np.array_equal(rows["cameras"], np.stack([small, small], 1))
    np.testing.assert_allclose(rows["floats"], small[..., :3] / 255, atol=1e-6)
    assert np.array_equal(rows["grey"][:, :, 1:-1], np.full((3, 4, 6), 100))
    assert rows["labels"].shape == (3, 4, 8, 1)
    assert np.isin(rows["labels"], (0, 200)).all()
    assert np.array_equal(rows["points"], arrays["points"])
    assert np.array_equal(rows["action"], arrays["actions"])


@pytest.mark.parametrize("fields", [None, ["next_obs"]])
def test_derived_next_observations_are_scaled_too(write, make, stored, fields):
    images = np.arange(3, dtype=np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    path = write({"observations": images, "terminals": [0, 0, 1]})
    datasets.load(path, buffer := make(capacity=3), resize=(4, 4), fields=fields)
    assert np.array_equal(stored(buffer)["next_obs"], images[[1, 2, 2], :4, :4])
    assert fields or np.array_equal(stored(buffer)["obs"], images[:, :4, :4])


def test_resize_without_images_is_refused(write, make):
    with pytest.raises(InvalidRequestError, match="no column that is imported holds images"):
        datasets.load(write({"obs": np.zeros((3, 5))}), make(capacity=3), resize=(4, 4))

import pickle

import numpy as np
import pytest
import torch

import replayhub
from harness import numbered

pytestmark = pytest.mark.also_on_shards


@pytest.fixture
def buffer(make):
    buffer = make("prioritized")
    pixels = np.arange(4 * 30_000, dtype=np.uint8).reshape(4, -1)
    half = torch.arange(4, dtype=torch.bfloat16)
    buffer.extend({**numbered(0, 4), "obs": {"pixels": pixels, "rest": (half, pixels * 0.5)}})
    return buffer


def test_a_batch_is_a_mapping_of_fields_with_one_value_per_row(buffer):
    batch = buffer.sample(6)
    assert (len(batch), list(batch.keys())) == (6, ["x", "obs"])
    assert dict(batch.items()).keys() == dict(batch).keys() == batch.data.keys()
    assert ["x" in batch, "obs.pixels" in batch, "y" in batch, 0 in batch] == [1, 1, 0, 0]
    per_row = (batch.ids, batch.weights, batch.probabilities, batch.priorities, batch.times_sampled)
    assert [a.dtype.name for a in per_row] == ["int64", "float32", "float64", "float64", "int64"]
    assert {a.shape for a in per_row} == {(6,)}
    with pytest.raises(TypeError, match="not iterable"):
        list(batch)
    with pytest.raises(KeyError, match="did you mean 'obs'"):
        batch["ob"]
    assert pickle.loads(pickle.dumps(batch))["x"].tolist() == batch["x"].tolist()


@pytest.mark.parametrize("n", [1, 8])
def test_arrays_are_writable_aligned_and_untouched_by_later_calls(buffer, n):
    with buffer.batches(n) as batches:
        batch = next(batches)
        arrays = [batch["x"], batch["obs.pixels"], batch["obs.rest.1"], batch.ids, batch.weights]
        for mark, array in enumerate(arrays):
            array[...] = mark
        for _ in range(6):
            next(batches)
    assert all(a.flags.aligned and (a == mark).all() for mark, a in enumerate(arrays))


def test_torch_keeps_dtypes_and_nesting_and_leaves_ids_in_numpy(buffer):
    batch = buffer.get(buffer.ids()).torch("cpu")
    half = batch["obs"]["rest"][0]
    assert (half.dtype, half.tolist()) == (torch.bfloat16, [0, 1, 2, 3])
    assert (batch["obs.pixels"].dtype, batch.weights.dtype) == (torch.uint8, torch.float32)
    assert isinstance(batch.ids, np.ndarray)
    elsewhere = batch.torch("meta")
    assert elsewhere["obs.pixels"].is_meta
    assert elsewhere.priorities.is_meta


def test_concat_joins_rows_and_refuses_other_fields(buffer):
    first, second = buffer.sample(2), buffer.sample(3)
    for joined in (
        replayhub.concat([first, second]),
        replayhub.concat(batch.torch() for batch in (first, second)),
    ):
        assert joined["x"].tolist() == [*first["x"], *second["x"]]
        assert joined.ids.tolist() == [*first.ids, *second.ids]
        assert joined.weights.tolist() == [*first.weights, *second.weights]
        assert joined["obs.pixels"].shape == (5, 30_000)
    with pytest.raises(replayhub.SchemaError, match="missing in batch 1"):
        replayhub.concat([first, buffer.sample(1, fields="x")])

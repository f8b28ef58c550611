"""The tests that test_jax.py runs in a process of their own."""

import os
import pickle
from collections import namedtuple

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import replayhub
from replayhub import Field, InvalidRequestError, SchemaError


def test_a_jitted_loss_updates_the_priorities_of_the_right_items(make):
    buffers = [make("prioritized"), make("prioritized")]
    for place, buffer in enumerate(buffers):
        buffer.extend({"x": jnp.arange(5.0) + 10 * place}, jnp.ones(5))
    loss = jax.jit(lambda data, source: (data["x"] ** 2 + 2 + source).astype(jnp.bfloat16))
    with replayhub.mix(buffers, [1, 1]).batches(6) as batches:
        batch = next(batches).jax()
        assert (type(batch.ids), batch.ids.dtype) == (np.ndarray, np.int64)
        assert all(isinstance(a, jax.Array) for a in (batch["x"], batch.weights, batch.source))
        batches.update_priorities(batch.ids, loss(batch.data, batch.source), batch.source)
    for place, buffer in enumerate(buffers):
        items = buffer.get(buffer.ids())
        expected = np.where(np.isin(items["x"], batch["x"]), items["x"] ** 2 + 2 + place, 1)
        assert items.priorities.tolist() == expected.tolist()
    with pytest.raises(InvalidRequestError, match="out of JAX"):
        buffers[0].update_priorities(jax.jit(lambda ids: ids)(batch.ids), batch.weights)


def test_jax_arrays_are_stored_and_come_back_with_their_dtypes(make):
    item = {
        name: jnp.arange(2).astype(name)
        for name in ("bool", "uint8", "int32", "uint32", "float16", "bfloat16", "float32")
    }
    buffer = make()
    buffer.add(item, jnp.float32(2))
    buffer.extend(jax.tree.map(lambda value: value[None], item))
    with buffer.writer() as writer:
        writer.add(item)
    batch = buffer.get(buffer.ids()).jax()
    for name, value in item.items():
        assert isinstance(batch[name], jax.Array)
        assert (batch[name].dtype, batch[name].tolist()) == (value.dtype, [value.tolist()] * 3)


@pytest.mark.parametrize(
    "value", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e39)]
)
@pytest.mark.parametrize("shape", [(1,), (None,)])
def test_a_value_that_jax_would_change_is_refused(make, value, shape):
    buffer = make(schema={"obs": {"wide": Field(value.dtype, shape)}})
    small, large = buffer.extend({"obs": {"wide": np.array([[7], [value]], value.dtype)}})
    (row,) = buffer.get([small]).jax()["obs.wide"]
    assert (row.tolist(), row.dtype.itemsize, row.dtype.kind) == ([7], 4, value.dtype.kind)
    with pytest.raises(SchemaError, match=r"field 'obs\.wide' holds .*jax_enable_x64"):
        buffer.get([small, large]).jax()
    jax.config.update("jax_enable_x64", True)
    try:
        assert buffer.get([large]).jax()["obs.wide"][0].tolist() == [value]
    finally:
        jax.config.update("jax_enable_x64", False)


def test_a_batch_of_jax_arrays_does_what_other_batches_do(make):
    fields = {"tokens": Field("int64", (None,)), "text": Field("str"), "reward": Field("float32")}
    buffer = make(schema=fields)
    tokens = [jnp.array([1]), jnp.array([2, 3])]
    buffer.add_episode({"tokens": tokens, "text": ["a", "b"], "reward": [1, 2]})
    second = jax.devices()[1]
    episode = next(buffer.episodes()).jax("cpu:1")
    returns = episode.returns(0.5)
    joined = replayhub.concat(
        [episode.select([1]), pickle.loads(pickle.dumps(episode)).jax(second)]
    )
    padded, mask = joined.padded("tokens", -1)
    assert (returns.tolist(), joined["text"]) == ([2, 2], ["b", "a", "b"])
    assert (padded.tolist(), mask.sum()) == ([[2, 3], [1, -1], [2, 3]], 5)
    assert joined.ids.tolist() == buffer.ids()[[1, 0, 1]].tolist()
    for array in (returns, padded, mask, joined["reward"], joined["tokens"][0]):
        assert array.devices() == {second}
    windows = buffer.sample(2, sequence_length=2).jax()
    assert (type(windows.step_ids), isinstance(windows.mask, jax.Array)) == (np.ndarray, True)
    chunks = buffer.get(buffer.ids(), offsets={"reward": [0, 1]}).jax().masks["reward"]
    assert (isinstance(chunks, jax.Array), chunks.tolist()) == (True, [[True, True], [True, False]])
    with pytest.raises(InvalidRequestError, match="no device 'cpu:2'"):
        episode.jax("cpu:2")


def test_the_masks_of_chunks_go_into_a_jitted_function(make):
    buffer, traces = make(), []
    ids = buffer.add_episode({"obs": {"a": [1, 2, 4]}, "done": [0, 0, 1]})

    @jax.jit
    def total(data, masks):
        traces.append(list(masks))
        return (data["obs"]["a"] * masks["obs.a"]).sum()

    for rows, expected in (ids[:2], 9), (ids[1:], 10):
        batch = buffer.get(rows, offsets={"obs": [0, 1]}).jax()
        assert total(batch.data, batch.masks) == expected
    assert traces == [["obs"]]


def test_a_batch_is_split_over_devices(make):
    buffer = make()
    buffer.extend({"x": np.arange(4)})
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    shards = buffer.get(buffer.ids()).jax(sharding)["x"].addressable_shards
    assert [shard.data.tolist() for shard in shards] == [[0, 1], [2, 3]]


def test_a_published_state_is_restored_from_its_leaves(client):
    adam, empty = namedtuple("Adam", "count mu"), namedtuple("Empty", "")
    layers = [{"b": None, "w": jnp.ones((2, 2), jnp.bfloat16)}, {3: jnp.arange(2)}]
    state = (adam(jnp.int32(5), layers), empty())
    client.publish("jax", state)
    leaves = jax.tree.leaves(client.fetch("jax").value)
    restored = jax.tree.unflatten(jax.tree.structure(state), map(jnp.asarray, leaves))
    assert repr(restored) == repr(state)

"""Stacked images, stored once each."""

import platform
import struct
import sys
from pathlib import Path

import httpx
import lz4.block
import ml_dtypes
import msgpack
import numpy as np
import pytest
import xxhash

import replayhub
from programs import run
from replayhub import Field, InvalidRequestError, SchemaError

pytestmark = pytest.mark.also_on_shards

BOTH = {"obs": 0, "next_obs": 0}


def noise(count, shape=(16, 12), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def episode(frames, axis=0):
    """Stacks of four, which start as copies of the first frame."""
    count = len(frames) - 1
    stacks = frames[np.maximum(np.arange(count + 1)[:, None] + np.arange(-3, 1), 0)]
    stacks = np.moveaxis(stacks, 1, axis + 1 if axis >= 0 else axis)
    return {
        "obs": stacks[:-1],
        "next_obs": stacks[1:],
        "reward": np.arange(count, dtype=np.float32),
        "terminated": np.arange(count) == count - 1,
    }


def assert_same(one, other):
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for name in one:
            assert_same(one[name], other[name])
    else:
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert one.tobytes() == other.tobytes()


def by_writer_add(buffer, steps):
    with buffer.writer(batch_size=7) as writer:
        for t in range(len(steps["obs"])):
            writer.add({name: column[t] for name, column in steps.items()})


def by_writer_extend(buffer, steps):
    with buffer.writer(batch_size=7) as writer:
        writer.extend(steps)


def by_add(buffer, steps):
    for t in range(len(steps["obs"])):
        buffer.add({name: column[t] for name, column in steps.items()})


def without_coding(buffer, steps):
    replayhub.Buffer(buffer._client, buffer.name).extend(steps)


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize(
    "store", [replayhub.Buffer.extend, by_add, by_writer_add, by_writer_extend, without_coding]
)
@pytest.mark.one_server("equal frames are shared within a shard")
def test_each_distinct_frame_is_stored_once_along_any_axis(make, store, axis):
    buffer, steps = make(frames={"obs": axis, "next_obs": axis}), episode(noise(21), axis)
    store(buffer, steps)
    batch, info = buffer.get(buffer.ids()), buffer.info()
    assert_same(batch.data, steps)
    assert batch["obs"].flags.c_contiguous
    assert batch["obs"].flags.writeable
    assert not np.shares_memory(batch["obs"], batch["next_obs"])
    # Noise is kept as it is, behind four bytes that say so.
    assert info.stored_bytes == 21 * (192 + 4) + 20 * 5
    assert info.raw_bytes == 20 * (8 * 192 + 5)
    assert info.compression_ratio == info.raw_bytes / info.stored_bytes


def test_nested_cameras_of_other_sizes_and_dtypes_through_a_vector_writer(make):
    frames = {
        ("obs", "front"): -1,
        "obs.wrist.0": None,
        "obs.wrist.1": None,
        "seen": 0,
        "depth": None,
    }
    buffer = make(frames=frames)
    front = np.stack([episode(noise(6, (8, 8, 3), seed), -1)["obs"] for seed in range(3)], axis=1)
    wrist = noise(15, (8, 8, 3)).reshape(5, 3, 8, 8, 3)
    steps = {
        "obs": {
            "front": front,
            "wrist": (wrist, wrist.astype(ml_dtypes.bfloat16)),
            "joints": np.ones((5, 3, 7)),
        },
        "seen": wrist > 100,
        "depth": np.where(wrist > 9, np.nan, -0.0),
    }
    with buffer.writer(num_envs=3) as writer:
        writer.extend(steps)
    batch = buffer.get(buffer.ids())
    for name, sent in {
        "obs.front": front,
        "obs.wrist.0": wrist,
        "obs.wrist.1": steps["obs"]["wrist"][1],
        "seen": steps["seen"],
        "depth": steps["depth"],
    }.items():
        assert_same(batch[name], sent.reshape(15, *sent.shape[2:]))
    assert_same(buffer.get(buffer.ids(), fields="obs.wrist.0")["obs.wrist.0"], batch["obs.wrist.0"])


def test_a_frame_larger_than_a_block_and_one_of_a_single_byte(make):
    large = np.zeros((2, 3000, 3000), np.uint8)
    large[:, :1500] = noise(2, (1500, 3000))
    buffer, items = (
        make(frames={"large": None, "tiny": 0}),
        {"large": large, "tiny": noise(2, (3, 1))},
    )
    assert_same(buffer.get(buffer.extend(items)).data, items)


@pytest.mark.one_server("equal frames are shared within a shard")
def test_values_are_converted_to_the_fields_dtype_before_they_are_compared(make):
    buffer = make(frames={"obs": None}, schema={"obs": Field("uint8", (16, 12))})
    (frame,) = noise(1)
    with buffer.writer() as writer:
        for form in (frame, frame.tolist(), frame.astype(np.float32), np.asfortranarray(frame)):
            buffer.add({"obs": form})
            writer.add({"obs": form})
    with pytest.raises(SchemaError, match="'obs' has the value 256"):
        buffer.add({"obs": np.full((16, 12), 256)})
    with pytest.raises(SchemaError, match=r"'obs' has shape \(12, 16\)"):
        buffer.add({"obs": frame.T})
    assert (buffer.sample(8, replace=False)["obs"] == frame).all()
    assert buffer.info().stored_bytes == 196


def test_a_frame_is_freed_with_its_last_item(make):
    buffer = make(frames=BOTH)
    ids = buffer.extend(episode(noise(11)))
    buffer.delete(ids[1:-1])
    # The first step has two distinct frames, and the last has five.
    assert buffer.info().stored_bytes == 7 * 196 + 2 * 5
    buffer.update(ids[-1:], {name: buffer.get(ids[:1])[name] for name in BOTH})
    assert buffer.info().stored_bytes == 2 * 196 + 2 * 5
    buffer.delete(ids)
    assert (buffer.info().stored_bytes, buffer.info().compression_ratio) == (0, 1)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"kind": "uniform"}, {}),
        ({"kind": "queue"}, {}),
        ({"sampler": "newest"}, {}),
        ({"sampler": "highest_priority", "eviction": "lowest_priority"}, {}),
        ({"kind": "prioritized", "eviction": "random"}, {"n_step": 3, "gamma": 0.5}),
        ({"kind": "fifo"}, {"sequence_length": 4, "cross_episodes": True}),
        ({}, {"sequence_length": 5, "pad": True, "first_only": ["obs"], "n_step": 2, "gamma": 1}),
    ],
)
def test_every_sampler_and_shape_gives_the_bytes_of_a_buffer_without_frames(make, options, shape):
    capacity = 100 if options.get("kind") == "queue" else 27
    framed, plain = (make(capacity=capacity, frames=frames, **options) for frames in (BOTH, None))
    for buffer in (framed, plain):
        for seed in range(4):
            buffer.add_episode(episode(noise(10, seed=seed)), np.arange(1, 10))
    for _ in range(3):
        assert_same(framed.sample(8, **shape).data, plain.sample(8, **shape).data)
    for ours, theirs in zip(framed.episodes(), plain.episodes(), strict=True):
        assert_same(ours.data, theirs.data)


def test_hindsight_with_images_as_goals(make):
    names = [
        f"{side}.{goal}_goal" for side in ("obs", "next_obs") for goal in ("achieved", "desired")
    ]
    goals = {"achieved_goal": noise(5), "desired_goal": noise(5, seed=1)}
    hindsight = replayhub.Hindsight(
        lambda achieved, desired, _: (achieved == desired).all(axis=(1, 2))
    )
    batches = []
    for frames in (dict.fromkeys(names), None):
        buffer = make(frames=frames)
        buffer.add_episode({"obs": goals, "next_obs": goals, "reward": np.zeros(5)})
        batches.append(buffer.sample(30, hindsight=hindsight).data)
    assert batches[0]["reward"].any()
    assert_same(*batches)


@pytest.mark.parametrize(
    ("frames", "complaint"),
    [
        ({"ob": 0}, "did you mean 'obs'"),
        ({"obs": 3}, "has no axis 3"),
        ({"group": None}, "is a group"),
        ({"reward": None}, "reward or an end flag"),
        ({"group.text": None}, "fixed shape"),
        ({"group.row": 0}, "fixed shape"),
        (["obs"], "stacking axis"),
        ({"obs": True}, "valid integer"),
    ],
)
def test_frames_that_do_not_fit_the_schema_are_refused(make, frames, complaint):
    item = {"obs": noise(4), "reward": [0.5], "group": {"text": "a", "row": [1, 2]}}
    with pytest.raises(InvalidRequestError, match=complaint):
        make(frames=frames).add(item)


def test_a_misspelt_name_fails_at_creation_or_at_a_writers_first_item(client, make):
    with pytest.raises(SchemaError, match="frames names 'ob'"):
        make(frames={"ob": 0}, schema={"obs": Field("uint8", (4, 8, 8))})
    assert not client.buffers()
    with make(frames={"ob": 0}).writer() as writer, pytest.raises(SchemaError, match="'ob'"):
        writer.add({"obs": noise(4)})


@pytest.mark.parametrize("options", [{"frames": {"\ud800": 0}}, {"roles": {"next": ["\ud800"]}}])
def test_a_name_that_is_not_unicode_is_refused(make, options):
    with pytest.raises(InvalidRequestError, match="valid Unicode"):
        make(**options)


def post(buffer, verb, body):
    url = f"{buffer._client.url}/v1/buffers/{buffer.name}/{verb}"
    return httpx.post(url, content=msgpack.packb(body), trust_env=False)


def array(values, dtype):
    values = np.array(values, dtype)
    return {"dtype": dtype, "shape": values.shape, "data": values.tobytes()}


@pytest.mark.one_server("it speaks HTTP itself")
def test_a_batch_carries_each_frame_once_and_other_clients_get_plain_arrays(make):
    buffer, steps = make(frames=BOTH), episode(noise(21, (84, 84)))
    ids = buffer.extend(steps).tolist()
    coded = post(buffer, "get", {"ids": ids * 2, "coded_frames": True})
    assert 21 * 7056 < len(coded.content) < 22 * 7056
    plain = msgpack.unpackb(post(buffer, "get", {"ids": ids}).content)["items"]
    assert plain[0] == {"path": ["obs"], **array(steps["obs"], "uint8"), "shape": [20, 4, 84, 84]}


def test_a_writer_sends_each_frame_once(client, shared_server, start_proxy):
    proxy = start_proxy(shared_server)
    with replayhub.Client(proxy.url) as watched:
        buffer = watched.create_buffer("b", capacity=100, frames=BOTH)
        with buffer.writer(flush_interval=1000) as writer:
            writer.extend(episode(noise(51, (84, 84))))
    assert 51 * 7056 < proxy.sent_bytes < 53 * 7056


@pytest.mark.parametrize("frames", [{"obs": None}, None])
@pytest.mark.one_server("it speaks HTTP itself")
def test_a_coded_frame_of_bools_holds_only_zeros_and_ones(make, frames):
    buffer, frame = make(frames=frames), coded()
    table = {"sizes": array([len(frame)], "int64"), "data": frame}
    coding = {"dtype": "bool", "shape": [100], "axis": None, "table": table}
    leaf = {"path": ["obs"], **array([[0]], "int32"), "frames": coding}
    assert "must be 0 or 1" in post(buffer, "store", {"items": [leaf]}).text
    assert len(buffer) == 0

    both, items = make(frames={"a": None, "b": None}), {"a": noise(2), "b": noise(2) > 9}
    assert_same(both.get(both.extend(items)).data, items)


RAW = bytes(range(10)) * 10


def coded(raw=RAW, *, label=RAW, size=None):
    block = lz4.block.compress(raw, store_size=False)
    return xxhash.xxh3_128_digest(label) + struct.pack("<I", size or len(block)) + block


@pytest.mark.parametrize(
    ("frames", "position", "complaint"),
    [
        ([coded()], 0, None),
        ([coded(RAW[::-1])], 0, "mislabelled"),
        ([coded(label=b"")], 0, "mislabelled"),
        ([coded(RAW[1:], label=RAW[1:])], 0, "damaged"),
        ([coded(RAW * 2, label=RAW * 2)], 0, "damaged"),
        ([coded()[:-1]], 0, "damaged"),
        ([coded() + b"\0"], 0, "damaged"),
        ([coded(size=3)], 0, "damaged"),
        ([coded()[:20] + b"\xff" * (len(coded()) - 20)], 0, "damaged"),
        ([b""], 0, "damaged"),
        ([coded(), coded()], 0, "twice"),
        ([coded()], 1, "table of 1 frame"),
        ([coded()], -1, "table of 1 frame"),
    ],
)
@pytest.mark.one_server("it speaks HTTP itself")
def test_a_damaged_or_mislabelled_frame_is_refused(make, frames, position, complaint):
    buffer = make(frames={"obs": None})
    buffer.add({"obs": np.frombuffer(RAW, np.uint8)})
    table = {"sizes": array(list(map(len, frames)), "int64"), "data": b"".join(frames)}
    coding = {"dtype": "uint8", "shape": [100], "axis": None, "table": table}
    leaf = {"path": ["obs"], **array([[position]], "int32"), "frames": coding}
    reply = post(buffer, "store", {"items": [leaf]})
    if complaint is not None:
        assert reply.status_code == 400
        assert complaint in reply.json()["error"]["message"]
    assert buffer.get(buffer.ids())["obs"].tobytes() == RAW * (1 if complaint else 2)


LEARNER = """
import resource, sys, replayhub
with replayhub.Client(sys.argv[1]).buffer(sys.argv[2]).batches(32) as batches:
    for step in range(120):
        if step == 20:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        batch = next(batches)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.one_server("it counts one server's page faults")
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other rules")
@pytest.mark.parametrize("frames", [None, {"obs": 0, "next_obs": 0}])
def test_batches_reuse_their_memory_in_processes_that_are_new(start_server, tmp_path, frames):
    def server_faults():
        return int(
            Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[7]
        )

    server, rng = start_server(fresh=True), np.random.default_rng(0)
    with server.client() as client:
        buffer = client.create_buffer("b", capacity=200, frames=frames)
        for _ in range(200):
            stack = rng.integers(0, 255, (5, 84, 1), np.uint8).repeat(84, axis=2)
            buffer.add({"obs": stack[:4], "next_obs": stack[1:]})
    before = server_faults()
    learner_faults = int(run(sys.executable, "-c", LEARNER, server.url, "b", cwd=tmp_path))
    # A batch has 440 pages.
    assert learner_faults < 100 * 40
    assert server_faults() - before < 120 * 40

"""Frames that are kept and sent as patches for bases that the server learns."""

import pickle

import httpx
import lz4.block
import msgpack
import numpy as np
import pytest

import replayhub
from harness import until
from replayhub import Field, MemoryLimitError

pytestmark = pytest.mark.also_on_shards

ONE = {"obs": None}
BOTH = {"obs": 0, "next_obs": 0}


def film(count, scene=0, shape=(40, 50), start=0):
    """Distinct frames, in which three sprites move over a background that does not compress."""
    background = np.random.default_rng(scene).integers(0, 256, shape, np.uint8)
    frames, rng = np.tile(background.ravel(), (count, 1)), np.random.default_rng([scene, start])
    for frame in frames:
        for place in rng.integers(0, background.size - 6, 3):
            frame[place : place + 6] = rng.integers(0, 256, 6)
    return frames.reshape(count, *shape)


def steps(frames):
    stacks = frames[np.arange(len(frames) - 3)[:, None] + np.arange(4)]
    count = len(stacks) - 1
    return {
        "obs": stacks[:-1],
        "next_obs": stacks[1:],
        "reward": np.arange(count, dtype=np.float32),
        "terminated": np.arange(count) == count - 1,
    }


def held(buffer):
    return buffer.get(buffer.ids())["obs"]


def post(buffer, verb, body):
    url = f"{buffer._client.url}/v1/buffers/{buffer.name}/{verb}"
    return httpx.post(url, content=msgpack.packb(body), trust_env=False)


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        ((40, 50), "uint8", 0),
        ((41, 49), "uint8", -1),
        ((1021,), "uint8", 0),
        ((31, 33), "float16", 1),
        ((20, 20, 3), "float64", 0),
        ((70, 71), "bool", 0),
    ],
)
def test_patched_frames_of_any_size_and_dtype_come_back_whole(make, shape, dtype, axis):
    frames = film(404, shape=shape)
    given = steps(frames > 127 if dtype == "bool" else frames.astype(dtype))
    given = {name: np.moveaxis(given[name], 1, axis + 1 if axis >= 0 else axis) for name in BOTH}
    buffer = make(capacity=1000, frames=dict.fromkeys(BOTH, axis))
    batch = buffer.get(buffer.extend(given))
    for name in BOTH:
        assert batch[name].tobytes() == given[name].tobytes()
        assert batch[name].flags.writeable
    # Sharing frames gives 8 at most, and LZ4 another 3.
    assert buffer.info().compression_ratio > 40


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_step": 3, "gamma": 0.5},
        {"sequence_length": 90, "pad": True, "first_only": ["obs"]},
    ],
)
def test_samples_are_those_of_a_buffer_without_frames(make, options):
    framed, plain = (make(capacity=900, frames=frames) for frames in (BOTH, None))
    noise = np.random.default_rng(9).integers(0, 256, (20, 40, 50), np.uint8)
    for buffer in (framed, plain):
        for frames in (*(film(104, scene % 2, start=scene) for scene in range(6)), noise):
            buffer.add_episode(steps(frames))
    assert framed.info().compression_ratio > 12
    pairs = [(framed.sample(32, **options), plain.sample(32, **options)) for _ in range(3)]
    for ours, theirs in (*pairs, *zip(framed.episodes(), plain.episodes(), strict=True)):
        assert all(np.array_equal(ours[name], theirs[name]) for name in theirs.data)


@pytest.mark.parametrize("repeated", [0, 5, 39])
def test_no_two_frames_of_a_batch_share_memory(make, repeated):
    stacks = film(400).reshape(100, 4, 40, 50)
    buffer = make(capacity=400, frames=BOTH)
    ids = buffer.extend({"obs": stacks, "next_obs": stacks})
    rows = np.concatenate([np.arange(40 - repeated), np.zeros(repeated, int)])
    batch = buffer.get(ids[rows])
    batch["obs"][0] = 0
    assert np.array_equal(batch["obs"][1:], stacks[rows[1:]])
    assert np.array_equal(batch["next_obs"], stacks[rows])


@pytest.mark.one_server("joining the shards' rows reorders them")
def test_the_first_field_of_a_batch_is_not_copied_out_of_its_table(make):
    buffer = make(capacity=400, frames=BOTH)
    ids = buffer.add_episode(given := steps(film(204)))
    batch = buffer.get(ids[rows := [*range(0, 200, 10), 1]])
    assert np.array_equal(batch["obs"], given["obs"][rows])
    assert batch["obs"].nbytes < batch["obs"].base.nbytes < 2 * batch["obs"].nbytes


@pytest.mark.one_server("each shard learns its own bases")
def test_a_new_scene_gets_a_base_and_each_base_goes_with_its_last_frame(make):
    buffer = make(capacity=4000, frames=ONE)
    scenes = [film(1500, scene) for scene in range(2)]
    ids = [np.concatenate([buffer.extend({"obs": p}) for p in np.split(s, 15)]) for s in scenes]
    assert np.array_equal(held(buffer), np.concatenate(scenes))
    buffer.delete(np.concatenate([ids[0][:-100], ids[1][:-100]]))
    assert 2 * 2004 < (both := buffer.info().stored_bytes) < 2 * 2004 + 200 * 60

    # The first scene's base is still there to be used.
    again = buffer.extend({"obs": film(1, start=1)})
    assert both < buffer.info().stored_bytes < both + 60
    buffer.delete(np.concatenate([ids[0][-100:], ids[1][-100:]]))
    assert 2004 < buffer.info().stored_bytes < 2004 + 60
    assert np.array_equal(held(buffer), film(1, start=1))
    buffer.delete(again)
    assert buffer.info().stored_bytes == 0


@pytest.mark.one_server("each shard learns its own bases")
def test_scenes_that_arrive_mixed_each_get_a_base(make):
    buffer = make(capacity=3000, frames=ONE)
    frames = np.concatenate([film(1000, scene) for scene in range(3)])
    np.random.default_rng(0).shuffle(frames)
    ids = np.concatenate([buffer.extend({"obs": part}) for part in np.split(frames, 60)])
    assert np.array_equal(held(buffer), frames)
    buffer.delete(ids[:1000])
    assert buffer.info().stored_bytes < 3 * 2004 + 2000 * 60


@pytest.mark.one_server("each shard learns its own bases")
def test_writers_that_take_turns_each_get_a_base_for_their_scene(make):
    buffer = make(capacity=1024, frames=ONE)
    for turn in range(160):
        buffer.extend({"obs": film(16, turn % 4, start=turn)})
    assert buffer.info().stored_bytes < 4 * 2004 + 1024 * 60


@pytest.mark.one_server("each shard learns its own bases")
def test_a_base_is_learned_from_single_items_and_serves_updates(make):
    buffer, frames = make(capacity=100, frames=ONE), film(100)
    ids = [buffer.add({"obs": frame}) for frame in frames[:50]]
    buffer.update(ids, {"obs": frames[50:]})
    assert np.array_equal(held(buffer), frames[50:])
    assert buffer.info().stored_bytes < 2004 + 50 * 60


def test_camera_images_that_no_base_helps_take_what_lz4_gives(make):
    rng = np.random.default_rng(0)
    frames = (film(1) // 2 + rng.integers(0, 4, (300, 40, 50))).astype(np.uint8)
    buffer = make(capacity=1000, frames=ONE)
    assert np.array_equal(buffer.get(buffer.extend({"obs": frames}))["obs"], frames)
    assert buffer.info().stored_bytes == 300 * 2004


@pytest.mark.one_server("it speaks HTTP itself")
def test_another_client_can_decode_each_coding_as_the_docs_describe_it(make):
    buffer = make(capacity=100, frames=ONE)
    frames = np.concatenate([film(60, shape=(2001,)), np.zeros((1, 2001), np.uint8)])
    ids = buffer.extend({"obs": frames}).tolist()

    def decode(coding):
        reply = post(buffer, "get", {"ids": ids, "coded_frames": coding}).content
        (leaf,) = msgpack.unpackb(reply)["items"]
        table, decoded, start = leaf["frames"]["table"], [], 0
        for size in np.frombuffer(table["sizes"]["data"], "<i8"):
            head, block = table["data"][start : start + 4], table["data"][start + 4 : start + size]
            decoded.append(block if head[3] >> 7 else lz4.block.decompress(block, 2001))
            start += size
        assert ("patches" in table) == (coding == "patches")
        if patches := table.get("patches"):
            entries = iter(np.frombuffer(patches["data"], np.uint8).reshape(-1, 5))
            for base in np.frombuffer(patches["bases"]["data"], "<i4"):
                frame, word = bytearray(decoded[base] + bytes(3)), -1
                while word < 500:
                    entry = next(entries)
                    word += int(entry[0])
                    frame[4 * word : 4 * word + 4] = entry[1:].tobytes()
                decoded.append(bytes(frame[:2001]))
        positions = np.frombuffer(leaf["data"], "<i4")
        assert b"".join(decoded[position] for position in positions) == frames.tobytes()
        return len(reply)

    assert decode("patches") < 10_000 < decode(True)
    plain = msgpack.unpackb(post(buffer, "get", {"ids": ids}).content)["items"]
    assert plain[0]["data"] == frames.tobytes()
    url = f"{buffer._client.url}/v1/buffers/{buffer.name}/get"
    as_json = httpx.post(url, json={"ids": ids}, trust_env=False).json()["items"]
    assert as_json[0]["data"] == frames.ravel().tolist()


@pytest.mark.one_server("it speaks HTTP itself")
def test_a_store_with_patches_is_refused(make):
    buffer = make(capacity=100, frames=ONE)
    ids = buffer.extend({"obs": film(50)}).tolist()
    reply = post(buffer, "get", {"ids": ids, "coded_frames": "patches"})
    refused = post(buffer, "store", {"items": msgpack.unpackb(reply.content)["items"]})
    assert "only a reply may have" in refused.json()["error"]["message"]
    assert len(buffer) == 50


def test_the_sdk_asks_for_patches_also_through_a_handle_that_was_pickled(make):
    buffer = make(capacity=1000, frames=ONE)
    buffer.extend({"obs": film(300)})
    for handle in (buffer, pickle.loads(pickle.dumps(buffer))):
        with handle.batches(8) as batches:
            request = batches._sampling.request
            assert request.coded_frames == "patches"
            assert next(batches)["obs"].shape == (8, 40, 50)


@pytest.mark.parametrize("eviction", ["oldest", "random", "lowest_priority"])
@pytest.mark.one_server("each shard has its own slots and evicts by itself")
def test_bases_count_toward_max_bytes(make, eviction):
    buffer, sent = make(capacity=5000, frames=ONE, eviction=eviction, max_bytes=9000), {}
    for scene in range(4):
        for part in np.split(film(1200, scene), 30):
            sent |= zip(buffer.extend({"obs": part}).tolist(), part, strict=True)
            assert buffer.info().stored_bytes <= 9000
        assert np.array_equal(held(buffer), [sent[id_] for id_ in buffer.ids().tolist()])
        assert len(buffer) > 50


@pytest.mark.one_server("what must fit the buffer must fit one shard")
def test_a_full_queue_counts_a_new_base_when_it_decides_what_fits(make):
    queue, frames = make(kind="queue", capacity=999, frames=ONE, max_bytes=7000), film(400)
    with pytest.raises(replayhub.InvalidRequestError, match="can never fit"):
        queue.extend({"obs": frames[:130]})
    with queue.writer(batch_size=400) as writer:
        writer.extend({"obs": frames})
        for frame in frames:
            assert np.array_equal(queue.sample(1)["obs"][0], frame)
            assert queue.info().stored_bytes <= 7000


@pytest.mark.one_server("what must fit the buffer must fit one shard")
def test_an_item_that_fits_max_bytes_is_not_pushed_past_it_by_a_base(make):
    buffer, frames = make(capacity=100, frames=ONE, max_bytes=2010), film(100)
    buffer.extend({"obs": frames})
    assert buffer.info().stored_bytes == 2004
    assert np.array_equal(held(buffer), frames[-1:])


@pytest.mark.parametrize("kind", ["uniform", "queue"])
@pytest.mark.one_server("what must fit the buffer must fit one shard")
def test_a_store_that_fits_max_bytes_is_not_refused_for_a_stored_base(make, background, kind):
    buffer = make(kind, capacity=100, frames=ONE, max_bytes=10 * 2004)
    buffer.extend({"obs": film(50)})
    # One frame that the base helps, and nine of other scenes.
    frames = np.concatenate([film(1, scene, start=1) for scene in range(10)])
    if kind == "queue":
        stored = background(buffer.extend, {"obs": frames})
        until(lambda: stored.done() or buffer.info().waiting)
        buffer.sample(50)
        stored.result()
    else:
        buffer.add_episode({"obs": frames})
    assert np.array_equal(held(buffer), frames)


@pytest.mark.one_server("each shard learns its own bases")
def test_under_max_bytes_a_store_takes_no_more_than_it_came_with(make):
    buffer = make(capacity=100, frames=ONE, max_bytes="1MB")
    for count, frame in enumerate(film(40), 1):
        buffer.add({"obs": frame})
        assert buffer.info().stored_bytes <= count * 2004


def test_bases_count_toward_max_memory(start_server):
    schema = {"obs": Field("uint8", (100_000,))}
    with start_server("--max-memory", "4MB").client() as client:
        buffer = client.create_buffer("b", capacity=1000, frames=ONE, schema=schema)
        buffer.extend({"obs": film(40, shape=(100_000,))})
        assert 100_000 < buffer.info().stored_bytes < buffer.info().memory_bytes < 200_000
        # Learning bases takes 3.3 MB.
        with pytest.raises(MemoryLimitError):
            client.create_buffer("other", capacity=1, frames=ONE, schema=schema)


def test_patches_outlive_a_crash_in_a_snapshot_and_in_the_journal(start_server):
    server, frames = start_server(), film(400)
    with server.client() as client:
        buffer = client.create_buffer("b", capacity=150, frames=ONE, durability="journal")
        for number, part in enumerate(np.split(frames[:300], 3)):
            buffer.extend({"obs": part})
            if number == 1:
                buffer.snapshot()
            before = held(buffer), buffer.info().stored_bytes
            server.crash()
            assert np.array_equal(held(buffer), before[0])
            assert buffer.info().stored_bytes == before[1] < 2004 + 150 * 60
        assert np.array_equal(held(buffer), frames[150:300])
        # A base that was loaded serves the very next frame.
        buffer.add({"obs": frames[300]})
        assert buffer.info().stored_bytes < 2004 + 150 * 60
        buffer.restore()
        assert np.array_equal(held(buffer), frames[50:200])


def test_an_export_holds_the_frames_and_an_import_patches_them_again(make, tmp_path):
    buffer, copy = (make(capacity=999, frames=BOTH) for _ in range(2))
    buffer.add_episode(given := steps(film(204)))
    replayhub.datasets.save(buffer, tmp_path / "film.npz")
    replayhub.datasets.load(tmp_path / "film.npz", copy)
    assert np.array_equal(held(copy), given["obs"])
    assert copy.info().compression_ratio > 40

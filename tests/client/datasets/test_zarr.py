import json
import shutil
import sys

import numpy as np
import pytest
import zarr

from replayhub import InvalidRequestError, SchemaError, StorageError, datasets

ACTION = np.arange(1, 11, dtype=np.float32).reshape(5, 2)
IMAGES = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)


@pytest.fixture
def write_zarr(tmp_path):
    def write(format=2, ends=(3, 5), shards=False, **arrays):
        root = zarr.open_group(tmp_path / "set.zarr", mode="w", zarr_format=format)
        root.create_array("meta/episode_ends", data=np.array(ends))
        root.create_array("meta/fps", data=np.array([10]))
        for name, rows in ({"action": ACTION, "img": IMAGES} | arrays).items():
            options = {"shards": (4, *rows.shape[1:])} if shards else {}
            root.create_array(f"data/{name}", data=rows, chunks=(2, *rows.shape[1:]), **options)
        return tmp_path / "set.zarr"

    return write


@pytest.fixture
def buffer(make):
    return make(capacity=100)


def edit(path, sort_keys=False, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, sort_keys=sort_keys))


@pytest.mark.parametrize(("format", "shards"), [(2, False), (3, False), (3, True)])
@pytest.mark.parametrize("inside", [None, ".", "set.zarr"], ids=["folder", "zip", "zipped folder"])
def test_episode_ends_divide_the_rows(write_zarr, buffer, stored, format, shards, inside):
    path = write_zarr(format, shards=shards, state=np.arange(1, 6).astype(">i4"))
    if inside:
        path = shutil.make_archive(path, "zip", path if inside == "." else path.parent, inside)
    summary = datasets.load(path, buffer)
    assert (summary.format, summary.skipped) == ("zarr", ["meta/fps"])
    assert [episode["obs"].tolist() for episode in buffer.episodes()] == [[1, 2, 3], [4, 5]]
    assert np.array_equal(stored(buffer)["action"], ACTION)
    assert np.array_equal(stored(buffer)["img"], IMAGES)


def test_episodes_are_chosen_by_position(write_zarr, buffer, stored):
    path = write_zarr(ends=(1, 3, 3, 5), task=np.array(list("abcde")))
    assert datasets.load(path, buffer, episodes=[0, 3], resize=(4, 6)).episodes == 2
    assert list(stored(buffer)["task"]) == ["a", "d", "e"]
    assert stored(buffer)["img"].shape == (3, 4, 6, 3)


def test_a_chunk_that_episodes_share_is_read_once_in_each_pass(write_zarr, monkeypatch):
    path, read, get = write_zarr(ends=(1, 2, 3, 4, 5)), [], zarr.storage.LocalStore.get

    async def counting(self, key, *args, **options):
        read.append(key)
        return await get(self, key, *args, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counting)
    datasets.load(path, None, dry_run=True, fields=["img"])
    assert sorted(k for k in read if "data" in k) == [f"data/img/{n}.0.0.0" for n in range(3)]


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        (2, {"filters": [{"id": "pickle"}]}, "'pickle', which is never run"),
        (2, {"compressor": {"id": "imagecodecs_jpegxl"}}, "run pip install imagecodecs"),
        (2, {"compressor": {"id": "mine"}}, "needs the codec 'mine'"),
        (
            3,
            {"codecs": [{"name": "sharding_indexed", "configuration": {"codecs": ["pickle"]}}]},
            "'pickle', which is never run",
        ),
        (2, {"shape": [4, 8, 8, 3]}, "has 4 rows, but meta/episode_ends ends at 5"),
        (2, {"dtype": "what"}, "cannot be opened by Zarr"),
    ],
)
def test_an_unreadable_array_is_refused_unless_it_is_left_out(
    write_zarr, buffer, monkeypatch, format, changes, message
):
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    path = write_zarr(format)
    edit(path / "data/img" / {2: ".zarray", 3: "zarr.json"}[format], **changes)
    with pytest.raises(SchemaError, match=f"'img' .*{message}.*fields="):
        datasets.load(path, buffer)
    assert datasets.load(path, buffer, fields=["action"]).steps == 5


def test_a_missing_chunk_never_reads_as_zeros_silently(write_zarr, buffer, caplog):
    path = write_zarr()
    (path / "data/img/1.0.0.0").unlink()
    datasets.load(path, None, dry_run=True)
    assert "chunk 'data/img/1.0.0.0' is missing, and reads as 0" in caplog.text
    # As Zarr 2 has it, which leaves out no chunk.
    edit(path / "data/img/.zarray", sort_keys=True)
    with pytest.raises(StorageError, match=r"chunk 'data/img/1\.0\.0\.0' is missing"):
        datasets.load(path, buffer)
    assert buffer.info().inserted == 0


@pytest.mark.parametrize("file", ["data/img/2.0.0.0", "data/img/.zarray", "meta/episode_ends/0"])
def test_a_cut_file_is_refused(write_zarr, buffer, file):
    path = write_zarr()
    (path / file).write_bytes((path / file).read_bytes()[:-9])
    with pytest.raises(StorageError, match="truncated or damaged"):
        datasets.load(path, buffer)
    assert buffer.info().inserted == 0


@pytest.mark.parametrize("format", [2, 3])
def test_a_cut_blosc_chunk_is_not_filled_from_memory(write_zarr, buffer, format):
    path = write_zarr(format)
    blosc = {2: {"id": "blosc"}, 3: zarr.codecs.BloscCodec()}[format]
    zarr.open_group(path).create_array("data/noise", data=IMAGES, compressors=blosc)
    chunk = path / "data/noise" / {2: "0.0.0.0", 3: "c/0/0/0/0"}[format]
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(StorageError, match="ends early"):
        datasets.load(path, buffer)


@pytest.mark.parametrize("zipped", [False, True])
def test_an_array_without_its_metadata_is_not_passed_over(write_zarr, buffer, zipped):
    path = write_zarr()
    (path / "data/img/.zarray").unlink()
    with pytest.raises(SchemaError, match=r"'img' has no \.zarray"):
        datasets.load(shutil.make_archive(path, "zip", path) if zipped else path, buffer)


def test_wrong_or_missing_ends_are_refused(write_zarr, buffer):
    with pytest.raises(StorageError, match="episode_ends must increase"):
        datasets.load(write_zarr(ends=(3, 2, 5)), buffer)
    with pytest.raises(SchemaError, match="episode_ends ends at 4, but every array has 5 rows"):
        datasets.load(write_zarr(ends=(3, 4)), buffer)
    with pytest.raises(SchemaError, match="one integer for each episode"):
        datasets.load(path := write_zarr(ends=(2.5, 5)), buffer)
    shutil.rmtree(path / "meta")
    with pytest.raises(InvalidRequestError, match="and the array meta/episode_ends, but it has"):
        datasets.load(path, buffer)


def test_a_missing_library_is_named(write_zarr, buffer, monkeypatch):
    path = write_zarr()
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '.\[zarr\]'"):
        datasets.load(path, buffer)


def test_a_link_cannot_lead_outside_the_folder(write_zarr, buffer, tmp_path):
    path = write_zarr()
    (path / "metadata.json").write_text("{}")
    assert datasets.load(path, None, dry_run=True).format == "zarr"
    chunk = path / "data/action/0.0"
    chunk.symlink_to(chunk.rename(tmp_path / "outside"))
    with pytest.raises(InvalidRequestError, match=r"action/0\.0' is a link that leads outside"):
        datasets.load(path, buffer)

"""What an export writes, and what comes back from it."""

import h5py
import ml_dtypes
import numpy as np
import pytest

from harness import chains, flip_byte, steps
from replayhub import ConflictError, Field, InvalidRequestError, StorageError
from replayhub.datasets import load, save
from replayhub.protocol.data.tree import flatten

pytestmark = pytest.mark.also_on_disk

FORMATS = ["episodes", "flat", "minari", "npz"]


def exactly(node):
    """A form in which equal means the same nesting, dtypes and bits."""
    if isinstance(node, np.ndarray):
        return node.dtype.name, node.shape, node.tobytes()
    if isinstance(node, list):
        return list(map(exactly, node))
    return {k: exactly(v) for k, v in flatten(node).items()} if isinstance(node, dict) else node


def transitions(start, stop, *flags):
    part = steps(start, stop, *flags)
    return part | {"obs": part["x"], "action": -part["x"], "next_obs": part["next_x"]}


def round_trip(buffer, copy, path, format):
    saved, loaded = save(buffer, path, format=format), load(path, copy)
    assert saved == loaded
    assert copy.info().schema == buffer.info().schema
    return saved


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [2, 100])
def test_every_kind_of_field_comes_back_exactly(make, stored, tmp_path, chunk_rows, format, rows):
    chunk_rows(rows)
    rng = np.random.default_rng(0)
    image, text = rng.integers(256, size=(6, 2, 8, 8), dtype=np.uint8), list("aébcde")
    state = {"pair": (Field("uint8", (2, 8, 8)), {"a/b": Field("bfloat16")}), "say": Field("str")}
    odd = [
        "a/b",
        "a%2Fb",
        ".",
        "..",
        "a\\b",
        "metadata",
        "_index_0",
        "é ü",
        "Observations",
        "x.npy",
    ]
    schema = {
        "obs": state,
        "next_obs": state,
        "action": Field("uint64"),
        "reward": Field("float16", (1,)),
        "terminated": Field("float32", (1,)),
        "dones": Field("int8", (2,)),
        "infos": {"nothing": Field("float32", (0, 2))},
        "tokens": Field("int32", (None,)),
        "groups": Field("bfloat16", (2, None, 3)),
        "words": Field("str", (None,)),
        "blob": Field("bytes"),
        **dict.fromkeys(odd, Field("int16")),
    }
    small = np.array([np.nan, -0.0, np.inf, 1e-40, 3e38, 1.5], ml_dtypes.bfloat16)
    items = {
        "obs": {"pair": (image[:-1], {"a/b": small[:-1]}), "say": text[:-1]},
        "next_obs": {"pair": (image[1:], {"a/b": small[1:]}), "say": text[1:]},
        "action": np.arange(5, dtype=np.uint64) + (2**64 - 5),
        "reward": rng.random((5, 1)),
        "terminated": np.zeros((5, 1)),
        "dones": rng.integers(5, size=(5, 2)),
        "infos": {"nothing": np.zeros((5, 0, 2))},
        "tokens": [[], [], [1, 2, 3], [], list(range(500))],
        "groups": [[rng.random((n, 3)), rng.random((1, 3))] for n in range(5)],
        "words": [[], ["a\0", ""], ["café"], [], []],
        "blob": [b"", b"\0", b"\xff\0", b"", b"abc"],
        **{key: np.arange(5) + number for number, key in enumerate(odd)},
    }
    buffer, copy = make(schema=schema, frames={"obs.pair.0": 0, "next_obs.pair.0": 0}), make()
    buffer.add_episode(items)
    buffer.add_episode(items)
    assert round_trip(buffer, copy, tmp_path / "out", format).episodes == 2
    assert exactly(stored(copy).data) == exactly(stored(buffer).data)
    assert [len(episode) for episode in copy.episodes()] == [5, 5]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 2, 100])
def test_interleaved_and_cut_episodes_keep_their_links(
    make, stored, tmp_path, chunk_rows, format, rows
):
    chunk_rows(rows)
    buffer, copy = make(capacity=13), make()
    with buffer.writer() as one, buffer.writer() as other:
        for writer, part in [
            (one, transitions(0, 2)),
            (other, transitions(10, 12)),
            (one, transitions(2, 3, "terminated")),
            (one, transitions(20, 25, "truncated")),
            (other, transitions(12, 13, "truncated")),
            (other, transitions(30, 33)),
        ]:
            writer.extend(part)
            writer.flush()
    buffer.delete(buffer.ids()[6:7])

    assert round_trip(buffer, copy, tmp_path / "out", format).episodes == 5
    assert stored(copy)["x"].tolist() == [1, 2, 10, 11, 12, 20, 21, 23, 24, 30, 31, 32]
    assert [episode["x"].tolist() for episode in copy.episodes()] == [[10, 11, 12]]
    pairs = [[1, 2], [10, 11], [11, 12], [20, 21], [23, 24], [30, 31], [31, 32]]
    assert chains(copy, sequence_length=2) == chains(buffer, sequence_length=2) == pairs
    windows = copy.sample(500, sequence_length=1)
    assert set(windows["x"][windows.is_first]) == {10, 20, 30}
    assert stored(copy)["x"][stored(copy)["truncated"]].tolist() == [12, 24]


@pytest.mark.parametrize("format", FORMATS)
def test_episodes_without_end_flags_keep_their_ends(make, tmp_path, format):
    buffer, copy = make(), make()
    for start in (0, 10):
        part = transitions(start, start + 2)
        buffer.add_episode({k: part[k] for k in ("obs", "action", "reward", "next_obs")})
    round_trip(buffer, copy, tmp_path / "out", format)
    assert [episode["obs"].tolist() for episode in copy.episodes()] == [[0, 1], [10, 11]]


@pytest.mark.parametrize("format", FORMATS)
def test_items_that_stand_alone_stay_so_or_are_refused(make, stored, tmp_path, format):
    buffer, copy = make(), make()
    buffer.extend(transitions(0, 2, "terminated"))
    buffer.add_episode(transitions(10, 12))
    buffer.extend(transitions(20, 22))
    if format in ("episodes", "minari"):
        with pytest.raises(InvalidRequestError, match="stand alone: use the format 'flat'"):
            save(buffer, tmp_path / "out", format=format)
        return
    round_trip(buffer, copy, tmp_path / "out", format)
    assert exactly(stored(copy).data) == exactly(stored(buffer).data)
    assert chains(copy, sequence_length=2) == [[10, 11]]


def test_other_tools_find_the_names_that_they_know(make, tmp_path):
    buffer = make()
    for start in range(0, 22, 2):
        buffer.add_episode(transitions(start, start + 2, "truncated"))
    for name, format in [("a.npz", None), ("a.hdf5", None), ("b.h5", "episodes")]:
        save(buffer, tmp_path / name, format=format)
    with np.load(tmp_path / "a.npz") as arrays:
        assert dict(arrays)["next_obs"].tolist() == list(range(1, 23))
    with h5py.File(tmp_path / "a.hdf5") as file:
        assert {"observations", "actions", "rewards", "next_observations", "terminals"} < set(file)
        assert file["timeouts"][:].tolist() == [False, True] * 11
    with h5py.File(tmp_path / "b.h5") as file:
        assert sorted(map(int, file)) == list(range(11))
        assert file["10/obs"][:].tolist() == [20, 21]
    assert buffer.info().sampled == 0


def test_an_exported_file_may_be_edited_but_not_damaged(make, stored, tmp_path):
    buffer, copy, path = make(), make(), tmp_path / "a.h5"
    buffer.extend({"x": np.arange(3) + 0x0123456789ABCD00, "gone": np.ones(3)})
    save(buffer, path)
    with h5py.File(path, "a") as file:
        file["added"] = np.arange(3)
        del file["gone"]
    with pytest.raises(InvalidRequestError, match="'gone' was exported, but is no longer there"):
        load(path, copy)
    load(path, copy, fields=["added", "x"])
    assert sorted(stored(copy).keys()) == ["added", "x"]
    flip_byte(path, path.read_bytes().index(bytes.fromhex("01cdab8967452301")))
    with pytest.raises(StorageError, match="rows 0 to 2 of column 'x' cannot be read"):
        load(path, make(), fields=["x"])
    flip_byte(path, path.read_bytes().index(b'"path":["x"]') + 9)
    with pytest.raises(StorageError, match="checksum"):
        load(path, make(), fields=["added"])


def test_a_target_that_cannot_be_written_or_replaced_is_refused(make, tmp_path):
    buffer = make()
    with pytest.raises(ConflictError, match="holds no items"):
        save(buffer, tmp_path / "a.h5")
    buffer.add_episode(transitions(0, 2))
    (tmp_path / "notes.txt").touch()
    for name, format, error, message in [
        ("a.dat", None, InvalidRequestError, "does not tell the format"),
        ("no/a.h5", None, InvalidRequestError, "there is no folder"),
        (".", "npz", ConflictError, "is not a file"),
        ("notes.txt", "minari", ConflictError, "is not a folder"),
        (".", "minari", ConflictError, "holds 'notes.txt', which would be lost"),
    ]:
        with pytest.raises(error, match=message):
            save(buffer, tmp_path / name, format=format)
    assert [entry.name for entry in tmp_path.iterdir()] == ["notes.txt"]

"""A group or a file for each episode."""

import os
import shutil

import cv2
import h5py
import numpy as np
import psutil
import pytest

from replayhub import InvalidRequestError, SchemaError, StorageError
from replayhub.datasets import _importing, load, save


def episodes_of(buffer, field="obs"):
    return [episode[field].tolist() for episode in buffer.episodes()]


def group(name, count, **more):
    arrays = {"obs": np.arange(count), "actions": np.arange(count)} | more
    return {f"{name}/{key}": array for key, array in arrays.items()}


def test_robomimics_dones_are_kept_and_its_splits_select(make, write):
    arrays = group("data/demo_2", 2, dones=[0, 0]) | group("data/demo_10", 4, dones=[0, 0, 1, 1])
    path = write(arrays | {"mask/train": np.array([b"demo_10"]), "mask/bad": np.array([b"demo_3"])})
    assert load(path, buffer := make()).layout == "robomimic"
    assert episodes_of(buffer, "dones") == [[0, 0], [0, 0, 1, 1]]
    assert episodes_of(buffer, "terminated") == [[0, 0], [0, 0, 0, 1]]
    for wanted in ("train", [10]):
        load(path, buffer := make(), episodes=wanted, fields=["obs", "dones"])
        assert episodes_of(buffer, "dones") == [[0, 0, 1, 1]]
    for wanted, message in [("test", r"it has \['bad', 'train'\]"), ("bad", "lists 'demo_3'")]:
        with pytest.raises(InvalidRequestError, match=message):
            load(path, make(), episodes=wanted)


def test_dones_only_at_the_end_are_just_end_flags(make, write):
    load(write(group("data/demo_0", 2, dones=[0, 1])), buffer := make())
    assert sorted(buffer.info().schema) == ["action", "obs", "terminated"]


def test_other_lengths_are_skipped_or_give_next_values(make, write):
    arrays = {}
    for name, count in [("traj_0", 1), ("traj_1", 3)]:
        arrays |= group(name, count, initial=[7], terminated=np.ones(count, bool))
        arrays[f"{name}/env_states/cube"] = np.arange(count + 1) * 10
    summary = load(write(arrays), buffer := make())
    assert summary.reasons == {"initial": "not one row for each step"}
    assert [e["next_env_states"]["cube"].tolist() for e in buffer.episodes()] == [
        [10],
        [10, 20, 30],
    ]
    assert episodes_of(buffer, "recorded_terminated") == [[1], [1, 1, 1]]
    assert episodes_of(buffer, "terminated") == [[1], [0, 0, 1]]


def test_groups_with_rlds_names(make, write):
    marks = {"is_first": [1, 0, 0], "is_last": [0, 0, 1], "actions": [5, 6, 0]}
    load(write(group("0", 3, **marks) | group("1", 3, **marks)), buffer := make())
    assert episodes_of(buffer, "next_obs") == [[1, 2], [1, 2]]


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
def test_a_folder_has_an_episode_for_each_file(make, write, tmp_path, suffix):
    for number in (10, 2, 1):
        path = write({"obs": [number] * 2, "action": [1, 2]}, f"episode_{number}.{suffix}")
    (tmp_path / "notes.txt").touch()
    (tmp_path / f"._episode_1.{suffix}").touch()
    assert load(tmp_path, buffer := make()).skipped == ["notes.txt"]
    assert episodes_of(buffer) == [[1, 1], [2, 2], [10, 10]]
    load(tmp_path, buffer := make(), episodes=[10, 1])
    assert episodes_of(buffer) == [[1, 1], [10, 10]]
    assert load(path, make()).episodes == 0

    os.truncate(path, 100)
    with pytest.raises(StorageError, match=f"episode_1.{suffix}.*truncated or damaged"):
        load(tmp_path, buffer := make())
    assert buffer.info().inserted == 0


@pytest.mark.parametrize(
    ("name", "expected"), [("task2_ep{0}", 1), ("task{0}_ep{0}", 2), ("ep{0}_of_10", 2)]
)
def test_files_are_chosen_by_their_last_number_or_position(make, write, tmp_path, name, expected):
    for number in (1, 2, 10):
        write({"obs": [number] * 2}, name.format(number) + ".npz")
    load(tmp_path, buffer := make(), episodes=[1])
    assert buffer.get(buffer.ids())["obs"].tolist() == [expected] * 2


def test_a_folder_of_unmarked_dreamer_episodes(make, write, tmp_path, caplog):
    for name, discount in [("20200101T000000-ab-3.npz", 1), ("20200101T000001-0c-3.npz", 0)]:
        arrays = {"image": [0, 1, 2], "action": [0, 7, 8], "reward": [[0], [1], [2]]}
        write(arrays | {"discount": [[1], [1], [discount]]}, name)
    assert load(tmp_path, buffer := make()).alignment == "arriving"
    assert episodes_of(buffer, "action") == [[7, 8], [7, 8]]
    assert episodes_of(buffer, "terminated") == [[0, 0], [0, 1]]
    assert "alignment='stored'" in caplog.text
    load(tmp_path, buffer := make(), alignment="stored")
    assert episodes_of(buffer, "action") == [[0, 7, 8], [0, 7, 8]]


def test_dreamer_3_chunks_are_joined_and_their_unused_rows_ignored(make, write, tmp_path):
    x = np.arange(8)
    stream = {"vector": x, "action": (x + 1) * (x != 5), "reward": x * 10, "stepid": x}
    stream |= {"is_first": x % 6 == 0, "is_last": x == 5, "is_terminal": x == 5}
    for name, start in [("1-aa-00-2", 0), ("1-aa-bb-4", 0), ("2-bb-00-3", 4)]:
        chunk = {key: array[start : start + 4] for key, array in stream.items()}
        write(chunk, f"20240101T000000F{name}.npz")
    summary = load(tmp_path, buffer := make())
    assert (summary.steps, list(summary.reasons.values())) == (5, ["an earlier copy of a chunk"])
    assert episodes_of(buffer, "action") == [[1, 2, 3, 4, 5]]
    assert episodes_of(buffer, "reward") == [[10, 20, 30, 40, 50]]


def test_alohas_images_come_as_its_own_reader_gives_them(make, stored, write, tmp_path):
    expected = []
    for number in range(2):
        images = np.zeros((2, 16, 24, 3), np.uint8)
        images[..., 0], images[1, :8, :, 1] = 200, 90 * number
        coded = [cv2.imencode(".jpg", image)[1].ravel() for image in images]
        padded = np.stack([np.pad(row, (0, 1000 + number - len(row))) for row in coded])
        expected += [cv2.imdecode(row, 1) for row in padded]
        arrays = {"observations/images/top": padded, "action": np.ones((2, 14))}
        path = write(arrays | {"compress_len": [[*map(len, coded)]]}, f"episode_{number}.hdf5")
    assert load(tmp_path, buffer := make()).skipped == ["compress_len"]
    assert np.abs(stored(buffer)["obs"]["images"]["top"] - np.array(expected, int)).max() <= 2
    assert load(path, make()).steps == 2


def test_a_folders_faults_are_named_and_the_advice_works(make, write, tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    write({"obs": [1, 2]}, "set/0.npz")
    many = write(group("data/demo_0", 2), "set/0.h5")
    with pytest.raises(InvalidRequestError, match=r"both \.npz and HDF5 files: give format="):
        load(folder, make())
    load(folder, buffer := make(), format="npz")
    assert len(buffer) == 2
    single = write({"obs": [1, 2]}, "set/1.h5")
    with pytest.raises(InvalidRequestError, match="'1' has no group for each episode, but '0'"):
        load(folder, make(), format="episodes")
    many = many.rename(folder / "2.h5")
    with pytest.raises(InvalidRequestError, match=r"'2\.h5' has a group for each episode, but"):
        load(folder, make(), format="episodes")
    many.unlink()
    single.unlink()

    save(buffer, folder / "1.npz")
    with pytest.raises(InvalidRequestError, match="is an export"):
        load(folder, make())
    (folder / "1.npz").unlink()
    (folder / "1.npz").symlink_to(write({"obs": [3]}, "outside.npz"))
    with pytest.raises(InvalidRequestError, match="leads outside the set's folder"):
        load(folder, make())
    (folder / "1.npz").unlink()
    write({"obs": [1, 2, 3], "dones": [1, 0, 1]}, "set/0.npz")
    with pytest.raises(SchemaError, match="'dones' is true at step 0"):
        load(folder, make())
    assert load(folder, make(), fields=["obs"]).steps == 3


def test_a_file_of_a_folder_cannot_link_to_another(make, write, tmp_path):
    write({"obs": [1], "x": h5py.ExternalLink("other.h5", "x")}, "0.h5")
    with pytest.raises(SchemaError, match="lies in another file"):
        load(tmp_path, make())


@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_one_file_of_a_folder_is_open_at_a_time(write, tmp_path, monkeypatch, suffix):
    for number in range(8):
        write({"obs": [1, 2], "action": [1, 2]}, f"{number}.{suffix}")
    counts = []

    def count():
        counts.append(sum(str(tmp_path) in file.path for file in psutil.Process().open_files()))

    monkeypatch.setattr(_importing, "raise_dropped", count)
    assert load(tmp_path, None, dry_run=True).episodes == 8
    assert max(counts) == 1


def demo(name, count, size=3, **more):
    """As robomimic's dataset_states_to_obs.py writes one, without next observations."""
    arrays = {"obs/x": np.arange(count), "actions": np.ones((count, 2))}
    arrays |= {"states": np.ones((count, size)), "dones": np.arange(count) == count - 1} | more
    return {f"data/{name}/{key}": array for key, array in arrays.items()}


def test_a_folder_with_a_file_of_demonstrations_for_each_task(make, write, tmp_path):
    train = {"mask/train": np.array([b"demo_10"])}
    write(demo("demo_10", 2) | demo("demo_9", 3) | train, "open_the_drawer_demo.hdf5")
    write(demo("demo_10", 4, size=5) | train, "pick_up_the_bowl_demo.hdf5")
    summary = load(tmp_path, buffer := make())
    assert (summary.layout, summary.steps) == ("robomimic", 9)
    assert summary.reasons == {"mask": "metadata", "states": "not of one shape in all episodes"}
    tasks = [*["open_the_drawer_demo"] * 2, "pick_up_the_bowl_demo"]
    assert [list(e["file"]) for e in buffer.episodes()] == [
        [task] * count for task, count in zip(tasks, (3, 2, 4), strict=True)
    ]
    for wanted in ("train", [1, 2]):
        load(tmp_path, buffer := make(), episodes=wanted, fields=["action"])
        assert [len(episode["action"]) for episode in buffer.episodes()] == [2, 4]
    assert load(tmp_path, buffer, fields=["action"], append=True).steps == 9
    with pytest.raises(InvalidRequestError, match="no split 'valid' in 'open_the_drawer_demo'"):
        load(tmp_path, make(), episodes="valid")


def test_a_simulators_state_may_differ_from_scene_to_scene(make, write):
    path = write(demo("demo_0", 2) | demo("demo_1", 2, size=4, actions_abs=np.ones((2, 2))))
    assert sorted(load(path, buffer := make()).skipped) == ["actions_abs", "states"]
    assert sorted(buffer.info().schema) == ["action", "obs", "terminated"]
    with pytest.raises(SchemaError, match=r"'states' holds .* but in earlier episodes"):
        load(path, make(), fields=["states"])
    with pytest.raises(SchemaError, match=r"'obs/x' holds .* but in earlier episodes"):
        load(write(demo("demo_0", 2) | demo("demo_1", 2, **{"obs/x": np.ones((2, 2))})), make())


@pytest.mark.parametrize(("flag", "kept"), [("dones", "dones"), ("done", "recorded_done")])
def test_files_with_and_without_early_flags_fit_one_buffer(make, write, flag, kept):
    early = write(group("data/demo_0", 3, **{flag: [0, 1, 1]}), "early.h5")
    late = write(group("data/demo_0", 2, **{flag: [0, 1]}), "late.h5")
    buffer = make()
    for path in (early, early, late):
        load(path, buffer, append=True)
    assert episodes_of(buffer, kept) == [[0, 1, 1], [0, 1, 1], [0, 1]]
    assert episodes_of(buffer, "terminated") == [[0, 0, 1], [0, 0, 1], [0, 1]]
    load(late, buffer := make())
    assert load(early, buffer, append=True).reasons == {kept: "a field that the buffer lacks"}
    assert episodes_of(buffer, "terminated") == [[0, 1], [0, 0, 1]]


@pytest.mark.parametrize("rows", [1, 2, 100])
def test_groups_get_next_observations_on_request(make, write, chunk_rows, rows):
    chunk_rows(rows)
    arrays = {}
    for name, ends in enumerate([[0, 0, 1], [0, 0, 0], [0], [1]]):
        count = len(ends)
        flags = {"terminated": ends, "truncated": np.arange(count) == count - 1 + ends[-1]}
        arrays |= group(name, count, sim=np.arange(count + 1), **flags)
    names = ["obs", "next_obs", "action", "next_sim", "terminated", "truncated"]
    summary = load(path := write(arrays), buffer := make(), fields=names)
    assert (summary.steps, summary.dropped) == (6, 2)
    assert episodes_of(buffer) == episodes_of(buffer, "action") == [[0, 1, 2], [0, 1], [0]]
    assert episodes_of(buffer, "next_obs") == [[1, 2, 2], [1, 2], [0]]
    assert episodes_of(buffer, "next_sim") == [[1, 2, 3], [1, 2], [1]]
    assert episodes_of(buffer, "truncated") == [[0, 0, 0], [0, 1], [0]]
    assert load(path, make()).dropped == 0
    load(path, buffer := make(), fields={"obs": "obs", "next_obs": "next_obs", "end": "terminated"})
    assert episodes_of(buffer, "end") == [[0, 0, 1], [0, 0], [1]]


def test_other_files_beside_the_episodes_are_skipped(make, write, tmp_path):
    for number in (3, 7):
        write({"obs": [number] * 2, "action": [1, 2]}, f"episode_{number}.npz")
    write({"obs_mean": [5.0], "action": {"std": 1}}, "stats.npz")
    (tmp_path / "metadata.json").write_text('{"robot": "arm"}')
    assert load(tmp_path, buffer := make(), episodes=[7]).skipped == ["metadata.json", "stats.npz"]
    assert episodes_of(buffer) == [[7, 7]]
    write({"obs": [9], "action": [1]}, "last.npz")
    assert load(tmp_path, make()).episodes == 3


def test_a_file_for_each_step_is_not_taken_for_an_episode(make, write, tmp_path):
    write({"actions": np.ones(7), "robot_obs": np.ones(15)}, "episode_0000000.npz")
    np.save(tmp_path / "ep_start_end_ids.npy", [[0, 0]])
    with pytest.raises(InvalidRequestError, match="each file is one step"):
        load(tmp_path, make())


def test_a_download_that_is_still_packed_or_only_a_pointer(make, write, tmp_path):
    (folder := tmp_path / "set").mkdir()
    path = write({"obs": [1]}, "set/0.npz")
    with pytest.raises(InvalidRequestError, match=r"holds '0\.npz': unzip it"):
        load(shutil.make_archive(folder, "zip", folder), make())
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    for place in (path, folder):
        with pytest.raises(StorageError, match="only a Git LFS pointer"):
            load(place, make())


def test_groups_that_are_parts_of_one_episode(make, write, tmp_path):
    for number in range(2):
        write(group("left_arm", 3) | group("right_arm", 3), f"episode{number}.hdf5")
    with pytest.raises(InvalidRequestError, match="parts of one episode, give format='flat'"):
        load(tmp_path, make())
    summary = load(tmp_path, buffer := make(), format="flat")
    assert (summary.steps, sorted(buffer.info().schema)) == (6, ["left_arm", "right_arm"])
    for number in range(2):
        write(group("steps", 2 + number), f"episode{number}.hdf5")
    load(tmp_path, buffer := make(), episodes=[1])
    assert episodes_of(buffer) == [[0, 1, 2]]


def test_one_file_with_its_final_observation_is_imported_as_the_error_says(make, write, tmp_path):
    path = write({"observations": [0, 1, 2], "actions": [5, 6]}, "0.npz")
    with pytest.raises(SchemaError, match="'observations' has 3; if the file is one episode with"):
        load(path, make())
    load(tmp_path, buffer := make())
    assert episodes_of(buffer, "next_obs") == [[1, 2]]


def test_images_as_padded_strings_of_jpeg(make, stored, write, tmp_path):
    images = np.zeros((2, 16, 24, 3), np.uint8)
    images[0, ..., 0], images[1, :8, :, 1] = 200, 90
    coded = [cv2.imencode(".jpg", image)[1] for image in images]
    write({"observation/head/rgb": np.array([row.tobytes() for row in coded])}, "episode0.hdf5")
    load(tmp_path, buffer := make())
    expected = np.array([cv2.imdecode(row, 1) for row in coded], int)
    assert np.abs(stored(buffer)["obs"]["head"]["rgb"] - expected).max() <= 2

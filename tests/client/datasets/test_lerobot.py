import json
import shutil
import sys
import tracemalloc

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lerobot_sets import write_lerobot, write_video
from replayhub import InvalidRequestError, SchemaError, StorageError, datasets
from replayhub.datasets._formats.lerobot import videos

TOP = "observation.images.top"
LENGTHS = (4, 40, 3, 5)
VERSIONS = ("v2.1", "v3.0")
VIDEO = f"videos/chunk-000/{TOP}/episode_000001.mp4"


def frames(numbers):
    """The left half is red, and the right half's grey tells the number."""
    pictures = np.zeros((len(numbers), 64, 96, 3), np.uint8)
    pictures[:, :, :48, 0] = 255
    pictures[:, :, 48:] = 20 + 4 * np.asarray(numbers)[:, None, None, None]
    return pictures


def numbers_in(pictures):
    return np.rint((pictures[:, :, -3:].mean(axis=(1, 2, 3)) - 20) / 4).astype(int).tolist()


def episodes():
    for place, numbers in enumerate(np.split(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])):
        yield {
            "observation.state": np.stack([numbers, -numbers], 1).astype(np.float32),
            "action": numbers[:, None].astype(np.float32),
            "task": f"Stapel {place % 2} würfel",
            TOP: frames(numbers),
        }


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    splits = {"train": "0:3", "test": "3:4"}
    options = {"per_file": 3, "splits": splits, "keyframes": 8, "movflags": "faststart"}
    root = tmp_path_factory.mktemp("sets")
    return {v: write_lerobot(root / v, list(episodes()), version=v, **options) for v in VERSIONS}


@pytest.fixture
def copy(originals, tmp_path):
    return lambda version="v2.1", to="set": shutil.copytree(originals[version], tmp_path / to)


@pytest.fixture
def buffer(make):
    return make(capacity=100)


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_table(path, **columns):
    table = pq.read_table(path)
    pq.write_table(
        pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns), path
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_every_row_arrives_with_its_frame_and_task(copy, buffer, stored, chunk_rows, version):
    chunk_rows(7)
    summary = datasets.load(copy(version), buffer)
    assert (summary.format, summary.steps, summary.episodes) == ("lerobot", 52, 4)
    assert summary.layout == f"LeRobot {version}"
    rows = stored(buffer)
    top = rows["obs"]["images"]["top"]
    assert (top.dtype, top.shape) == (np.uint8, (52, 64, 96, 3))
    assert np.abs(top[:, :, :40].astype(int) - [255, 0, 0]).max() < 20
    assert numbers_in(top) == rows["action"].tolist() == list(range(52))
    assert rows["obs"]["state"].tolist() == [[n, -n] for n in range(52)]
    assert list(rows["task"][3:5]) == ["Stapel 0 würfel", "Stapel 1 würfel"]
    assert "next_obs" not in rows
    assert [len(episode["action"]) for episode in buffer.episodes()] == list(LENGTHS)


def test_av1_videos_are_decoded(tmp_path, buffer, stored):
    root = write_lerobot(tmp_path, list(episodes())[2:], version="v3.0", codec="libsvtav1")
    datasets.load(root, buffer, episodes=[1])
    assert numbers_in(stored(buffer)["obs"]["images"]["top"]) == [47, 48, 49, 50, 51]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("chosen", "numbers"),
    [([2, 0], [0, 1, 2, 3, 44, 45, 46]), ([1], range(4, 44)), ("test", range(47, 52))],
)
def test_episodes_are_chosen_by_number_or_split(copy, buffer, stored, version, chosen, numbers):
    datasets.load(copy(version), buffer, episodes=chosen, resize=(16, 24))
    rows = stored(buffer)
    assert rows["obs"]["images"]["top"].shape[1:] == (16, 24, 3)
    assert numbers_in(rows["obs"]["images"]["top"]) == rows["index"].tolist() == list(numbers)


@pytest.mark.parametrize("fields", [None, ["obs", "next_obs"]])
def test_each_frame_is_decoded_once(copy, buffer, stored, monkeypatch, chunk_rows, fields):
    chunk_rows(7)
    root, decoded = copy("v3.0"), []
    datasets.load(root, buffer, episodes=[2], fields=fields)
    buffer.delete(buffer.ids()[1:])

    class Counting:
        def __init__(self, stream):
            self.stream, self.time_base, self.container = stream, stream.time_base, self

        def seek(self, offset, stream):
            self.stream.container.seek(offset, stream=self.stream)

        def decode(self, stream):
            for frame in self.stream.container.decode(self.stream):
                decoded.append(frame.pts)
                yield frame

    decoder = videos._Decoder
    monkeypatch.setattr(videos, "_Decoder", lambda stream: decoder(Counting(stream)))
    datasets.load(root, buffer, fields=fields, append=True, evict=True)
    assert len(decoded) == 52
    if fields:
        rows = stored(buffer)
        numbers = np.setdiff1d(range(52), [3, 43, 46, 51])
        assert numbers_in(rows["obs"]["images"]["top"][1:]) == numbers.tolist()
        assert numbers_in(rows["next_obs"]["images"]["top"][1:]) == (numbers + 1).tolist()


def test_frames_are_matched_by_time_and_not_by_count(tmp_path, buffer, stored):
    root = write_lerobot(tmp_path, [{TOP: frames(range(4))}], fps=10)
    write_video(root / VIDEO.replace("1.mp4", "0.mp4"), frames(range(12)), fps=30)
    datasets.load(root, buffer)
    assert numbers_in(stored(buffer)["obs"]["images"]["top"]) == [0, 3, 6, 9]


def test_images_arrays_and_names_that_are_prefixes_of_others(tmp_path, buffer, stored):
    rng = np.random.default_rng(0)
    episode = {
        "observation.image": rng.integers(0, 256, (20, 9, 11, 3), np.uint8),
        "observation.depth": rng.integers(0, 65536, (20, 9, 11), np.uint16),
        "observation.pose": rng.random((20, 2, 3)),
        "action": rng.random((20, 2)),
        "action.joint.left": rng.random((20, 3)),
        "language": np.array(["go"] * 20),
    }
    datasets.load(write_lerobot(tmp_path, [episode], png=list(episode)[:2]), buffer)
    rows = stored(buffer)
    assert np.array_equal(rows["obs"]["image"], episode["observation.image"])
    assert np.array_equal(rows["obs"]["depth"][..., 0], episode["observation.depth"])
    assert np.array_equal(rows["obs"]["pose"], episode["observation.pose"])
    assert np.array_equal(rows["action"], episode["action"])
    assert np.array_equal(rows["action_joint"]["left"], episode["action.joint.left"])
    assert list(rows["language"]) == ["go"] * 20


@pytest.fixture
def rewarded(tmp_path):
    """As in PushT, the first episode is done at its last two steps."""
    return write_lerobot(
        tmp_path,
        [
            {
                "observation.state": [first, first + 1, first + 2],
                "next.reward": [1.0, 2.0, 4.0],
                "next.done": done,
                "next.success": done,
            }
            for first, done in ((0, [False, True, True]), (10, [False] * 3))
        ],
    )


def test_rewards_and_flags_get_their_usual_names(rewarded, buffer, stored):
    assert datasets.load(rewarded, buffer).episodes == 2
    rows = stored(buffer)
    assert rows["reward"].tolist() == [1, 2, 4] * 2
    assert rows["success"].tolist() == rows["recorded_done"].tolist() == [0, 1, 1, 0, 0, 0]
    assert rows["terminated"].tolist() == [0, 0, 1, 0, 0, 0]
    assert buffer.get(buffer.ids(), n_step=3, gamma=1)["reward"].tolist() == [7, 6, 4] * 2


@pytest.mark.parametrize("last", [True, False])
def test_a_set_converted_from_rlds_keeps_every_row(tmp_path, buffer, stored, caplog, last):
    flags = {"is_first": [True, False, False], "is_last": [False, False, last]}
    episode = {"observation.state": [1, 2, 3], "action": [7, 8, 0], "reward": [1, 2, 0], **flags}
    summary = datasets.load(write_lerobot(tmp_path, [episode] * 2), buffer)
    assert (summary.layout, summary.alignment, caplog.text) == ("LeRobot v2.1", "leaving", "")
    assert [episode["action"].tolist() for episode in buffer.episodes()] == [[7, 8, 0]] * 2


def test_arriving_actions_are_shifted_on_request(copy, buffer, stored):
    datasets.load(copy("v3.0"), buffer, episodes=[0, 2], alignment="arriving")
    rows = stored(buffer)
    assert numbers_in(rows["obs"]["images"]["top"]) == [0, 1, 2, 44, 45]
    assert numbers_in(rows["next_obs"]["images"]["top"]) == [1, 2, 3, 45, 46]
    assert rows["action"].tolist() == [1, 2, 3, 45, 46]


def test_next_observations_are_derived_on_request(rewarded, buffer, stored, chunk_rows):
    chunk_rows(2)
    summary = datasets.load(rewarded, buffer, fields=["obs", "next_obs", "next.reward"])
    rows = stored(buffer)
    assert rows["obs"]["state"].tolist() == [0, 1, 2, 10, 11]
    assert rows["next_obs"]["state"].tolist() == [1, 2, 2, 11, 12]
    assert (rows["reward"].tolist(), summary.dropped) == ([1, 2, 4, 1, 2], 1)


def test_a_camera_that_is_left_out_needs_neither_files_nor_pyav(copy, buffer, monkeypatch):
    root = copy()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ModuleNotFoundError, match=r"videos need av.*pip install '.\[lerobot\]'"):
        datasets.load(root, buffer)
    shutil.rmtree(root / "videos")
    with pytest.raises(StorageError, match=r"episode_000000.mp4' is missing.*fields="):
        datasets.load(root, buffer)
    assert datasets.load(root, buffer, fields=["observation.state", "action"]).steps == 52


def test_a_partial_download_names_the_first_missing_file_and_what_is_there(copy, buffer):
    root = copy()
    (root / "data/chunk-000/episode_000002.parquet").unlink()
    (root / VIDEO).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    with pytest.raises(StorageError, match=r"1.mp4' is only a Git LFS .*episodes=\[0, 3\]"):
        datasets.load(root, buffer)
    with pytest.raises(StorageError, match=r"episode_000002.parquet' is missing"):
        datasets.load(root, buffer, episodes=[2])
    with pytest.raises(InvalidRequestError, match="only a part of a LeRobot set"):
        datasets.load(root / "data/chunk-000/episode_000000.parquet", buffer)
    assert datasets.load(root, buffer, episodes=[0, 3]).steps == 9


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


TABLE = "data/chunk-000/episode_000001.parquet"
DAMAGES = {
    "no frame at 1.300 s for step 39": lambda r: write_video(r / VIDEO, frames(range(39))),
    "1.mp4' has no frame": lambda r: cut(r / VIDEO, 0.9),
    "1.mp4' cannot be read": lambda r: cut(r / VIDEO, 0.01),
    "has frames of 32x96": lambda r: write_video(r / VIDEO, frames(range(40))[:, :32]),
    "1.parquet' cannot be read": lambda r: cut(r / TABLE, 0.9),
    "has 39 rows of episode 1": lambda r: pq.write_table(pq.read_table(r / TABLE)[1:], r / TABLE),
    "missing values": lambda r: edit_table(r / TABLE, action=[None, *np.zeros(39)]),
    "the first row is float32": lambda r: edit_table(r / TABLE, action=[[0.0, 0.0]] * 40),
    "no text for the task_index 7": lambda r: edit_table(r / TABLE, task_index=[7] * 40),
    "line 4 of meta/episodes.jsonl": lambda r: cut(r / "meta/episodes.jsonl", 0.9),
    "lists 4 episodes, but total_episodes": lambda r: edit_info(r, total_episodes=5),
    r"info.json is not as .*fps": lambda r: edit_info(r, fps=0),
    "only v2.x and v3.x": lambda r: edit_info(r, codebase_version="v1.6"),
    "may use only episode_index": lambda r: edit_info(r, data_path="{other}.parquet"),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_set_is_refused_before_anything_is_stored(copy, buffer, message):
    DAMAGES[message](root := copy())
    with pytest.raises((StorageError, SchemaError, InvalidRequestError), match=message):
        datasets.load(root, buffer)
    assert buffer.info().inserted == 0


def test_a_frame_that_cannot_be_decoded_evicts_nothing(copy, make, stored):
    root, buffer = copy(), make(capacity=4)
    datasets.load(root, buffer, episodes=[0])
    with av.open(str(root / VIDEO)) as video:
        packet = list(video.demux())[32]
    with (root / VIDEO).open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    with pytest.raises(StorageError, match=r"episode_000001\.mp4"):
        datasets.load(root, buffer, append=True, evict=True)
    assert buffer.info().inserted == 4


def test_an_episode_gets_no_frames_of_the_next_one_in_its_video(copy, buffer):
    root = copy("v3.0")
    ends = {f"videos/{TOP}/to_timestamp": [3 / 30, 44 / 30, 47 / 30, 5 / 30]}
    edit_table(root / "meta/episodes/chunk-000/file-000.parquet", **ends)
    with pytest.raises(StorageError, match=r"no frame .* for step 3 of episode 0"):
        datasets.load(root, buffer)


def test_rows_are_found_in_another_table_than_the_listed_one(copy, buffer, stored):
    root = copy("v3.0")
    edit_table(root / "meta/episodes/chunk-000/file-000.parquet", **{"data/file_index": [0] * 4})
    datasets.load(root, buffer, fields=["index"])
    assert stored(buffer)["index"].tolist() == list(range(52))


def test_paths_and_links_cannot_lead_outside_the_folder(copy, buffer):
    root, other = copy(), copy(to="other")
    for start in ("../other", "..\\other", other):
        edit_info(root, data_path=f"{start}/data/chunk-000/episode_{{episode_index:06d}}.parquet")
        with pytest.raises(InvalidRequestError, match="which is outside its folder"):
            datasets.load(root, buffer)
    (other / VIDEO).unlink()
    (other / VIDEO).symlink_to(root / VIDEO)
    with pytest.raises(InvalidRequestError, match="a link that leads outside"):
        datasets.load(other, buffer)


def test_a_snapshot_in_the_cache_of_hugging_face_loads(copy, buffer, tmp_path):
    root = copy(to="snapshots/abc")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([file for file in root.rglob("*") if file.is_file()]):
        file.rename(tmp_path / f"blobs/{number}")
        file.symlink_to("../" * (len(file.relative_to(tmp_path).parts) - 1) + f"blobs/{number}")
    assert datasets.load(root, buffer).steps == 52


def test_a_long_video_takes_no_more_memory_than_a_short_one(tmp_path, make):
    peaks = []
    for steps in (100, 400):
        root = write_lerobot(tmp_path / str(steps), [{TOP: np.zeros((steps, 256, 256, 3), "u1")}])
        buffer = make(capacity=steps)
        tracemalloc.start()
        datasets.load(root, buffer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The added frames take 59 MB.
    assert peaks[1] - peaks[0] < 15e6


def test_the_format_cannot_be_exported(buffer, tmp_path):
    with pytest.raises(InvalidRequestError, match="'lerobot' can only be imported"):
        datasets.save(buffer, tmp_path / "out", format="lerobot")

"""What meta/ says: the features, the tasks, and where each episode lies."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from ....protocol.errors import InvalidRequestError, StorageError, show
from ....protocol.interrupts import unless_interrupt
from ..._errors import reading
from .folder import INFO, Folder, MissingFileError, fill, needed

_T = TypeVar("_T")
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Feature(msgspec.Struct):
    dtype: str
    shape: Any = None
    info: dict[str, Any] | None = None

    @property
    def is_coded_depth(self) -> bool:
        """LeRobot turns such a video's 12-bit codes into distances, with a curve of its own."""
        info = self.info or {}
        depth = info.get("is_depth_map") or info.get("video.is_depth_map")
        return self.dtype == "video" and bool(depth) and "12" in str(info.get("video.pix_fmt"))


class _Version(msgspec.Struct):
    codebase_version: str


class Info(_Version):
    fps: Annotated[float, msgspec.Meta(gt=0)]
    features: dict[str, Feature]
    data_path: str
    video_path: str | None = None
    chunks_size: Annotated[int, msgspec.Meta(gt=0)] = 1000
    total_episodes: _Count = 0
    splits: dict[str, Any] | None = None


class _Listed(msgspec.Struct):
    episode_index: _Count
    length: _Count


class _Task(msgspec.Struct):
    task_index: int
    task: str


class Clip(NamedTuple):
    """An episode's part of a video, in seconds."""

    file: str
    start: float = 0.0
    end: float = float("inf")


class Episode(NamedTuple):
    number: int
    length: int
    data: str
    clips: dict[str, Clip]

    def files(self, cameras: Iterable[str]) -> list[str]:
        return [self.data, *(self.clips[camera].file for camera in cameras)]


class Metadata:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        text = self._text(INFO)
        version = _parsed(text, _Version, INFO).codebase_version
        if not (major := re.match(r"v?([23])(\.|$)", version)):
            raise InvalidRequestError(
                f"its codebase_version is {show(version)}, but only v2.x and v3.x are read: "
                "convert it with LeRobot"
            )
        self.shares_files = major[1] == "3"
        self.info = _parsed(text, Info, INFO)
        self.cameras = [name for name, f in self.info.features.items() if f.dtype == "video"]
        self.episodes: dict[int, Episode] = {}
        for episode in self._v3_episodes() if self.shares_files else self._v2_episodes():
            if self.episodes.setdefault(episode.number, episode) != episode:
                raise StorageError(f"its metadata lists episode {episode.number} twice")

    def splits(self) -> dict[str, list[int]]:
        """A split is written as "0:100"."""
        splits = {}
        for name, span in (self.info.splits or {}).items():
            if ends := re.fullmatch(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*", str(span)):
                numbers = range(int(ends[1] or 0), int(ends[2] or 1 << 62))
                splits[name] = sorted(n for n in self.episodes if n in numbers)
        return splits

    def tasks(self) -> dict[int, str]:
        if not self.shares_files:
            return {task.task_index: task.task for task in self._lines("meta/tasks.jsonl", _Task)}
        name = "meta/tasks.parquet"
        with reading(repr(name)):
            table = needed("pyarrow.parquet").ParquetFile(self._folder.file(name)).read()
            # The texts are the index of a pandas table, which older releases left unnamed.
            texts = table["task" if "task" in table.column_names else "__index_level_0__"]
            pairs = zip(table["task_index"].to_pylist(), texts.to_pylist(), strict=True)
            return {number: text for number, text in pairs if isinstance(text, str)}

    def _v2_episodes(self) -> Iterator[Episode]:
        for listed in self._lines("meta/episodes.jsonl", _Listed):
            number = listed.episode_index
            place = {"episode_index": number, "episode_chunk": number // self.info.chunks_size}
            clips = {camera: Clip(self._video(camera, place)) for camera in self.cameras}
            yield Episode(number, listed.length, fill(self.info.data_path, **place), clips)

    def _v3_episodes(self) -> Iterator[Episode]:
        if not (names := self._folder.matching("meta/episodes/*/[!.]*.parquet")):
            raise MissingFileError("'meta/episodes/chunk-000/file-000.parquet' is missing")
        wanted = re.compile(r"episode_index|length|(data|videos)/.*")
        for name in names:
            with reading(repr(name)):
                file = needed("pyarrow.parquet").ParquetFile(self._folder.file(name))
                columns = list(filter(wanted.fullmatch, file.schema_arrow.names))
                for batch in file.iter_batches(1024, columns=columns):
                    yield from map(self._v3_episode, batch.to_pylist())

    def _v3_episode(self, row: Mapping[str, Any]) -> Episode:
        def place(key: str) -> dict[str, int]:
            return {name: int(row[f"{key}/{name}"]) for name in ("chunk_index", "file_index")}

        clips = {}
        for camera in self.cameras:
            span = (float(row[f"videos/{camera}/{end}_timestamp"]) for end in ("from", "to"))
            clips[camera] = Clip(self._video(camera, place(f"videos/{camera}")), *span)
        data = fill(self.info.data_path, **place("data"))
        return Episode(int(row["episode_index"]), int(row["length"]), data, clips)

    def _video(self, camera: str, place: Mapping[str, int]) -> str:
        if not self.info.video_path:
            raise InvalidRequestError(f"{INFO} lists the video {show(camera)}, but no video_path")
        return fill(self.info.video_path, video_key=camera, **place)

    def _text(self, name: str) -> str:
        with reading(repr(name)):
            return self._folder.file(name).read_text("utf-8-sig")

    def _lines(self, name: str, kind: type[_T]) -> Iterator[_T]:
        for number, line in enumerate(self._text(name).split("\n"), 1):
            if line.strip():
                yield _parsed(line, kind, f"line {number} of {name}")


def _parsed(text: str, kind: type[_T], where: str) -> _T:
    try:
        # Unlike msgspec, json reads the NaN that it writes.
        return msgspec.convert(json.loads(text), kind, strict=False)
    except unless_interrupt(ValueError, RecursionError) as error:
        raise StorageError(f"{where} is not as LeRobot writes it: {error}") from error

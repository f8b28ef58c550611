"""A camera's frames, matched to the rows by their times."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ....protocol.data.dtypes import NDArrayAny
from ....protocol.data.fields import Field
from ....protocol.errors import StorageError
from ....protocol.interrupts import unless_interrupt
from ..._errors import reading
from .folder import Folder, needed
from .metadata import Episode

# Other containers, such as playlists, can name further files.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}
# In steps. A row's frame is the nearest one, and a row halfway between two has none.
_TOLERANCE = 0.49
# Over a shorter gap between two episodes, decoding on is cheaper than seeking.
_SEEK_SECONDS = 1.0

# Each episode, with its `timestamp` column.
Timed = Iterable[tuple[Episode, NDArrayAny]]


class Camera:
    def __init__(self, folder: Folder, name: str, fps: float) -> None:
        self._folder, self._name, self._tolerance = folder, name, _TOLERANCE / fps

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        path, av = self._folder.file(name), needed("av", "LeRobot's videos")
        with reading(repr(name)):
            try:
                options = {"container_options": _CONTAINERS, "metadata_errors": "replace"}
                with av.open(str(path), **options) as video:
                    if not video.streams.video or not video.streams.video[0].codec_context:
                        raise ValueError("it has no video that PyAV can decode")
                    yield video.streams.video[0]
            except unless_interrupt(av.FFmpegError) as error:
                raise ValueError(error.strerror) from error

    def form_of(self, episode: Episode) -> Field:
        with self._open(episode.clips[self._name].file) as stream:
            return Field("uint8", (stream.height, stream.width, 3))

    def _by_file(self, episodes: Timed) -> Iterator[tuple[str, Timed]]:
        return itertools.groupby(episodes, lambda timed: timed[0].clips[self._name].file)

    def check(self, episodes: Timed, form: Field) -> None:
        """That every row has a frame. This reads the packets, but decodes none."""
        for name, group in self._by_file(episodes):
            with self._open(name) as stream:
                self._check_size(name, stream, form)
                packets = stream.container.demux(stream)
                stamps = (p.pts for p in packets if p.pts is not None and not p.is_corrupt)
                present = np.sort(np.fromiter(stamps, np.int64)) * float(stream.time_base)
            bounded = np.concatenate([[-np.inf], present, [np.inf]])
            for episode, timestamps in group:
                times = self._times(episode, timestamps)
                after = np.searchsorted(present, times) + 1
                gaps = np.minimum(times - bounded[after - 1], bounded[after] - times)
                if len(lacking := np.flatnonzero(gaps > self._tolerance)):
                    raise self._no_frame(episode, int(lacking[0]), times[lacking[0]])

    def frames(self, episodes: Timed, form: Field) -> Iterator[NDArrayAny]:
        """Each with a leading axis of one row."""
        for name, group in self._by_file(episodes):
            with self._open(name) as stream:
                decoder = _Decoder(stream)
                for episode, timestamps in group:
                    for step, time in enumerate(self._times(episode, timestamps).tolist()):
                        frame = decoder.nearest(time)
                        if frame is None or abs(frame.time - time) > self._tolerance:
                            raise self._no_frame(episode, step, time)
                        if frame.is_corrupt:
                            raise ValueError(f"the frame at {time:.3f} s is damaged")
                        self._check_size(name, frame, form)
                        yield decoder.pixels(frame)[None]

    def _times(self, episode: Episode, timestamps: NDArrayAny) -> NDArrayAny:
        clip = episode.clips[self._name]
        times = clip.start + timestamps.astype(np.float64)
        # The frames on either side are those of other episodes.
        inside = (times > clip.start - self._tolerance) & (times < clip.end - self._tolerance)
        if len(outside := np.flatnonzero(~inside)):
            raise self._no_frame(episode, int(outside[0]), times[outside[0]])
        return np.asarray(times)

    def _no_frame(self, episode: Episode, step: int, time: float) -> StorageError:
        return StorageError(
            f"{episode.clips[self._name].file!r} has no frame at {time:.3f} s for step {step} of "
            f"episode {episode.number}, so it is too short, cut or out of step with the rows; "
            "episodes= (--episodes) can leave that episode out, and fields= (--field) that camera"
        )

    def _check_size(self, name: str, picture: Any, form: Field) -> None:
        if (picture.height, picture.width) != form.shape[:2]:
            raise StorageError(
                f"{name!r} has frames of {picture.height}x{picture.width}, but the camera's first "
                f"video has {form.shape[0]}x{form.shape[1]}"
            )


class _Decoder:
    """Moves forward through one video, with the frames before and after the time last asked for."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._time = stream, -np.inf
        self._before: Any = None
        self._after: Any = None
        self._frames: Iterator[Any] = iter(())
        # A frame's own `to_ndarray` would set up a new converter each time.
        self._converter = needed("av.video.reformatter").VideoReformatter()

    def nearest(self, time: float) -> Any:
        if not self._time <= time <= self._time + _SEEK_SECONDS:
            self._seek(time)
        self._time = time
        while self._after is not None and self._after.time <= time:
            self._before, self._after = self._after, next(self._frames, None)
        around = [frame for frame in (self._before, self._after) if frame is not None]
        return min(around, key=lambda frame: abs(frame.time - time), default=None)

    def _seek(self, time: float) -> None:
        video = self._stream.container
        # A seek goes by the order of decoding, so it may land after the frame that is wanted.
        for target in (time, time - _SEEK_SECONDS, 0):
            video.seek(max(int(target / self._stream.time_base), 0), stream=self._stream)
            self._frames = (frame for frame in video.decode(self._stream) if frame.pts is not None)
            self._before, self._after = None, next(self._frames, None)
            if target <= 0 or (self._after is not None and self._after.time <= time):
                return

    def pixels(self, frame: Any) -> NDArrayAny:
        return np.asarray(self._converter.reformat(frame, format="rgb24").to_ndarray())

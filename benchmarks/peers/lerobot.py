"""A data set in LeRobot's v2.1 layout, and batches that are decoded from it at each draw."""

import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from machinery import ROOT

SIDE, FPS, JOINTS = 96, 30, 7
CAMERA = "observation.images.top"


def _open(folder: Path, episode: int) -> Any:
    return av.open(folder / "videos" / "chunk-000" / CAMERA / f"episode_{episode:06d}.mp4")


def _texture(rng: np.random.Generator) -> Any:
    """Smooth noise. Rougher pictures would be slower to decode than a real camera's are."""
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(SIDE), np.fft.fftfreq(SIDE))) + 1 / SIDE
    white = rng.normal(size=(SIDE, SIDE)) + 0.4 * rng.normal(size=(3, SIDE, SIDE))
    picture = np.fft.irfft2(np.fft.rfft2(white) / frequency**2).transpose(1, 2, 0)
    return (rng.uniform(80, 170, 3) + 40 * picture / picture.std()).astype(np.float32)


def _film(scene: Any, length: int, rng: np.random.Generator) -> Iterator[Any]:
    """A fixed camera's view of three objects that move, in changing light and with sensor noise."""
    objects = [(_texture(rng), *rng.uniform(0, 1, (2, 2))) for _ in range(3)]
    rows, columns = np.mgrid[:SIDE, :SIDE] - SIDE // 2
    for t in range(length):
        picture = scene.copy()
        for texture, speed, phase in objects:
            y, x = (30 * np.sin(0.08 * speed * t + 6 * phase)).astype(int)
            covered = (rows - y) ** 2 + (columns - x) ** 2 < 14**2
            picture[covered] = np.roll(texture, (y, x), (0, 1))[covered]
        noise = rng.standard_normal(picture.shape, np.float32)
        yield (picture * (1 + 0.03 * float(np.sin(t / 20))) + noise).clip(0, 255).astype(np.uint8)


def write(folder: Path, episodes: int, length: int) -> dict[str, Any]:
    """Returns the states and the actions. An action starts with its step's number."""
    rng = np.random.default_rng(0)
    state, action = rng.normal(size=(2, episodes * length, JOINTS)).astype(np.float32)
    action[:, 0] = np.arange(len(action))
    scene = _texture(rng)
    tables = [
        {CAMERA: list(_film(scene, length, rng)), "observation.state": states, "action": actions}
        for states, actions in zip(
            np.split(state, episodes), np.split(action, episodes), strict=True
        )
    ]
    write_lerobot = runpy.run_path(str(ROOT / "tests" / "lerobot_sets.py"))["write_lerobot"]
    # LeRobot's defaults
    write_lerobot(folder, tables, fps=FPS, codec="libsvtav1", keyframes=2)
    return {"state": state, "action": action}


def decode_all(folder: Path, episodes: int) -> Any:
    pictures = []
    for episode in range(episodes):
        with _open(folder, episode) as video:
            pictures += [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    return np.array(pictures)


class Videos:
    """Looks like the array of all frames, but seeks and decodes for each row of indexes."""

    def __init__(self, folder: Path, length: int) -> None:
        self._folder, self._length = folder, length
        self._streams: dict[int, Any] = {}
        self._reformatter = VideoReformatter()

    def _stream(self, episode: int) -> Any:
        if episode not in self._streams:
            stream = _open(self._folder, episode).streams.video[0]
            # Frames this small decode sooner without threads.
            stream.codec_context.thread_count = 1
            self._streams[episode] = stream
        return self._streams[episode]

    def __getitem__(self, steps: Any) -> Any:
        pictures = np.empty((*steps.shape, SIDE, SIDE, 3), np.uint8)
        for row, wanted in zip(pictures, steps.tolist(), strict=True):
            episode, first = divmod(wanted[0], self._length)
            stream = self._stream(episode)
            ticks = round(1 / (FPS * stream.time_base))
            stream.container.seek(first * ticks, stream=stream)
            for frame in stream.container.decode(stream):
                step = episode * self._length + frame.pts // ticks
                if step in wanted:
                    picture = self._reformatter.reformat(frame, format="rgb24", threads=1)
                    row[np.equal(wanted, step)] = picture.to_ndarray()
                if step == wanted[-1]:
                    break
        return pictures

    def close(self) -> None:
        for stream in self._streams.values():
            stream.container.close()

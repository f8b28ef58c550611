"""Writes small LeRobot data sets, with the files and column types that LeRobot gives them."""

import io
import json
import os
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

PATTERNS = {
    "v2": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def write_video(path, frames, fps=30, codec="libx264", keyframes=2, **container_options):
    """LeRobot's defaults are "libsvtav1", a quality of 30 and a keyframe every two frames."""
    os.environ.setdefault("SVT_LOG", "1")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options) as video:
        preset = {"preset": "12"} if codec == "libsvtav1" else {}
        stream = video.add_stream(codec, fps, options={"g": str(keyframes), "crf": "30", **preset})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())


def write_lerobot(
    root, episodes, *, version="v2.1", fps=30, png=(), per_file=2, splits=None, **video_options
):
    """Each episode is a dict from LeRobot's names to arrays, with a text as its "task" if it likes.

    Arrays of uint8 with four axes become videos, unless `png` names them. In v3, `per_file`
    episodes share each file.
    """
    root, v3 = Path(root), version.startswith("v3")
    data_path, video_path = PATTERNS[version[:2]]
    texts = [episode.get("task", "Push the block.") for episode in episodes]
    tasks, tables, listing, total = list(dict.fromkeys(texts)), [], [], 0
    for number, episode in enumerate(episodes):
        table = {name: np.asarray(rows) for name, rows in episode.items() if name != "task"}
        steps = np.arange(len(next(iter(table.values()))))
        own = {
            "timestamp": (steps / fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, number),
            "index": total + steps,
            "task_index": np.full_like(steps, tasks.index(texts[number])),
        }
        tables.append(table | {name: rows for name, rows in own.items() if name not in table})
        listing.append({"episode_index": number, "tasks": [texts[number]], "length": len(steps)})
        total += len(steps)
    features = {name: _feature(rows, name in png) for name, rows in tables[0].items()}
    videos = [name for name, feature in features.items() if feature["dtype"] == "video"]

    share = per_file if v3 else 1
    for file, first in enumerate(range(0, len(tables), share)):
        place = {"episode_chunk": 0, "episode_index": first, "chunk_index": 0, "file_index": file}
        rows = {n: np.concatenate([t[n] for t in tables[first : first + share]]) for n in features}
        columns = {n: _arrow(rows[n], n in png) for n in features if n not in videos}
        _write_table(root / data_path.format(**place), pa.table(columns))
        for name in videos:
            path = root / video_path.format(video_key=name, **place)
            write_video(path, rows[name], fps, **video_options)
        start = 0
        for entry in listing[first : first + share] if v3 else ():
            index, end = int(rows["index"][start]), start + entry["length"]
            entry |= {"dataset_from_index": index, "dataset_to_index": index + entry["length"]}
            for key in ("data", *(f"videos/{name}" for name in videos)):
                entry |= {f"{key}/chunk_index": 0, f"{key}/file_index": file}
            for name in videos:
                entry[f"videos/{name}/from_timestamp"] = start / fps
                entry[f"videos/{name}/to_timestamp"] = end / fps
            start = end

    meta = root / "meta"
    meta.mkdir()
    if v3:
        _write_table(meta / "episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listing))
        named = {"task_index": range(len(tasks)), "__index_level_0__": tasks}
        _write_table(meta / "tasks.parquet", pa.table(named))
    else:
        numbered = [{"task_index": n, "task": task} for n, task in enumerate(tasks)]
        for name, lines in (("episodes", listing), ("tasks", numbered)):
            (meta / f"{name}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    info = {
        "codebase_version": version,
        "total_episodes": len(tables),
        "total_frames": total,
        "chunks_size": 1000,
        "fps": fps,
        "splits": splits or {"train": f"0:{len(tables)}"},
        "data_path": data_path,
        "video_path": video_path if videos else None,
        "features": features,
    }
    (meta / "info.json").write_text(json.dumps(info, indent=4))
    return root


def _feature(rows, png):
    filmed = rows.dtype == np.uint8 and rows.ndim == 4
    plain = "string" if rows.dtype.kind == "U" else rows.dtype.name
    dtype = "image" if png else "video" if filmed else plain
    return {"dtype": dtype, "shape": list(rows.shape[1:]) or [1], "names": None}


def _arrow(rows, png):
    if png:
        return pa.array([{"bytes": _png(row), "path": "frame.png"} for row in rows])
    if rows.ndim > 2:
        return pa.array([list(row) if row.ndim == 2 else row.tolist() for row in rows])
    values = pa.array(rows.ravel())
    return values if rows[0].size == 1 else pa.FixedSizeListArray.from_arrays(values, rows[0].size)


def _png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)

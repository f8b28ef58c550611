"""In the first release, flags with an axis of agents ended no episode."""

import shutil

import numpy as np

import replayhub


def write(url):
    """Both agents terminate at the second step, and the writer ends the episode after the third."""
    flags = np.array([[0, 0], [1, 1], [0, 0]], bool)
    with replayhub.Client(url) as client:
        buffer = client.create_buffer("b", capacity=9, durability="journal")
        with buffer.writer() as writer:
            writer.extend({"terminated": flags, "truncated": np.zeros_like(flags)})
            writer.flush()
            writer.end_episode()
        return read(url)


def read(url):
    with replayhub.Client(url) as client:
        buffer = client.buffer("b")
        return buffer.info().episodes, buffer.get(buffer.ids())["truncated"][-1].tolist()


def test_a_journal_gives_the_ends_and_flags_that_its_server_had(release, today, tmp_path):
    for name, version in {"release": release, "today": today}.items():
        with version.serving(tmp_path / name) as url:
            before = write(url)
            shutil.copytree(tmp_path / name, tmp_path / f"{name}-crashed")
        assert before == ((1, [False, False]) if version.is_first else (2, [True, True]))
        with today.serving(tmp_path / f"{name}-crashed") as url:
            assert read(url) == before

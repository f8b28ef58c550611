"""`replayhub import` and `replayhub export`."""

import io
import json
import sys

import numpy as np
import pytest

import replayhub
from harness import contents, numbered, steps
from programs import run
from replayhub.datasets import _storing
from replayhub_server.cli import main


@pytest.fixture
def cli(client, capsys, monkeypatch):
    """Returns the exit status and the output."""
    monkeypatch.setattr(sys, "stdin", io.StringIO())

    def cli(*arguments):
        status = main.run([*map(str, arguments), "--url", client.url])
        return status, "".join(capsys.readouterr())

    return cli


def test_import_creates_a_buffer_of_the_right_size(cli, client, write):
    path = write(steps(0, 5, "terminated") | {"[red]\x1b[2J": 1})
    assert cli("import", path, "new", "--kind", "prioritized") == (
        0,
        "Imported 5 steps in 1 episode into the new buffer 'new' (format flat).\n"
        "Layout: plain. Alignment: leaving.\n"
        "Skipped as metadata: '[red]\\x1b[2J'.\n",
    )
    info = client.buffer("new").info()
    assert (info.size, info.capacity, info.config["sampler"]) == (5, 5, "prioritized")

    assert "(--append)" in cli("import", path, "new")[1]
    assert "(--evict)" in cli("import", path, "new", "--append")[1]
    assert "exists, with capacity 5" in cli("import", path, "new", "--capacity", 9)[1]
    status, output = cli("import", path, "new", "--append", "--evict", "--json")
    assert (status, json.loads(output)["steps"], json.loads(output)["created"]) == (0, 5, False)


def test_a_file_is_imported_into_a_new_buffer_on_disk(cli, client, write):
    path = write(numbered(0, 5) | {"image": np.ones((5, 1000), np.uint8)})
    assert (
        "Disk: up to 4.922 KiB" in cli("import", path, "new", "--storage", "disk", "--dry-run")[1]
    )
    assert cli("import", path, "new", "--storage", "disk")[0] == 0
    assert client.buffer("new").info().config["storage"] == "disk"
    assert "exists, with storage 'disk'" in cli("import", path, "new", "--storage", "memory")[1]


def test_a_buffer_is_copied_with_its_roles_and_frames(cli, client, make, tmp_path):
    options = {"roles": {"reward": "r", "next": ["image"]}, "frames": {"image": None}}
    buffer, path = make(**options), tmp_path / "a.npz"
    buffer.add_episode({"r": [1, 2], "image": np.ones((2, 4, 4), np.uint8)})
    assert cli("export", buffer.name, path)[1].startswith("Exported 2 steps in 1 episode to ")
    assert "--yes" in cli("export", buffer.name, path)[1]
    assert cli("export", buffer.name, path, "--yes", "--format", "episodes")[0] == 0

    assert cli("import", path, "copy")[0] == 0
    info = client.buffer("copy").info()
    assert (info.recent_returns, info.config["frames"]) == ([3], {"image": None})
    assert cli("import", path, "part", "--field", "x=r", "--capacity", 9)[0] == 0
    assert contents(client.buffer("part")) == [1, 2]


def test_a_failed_import_says_why_on_one_line_and_leaves_no_buffer(
    cli, client, write, tmp_path, monkeypatch
):
    for arguments, message in [
        ([write({"a": np.ones(2), "b\n\x1b[2J": np.ones(3)})], r"'b\n\x1b[2J' has"),
        ([write(numbered(0, 5), "a.npz"), "--capacity", 3], "has room for 3"),
        ([tmp_path / "no\nfile"], "No such file"),
        ([tmp_path / "a.npz", "--field", "a=x", "--field", "a=y"], "gives 'a' two columns"),
        ([tmp_path / "a.npz", "--field", "x="], "must be NAME or NAME=COLUMN"),
    ]:
        status, error = cli("import", arguments[0], "new", *arguments[1:])
        assert (status, error.removesuffix("\n").isprintable()) == (1, True)
        assert message in error

    def interrupted(delivery):
        raise KeyboardInterrupt

    monkeypatch.setattr(_storing.ChunkStorer, "_check_all_arrived", interrupted)
    assert cli("import", tmp_path / "a.npz", "new") == (
        130,
        "interrupted; no step of the file is in the buffer\n",
    )
    assert client.buffers() == []
    assert "'new'" in cli("export", "new", tmp_path / "b.h5")[1]


def test_without_h5py_npz_works_and_hdf5_names_the_extra(cli, write, tmp_path, monkeypatch):
    hdf5, npz = write(numbered(0, 2)), write(numbered(0, 2), "a.npz")
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert cli("import", npz, "new")[0] == cli("export", "new", tmp_path / "b.npz")[0] == 0
    assert "pip install '.[datasets]'" in cli("import", hdf5, "other")[1]
    assert "pip install '.[datasets]'" in cli("export", "new", tmp_path / "b.h5")[1]


def test_a_terminal_gets_a_progress_bar(make, write, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    replayhub.datasets.load(write(numbered(0, 7)), make())
    assert all(text in terminal.getvalue() for text in ("Checking", "Storing", "7/7"))


def test_the_public_names_load_no_file_library(tmp_path):
    code = (
        "import sys, replayhub; print(*replayhub.datasets.__all__, "
        "*{'h5py', 'rich', 'PIL', 'pyarrow', 'minari'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", code, cwd=tmp_path) == "Summary load save\n"


def test_import_creates_a_buffer_with_the_groups_and_late_fields_of_the_export(
    cli, client, make, tmp_path
):
    schema = {"key": replayhub.Field("int64"), "x": replayhub.Field("json", late=True)}
    source = make("queue", 9, group_by="key", group_size=3, schema=schema)
    source.extend({"key": [5, 6, 5, 5], "x": [{"a": 1}, [], None, "b"]})
    source.add({"key": 7})
    assert cli("export", source.name, tmp_path / "a.h5")[0] == 0
    assert cli("import", tmp_path / "a.h5", "new", "--kind", "queue")[0] == 0
    info = (new := client.buffer("new")).info()
    assert (info.schema, info.capacity, info.open_groups, info.missing) == (schema, 9, 2, {"x": 1})
    assert new.sample(1)["x"] == [{"a": 1}, None, "b"]


def test_a_dry_run_needs_no_server_and_stores_nothing(cli, client, make, write, capsys):
    arrays = {"obs": np.arange(6), "episode_starts": np.arange(6) % 2 == 0}
    path = write(arrays | {"episode_returns": np.ones(3), "seed": 1})
    assert main.run(["import", str(path), "new", "--dry-run", "--episodes", "0,1-1"]) == 0
    assert capsys.readouterr().out == (
        "Would import 4 steps in 2 episodes into 'new' (format flat).\n"
        "Layout: Stable Baselines. Alignment: leaving.\n"
        "Skipped as metadata: 'seed'.\n"
        "Skipped as one row for each episode: 'episode_returns'.\n"
        "Memory: about 372 bytes, of which the values take 44 bytes.\n"
    )
    assert json.loads(cli("import", path, "new", "--dry-run", "--json")[1])["nbytes"] == 66
    for flag, text in [("--episodes", "3-1"), ("--episodes", "0-9999999999"), ("--resize", "9")]:
        assert f"{flag} is {text!r}, but must be" in cli("import", path, "new", flag, text)[1]
    assert client.buffers() == []
    assert replayhub.datasets.load(path, buffer := make(), dry_run=True).steps == 6
    assert (len(buffer), buffer.info().schema) == (0, None)

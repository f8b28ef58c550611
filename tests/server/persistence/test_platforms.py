"""What macOS and Windows ask of a program that keeps files, imitated on any system."""

import errno
import fcntl
import os
import sys

import pytest

from harness import contents, numbered
from programs import ROOT
from replayhub import StorageError
from replayhub.protocol.syncing import sync_path

F_FULLFSYNC = 51


@pytest.fixture
def macos(monkeypatch):
    """Returns the calls that were made. F_FULLFSYNC fails with the error numbers given."""

    def pretend(*errors):
        calls = []

        def full_sync(descriptor, command):
            calls.append(command)
            for number in errors:
                raise OSError(number, os.strerror(number))

        monkeypatch.setattr(sys, "platform", "darwin")
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", full_sync)
        monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
        return calls

    return pretend


def test_on_macos_a_sync_reaches_the_drive(macos, tmp_path):
    calls = macos()
    sync_path(tmp_path)
    assert calls == [F_FULLFSYNC]


def test_on_macos_a_network_share_gets_the_sync_that_it_has(macos, tmp_path):
    calls = macos(errno.ENOTSUP)
    sync_path(tmp_path)
    assert calls == [F_FULLFSYNC, "fsync"]


def test_on_macos_a_failing_drive_is_not_hidden(macos, tmp_path):
    macos(errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        sync_path(tmp_path)


def test_nothing_else_syncs_files_itself():
    sources = [
        *ROOT.glob("server/replayhub_server/**/*.py"),
        *ROOT.glob("client/replayhub/**/*.py"),
    ]
    assert [path.name for path in sources if "os.fsync" in path.read_text()] == ["syncing.py"]


WINDOWS = """
    import os, sys, psutil

    def refuse_open_files(event, arguments):
        paths = {"os.rename": arguments[:2], "os.remove": arguments[:1]}.get(event, ())
        for path in map(os.fspath, paths):
            for file in psutil.Process().open_files():
                if f"{file.path}/".startswith(f"{path}/"):
                    print(f"in use: {file.path}", file=sys.stderr, flush=True)
                    raise PermissionError(13, "used by another process", path)

    sys.addaudithook(refuse_open_files)
"""


def test_no_file_is_renamed_or_removed_while_it_is_open(start_server):
    server = start_server(prelude=WINDOWS)
    client = server.client()
    buffer = client.create_buffer("b", capacity=10, durability="journal")
    for turn in (buffer.snapshot, buffer.restore, buffer.snapshot):
        buffer.add({"x": 0})
        turn()
        assert len(server.files("b", "*.journal")) <= 1
    buffer.configure(min_size=2)
    buffer.extend(numbered(1, 3))
    server.crash()
    buffer.add({"x": 3})
    assert contents(buffer) == [0, 0, 1, 2, 3]
    client.delete_buffer("b")
    assert list((server.data_dir / "buffers").iterdir()) == []
    assert "in use" not in server.log


def test_the_journal_goes_on_after_a_deletion_that_failed(start_server):
    server = start_server()
    client = server.client()
    buffer = client.create_buffer("b", capacity=10, durability="journal")
    buffer.add({"x": 0})
    folder = server.files("b")[0].parent
    obstacle = folder.with_name(f"{folder.name}.partial")
    obstacle.touch()
    with pytest.raises(StorageError, match="cannot delete buffer 'b'"):
        client.delete_buffer("b")
    obstacle.unlink()
    buffer.add({"x": 1})
    server.crash()
    assert contents(buffer) == [0, 1]

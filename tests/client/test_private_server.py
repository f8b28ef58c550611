"""The server behind `local()` under signals: its own, its parent's, and those of a whole job."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading

import psutil
import pytest

import replayhub
from harness import contents, numbered, until
from programs import source_environment

NAMES = ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "ALRM", "TSTP", "TTIN", "TTOU"]
SIGNALS = [signal.Signals[f"SIG{name}"] for name in NAMES]


@pytest.fixture
def program(tmp_path):
    started = []

    def start(source, **variables):
        code = "import os, signal, sys, replayhub\n" + textwrap.dedent(source)
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", code, tmp_path / "data"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=source_environment(TMPDIR=str(tmp_path), **variables),
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def servers_of(pid):
    servers = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "replayhub_server.cli.private" in child.cmdline():
                servers.append(child)
    return servers


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def saved(folder):
    with replayhub.local(data_dir=folder) as client:
        return contents(client.buffer("b"))


def test_it_outlives_a_jobs_signals_from_its_first_moment_and_serves_the_handler(program, tmp_path):
    process = program("""
        buffer = replayhub.local(data_dir=sys.argv[1]).create_buffer("b", capacity=9)
        writer = buffer.writer(flush_interval=3600)
        writer.add({"x": 1})

        def checkpoint(*_):
            writer.flush()
            buffer.snapshot()
            buffer.add({"x": 2})
            sys.exit()

        signal.signal(signal.SIGTERM, checkpoint)
        print("ready")
        sys.stdin.read()
    """)
    (server,) = until(lambda: servers_of(process.pid))
    ready = threading.Thread(target=process.stdout.readline)
    ready.start()

    def signal_the_server():
        is_ready = not ready.is_alive()
        for number in SIGNALS:
            server.send_signal(number)
        return is_ready

    until(signal_the_server, 150)
    process.terminate()
    assert process.wait(60) == 0
    assert has_ended(server)
    assert saved(tmp_path / "data") == [1, 2]


def test_it_saves_after_its_parent_is_killed_while_a_forked_child_lives(program, tmp_path):
    process = program("""
        replayhub.local(data_dir=sys.argv[1]).create_buffer("b", capacity=9).add({"x": 1})
        if os.fork():
            print("ready")
        sys.stdin.read()
    """)
    assert process.stdout.readline() == "ready\n"
    children = psutil.Process(process.pid).children()
    process.kill()
    until(lambda: any(map(has_ended, children)))
    assert sorted(map(has_ended, children)) == [False, True]
    assert saved(tmp_path / "data") == [1]


def test_it_stops_compiling_when_its_parent_is_killed(program, tmp_path):
    process = program("replayhub.local()", NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    until(lambda: list(tmp_path.glob("cache/*")), 150)
    (server,) = servers_of(process.pid)
    assert list(tmp_path.glob("replayhub-*"))
    process.kill()
    until(lambda: has_ended(server))
    assert not list(tmp_path.glob("replayhub-*"))
    assert len(list(tmp_path.rglob("*.nbc"))) < 10


@contextlib.contextmanager
def interrupted(error, when):
    """Within the block, a signal handler raises `error` once the condition `when` is true."""

    def handle(*_):
        raise error

    def send():
        until(when)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before, sender = signal.signal(signal.SIGUSR1, handle), threading.Thread(target=send)
    sender.start()
    try:
        with pytest.raises(error):
            yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, SystemExit, ValueError])
@pytest.mark.parametrize("moment", ["folder", "process"])
def test_an_interrupted_start_leaves_nothing(error, moment, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    me, mask = psutil.Process(), signal.pthread_sigmask(signal.SIG_BLOCK, [])
    before = set(me.children())
    moments = {"folder": lambda: os.listdir(tmp_path), "process": lambda: {*me.children()} - before}
    with interrupted(error, moments[moment]):
        replayhub.local()
    assert (set(me.children()) - before, os.listdir(tmp_path)) == (set(), [])
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == mask


def test_after_an_interrupted_close_the_next_start_waits_for_the_save(tmp_path):
    client = replayhub.local(data_dir=tmp_path)
    client.create_buffer("b", capacity=9).extend(numbered(0, 3))
    private = client._context.owned_servers
    server = psutil.Process(private.process.pid)
    server.suspend()
    try:
        with interrupted(TimeoutError, lambda: private.process.stdin.closed):
            client.close()
    finally:
        server.resume()
    assert saved(tmp_path) == [0, 1, 2]
    assert not server.is_running()


def test_closing_removes_the_temporary_folder_of_a_server_that_was_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with replayhub.local() as client:
        assert os.listdir(tmp_path)
        client._context.owned_servers.process.kill()
    assert not os.listdir(tmp_path)


def test_without_a_temporary_folder_the_error_names_the_cure(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(replayhub.StorageError, match="pass data_dir, or set TMPDIR"):
        replayhub.local()


@pytest.mark.parametrize("kept", [False, True])
def test_saving_into_a_temporary_folder_warns_once_for_each_buffer(kept, tmp_path, caplog):
    config = tmp_path / "buffers.toml"
    config.write_text('[buffers.declared]\ncapacity = 1\ndurability = "journal"\n')
    with replayhub.local(config=config, data_dir=tmp_path / "data" if kept else None) as client:
        client.create_buffer("plain", capacity=1).add({"x": 1})
        client.create_buffer("created", capacity=1, durability="journal").snapshot()
        client.create_buffer("configured", capacity=1).configure(durability="journal")
        buffer = client.create_buffer("saved", capacity=1)
        buffer.snapshot()
        buffer.snapshot()
        assert len(buffer.info().problems) == (not kept)
    named = [message.split("'")[1] for message in caplog.messages if "pass data_dir=" in message]
    assert named == ([] if kept else ["declared", "created", "configured", "saved"])
    assert len(caplog.messages) == len(named)


@pytest.mark.parametrize(
    ("settings", "warnings"), [({"snapshot_interval": 5}, 1), ({"snapshot_interval": 0}, 0)]
)
def test_timed_snapshots_without_a_folder_are_said_to_be_ignored(settings, warnings, caplog):
    replayhub.local(**settings).close()
    assert caplog.text.count("ignores snapshot_interval") == len(caplog.messages) == warnings

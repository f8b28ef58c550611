"""`replayhub serve` under the signals of terminals, supervisors and schedulers."""

import contextlib
import os
import pty
import signal
import socket
import subprocess

import pytest

import replayhub
from harness import command, contents, numbered, until
from programs import source_environment

ENDING = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"]


def starting_with(name, handler):
    """The tests themselves may run under nohup, or in the background."""
    return f"import signal; signal.signal(signal.{name}, signal.{handler})"


@pytest.mark.parametrize("name", ENDING)
def test_a_signal_is_a_clean_stop_however_often_it_comes(start_server, name):
    server = start_server(prelude=starting_with(name, "SIG_DFL"))
    buffer = server.client().create_buffer("b", capacity=10)
    buffer.extend(numbered(0, 3))

    def has_ended():
        server.process.send_signal(signal.Signals[name])
        return server.process.poll() is not None

    until(has_ended)
    assert server.process.returncode == 0
    server.start()
    assert contents(buffer) == [0, 1, 2]


def test_under_nohup_a_hangup_changes_nothing(start_server):
    server = start_server(prelude=starting_with("SIGHUP", "SIG_IGN"))
    server.process.send_signal(signal.SIGHUP)
    buffer = server.client().create_buffer("b", capacity=1)
    # A server that had taken the signal would stop during this wait.
    with pytest.raises(replayhub.WaitTimeoutError):
        buffer.sample(1, timeout=0.5)
    assert server.stop() == 0
    assert "still saving" not in server.log


def test_a_background_job_of_a_script_stops_on_sigint(start_server):
    assert start_server(prelude=starting_with("SIGINT", "SIG_IGN")).stop(signal.SIGINT) == 0


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_it_compiles_ends_it_quietly(how, tmp_path):
    env = source_environment(NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    serve = command("serve", "--port", 0, "--data-dir", tmp_path / "data")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(serve, env=env, **pipes) as process:
        try:
            assert "still starting" in process.stderr.readline()
            process.send_signal(how)
            assert (*process.communicate(timeout=60), process.returncode) == ("", "", 0)
        finally:
            process.kill()


def test_with_its_terminal_gone_it_starts_serves_and_saves(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    master, terminal = pty.openpty()
    serve = command("serve", "--port", port, "--data-dir", tmp_path)
    env = source_environment(PYTHONUNBUFFERED="")
    with subprocess.Popen(serve, env=env, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        os.close(master)
        try:
            with contextlib.closing(replayhub.Client(f"127.0.0.1:{port}", timeout=150)) as client:
                client.create_buffer("b", capacity=10).extend(numbered(0, 3))
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    with replayhub.local(data_dir=tmp_path) as client:
        assert contents(client.buffer("b")) == [0, 1, 2]

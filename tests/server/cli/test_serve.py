import signal
import subprocess

import pytest

import replayhub
from harness import command, contents, numbered, until
from programs import environment


def run(*arguments, **variables):
    env = environment(**variables)
    return subprocess.run(command(*arguments), capture_output=True, text=True, env=env, timeout=100)


def test_version():
    assert run("--version").stdout == f"replayhub {replayhub.__version__}\n"


def test_a_mistake_is_one_line_and_a_failing_exit(shared_server, tmp_path):
    own_folder = ["--data-dir", tmp_path / "data"]
    (tmp_path / "text").write_text("no certificate")
    for flags, variables, message in [
        (["--port", shared_server.port, *own_folder], {}, "Address already in use"),
        (["--port", 0, "--data-dir", shared_server.data_dir], {}, "another ReplayHub server"),
        (["--port", 0, "--data-dir", tmp_path / "text"], {}, "as the data folder"),
        (["--port", 0, "--tls-cert", tmp_path / "text", *own_folder], {}, "cannot use --tls-cert"),
        (own_folder, {"REPLAYHUB_MAX_MEMORY": "lots"}, "setting 'max_memory' is 'lots'"),
        (own_folder, {"REPLAYHUB_MAX_MEMORY": "1,5GB"}, "setting 'max_memory' is '1,5GB'"),
    ]:
        result = run("serve", *flags, **variables)
        (line,) = [line for line in result.stderr.splitlines() if "still starting" not in line]
        assert (result.returncode, message in line) == (1, True), line


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_shutdown_saves_despite_an_unread_reply_and_a_second_signal(start_server, how):
    server = start_server(fresh=True)
    buffer = server.client(timeout=1).create_buffer("b", capacity=10)
    buffer.extend({**numbered(0, 3), "big": [[0] * 100_000] * 3})
    batches = buffer.batches(30)
    next(batches)
    server.process.send_signal(how)
    until(lambda: "shutting down" in server.log)
    assert server.stop(signal.SIGINT) == 0
    server.start()
    assert contents(buffer) == [0, 1, 2]
    assert len(next(batches)) == 30

import contextlib
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

import replayhub
from forking import Forked
from harness import command, contents, numbered, until
from programs import source_environment


def run(*arguments, **variables):
    env = source_environment(**variables)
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


@pytest.mark.parametrize("way", ["serve", "local"])
def test_a_first_start_says_why_it_waits_before_it_has_compiled_much(way, tmp_path):
    cache = tmp_path / "cache"
    program = {
        "serve": command("serve", "--port", 0, "--data-dir", tmp_path / "data"),
        "local": [sys.executable, "-c", "import replayhub; replayhub.local()"],
    }[way]
    env = source_environment(NUMBA_CACHE_DIR=str(cache), TMPDIR=str(tmp_path))
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            assert "still starting: compiling the server's kernels" in process.stderr.readline()
            # Of over 70. It goes on compiling while this process waits for a core.
            assert len(list(cache.rglob("*.nbc"))) < 20
        finally:
            for child in psutil.Process(process.pid).children():
                child.kill()
            process.kill()


def test_a_later_start_compiles_nothing(shared_server, start_server):
    assert "still starting" not in start_server(fresh=True).log


def test_a_low_soft_limit_on_open_files_does_not_limit_the_connections(start_server):
    prelude = """
        import resource
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))
    """
    address = "127.0.0.1", start_server(prelude=prelude).port
    with contextlib.ExitStack() as stack:
        for _ in range(128):
            connection = stack.enter_context(socket.create_connection(address, timeout=10))
            connection.sendall(b"GET /healthz HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n")
            assert b" 200 " in connection.recv(100)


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


def test_fastapi_is_imported_for_the_first_page_and_no_import_is_blocked(start_server, tmp_path):
    report = tmp_path / "modules"
    prelude = f"""
        import pathlib, signal, sys

        def tell(*_):
            blocked = [name for name, module in sys.modules.items() if module is None]
            pathlib.Path({str(report)!r}).write_text(f"{{'fastapi' in sys.modules}} {{blocked}}.")

        signal.signal(signal.SIGUSR1, tell)
    """
    server = start_server(prelude=prelude, fresh=True)

    def modules():
        report.write_text("")
        server.process.send_signal(signal.SIGUSR1)
        return until(lambda: report.read_text().endswith(".") and report.read_text())

    with server.client() as client:
        buffer = client.create_buffer("b", capacity=10)
        buffer.add({"x": 1})
        assert (buffer.sample(1)["x"].tolist(), buffer.info().size) == ([1], 1)
    assert httpx.get(f"{server.url}/healthz").status_code == 200
    assert modules() == "False []."
    assert 'replayhub_items{buffer="b"} 1.0' in httpx.get(f"{server.url}/metrics").text
    assert modules() == "True []."


@pytest.mark.parametrize(
    ("value", "flags", "port"),
    [
        ("tcp://10.0.0.1:80", [], "8000"),
        ("udp://[fd00::1]:80", ["--port", "81"], "81"),
        ("82", [], "82"),
    ],
)
def test_the_address_of_a_kubernetes_service_is_not_taken_for_a_port(value, flags, port, tmp_path):
    code = f"""if True:
        import sys
        from replayhub_server.api import server

        server.serve = lambda settings, *_: print(settings.host, settings.port) or True
        sys.argv[1:] = {["serve", *flags]!r}
        import replayhub_server.__main__
    """
    links = {
        "REPLAYHUB_PORT": value,
        "REPLAYHUB_SERVICE_HOST": "10.0.0.1",
        "REPLAYHUB_SERVICE_PORT": "80",
        "REPLAYHUB_PORT_80_TCP": "tcp://10.0.0.1:80",
        "REPLAYHUB_PORT_80_TCP_PORT": "80",
    }
    output = tmp_path / "output"
    env = source_environment(**links)
    process = Forked(code, [], stdout=output, stderr=output, env=env, reimport=False)
    assert (process.wait(60), output.read_text()) == (0, f"127.0.0.1 {port}\n")

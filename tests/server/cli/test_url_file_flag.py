"""What the server does with its `--url-file`."""

import socket
from unittest.mock import Mock

import pytest

import replayhub
from harness import Server, until
from replayhub_server.api.url_file import host_for_others
from replayhub_server.service.settings import Settings


def refusal(folder, *flags):
    server = Server(folder, *flags)
    server.launch()
    assert server.process.wait(150) == 1
    assert "Traceback" not in server.log
    return server.log


def test_the_file_holds_the_url_and_no_token_while_the_server_serves(start_server, tmp_path):
    path = tmp_path / "new folder" / "url"
    prelude = f"import os; os.environ['REPLAYHUB_URL_FILE'] = {str(path)!r}"
    server = start_server("--token", "s3cret", prelude=prelude)
    assert path.read_text() == server.url + "\n"
    with pytest.raises(replayhub.AuthError):
        replayhub.Client(f"file:{path}").buffers()
    assert replayhub.Client(f"file:{path}", token="s3cret").buffers() == []
    assert server.stop() == 0
    assert not path.exists()


def test_a_crashed_servers_url_is_gone_before_the_next_one_loads(tmp_path):
    path = tmp_path / "url"
    path.write_text("http://127.0.0.1:1\n")
    prelude = (
        "import time, replayhub_server.service.hub as h; h.Hub.load = lambda _: time.sleep(99)"
    )
    server = Server(tmp_path, "--url-file", path, prelude=prelude)
    server.launch()
    try:
        until(lambda: not path.exists(), 150)
        assert server.process.poll() is None
    finally:
        server.kill()


def test_a_removed_file_comes_back_and_a_changed_one_stays(start_server, tmp_path):
    path = tmp_path / "url"
    prelude = "import replayhub_server.api.url_file as u; u._CHECK_SECONDS = 0.01"
    server = start_server("--url-file", path, prelude=prelude)
    path.unlink()
    until(path.exists)
    assert path.read_text() == server.url + "\n"
    path.write_text("http://elsewhere:1")
    assert server.stop() == 0
    assert path.read_text() == "http://elsewhere:1"


def test_a_link_is_written_through(tmp_path):
    link = tmp_path / "link"
    link.symlink_to("url")
    with replayhub.local(url_file=link) as client:
        assert (link.is_symlink(), (tmp_path / "url").read_text()) == (True, client.url + "\n")


def test_a_second_server_leaves_the_first_ones_file_alone(start_server, tmp_path):
    path = tmp_path / "url"
    first = start_server("--url-file", path)
    assert "is using the --url-file" in refusal(tmp_path / "second", "--url-file", path)
    same_data = ("--data-dir", first.data_dir, "--url-file", path)
    assert "is using the data folder" in refusal(tmp_path / "third", *same_data)
    assert path.read_text() == first.url + "\n"


def test_a_path_that_cannot_hold_the_url_stops_the_start(tmp_path):
    config = tmp_path / "buffers.toml"
    config.write_text("[buffers.b]\ncapacity = 1\n")
    for number, (path, message) in enumerate(
        [
            (config, "which is not a file with a url"),
            (tmp_path, "which is not a file with a url"),
            (config / "url", "cannot write the --url-file"),
            (tmp_path / ("x" * 300), "cannot write the --url-file"),
        ]
    ):
        assert message in refusal(tmp_path / str(number), "--url-file", path)
    assert config.read_text() == "[buffers.b]\ncapacity = 1\n"


@pytest.mark.parametrize(
    ("host", "bound", "tls", "resolved", "expected"),
    [
        ("0.0.0.0", "0.0.0.0", False, ["127.0.1.1", "192.0.2.7"], "192.0.2.7"),
        ("::", "::", False, ["fe80::1", "2001:db8::7"], "2001:db8::7"),
        ("0.0.0.0", "0.0.0.0", False, ["127.0.1.1"], "node7"),
        ("0.0.0.0", "0.0.0.0", False, socket.gaierror(), "node7"),
        ("0.0.0.0", "0.0.0.0", True, ["192.0.2.7"], "node7"),
        ("node7-ib", "192.0.2.9", False, ["192.0.2.7"], "192.0.2.9"),
        ("node7-ib", "192.0.2.9", True, ["192.0.2.7"], "node7-ib"),
    ],
)
def test_the_host_is_one_that_other_nodes_can_reach(
    monkeypatch, host, bound, tls, resolved, expected
):
    found = resolved if isinstance(resolved, OSError) else [((one, 0),) for one in resolved]
    monkeypatch.setattr(socket, "gethostname", lambda: "node7")
    monkeypatch.setattr(socket, "getaddrinfo", Mock(side_effect=[found]))
    settings = Settings(host=host, tls_cert=__file__ if tls else None)
    assert host_for_others(settings, Mock(getsockname=lambda: (bound, 1))) == expected

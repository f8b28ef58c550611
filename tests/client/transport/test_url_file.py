"""`file:` urls: their forms, the files behind them, and servers that move."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess

import numpy as np
import pytest

import replayhub
from harness import Server, command, contents, numbered, until
from programs import source_environment
from replayhub import Client, InvalidRequestError, ServerUnavailableError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "url"


def move(server, stop=Server.stop):
    """Restart it on another port."""
    stop(server)
    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        taken.bind(("127.0.0.1", server.port))
        server.port = 0
        server.start()


def test_every_form_of_a_path_gives_one_url(tmp_path, monkeypatch):
    folder = tmp_path / "my run é"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    path, uri = folder / "url", (folder / "url").as_uri()
    forms = ["file:url", "file:./url", "FILE:url", "file:~/url", f"file:{path}", "file:url\n", uri]
    forms += [f"file://{path}", uri.replace("file://", "file://localhost"), "file:url,"]
    assert {Client(form).url for form in forms} == {f"file:{path}"}
    assert Client("file:100%25").url == f"file:{folder}/100%25"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("file:", "has no path"),
        ("file://", "has no path"),
        ("file:a\0b", "has no path"),
        ("file://run/url", "names a host before its path"),
        ("/run/url", "or be 'file:' and the path"),
        ("file:/run/url,file:///run/url", "is given 2 times"),
    ],
)
def test_a_malformed_url_is_refused_at_once(url, message):
    with pytest.raises(InvalidRequestError, match=message):
        Client(url)


def test_a_comma_in_a_path_does_not_start_another_shard():
    client = Client("file:/lr=1,seed=2/url, file:/b,node:8000,https://c")
    urls = ["file:///lr%3D1%2Cseed%3D2/url", "file:/b", "http://node:8000", "https://c"]
    assert client.url.split(",") == urls
    assert pickle.loads(pickle.dumps(client)).url == client.url


def test_a_relative_path_outlasts_a_chdir_and_a_pickle(shared_server, path, monkeypatch):
    path.write_text(shared_server.url)
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("REPLAYHUB_URL", "file:url")
    with Client(timeout=5) as client:
        monkeypatch.chdir("/")
        buffer = client.create_buffer("by-file", capacity=4)
        buffer.extend(numbered(0, 3))
        assert contents(pickle.loads(pickle.dumps(buffer))) == [0, 1, 2]
        client.delete_buffer("by-file")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("{url}", "ascii"),
        ("{url}/\r\n", "utf-8-sig"),
        ("{url}\r\n", "utf-16"),
        ('\n \t"{url}" \n\n', "ascii"),
        ("# était: http://old:1\r{url}  # now\r", "cp1252"),
        ("127.0.0.1:{port}\n", "ascii"),
    ],
)
def test_a_file_that_a_person_wrote(shared_server, path, text, encoding):
    path.write_bytes(text.format(url=shared_server.url, port=shared_server.port).encode(encoding))
    with Client(f"file:{path}", timeout=5) as client:
        assert client.buffers() == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "there is no such file; `replayhub serve --url-file`"),
        (lambda path: path.write_text("# later\n"), "holds no url yet"),
        (os.mkfifo, "holds no url yet"),
        (os.mkdir, "cannot read the file: Is a directory"),
        (lambda path: path.write_text("s3cret\n"), "must hold only a server's url"),
        (lambda path: path.write_text("http://u:s3cret@127.0.0.1:1"), "no user or password"),
        (lambda path: path.write_text(f"file:{path}"), "must hold only a server's url"),
        (lambda path: path.write_bytes(bytes(range(256)) * 9999), "must hold only a server's url"),
        (lambda path: path.write_text("127.0.0.1:1\n127.0.0.1:2"), "holds 2 urls; give each shard"),
    ],
)
def test_a_file_that_leads_nowhere_is_named_and_not_quoted(path, make, message):
    make(path)
    with pytest.raises(ServerUnavailableError, match=message) as caught:
        Client(f"file:{path}", timeout=0).buffers()
    assert f"file:{path}" in str(caught.value)
    assert "s3cret" not in str(caught.value)


def test_a_stale_file_is_named_with_its_url_and_then_replaced(start_server, path, background):
    server = start_server("--url-file", path)
    server.kill()
    with pytest.raises(ServerUnavailableError, match=f"it names {server.url}: .*refused"):
        Client(f"file:{path}", timeout=0).buffers()
    with Client(f"file:{path}") as client:
        call = background(client.buffers)
        move(server)
        assert call.result(30) == []


def test_a_writer_keeps_its_items_while_the_file_is_wrong(server, start_proxy, path):
    proxy = start_proxy(server)
    path.write_text(proxy.url)
    with Client(f"file:{path}") as client:
        buffer = client.create_buffer("b", capacity=10)
        with buffer.writer() as writer:
            writer.add({"x": 0})
            writer.flush()
            path.write_text("http://:oops")
            proxy.hang_up()
            writer.add({"x": 1})
            with pytest.raises(replayhub.ReplayHubError, match="must hold only a server's url"):
                writer.flush(timeout=0.5)
            path.write_text(server.url)
        assert contents(buffer) == [0, 1]


def test_a_request_has_the_host_and_prefix_of_where_it_goes(path, background):
    with Client(f"file:{path}", token="s3cret") as client:
        call = background(client.buffers)
        for prefix in ("/one", "/two"):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                host = f"127.0.0.1:{listener.getsockname()[1]}"
                path.write_text(f"http://{host}{prefix}")
                listener.settimeout(30)
                with listener.accept()[0] as connection:
                    head = connection.recv(4096).decode()
                    assert head.startswith(f"GET {prefix}/v1/buffers HTTP/1.1\r\nhost: {host}\r\n")
                    assert "Bearer s3cret" in head
                    if prefix == "/two":
                        connection.sendall(b"HTTP/1.1 401 No\r\ncontent-length: 0\r\n\r\n")
        assert isinstance(call.exception(30), replayhub.ReplayHubError)


@pytest.mark.parametrize(
    ("stop", "durability"), [(Server.stop, "snapshot"), (Server.kill, "journal")]
)
def test_a_request_whose_reply_was_lost_in_a_move_takes_effect_once(
    start_server, start_proxy, path, stop, durability
):
    server = start_server("--url-file", path)
    client = Client(f"file:{path}")
    queue = client.create_buffer("q", kind="queue", capacity=10, durability=durability)
    client.close()
    for request, call in [
        (b"/store", lambda: queue.extend(numbered(0, 4))),
        (b"/sample", lambda: queue.sample(3)),
    ]:
        proxy = start_proxy(server)
        path.write_text(proxy.url)
        proxy.drop(request, then=lambda: move(server, stop))
        result = call()
        assert proxy.faults == 1
        client.close()
    assert (result["x"].tolist(), contents(queue)) == ([0, 1, 2], [3])


def test_a_server_that_hangs_is_left_for_the_one_that_the_file_names(start_server, path):
    old, new = start_server(), start_server()
    new.client().create_buffer("new", capacity=1)
    path.write_text(old.url)
    with Client(f"file:{path}", timeout=4) as client:
        assert client.buffers() == []
        old.process.send_signal(signal.SIGSTOP)
        path.write_text(new.url)
        assert [info.name for info in client.buffers()] == ["new"]


def test_an_async_client_waits_for_the_file_and_follows_it(start_server, path):
    async def main():
        async with replayhub.AsyncClient(f"file:{path}") as client:
            creating = asyncio.create_task(client.create_buffer("b", capacity=10))
            server = await asyncio.to_thread(start_server, "--url-file", path)
            buffer = await creating
            sampling = asyncio.create_task(buffer.sample(1))
            await asyncio.to_thread(move, server)
            await buffer.add({"x": 7})
            return (await sampling)["x"].tolist()

    assert asyncio.run(main()) == [7]


def test_shards_are_followed_and_one_that_is_down_is_known_by_its_file(start_server, tmp_path):
    paths = [tmp_path / f"{n}.url" for n in range(2)]
    servers = [start_server("--url-file", path) for path in paths]
    urls = [f"file:{path}" for path in paths]
    with Client(urls) as client:
        buffer = client.create_buffer("b", capacity=100)
        buffer.extend(numbered(0, 100))
        with buffer.batches(64) as batches:
            next(batches)
            move(servers[0])
            servers[1].stop()
            with Client(",".join(reversed(urls))) as other:
                assert len(other.buffer("b")) == 50
            move(servers[1])
            until(lambda: len(np.unique(next(batches)["x"] // 50)) == 2 and len(buffer) == 100)
        assert sorted(contents(buffer)) == list(range(100))


def test_the_commands_take_a_file(start_server, path):
    server = start_server("--url-file", path)
    server.client().create_buffer("found", capacity=1)
    options = {"cwd": path.parent, "env": source_environment(), "capture_output": True}
    assert b"found" in subprocess.run(command("ls", "--url", "file:url"), **options).stdout

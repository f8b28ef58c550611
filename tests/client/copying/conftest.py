import contextlib

import pytest

import replayhub
from copies import use_small_pages


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    use_small_pages(monkeypatch)


@pytest.fixture
def on(shared_server, shared_shards):
    """Gives a client of so many servers. Those of one and of three share none."""
    urls = {1: [shared_server.url], 2: [shared_server.url, shared_shards[0].url]}
    urls[3] = [server.url for server in shared_shards]
    clients = {count: replayhub.Client(own, timeout=20) for count, own in urls.items()}
    yield clients.get
    for client in clients.values():
        client.close()
    for url in (*urls[1], *urls[3]):
        with contextlib.closing(replayhub.Client(url)) as client:
            for info in client.buffers():
                client.delete_buffer(info.name)

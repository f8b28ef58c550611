import pytest

import replayhub


@pytest.fixture
def client(shared_shards):
    with replayhub.Client([server.url for server in shared_shards], timeout=20) as client:
        yield client
        for info in client.buffers():
            client.delete_buffer(info.name)


@pytest.fixture
def servers(start_server):
    """Three of the test's own, to kill."""
    return [start_server() for _ in range(3)]

"""Uses a queue on a server that has tokens, with calls that would show if they ran twice."""

import sys

import pytest

import replayhub


def main(url, token, read_token):
    with replayhub.Client(url, token=token, timeout=20) as client:
        queue = client.create_buffer("queue", kind="queue", capacity=20)
        ids = queue.extend({"x": [0, 1, 2]})
        with queue.writer() as writer:
            writer.extend({"x": [3, 4, 5]})
        queue.update_priorities(ids, [1, 2, 3])
        assert (len(queue), queue.info().priority_updates) == (6, 3)
        assert queue.sample(2)["x"].tolist() == [0, 1]
        with queue.batches(2) as batches:
            assert next(batches)["x"].tolist() == [2, 3]

    with replayhub.Client(url, token=read_token) as client:
        assert client.buffer("queue").info().size == 2
        with pytest.raises(replayhub.AuthError):
            client.buffer("queue").clear()
    with replayhub.Client(url) as client, pytest.raises(replayhub.AuthError, match="token"):
        client.buffers()


if __name__ == "__main__":
    main(*sys.argv[1:])

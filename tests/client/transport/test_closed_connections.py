"""Connections that a real server's side has closed, and the replies that it keeps for retries."""

import pytest

import replayhub
from harness import numbered
from replayhub.protocol import commands, messages


@pytest.mark.parametrize("kind", ["queue", "prioritized"])
def test_an_iterator_goes_on_after_its_idle_connections_were_closed(
    make, shared_server, start_proxy, caplog, kind
):
    buffer, proxy, rows = make(kind), start_proxy(shared_server), []
    buffer.extend(numbered(0, 100))
    client = replayhub.Client(proxy.url, timeout=0)
    with client, client.buffer(buffer.name).batches(2, prefetch=2) as batches:
        for _, batch in zip(range(10), batches, strict=False):
            rows += batch["x"].tolist()
            batches.update_priorities(batch.ids[:1], [2])
            proxy.hang_up()
    info = buffer.info()
    assert (info.priority_updates + info.stale_updates, caplog.messages) == (10, [])
    assert kind != "queue" or rows == list(range(20))


@pytest.mark.parametrize("closed", ["client", "iterator"])
def test_closing_frees_the_batch_that_the_server_kept(server, closed):
    with server.client() as client:
        queue = client.create_buffer("q", kind="queue", capacity=100_000)
        queue.extend(numbered(0, 100_000))
        batches = queue.batches(100_000)
        next(batches)
        (channel,) = client._backend._transport._idle
        request = queue._backend._endpoint.request(commands.SAMPLE, messages.Sample(100_000), 0)

        def retry():
            channel.renew(request)
            channel.reply = None
            return channel.finish()

        assert len(retry()) > 800_000
        (client if closed == "client" else batches).close()
        with pytest.raises(replayhub.ConflictError, match="no longer kept"):
            retry()

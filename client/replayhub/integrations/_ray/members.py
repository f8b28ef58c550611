"""Tells the buffers of one launch where their shards are now. Doing it again changes nothing."""

import functools
from collections.abc import Collection

from ... import Buffer, Client
from ..._backends.sharded.backend import ShardedBackend
from ..._backends.sharded.state.replacing import announce_moves
from ..._lifecycle import run_each
from ..._transport.requests import list_request


def update_buffers(
    urls: list[str], token: str, timeout: float, restarted: Collection[str] = ()
) -> None:
    """A shard that is at one of `urls` with its data has moved there.

    One whose server is none of them is replaced, by one of the `restarted` that lacks the buffer.
    """
    with Client(urls, token=token, timeout=timeout) as client:
        backend = client._backend
        assert isinstance(backend, ShardedBackend)
        # Each of these must answer, or an empty shard could take the place of one that has moved.
        for url in restarted:
            backend.server_list.at(url).transport.call(list_request())

        def update(name: str) -> None:
            shard_map = backend.shard_map(name)
            announce_moves(shard_map)
            in_use = {shard.server.url for shard in shard_map.shards if not shard.server.lacking}
            spare = [url for url in restarted if url not in in_use]
            gone = [
                server.url
                for server in shard_map.servers
                if server.url not in urls or (server.lacking and server.url in restarted)
            ]
            # Always in this order, so that a repeat finishes the replacements that were begun.
            for old, new in zip(gone, spare, strict=False):
                Buffer(client, name).replace_shard(old, new)

        run_each(functools.partial(update, name) for name in backend.sharded_names())

"""Spread buffers over a Ray cluster. Install Ray on every node with `pip install '.[ray]'`.

```python
with launch(shards=4, max_memory="1GiB", data_dir="~/replay") as client:
    buffer = client.create_buffer("replay", capacity=100_000, exist_ok=True)
```
"""

import os
import secrets

import ray

from .. import Client
from .._backends.sharded.backend import ShardedBackend
from ..protocol.errors import InvalidRequestError, ReplayHubError, show
from ..protocol.interrupts import is_interrupt
from ..protocol.limits import MAX_SHARDS, check_count, check_seconds, check_token
from ._ray import cluster
from ._ray.fleet import Fleet
from ._ray.nodes import check_folders, deal, to_bytes

__all__ = ["launch"]


def launch(
    *,
    shards: int,
    max_memory: int | str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    token: str | None = None,
    timeout: float = 60,
) -> Client:
    """Start servers on a Ray cluster's nodes, as the shards of one client.

    The shards are spread evenly over the live nodes that have CPUs. A shard that dies is restarted
    with the same node, port and folder. If its node dies, it starts on another, and clients follow.
    It keeps its items if that node sees its folder, and is otherwise replaced by an empty shard, as
    with `replayhub.Buffer.replace_shard`. That needs two or more shards. A busy shard uses one
    core, but reserves none in Ray. If Ray is not initialized, this calls `ray.init()`.

    The shards stop when you close the client, when its `with` block ends, or when this process
    exits. If a shard then fails to save into `data_dir`, closing raises `replayhub.StorageError`.

    Args:
        shards: The number of servers, from 1 to 1024.
        max_memory: The memory limit of each shard, in bytes or as a size such as "16GiB". Each
            shard reserves this much of its node's memory in Ray. Defaults to the largest limit with
            which no node gives more than half of its Ray memory to shards.
        data_dir: Where the shards save their buffers, each in a subfolder on its own node. To
            continue with saved buffers, launch with the same `data_dir` and `shards`. Defaults to
            temporary folders, which closing the client deletes.
        token: The token that the shards require. Defaults to the environment variable
            `REPLAYHUB_TOKEN`, or else a random token.
        timeout: The client's timeout in seconds. Defaults to `60`. It also limits how long to wait
            for Ray to find room for a shard, and for another server to release a shard's folder. It
            does not limit the time that shards take to load their buffers.

    Returns:
        A `replayhub.Client` for the shards. You can pass it or its buffers to any Ray task or
        actor, and the token goes with it. Closing such a copy does not stop the shards. Close each
        writer before its actor ends, because Ray gives it no time to flush.

    Raises:
        InvalidRequestError: An argument has a wrong value.
        MemoryLimitError: A shard with `max_memory` fits on no node.
        ConflictError: The buffers in `data_dir` were saved with another number of shards or by an
            unsharded server, a shard's folder is missing, or two nodes have different copies of it.
        WaitTimeoutError: Ray did not start a shard within `timeout`.
        StorageError: A shard's server could not use its folder.
        ServerUnavailableError: A shard's server did not start, or its node died or does not have
            ReplayHub installed.
    """
    count = check_count(shards, "shards", 1, MAX_SHARDS)
    seconds = check_seconds(timeout)
    memory = None if max_memory is None else to_bytes(max_memory)
    folder = None if data_dir is None else _absolute(data_dir)
    token = check_token(token or os.environ.get("REPLAYHUB_TOKEN") or secrets.token_hex(24))
    if not ray.is_initialized():
        ray.init()

    names = [f"shard-{number}-of-{count}" for number in range(count)]
    nodes = cluster.working_nodes()
    if folder is not None:
        cluster.find_folders(nodes, folder, seconds)
        check_folders(names, nodes, folder)
    homes, memory = deal(names, nodes, memory)

    fleet = Fleet(folder, token, memory, seconds)
    try:
        fleet.start(dict(zip(names, homes, strict=True)))
    except BaseException:
        try:
            fleet.stop()
        except ReplayHubError as error:
            if is_interrupt(error):
                raise
        raise
    # The token is given outright, so that it travels in pickles: Ray's workers lack our variables.
    client = Client(fleet.urls, token=token, timeout=timeout)
    client._context.owned_servers = fleet
    # The clients of a single server would have no other to tell them of its new url.
    if isinstance(client._backend, ShardedBackend):
        fleet.watch(client._backend.server_list)
    return client


def _absolute(data_dir: object) -> str:
    path = os.fspath(data_dir) if isinstance(data_dir, os.PathLike) else data_dir
    if not isinstance(path, str) or not path:
        raise InvalidRequestError(f"data_dir is {show(data_dir)}, but must be a path, or None")
    return os.path.abspath(os.path.expanduser(path))

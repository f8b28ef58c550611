"""Spread buffers over a Ray cluster. Install Ray on every node with `pip install '.[ray]'`.

```python
with launch(shards=4, max_memory="1GiB", data_dir="~/replay") as client:
    buffer = client.create_buffer("replay", capacity=100_000, exist_ok=True)
```
"""

import atexit
import contextlib
import logging
import math
import os
import secrets
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import Client
from .._lifecycle import Flushable, after_flush, flushables_of
from .._transport.retry import FIRST_NOTICE_SECONDS, NOTICE_SECONDS
from ..protocol.errors import (
    InvalidRequestError,
    ReplayHubError,
    ServerUnavailableError,
    StorageError,
    WaitTimeoutError,
    show,
    show_bytes,
)
from ..protocol.interrupts import is_interrupt, unless_interrupt
from ..protocol.limits import MAX_SHARDS, check_count, check_seconds, check_token
from ._ray_nodes import Node, check_folders, deal, to_bytes
from ._ray_shard import ShardActor, folders_in

__all__ = ["launch"]

log = logging.getLogger("replayhub")

# How long stopping waits for an actor that Ray has yet to restart.
_RESTART_SECONDS = 30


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
    with the same node, port and folder. A busy shard uses one core, but reserves none in Ray. If
    Ray is not initialized, this calls `ray.init()`.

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
    nodes = _nodes()
    if folder is not None:
        _find_folders(nodes, folder, seconds)
        check_folders(names, nodes, folder)
    homes, memory = deal(names, nodes, memory)

    fleet = _Fleet(saves=folder is not None)
    try:
        for name, node in zip(names, homes, strict=True):
            fleet.add(name, node, folder, token, memory)
        fleet.await_start(seconds, memory)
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
    return client


class _Fleet:
    """The actors of one launch."""

    def __init__(self, *, saves: bool) -> None:
        self.urls: list[str] = []
        self._saves = saves
        self._owner, self._session = os.getpid(), _session()
        self._stopped = False
        # By a label for messages.
        self._actors: dict[str, Any] = {}
        self._placed: list[str] = []
        # Hooks run last to first, so Ray is still connected during this one.
        atexit.register(self._at_exit)

    def add(self, name: str, node: Node, data_dir: str | None, token: str, memory: int) -> None:
        actor: Any = ray.remote(ShardActor)
        self._actors[f"{name} on {node}"] = actor.options(
            # Holding a CPU would leave a small machine none for the user's tasks, which then hang.
            num_cpus=0,
            memory=memory,
            scheduling_strategy=_pinned(node),
            max_restarts=-1,
            max_task_retries=-1,
            # `stop` must get through while `url` waits.
            max_concurrency=2,
        ).remote(name, data_dir, token, memory)

    def await_start(self, seconds: float, memory: int) -> None:
        self._placed = self._responsive(list(self._actors), seconds)
        for label in self._actors:
            if label not in self._placed:
                raise WaitTimeoutError(
                    f"Ray did not start {label} within {seconds:g} s. That takes a few seconds, "
                    f"and needs {show_bytes(memory)} of the node's memory, which other actors or "
                    "tasks may hold (see `ray status`); raise timeout, or lower max_memory"
                )
        calls = {label: actor.url.remote(seconds) for label, actor in self._actors.items()}
        for label, call in calls.items():
            with _blaming(f"{label} did not start"):
                self.urls.append(ray.get(call))

    def _responsive(self, labels: list[str], seconds: float) -> list[str]:
        """An actor that has no room waits without failing. One that is dead answers at once."""
        calls = {self._actors[label].placed.remote(): label for label in labels}
        answered = _finished(list(calls), seconds)
        return [label for call, label in calls.items() if call in answered]

    def why_gone(self) -> str | None:
        return "the shards were stopped by close()" if self._stopped else None

    def dependents(self) -> list[Flushable]:
        urls = self.urls if os.getpid() == self._owner else []
        return [flushable for url in urls for flushable in flushables_of(url)]

    def _at_exit(self) -> None:
        if os.getpid() == self._owner:
            after_flush(self.stop)

    def stop(self) -> None:
        # A forked child shares the shards, but does not own them.
        if os.getpid() != self._owner or self._stopped:
            return
        self._stopped = True
        atexit.unregister(self._at_exit)
        # After ray.shutdown() the servers stop by themselves, and a call would start Ray again.
        if _session() != self._session:
            return
        try:
            failures = self._stop_servers()
        finally:
            for actor in self._actors.values():
                ray.kill(actor)
        if failures and self._saves:
            raise StorageError(f"not every shard could save as it stopped: {'; '.join(failures)}")

    def _stop_servers(self) -> list[str]:
        present = self._responsive(self._placed, _RESTART_SECONDS)
        failures = [
            f"{label}: Ray has not restarted it" for label in self._placed if label not in present
        ]
        calls = {label: self._actors[label].stop.remote() for label in present}
        for label, call in calls.items():
            pause = FIRST_NOTICE_SECONDS
            while not _finished([call], pause):
                log.warning("waiting: %s has yet to save and stop", label)
                pause = NOTICE_SECONDS
            try:
                with _blaming(label):
                    ray.get(call)
            except unless_interrupt(ReplayHubError) as error:
                failures.append(str(error))
        return failures


def _absolute(data_dir: object) -> str:
    path = os.fspath(data_dir) if isinstance(data_dir, os.PathLike) else data_dir
    if not isinstance(path, str) or not path:
        raise InvalidRequestError(f"data_dir is {show(data_dir)}, but must be a path, or None")
    return os.path.abspath(os.path.expanduser(path))


def _session() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _nodes() -> list[Node]:
    alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    # Having no CPUs is how a head node asks to be left alone.
    working = [node for node in alive if node["Resources"].get("CPU")] or alive
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], int(node["Resources"].get("memory", 0)))
        for node in working
    ]


def _find_folders(nodes: list[Node], data_dir: str, seconds: float) -> None:
    task = ray.remote(folders_in)
    calls = [
        task.options(num_cpus=0, scheduling_strategy=_pinned(n)).remote(data_dir) for n in nodes
    ]
    answered = _finished(calls, seconds)
    for node, call in zip(nodes, calls, strict=True):
        if call not in answered:
            raise WaitTimeoutError(
                f"{node} did not list {data_dir} within {seconds:g} s: "
                "look at it in `ray status`, or raise timeout"
            )
        with _blaming(f"{node} cannot use {data_dir}"):
            node.folders = ray.get(call)


def _pinned(node: Node) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def _finished(calls: list[Any], seconds: float) -> set[Any]:
    if not calls:
        return set()
    timeout = None if seconds == math.inf else seconds
    return set(ray.wait(calls, num_returns=len(calls), timeout=timeout)[0])


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """Ray's errors as ours, saying where they came from."""
    try:
        yield
    except unless_interrupt(RayError) as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, ReplayHubError):
            raise type(error.cause)(f"{subject}: {error.cause}") from None
        raise ServerUnavailableError(
            f"{subject}; its node must be alive, and have ReplayHub installed. Ray says: {error}"
        ) from error

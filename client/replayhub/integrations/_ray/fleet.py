"""The actors of one launch: starting them, starting them again if a node dies, and stopping."""

import atexit
import logging
import os
import threading
from collections import Counter
from dataclasses import dataclass
from typing import Any

import ray

from ..._backends.sharded.servers import ServerList
from ..._lifecycle import Flushable, after_flush, flushables_of
from ..._transport.retry import FIRST_NOTICE_SECONDS, NOTICE_SECONDS
from ...protocol.errors import (
    MemoryLimitError,
    ReplayHubError,
    StorageError,
    WaitTimeoutError,
    show_bytes,
)
from ...protocol.interrupts import unless_interrupt
from . import cluster
from .members import update_buffers
from .nodes import Node, new_home, sees_folder
from .shard import ShardActor

log = logging.getLogger("replayhub")

# How long stopping waits for an actor that Ray has yet to restart.
_RESTART_SECONDS = 30
_WATCH_SECONDS = 1.0
# How long stopping waits for the watcher, which could otherwise call Ray while that shuts down.
_WATCHER_END_SECONDS = 5.0


@dataclass(eq=False)
class _Actor:
    name: str
    node: Node
    handle: Any
    # Whether Ray has found room for it.
    placed: bool = False
    url: str = ""

    def __str__(self) -> str:
        return f"{self.name} on {self.node}"


class Fleet:
    def __init__(self, data_dir: str | None, token: str, memory: int, timeout: float) -> None:
        self._data_dir, self._token, self._memory, self._timeout = data_dir, token, memory, timeout
        self._owner, self._session = os.getpid(), cluster.current_session()
        self._stopping, self._adding = threading.Event(), threading.Lock()
        # By name, and those that are starting in place of one whose node has died.
        self._actors: dict[str, _Actor] = {}
        self._starting: list[_Actor] = []
        self._former_urls: list[str] = []
        self._watcher: threading.Thread | None = None
        # Hooks run last to first, so Ray is still connected during this one.
        atexit.register(self._at_exit)

    @property
    def urls(self) -> list[str]:
        return [actor.url for actor in self._actors.copy().values()]

    def start(self, homes: dict[str, Node]) -> None:
        for name, node in homes.items():
            self._actors[name] = self._create(name, node)
        self._await_start(list(self._actors.values()))
        if self._data_dir is not None and len(homes) > 1:
            try:
                update_buffers(self.urls, self._token, self._timeout)
            except unless_interrupt(ReplayHubError) as error:
                log.warning("%s", error)

    def _create(self, name: str, node: Node) -> _Actor:
        actor: Any = ray.remote(ShardActor)
        handle = actor.options(
            # Holding a CPU would leave a small machine none for the user's tasks, which then hang.
            num_cpus=0,
            memory=self._memory,
            scheduling_strategy=cluster.pinned(node),
            max_restarts=-1,
            max_task_retries=-1,
            # `stop` must get through while `url` waits.
            max_concurrency=2,
        ).remote(name, self._data_dir, self._token, self._memory)
        return _Actor(name, node, handle)

    def _await_start(self, actors: list[_Actor]) -> None:
        seconds = self._timeout
        for actor in _responsive(actors, seconds):
            actor.placed = True
        for actor in actors:
            if not actor.placed:
                raise WaitTimeoutError(
                    f"Ray did not start {actor} within {seconds:g} s. That takes a few seconds, "
                    f"and needs {show_bytes(self._memory)} of the node's memory, which other "
                    "actors or tasks may hold (see `ray status`); raise timeout, or lower "
                    "max_memory"
                )
        calls = {actor: actor.handle.url.remote(seconds) for actor in actors}
        for actor, call in calls.items():
            with cluster.blaming(f"{actor} did not start"):
                actor.url = ray.get(call)

    def watch(self, servers: ServerList) -> None:
        """From now on, start the shards of a dead node on others. `servers` is the owner's list."""
        self._watcher = threading.Thread(
            target=self._watch, args=[servers], name="replayhub nodes", daemon=True
        )
        self._watcher.start()

    def _watch(self, servers: ServerList) -> None:
        # The names of the shards whose new urls the buffers have yet to be told.
        untold: set[str] = set()
        logged: set[str] = set()
        while not self._stopping.wait(_WATCH_SECONDS) and ray.is_initialized():
            try:
                alive = {node["NodeID"] for node in cluster.live_nodes()}
                dead = [actor for actor in self._actors.values() if actor.node.id not in alive]
                if dead and cluster.current_session() != self._session:
                    return
                try:
                    for actor in dead:
                        self._restart(actor, servers)
                        untold.add(actor.name)
                finally:
                    if untold and not self._stopping.is_set():
                        urls = [self._actors[name].url for name in sorted(untold)]
                        update_buffers(self.urls, self._token, self._timeout, urls)
                        untold.clear()
                logged.clear()
            except Exception as error:  # Whatever it was, the shards must not stay lost for it.
                if (
                    str(error) not in logged
                    and not self._stopping.is_set()
                    and ray.is_initialized()
                ):
                    logged.add(str(error))
                    log.warning("a dead node's shard is not back yet; trying again: %s", error)

    def _restart(self, old: _Actor, servers: ServerList) -> None:
        nodes = cluster.working_nodes()
        if self._data_dir is not None:
            cluster.find_folders(nodes, self._data_dir, self._timeout)
        load = Counter(actor.node.id for actor in self._actors.values())
        if (node := new_home(old.name, old.url, nodes, load, self._memory)) is None:
            raise MemoryLimitError(
                f"no node can take {old.name}, which needs {show_bytes(self._memory)} of its "
                "memory in Ray and no outdated copy of its folder: add a node"
            )
        with self._adding:
            if self._stopping.is_set():
                return
            self._starting = [new := self._create(old.name, node)]
        try:
            self._await_start([new])
        except BaseException:
            if not self._stopping.is_set():
                self._starting = []
                ray.kill(new.handle)
            raise
        with self._adding:
            self._actors[old.name], self._starting = new, []
        self._former_urls.append(old.url)
        ray.kill(old.handle)
        if moved := sees_folder(node, old.name, old.url):
            servers.move(servers.at(old.url), new.url)
        else:
            servers.succeed(servers.at(old.url), servers.at(new.url))
        log.warning(
            "the node of %s has died; the shard is now on %s, at %s, %s",
            *(old, node, new.url, "with its folder" if moved else "without its items"),
        )

    def why_gone(self) -> str | None:
        return "the shards were stopped by close()" if self._stopping.is_set() else None

    def dependents(self) -> list[Flushable]:
        urls = [*self.urls, *self._former_urls] if os.getpid() == self._owner else []
        return [flushable for url in urls for flushable in flushables_of(url)]

    def _at_exit(self) -> None:
        if os.getpid() == self._owner:
            after_flush(self.stop)

    def stop(self) -> None:
        # A forked child shares the shards, but does not own them.
        if os.getpid() != self._owner or self._stopping.is_set():
            return
        with self._adding:
            self._stopping.set()
            actors = [*self._actors.values(), *self._starting]
        atexit.unregister(self._at_exit)
        # After ray.shutdown() the servers stop by themselves, and a call would start Ray again.
        if cluster.current_session() != self._session:
            return
        try:
            failures = _stop_servers([actor for actor in actors if actor.placed])
        finally:
            for actor in actors:
                ray.kill(actor.handle)
        if self._watcher is not None:
            self._watcher.join(_WATCHER_END_SECONDS)
        if failures and self._data_dir is not None:
            raise StorageError(f"not every shard could save as it stopped: {'; '.join(failures)}")


def _responsive(actors: list[_Actor], seconds: float) -> list[_Actor]:
    """An actor that has no room waits without failing. One that is dead answers at once."""
    calls = {actor.handle.placed.remote(): actor for actor in actors}
    answered = cluster.finished(list(calls), seconds)
    return [actor for call, actor in calls.items() if call in answered]


def _stop_servers(actors: list[_Actor]) -> list[str]:
    present = _responsive(actors, _RESTART_SECONDS)
    failures = [f"{actor}: Ray has not restarted it" for actor in actors if actor not in present]
    calls = {actor: actor.handle.stop.remote() for actor in present}
    for actor, call in calls.items():
        pause = FIRST_NOTICE_SECONDS
        while not cluster.finished([call], pause):
            log.warning("waiting: %s has yet to save and stop", actor)
            pause = NOTICE_SECONDS
        try:
            with cluster.blaming(str(actor)):
                ray.get(call)
        except unless_interrupt(ReplayHubError) as error:
            failures.append(str(error))
    return failures

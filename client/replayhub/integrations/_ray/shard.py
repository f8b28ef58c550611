"""What runs on a Ray node: the actor that keeps one shard's server."""

import contextlib
import logging
import shutil
import sys
import tempfile
import threading
import warnings
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import ray

from ..._local import PrivateServer
from ...protocol.errors import (
    CannotListenError,
    ConflictError,
    FolderInUseError,
    ReplayHubError,
    StorageError,
)

log = logging.getLogger("replayhub")

_URL_FILE = "url"
_RETRY_SECONDS = 1.0
# Ray kills the children of an actor that it ends. A grandchild sees the actor go, and saves first.
_GO_BETWEEN = (
    *(sys.executable, "-I", "-S", "-c"),
    "import subprocess, sys; n = subprocess.call(sys.argv[1:]); sys.exit(n if n >= 0 else 128 - n)",
)


@dataclass(frozen=True)
class Folder:
    """A shard's folder, as an earlier launch left it."""

    host: str | None
    has_buffers: bool
    url: str = ""


def folders_in(data_dir: str) -> dict[str, Folder]:
    if any(Path(data_dir).glob("buffers/*")):
        raise ConflictError(
            "it holds the buffers of a single server, which shards would not load: "
            "pass another data_dir"
        )
    urls = {path: _last_url(path) for path in Path(data_dir).glob("shard-*-of-*")}
    return {
        path.name: Folder(urlsplit(url).hostname, any(path.glob("buffers/*")), url)
        for path, url in urls.items()
    }


def _last_url(folder: Path) -> str:
    try:
        return (folder / _URL_FILE).read_text()
    except OSError:
        return ""


class ShardActor:
    """Ray restarts an actor by running its constructor again, with the same arguments.

    The server starts in a thread, since Ray gives up on an actor whose constructor raises.
    """

    def __init__(self, name: str, data_dir: str | None, token: str, max_memory: int) -> None:
        context = ray.get_runtime_context()
        # Ray calls a deprecated property of its own here.
        with warnings.catch_warnings(action="ignore"):
            self._restarted: bool = context.was_current_actor_reconstructed
        self._temporary = data_dir is None
        if data_dir is None:
            self._folder = Path(tempfile.gettempdir(), f"replayhub-{context.get_actor_id()}")
        else:
            self._folder = Path(data_dir, name)
        self._name = name
        self._settings = {
            "host": ray.util.get_node_ip_address(),  # type: ignore[no-untyped-call]
            "data_dir": str(self._folder),
            "token": token,
            "max_memory": max_memory,
        }
        self._server: Future[PrivateServer] = Future()
        self._stopping, self._timed_out = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        threading.Thread(target=self._keep, daemon=True).start()

    def placed(self) -> None:
        """Returns once Ray has found room for the actor."""

    def url(self, timeout: float) -> str:
        """Loading may take any time. `timeout` is for another server to leave the folder."""
        with contextlib.suppress(TimeoutError):
            return self._server.result(min(timeout, threading.TIMEOUT_MAX)).url
        self._timed_out.set()
        return self._server.result().url

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
        if self._temporary:
            # A last snapshot would only be deleted.
            if self._server.exception() is None:
                self._server.result().process.kill()
                self._server.result().process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        server = self._server.result()
        with contextlib.suppress(StorageError):
            server.stop()
        if status := server.process.wait():
            raise StorageError(f"its server exited with status {status}; Ray's log of it says why")

    def _keep(self) -> None:
        """Restarts the server itself. An actor that exited could lose its memory to other work."""
        while True:
            try:
                server = self._start()
            except Exception as error:
                self._server.set_exception(error)
                return
            self._server.set_result(server)
            status = server.process.wait()
            with self._lock:
                if self._stopping.is_set():
                    return
                self._server, self._restarted = Future(), True
            log.error("%s at %s exited with status %d; restarting", self._name, server.url, status)
            with contextlib.suppress(StorageError):
                server.stop()

    def _start(self) -> PrivateServer:
        last_url, reported = _last_url(self._folder), ""
        port = urlsplit(last_url).port or 0
        while True:
            try:
                return self._listen(port)
            except ReplayHubError as error:
                if self._stopping.is_set():
                    raise
                if self._restarted and last_url:
                    # Clients know this port only, and nobody is there to catch an error.
                    pass
                elif port and isinstance(error, CannotListenError):
                    log.warning("%s cannot have its last url, %s, again", self._name, last_url)
                    port = 0
                    continue
                elif not isinstance(error, FolderInUseError) or self._timed_out.is_set():
                    raise
                if str(error) != reported:
                    reported = str(error)
                    log.warning("%s cannot start yet, and keeps trying: %s", self._name, error)
            self._stopping.wait(_RETRY_SECONDS)

    def _listen(self, port: int) -> PrivateServer:
        try:
            if self._temporary:
                self._folder.mkdir(mode=0o700, exist_ok=True)
            through = () if self._temporary else _GO_BETWEEN
            server = PrivateServer({**self._settings, "port": port}, through)
        except OSError as error:
            raise StorageError(f"cannot start a server in {self._folder}: {error}") from None
        if server.url != _last_url(self._folder):
            try:
                partial = self._folder / f"{_URL_FILE}.new"
                partial.write_text(server.url)
                partial.replace(self._folder / _URL_FILE)
            except OSError as error:
                server.stop()
                raise StorageError(f"cannot note the url in {self._folder}: {error}") from None
        return server

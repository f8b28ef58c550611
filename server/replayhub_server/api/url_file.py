"""`serve --url-file`: a file that holds the server's url for as long as it serves."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from replayhub.protocol.errors import InvalidRequestError, StorageError

from ..persistence import disk
from ..service.settings import Settings

log = logging.getLogger("replayhub")

# Clusters purge old files from their scratch space, and a run may outlast that.
_CHECK_SECONDS = 5.0
_MOST_BYTES = 4096


class UrlFile:
    def __init__(self, path: Path) -> None:
        """Claim the file, and remove the url of a server that crashed."""
        self._path = path = Path(os.path.realpath(os.path.expanduser(path)))
        self._doing = f"write the --url-file {path}"
        with disk.storage_errors(self._doing):
            if path.exists() and not (path.is_file() and _may_replace(self._read())):
                raise InvalidRequestError(
                    f"--url-file would replace {path}, which is not a file with a url: "
                    "choose another path"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            # With two servers on one file, a client's connections would lead to both.
            in_use = StorageError(
                f"another ReplayHub server is using the --url-file {path}: stop it, or give "
                "each server a file of its own"
            )
            self._lock = disk.lock(path.with_name(f".{path.name}.lock"), in_use)
            # Also shows that the folder is writable, before a long load.
            disk.partial(path).touch()
            disk.partial(path).unlink()
            path.unlink(missing_ok=True)

    @contextlib.asynccontextmanager
    async def holding(self, url: str) -> AsyncIterator[None]:
        line, ended = f"{url}\n".encode(), asyncio.Event()
        with disk.storage_errors(self._doing):
            disk.write_atomically(self._path, line)
        log.info("wrote %s to %s", url, self._path)

        async def keep() -> None:
            while not ended.is_set():
                try:
                    await asyncio.wait_for(ended.wait(), _CHECK_SECONDS)
                except TimeoutError:
                    await asyncio.to_thread(self._restore, line)

        keeping = asyncio.create_task(keep())
        try:
            yield
        finally:
            ended.set()
            await keeping
            # Someone may have pointed the clients elsewhere.
            with contextlib.suppress(OSError):
                if self._read() == line:
                    self._path.unlink()

    def _restore(self, line: bytes) -> None:
        with contextlib.suppress(OSError):
            if not self._path.exists():
                disk.write_atomically(self._path, line)
                log.warning("%s was removed, and is written again", self._path)

    def _read(self) -> bytes:
        with self._path.open("rb") as file:
            return file.read(_MOST_BYTES)


def _may_replace(data: bytes) -> bool:
    words = data.decode("utf-8-sig", "replace").split()
    return not words or (len(words) == 1 and words[0].startswith(("http://", "https://")))


def host_for_others(settings: Settings, bound: socket.socket) -> str:
    """How other machines reach the server. A certificate holds a name, so with TLS it is one."""
    address: str = bound.getsockname()[0]
    if not ipaddress.ip_address(address).is_unspecified:
        return settings.host if settings.tls_cert else address
    name = socket.gethostname()
    if not settings.tls_cert:
        # In a container, only the container itself knows its name.
        with contextlib.suppress(OSError, UnicodeError):
            for *_, target in socket.getaddrinfo(name, None, bound.family, socket.SOCK_STREAM):
                found = ipaddress.ip_address(target[0])
                if not (found.is_loopback or found.is_link_local):
                    return str(found)
    return name

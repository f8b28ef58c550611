"""A private server, in a child process."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, Unpack

from ._client import Client
from ._lifecycle import Flushable, flushables_of, last_at_exit
from ._options import ServerSettings
from ._transport.requests import plain_value
from .protocol.errors import ServerUnavailableError, StorageError, decode_error
from .protocol.limits import check_seconds

# The private server's exit status when its last snapshot failed.
NOT_SAVED = 3


def local(*, timeout: float = 60, **settings: Unpack[ServerSettings]) -> Client:
    """Start a private server in a child process, and return a client for it.

    Other processes can connect to it at `client.url`. The server stops when you close the client,
    when the client's `with` block ends, or when this process ends. Ctrl-C does not stop it. It
    ignores the `REPLAYHUB_*` variables. The first start after an install is slow, because the
    server compiles its kernels.

    Args:
        timeout: How many seconds the client's calls wait for items or room, and for how long a lost
            connection is retried. Defaults to `60`.
        data_dir: The folder in which buffers are saved, and from which they are loaded at the
            start. By default, the server uses a temporary folder, which it removes when it stops,
            and takes a snapshot only when you ask for one.
        config: The path of a TOML file that declares buffers to create at the start. It has one
            table `[buffers.<name>]` of `create_buffer`'s options for each. Defaults to `None`.
        max_memory: The most memory that buffers and published values may reserve, as a number of
            bytes or a size such as `"16GiB"`. `None` means 80% of the machine's or the container's
            memory. Defaults to `None`.
        max_in_flight: The most memory that requests and replies in progress may take, in the same
            form. `None` derives it from `max_memory`. Defaults to `None`.
        snapshot_interval: With `data_dir`, the seconds between timed snapshots of a buffer that has
            changed. 0 turns timed snapshots off. Defaults to `600`.
        keep_snapshots: How many automatic snapshots to keep for each buffer. Defaults to `2`.
        host: The address to listen on. Any but a loopback address needs `token` or
            `allow_no_token`. Defaults to `"127.0.0.1"`.
        port: The port to listen on. By default, the server picks a free one.
        token: A secret that every client must send. The returned client has it. `None` lets anyone
            in. Defaults to `None`.
        read_token: A second token, which needs `token`. It lets a client list buffers and call
            `get` and `fetch`, but not sample or change anything. Defaults to `None`.
        allow_no_token: Lets a server without a token listen beyond loopback, where anyone who can
            reach it can read and change every buffer. Defaults to `False`.
        tls_cert: The path of a certificate, as a PEM file. With it, the server accepts only HTTPS.
            Defaults to `None`.
        tls_key: The path of the certificate's key, as a PEM file. Defaults to `None`.

    Returns:
        A client that owns the server.

    Raises:
        InvalidRequestError: A setting is unknown or not allowed, the `config` file has a mistake,
            or the server cannot listen on the host and port.
        StorageError: The data folder cannot be used, or another server is using it.
        ServerUnavailableError: The server exited as it started. Its standard error says why.
    """
    check_seconds(timeout)
    server = PrivateServer({name: plain_value(name, value) for name, value in settings.items()})
    # Its certificate is the caller's own, and loopback has nobody in between.
    client = Client(server.url, token=settings.get("token"), timeout=timeout, verify=False)
    client._context.owned_servers = server
    return client


class PrivateServer:
    def __init__(self, settings: dict[str, Any], through: Sequence[str] = ()) -> None:
        """`through` is a command that runs the server's, and exits with its status."""
        # Here, so that actors do not pay for it when they import the SDK.
        import subprocess

        self._owner = os.getpid()
        self._stopped = False
        self.process = subprocess.Popen(
            # -P keeps the user's files from shadowing the modules that the server imports.
            [*through, sys.executable, "-P", "-m", "replayhub_server.cli.private"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            # Out of our process group, so that Ctrl-C or a notebook's interrupt leaves it alone.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        self._input = self.process.stdin
        try:
            self._say(json.dumps({"parent": self._owner, "settings": settings}))
            with self.process.stdout as output:
                self.url = self._read_url(output.readline())
        except BaseException:
            self.process.terminate()
            self._input.close()
            self.process.wait()
            raise
        self._cancel_exit_hook = last_at_exit(self.stop)

    def _say(self, line: str) -> None:
        with contextlib.suppress(OSError):
            self._input.write(line.encode() + b"\n")

    def _read_url(self, line: bytes) -> str:
        if line.startswith(b"http"):
            return line.decode().strip()
        status = self.process.wait()
        if line:
            raise decode_error(500, line)
        raise ServerUnavailableError(
            f"the private server exited with status {status} as it started; "
            "its standard error says why"
        )

    def why_gone(self) -> str | None:
        if self._stopped:
            return "the private server was stopped by close()"
        if os.getpid() == self._owner and (status := self.process.poll()) is not None:
            return f"the private server exited with status {status}"
        return None

    def dependents(self) -> list[Flushable]:
        return flushables_of(self.url) if os.getpid() == self._owner else []

    def stop(self) -> None:
        # A forked child shares the server, but does not own it.
        if os.getpid() != self._owner or self._stopped:
            return
        self._stopped = True
        self._cancel_exit_hook()
        self._say("stop")
        self._input.close()
        if self.process.wait() == NOT_SAVED:
            raise StorageError("the private server could not save its buffers as it stopped")

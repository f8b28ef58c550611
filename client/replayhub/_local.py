"""A private server, in a child process."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from ._client import Client
from ._lifecycle import Flushable, flushables_of, last_at_exit
from ._transport.requests import plain_value
from .protocol.errors import ServerUnavailableError, StorageError, decode_error
from .protocol.limits import check_seconds

# The private server's exit status when its last snapshot failed.
NOT_SAVED = 3


def local(*, timeout: float = 60, **settings: Any) -> Client:
    """Start a private server on a free loopback port, and return its client.

    `settings` are the flags of `replayhub serve`, such as `data_dir` or `max_memory`; REPLAYHUB_*
    variables are ignored. Without `data_dir`, it uses a temporary folder and saves only on
    request. It stops on `close()`, at the end of a `with`, or when this process ends.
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

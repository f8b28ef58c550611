"""A private server, in a child process."""

import _thread
import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from ._client import Client
from ._lifecycle import Flushable, flushables_of, last_at_exit
from ._options import ServerSettings
from ._suspect import report_temporary
from ._transport.requests import plain_value
from .protocol.errors import ServerUnavailableError, StorageError, decode_error
from .protocol.interrupts import unless_interrupt
from .protocol.limits import check_seconds

if TYPE_CHECKING:
    import subprocess

# The private server's exit status when its last snapshot failed.
NOT_SAVED = 3


def local(*, timeout: float = 60, **settings: Unpack[ServerSettings]) -> Client:
    """Start a private server in a child process, and return a client for it.

    Other processes can connect to it at `client.url`. The server stops when you close the client,
    when the client's `with` block ends, or when this process ends. It ignores Ctrl-C, SIGTERM and
    the other signals that a terminal or a scheduler sends to a whole job, so your own handler can
    still use it. It also ignores the `REPLAYHUB_*` variables. The first start after an install is
    slow, because the server compiles its kernels.

    Args:
        timeout: How many seconds the client's calls wait for items or room, and for how long a lost
            connection is retried. Defaults to `60`.
        data_dir: The folder in which buffers are saved, and from which they are loaded at the
            start. By default, the server uses a temporary folder, which it removes when it stops,
            and takes a snapshot only when you ask for one. A snapshot or a journal there gives a
            warning.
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
        url_file: The path of a file that holds the server's address while it serves. Other
            processes can then connect to `"file:"` and that path. Defaults to `None`.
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
    try:
        # Its certificate is the caller's own, and loopback has nobody in between.
        client = Client(server.url, token=settings.get("token"), timeout=timeout, verify=False)
        client._context.owned_servers = server
        client._context.temporary_files = server.temporary
        if server.temporary and (settings.get("snapshot_interval") or "keep_snapshots" in settings):
            client._context.warn_once(
                "local() ignores snapshot_interval and keep_snapshots without a data_dir, and its "
                "buffers are lost when it stops; pass data_dir= to keep them"
            )
        if server.temporary and settings.get("config"):
            for info in client._backend.infos():
                if info.config.get("durability") == "journal":
                    report_temporary(client._backend.buffer(info.name), "has durability='journal'")
    except BaseException:
        server.stop()
        raise
    return client


# Servers that were told to stop, and that nobody has seen end, as after an interrupted close().
_stopping: set["PrivateServer"] = set()


class PrivateServer:
    process: "subprocess.Popen[bytes]"

    def __init__(self, settings: dict[str, Any], through: Sequence[str] = ()) -> None:
        """`through` is a command that runs the server's, and exits with its status."""
        self._owner = os.getpid()
        self._data_dir = settings.get("data_dir")
        self.temporary = self._data_dir is None
        self._stopped = self._waiting = self._ended = False
        self._spawning = threading.Lock()
        for earlier in list(_stopping):
            if (earlier._owner, earlier._data_dir) == (self._owner, self._data_dir):
                earlier.stop()
        try:
            _in_thread_without_signals(lambda: self._spawn(settings, through))
            assert self.process.stdout is not None
            with self.process.stdout as output:
                self.url = self._read_url(output.readline())
            self._cancel_exit_hook = last_at_exit(self.stop)
        except BaseException:
            self._abandon()
            raise

    def _spawn(self, settings: dict[str, Any], through: Sequence[str]) -> None:
        # Here, so that actors do not pay for them when they import the SDK.
        import subprocess
        import tempfile

        with self._spawning:
            if self._stopped:
                return
            if self.temporary:
                try:
                    self._data_dir = tempfile.mkdtemp(prefix="replayhub-")
                except OSError as error:
                    raise StorageError(
                        f"cannot make a temporary folder: {error}; pass data_dir, or set TMPDIR"
                    ) from None
            self.process = subprocess.Popen(
                # -P keeps the user's files from shadowing the modules that the server imports.
                [*through, sys.executable, "-P", "-m", "replayhub_server.cli.private"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                # Out of our process group, so that it can save after even a SIGKILL to the group.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            settings = {**settings, "data_dir": self._data_dir}
            request = {"parent": self._owner, "settings": settings, "temporary": self.temporary}
            self._say(json.dumps(request))

    def _say(self, line: str) -> None:
        assert self.process.stdin is not None
        try:
            self.process.stdin.write(line.encode() + b"\n")
        except unless_interrupt(OSError):
            # The server has ended, and its status says more.
            return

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

    def _abandon(self) -> None:
        """End a start. No client has had the server's address, so it has nothing to save."""
        with self._spawning:
            self._stopped = True
        if hasattr(self, "process"):
            # Leaving the block closes the pipes, and waits.
            with self.process:
                self.process.kill()
        self._clean_up(killed=True)

    def _clean_up(self, *, killed: bool) -> None:
        # Otherwise the server has removed a temporary folder itself.
        if killed and self.temporary and self._data_dir:
            import shutil

            shutil.rmtree(self._data_dir, ignore_errors=True)
        self._ended = True
        _stopping.discard(self)

    def why_gone(self) -> str | None:
        if self._stopped:
            return "the private server was stopped by close()"
        if os.getpid() == self._owner and (status := self.process.poll()) is not None:
            return f"the private server exited with status {status}"
        return None

    def dependents(self) -> list[Flushable]:
        return flushables_of(self.url) if os.getpid() == self._owner else []

    def stop(self) -> None:
        """If this is interrupted, the server goes on saving, and the next call waits for it."""
        # A forked child shares the server, but does not own it. And a signal handler that closes
        # the client must not wait for the call that it has interrupted.
        if os.getpid() != self._owner or self._ended or self._waiting:
            return
        assert self.process.stdin is not None
        try:
            self._stopped = self._waiting = True
            _stopping.add(self)
            if not self.process.stdin.closed:
                self._say("stop")
                self.process.stdin.close()
            status = self.process.wait()
        finally:
            self._waiting = False
        self._clean_up(killed=status != 0)
        self._cancel_exit_hook()
        if status == NOT_SAVED:
            raise StorageError("the private server could not save its buffers as it stopped")


def _in_thread_without_signals(action: Callable[[], None]) -> None:
    """No signal handler interrupts `action`, and a process that it starts has signals blocked.

    So the server is safe from its first instruction on, while this thread still takes signals.
    """
    failures: list[BaseException] = []
    running = threading.Lock()

    def run() -> None:
        try:
            with _signals_blocked():
                action()
        except BaseException as error:
            failures.append(error)
        finally:
            running.release()

    running.acquire()
    # An interrupt can leave the locks inside Thread.start and Thread.join in a wrong state.
    _thread.start_new_thread(run, ())
    running.acquire()
    if failures:
        raise failures[0]


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    faults = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

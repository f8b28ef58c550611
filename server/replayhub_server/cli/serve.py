"""`replayhub serve`. The server is imported only when it runs, which keeps --help quick."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from .loading import importing_the_server
from .logs import start_logging
from .options import setting
from .signals import stopping_on_signals


def serve(
    host: Annotated[str, setting("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, setting("port", "The port; 0 picks a free one.")] = 8000,
    url_file: Annotated[
        Path | None,
        setting(
            "url-file", "Keep the server's address here, for the url file:FILE.", metavar="FILE"
        ),
    ] = None,
    data_dir: Annotated[Path, setting("data-dir", "Where buffers are saved.")] = Path(
        "replayhub-data"
    ),
    config: Annotated[
        Path | None, setting("config", "A TOML file that declares buffers.", metavar="FILE")
    ] = None,
    token: Annotated[str | None, setting("token", "Require this bearer token.")] = None,
    read_token: Annotated[
        str | None, setting("read-token", "A second token, which can only look.")
    ] = None,
    allow_no_token: Annotated[
        bool, setting("allow-no-token", "Listen beyond loopback without a token.")
    ] = False,
    tls_cert: Annotated[Path | None, setting("tls-cert", "Serve HTTPS with this PEM file.")] = None,
    tls_key: Annotated[Path | None, setting("tls-key", "The certificate's key.")] = None,
    max_memory: Annotated[
        str | None,
        setting(
            "max-memory",
            "The most that all buffers may take, such as 16GiB.",
            metavar="SIZE",
            show_default="80% of the machine or container",
        ),
    ] = None,
    max_in_flight: Annotated[
        str | None,
        setting(
            "max-in-flight",
            "The most that requests and replies in progress may take, such as 2GiB.",
            metavar="SIZE",
            show_default="derived from --max-memory",
        ),
    ] = None,
    snapshot_interval: Annotated[
        float, setting("snapshot-interval", "Seconds between timed snapshots; 0 for none.")
    ] = 600,
    keep_snapshots: Annotated[
        int, setting("keep-snapshots", "How many automatic snapshots each buffer keeps.")
    ] = 2,
) -> None:
    """Run the server until Ctrl-C, SIGTERM or SIGHUP, then save its buffers."""
    flags = dict(locals())
    start_logging(logging.INFO)
    with stopping_on_signals() as stop:
        with importing_the_server():
            from ..api.server import serve as run
            from ..service.settings import parse_settings

        if not run(parse_settings(flags), _announce, stop):
            raise typer.Exit(1)


def _announce(url: str) -> None:
    # The terminal may have closed during a long start. Unlike print, this leaves nothing to flush.
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), f"ReplayHub is ready at {url}\n".encode())

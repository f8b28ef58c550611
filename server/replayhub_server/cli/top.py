"""`replayhub top`."""

import contextlib
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from replayhub import Client, ServerUnavailableError
from replayhub._net.channel import Request
from replayhub.protocol.errors import show_bytes
from replayhub.protocol.messages import JSON

from ..watch.reports import Overview
from ..watch.words import duration
from .options import Json, Token, Url, connect
from .report import NO_BUFFERS
from .terminal import console, fill, number, plain, show, show_json, table

if TYPE_CHECKING:
    from rich.console import Group

_HEADERS = (
    *("BUFFER", ">ITEMS", ">FULL", ">MEMORY", ">STORED/S", ">SAMPLED/S"),
    *(">RATIO", ">RETURN", ">WRITERS"),
)
_STYLES = {"active": "", "idle": "dim", "waiting": "yellow", "problem": "red"}


def top(
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
    once: Annotated[bool, typer.Option("--once", help="Print once, as into a pipe.")] = False,
) -> None:
    """Watch rates, and who waits for what, until Ctrl-C."""
    with connect(url, token) as client:
        if as_json:
            show_json(_overview(client).buffers)
        elif once or not sys.stdout.isatty():
            show(_screen(client))
        else:
            with contextlib.suppress(KeyboardInterrupt):
                _watch(client)


def _watch(client: Client) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(_screen(client), console=console(), auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(1)
            try:
                live.update(_screen(client))
            except ServerUnavailableError as error:
                live.update(Text(plain(f"The server is gone; trying again: {error}"), "red"))


def _overview(client: Client) -> Overview:
    request = Request("/watch/overview", method="GET", content_type=JSON)
    return client._transport.call(request, Overview, patience=1)


def _screen(client: Client) -> "Group":
    from rich.console import Group
    from rich.text import Text

    seen = _overview(client)
    title = (
        f"{client.url}, up {duration(seen.now - seen.started_at)}, "
        f"{show_bytes(seen.memory_reserved)} of {show_bytes(seen.memory_limit)} reserved"
    )
    rows = [
        (
            *(b.name, f"{b.size:,}", fill(b.size, b.capacity), show_bytes(b.memory_bytes)),
            *map(number, (b.store_rate, b.sample_rate, b.replay_ratio, b.smoothed_return)),
            b.writers,
        )
        for b in seen.buffers
    ]
    states = [Text(plain(f"{b.name}: {b.sentence}"), _STYLES[b.state]) for b in seen.buffers]
    body = [table(_HEADERS, rows), Text(), *states] if rows else [Text(NO_BUFFERS)]
    return Group(Text(plain(title)), Text(), *body)

"""What the commands that talk to a server have in common."""

import contextlib
import logging
import sys
from typing import Annotated, Any

import typer

from replayhub import Buffer, Client, InvalidRequestError
from replayhub._backends.base import refuse_lone_shard
from replayhub.protocol.limits import check_name
from replayhub.protocol.messages import Info

from .terminal import plain

# A person at a terminal should soon hear that nothing answers. A busy server gets the usual time.
_FIRST_ANSWER_SECONDS = 3


def setting(name: str, about: str, **details: Any) -> Any:
    """A flag that is also a REPLAYHUB_* variable."""
    variable = "REPLAYHUB_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=about, **details)


Name = Annotated[str, typer.Argument(metavar="BUFFER", help="The buffer's name.")]
Url = Annotated[
    str | None,
    setting(
        "url",
        "The server, or its shards with commas between. file:PATH reads a --url-file.",
        metavar="URL",
        show_default="http://127.0.0.1:8000",
    ),
]
Token = Annotated[str | None, setting("token", "The server's token.", metavar="TOKEN")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def connect(url: str | None, token: str | None, *, fail_fast: bool = False) -> Client:
    # With several urls, the client that does the work tells of a lost one.
    logging.disable(logging.WARNING)
    try:
        with Client(url, token=token, timeout=_FIRST_ANSWER_SECONDS) as probe:
            probe._backend.infos()
    finally:
        logging.disable(logging.NOTSET)
    if fail_fast:
        return Client(url, token=token, timeout=_FIRST_ANSWER_SECONDS)
    return Client(url, token=token)


def existing(client: Client, name: str, *, or_shard: bool = False) -> tuple[Buffer, Info]:
    """Unlike `client.buffer`, it neither waits nor logs."""
    buffer = Buffer(client, check_name(name))
    info = buffer._backend.info()
    return buffer, info if or_shard else refuse_lone_shard(info)


def is_counted(info: Info) -> bool:
    """A buffer that is not loaded reports a problem, and zeros for what it holds."""
    return bool(info.size or info.inserted or not info.faults())


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    print(f"{plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = ""
    try:
        with contextlib.suppress(UnicodeError):
            answer = sys.stdin.readline() if sys.stdin else ""
    finally:
        # After Ctrl-C too. A terminal has echoed the end of a line that was typed.
        if not (answer and sys.stdin.isatty()):
            print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise InvalidRequestError("nothing was changed; answer y, or pass --yes")

"""What the commands that talk to a server have in common."""

from typing import Annotated, Any

import typer

from replayhub import Buffer, Client
from replayhub.protocol.limits import check_name
from replayhub.protocol.messages import Info

# A person at a terminal should soon hear that nothing answers. A busy server gets the usual time.
_FIRST_ANSWER_SECONDS = 3


def setting(name: str, about: str, **details: Any) -> Any:
    """A flag that is also a REPLAYHUB_* variable."""
    variable = "REPLAYHUB_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=about, **details)


Name = Annotated[str, typer.Argument(metavar="BUFFER", help="The buffer's name.")]
Url = Annotated[
    str | None, setting("url", "The server.", metavar="URL", show_default="http://127.0.0.1:8000")
]
Token = Annotated[str | None, setting("token", "The server's token.", metavar="TOKEN")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def connect(url: str | None, token: str | None) -> Client:
    with Client(url, token=token, timeout=_FIRST_ANSWER_SECONDS) as probe:
        probe._servers.infos()
    return Client(url, token=token)


def existing(client: Client, name: str) -> tuple[Buffer, Info]:
    """Unlike `client.buffer`, it neither waits nor logs."""
    buffer = Buffer(client, check_name(name))
    return buffer, buffer._remote.info()

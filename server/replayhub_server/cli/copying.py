"""`replayhub copy`."""

import functools
from typing import Annotated

import typer

from replayhub._copying.copy import copy_buffer
from replayhub.protocol.errors import counted, show

from ..service.toml_options import wire_options
from .manage import more_options
from .options import Json, Name, Token, Url, connect, existing, setting
from .terminal import plain, show_json
from .transfer import transferring


def copy(
    context: typer.Context,
    name: Name,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The copy's server, or its shards with commas between.",
            show_default="the buffer's own",
        ),
    ] = None,
    new_name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The copy's.", show_default="the buffer's"),
    ] = None,
    url: Url = None,
    token: Token = None,
    to_token: Annotated[
        str | None,
        setting("to-token", "That of the copy's server.", metavar="TOKEN", show_default="--token"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy one instant of a buffer, which may be in use.

    Any option of a buffer may follow its name, with a value as in TOML. The copy has the buffer's
    options, except those: --capacity 2e6 --kind prioritized
    """
    from replayhub.datasets._progress import progress

    if name.startswith("-"):
        raise typer.BadParameter(f"the buffer's name must come before {show(name)}")
    if to is None and new_name is None:
        raise typer.BadParameter("say where the copy goes, with --to URL, --name NAME or both")
    options = wire_options(more_options(context.args))
    with (
        transferring(),
        connect(url, token) as source,
        connect(url if to is None else to, to_token or token) as target,
    ):
        info = copy_buffer(
            existing(source, name)[0]._backend,
            target._backend,
            name if new_name is None else new_name,
            options,
            functools.partial(progress, "Copying"),
        )
    if as_json:
        return show_json(info)
    items = counted(info.size, "item")
    return print(plain(f"Copied {items} of buffer {name!r} to {info.name!r} at {target.url}."))

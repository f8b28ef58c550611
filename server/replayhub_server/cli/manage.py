"""The commands that change a buffer."""

import tomllib
from typing import Annotated, Any

import typer

from replayhub import InvalidRequestError
from replayhub.protocol import commands
from replayhub.protocol.errors import counted, show, show_bytes, suggest
from replayhub.protocol.messages import Info, TakeSnapshot
from replayhub.protocol.snapshot_names import check_snapshot_name

from ..service.toml_options import wire_options
from .options import Json, Name, Token, Url, Yes, confirm, connect, existing, is_counted
from .terminal import plain, show_json


def create(
    context: typer.Context,
    name: Name,
    capacity: Annotated[str, typer.Option(metavar="N", help="The most items, such as 1e6.")],
    kind: Annotated[
        str | None,
        typer.Option(
            "--kind",
            metavar="KIND",
            help="uniform, fifo, random_replace, prioritized or queue.",
            show_default="uniform",
        ),
    ] = None,
    exist_ok: Annotated[
        bool, typer.Option("--exist-ok", help="Succeed if it exists with these options.")
    ] = False,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Create a buffer.

    Any other option of a buffer may follow its name, with a value as in TOML:
    --alpha 0.7 --min-size 1000 --frames '{obs = 0, next_obs = 0}'
    """
    if name.startswith("-"):
        raise typer.BadParameter(f"the buffer's name must come before {show(name)}")
    typed = {"capacity": _value(capacity), **more_options(context.args)}
    options = wire_options(typed if kind is None else {**typed, "kind": kind})
    with connect(url, token) as client:
        info = client._create(name, options, exist_ok=exist_ok)
    if as_json:
        return show_json(info)
    return print(f"Buffer {name!r} is ready: {info.config['kind']}, capacity {info.capacity:,}.")


def more_options(words: list[str]) -> dict[str, Any]:
    options, rest = {}, iter(words)
    for word in rest:
        flag, joined, attached = word.partition("=")
        text = attached if joined else next(rest, None)
        if not flag.startswith("--") or text is None or text.startswith("--"):
            raise typer.BadParameter(f"{show(word)} is not an option with a value, as --alpha 0.7")
        options[flag[2:].replace("-", "_")] = _value(text)
    return options


def _value(text: str) -> object:
    """A word needs no quotes."""
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")[
            "value"
        ]
    except (ValueError, RecursionError):
        return text


def snapshot(
    name: Name,
    snapshot: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="The snapshot's. It replaces one of that name."
        ),
    ] = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Save a buffer now."""
    request = TakeSnapshot(name=None if snapshot is None else check_snapshot_name(snapshot))
    with connect(url, token) as client:
        saved = existing(client, name)[0]._backend.call(commands.SNAPSHOT, request)
    if as_json:
        return show_json(saved)
    return print(plain(f"Saved buffer {name!r} as {saved.name} ({show_bytes(saved.file_bytes)})."))


def _items(info: Info) -> str:
    return counted(info.size, "item") if is_counted(info) else "items (number unknown)"


def _check_listed(name: str, snapshot: str, names: list[str]) -> None:
    if snapshot not in names:
        hint = suggest(snapshot, names)
        raise InvalidRequestError(f"buffer {name!r} has no snapshot {show(snapshot)}{hint}")


def delete_snapshot(
    name: Name,
    snapshot: Annotated[str, typer.Argument(help="One that `info` lists.")],
    url: Url = None,
    token: Token = None,
    yes: Yes = False,
) -> None:
    """Remove one of a buffer's snapshots."""
    with connect(url, token) as client:
        buffer = existing(client, name)[0]
        _check_listed(name, snapshot, [saved.name for saved in buffer.snapshots()])
        confirm(f"Delete snapshot {snapshot} of buffer {name!r}?", yes)
        buffer.delete_snapshot(snapshot)
    print(plain(f"Deleted snapshot {snapshot} of buffer {name!r}."))


def restore(
    name: Name,
    snapshot: Annotated[
        str | None, typer.Argument(help="One that `info` lists; by default the newest.")
    ] = None,
    url: Url = None,
    token: Token = None,
    yes: Yes = False,
) -> None:
    """Replace a buffer's contents with a snapshot."""
    with connect(url, token) as client:
        buffer, info = existing(client, name)
        names = [saved.name for saved in buffer.snapshots()]
        if not names:
            raise InvalidRequestError(f"buffer {name!r} has no snapshot to restore")
        # By name, so that the one that was confirmed is the one that is restored.
        snapshot = names[-1] if snapshot is None else snapshot
        _check_listed(name, snapshot, names)
        confirm(f"Replace the {_items(info)} of buffer {name!r} with {snapshot}?", yes)
        buffer.restore(snapshot)
        print(plain(f"Restored {snapshot}: buffer {name!r} holds {counted(len(buffer), 'item')}."))


def clear(name: Name, url: Url = None, token: Token = None, yes: Yes = False) -> None:
    """Remove a buffer's items, and keep its snapshots."""
    with connect(url, token) as client:
        buffer, info = existing(client, name)
        confirm(f"Remove the {_items(info)} of buffer {name!r} at {client.url}?", yes)
        buffer.clear()
    print(f"Cleared buffer {name!r}.")


def delete(name: Name, url: Url = None, token: Token = None, yes: Yes = False) -> None:
    """Remove a buffer, with its snapshots and journal."""
    with connect(url, token) as client:
        # From the list, which has a buffer even if it has lost a shard for good.
        listed = [info for info in client._backend.infos() if info.name == name]
        info = listed[0] if listed else existing(client, name)[1]
        confirm(
            f"Delete {'this shard of ' if info.shard else ''}buffer {name!r} at {client.url}, "
            f"with its {_items(info)} and its snapshots?",
            yes,
        )
        client.delete_buffer(name)
    print(f"Deleted buffer {name!r}.")

"""`replayhub import` and `replayhub export`."""

import contextlib
import dataclasses
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from replayhub import (
    BufferNotFoundError,
    Client,
    ConflictError,
    InvalidRequestError,
    ReplayHubError,
)
from replayhub.protocol.errors import counted, show, show_bytes

from .options import Json, Name, Token, Url, Yes, confirm, connect, existing
from .terminal import plain, show_json

if TYPE_CHECKING:
    from replayhub.datasets import Summary

File = Annotated[Path, typer.Argument(metavar="FILE", help="A file, or a data set's folder.")]
_MOST_EPISODES = 1_000_000
# As measured for a buffer with links and one window shape, in docs/performance.md.
_BYTES_BESIDE_A_STEP = 82


def _format(default: str, imported: str = "") -> Any:
    about = f"{imported}episodes, flat, minari or npz."
    return typer.Option("--format", metavar="FORMAT", help=about, show_default=default)


def import_file(
    file: File,
    name: Name,
    format: Annotated[str | None, _format("told by the content", "lerobot, zarr, ")] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=COLUMN]", help="Take only this column, perhaps renamed. Repeat for more."
        ),
    ] = None,
    episodes: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Take only these, such as 1,5,10-19, or a split's name."),
    ] = None,
    resize: Annotated[
        str | None, typer.Option(metavar="HxW", help="Scale images to this height and width.")
    ] = None,
    alignment: Annotated[
        str | None,
        typer.Option(
            "--alignment",
            metavar="ALIGNMENT",
            help="leaving or arriving: whether a row's action follows its observation or led to "
            "it. stored keeps every row as it is.",
            show_default="told by the layout",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be stored. Needs no server.")
    ] = False,
    append: Annotated[bool, typer.Option("--append", help="Add to the buffer's items.")] = False,
    evict: Annotated[bool, typer.Option("--evict", help="Evict what does not fit.")] = False,
    kind: Annotated[
        str | None,
        typer.Option("--kind", metavar="KIND", help="For a new buffer.", show_default="uniform"),
    ] = None,
    capacity: Annotated[
        int | None,
        typer.Option(metavar="N", help="For a new buffer.", show_default="the file's steps"),
    ] = None,
    storage: Annotated[
        str | None,
        typer.Option(
            "--storage",
            metavar="STORAGE",
            help="For a new buffer: memory, or disk to keep wide values in files.",
            show_default="memory",
        ),
    ] = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Store a data set's steps in a buffer, which is created if there is none."""
    from replayhub.datasets import load

    reading: dict[str, Any] = {
        "format": format,
        "fields": _fields(field or []) or None,
        "episodes": None if episodes is None else _episodes(episodes),
        "resize": None if resize is None else _size(resize),
        "alignment": alignment,
    }
    if dry_run:
        with transferring():
            summary = load(file, None, dry_run=True, **reading)
        _report(summary, as_json, "Would import", f"into {show(name)}", buffer=name, created=False)
        if not as_json and storage == "disk":
            print(
                f"Disk: up to {show_bytes(summary.nbytes)}. Indexes, and fields under "
                "256 bytes a step, stay in memory."
            )
        elif not as_json:
            total, values = summary.nbytes + _BYTES_BESIDE_A_STEP * summary.steps, summary.nbytes
            print(
                f"Memory: about {show_bytes(total)}, of which the values take {show_bytes(values)}."
            )
        return
    given = {"kind": kind, "capacity": capacity, "storage": storage}
    options = {option: value for option, value in given.items() if value is not None}
    with transferring(), connect(url, token) as client:
        try:
            buffer, info = existing(client, name)
        except BufferNotFoundError:
            info = None
        if info is None:
            summary = _create(client, name, file, reading, options, evict=evict)
        else:
            for option, value in options.items():
                if info.config[option] != value:
                    raise ConflictError(
                        f"--{option} is {show(value)}, but buffer {name!r} exists, "
                        f"with {option} {info.config[option]!r}"
                    )
            summary = load(file, buffer, append=append, evict=evict, **reading)
    place = f"{'the new buffer' if info is None else 'buffer'} {name!r}"
    _report(summary, as_json, "Imported", f"into {place}", buffer=name, created=info is None)


def _fields(texts: list[str]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for text in texts:
        new, equals, column = text.partition("=")
        if not new or (equals and not column):
            raise InvalidRequestError(f"--field is {show(text)}, but must be NAME or NAME=COLUMN")
        if fields.setdefault(new, column or new) != (column or new):
            raise InvalidRequestError(
                f"--field gives {show(new)} two columns, {show(fields[new])} and "
                f"{show(column or new)}: give each a name of its own"
            )
    return fields


def _episodes(text: str) -> list[int] | str:
    if not re.fullmatch("[-0-9, ]*", text):
        return text
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(" *([0-9]{1,18})(?:-([0-9]{1,18}))? *", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= _MOST_EPISODES - len(numbers):
            raise InvalidRequestError(
                f"--episodes is {show(text)}, but must be up to {_MOST_EPISODES:,} numbers, "
                "written as in 1,5,10-19, or the name of a split"
            )
        numbers += span
    return numbers


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch("([0-9]{1,9})[x,]([0-9]{1,9})", text)):
        raise InvalidRequestError(f"--resize is {show(text)}, but must be HxW, such as 96x128")
    return int(match[1]), int(match[2])


def _create(
    client: Client,
    name: str,
    file: Path,
    reading: dict[str, Any],
    options: dict[str, Any],
    *,
    evict: bool,
) -> "Summary":
    from replayhub.datasets._importing import opened

    with opened(file, name, None, **reading) as source:
        summary = source.check()
        capacity = source.new_capacity(len(client._backend.context.urls))
        options = {"capacity": capacity, **source.buffer_options(), **options}
        buffer = client.create_buffer(name, **options)
        try:
            source.store(buffer, evict=evict)
        except BaseException:
            # Only if nobody else has begun to use it.
            with contextlib.suppress(ReplayHubError):
                if not len(buffer):
                    client.delete_buffer(name)
            raise
        return summary


def export_buffer(
    name: Name,
    file: File,
    format: Annotated[str | None, _format("npz for .npz, flat for .h5 and .hdf5")] = None,
    yes: Yes = False,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Write a buffer's items to a data set."""
    from replayhub.datasets import save

    with transferring(), connect(url, token) as client:
        buffer, _ = existing(client, name)
        if file.expanduser().exists():
            confirm(f"Replace {show(str(file))}?", yes)
        summary = save(buffer, file, format=format)
    _report(summary, as_json, "Exported", f"to {show(str(file))}", buffer=name)


@contextlib.contextmanager
def transferring() -> Iterator[None]:
    """SIGTERM cleans up as Ctrl-C does, and a missing library is an error like any other."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except ModuleNotFoundError as error:
        raise InvalidRequestError(str(error)) from None
    except KeyboardInterrupt as error:
        print("; ".join(["interrupted", *getattr(error, "__notes__", ())]), file=sys.stderr)
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _report(summary: "Summary", as_json: bool, verb: str, place: str, **more: Any) -> None:
    if as_json:
        show_json(dataclasses.asdict(summary) | more)
        return
    what = counted(summary.steps, "stand-alone item")
    if summary.episodes:
        what = f"{counted(summary.steps, 'step')} in {counted(summary.episodes, 'episode')}"
    print(plain(f"{verb} {what} {place} (format {summary.format})."))
    if summary.layout:
        print(f"Layout: {summary.layout}. Alignment: {summary.alignment}.")
    for reason in dict.fromkeys(summary.reasons.values()):
        names = [name for name in summary.skipped if summary.reasons[name] == reason]
        rest = f" and {len(names) - 5:,} more" if names[5:] else ""
        print(plain(f"Skipped as {reason}: {', '.join(map(show, names[:5]))}{rest}."))

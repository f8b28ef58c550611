"""`serve --config`: buffers that a TOML file declares."""

import asyncio
import codecs
import contextlib
import dataclasses
import logging
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from replayhub.protocol.data.schema import Schema
from replayhub.protocol.errors import ConflictError, InvalidRequestError, ReplayHubError, show
from replayhub.protocol.limits import check_name

from ..core.config import CHANGEABLE, Config, amend, parse_options, resolve
from ..core.storage.layout import StorageLayout
from ..persistence.meta import BufferMeta
from .buffers.lifecycle import BufferLifecycle
from .hub import Hub, check_same
from .toml_options import wire_options

log = logging.getLogger("replayhub")


class Declaration(NamedTuple):
    file: Path
    name: str
    given: Config
    schema: Schema | None


@contextlib.contextmanager
def _naming(file: Path, name: str | None = None) -> Iterator[None]:
    try:
        yield
    except ReplayHubError as error:
        table = "" if name is None else f", [buffers.{show(name)[1:-1]}]"
        raise type(error)(f"{show(str(file))}{table}: {error}") from None


def read(file: Path) -> list[Declaration]:
    with _naming(file):
        buffers = _buffers(file)
    declarations = []
    for name, options in buffers.items():
        with _naming(file, name):
            check_name(name)
            if not isinstance(options, dict):
                raise InvalidRequestError(f"it is {show(options)}, but must be a table of options")
            for key, value in options.items():
                if isinstance(value, dict) and "capacity" in value and "capacity" not in options:
                    raise InvalidRequestError(
                        f"a name with a dot needs quotes: [buffers.{show(f'{name}.{key}')}]"
                    )
            given, schema = parse_options(wire_options(options))
            StorageLayout(name, schema, resolve(given))
        declarations.append(Declaration(file, name, given, schema))
    return declarations


def _buffers(file: Path) -> dict[str, Any]:
    try:
        content = tomllib.loads(_decode(file.read_bytes()))
    except OSError as error:
        raise InvalidRequestError(f"it cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"it is not TOML: {error}") from None
    buffers = content.pop("buffers", {})
    for key in (*content, *(() if isinstance(buffers, dict) else ["buffers"])):
        raise InvalidRequestError(
            f"key {show(key)} is out of place: each buffer is a table such as [buffers.cartpole], "
            "and the server's own settings are flags"
        )
    return dict(buffers)


def _decode(data: bytes) -> str:
    """Windows editors may add a byte order mark, or save as UTF-16 or in their code page."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")


async def apply(hub: Hub, declarations: list[Declaration]) -> None:
    """Create the missing buffers and configure the others. After a mistake, nothing has changed."""
    changes, missing = [], []
    for declared in declarations:
        if (lifecycle := hub.lifecycles.get(declared.name)) is None:
            missing.append(declared)
        elif lifecycle.service.loaded is not None:
            with _naming(declared.file, declared.name):
                changes.append((declared, lifecycle, _changes(lifecycle, declared)))
        else:
            log.warning("buffer %r: not loaded, so --config is not applied to it", declared.name)
    async with contextlib.AsyncExitStack() as undo:
        for file, name, given, schema in missing:
            with _naming(file, name):
                lifecycle = await hub.add(name, resolve(given), schema)
            undo.push_async_callback(hub.remove, lifecycle)
        for declared, lifecycle, options in changes:
            if options and (old := lifecycle.meta):
                with _naming(declared.file, declared.name):
                    await lifecycle.configure(options, as_created=True)
                undo.push_async_callback(_revert, lifecycle, old)
        undo.pop_all()


async def _revert(lifecycle: BufferLifecycle, meta: BufferMeta) -> None:
    """Only on disk, since the start has failed. The next one undoes a new capacity."""
    assert lifecycle.meta is not None
    meta = dataclasses.replace(meta, capacities=lifecycle.meta.capacities)
    try:
        await asyncio.to_thread(lifecycle.folder.write_meta, meta)
    except OSError as error:
        log.error("buffer %r: keeps the options of --config: %s", lifecycle.service.name, error)


def _changes(lifecycle: BufferLifecycle, declared: Declaration) -> dict[str, Any]:
    given, buffer = declared.given.model_dump(exclude_unset=True), lifecycle.service.buffer
    changeable = {option: given.pop(option) for option in CHANGEABLE if option in given}
    check_same(lifecycle, given, declared.schema)
    current = buffer.config.shown()
    if changeable["capacity"] < current["capacity"]:
        raise ConflictError(
            f"capacity is {changeable['capacity']}, but buffer {declared.name!r} has a capacity "
            f"of {current['capacity']}, and a config file never shrinks a buffer: write "
            f"{current['capacity']} there, or shrink the buffer first with configure()"
        )
    options = {key: new for key, new in changeable.items() if new != current[key]}
    buffer.check_config(amend(buffer.config, options))
    return options

"""Keeps the first release's SDK away from what it would misread.

It cannot decode a schema that has late or json fields, and would take an unfilled value for zero.
Its writers would demand the fields that were added later, so it is not shown those.
"""

import re
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol.commands import EPOCH, SHARD_STATS, Command
from replayhub.protocol.data.tree import dotted
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.messages import Fetched, Info, Rows, SchemaReply

from ..service.buffers.info import schema_of
from ..service.buffers.lifecycle import BufferLifecycle
from ..service.context import Context

_Reply = TypeVar("_Reply", bound=Struct)

_SENDER, _CHANNEL = re.compile(r"[\w.-]*/\d+"), re.compile("[0-9a-f]{24}")
_TOO_OLD = "which this client's replayhub is too old for: upgrade it"
_NEW_FIELDS = f"has late or json fields, {_TOO_OLD}"


def is_caller(context: Context, has_user_agent: bool) -> bool:
    """It states no version, so it is known by how it names itself and its channels.

    Later SDKs name their channels otherwise, since a proxy may remove their User-Agent.
    """
    return bool(
        not has_user_agent
        and _SENDER.fullmatch(context.sender)
        and context.key
        and _CHANNEL.fullmatch(context.key.channel)
    )


def _has_new_fields(lifecycle: BufferLifecycle) -> bool:
    schema = schema_of(lifecycle)
    if (meta := lifecycle.reshaper.pending or lifecycle.meta) and meta.added:
        schema = meta.first_schema
    return schema is not None and bool(schema.late or schema.json)


def hide_added_fields(lifecycle: BufferLifecycle, request: object, reply: _Reply) -> _Reply:
    """Except from a request that names them in `fields`."""
    meta = lifecycle.reshaper.pending or lifecycle.meta
    if not (meta and meta.added):
        return reply
    names = getattr(request, "fields", None) if isinstance(reply, Rows) else None
    named = {name if isinstance(name, str) else dotted(name) for name in names or ()}
    hidden = {added.path for added in meta.added if dotted(added.path) not in named}
    if isinstance(reply, Rows):
        return replace(reply, items=[leaf for leaf in reply.items if leaf.path not in hidden])
    if isinstance(reply, Info | SchemaReply) and reply.schema:
        reply.schema = [spec for spec in reply.schema if spec.path not in hidden]
    if isinstance(reply, Info):
        reply.problems.append(f"it has fields that were added later, {_TOO_OLD} to see them")
    return reply


def check_can_use(lifecycle: BufferLifecycle) -> None:
    if _has_new_fields(lifecycle):
        raise InvalidRequestError(f"buffer {lifecycle.service.name!r} {_NEW_FIELDS}")
    # It would go on using the old shard if that came back.
    if (meta := lifecycle.meta) and any(change.generation for change in meta.members.changes):
        raise InvalidRequestError(
            f"buffer {lifecycle.service.name!r} has had a shard replaced, {_TOO_OLD}"
        )


def check_command(command: Command[Any, Any], lifecycle: BufferLifecycle) -> None:
    check_can_use(lifecycle)
    # It would cut the epoch's ids into batches wherever it likes.
    if command is EPOCH and lifecycle.meta and lifecycle.meta.config.group_by is not None:
        raise InvalidRequestError(f"buffer {lifecycle.service.name!r} has groups, {_TOO_OLD}")
    # Its samples would be refused anyway, but the limiter may never let the items for one in.
    if command is SHARD_STATS and lifecycle.service.loaded:
        lifecycle.service.loaded.check_admitted(False)


def check_can_read(name: str, fetched: Fetched) -> None:
    """It would fail to decode the reply anyway, but without saying why."""
    if any(leaf.origin == "structure" for leaf in fetched.value):
        raise InvalidRequestError(
            f"published value {name!r} has lists, integer keys or None, {_TOO_OLD}"
        )


def hide_schema(info: Info, lifecycle: BufferLifecycle) -> None:
    """For the list of all buffers, where one such schema would make the whole reply unreadable."""
    if _has_new_fields(lifecycle):
        info.schema = None
        info.problems.append(f"it {_NEW_FIELDS}")
    else:
        hide_added_fields(lifecycle, None, info)

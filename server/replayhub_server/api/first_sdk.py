"""Keeps the first release's SDK away from what it would misread.

It cannot decode a schema that has late or json fields, and would take an unfilled value for zero.
"""

import re

from replayhub.protocol.data.schema import Schema
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.messages import Info

from ..service.context import Context

_SENDER, _CHANNEL = re.compile(r"[\w.-]*/\d+"), re.compile("[0-9a-f]{24}")
_TOO_OLD = "has late or json fields, which this client's replayhub is too old for: upgrade it"


def is_caller(context: Context, has_user_agent: bool) -> bool:
    """It states no version, so it is known by how it names itself and its channels."""
    return bool(
        not has_user_agent
        and _SENDER.fullmatch(context.sender)
        and context.key
        and _CHANNEL.fullmatch(context.key.channel)
    )


def _is_too_new(schema: Schema | None) -> bool:
    return schema is not None and bool(schema.late or schema.json)


def check_can_use(name: str, schema: Schema | None) -> None:
    if _is_too_new(schema):
        raise InvalidRequestError(f"buffer {name!r} {_TOO_OLD}")


def hide_schema(info: Info, schema: Schema | None) -> None:
    """For the list of all buffers, where one such schema would make the whole reply unreadable."""
    if _is_too_new(schema):
        info.schema = None
        info.problems.append(f"it {_TOO_OLD}")

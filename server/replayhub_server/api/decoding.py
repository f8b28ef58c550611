"""From a body to a request message, and what that costs in memory."""

import contextlib
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from replayhub.protocol.commands import COMMANDS, Command
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.errors import InvalidRequestError, show
from replayhub.protocol.limits import (
    MAX_FIELDS,
    MAX_JSON_NUMBERS,
    MAX_OFFSET_NAMES,
    MAX_OFFSETS,
    MAX_RIDERS,
)

from . import json_form

# `curl -d` labels JSON as a form, so go by the first byte: no JSON text starts like a map.
MSGPACK_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_DECODERS = {command: msgspec.msgpack.Decoder(command.request) for command in COMMANDS.values()}
# As Python objects.
_NUMBER_BYTES, _LEAF_BYTES = 40, 1024
_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)
_NIL = Raw(b"\xc0")

_TOO_LONG = re.compile(r"Expected `array` of length <= (\d+)(?:, got \d+)? - at `\$(.*)`")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_AS_ARRAY = ": send them as an array, not as a plain list"
# What each bounded list holds, and the way out. The others hold fields.
_ENTRIES = {
    "ids": ("ids", _AS_ARRAY),
    "priorities": ("priorities", _AS_ARRAY),
    "riders": ("updates", ": send fewer at a time"),
    "path": ("levels of nesting", ""),
    "shape": ("axes", ""),
}
_FIELDS = ("fields", ": join small arrays into larger ones")


def decode_request(
    command: Command[Any, Any], body: memoryview, binary: bool, schema: Schema | None = None
) -> Any:
    """In JSON, only the buffer's schema can tell the value of a json field from nested fields."""
    content: Any = body
    try:
        if binary:
            return _DECODERS[command].decode(body or b"\x80")
        content = json_form.read(body, command.request, schema)
        request = msgspec.convert(content, command.request)
        # Requests are compared and saved as msgpack, which has no huge integers or lone surrogates.
        msgspec.msgpack.encode(request)
        return request
    except OverflowError:
        raise InvalidRequestError("the body has an integer that does not fit in 64 bits") from None
    except _MALFORMED as error:
        raise _explain(error, command, content, "msgpack" if binary else "JSON") from None


def _explain(
    error: Exception, command: Command[Any, Any], content: Any, form: str
) -> InvalidRequestError:
    if not isinstance(error, msgspec.ValidationError):
        return InvalidRequestError(f"the body is not valid msgpack or text: {error}")
    if " - at `$.offsets" in str(error):
        return InvalidRequestError(
            f"offsets must map up to {MAX_OFFSET_NAMES} names to lists of 1 to {MAX_OFFSETS:,} "
            f"integers: {show(str(error))[1:-1]}"
        )
    if too_long := _TOO_LONG.fullmatch(str(error)):
        return _past_limit(content, too_long[2], int(too_long[1]))
    fields = ", ".join(command.request.__struct_fields__) or "no arguments"
    return InvalidRequestError(
        f"the body is not a {form} {command.verb} request, which takes {fields}: "
        f"{show(str(error))[1:-1]}"
    )


def _past_limit(content: Any, place: str, limit: int) -> InvalidRequestError:
    steps = [key or int(index) for key, index in _STEP.findall(place)]
    # The one list that is an entry of another is a path among the names of fields.
    what, advice = _ENTRIES.get(steps[-1] if isinstance(steps[-1], str) else "path", _FIELDS)
    count = f"over {limit:,}"
    with contextlib.suppress(*_MALFORMED, TypeError):
        for step in steps:
            content = _entry(content, step)
        count = f"{_length(content) if isinstance(content, Raw) else len(content):,}"
    return InvalidRequestError(
        f"there are {count} {what} in {show(place[1:])}, but the limit is {limit:,}{advice}"
    )


def _entry(node: Any, step: str | int) -> Any:
    """Of msgpack, only the way to the entry is decoded."""
    if not isinstance(node, memoryview | Raw):
        return node[step]
    if isinstance(step, int):
        return msgspec.msgpack.decode(node, type=list[Raw])[step]
    only_it = msgspec.defstruct("Entry", [(step, Raw)])
    return getattr(msgspec.msgpack.decode(node, type=only_it), step)


def _length(raw: Raw) -> int:
    """Of a msgpack list, and 0 for anything else."""
    head = memoryview(raw)
    if head[0] in (0xDC, 0xDD):
        return int.from_bytes(head[1 : 3 if head[0] == 0xDC else 5])
    return head[0] & 0xF if head[0] >> 4 == 9 else 0


class _Lists(Struct):
    """The long lists that a request may have, left undecoded."""

    ids: Raw = _NIL
    priorities: Raw = _NIL
    items: Raw = _NIL
    fields: Raw = _NIL
    value: Raw = _NIL
    offsets: Raw = _NIL

    def cost(self) -> int:
        """A list past its limit is refused before it is decoded."""
        # Each offset takes at least a byte.
        offsets = 0 if self.offsets is _NIL else len(self.offsets)
        cost = _NUMBER_BYTES * min(offsets, MAX_OFFSET_NAMES * MAX_OFFSETS)
        for raw in self.ids, self.priorities:
            if raw is not _NIL and (count := _length(raw)) <= MAX_JSON_NUMBERS:
                cost += _NUMBER_BYTES * count
        for raw in self.items, self.fields, self.value:
            if raw is not _NIL and (count := _length(raw)) <= MAX_FIELDS:
                cost += _LEAF_BYTES * count
        return cost


class _Rider(Struct):
    update_priorities: _Lists | None = None
    update: _Lists | None = None


class _Outline(_Lists):
    riders: Annotated[tuple[_Rider, ...], Meta(max_length=MAX_RIDERS)] = ()


_OUTLINE = msgspec.msgpack.Decoder(_Outline)


def msgpack_cost(command: Command[Any, Any], body: memoryview) -> int:
    """The memory that the decoded request takes beside its body, of which its arrays are views."""
    try:
        outline = _OUTLINE.decode(body)
    except _MALFORMED as error:
        # The decoder says better what is wrong, but may take much memory on its way there.
        if len(body) <= 1 << 20:
            return 0
        raise _explain(error, command, body, "msgpack") from None
    cost = outline.cost()
    for rider in outline.riders:
        cost += sum(lists.cost() for lists in (rider.update_priorities, rider.update) if lists)
    return cost

"""What one request may hold. docs/server.md lists these for users."""

import math
import numbers
import re

from .errors import InvalidRequestError, ReplayHubError, show, show_sizes, with_status

MAX_BODY_BYTES = 1 << 30
MAX_REPLY_BYTES = 1 << 30
# JSON becomes one Python object per number, so it costs many times its own size.
MAX_JSON_BYTES = 4 << 20
MAX_JSON_NUMBERS = 1 << 20
MAX_ITEMS = 1 << 24
MAX_FIELDS = 4096
MAX_DEPTH = 16
MAX_KEY_LENGTH = 256
MAX_AXES = 16
MAX_RIDERS = 256
MAX_STREAMS = 1 << 16
# Of a window, a burn-in or an n-step return, and to the farthest offset.
MAX_STEPS = (1 << 16) - 1
# The names in `offsets`, and the offsets of each.
MAX_OFFSET_NAMES, MAX_OFFSETS = 256, 4096
# How many episodes' returns and lengths a buffer reports.
RECENT_EPISODES = 100

# Of one value of a json field: its dicts and lists inside each other, and a number's digits.
MAX_JSON_DEPTH = 64
MAX_JSON_DIGITS = 200
MAX_JSON_VALUE_BYTES = 16 << 20

# Fields that were added count too, since a store may leave out either kind.
MAX_LATE_FIELDS = 32
# Of an added field. It is saved with the buffer's options.
MAX_DEFAULT_BYTES = 1 << 20
# Of a group's key, if it is text.
MAX_GROUP_KEY_BYTES = 1 << 16
# For one buffer at a time.
MAX_LEASES = 1 << 16
MAX_LEASE_SECONDS = 7 * 86400
# The log of drops keeps this many, and fewer if their keys are long.
MAX_DROPS = 1 << 16
MAX_DROP_KEY_BYTES = 16 << 20

# An id is a serial, with `members.id_prefix` above it on a shard.
SERIAL_BITS = 53
SERIAL_MASK = (1 << SERIAL_BITS) - 1
MAX_SHARDS = 1024
# How often one buffer's shards can be replaced or move, in all.
MAX_MEMBER_CHANGES = 4096

NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
_NAME = re.compile(NAME_PATTERN)


def check_name(name: object, what: str = "buffer") -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{what} name {show(name)} is not allowed: use 1 to 128 ASCII letters, digits, "
            "'.', '_' or '-', starting with a letter or digit"
        )
    return name


def check_count(value: object, what: str, least: int = 1, most: int = MAX_ITEMS) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise InvalidRequestError(f"{what} is {show(value)}, but must be an integer")
    if not least <= int(value) <= most:
        raise InvalidRequestError(f"{what} is {value}, but must be from {least} to {most:,}")
    return int(value)


def check_seconds(value: object, what: str = "timeout") -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InvalidRequestError(f"{what} is {show(value)}, but must be 0 or more seconds")
    # Timers overflow long before floats do.
    return float(value) if float(value) < 1e9 else math.inf


def too_large(what: str, size: int, limit: int, advice: str) -> ReplayHubError:
    given, most = show_sizes(size, limit)
    message = f"{what} is {given}, but the limit is {most}: {advice}"
    return with_status(413, InvalidRequestError(message))


def check_item_size(size: int, max_bytes: int | None, buffer: str) -> None:
    """`size` is that of the largest item's values, before any compression."""
    if max_bytes is not None and size > max_bytes:
        raise InvalidRequestError(
            f"an item of {size:,} bytes can never fit buffer {buffer!r}, "
            f"whose max_bytes is {max_bytes:,}"
        )


def check_token(token: object, what: str = "token") -> str:
    # The message leaves the value out, since it may end up in a log.
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
        raise InvalidRequestError(f"{what} must be a string of ASCII characters without spaces")
    return token
